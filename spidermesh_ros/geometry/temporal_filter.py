"""Obstacle persistence: over frames that miss an obstacle, and while it is in the blind zone."""

from collections import deque
from typing import NamedTuple

import numpy as np

from spidermesh_ros.geometry.elevation import Elevation
from spidermesh_ros.geometry.polar_grid import PolarGrid
from spidermesh_ros.geometry.projection import GroundView
from spidermesh_ros.geometry.ray_casting import Rays
from spidermesh_ros.geometry.transforms import Pose

# Frames further apart are treated as unrelated, as after a pause or when a bag loops.
MAX_FRAME_GAP = 2 * 10**9  # nanoseconds
HOLD_FRAMES = 2  # an obstacle stays for this many frames in which it is not detected

# The age is counted in frames.
_POINT = np.dtype([("position", complex), ("height", float), ("age", int), ("is_measured", bool)])
_RESOLUTION = 0.05  # metres; stored points are merged within cells of this size
_RADIUS = 0.1  # metres around a stored point that no ray may clear
_MATCH_DISTANCE = 0.3  # metres; a stored point this near to a current obstacle belongs to it
_RETENTION_RATIO = 2  # points are kept up to this multiple of the blind zone's range
_PROBE_FRACTIONS = np.linspace(0.1, 0.8, 16)  # of an upright obstacle's height


class Recall(NamedTuple):
    """The range of the earlier obstacles on each bearing, in metres, or +inf."""

    held: np.ndarray  # of the last `HOLD_FRAMES` frames, on ground that is in view
    hidden: np.ndarray  # in the blind zone


class ObstacleMemory:
    """The obstacle points of earlier frames, which move with the robot's odometry.

    A point in view expires after `HOLD_FRAMES`. One in the blind zone stays until the robot has
    left it behind, or a sensor sees through its position. That needs odometry.
    """

    def __init__(self) -> None:
        self._points = np.empty(0, _POINT)  # in the base frame of the last update
        self._blind_positions: deque[np.ndarray] = deque(maxlen=HOLD_FRAMES)  # per frame
        self._stamp = 0
        self._pose: Pose | None = None

    def move_points(self, stamp: int, pose: Pose | None) -> None:
        """Advance to a frame at `stamp` nanoseconds, whose base frame has the odometry `pose`."""
        points = self._points
        points["age"] += 1
        is_unrelated = abs(stamp - self._stamp) > MAX_FRAME_GAP
        if is_unrelated:
            self._blind_positions.clear()
        if pose and self._pose and stamp >= self._stamp:
            x, y = points["position"].real, points["position"].imag
            x, y, _ = (pose.invert() @ self._pose).transform_points(np.stack([x, y, 0 * x]))
            points["position"] = x + 1j * y
        elif is_unrelated:
            self._points = points[:0]
        elif not self._pose:
            self._points = points[points["age"] <= HOLD_FRAMES]
        # During a short gap in the odometry, the points stay in the frame of its last pose.
        if pose or not len(self._points) or not self._pose:
            self._pose, self._stamp = pose, stamp

    def update_points(
        self, grid: PolarGrid, rays: Rays, free_mask: np.ndarray, elevations: list[Elevation]
    ) -> Recall:
        """Drop the points that this frame disproves, recall the others, and add its own."""
        points, ends = self._points, np.where(rays.is_occluded, np.inf, rays.ends)
        bearings, ranges = grid.find_bearings(points["position"]), np.abs(points["position"])
        starts = np.append(np.where(rays.is_too_close, np.inf, rays.starts), np.inf)
        is_in_view, is_recent = ranges >= starts[bearings], points["age"] <= HOLD_FRAMES
        rings = np.searchsorted(grid.ranges[:-1], ranges[is_in_view])
        is_recent[is_in_view] &= ~rays.is_verified[bearings[is_in_view], rings]
        is_visible = _find_sensor_coverage(points, bearings, grid, elevations)
        is_recent &= ~(points["is_measured"] & is_visible)  # the sensor does not miss frames
        blind_range = min(rays.starts[rays.is_complete].max(initial=0), grid.ranges[-1])
        is_kept = ~is_in_view & (ranges < _RETENTION_RATIO * (blind_range or grid.ranges[-1]))
        is_kept &= ~is_visible
        upright = np.flatnonzero(is_kept & ~is_recent & (points["height"] > 0))
        is_kept[upright] = ~_find_departed_points(points[upright], grid.view, free_mask)

        # An obstacle that is too close may still be at the nearest visible ground.
        blind_ends = np.where(rays.is_too_close, ends + _MATCH_DISTANCE, rays.starts)
        is_hidden = (is_kept | is_recent) & (ranges < np.append(blind_ends, 0)[bearings])
        # A point at or behind this frame's obstacle needs no recall: no ray clears it.
        located = np.append(np.where(rays.is_too_close, np.inf, ends), np.inf)
        is_hidden &= ranges < located[bearings] - _MATCH_DISTANCE
        recall = Recall(
            grid.compute_min_ranges(points["position"][is_recent & is_in_view]),
            grid.compute_min_ranges(points["position"][is_hidden], _RADIUS),
        )
        hit = np.flatnonzero(np.isfinite(ends) & ~rays.is_too_close)
        new = np.zeros(len(hit), _POINT)
        new["position"], new["height"] = ends[hit] * grid.directions[hit], rays.heights[hit]
        new["is_measured"] = rays.is_measured[hit]
        old = _merge_points(points[is_kept & ~is_recent])
        self._points = np.concatenate([old, points[is_recent], new])
        return recall

    def exchange_blind_positions(self, positions: np.ndarray) -> np.ndarray:
        """Store this frame's assumed `positions` in the blind zone, and return the recent ones.

        They are not measured, so they stay fixed in the base frame and expire after `HOLD_FRAMES`.
        """
        previous = np.concatenate([positions[:0], *self._blind_positions])
        self._blind_positions.append(positions)
        return previous


