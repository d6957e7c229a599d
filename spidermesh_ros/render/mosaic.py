"""A tiled visualization of one frame: both inputs, the overlay, both demand maps and a legend."""

import math
from collections.abc import Sequence
from functools import lru_cache

import cv2
import numpy as np

from spidermesh_ros.classes import Classes
from spidermesh_ros.inference.letterbox import Letterbox
from spidermesh_ros.inference.result import Result
from spidermesh_ros.render.colors import (
    create_palette,
    render_heat_map,
    render_result_overlay,
    render_thermal,
)

TILE_SIZE = (288, 384)
_WHITE = (255, 255, 255)


def render_mosaic(
    rgb: np.ndarray | None,
    thermal: np.ndarray | None,
    overlay: np.ndarray,
    demands: Sequence[np.ndarray | None],
    classes: Classes,
    truth: np.ndarray | None = None,
    truth_title: str = "",
) -> np.ndarray:
    """Render a frame as 2x3 tiles of `TILE_SIZE`, with a placeholder for each missing image.

    Args:
        rgb: The RGB image, or None.
        thermal: The thermal image, or None.
        overlay: The prediction, drawn over the input.
        demands: The RGB and the thermal demand map, each uint8 or None.
        classes: The classes in the legend.
        truth: An RGB visualization of the ground truth, which replaces the legend.
        truth_title: The title of the `truth` tile.
    """
    heat_maps = [None if demand is None else render_heat_map(demand) for demand in demands]
    thermal = None if thermal is None else render_thermal(thermal)
    top = [
        render_titled_tile(rgb, "RGB", "no image"),
        render_titled_tile(thermal, "Thermal", "no image"),
        render_titled_tile(overlay, "Prediction"),
    ]
    bottom = [
        render_titled_tile(heat_maps[0], "RGB demand", "no map"),
        render_titled_tile(heat_maps[1], "Thermal demand", "no map"),
        _render_legend(classes) if truth is None else render_titled_tile(truth, truth_title),
    ]
    return np.vstack([np.hstack(top), np.hstack(bottom)])


def render_result_mosaic(
    result: Result, classes: Classes, truth: np.ndarray | None = None, truth_title: str = ""
) -> np.ndarray:
    """Render the inputs and outputs of `result` with `render_mosaic`."""
    demands = result.demand_rgb, result.demand_thermal
    overlay = render_result_overlay(result, classes)
    return render_mosaic(result.rgb, result.thermal, overlay, demands, classes, truth, truth_title)


def render_titled_tile(
    image: np.ndarray | None, title: str, placeholder: str = "", size: tuple[int, int] = TILE_SIZE
) -> np.ndarray:
    """Letterbox the RGB `image` to `size` (height, width) and draw `title` along its top.

    If `image` is None, the tile is dark grey and shows the text `placeholder`.
    """
    if image is None:
        tile = np.full((*size, 3), 32, np.uint8)
        _draw_text(tile, placeholder, size[1] // 2 - 36, size[0] // 2)
    else:
        tile = Letterbox((image.shape[0], image.shape[1]), size).fit_image(image, (3,))
    if title:
        tile[:24] //= 3
        _draw_text(tile, title, 8, 17)
    return tile


@lru_cache(maxsize=4)
def _render_legend(classes: Classes) -> np.ndarray:
    tile = render_titled_tile(None, "Legend")
    rows = max(5, math.ceil(len(classes) / 2))
    spacing = min(34, 190 // rows)
    for index, entry in enumerate(classes):
        x, y = 16 + index // rows * 184, 38 + index % rows * spacing
        tile[y : y + spacing * 2 // 3, x : x + 22] = create_palette(classes, vivid=True)[index]
        _draw_text(tile, entry.name[:18], x + 30, y + spacing * 2 // 3 - spacing // 8)
    ramp = np.linspace(0, 255, TILE_SIZE[1] - 32).astype(np.uint8)
    tile[240:256, 16:-16] = render_heat_map(ramp[None])
    _draw_text(tile, "0", 16, 275)
    _draw_text(tile, "demand for the other camera", 72, 275)
    _draw_text(tile, "1", TILE_SIZE[1] - 26, 275)
    return tile


def _draw_text(image: np.ndarray, text: str, x: int, y: int) -> None:
    cv2.putText(image, text, (x, y), cv2.FONT_HERSHEY_SIMPLEX, 0.5, _WHITE, 1, cv2.LINE_AA)
