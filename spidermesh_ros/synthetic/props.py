"""The objects (props) of the synthetic street.

Each function takes the billboard `plane` at the prop's position, the generator `rng` that
determines its appearance, and the `time` in seconds.
"""

import math
from random import Random

from spidermesh_ros.synthetic.canvas import Billboard, Color, Material

_PAINTS = [(190, 40, 40), (225, 228, 232), (40, 70, 150), (50, 52, 58), (160, 165, 172)]
_CLOTHES = [(200, 60, 50), (40, 60, 110), (230, 225, 210), (45, 45, 50), (60, 130, 90)]
_WALLS = [(176, 150, 128), (150, 96, 80), (190, 190, 186), (128, 138, 150), (204, 186, 150)]


def _scale_color(color: Color, factor: float) -> Color:
    return tuple(round(channel * factor) for channel in color)


def draw_car(plane: Billboard, rng: Random, time: float) -> None:
    """Draw a parked car from behind, with the side that faces the centre of the road."""
    paint, heat, roof = rng.choice(_PAINTS), rng.randint(78, 115), rng.uniform(1.4, 1.7)
    body = Material(paint, heat, "car")
    flank = Material(_scale_color(paint, 0.72), heat - 6, "car")
    glass = Material((38, 50, 62), heat - 30, "car")
    tyre = Material((22, 22, 24), heat + 35, "car")
    side = -math.copysign(0.88, plane.x)
    front_wheel = Billboard(plane.canvas, plane.x + side * 0.87, plane.z + 3.2)
    front_wheel.draw_box(-0.12, 0.12, 0, 0.5, tyre)
    plane.canvas.draw_wall(plane.x + side, (0.25, 0.95), plane.z, plane.z + 4.1, flank)
    cabin = [(side, 0.95, 0), (side * 0.75, roof, 0), (side * 0.75, roof, 2.3), (side, 0.95, 3.1)]
    plane.canvas.draw_polygon([(plane.x + x, y, plane.z + z) for x, y, z in cabin], glass)
    plane.draw_trapezium(0.95, roof, 0.88, 0.66, body)
    plane.draw_trapezium(1.02, roof - 0.08, 0.74, 0.58, glass)
    plane.draw_box(-0.88, 0.88, 0.25, 0.95, body)
    plane.draw_box(-0.86, 0.86, 0.2, 0.4, Material((40, 40, 44), heat + 20, "car"))
    plane.draw_box(-0.2, 0.2, 0.5, 0.66, Material((235, 235, 225), heat, "car"))
    tail_light = Material((235, 40, 30), heat + 15, "car", emissive=True)
    for x in (-0.7, 0.7):
        plane.draw_box(x - 0.13, x + 0.13, 0, 0.28, tyre)
        plane.draw_box(x - 0.15, x + 0.15, 0.7, 0.85, tail_light)


def draw_person(plane: Billboard, rng: Random, time: float) -> None:
    """Draw a pedestrian whose stride is animated by `time`."""
    heat, scale = rng.randint(120, 175), rng.uniform(0.92, 1.08)
    shirt = Material(rng.choice(_CLOTHES), heat, "person")
    trousers = Material(_scale_color(rng.choice(_CLOTHES), 0.45), heat - 10, "person")
    skin = Material(_scale_color((224, 178, 146), rng.uniform(0.5, 1)), heat + 45, "person")
    stride = 0.1 + 0.14 * abs(math.sin(3 * time + rng.uniform(0, 3)))
    for side in (-1, 1):
        plane.draw_limb((side * 0.08, 0.92 * scale), (side * stride, 0), 0.085, trousers)
        hand_x = side * (0.16 + stride / 2)
        plane.draw_limb((side * 0.2, 1.42 * scale), (hand_x, 0.84 * scale), 0.05, shirt)
        plane.draw_disc(hand_x, 0.81 * scale, 0.05, skin)
    plane.draw_trapezium(0.86 * scale, 1.46 * scale, 0.17, 0.22, shirt)
    plane.draw_disc(0, 1.61 * scale, 0.118, Material((40, 30, 26), heat + 15, "person"))
    plane.draw_disc(0, 1.56 * scale, 0.098, skin)


def draw_cone(plane: Billboard, rng: Random, time: float) -> None:
    """Draw a traffic cone, labelled `color_cone`."""
    orange = Material((235, 85, 35), rng.randint(48, 60), "color_cone")
    plane.draw_box(-0.23, 0.23, 0, 0.05, orange)
    plane.draw_trapezium(0.05, 0.72, 0.17, 0.03, orange)
    plane.draw_trapezium(0.33, 0.47, 0.112, 0.083, orange._replace(color=(240, 238, 232)))


def draw_bollard(plane: Billboard, rng: Random, time: float) -> None:
    """Draw a bollard, labelled `car_stop`."""
    iron = Material((34, 34, 38), rng.randint(50, 60), "car_stop")
    plane.draw_box(-0.11, 0.11, 0, 0.8, iron)
    plane.draw_box(-0.11, 0.11, 0.62, 0.69, iron._replace(color=(225, 225, 215)))


def draw_tree(plane: Billboard, rng: Random, time: float) -> None:
    """Draw a trunk and a crown of seven random discs, labelled `vegetation`."""
    plane.draw_trapezium(0, 3.4, 0.2, 0.12, Material((78, 60, 46), 76, "vegetation"))
    for _ in range(7):
        green = _scale_color((78, 128, 56), rng.uniform(0.55, 1.1))
        leaves = Material(green, rng.randint(62, 74), "vegetation")
        plane.draw_disc(
            rng.uniform(-1.1, 1.1), rng.uniform(3.5, 5.4), rng.uniform(0.7, 1.2), leaves
        )


def draw_lamp(plane: Billboard, rng: Random, time: float) -> None:
    """Draw an unlabelled street lamp that emits light at night."""
    plane.draw_box(-0.05, 0.05, 0, 4.4, Material((84, 88, 92), 60))
    plane.draw_disc(0, 4.5, 0.22, Material((255, 240, 200), 140, emissive=True))


def draw_building(plane: Billboard, rng: Random, time: float) -> None:
    """Draw a building of two to four floors, with a fifth of its windows lit."""
    plaster, heat, floors = rng.choice(_WALLS), rng.randint(60, 82), rng.randint(2, 4)
    wall = Material(plaster, heat, "building")
    plane.draw_box(0, math.copysign(14, plane.x), 0, 3.2 * floors, wall)
    front = Material(_scale_color(plaster, 0.8), heat - 4, "building")
    plane.canvas.draw_wall(plane.x, (0, 3.2 * floors), plane.z, plane.z + 11, front)
    for floor in range(floors):
        for offset in (1.2, 4.6, 8.0):
            lit = rng.random() < 0.2
            pane = Material((196, 184, 140) if lit else (58, 72, 88), heat - 16, "building", lit)
            heights = (3.2 * floor + 1.1, 3.2 * floor + 2.6)
            plane.canvas.draw_wall(plane.x, heights, plane.z + offset, plane.z + offset + 1.8, pane)
