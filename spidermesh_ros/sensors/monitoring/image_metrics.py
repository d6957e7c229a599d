"""Single-image metrics: sharpness, thermal polarity, and visible or thermal spectrum.

The weights were derived from logistic regressions on MSRS, MFNet, RoadScene, M3SVD and TRI2I.
"""

from functools import partial
from typing import NamedTuple

import cv2
import numpy as np

from spidermesh_ros.sensors.thermal import ThermalHandling
from spidermesh_ros.sensors.valid_pixels import is_valid_pixel, resample_thermal

SHARPNESS_SIDE = 256
# Wider than the filters applied to a thumbnail, so that a border is never detected as an edge.
_MARGIN_KERNEL = np.ones((11, 11), np.uint8)


class Thumbnail(NamedTuple):
    """A downsampled greyscale copy of a frame, on which the metrics are computed."""

    grey: np.ndarray  # float32, in 8-bit levels
    valid: np.ndarray  # bool: shows the scene, and not the robot or a border

    @classmethod
    def from_image(
        cls, image: np.ndarray, max_size: int, hidden: np.ndarray | None = None
    ) -> "Thumbnail":
        """Downsample an RGB or thermal `image` to at most `max_size` pixels in each dimension.

        `hidden` is an optional HxW bool mask of the pixels to exclude.
        """
        downsample = partial(_downsample_image, max_size=max_size)
        grey = cv2.extractChannel(image, 1) if image.ndim == 3 else image
        grey = resample_thermal(grey, downsample)
        valid = is_valid_pixel(grey)
        if hidden is not None:
            valid &= downsample(hidden.astype(np.uint8) * 255) == 0
        if valid.all():
            return cls(_scale_levels(grey, image), valid)
        if valid.any():
            grey = np.where(valid, grey, np.median(grey[valid])).astype(grey.dtype)
        valid = cv2.erode(valid.view(np.uint8), _MARGIN_KERNEL).view(bool)
        return cls(_scale_levels(grey, image), valid)

    def blur_image(self, sigma: float) -> np.ndarray:
        """Return `grey` after a Gaussian blur of `sigma` pixels."""
        return cv2.GaussianBlur(self.grey, (0, 0), sigma)

    @property
    def is_usable(self) -> bool:
        """Whether both dimensions are at least 32 pixels and over 10% of the pixels are valid."""
        valid_count = int(np.count_nonzero(self.valid))
        return min(self.grey.shape) >= 32 and valid_count > self.valid.size / 10


def _scale_levels(grey: np.ndarray, source: np.ndarray) -> np.ndarray:
    return (grey if source.ndim == 3 else ThermalHandling().to_uint8(grey)).astype(np.float32)


def _downsample_image(image: np.ndarray, max_size: int) -> np.ndarray:
    factor = min(1, max_size / max(image.shape))
    height, width = (max(1, round(length * factor)) for length in image.shape)
    # Repeated halving is much faster than one INTER_AREA resize.
    while image.shape[0] >= 2 * height and image.shape[1] >= 2 * width:
        image = cv2.resize(image, (image.shape[1] // 2, image.shape[0] // 2))
    return cv2.resize(image, (width, height))


class Sharpness(NamedTuple):
    """The gradient statistics of an image's strongest edges."""

    ratio: float  # their gradient divided by that after a blur; 1 means already blurred
    detail: float  # their gradient after the blur, in grey levels per pixel


def measure_sharpness(thumbnail: Thumbnail) -> Sharpness:
    """Compare the edge gradients of `thumbnail` at a fine and a coarse scale."""
    fine, coarse = (_measure_gradient(thumbnail, sigma) for sigma in (0.6, 2.5))
    return Sharpness(fine / max(coarse, 1e-6), coarse)


def _measure_gradient(thumbnail: Thumbnail, sigma: float) -> float:
    """Return the fourth-power mean of the gradient, which strong edges dominate over noise."""
    smooth = thumbnail.blur_image(sigma)
    x, y = (cv2.Sobel(smooth, cv2.CV_32F, order, 1 - order, scale=1 / 8) for order in (1, 0))
    energy = x * x + y * y
    return cv2.mean(energy * energy, thumbnail.valid.view(np.uint8))[0] ** 0.25


class Polarity(NamedTuple):
    """Two scores that are positive for white-hot thermal and negative for black-hot."""

    hot_spot_score: float  # people and engines are small and hot; few things are small and cold
    sky: float  # the sky is colder than the ground

    @property
    def total(self) -> float:
        """The sum of both scores."""
        return self.hot_spot_score + self.sky


def measure_polarity(thumbnail: Thumbnail) -> Polarity:
    """Score the polarity of `thumbnail` from its skewness and its vertical intensity gradient."""
    grey = thumbnail.grey
    top, lower, bottom = (_mask_rows(thumbnail, *band) for band in ((0, 0.25), (0.4, 1), (0.67, 1)))
    spots = (
        2 * _compute_skew((grey - thumbnail.blur_image(2))[lower])
        + _compute_skew((thumbnail.blur_image(1) - thumbnail.blur_image(5))[lower])
        + 2.5 * _compute_skew(grey[lower])
    )
    gradient = (grey[bottom].mean() - grey[top].mean()) / (grey[thumbnail.valid].std() + 1)
    return Polarity(spots, 3 * float(np.tanh(gradient)))


def score_visible_spectrum(thumbnail: Thumbnail) -> float:
    """Return a score that is higher for a monochrome visible camera than for a thermal one.

    The score increases with fine texture and with a bright, saturated sky.
    """
    grey, valid = thumbnail.grey, thumbnail.valid
    texture = np.abs(grey - thumbnail.blur_image(1)) + 0.01
    mean_texture = texture[valid].mean()
    top, lower = _mask_rows(thumbnail, 0, 0.33), _mask_rows(thumbnail, 0.5, 1)
    bounds = [np.percentile(grey[mask], (10, 99.5)) for mask in (top, lower)]
    darkest, brightest = np.tanh((bounds[0] - bounds[1]) / (grey[valid].std() + 1))
    return float(
        2.5 * np.log(mean_texture)
        - 2.2 * np.log(np.median(texture[valid]) / mean_texture)
        + 2.9 * np.tanh(50 * (grey[_mask_rows(thumbnail, 0, 0.5)] > 250).mean())
        + 1.8 * darkest
        + 1.4 * brightest
        + 0.8 * _compute_skew((grey - thumbnail.blur_image(2))[top])
        + 0.3 * measure_polarity(thumbnail).sky
    )


def _mask_rows(thumbnail: Thumbnail, start: float, end: float) -> np.ndarray:
    """Return a mask of the valid pixels between two fractions of the rows with valid pixels."""
    rows = np.flatnonzero(thumbnail.valid.any(1))
    selected = rows[int(start * len(rows)) : int(end * len(rows)) + 1]
    mask = np.zeros_like(thumbnail.valid)
    mask[selected] = thumbnail.valid[selected]
    return mask


def _compute_skew(values: np.ndarray) -> float:
    """Return the skewness of `values`, compressed to the range -1 to 1."""
    values = values - values.mean()
    squares = values * values
    return float(np.tanh((squares * values).mean() / (squares.mean() ** 1.5 + 1e-6) / 2))
