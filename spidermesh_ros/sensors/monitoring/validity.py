"""Image validity: the parts of a view that show scene content, independently of any model.

The evidence of content is an edge that is both sharp and stronger than the image's noise. Noise,
fixed-pattern stripes and uniform textures fail the second test. Vignetting, gradients and defocused
objects fail the first. Both tests are ratios, so they apply to thermal images in any units.
"""

from typing import NamedTuple

import cv2
import numpy as np

from spidermesh_ros.sensors.valid_pixels import is_valid_pixel

MASK_SHAPE = (24, 32)
_SAMPLE_SIZE = (128, 96)  # width and height; edges are detected at half that size
_NOISE_GRID = (8, 6)
# An edge's Laplacian, in mean absolute Laplacians of the quieter blocks.
_NOISE_FACTOR, _CLUTTER_FACTOR = 8.0, 4.5
# The coarse Laplacian of clutter, in that same unit. Thermal noise has stripes, which reach 1.2.
_MIN_RGB_CLUTTER, _MIN_THERMAL_CLUTTER, _MAX_CLUTTER = 0.7, 1.3, 4.0
_MIN_RGB_CLUTTER_LEVEL = 2.0  # in levels; a fainter texture is a surface or fog
_MIN_SHARPNESS = 0.28  # an edge's Laplacian over the local range; about 0.5 for a step
_MIN_INTEGER_RESPONSE = 3.0  # in levels: above the response to quantization steps
_MIN_EDGE_FRACTION = 0.03  # of the mask's cells
_DARK_LEVEL, _SATURATED_LEVEL = 12, 250  # of an 8-bit image
_MAX_GROUND_ROWS = 19  # mask rows; a featureless region that is taller is not ground
_COVER_KERNEL = np.ones((1, 7), np.uint8)  # the narrowest such region, in mask columns
_KERNELS = {size: np.ones((size, size), np.uint8) for size in (3, 5, 7)}
_BORDER = np.pad(
    np.zeros((42, 58), np.uint8), 3, constant_values=255
)  # may hold a thin black frame


class Visibility(NamedTuple):
    """The scene content of one image."""

    mask: np.ndarray  # see `compute_visibility_mask`
    edge_fraction: float  # of the mask's cells


def compute_visibility_mask(
    rgb: np.ndarray | None, thermal: np.ndarray | None, ignored: np.ndarray | None = None
) -> np.ndarray:
    """Return where at least one of two registered images shows usable scene content.

    Args:
        rgb: An HxWx3 uint8 image, or None.
        thermal: An HxW image of the same view in the camera's units, or None.
        ignored: An HxW bool mask of the pixels that are no evidence of content, such as the robot.

    Returns:
        A uint8 array of `MASK_SHAPE` that covers the image, with 1 for visible and 0 elsewhere. It
        is all 0 for a blank, covered or dark view.
    """
    mask = np.zeros(MASK_SHAPE, np.uint8)
    for image in (rgb, thermal):
        if image is not None and cv2.countNonZero(mask) < mask.size:
            mask |= measure_visibility(image, ignored).mask
    return mask


def measure_visibility(image: np.ndarray, ignored: np.ndarray | None = None) -> Visibility:
    """Measure one RGB or thermal `image`; see `compute_visibility_mask` for the arguments."""
    grey, clipped = _sample_image(image)
    # The median filter removes dead and hot pixels.
    smooth = cv2.pyrDown(cv2.medianBlur(grey, 3).astype(np.float32))
    clipped = cv2.morphologyEx(clipped[::2, ::2], cv2.MORPH_OPEN, _KERNELS[3])
    excluded = clipped
    if ignored is not None:
        excluded = clipped | _sample_pixels(ignored.view(np.uint8))[::2, ::2]
    # The outline of a black border, a highlight or the robot is no evidence either.
    edges = _detect_edges(smooth, cv2.max(cv2.dilate(excluded, _KERNELS[5]), _BORDER), image)
    edge_fraction = cv2.countNonZero(edges) / edges.size
    if edge_fraction < _MIN_EDGE_FRACTION:
        return Visibility(np.zeros(MASK_SHAPE, np.uint8), edge_fraction)
    unexposed = _resize_to_mask(clipped) > 127
    if image.ndim == 3:
        unexposed |= _resize_to_mask(smooth) < _DARK_LEVEL
    hidden = cv2.morphologyEx(unexposed.view(np.uint8), cv2.MORPH_OPEN, _KERNELS[3])
    featureless = 1 - edges[-_MAX_GROUND_ROWS:].max(0, keepdims=True)
    covered = cv2.morphologyEx(featureless, cv2.MORPH_OPEN, _COVER_KERNEL, borderValue=(0,))
    return Visibility(1 - np.maximum(hidden, covered), edge_fraction)


