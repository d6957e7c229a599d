"""The tracks' boxes in the image: their prediction, and their assignment to detections."""

import lap
import numpy as np

from spidermesh_ros.geometry import kalman
from spidermesh_ros.geometry.projection import Projection, compute_norms
from spidermesh_ros.geometry.transforms import Pose

IMAGE_BOX = np.dtype(
    [
        ("mean", float, 4),  # the centre's column and row, and their rates per second
        ("covariance", float, (4, 4)),
        ("size", float, 2),  # a moving average of the width and the height
    ]
)

# Standard deviations, in multiples of a box's longer side, so that they apply at any range.
_CENTRE_ERROR = 0.08
_SPEED = 1.5  # per second, of a new track
_ACCELERATION = 0.7  # the square root of the noise density, per second to the power of 1.5
_MIN_SCALE = 24  # pixels; the errors of a smaller box do not shrink with it
# Standard deviations of the logarithm of a ratio between a detection and its track.
_HEIGHT_ERROR, _RANGE_ERROR = 0.25, 0.15
_MAX_RANGE_COST = 6.0  # an occluded base changes the range, which must not end the track
MAX_COST = 20.0  # of a plausible pair
_SIZE_SMOOTHING = 0.5
_FAR_RANGE = 1000.0  # metres; only the camera's rotation moves a box without a range


def create_boxes(corners: np.ndarray) -> np.ndarray:
    """Return an `IMAGE_BOX` at rest for each row of left, top, right and bottom in `corners`."""
    boxes = np.zeros(len(corners), IMAGE_BOX)
    boxes["mean"][:, :2] = (corners[:, :2] + corners[:, 2:]) / 2
    boxes["size"] = corners[:, 2:] - corners[:, :2]
    variances = _compute_squared_scales(boxes)
    noises = (_CENTRE_ERROR**2 * variances)[:, None, None] * np.eye(2)
    boxes["covariance"] = kalman.create_covariances(noises, _SPEED**2 * variances)
    return boxes


def predict_boxes(boxes: np.ndarray, interval: float) -> None:
    """Advance `boxes` by `interval` seconds, in place."""
    noise_densities = _ACCELERATION**2 * _compute_squared_scales(boxes)
    kalman.predict_states(boxes["mean"], boxes["covariance"], interval, noise_densities)


def compensate_camera_motion(
    boxes: np.ndarray, ranges: np.ndarray, motion: Pose, lens: Projection
) -> None:
    """Move and scale `boxes` in place, as the camera's motion moves stationary objects.

    Args:
        boxes: The boxes in the previous frame.
        ranges: The distance of each from the camera in metres, or NaN.
        motion: The previous optical frame's pose in the current one.
        lens: The camera's projection.
    """
    ranges = np.fmin(ranges, _FAR_RANGE)
    centres = boxes["mean"][:, :2]
    inside = np.minimum(np.maximum(centres, 0), (lens.width - 1, lens.height - 1))
    points = motion.transform_points(lens.unproject_pixels(inside) * ranges)
    visible, columns, rows = lens.project_points(points)
    centres[visible] += np.array([columns, rows]).T - inside[visible]
    boxes["size"][visible] *= (ranges / np.maximum(compute_norms(points), 1e-3))[visible, None]


def update_boxes(boxes: np.ndarray, measured: np.ndarray) -> None:
    """Correct each of `boxes` with the `measured` box of the same index, in place."""
    size_changes = measured["size"] - boxes["size"]
    # If an occlusion or a merge moves one side of a box, its centre moves by half as much.
    noises = measured["covariance"][:, :2, :2] + (size_changes[:, None] / 2) ** 2 * np.eye(2)
    kalman.update_states(boxes["mean"], boxes["covariance"], measured["mean"][:, :2], noises)
    boxes["size"] += _SIZE_SMOOTHING * size_changes


def compute_costs(
    boxes: np.ndarray, ranges: np.ndarray, measured: np.ndarray, measured_ranges: np.ndarray
) -> np.ndarray:
    """Return twice the negative log-likelihood of each pair, with a row for each of `boxes`.

    `ranges` and `measured_ranges` are the distances of `boxes` and `measured` in metres, or NaN.
    """

    def compute_squared_differences(old: np.ndarray, new: np.ndarray) -> np.ndarray:
        differences = old.astype(np.float32)[:, None] - new.astype(np.float32)
        return np.square(differences, differences)

    noises = _CENTRE_ERROR**2 * _compute_squared_scales(boxes)
    log_heights = (np.log(items["size"][:, 1]) / _HEIGHT_ERROR for items in (boxes, measured))
    costs = compute_squared_differences(*log_heights)
    log_ranges = (np.log(values) / _RANGE_ERROR for values in (ranges, measured_ranges))
    costs += np.fmax(np.minimum(compute_squared_differences(*log_ranges), _MAX_RANGE_COST), 0)
    for axis in range(2):
        variances = (boxes["covariance"][:, axis, axis] + noises).astype(np.float32)[:, None]
        offsets = compute_squared_differences(boxes["mean"][:, axis], measured["mean"][:, axis])
        slack = compute_squared_differences(boxes["size"][:, axis], measured["size"][:, axis])
        costs += offsets / (variances + slack / 8)
        costs += np.log(variances / noises[:, None], dtype=np.float32)
    return costs


def assign_pairs(costs: np.ndarray, max_cost: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and columns of the optimal assignment; no pair costs `max_cost` or more."""
    if not costs.size:
        return np.empty(0, int), np.empty(0, int)
    columns = lap.lapjv(np.fmin(costs, max_cost), extend_cost=True, return_cost=False)[0]
    rows = np.flatnonzero(columns >= 0)
    rows = rows[costs[rows, columns[rows]] < max_cost]
    return rows, columns[rows]


def _compute_squared_scales(boxes: np.ndarray) -> np.ndarray:
    widths, heights = boxes["size"].T
    return np.maximum(np.maximum(widths, heights), _MIN_SCALE) ** 2
