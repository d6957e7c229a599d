"""Laser scans from each frame's rays: for each bearing, the range at which free ground ends."""

from typing import NamedTuple

import cv2
import numpy as np

from spidermesh_ros.classes import BIKE, CAR, PERSON
from spidermesh_ros.geometry.components import create_class_table
from spidermesh_ros.geometry.elevation import Elevation
from spidermesh_ros.geometry.frame_inputs import FrameInputs
from spidermesh_ros.geometry.free_space import FreeSpace
from spidermesh_ros.geometry.polar_grid import BEARING_STEP, PolarGrid
from spidermesh_ros.geometry.ray_casting import Rays, cast_rays
from spidermesh_ros.geometry.temporal_filter import ObstacleMemory

_EPSILON = 1e-3  # metres; Nav2's obstacle layer drops a range that equals range_max
_EDGE_KERNEL = np.ones((1, 25), np.uint8)  # bearings within 3 degrees of an unknown one never mark
_CONTACT_DISTANCE = 0.05  # metres from the origin, and so inside any footprint
_NEAR_EDGE_RATIO = 1.25  # of the distance ahead at which most bearings enter the view
_PATH_HALF_WIDTH = 0.5  # metres on either side of the camera's axis


class Scan(NamedTuple):
    """The fields of a LaserScan.

    As in REP 117, +inf is free up to `range_max`, -inf is too close to measure, and NaN is unknown.
    """

    angle_min: float
    angle_max: float
    angle_increment: float
    range_min: float
    range_max: float
    ranges: np.ndarray  # float32

    @property
    def angles(self) -> np.ndarray:
        """The bearing of each range, in radians."""
        return self.angle_min + self.angle_increment * np.arange(len(self.ranges))


class Scans(NamedTuple):
    """The two scans of one frame, on the same bearings."""

    costmap: Scan  # marks only where an obstacle is, on bearings that it can clear again
    collision: Scan  # has a finite range for every obstacle, the nearest plausible one if unknown


class Scanner:
    """Computes the scans of one camera. Call it in frame order."""

    def __init__(self) -> None:
        self._memory = ObstacleMemory()

    def compute_scans(
        self,
        frame: FrameInputs,
        grid: PolarGrid,
        free_space: FreeSpace,
        elevations: list[Elevation],
    ) -> Scans:
        """Return the scans of `frame` on `grid`, with the range sensors' `elevations`."""
        rays = cast_rays(frame, grid, free_space, elevations)
        self._memory.move_points(frame.stamp, frame.base_pose)
        held, hidden = self._memory.update_points(grid, rays, free_space.free, elevations)
        ends = np.minimum(rays.ends, held) if frame.settings.steady else rays.ends

        nearest = _estimate_blind_ranges(grid, rays, hidden, frame.names)
        too_close = nearest[rays.is_too_close] * grid.directions[rays.is_too_close]
        previous = self._memory.exchange_blind_positions(too_close)
        if frame.settings.steady and len(previous):
            hidden = np.minimum(hidden, grid.compute_min_ranges(previous))
        is_hidden = hidden < ends

        min_range = min([rays.starts.min(), grid.ranges[-1], *(e.min_range for e in elevations)])
        is_too_close = rays.is_too_close | is_hidden | (ends < min_range - _EPSILON)
        ranges = np.where(rays.is_complete, np.where(is_too_close, -np.inf, ends), np.nan)
        # A costmap cell that the outermost ray marks may lie beside every ray that clears.
        interior = cv2.erode(rays.is_complete.view(np.uint8)[None], _EDGE_KERNEL, borderValue=0)[0]
        ranges[np.isfinite(ranges) & (interior == 0)] = np.nan
        ranges[rays.is_uncertain | (rays.is_occluded & (ranges == rays.ends))] = np.nan

        collision = np.minimum(np.minimum(ends, nearest), np.where(is_hidden, hidden, np.inf))
        collision[np.isinf(collision) & ~rays.is_complete] = np.nan
        return Scans(
            _create_scan(grid, min_range - _EPSILON, ranges), _create_scan(grid, 0, collision)
        )


def _estimate_blind_ranges(
    grid: PolarGrid, rays: Rays, hidden: np.ndarray, names: tuple[str, ...]
) -> np.ndarray:
    """Return the range to assume on each bearing that is too close to measure, and else +inf.

    A person or bike may be anywhere in the blind zone, and so counts as touching the robot. So
    does a car or an obstacle in the robot's path, unless `hidden` has its stored range. Anything
    else is beside the path, and is mostly a verge.
    """
    ranges, close = np.full(len(hidden), np.inf), np.flatnonzero(rays.is_too_close)
    if not len(close):
        return ranges
    is_person, is_car = (
        create_class_table(names, classes)[rays.start_labels] > 0
        for classes in ((PERSON, BIKE), (CAR,))
    )
    axis = np.exp(-1j * np.angle(complex(*grid.view.pose.rotation[:2, 2])))
    starts = np.minimum(rays.starts, grid.ranges[-1])
    offsets = (starts * grid.directions - grid.view.nadir) * axis  # ahead and left of the camera
    may_touch = is_person | (np.isinf(hidden) & (is_car | (abs(offsets.imag) < _PATH_HALF_WIDTH)))
    # A bearing that enters the view from the side does not start at the blind zone.
    may_touch &= offsets.real < _NEAR_EDGE_RATIO * np.median(offsets.real[np.isfinite(rays.starts)])
    assumed = np.where(may_touch, _CONTACT_DISTANCE, rays.ends)
    ranges[close] = np.minimum(assumed, hidden)[close]
    return ranges


def _create_scan(grid: PolarGrid, min_range: float, ranges: np.ndarray) -> Scan:
    first, last = grid.angles[[0, -1]].tolist()
    limit = float(grid.ranges[-1])
    ranges = np.where(np.isfinite(ranges), np.minimum(ranges, limit - _EPSILON), ranges)
    return Scan(first, last, BEARING_STEP, float(min_range), limit, ranges.astype(np.float32))
