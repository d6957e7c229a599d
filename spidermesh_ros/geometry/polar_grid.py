"""A polar grid on the ground around `base_frame`'s origin, with the pixel of each cell."""

import math
from functools import cached_property

import cv2
import numpy as np

from spidermesh_ros.errors import UserError
from spidermesh_ros.geometry.projection import GroundView

BEARING_STEP = math.radians(0.25)  # 7 cm at 15 m, about a costmap's cell
RANGE_RATIO = 1.01
_MIN_RANGE = 0.05
_GAP_KERNEL = np.ones((1, 5), np.uint8)  # a lidar's beams are up to 1 degree apart
_PROBE_HEIGHT = 0.2  # of the camera's height; the step of the numerical derivative


class PolarGrid:
    """The bearings and ranges of the visible ground. Arrays on it are bearing x range.

    Positions are complex numbers x + iy, in metres in the base frame.
    """

    def __init__(self, view: GroundView, min_range: float, max_range: float) -> None:
        """Precompute the grid for `view`, from `min_range` to `max_range` metres.

        Raises:
            UserError: `min_range` is not below `max_range`, or no ground is in view.
        """
        self.view = view
        self.angles, ranges = _find_sector(view, max(min_range, _MIN_RANGE), max_range)
        self.directions = np.exp(1j * self.angles)
        # The range of the camera's own position along each bearing.
        self.camera_ranges = np.maximum((view.nadir * self.directions.conj()).real, 0)
        pixels = _project_cells(view, self.directions[:, None] * ranges)
        # Nav2 clears up to range_max, so that has to be within the view.
        visible = pixels[..., 0] >= 0
        middle = visible[len(visible) // 3 : len(visible) * 2 // 3 + 1]
        excess = middle[:, ::-1].argmax(1)[middle.any(1)].max(initial=0)
        count = max(len(ranges) - excess, 2)
        self.ranges, self.pixels = ranges[:count], pixels[:, :count].copy()

    def compute_pixels(self, heights: np.ndarray) -> np.ndarray:
        """Return `pixels` for cells that lie `heights` metres above the ground plane."""
        planes, gradients, lower, upper = self._pixel_model
        moved = gradients * heights
        moved += planes
        np.minimum(np.maximum(moved, lower, out=moved), upper, out=moved)
        return cv2.merge(list(moved.astype(np.int16)))

    def find_bearings(self, positions: np.ndarray) -> np.ndarray:
        """Return the bearing index of each position; it is `len(angles)` outside the sector."""
        offsets = (np.angle(positions) - self.angles[0] + BEARING_STEP / 2) % math.tau
        return np.minimum((offsets / BEARING_STEP).astype(np.intp), len(self.angles))

    def compute_min_ranges(self, positions: np.ndarray, radius: float = 0.0) -> np.ndarray:
        """Return each bearing's least range among discs of `radius` at `positions`, or +inf."""
        ranges = np.full(len(self.angles) + 1, np.inf)
        np.minimum.at(ranges, self.find_bearings(positions), np.abs(positions))
        ranges = ranges[:-1]
        if not radius:
            return close_range_gaps(ranges)
        hit = np.flatnonzero(np.isfinite(ranges))
        covers = np.abs(self.angles - self.angles[hit, None]) <= np.arctan2(
            radius, ranges[hit, None]
        )
        return np.where(covers, ranges[hit, None], np.inf).min(0, initial=np.inf)

    @cached_property
    def _pixel_model(self) -> np.ndarray:
        """Each cell's coordinate, its change per metre of height, and its lower and upper limits.

        The second axis is (column, row). Both limits are -1 for a cell that is out of view.
        """
        view, step = self.view, _PROBE_HEIGHT * self.view.height
        raised = GroundView(view.lens, view.pose, view.ground_z + step)
        pixels = raised.project_positions(self.directions[:, None] * self.ranges)
        gradients = np.where(pixels < 0, 0, (pixels - self.pixels) / step)
        last_pixel = view.lens.width - 1, view.lens.height - 1
        limits = (np.where(self.pixels < 0, -1, limit) for limit in (0, last_pixel))
        model = np.stack([self.pixels + 0.5, gradients, *limits])
        return np.ascontiguousarray(model.transpose(0, 3, 1, 2), np.float32)


def sample_pixels(image: np.ndarray, pixels: np.ndarray, border_value: int) -> np.ndarray:
    """Return `image` at a 2-D array of int16 (column, row) `pixels`; `border_value` at -1."""
    return cv2.remap(image, pixels, None, cv2.INTER_NEAREST, borderValue=(border_value,))  # type: ignore[call-overload]


def close_range_gaps(ranges: np.ndarray) -> np.ndarray:
    """Fill gaps of up to 1 degree between an obstacle's bearings, without widening it."""
    return cv2.morphologyEx(
        ranges[None], cv2.MORPH_OPEN, _GAP_KERNEL, borderType=cv2.BORDER_REPLICATE
    )[0]


def _find_sector(view: GroundView, low: float, high: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the bearings and ranges of the visible ground, found by a coarse 360-degree search."""
    if low >= high:
        raise UserError("scan_min_range must be below scan_max_range")
    stride, coarse_ratio = 8, 1.15
    axis = view.pose.rotation[:, 2]
    forward = round(math.atan2(axis[1], axis[0]) / BEARING_STEP)
    half_turn = round(math.pi / BEARING_STEP)
    steps = np.arange(forward - half_turn, forward + half_turn)
    ranges = _create_range_steps(low, min(high, view.max_range + abs(view.nadir)), coarse_ratio)
    visible = (
        _project_cells(view, np.exp(1j * BEARING_STEP * steps[::stride, None]) * ranges)[..., 0]
        >= 0
    )
    if not visible.any():
        raise UserError(
            f"the camera sees no ground within {ranges[-1]:.1f} m, as if it pointed above the "
            "horizon; check camera_pose (a positive pitch looks down, in radians) or that the "
            "image's frame in TF is an optical one (z ahead, y down)"
        )
    bearings, rings = np.flatnonzero(visible.any(1)), np.flatnonzero(visible.any(0))
    steps = steps[max(bearings[0] - 1, 0) * stride : (bearings[-1] + 1) * stride + 1]
    nearest = max(low, ranges[rings[0]] / coarse_ratio)
    return steps * BEARING_STEP, _create_range_steps(nearest, ranges[-1], RANGE_RATIO)


def _create_range_steps(low: float, high: float, ratio: float) -> np.ndarray:
    count = math.ceil(math.log(max(high / low, ratio)) / math.log(ratio)) + 1
    return np.geomspace(min(low, high), high, count)


def _project_cells(view: GroundView, positions: np.ndarray) -> np.ndarray:
    pixels = view.project_positions(positions)
    pixels[np.abs(positions - view.nadir) > view.max_range * 1.001] = -1
    return pixels
