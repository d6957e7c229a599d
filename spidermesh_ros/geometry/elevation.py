"""Ground segmentation of lidar or depth points: the local ground, and what stands on it."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from spidermesh_ros.geometry.polar_grid import BEARING_STEP, PolarGrid, close_range_gaps
from spidermesh_ros.geometry.settings import GeometrySettings
from spidermesh_ros.geometry.transforms import Pose

_SECTOR_BEARINGS = 4  # a cell is 1 degree wide
_CELL_LENGTH = 0.25  # metres
# Fewer returns in 3x3 cells are dust, rain or an edge of the robot: a count, and a fraction of a
# sector's returns at a range of 1 m, which falls with the range.
_MIN_POINTS, _MIN_POINT_FRACTION = 2, 0.05
_PIT_KERNEL = np.ones((5, 5), np.uint8)  # a narrower pit is a reflection below the ground
_GROUND_TOLERANCE = 0.03  # metres
_FLAT_TOLERANCE = 0.07  # metres; the height range of a cell that holds no small obstacle
_EMPTY = np.float32(1e6)


class Elevation(NamedTuple):
    """What one range sensor measures on a `PolarGrid`. All values are metres."""

    ranges: np.ndarray  # of each bearing's nearest obstacle, or +inf
    heights: np.ndarray  # of that obstacle above the local ground
    ground: np.ndarray  # the height of each grid cell above the ground plane
    is_flat: np.ndarray  # uint8 per grid cell: it has returns, all at the height of the ground
    ground_ranges: np.ndarray  # of each bearing's nearest return from the ground, or +inf
    sensor_height: float  # above the ground plane
    min_range: float  # of any return


def measure_elevation(
    points: np.ndarray, pose: Pose, grid: PolarGrid, settings: GeometrySettings, noise: float = 0.0
) -> Elevation | None:
    """Separate the ground from obstacles, or return None if no point is within `grid`.

    The local ground is the highest surface below all points that rises by at most `max_slope`
    along a bearing. A point between `obstacle_min_height` and `obstacle_max_height` above it is an
    obstacle.

    Args:
        points: 3xN float32 positions, in metres; they may be NaN.
        pose: The pose of the points' frame in the base frame.
        grid: The scan's bearings and ranges.
        settings: The slope and height limits, and `scan_min_range`.
        noise: The sensor's height error in metres, which is added to `obstacle_min_height`.
    """
    min_height = settings.obstacle_min_height + noise
    bearings, ranges, z = _convert_to_polar(points, pose, grid, settings, min_height)
    if not len(z):
        return None
    sectors = np.arange(len(grid.angles)) // _SECTOR_BEARINGS
    shape = sectors[-1] + 1, int(grid.ranges[-1] / _CELL_LENGTH) + 2
    cells = bearings // _SECTOR_BEARINGS * shape[1] + (ranges / _CELL_LENGTH).astype(np.intp)
    lowest = np.full(shape, _EMPTY)
    np.minimum.at(lowest.ravel(), cells, z)
    lowest = _fill_pits(lowest)
    envelope = _compute_envelope(lowest, settings.max_slope)

    clearances = z - envelope.take(cells)
    raised = np.flatnonzero(clearances > min_height)
    is_ground = lowest <= envelope + _GROUND_TOLERANCE
    is_ground.ravel()[cells[raised[clearances[raised] < settings.obstacle_max_height]]] = False
    ground = _interpolate_ground(lowest, is_ground)

    heights = z[raised] - ground.take(cells[raised])
    is_obstacle = heights < settings.obstacle_max_height
    counts = np.bincount(cells[raised[is_obstacle]], minlength=lowest.size).reshape(shape)
    support = cv2.boxFilter(
        counts.astype(np.float32), -1, (3, 3), normalize=False, borderType=cv2.BORDER_CONSTANT
    )
    density = len(z) / np.count_nonzero((lowest < _EMPTY).any(1))
    min_counts = np.maximum(_MIN_POINT_FRACTION * density / ranges[raised], _MIN_POINTS)
    is_obstacle &= support.take(cells[raised]) >= min_counts
    obstacles, tops = raised[is_obstacle], np.zeros(shape, np.float32)
    np.maximum.at(tops.ravel(), cells[obstacles], heights[is_obstacle])
    nearest = np.full(len(sectors), np.inf, np.float32)
    np.minimum.at(nearest, bearings[obstacles], ranges[obstacles])
    nearest[1:] = np.minimum(nearest[1:], nearest[:-1])  # a return blocks the ray on either side
    nearest = close_range_gaps(nearest)
    rings = (np.minimum(nearest, grid.ranges[-1]) / _CELL_LENGTH).astype(np.intp)
    ground_ranges = np.where(is_ground.any(1), (is_ground.argmax(1) + 1) * _CELL_LENGTH, np.inf)
    highest = np.full(shape, -_EMPTY)
    is_low = clearances < settings.obstacle_max_height
    np.maximum.at(highest.ravel(), cells[is_low], z[is_low])
    grid_rings = (grid.ranges / _CELL_LENGTH).astype(np.intp)
    return Elevation(
        nearest,
        cv2.dilate(tops, np.ones((3, 3), np.uint8))[sectors, rings],
        ground.take(grid_rings, 1).take(sectors, 0),
        _find_flat_cells(highest, lowest, is_ground).take(grid_rings, 1).take(sectors, 0),
        ground_ranges[sectors],
        float(pose.translation[2]) - grid.view.ground_z,
        float(ranges.min()),
    )


def _convert_to_polar(
    points: np.ndarray, pose: Pose, grid: PolarGrid, settings: GeometrySettings, max_depth: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the preceding bearing's index, the range and the height of each valid point.

    A point more than `max_depth` metres below the steepest descent is a reflection.
    """
    if not points.size:
        return np.empty(0, np.intp), np.empty(0), np.empty(0)
    # Rotate the sector's edge onto the x axis, so that no angle within the sector wraps around.
    half_yaw = -grid.angles[0] / 2
    rotation = 0, 0, math.sin(half_yaw), math.cos(half_yaw)
    pose = Pose.from_quaternion((0, 0, -grid.view.ground_z), rotation) @ pose
    x, y, z = pose.transform_points(points)
    ranges, angles = (row[0] for row in cv2.cartToPolar(x[None], y[None]))
    in_sector = angles < np.float32(len(grid.angles) * BEARING_STEP)
    indices = np.flatnonzero(in_sector & (ranges < np.float32(grid.ranges[-1])))
    ranges, z = ranges.take(indices), z.take(indices)
    bearings = (angles.take(indices) / BEARING_STEP).astype(np.intp).clip(0, len(grid.angles) - 1)
    # The robot itself is behind the camera.
    min_ranges = np.maximum(grid.camera_ranges, settings.scan_min_range)
    is_valid = (ranges > min_ranges.take(bearings)) & (z > -settings.max_slope * ranges - max_depth)
    # Drivers write a missing return as (0, 0, 0), so only points at the sensor's z can be one.
    level = np.flatnonzero(z == z.dtype.type(pose.translation[2]))
    is_valid[level] &= points.take(indices[level], 1).any(0)
    return bearings[is_valid], ranges[is_valid], z[is_valid]


