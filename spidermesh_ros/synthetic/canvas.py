"""Perspective rasterization of shapes into colour, thermal and label images simultaneously."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from spidermesh_ros.classes import MFNET, get_class_names

HEIGHT, WIDTH = 480, 640
HORIZON = 228
FOCAL_LENGTH = 560.0
CAMERA_HEIGHT = 1.3
NEAR = 1.0

# The camera's extrinsics, as `camera_pose`, and intrinsics, as CameraInfo's K. It has no
# distortion.
CAMERA_POSE = (0.0, 0.0, CAMERA_HEIGHT, 0.0, 0.0, 0.0)
CAMERA_MATRIX = (FOCAL_LENGTH, 0.0, WIDTH / 2, 0.0, FOCAL_LENGTH, float(HORIZON), 0.0, 0.0, 1.0)

CLASS_NAMES = (*get_class_names(MFNET), "road", "pavement", "building", "vegetation", "sky")
LABEL_IDS = {name: index for index, name in enumerate(CLASS_NAMES)}
_SUBPIXEL_BITS = 3
_CIRCLE = [(np.cos(a), np.sin(a)) for a in np.linspace(0, 2 * np.pi, 14, endpoint=False).tolist()]

Color = tuple[int, ...]
Point = tuple[float, float, float]  # metres to the right, up and ahead


class Material(NamedTuple):
    """A surface's RGB colour, 8-bit thermal intensity, class name and whether it emits light."""

    color: Color
    thermal: int
    label: str = "unlabeled"
    emissive: bool = False


def project_points(points: Sequence[Point]) -> list[tuple[float, float]]:
    """Project 3D points to (column, row) pixels, clamping their depth to at least `NEAR` metres."""
    return [
        (WIDTH / 2 + x * scale, HORIZON + (CAMERA_HEIGHT - y) * scale)
        for x, y, z in points
        for scale in [FOCAL_LENGTH / max(z, NEAR)]
    ]


def _clip_polygon(points: Sequence[Point]) -> list[Point]:
    """Return the part of a convex polygon whose depth is at least `NEAR` metres."""
    clipped = []
    for (x0, y0, z0), (x1, y1, z1) in zip(points, [*points[1:], points[0]], strict=True):
        if z0 >= NEAR:
            clipped.append((x0, y0, z0))
        if (z0 >= NEAR) != (z1 >= NEAR):
            fraction = (NEAR - z0) / (z1 - z0)
            clipped.append((x0 + fraction * (x1 - x0), y0 + fraction * (y1 - y0), NEAR))
    return clipped


class Canvas:
    """The colour, thermal, label and emission buffers of one frame. Coordinates are in metres.

    The camera is `left` metres from the centre of the road, and turned left by `yaw` radians.
    """

    def __init__(self, left: float = 0.0, yaw: float = 0.0) -> None:
        self._left, self._yaw = left, yaw
        self.color = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
        self.thermal = np.zeros((HEIGHT, WIDTH), np.uint8)
        self.labels = np.zeros((HEIGHT, WIDTH), np.uint8)
        self.emission = np.zeros((HEIGHT, WIDTH), np.uint8)

    def draw_polygon(self, points: Sequence[Point], material: Material) -> None:
        """Fill the convex polygon with the 3D vertices `points` in all buffers."""
        if self._left or self._yaw:
            cos, sin, left = math.cos(self._yaw), math.sin(self._yaw), self._left
            points = _clip_polygon(
                [((x + left) * cos + z * sin, y, z * cos - (x + left) * sin) for x, y, z in points]
            )
            if not points:
                return
        corners = (np.array(project_points(points)) * 2**_SUBPIXEL_BITS).astype(np.int32)
        for image, value in (
            (self.color, material.color),
            (self.thermal, (material.thermal,)),
            (self.labels, (LABEL_IDS[material.label],)),
            (self.emission, (255 * material.emissive,)),
        ):
            cv2.fillConvexPoly(image, corners, value, cv2.LINE_8, _SUBPIXEL_BITS)

    def draw_ground(
        self, left: float, right: float, near: float, far: float, material: Material
    ) -> None:
        """Draw a ground rectangle from x = `left` to `right` and from z = `near` to `far`."""
        corners = [(left, 0, near), (right, 0, near), (right, 0, far), (left, 0, far)]
        self.draw_polygon(corners, material)

    def draw_wall(
        self, x: float, heights: tuple[float, float], near: float, far: float, material: Material
    ) -> None:
        """Draw a vertical rectangle parallel to the street at `x`; `heights` is (bottom, top)."""
        low, high = heights
        corners = [(x, low, near), (x, high, near), (x, high, far), (x, low, far)]
        self.draw_polygon(corners, material)


class Billboard(NamedTuple):
    """A camera-facing plane with its origin on the ground at (`x`, `z`). Units are metres."""

    canvas: Canvas
    x: float
    z: float

    def draw_shape(self, points: Sequence[tuple[float, float]], material: Material) -> None:
        """Draw the convex polygon with the (x, height) vertices `points`."""
        self.canvas.draw_polygon([(self.x + x, y, self.z) for x, y in points], material)

    def draw_box(
        self, left: float, right: float, low: float, high: float, material: Material
    ) -> None:
        """Draw a rectangle from x = `left` to `right` between the heights `low` and `high`."""
        self.draw_shape([(left, low), (right, low), (right, high), (left, high)], material)

    def draw_trapezium(
        self, low: float, high: float, base: float, top: float, material: Material
    ) -> None:
        """Draw a centred trapezium with the half-widths `base` at `low` and `top` at `high`."""
        self.draw_shape([(-base, low), (base, low), (top, high), (-top, high)], material)

    def draw_disc(self, x: float, y: float, radius: float, material: Material) -> None:
        """Draw a filled circle of `radius` around (`x`, `y`)."""
        self.draw_shape([(x + radius * dx, y + radius * dy) for dx, dy in _CIRCLE], material)

    def draw_limb(
        self,
        start: tuple[float, float],
        end: tuple[float, float],
        radius: float,
        material: Material,
    ) -> None:
        """Draw a thick line from `start` to `end` that extends `radius` to either side."""
        (x0, y0), (x1, y1) = start, end
        scale = radius / float(np.hypot(x1 - x0, y1 - y0))
        dx, dy = (y1 - y0) * scale, (x0 - x1) * scale
        corners = [(x0 - dx, y0 - dy), (x0 + dx, y0 + dy), (x1 + dx, y1 + dy), (x1 - dx, y1 - dy)]
        self.draw_shape(corners, material)
