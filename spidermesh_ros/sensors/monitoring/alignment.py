"""Edge correlation that detects whether thermal is aligned with RGB, shifted or flipped."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np

from spidermesh_ros.sensors.monitoring.image_metrics import Thumbnail

THUMBNAIL_SIDE = 128
# The slice steps for rows and columns that apply each flip.
FLIPS = {
    "": (1, 1),
    "mirrored left to right": (1, -1),
    "mirrored top to bottom": (-1, 1),
    "upside down": (-1, -1),
}
_HIGH_PASS_SIGMA = 4.0  # pixels
_SHIFT_TOLERANCE = 3  # thumbnail pixels; parallax alone may cause this shift


def compute_edge_field(grey: np.ndarray) -> np.ndarray:
    """Return the normalized, high-pass filtered gradients of an HxW image, as HxWx2.

    Each gradient's angle is doubled, so that opposite gradients are equal.
    """
    smooth = cv2.GaussianBlur(grey.astype(np.float32), (0, 0), 0.7)
    x, y = (cv2.Sobel(smooth, cv2.CV_32F, order, 1 - order) for order in (1, 0))
    energy = x * x + y * y
    # Normalize so that all strong edges have equal weight and noise has little.
    energy += np.sqrt(energy).mean() ** 2 + 1
    field = np.dstack([(x * x - y * y) / energy, 2 * x * y / energy])
    # Street scenes have similar low frequencies; only fine detail distinguishes frames.
    return field - cv2.GaussianBlur(field, (0, 0), _HIGH_PASS_SIGMA)


class AlignmentMatch(NamedTuple):
    """The correlation peaks, scored in standard deviations of the correlation over all shifts."""

    aligned_score: float  # the best score without a flip and within the shift tolerance
    misaligned_score: float  # the best score with a flip or a larger shift
    flip: str
    shift: tuple[float, float]  # of thermal from RGB, right and down, as fractions of the size
    min_pair_score: float  # the lowest score of any single pair for that flip and shift


class Correlation:
    """A registered pair's edge correlation, for each flip and shifts of up to 25% of the size."""

    def __init__(self, rgb: Thumbnail, thermal: Thumbnail) -> None:
        self.size = rgb.grey.shape
        self._max_shifts = [size // 4 for size in self.size]
        self._padded_size = [cv2.getOptimalDFTSize(size * 5 // 4) for size in self.size]
        self._rgb = self._compute_spectrum(compute_edge_field(rgb.grey) * rgb.valid[:, :, None])
        self._thermal = compute_edge_field(thermal.grey) * thermal.valid[:, :, None]
        self._unflipped = self._compute_surface(1, 1)

    @property
    def aligned_score(self) -> float:
        """The best score within the shift tolerance, computed without evaluating the flips."""
        return float(_crop_centre(_standardize_scores(self._unflipped)).max())

    @cached_property
    def surfaces(self) -> np.ndarray:
        """The standardized correlation, indexed by flip, row shift and column shift."""
        flipped = (self._compute_surface(*steps) for name, steps in FLIPS.items() if name)
        return _standardize_scores(np.stack([self._unflipped, *flipped]))

    def _compute_surface(self, row_step: int, column_step: int) -> np.ndarray:
        field = self._thermal[::row_step, ::column_step].copy()
        field[:, :, 1] *= row_step * column_step
        product = cv2.mulSpectrums(self._compute_spectrum(field), self._rgb, 0, conjB=True)
        rows, columns = (np.arange(-limit, limit + 1) for limit in self._max_shifts)
        return cv2.idft(product)[rows, :, 0][:, columns]

    def _compute_spectrum(self, field: np.ndarray) -> np.ndarray:
        bottom, right = np.subtract(self._padded_size, self.size).tolist()
        return cv2.dft(cv2.copyMakeBorder(field, 0, bottom, 0, right, cv2.BORDER_CONSTANT))


def find_best_match(pairs: Sequence[Correlation]) -> AlignmentMatch:
    """Return the peaks of the summed correlation of `pairs`, which must have one size.

    Random peaks average out in the sum, whereas a true peak remains.
    """
    surfaces = np.stack([pair.surfaces for pair in pairs])
    total = _standardize_scores(surfaces.sum(0))
    aligned = float(_crop_centre(total[0]).max())
    _crop_centre(total[0])[:] = 0
    flip, row, column = np.unravel_index(total.argmax(), total.shape)
    height, width = pairs[0].size
    shift = float(column - width // 4) / width, float(row - height // 4) / height
    window = surfaces[:, flip, max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 2]
    min_score = float(window.max((1, 2)).min())
    return AlignmentMatch(aligned, float(total.max()), list(FLIPS)[flip], shift, min_score)


def _standardize_scores(surface: np.ndarray) -> np.ndarray:
    return surface / max(float(surface.std()), 1e-6)


def _crop_centre(surface: np.ndarray) -> np.ndarray:
    top, left = (size // 2 - _SHIFT_TOLERANCE for size in surface.shape)
    length = 2 * _SHIFT_TOLERANCE + 1
    return surface[top : top + length, left : left + length]