def _sample_pixels(image: np.ndarray) -> np.ndarray:
    return cv2.resize(image, _SAMPLE_SIZE, interpolation=cv2.INTER_NEAREST)


def _resize_to_mask(image: np.ndarray) -> np.ndarray:
    return cv2.resize(image, MASK_SHAPE[::-1], interpolation=cv2.INTER_AREA)


def _sample_image(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a grey sample, and a mask with 255 at its invalid, black or saturated pixels."""
    if image.dtype == np.uint8:
        sample = _sample_pixels(image)
        grey = cv2.cvtColor(sample, cv2.COLOR_RGB2GRAY) if image.ndim == 3 else sample
        return grey, cv2.bitwise_not(cv2.inRange(grey, 1, _SATURATED_LEVEL - 1))  # type: ignore[call-overload]
    (width, height), (rows, columns) = _SAMPLE_SIZE, image.shape
    sample = image[np.arange(height) * rows // height][:, np.arange(width) * columns // width]
    valid = is_valid_pixel(sample)
    return np.where(valid, sample, 0).astype(np.float32), ~valid * np.uint8(255)


def _detect_edges(smooth: np.ndarray, excluded: np.ndarray, image: np.ndarray) -> np.ndarray:
    """Return a uint8 mask of the cells with an edge in `smooth`, the downsampled `image`."""
    included = (excluded == 0).astype(np.float32)
    laplacian = cv2.Laplacian(smooth, cv2.CV_32F)
    if image.ndim == 2:  # a microbolometer has an offset per column; subtract their medians
        laplacian -= np.sort(laplacian[1::3], axis=0)[len(laplacian) // 6]
    response = np.abs(laplacian) * included
    sums, weights = (
        cv2.resize(values, _NOISE_GRID, interpolation=cv2.INTER_AREA)
        for values in (response, included)
    )
    measured = weights > 0.25
    levels = np.sort(sums[measured] / weights[measured])
    if not levels.size:
        return np.zeros(MASK_SHAPE, np.uint8)
    noise = float(levels[levels.size // 5])
    # In clutter, such as a forest, even the quieter blocks are scene content. Its Laplacian is
    # similar at every scale, whereas that of noise falls with the scale.
    min_clutter = _MIN_RGB_CLUTTER if image.ndim == 3 else _MIN_THERMAL_CLUTTER
    coarse = _measure_coarse_laplacian(smooth, excluded)
    is_clutter = min_clutter * noise < coarse < _MAX_CLUTTER * noise
    is_clutter &= image.ndim == 2 or noise > _MIN_RGB_CLUTTER_LEVEL
    floor = noise * (_CLUTTER_FACTOR if is_clutter else _NOISE_FACTOR)
    if image.dtype.kind != "f":
        floor = max(floor, _MIN_INTEGER_RESPONSE)
    local_range = cv2.morphologyEx(smooth, cv2.MORPH_GRADIENT, _KERNELS[7])
    is_edge = response > np.maximum(_MIN_SHARPNESS * local_range, floor)
    return (_resize_to_mask(is_edge * np.uint8(255)) > 0).view(np.uint8)


def _measure_coarse_laplacian(smooth: np.ndarray, excluded: np.ndarray) -> float:
    """Return half its interquartile range, which ignores the constant curvature of vignetting."""
    coarse = cv2.Laplacian(cv2.pyrDown(cv2.pyrDown(smooth)), cv2.CV_32F)
    values = np.sort(coarse[cv2.dilate(excluded, _KERNELS[7], iterations=2)[::4, ::4] == 0])
    count = values.size
    return float(values[count * 3 // 4] - values[count // 4]) / 2 if count else 0.0
