"""Estimation of a thermal-to-RGB homography by correlating the edges of downsampled images.

An exhaustive search gives an initial estimate, which Newton's method refines to subpixel accuracy.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from spidermesh_ros.sensors.monitoring.alignment import compute_edge_field
from spidermesh_ros.sensors.thermal import ThermalHandling

Pairs = Sequence[tuple[np.ndarray, np.ndarray]]  # Unregistered (RGB, thermal) images.

_FULL_RANGE = ThermalHandling(trained_range=(25, 210))
_SEARCH_WIDTH = 128
# Candidate fractions of the RGB image width that the thermal image covers.
_COVERAGES = np.geomspace(0.4, 2, 48)
_ROLLS = np.arange(-7.5, 8, 2.5)  # degrees
_PYRAMID_WIDTHS = (128, 192, 320)
_MAX_ITERATIONS = 6
_CELL_SIZE = 8  # The side, in pixels, of the cells over which correlations are pooled.
# In a street, near objects are low in the image, so parallax resembles perspective. Small
# perspective terms are therefore damped; the damping decays for the larger ones of a rotated
# camera.
_PERSPECTIVE_DAMPING = 0.06
_SMALL_PERSPECTIVE = 0.01


def convert_pair_to_grey(rgb: np.ndarray, thermal: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Convert an RGB and a thermal image to uint8 greyscale, scaling thermal per frame."""
    return cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), _FULL_RANGE.to_uint8(thermal)


def _resize_image(image: np.ndarray, factor: float) -> tuple[np.ndarray, np.ndarray]:
    """Resize `image` by `factor`; return it and the 3x3 matrix from old to new pixels."""
    size = [max(8, round(length * factor)) for length in image.shape[1::-1]]
    x, y = np.divide(size, image.shape[1::-1])
    matrix = np.array([[x, 0, (x - 1) / 2], [0, y, (y - 1) / 2], [0, 0, 1]])
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA), matrix


def compute_mean_distance(
    first: np.ndarray, second: np.ndarray, rgb_size: tuple[int, ...]
) -> float:
    """Return the mean distance between the points that two thermal-to-RGB homographies produce.

    The distance is in RGB pixels, averaged over a grid on an image of shape `rgb_size`.
    """
    columns, rows = np.meshgrid(*(np.linspace(0, length - 1, 17) for length in rgb_size[1::-1]))
    grid = np.dstack([columns, rows])
    mapped = cv2.perspectiveTransform(grid, second @ np.linalg.inv(first))
    return float(np.linalg.norm(mapped - grid, axis=2).mean())


class InitialEstimate(NamedTuple):
    """A coarse thermal-to-RGB homography and the strength of its edge match."""

    homography: np.ndarray
    # The correlation at the best shift, in standard deviations of the correlation over all shifts.
    strength: float


