"""Handling of invalid thermal pixels: holes, and areas outside the camera's field of view.

In the camera's own units, an invalid pixel is NaN or the minimum of its integer type (a count of
0). So is a float of magnitude 1e30 or more, such as a no-data marker of FLT_MAX. A 0 of any type is
also invalid if the scene's values are far above it, as in kelvin. An 8-bit image has no invalid
value; its missing pixels are black.
"""

from collections.abc import Callable

import cv2
import numpy as np

_SAMPLE_COUNT = 20_000
_MAX_MAGNITUDE = np.float32(1e30)
_BORDER_KERNEL = np.ones((5, 5), np.uint8)


def compute_sample_step(pixel_count: int) -> int:
    """Return the stride of `subsample_image` along both axes of an image of `pixel_count`."""
    return max(1, round((pixel_count / _SAMPLE_COUNT) ** 0.5))


def subsample_image(image: np.ndarray) -> np.ndarray:
    """Return a strided view of about 20,000 values of `image`, which suffices for statistics."""
    step = compute_sample_step(image.size)
    return image[::step, ::step]


def sort_values(values: np.ndarray) -> np.ndarray:
    """Return the 1-D array `values` sorted, as float64."""
    # Without AVX-512, NumPy has no vectorized sort for 8 or 16 bits.
    widened = values.astype(np.result_type(values, np.float32))
    widened.sort()
    return widened.astype(np.float64, copy=False)


def get_invalid_value(dtype: np.dtype) -> float:
    """Return the value that marks an invalid pixel: NaN, or the minimum of an integer `dtype`."""
    return np.nan if dtype.kind == "f" else np.iinfo(dtype).min


def is_valid_pixel(thermal: np.ndarray) -> np.ndarray:
    """Return a bool mask of the pixels of `thermal` that hold a measurement."""
    if thermal.dtype == np.uint8:
        return np.ones(thermal.shape, bool)
    if thermal.dtype.kind == "u":
        return thermal > 0
    if thermal.dtype.kind == "f":
        valid = (thermal > -_MAX_MAGNITUDE) & (thermal < _MAX_MAGNITUDE)
    else:
        valid = thermal > get_invalid_value(thermal.dtype)
    nonzero = valid & (thermal != 0)
    if np.count_nonzero(nonzero) == np.count_nonzero(valid):
        return valid
    sample = subsample_image(thermal)[subsample_image(nonzero)].astype(np.float64)
    low, high = np.percentile(sample, (10, 90)) if sample.size else (0, 0)
    return nonzero if low > high - low else valid


def invalidate_border(thermal: np.ndarray) -> np.ndarray:
    """Return `thermal` with the abnormally cold pixels next to invalid ones marked as invalid.

    Rectification blends a black border into the adjacent pixels, which lowers their values.
    """
    valid = is_valid_pixel(thermal)
    if valid.all():
        return thermal
    inner = find_inner_pixels(valid)
    threshold = compute_border_threshold(subsample_image(thermal)[subsample_image(inner)])
    return invalidate_pixels(thermal, valid & ~inner & (thermal < threshold))


def find_inner_pixels(valid: np.ndarray) -> np.ndarray:
    """Return the bool mask of the `valid` pixels that are not near an invalid one."""
    return cv2.erode(valid.view(np.uint8), _BORDER_KERNEL).view(bool)


def compute_border_threshold(inner_values: np.ndarray) -> float:
    """Return the value below which a border pixel is invalid, from a sample of the inner pixels."""
    if not inner_values.size:
        return -np.inf
    coldest = float(inner_values.min())
    return coldest - (float(inner_values.mean()) - coldest) / 4


def invalidate_pixels(thermal: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return a copy of `thermal` in which the pixels of the bool `mask` are invalid."""
    copy = thermal.copy()
    copy[mask] = get_invalid_value(thermal.dtype)
    return copy


def invert_polarity(thermal: np.ndarray) -> np.ndarray:
    """Convert a black-hot image to white-hot, leaving invalid pixels unchanged."""
    if thermal.dtype == np.uint8:
        return 255 - thermal
    valid, copy = is_valid_pixel(thermal), thermal.copy()
    if (values := thermal[valid]).size:
        copy[valid] = values.max() - values + values.min()
    return copy


def resample_thermal(
    thermal: np.ndarray, resample: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Resize or warp `thermal` in its own units, never blending invalid pixels into valid ones.

    Args:
        thermal: An HxW image.
        resample: The resize or warp function. It must return 0 outside its source image.
    """
    if thermal.dtype == np.uint8:
        return resample(thermal)
    is_float, valid = thermal.dtype.kind == "f", is_valid_pixel(thermal)
    if thermal.dtype == np.uint16 and valid.all():
        return resample(thermal)
    zeroed = thermal if thermal.dtype.kind == "u" else np.where(valid, thermal, 0)
    values = resample(zeroed.astype(np.float32, copy=False))
    missing = resample(valid.view(np.uint8) * np.uint8(255)) < 255
    values = values if is_float else np.rint(values).astype(thermal.dtype)
    np.copyto(values, values.dtype.type(get_invalid_value(thermal.dtype)), where=missing)
    return values