def _fill_pits(lowest: np.ndarray) -> np.ndarray:
    """Apply a morphological closing to the cells that have a return."""
    is_empty = lowest == _EMPTY
    dilated = cv2.dilate(np.where(is_empty, -_EMPTY, lowest), _PIT_KERNEL)
    return np.where(is_empty, _EMPTY, cv2.erode(dilated, _PIT_KERNEL))


def _compute_envelope(lowest: np.ndarray, max_slope: float) -> np.ndarray:
    """Return the upper bound of the ground in each cell, given the cells nearer to the robot."""
    rise = (max_slope * _CELL_LENGTH * (np.arange(lowest.shape[1]) + 1)).astype(np.float32)
    # The robot stands on the ground plane, so the ground up to the first return rises less.
    sectors, first = np.arange(len(lowest)), (lowest < _EMPTY).argmax(1)
    bounds = lowest - rise
    bounds[sectors, first] = np.minimum(bounds[sectors, first], -rise[first] / 2)
    return np.minimum.accumulate(np.minimum(bounds, 0), 1) + rise


def _interpolate_ground(lowest: np.ndarray, is_ground: np.ndarray) -> np.ndarray:
    """Interpolate each sector linearly from the origin through its ground cells, then level."""
    rings = np.arange(lowest.shape[1])
    heights = np.where(is_ground, lowest, 0)
    before = np.maximum.accumulate(np.where(is_ground, rings, 0), 1)
    after = np.minimum.accumulate(np.where(is_ground, rings, len(rings))[:, ::-1], 1)[:, ::-1]
    after = np.where(after < len(rings), after, before)
    offsets = np.arange(0, lowest.size, len(rings))[:, None]
    start, end = heights.take(offsets + before), heights.take(offsets + after)
    fractions = np.divide(rings - before, np.maximum(after - before, 1), dtype=np.float32)
    return start + (end - start) * fractions


def _find_flat_cells(highest: np.ndarray, lowest: np.ndarray, is_ground: np.ndarray) -> np.ndarray:
    """Return a uint8 mask of the cells that have level ground in them or on both sides."""
    kernel = np.ones((1, 3), np.uint8)
    is_level = highest - cv2.erode(lowest, kernel) < _FLAT_TOLERANCE
    return cv2.morphologyEx(is_ground.view(np.uint8), cv2.MORPH_CLOSE, kernel) & is_level
