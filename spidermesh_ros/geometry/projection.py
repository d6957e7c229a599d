"""Projection between pixels, rays and the ground plane.

A lens is represented by two lookup tables, because interpolating them is ten times as fast as
evaluating its formulas.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np

from spidermesh_ros.errors import UserError
from spidermesh_ros.geometry.transforms import Pose
from spidermesh_ros.sensors.lens import Lens

_ENTRIES = 256  # entries per dimension, which gives subpixel accuracy
_BATCH_SIZE = 32_000  # cv2.remap's limit on the width of a map
# At this angle between a ray and the ground, one degree of pitch or slope adds 50% to a range.
_MIN_GRAZING_ANGLE = math.radians(3)


class Projection:
    """The lookup tables of a lens. Points and rays are 3xN arrays in the optical frame."""

    def __init__(self, lens: Lens) -> None:
        self.height, self.width = lens.size
        self.focal_length = float(lens.matrix[0, 0])
        grid = np.stack(np.meshgrid(*[np.linspace(0, 1, _ENTRIES)] * 2), -1).reshape(-1, 2)
        size = np.array([self.width, self.height])
        rays = lens.unproject_pixels(grid * size - 0.5)
        self._rays = _create_table(rays)
        self._entries_per_pixel = ((_ENTRIES - 1) / size).astype(np.float32)

        # Directions are indexed by stereographic projection, which also covers a fisheye's view.
        planar = np.nan_to_num(rays[:, :2] / (1 + rays[:, 2:]))
        low, high = planar.min(0) - 0.002, planar.max(0) + 0.002
        planar = low + grid * (high - low)
        directions = np.c_[2 * planar, 1 - (planar**2).sum(1)]
        self._pixels = _create_table(lens.project_rays(directions) + 0.5)
        self._low, self._scale = low.tolist(), ((_ENTRIES - 1) / (high - low)).tolist()

    def unproject_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Convert Nx2 (column, row) pixels within the image to 3xN unit rays."""
        x, y = ((pixels.astype(np.float32) + 0.5) * self._entries_per_pixel).T
        return _sample_table(self._rays, x, y)

    def project_points(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the indices of the 3xN `points` that are in view, and their columns and rows."""
        points = points.astype(np.float32, copy=False)
        with np.errstate(all="ignore"):  # NaN fails every test below
            factor = 1 / (compute_norms(points) + points[2])
            x, y = ((points[n] * factor - self._low[n]) * self._scale[n] for n in (0, 1))
            inside = (x >= 0) & (x <= _ENTRIES - 1) & (y >= 0) & (y <= _ENTRIES - 1) & (factor > 0)
        indices = np.flatnonzero(inside)
        columns, rows = _sample_table(self._pixels, x.take(indices), y.take(indices))
        visible = (columns >= 0) & (columns < self.width) & (rows >= 0) & (rows < self.height)
        return indices[visible], columns[visible].astype(np.int32), rows[visible].astype(np.int32)


def get_projection(lens: Lens) -> Projection:
    """Return the `Projection` of `lens`, cached by value as each camera_info creates a new lens."""
    matrix = tuple(lens.matrix.ravel().tolist())
    return _create_projection(lens.width, lens.height, matrix, lens.distortion, lens.model)


def compute_norms(points: np.ndarray) -> np.ndarray:
    """Return the Euclidean norm of each column of the 3xN `points`."""
    return np.sqrt(np.einsum("ij,ij->j", points, points))


@lru_cache(maxsize=4)
def _create_projection(
    width: int, height: int, matrix: tuple[float, ...], distortion: tuple[float, ...], model: str
) -> Projection:
    return Projection(Lens(width, height, matrix, distortion, model))


def _create_table(values: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(values.T, np.float32).reshape(-1, _ENTRIES, _ENTRIES)


def _sample_table(table: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    values = np.empty((len(table), len(x)), np.float32)
    for start in range(0, len(x), _BATCH_SIZE):
        batch = np.s_[None, start : start + _BATCH_SIZE]
        for plane, row in zip(table, values, strict=True):
            cv2.remap(plane, x[batch], y[batch], cv2.INTER_LINEAR, row[batch], cv2.BORDER_REPLICATE)
    return values


@dataclass(frozen=True, eq=False)
class GroundView:
    """A camera above a flat ground plane at the height `ground_z`, in metres in the base frame.

    Ground positions are complex numbers x + iy, so `abs` is a range and `angle` a bearing. A camera
    that is not more than 1 cm above the ground raises `UserError`.
    """

    lens: Projection
    pose: Pose  # of the optical frame, in the base frame
    ground_z: float

    def __post_init__(self) -> None:
        if not self.height > 0.01:
            raise UserError(
                f"the camera is {self.height:.2f} m above the ground; give its height in "
                "camera_pose or TF, or set ground_z to the ground's height in base_frame"
            )

    @property
    def height(self) -> float:
        """The camera's height above the ground, in metres."""
        return float(self.pose.translation[2]) - self.ground_z

    @property
    def nadir(self) -> complex:
        """The ground position directly below the camera."""
        return complex(*self.pose.translation[:2])

    @property
    def max_range(self) -> float:
        """The distance from the nadir, in metres, up to which the flat-ground model is valid."""
        return self.height / math.tan(_MIN_GRAZING_ANGLE)

    def project_positions(self, positions: np.ndarray) -> np.ndarray:
        """Return the (column, row) of ground `positions` on a new last axis; -1 if out of view."""
        points = np.stack([positions.real, positions.imag, np.full(positions.shape, self.ground_z)])
        points = self.pose.invert().transform_points(points.reshape(3, -1))
        visible, columns, rows = self.lens.project_points(points)
        pixels = np.full((positions.size, 2), -1, np.int16)
        pixels[visible, 0], pixels[visible, 1] = columns, rows
        return pixels.reshape(*positions.shape, 2)

    def compute_ray_directions(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the complex unit headings and the slopes (dz per metre) of Nx2 `pixels`."""
        x, y, z = self.pose.rotation @ self.lens.unproject_pixels(pixels)
        heading = x + 1j * y
        scale = 1 / np.maximum(np.abs(heading), 1e-9)
        return heading * scale, z * scale

    def compute_ground_distances(self, slopes: np.ndarray) -> np.ndarray:
        """Return the distance in metres from the nadir at which rays of `slopes` meet the ground.

        The result is NaN for a ray that does not meet the ground within `max_range`.
        """
        return self.height / np.where(-slopes * self.max_range >= self.height, -slopes, np.nan)

    def is_close_to(self, other: "GroundView") -> bool:
        """Return whether `other` gives the same projection to within a fraction of a pixel."""
        same = self.lens is other.lens and self.ground_z == other.ground_z
        return same and self.pose.is_close_to(other.pose, metres=1e-3, radians=3e-4)
