"""A seeded synthetic street, rendered from an RGB and a thermal camera that drive along it."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from random import Random
from typing import NamedTuple

import cv2
import numpy as np

from spidermesh_ros.classes import MFNET
from spidermesh_ros.synthetic import props
from spidermesh_ros.synthetic.canvas import (
    HEIGHT,
    HORIZON,
    LABEL_IDS,
    WIDTH,
    Billboard,
    Canvas,
    Material,
)

_LENGTH = 84.0  # metres, after which the street repeats
_SPEED = 3.0  # metres per second
_SLALOM_PERIOD = 6.0  # seconds
KERB = 4.6  # metres from the centre of the road to either kerb


class View(NamedTuple):
    """An aligned 480x640 uint8 RGB image, thermal image and label image."""

    rgb: np.ndarray
    thermal: np.ndarray
    labels: np.ndarray  # MFNet class ids


class PropPosition(NamedTuple):
    """The centre of a prop's near side, in metres from the road's centre beside the camera."""

    name: str  # The prop's function in `props` without "draw_", such as "car".
    ahead: float
    left: float


class Pedestrian(NamedTuple):
    """A walking person's position at time 0 and velocity, in the frame of `get_camera_pose`."""

    x: float
    y: float
    vx: float
    vy: float


class _Prop(NamedTuple):
    draw: Callable[[Billboard, Random, float], None]
    x: float
    z: float
    seed: float