def search_initial_estimate(greys: Pairs, coarse: bool = False) -> InitialEstimate:
    """Search a grid of scales and roll angles, and all shifts by FFT, for the best edge match.

    Args:
        greys: Greyscale (RGB, thermal) pairs.
        coarse: Test only every second roll angle.
    """
    rgb_width, thermal_width = (image.shape[1] for image in greys[0])
    small, to_small = _resize_image(greys[0][0], _SEARCH_WIDTH / rgb_width)
    # The padding prevents wrap-around for shifts of up to a quarter of the image size.
    size = np.array([cv2.getOptimalDFTSize(length * 5 // 4) for length in small.shape[::-1]])
    spectra = []
    for rgb, _ in greys:
        field = compute_edge_field(_resize_image(rgb, _SEARCH_WIDTH / rgb_width)[0])
        spectra.append(cv2.dft(cv2.warpAffine(field, np.eye(2, 3), size.tolist())))

    best = InitialEstimate(np.eye(3), 0.0)
    for coverage in _COVERAGES:
        thermals = [
            _resize_image(thermal, coverage * _SEARCH_WIDTH / thermal_width) for _, thermal in greys
        ]
        fields = [compute_edge_field(thermal) for thermal, _ in thermals]
        centre = (np.array(fields[0].shape[1::-1]) - 1) / 2
        for roll in _ROLLS[1::2] if coarse else _ROLLS:
            transform = np.vstack([cv2.getRotationMatrix2D(centre.tolist(), roll, 1), (0, 0, 1)])
            transform[:2, 2] += (np.array(small.shape[::-1]) - 1) / 2 - centre
            rotated = (cv2.warpAffine(field, transform[:2], size.tolist()) for field in fields)
            shift, strength = _find_best_shift(spectra, [cv2.dft(field) for field in rotated])
            if strength > best.strength:
                transform[:2, 2] += shift
                best = InitialEstimate(
                    np.linalg.inv(to_small) @ transform @ thermals[0][1], strength
                )
    return best


def _find_best_shift(rgb: list[np.ndarray], thermal: list[np.ndarray]) -> tuple[np.ndarray, float]:
    """Return the (x, y) shift of the correlation peak of the spectra, and the peak's strength."""
    total = np.zeros_like(rgb[0])
    for first, second in zip(rgb, thermal, strict=True):
        total += cv2.mulSpectrums(first, second, 0, conjB=True)
    surface = np.fft.fftshift(cv2.idft(total)[:, :, 0])
    rows, columns = np.array(surface.shape) // 2
    max_x, max_y = max_shift = np.array([columns, rows]) * 2 // 5
    window = surface[rows - max_y : rows + max_y + 1, columns - max_x : columns + max_x + 1]
    _, peak, _, peak_position = cv2.minMaxLoc(window)
    return peak_position - max_shift, peak / max(float(window.std()), 1e-6)


def refine_homography(greys: Pairs, homography: np.ndarray) -> np.ndarray:
    """Refine a thermal-to-RGB `homography` on greyscale pairs, at increasing resolutions."""
    rgb_width = greys[0][0].shape[1]
    for width in _PYRAMID_WIDTHS:
        factor = width / rgb_width
        scale = np.sqrt(abs(np.linalg.det(homography[:2, :2] / homography[2, 2])))
        rgbs, (to_small, *_) = zip(*(_resize_image(rgb, factor) for rgb, _ in greys), strict=True)
        resized = (_resize_image(thermal, factor * scale) for _, thermal in greys)
        thermals, (to_thermal, *_) = zip(*resized, strict=True)
        fields = [compute_edge_field(rgb) for rgb in rgbs]
        height, width = rgbs[0].shape
        # Normalized coordinates (centre at 0, x from -1 to 1) scale all 8 parameters similarly.
        to_unit = np.array([[2, 0, 1 - width], [0, 2, 1 - height], [0, 0, width]]) / width
        warp = to_unit @ to_small @ homography @ np.linalg.inv(to_thermal)
        for _ in range(_MAX_ITERATIONS):
            scores = _correlate_edges(fields, thermals, np.linalg.inv(to_unit) @ warp)
            last_row = np.linalg.inv(warp)[2]
            update, step_pixels = _compute_newton_step(scores, -last_row[:2] / last_row[2], to_unit)
            warp = update @ warp
            if step_pixels < 0.03:
                break
        homography = np.linalg.inv(to_unit @ to_small) @ warp @ to_thermal
    return homography / homography[2, 2]


def _correlate_edges(fields: list[np.ndarray], thermals: tuple, warp: np.ndarray) -> np.ndarray:
    """Return the 3x3xHxW correlations per cell, for shifts of -1, 0 and 1 pixel in y and x."""
    height, width = fields[0].shape[:2]
    size = width, height
    valid = cv2.warpPerspective(np.ones_like(thermals[0]), warp, size, flags=cv2.INTER_NEAREST)
    valid = cv2.erode(valid, np.ones((7, 7), np.uint8), borderValue=(0,))
    total = np.zeros((3, 3, height - 2, width - 2, 2), np.float32)
    for field, thermal in zip(fields, thermals, strict=True):
        warped = cv2.warpPerspective(
            thermal.astype(np.float32),
            warp,
            size,
            flags=cv2.INTER_CUBIC,
            borderMode=cv2.BORDER_REPLICATE,
        )
        moving = compute_edge_field(warped)[1:-1, 1:-1]
        for dy, dx in np.ndindex(3, 3):
            total[dy, dx] += field[dy : height - 2 + dy, dx : width - 2 + dx] * moving
    planes = (total.sum(-1) * valid[1:-1, 1:-1]).reshape(9, height - 2, width - 2)
    cells = max(1, width // _CELL_SIZE), max(1, height // _CELL_SIZE)
    pooled = [cv2.resize(plane, cells, interpolation=cv2.INTER_AREA) for plane in planes]
    return np.reshape(pooled, (3, 3, *cells[::-1])).astype(float)


def _compute_newton_step(
    scores: np.ndarray, perspective: np.ndarray, to_unit: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return a 3x3 update of the warp, and the unclipped step's largest cell motion in pixels."""
    rows, columns = scores.shape[2:]
    x, y = np.meshgrid(
        ((np.arange(columns) + 0.5) * 2 / columns - 1) * -to_unit[0, 2],
        ((np.arange(rows) + 0.5) * 2 / rows - 1) * -to_unit[1, 2],
    )
    x, y, s = x.ravel(), y.ravel(), scores.reshape(3, 3, -1)
    one, zero = np.ones_like(x), np.zeros_like(x)
    jacobian_x = [x, y, one, zero, zero, zero, -x * x, -x * y]
    jacobian_y = [zero, zero, zero, x, y, one, -x * y, -y * y]
    jacobian = np.array([jacobian_x, jacobian_y]) / to_unit[0, 0]
    slope = np.array([s[1, 2] - s[1, 0], s[2, 1] - s[0, 1]]) / 2
    xy = (s[2, 0] + s[0, 2] - s[2, 2] - s[0, 0]) / 4
    xx, yy = 2 * s[1, 1] - s[1, 0] - s[1, 2], 2 * s[1, 1] - s[0, 1] - s[2, 1]
    cell_curvature = np.array([[xx, xy], [xy, yy]])
    gradient = np.einsum("apn,an->p", jacobian, slope)
    curvature = np.einsum("apn,abn,bqn->pq", jacobian, cell_curvature, jacobian)
    damping = _PERSPECTIVE_DAMPING * abs(curvature[2, 2] + curvature[5, 5])
    damping /= 1 + (perspective**2).sum() / _SMALL_PERSPECTIVE**2
    gradient[6:] -= damping * perspective
    curvature[[6, 7], [6, 7]] += damping
    # Far from the peak an eigenvalue may have the wrong sign; its magnitude still limits the step.
    eigenvalues, eigenvectors = np.linalg.eigh(curvature)
    magnitudes = abs(eigenvalues) + 1e-4 * abs(eigenvalues).max() + 1e-12
    step = eigenvectors @ (eigenvectors.T @ gradient / magnitudes)
    step_pixels = float(np.linalg.norm(np.einsum("apn,p->an", jacobian, step), axis=0).max())
    return np.eye(3) + np.append(step / max(1, step_pixels), 0).reshape(3, 3), step_pixels