def _merge_points(points: np.ndarray) -> np.ndarray:
    """Keep one upright point and one other point per cell, which bounds their number."""
    cells = np.round(points["position"] / _RESOLUTION)
    keys = (cells.real * 1e6 + cells.imag) * 2 + (points["height"] > 0)
    return points[np.sort(np.unique(keys, return_index=True)[1])]


def _find_departed_points(
    points: np.ndarray, view: GroundView, free_mask: np.ndarray
) -> np.ndarray:
    """Return whether the camera sees free ground through the position of each upright point."""
    departed, positions = np.zeros(len(points), bool), points["position"]
    if not len(points):
        return departed
    z = view.ground_z + _PROBE_FRACTIONS[:, None] * points["height"]
    probes = np.stack(np.broadcast_arrays(positions.real, positions.imag, z)).reshape(3, -1)
    indices, columns, rows = view.lens.project_points(view.pose.invert().transform_points(probes))
    # Take the lowest probe in view, since behind a higher one there need not be ground.
    owners, lowest = np.unique(indices % len(points), return_index=True)
    departed[owners] = free_mask[rows[lowest], columns[lowest]]
    return departed


def _find_sensor_coverage(
    points: np.ndarray, bearings: np.ndarray, grid: PolarGrid, elevations: list[Elevation]
) -> np.ndarray:
    """Return whether each point is upright and so tall that a range sensor would measure it now."""
    is_covered, tops = np.zeros(len(points), bool), _PROBE_FRACTIONS[-1] * points["height"]
    ranges = np.abs(points["position"])
    for elevation in elevations:
        # A cloud that is given in the base frame does not tell the sensor's height.
        sensor_height = max(elevation.sensor_height, grid.view.height)
        ground_ranges = np.append(elevation.ground_ranges, np.inf)[bearings]
        lowest_beam = np.maximum(sensor_height * (1 - ranges / ground_ranges), 0)
        is_unoccluded = ranges < np.append(elevation.ranges, -np.inf)[bearings] + _MATCH_DISTANCE
        is_covered |= (lowest_beam < tops) & is_unoccluded
    return is_covered
