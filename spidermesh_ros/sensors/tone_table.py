"""Lookup tables from thermal values to grey levels, and the tone curve that fills one."""

from typing import NamedTuple

import cv2
import numpy as np

from spidermesh_ros.sensors.valid_pixels import is_valid_pixel, sort_values, subsample_image

MAX_TABLE_SIZE = 2**14
# The quantiles that bound the bins of sorted values. The hottest bins, with people, are finer.
_BINS = np.r_[0, 0.01, 0.03, np.linspace(0.06, 0.9, 13), 0.94, 0.965, 0.98, 0.99, 0.996, 0.999]
# Limits of a gap between bins and of the curve, in spreads (the 20th to 80th percentile range).
_MAX_GAP, _CLIP_LIMIT = 3, 50
_NOISE_FACTOR = 20  # a span below this many neighbour differences is noise and gets low contrast
_MIN_TABLE_SPAN = 1e-30  # keeps a table's gain finite in float32


class ToneTable(NamedTuple):
    """Maps a value to `greys[(value - origin) * gain + offset]`, with the index clipped.

    The table of an 8-bit image has 256 entries, which the values index directly.
    """

    greys: np.ndarray  # uint8, at most `MAX_TABLE_SIZE` entries
    origin: float = 0
    gain: float = 1
    offset: float = 0

    def apply_to_image(self, thermal: np.ndarray) -> np.ndarray:
        """Return the HxW uint8 grey levels of `thermal`, with 0 for its invalid pixels."""
        if thermal.dtype == np.uint8:
            return thermal if self is IDENTITY_TABLE else cv2.LUT(thermal, self.greys)
        if thermal.dtype == np.uint16 and thermal.size > 2**16:
            counts = np.arange(int(thermal.max()) + 1).astype(np.uint16)
            return self.apply_to_image(counts).take(thermal, mode="clip")
        # An overflow is clipped, and NaN occurs only at invalid pixels.
        with np.errstate(over="ignore", invalid="ignore"):
            index = np.subtract(thermal, self.origin, dtype=np.result_type(thermal, np.float32))
            index *= self.gain
            index += self.offset
            indices = np.clip(index, 0, len(self.greys) - 1, out=index).astype(np.int32)
        greys = self.greys.take(indices, mode="clip")
        greys *= is_valid_pixel(thermal)
        return greys


IDENTITY_TABLE = ToneTable(np.arange(256, dtype=np.uint8))


def compute_equalization_table(
    thermal: np.ndarray, levels: tuple[int, int], min_span: float | None
) -> ToneTable:
    """Fit a tone curve that is independent of units and gain control.

    The curve's slope is the square root of the histogram. That is halfway between a linear stretch,
    which spends the range on the sky, and histogram equalization, which gives people a range
    proportional to their few pixels. The curve varies smoothly with the image, so it does not
    flicker although it keeps no state between frames.

    Args:
        thermal: An HxW image in the camera's units, or its `subsample_image`.
        levels: The lowest and highest output grey levels. Black 8-bit pixels stay 0.
        min_span: The smallest input range that fills `levels`, in the camera's units. None
            estimates it from the noise.
    """
    grid = np.ascontiguousarray(subsample_image(thermal))
    valid = grid > 0 if grid.dtype == np.uint8 else is_valid_pixel(grid)
    if not valid.any():
        return ToneTable(np.zeros(256, np.uint8))
    values, fractions = _fit_curve(grid, valid, min_span)
    greys = levels[0] + fractions * (levels[1] - levels[0]) + 0.5
    if grid.dtype == np.uint8:
        return ToneTable(np.r_[0, np.interp(range(1, 256), values, greys)].astype(np.uint8))
    gain = (MAX_TABLE_SIZE - 1) / max(values[-1] - values[0], _MIN_TABLE_SPAN)
    table = _tabulate_curve((values - values[0]) * gain, greys)
    return ToneTable(table, float(values[0]), float(gain))


def _tabulate_curve(indices: np.ndarray, greys: np.ndarray) -> np.ndarray:
    """Return the monotonic curve through these points at every table index, truncated to uint8.

    Finding the index at which each grey level starts is much faster than interpolating at each one.
    """
    first, last = int(greys[0]), int(greys[-1])
    sign = 1 if first <= last else -1
    levels = np.arange(first, last + sign, sign)
    starts = np.interp(sign * np.maximum(levels[:-1], levels[1:]), sign * greys, indices)
    bounds = np.concatenate([[0], np.ceil(starts).clip(0, MAX_TABLE_SIZE - 1), [MAX_TABLE_SIZE]])
    return levels.astype(np.uint8).repeat(np.diff(bounds).astype(np.intp))


def _fit_curve(
    grid: np.ndarray, valid: np.ndarray, min_span: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the tone curve as increasing camera values and their outputs from 0 to 1."""
    samples = sort_values(grid[valid])
    count = len(samples)
    cold, warm = samples[count // 5], samples[count * 4 // 5]
    # A simulator may draw most of a scene at one temperature.
    spread = warm - cold or samples[-1] - samples[0]
    samples.clip(cold - _CLIP_LIMIT * spread, warm + _CLIP_LIMIT * spread, out=samples)

    # Use bin means, since the percentiles of an image with few grey levels are discontinuous.
    starts = np.unique((_BINS * count).astype(int))
    sizes = np.diff(starts, append=count)
    values = np.maximum.accumulate(np.add.reduceat(samples, starts) / sizes)
    gaps = np.minimum(np.diff(values), _MAX_GAP * spread)
    outputs = np.concatenate([[0], np.sqrt(gaps * (sizes[1:] + sizes[:-1])).cumsum()])
    if not (spread and outputs[-1]):
        return values, np.full(len(values), 0.5)
    floor = min_span or _NOISE_FACTOR * _estimate_noise(grid, valid)
    contrast = gaps.sum() / max(gaps.sum(), floor)
    return values, 0.5 + contrast * (outputs / outputs[-1] - 0.5)


def _estimate_noise(grid: np.ndarray, valid: np.ndarray) -> float:
    """Return the mean of the smallest 75% of neighbour differences, which excludes edges."""
    right, left = grid[:, 1:], grid[:, :-1]
    if not valid.all():
        pairs = valid[:, 1:] & valid[:, :-1]
        right, left = right[pairs], left[pairs]
    steps = np.subtract(right, left, dtype=np.result_type(grid, np.float32)).ravel()
    if not (count := len(steps) * 3 // 4):
        return 0.0
    np.abs(steps, out=steps).partition(count)
    return float(steps[:count].sum()) / count
