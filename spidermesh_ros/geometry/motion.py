"""Estimation of the tracks' positions and velocities in the horizontal plane of one frame."""

import math
from typing import NamedTuple

import numpy as np

from spidermesh_ros.classes import CAR, PERSON
from spidermesh_ros.geometry import kalman
from spidermesh_ros.geometry.detection import GROUND, BoundingBox3D, Detection
from spidermesh_ros.geometry.projection import GroundView
from spidermesh_ros.geometry.transforms import Pose

NO_RANGE, _GROUND_RANGE, _SENSOR_RANGE = range(3)  # the range sources, from worst to best
MOTION = np.dtype(
    [
        ("mean", float, 4),  # x, y, vx and vy, in metres and m/s
        ("covariance", float, (4, 4)),
        ("noise_density", float),
        ("z", float),
        ("width", float),  # a moving average, in metres
        ("source", int),  # the state is invalid while this is NO_RANGE
        ("outlier_count", int),  # consecutive
    ]
)

# Standard deviations of a measurement's errors that are independent between frames.
_OUTLINE_ERROR = 2.5  # pixels
_PITCH_ERROR = math.radians(0.1)
_POSITION_ERROR = 0.07  # metres
_SENSOR_ERROR = 0.003  # of the range
# Along an axis on which the object's end is hidden. The bias drifts as more of the object appears,
# so the filter's value is far above its size, to keep it out of the velocity.
_PARTIAL_ERROR = 5.0  # metres

# Standard deviations of slowly changing errors, which only the published covariance includes.
_SLOPE_ERROR = math.radians(0.5)
_HIDDEN_RANGE_ERROR = 0.25  # of the range
_HIDDEN_SIDE_ERROR, _HIDDEN_CAR_ERROR = 0.25, 1.0  # metres

# The standard deviation of a new track's velocity in m/s, and the acceleration noise in m²/s³.
_PERSON_SPEED, _VEHICLE_SPEED = 2.0, 6.0
_PERSON_NOISE, _VEHICLE_NOISE = 0.3, 0.5
_GATE = 13.8  # the 99.9% quantile of chi-squared with two degrees of freedom
_MAX_OUTLIERS = 2
_WIDTH_SMOOTHING = 0.3
_ADJACENCY = 3  # pixels


class Measurements(NamedTuple):
    """The 3-D boxes of N detections in the tracking frame. Rows without a range are NaN."""

    positions: np.ndarray  # Nx3
    yaws: np.ndarray  # of the lines of sight
    ranges: np.ndarray
    widths: np.ndarray
    range_variances: np.ndarray
    lateral_variances: np.ndarray
    sources: np.ndarray
    noise_densities: np.ndarray
    speed_variances: np.ndarray  # of a new track
    base_covariances: np.ndarray  # Nx3x3, of the positions in the base frame, with their biases


def create_measurements(
    detections: list[Detection],
    boxes: list[BoundingBox3D | None],
    corners: np.ndarray,
    view: GroundView,
    base_pose: Pose | None,
) -> Measurements:
    """Convert the 3-D `boxes` of `detections` to measurements with their errors.

    Args:
        detections: The frame's detections.
        boxes: The box of each, in the base frame.
        corners: The Nx4 left, top, right and bottom of each, in pixels.
        view: The camera.
        base_pose: The base frame's pose in the tracking frame, or None to track in the base frame.
    """
    rows = [(*b.position, b.yaw, b.range, b.size[1]) if b else (math.nan,) * 6 for b in boxes]
    values = np.array(rows).reshape(-1, 6)
    positions, (yaws, ranges, widths) = values[:, :3], values[:, 3:].T
    is_ground = np.array([detection.source == GROUND for detection in detections], bool)
    categories = np.array([detection.component.category for detection in detections], str)
    is_person, is_car = categories == PERSON, categories == CAR

    pixel_variance = (_OUTLINE_ERROR / view.lens.focal_length) ** 2
    # The squared derivative of a ground range by the ray's pitch.
    sensitivities = is_ground * (ranges**2 / view.height + view.height) ** 2
    range_variances = sensitivities * (pixel_variance + _PITCH_ERROR**2)
    range_variances += _POSITION_ERROR**2 + (_SENSOR_ERROR * ranges) ** 2
    vertical_variances = _POSITION_ERROR**2 + pixel_variance * ranges**2
    is_truncated = (corners[:, 0] <= 0) | (corners[:, 2] >= view.lens.width)
    is_occluded, is_base_hidden = _find_occlusions(corners, ranges, is_car)
    is_base_hidden = is_base_hidden | (corners[:, 3] >= view.lens.height)
    is_side_hidden = is_truncated | is_occluded
    # The ground contact, or a car's nearest point, may be in the hidden part.
    is_range_biased = is_ground & (is_occluded | is_base_hidden) | (is_truncated & is_car)

    covariances = np.zeros((len(rows), 3, 3))
    biases = sensitivities * _SLOPE_ERROR**2 + is_range_biased * (_HIDDEN_RANGE_ERROR * ranges) ** 2
    lateral_biases = is_side_hidden * np.where(is_car, _HIDDEN_CAR_ERROR, _HIDDEN_SIDE_ERROR) ** 2
    covariances[:, :2, :2] = kalman.create_plane_covariances(
        yaws, range_variances + biases, vertical_variances + lateral_biases
    )
    covariances[:, 2, 2] = vertical_variances

    range_variances += is_range_biased * _PARTIAL_ERROR**2
    lateral_variances = vertical_variances + is_side_hidden * _PARTIAL_ERROR**2
    is_slow = is_person & (base_pose is not None)  # else the velocity includes the robot's
    if base_pose is not None:
        positions = base_pose.transform_points(positions.T).T
        yaws = yaws + math.atan2(base_pose.rotation[1, 0], base_pose.rotation[0, 0])
    return Measurements(
        positions, yaws, ranges, widths, range_variances, lateral_variances,
        np.isfinite(ranges) * np.where(is_ground, _GROUND_RANGE, _SENSOR_RANGE),
        np.where(is_slow, _PERSON_NOISE, _VEHICLE_NOISE),
        np.where(is_slow, _PERSON_SPEED**2, _VEHICLE_SPEED**2),
        covariances,
    )  # fmt: skip