class Street:
    """A periodic street whose layout is determined by `seed`. Times are in seconds.

    Args:
        seed: The seed of the layout.
        pedestrians: People who walk. If any are given, they replace the people who stand.
        slalom: The amplitude in metres of the camera's sinusoidal path about the road's centre.
    """

    def __init__(
        self, seed: int = 0, pedestrians: Sequence[Pedestrian] = (), slalom: float = 0.0
    ) -> None:
        self._pedestrians, self._slalom = pedestrians, slalom
        random = Random(seed)
        self._asphalt = random.randint(88, 135)
        self._props = [
            _Prop(
                draw, side * random.uniform(*x_range), start + random.uniform(0, jitter), prop_seed
            )
            for draw, x_range, spacing, jitter in (
                (props.draw_building, (9.5, 10.5), 12, 0),
                (props.draw_tree, (7.0, 8.0), 14, 6),
                (props.draw_lamp, (5.2, 5.3), 28, 8),
                (props.draw_car, (3.1, 3.5), 28, 16),
                (props.draw_person, (1.3, 2.0), 28, 24),
                (props.draw_person, (5.0, 6.4), 21, 16),
                (props.draw_cone, (1.6, 2.2), 28, 24),
                (props.draw_bollard, (4.9, 5.0), 14, 2),
            )
            for side in (-1, 1)
            for start in range(0, int(_LENGTH), spacing)
            for prop_seed in [random.random()]
        ]
        if pedestrians:
            self._props = [prop for prop in self._props if prop.draw is not props.draw_person]

    def get_camera_pose(self, time: float) -> tuple[float, float, float]:
        """Return x along the road and y to its left in metres, and the yaw in radians."""
        frequency = 2 * math.pi / _SLALOM_PERIOD
        lateral_speed = self._slalom * frequency * math.cos(frequency * time)
        yaw = math.atan2(lateral_speed, _SPEED)
        return time * _SPEED, self._slalom * math.sin(frequency * time), yaw

    def render_view(self, time: float, daylight: float = 1.0, glare: float = 0.0) -> View:
        """Render both cameras and the labels at `time`.

        `daylight` and `glare` range from 0 to 1 and affect only the RGB image.
        """
        canvas = self._draw_scene(time)
        start = int(time * 997) % 64
        noise = _create_noise()[start : start + HEIGHT]
        rgb = cv2.GaussianBlur(_apply_lighting(canvas, daylight, glare), (3, 3), 0.6)
        thermal = cv2.GaussianBlur(canvas.thermal, (5, 5), 1.1)
        labels = cv2.threshold(canvas.labels, len(MFNET) - 1, 0, cv2.THRESH_TOZERO_INV)[1]
        return View(cv2.add(rgb, noise), cv2.add(thermal, noise[:, :, 0] // 2), labels)

    def render_full_labels(self, time: float) -> np.ndarray:
        """Render the labels at `time` as ids of `canvas.CLASS_NAMES`, with ground and scenery."""
        return self._draw_scene(time).labels

    def get_prop_positions(self, time: float) -> list[PropPosition]:
        """Return the position at `time` of each prop that is drawn."""
        return [
            PropPosition(prop.draw.__name__.removeprefix("draw_"), z, -prop.x)
            for z, prop in self._list_visible_props(time)
        ]

    def _list_visible_props(self, time: float) -> list[tuple[float, _Prop]]:
        """Return (distance ahead in metres, prop) for the visible props, in drawing order."""
        ahead = [((prop.z - time * _SPEED + 12) % _LENGTH - 12, prop) for prop in self._props]
        for index, (x, y, vx, vy) in enumerate(self._pedestrians):
            person = _Prop(props.draw_person, -(y + vy * time), x + vx * time, index)
            ahead.append((person.z - time * _SPEED, person))
        # Draw buildings first: they are long, so their near end does not determine occlusion.
        ahead.sort(key=lambda p: (p[1].draw is not props.draw_building, -p[0]))
        return [(z, prop) for z, prop in ahead if z > 1.2 or prop.draw is props.draw_building]

    def _draw_scene(self, time: float) -> Canvas:
        canvas = Canvas(*self.get_camera_pose(time)[1:])
        self._draw_ground(canvas, time * _SPEED)
        for z, prop in self._list_visible_props(time):
            prop.draw(Billboard(canvas, prop.x, z), Random(prop.seed), time)
        return canvas

    def _draw_ground(self, canvas: Canvas, travelled: float) -> None:
        sky = np.linspace((120, 165, 225), (222, 230, 238), HORIZON + 4)
        canvas.color[: HORIZON + 4] = cv2.resize(sky.astype(np.uint8)[:, None], (WIDTH, len(sky)))
        canvas.thermal[: HORIZON + 4] = np.linspace(8, 42, HORIZON + 4)[:, None]
        canvas.labels[: HORIZON + 4] = LABEL_IDS["sky"]
        grey = self._asphalt
        pavement = Material((grey + 42, grey + 38, grey + 30), 64, "pavement")
        canvas.draw_ground(-200, 200, 2, 300, pavement)
        canvas.draw_ground(-KERB, KERB, 2, 300, Material((grey, grey, grey + 5), 70, "road"))
        for x in (-KERB, KERB):
            canvas.draw_wall(x, (0, 0.16), 2, 45, Material((205, 203, 195), 78, "curve"))
        for start in np.arange(-(travelled % 7), 70, 7).tolist():
            canvas.draw_ground(-0.07, 0.07, start, start + 3, Material((228, 228, 220), 66, "road"))


def _apply_lighting(canvas: Canvas, daylight: float, glare: float) -> np.ndarray:
    rgb: np.ndarray = canvas.color
    if daylight < 1:
        night = cv2.multiply(rgb, _create_headlights(), scale=1 / 255)
        lamps = cv2.bitwise_and(rgb, rgb, mask=canvas.emission)
        halo = cv2.GaussianBlur(cv2.resize(lamps, (WIDTH // 4, HEIGHT // 4)), (0, 0), 3)
        night = cv2.add(cv2.max(night, lamps), cv2.resize(halo, (WIDTH, HEIGHT)))
        rgb = cv2.addWeighted(rgb, daylight, night, 1 - daylight, 0)
    return cv2.addWeighted(rgb, 1, _create_glare(), glare, 0) if glare else rgb


def _create_gaussian(x: float, y: float, width: float, height: float) -> np.ndarray:
    rows, columns = np.ogrid[:HEIGHT, :WIDTH]
    return np.exp(-(((columns - x) / width) ** 2) - ((rows - y) / height) ** 2)[:, :, None]


@cache
def _create_headlights() -> np.ndarray:
    beam = _create_gaussian(WIDTH / 2, HEIGHT, 230, 150)
    return ((14, 16, 22) + beam * (120, 118, 96)).astype(np.uint8)


@cache
def _create_glare() -> np.ndarray:
    return np.minimum(_create_gaussian(380, 215, 190, 140) * (400, 380, 330), 255).astype(np.uint8)


@cache
def _create_noise() -> np.ndarray:
    return np.random.default_rng(0).integers(0, 7, (HEIGHT + 64, WIDTH, 3), np.uint8)
