"""Conversion of decoded images to the pixel format that the pipeline expects of each camera."""

import cv2
import numpy as np

from spidermesh_ros.errors import UserError

MAX_PIXELS = 64_000_000

# In JPEG and video, the channels of grey differ by a few levels; in a colour map, by dozens.
_GREY_TOLERANCE = 4


def check_size(height: int, width: int) -> None:
    """Raise `UserError` if an image of this size is empty or exceeds `MAX_PIXELS`."""
    if height <= 0 or width <= 0:
        raise UserError(f"the image is empty ({width}x{height})")
    if height * width > MAX_PIXELS:
        raise UserError(f"{width}x{height} is over the limit of {MAX_PIXELS:,} pixels")


def format_size(shape: tuple[int, ...]) -> str:
    """Format an array `shape` (height, width, ...) as "WIDTHxHEIGHT"."""
    return f"{shape[1]}x{shape[0]}"


def count_used_bits(image: np.ndarray) -> int:
    """Infer the sensor's bit depth (8, 10, 12, 14 or 16) from the maximum of `image`.

    Sensors of 10, 12 or 14 bits use the low bits of a 16-bit encoding.
    """
    if image.dtype != np.uint16:
        return 8
    brightest = int((image if image.ndim == 2 else image[:, :, :3]).max())
    return next(bits for bits in (10, 12, 14, 16) if brightest < 2**bits)


def convert_to_rgb(image: np.ndarray, bits: int | None = None) -> np.ndarray:
    """Convert a grey, RGB or RGBA `image` to HxWx3 uint8.

    Args:
        image: A uint8 or uint16 array. Any other type raises `UserError`.
        bits: The number of low bits that a uint16 image uses. None infers it from the maximum.
    """
    if image.dtype == np.uint16:
        image = cv2.convertScaleAbs(image, alpha=255 / (2 ** (bits or count_used_bits(image)) - 1))
    if image.dtype != np.uint8:
        raise UserError(f"an RGB image must have 8 or 16 bits unsigned, not {image.dtype}")
    if image.ndim == 2:
        return cv2.cvtColor(image, cv2.COLOR_GRAY2RGB)
    return cv2.cvtColor(image, cv2.COLOR_RGBA2RGB) if image.shape[2] == 4 else image


def is_coloured(image: np.ndarray) -> bool:
    """Return whether the colour channels of `image` differ by more than compression artefacts."""
    sample = image[::8, ::8, :3].astype(np.float32)
    return bool(np.abs(np.diff(sample, axis=2)).mean() > _GREY_TOLERANCE)


def convert_to_thermal(image: np.ndarray) -> np.ndarray:
    """Convert one channel, or grey stored as colour, to HxW at the same bit depth.

    Raises:
        UserError: The image is in false colour.
    """
    if image.ndim == 2:
        return image
    if image.shape[2] >= 3 and is_coloured(image):
        raise UserError(
            "the thermal image is in false colour (or the RGB and thermal inputs are swapped); "
            "use the camera's raw or white-hot grey output"
        )
    return np.ascontiguousarray(image[:, :, min(1, image.shape[2] - 1)])


def split_four_channels(image: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Split `image` into RGB and its thermal fourth channel, or None if it has no such channel.

    MFNet stores thermal as a PNG's fourth channel. A mostly opaque channel is treated as alpha.
    """
    if image.ndim == 3 and image.shape[2] == 4 and image.dtype == np.uint8:
        fourth = np.ascontiguousarray(image[:, :, 3])
        if np.count_nonzero(fourth == 255) < fourth.size / 2:
            return convert_to_rgb(image), fourth
    return convert_to_rgb(image), None
