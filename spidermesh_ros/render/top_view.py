"""A bird's-eye view of the scan and the objects, with the robot's x axis pointing up."""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple

import cv2
import numpy as np

from spidermesh_ros.render.mosaic import TILE_SIZE

_UNKNOWN, _FREE, _RING = (32, 32, 32), (62, 84, 70), (105, 105, 105)
_OBSTACLE, _ARROW, _WHITE = (255, 96, 72), (255, 217, 0), (255, 255, 255)
_RING_STEP = 5  # metres
_MARGIN = 28  # pixels, including the space for a title
# The substitute for a missing scan: unknown ranges over a typical camera field of view.
_NO_SCAN = SimpleNamespace(angle_min=-0.4, angle_increment=0.4, range_max=20, ranges=[np.nan] * 3)


class TopViewMarker(NamedTuple):
    """An object to draw. `x`, `y` and `width` are in metres, in the scan's frame."""

    x: float
    y: float
    width: float
    color: tuple[int, int, int]
    text: str = ""
    velocity: tuple[float, float] = (0.0, 0.0)  # m/s, drawn as an arrow of one second's motion


def render_top_view(
    scan: Any, markers: Iterable[TopViewMarker] = (), size: tuple[int, int] = TILE_SIZE
) -> np.ndarray:
    """Draw free ground in green, unknown ground in dark grey, and obstacles and markers on top.

    Args:
        scan: A LaserScan, an object with the same attributes, or None.
        markers: The objects to draw.
        size: The image's (height, width) in pixels.
    """
    scan = scan or _NO_SCAN
    image = np.full((*size, 3), _UNKNOWN, np.uint8)
    ranges = np.asarray(scan.ranges, float)
    headings = np.exp(1j * (scan.angle_min + scan.angle_increment * np.arange(len(ranges))))
    # Points are complex numbers x + iy. Scale the image to fit the sector at any camera yaw.
    outline = np.append(headings * scan.range_max, [0, 1 + 1j, 1 - 1j])
    spans = np.array([np.ptp(outline.real), np.ptp(outline.imag)])
    scale = max(float(((np.array(size) - 1.5 * _MARGIN) / spans).min()), 1e-3)
    middle = outline.imag.max() - spans[1] / 2

    def to_pixel(point: complex) -> tuple[int, int]:
        column = size[1] / 2 - (point.imag - middle) * scale
        return round(column), round(_MARGIN + (outline.real.max() - point.real) * scale)

    origin, half_step = to_pixel(0), np.exp(0.5j * scan.angle_increment)
    for end in (headings * np.minimum(ranges, scan.range_max))[ranges >= 0]:
        wedge = np.array([origin, to_pixel(end / half_step), to_pixel(end * half_step)], np.int32)
        cv2.fillConvexPoly(image, wedge, _FREE)
    for distance in range(_RING_STEP, int(scan.range_max) + 1, _RING_STEP):
        cv2.circle(image, origin, round(distance * scale), _RING, 1, cv2.LINE_AA)
        _draw_caption(image, f"{distance} m", to_pixel(distance - 0.2j), _RING)
    hits = np.isfinite(ranges)
    for end in headings[hits] * ranges[hits]:
        cv2.circle(image, to_pixel(end), 1, _OBSTACLE, cv2.FILLED)
    for marker in markers:
        centre, radius = (
            to_pixel(complex(marker.x, marker.y)),
            max(round(marker.width * scale / 2), 4),
        )
        cv2.circle(image, centre, radius, marker.color, cv2.FILLED, cv2.LINE_AA)
        tip = to_pixel(complex(marker.x, marker.y) + complex(*marker.velocity))
        if tip != centre:
            cv2.arrowedLine(image, centre, tip, _ARROW, 2, cv2.LINE_AA, tipLength=0.15)
        _draw_caption(image, marker.text, (centre[0] + radius + 2, centre[1] - 8), _WHITE)
    cv2.drawMarker(image, origin, _WHITE, cv2.MARKER_TRIANGLE_UP, 10, 2)
    return image


def _draw_caption(
    image: np.ndarray, text: str, corner: tuple[int, int], color: tuple[int, ...]
) -> None:
    baseline = corner[0], corner[1] + 12
    cv2.putText(image, text, baseline, cv2.FONT_HERSHEY_SIMPLEX, 0.4, color, 1, cv2.LINE_AA)
