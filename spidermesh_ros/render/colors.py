"""Class palettes, overlays, heat maps, and the output images of the node and of `predict`."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import product

import cv2
import numpy as np

from spidermesh_ros.classes import NO_LABEL, Classes
from spidermesh_ros.errors import create_choice_error
from spidermesh_ros.inference.result import Result
from spidermesh_ros.sensors.thermal import ThermalHandling

_OVERLAY_ALPHA = 0.6
_SPARE_COLORS = np.array([c for c in product((0, 128, 255), repeat=3) if 255 in c])
_HEAT_COLORS = cv2.applyColorMap(np.arange(256, dtype=np.uint8), cv2.COLORMAP_INFERNO)[..., ::-1]
_FULL_RANGE = ThermalHandling(trained_range=(10, 230))


@lru_cache(maxsize=8)
def create_palette(classes: Classes, vivid: bool = False) -> np.ndarray:
    """Return a 256x3 uint8 table from class id to RGB colour; unused ids are black.

    `vivid` brightens the colours for drawing over a scene, where dark ones are invisible at night.
    It applies only if class 0 is black. The table is cached, so do not modify it.
    """
    table = np.zeros((NO_LABEL + 1, 3), np.uint8)
    colors = np.array([entry.color for entry in classes], float)
    has_background = not colors[0].any()
    table[: len(classes)] = _brighten_colors(colors) if vivid and has_background else colors
    return table


def _brighten_colors(colors: np.ndarray) -> np.ndarray:
    """Scale each colour to full brightness; replace duplicates with the most distant spare one."""
    bright = (colors * 255 / np.maximum(colors.max(1, keepdims=True), 1)).round()
    for index in range(1, len(bright)):
        if bright[index].any() and (bright[:index] == bright[index]).all(1).any():
            distances = np.linalg.norm(_SPARE_COLORS[:, None] - bright, axis=2).min(1)
            bright[index] = _SPARE_COLORS[distances.argmax()]
    return bright


def _apply_palette(image: np.ndarray, table: np.ndarray) -> np.ndarray:
    return cv2.applyColorMap(image, np.ascontiguousarray(table).reshape(256, 1, 3))


def colorize_labels(labels: np.ndarray, classes: Classes) -> np.ndarray:
    """Convert HxW uint8 class ids to an HxWx3 image in the colours of `classes`."""
    return _apply_palette(labels, create_palette(classes))


def draw_overlay(image: np.ndarray, labels: np.ndarray, classes: Classes) -> np.ndarray:
    """Return a copy of the RGB `image`, blended with the class colours of `labels`.

    Pixels of black classes, which are background by convention, are unchanged.
    """
    table = create_palette(classes, vivid=True)
    # Reuse one buffer: at full HD, an allocation costs more than the arithmetic.
    blended = _apply_palette(labels, table)
    cv2.addWeighted(image, 1 - _OVERLAY_ALPHA, blended, _OVERLAY_ALPHA, 0, dst=blended)
    return cv2.copyTo(image, cv2.LUT(labels, (table.max(1) == 0).astype(np.uint8)), blended)


def render_heat_map(values: np.ndarray) -> np.ndarray:
    """Colour uint8 `values` on a fixed scale for all frames: 0 is black and 255 pale yellow."""
    return _apply_palette(values, _HEAT_COLORS)


def render_thermal(thermal: np.ndarray) -> np.ndarray:
    """Convert a thermal image to a grey HxWx3 image, scaled to the frame's own range."""
    return cv2.cvtColor(_FULL_RANGE.to_uint8(thermal), cv2.COLOR_GRAY2RGB)


def render_result_overlay(result: Result, classes: Classes) -> np.ndarray:
    """Draw the labels of `result` on its RGB image, or on its thermal image if it has no RGB."""
    if result.rgb is not None:
        return draw_overlay(result.rgb, result.labels, classes)
    assert result.thermal is not None
    return draw_overlay(render_thermal(result.thermal), result.labels, classes)


def _render_demand(demand: np.ndarray | None) -> np.ndarray | None:
    return None if demand is None else render_heat_map(demand)


# Renderers by output name. Labels come first, as their latency matters most to a robot. A renderer
# returns None if the model lacks that output.
OUTPUTS: dict[str, Callable[[Result, Classes], np.ndarray | None]] = {
    "labels": lambda result, _: result.labels,
    "confidence": lambda result, _: result.confidence,
    "color": lambda result, classes: colorize_labels(result.labels, classes),
    "overlay": render_result_overlay,
    "demand/rgb": lambda result, _: result.demand_rgb,
    "demand/thermal": lambda result, _: result.demand_thermal,
    "demand/rgb/color": lambda result, _: _render_demand(result.demand_rgb),
    "demand/thermal/color": lambda result, _: _render_demand(result.demand_thermal),
}


def parse_output_names(text: str, extra_outputs: Iterable[str] = ()) -> dict[str, str]:
    """Parse a comma-separated list of output names, in which `_` stands for `/`.

    Returns:
        A mapping from each name to its key in `OUTPUTS` or in `extra_outputs`.

    Raises:
        UserError: If a name is unknown.
    """
    by_name = {topic.replace("/", "_"): topic for topic in (*OUTPUTS, *extra_outputs)}
    names = [name.strip() for name in text.split(",")]
    for name in names:
        if name not in by_name:
            raise create_choice_error("output", name, by_name)
    return {name: by_name[name] for name in names}
