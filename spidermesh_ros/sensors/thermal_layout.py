"""Extraction of the image from a thermal frame that has telemetry rows or two stacked images."""

import numpy as np

# Width and height of the sensors of Lepton, Boson, Tau, InfiRay and the like.
_SENSOR_SIZES = {(80, 60), (160, 120), (240, 180), (256, 192), (320, 240), (320, 256), (336, 256)}
_SENSOR_SIZES |= {(384, 288), (640, 480), (640, 512), (1280, 1024)}
_TELEMETRY_ROWS = range(1, 5)
_NEUTRAL_CHROMA = 128


def is_stacked_size(height: int, width: int) -> bool:
    """Return whether the size equals two vertically stacked images of a known sensor."""
    return height % 2 == 0 and (width, height // 2) in _SENSOR_SIZES


def extract_temperature_half(frame: np.ndarray) -> np.ndarray | None:
    """Return the temperature half of a stacked frame, or None if `frame` is not stacked.

    The P2 Pro, TC001 and similar cameras stack a grey YUYV image and 16-bit temperatures. `frame`
    holds each pixel's two bytes as one uint16, so the high byte of the grey half is its chroma.
    """
    if frame.dtype != np.uint16 or frame.ndim != 2 or not is_stacked_size(*frame.shape):
        return None
    halves = np.split(frame, 2)
    is_grey = [np.abs((half[::8, ::8] >> 8) - float(_NEUTRAL_CHROMA)).mean() < 2 for half in halves]
    return halves[int(is_grey[0])] if is_grey[0] != is_grey[1] else None


def crop_telemetry(frame: np.ndarray, keep_size: bool = False) -> np.ndarray:
    """Remove the telemetry rows or the stacked grey half from an HxW `frame`.

    With `keep_size`, the image stays at its position, and the removed rows are filled from it.
    """
    if (half := extract_temperature_half(frame)) is not None:
        return np.vstack([half, half]) if keep_size else half
    height, width = frame.shape
    extra = next((rows for rows in _TELEMETRY_ROWS if (width, height - rows) in _SENSOR_SIZES), 0)
    if not extra:
        return frame
    header, footer = (_measure_discontinuity(view, extra) for view in (frame, frame[::-1]))
    above = extra if header > footer else 0
    image = frame[above : above + height - extra]
    return np.pad(image, ((above, extra - above), (0, 0)), "edge") if keep_size else image


def _measure_discontinuity(frame: np.ndarray, rows: int) -> float:
    """Return the mean absolute difference between the first `rows` rows and the next row.

    Telemetry may be a header or a footer, so the caller compares both ends of the frame.
    """
    top = np.nan_to_num(frame[: rows + 1].astype(np.float64), posinf=0, neginf=0)
    return float(np.abs(top[:rows] - top[rows]).mean())