def _find_occlusions(
    corners: np.ndarray, ranges: np.ndarray, is_car: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return whether each box is a car with an occluded side, and whether a car hides its base.

    Other objects are narrow, so `update_motion` bounds the effect of an occlusion by their width.
    """
    is_side_occluded = np.zeros(len(corners), bool)
    if not is_car.any():
        return is_side_occluded, is_side_occluded
    left, top, right, bottom = corners.T
    car_left, car_top, car_right, car_bottom = corners[is_car].T[:, :, None]
    car_ranges = ranges[is_car][:, None]
    is_level = (top < car_bottom) & (bottom > car_top)
    starts, ends = left - _ADJACENCY, right + _ADJACENCY
    is_touching = (starts < car_left) & (car_left < ends) | (starts < car_right) & (
        car_right < ends
    )
    is_side_occluded[is_car] = (is_level & is_touching & (ranges < car_ranges)).any(1)
    centres = (left + right) / 2
    is_behind = is_level & (bottom < car_bottom) & (car_left < centres) & (centres < car_right)
    return is_side_occluded, is_behind.any(0)


def update_motion(states: np.ndarray, measured: Measurements) -> None:
    """Correct each `MOTION` state with the measurement of the same index, in place.

    A change of the range source or a persistent outlier moves the position but not the velocity.
    """
    means, covariances, sources = states["mean"], states["covariance"], states["source"]
    has_range, is_new = measured.sources != NO_RANGE, sources == NO_RANGE
    # If an occlusion or a merge moves one side of a box, its centre moves by half as much.
    width_changes = np.where(has_range & ~is_new, measured.widths - states["width"], 0)
    noises = kalman.create_plane_covariances(
        measured.yaws, measured.range_variances, measured.lateral_variances + width_changes**2
    )
    is_comparable = has_range & (measured.sources == sources)
    positions = np.where(is_comparable[:, None], measured.positions[:, :2], np.nan)
    is_applied = kalman.update_states(means, covariances, positions, noises, _GATE)
    states["outlier_count"] = (states["outlier_count"] + has_range) * ~is_applied
    states["width"] += _WIDTH_SMOOTHING * width_changes
    np.copyto(states["z"], measured.positions[:, 2], where=has_range)

    is_reset = (measured.sources > sources) | (states["outlier_count"] > _MAX_OUTLIERS)
    if is_reset.any():
        # After outliers from one source, the velocity may be the cause, so it is estimated anew.
        variances = np.where(is_new | is_comparable, measured.speed_variances, covariances[:, 2, 2])
        means[is_new, 2:] = 0
        means[is_reset, :2] = measured.positions[is_reset, :2]
        covariances[is_reset] = kalman.create_covariances(noises, variances)[is_reset]
        states["outlier_count"][is_reset] = 0
        np.copyto(sources, measured.sources, where=is_reset)
        np.copyto(states["width"], measured.widths, where=is_reset)
        np.copyto(states["noise_density"], measured.noise_densities, where=is_reset)
