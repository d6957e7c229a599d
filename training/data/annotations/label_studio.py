"""Parsing of Label Studio's JSON and JSON-MIN exports: polygons, brushes, ellipses and boxes."""

from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np

from spidermesh_ros.errors import UserError
from spidermesh_ros.media.images import IMAGE_SUFFIXES
from spidermesh_training.data.annotations.shapes import (
    AnnotatedImage,
    Shape,
    Size,
    create_ellipse,
    create_polygon,
    create_rectangle,
    create_size,
    parse_image_url,
)

Region = dict[str, Any]


def is_task_list(values: Any) -> bool:
    """Return whether the parsed JSON `values` are a Label Studio export."""
    first = values[0] if isinstance(values, list) and values else None
    return isinstance(first, dict) and (
        "annotation_id" in first or {"data", "annotations"} <= first.keys()
    )


def parse_tasks(tasks: list[dict[str, Any]]) -> list[AnnotatedImage]:
    """Return the annotated images of `tasks`. Skipped tasks and predictions are omitted.

    Of several annotations of a task, the one marked as ground truth is used, or else the last.
    """
    images = []
    for task in tasks:
        if (regions := _list_regions(task)) is None:
            continue
        urls = (value for value in task.get("data", task).values() if isinstance(value, str))
        paths = [
            path for path in map(parse_image_url, urls) if path.suffix.lower() in IMAGE_SUFFIXES
        ]
        if not paths:
            raise UserError(f"task {task.get('id')} names no image file")
        sizes = (create_size(r["original_height"], r["original_width"]) for r in regions)
        images.append(AnnotatedImage(paths[0], [*map(_parse_region, regions)], next(sizes, None)))
    return images


def _list_regions(task: dict[str, Any]) -> list[Region] | None:
    if "annotations" not in task:  # JSON-MIN has one list of regions per control tag
        entries = (entry for value in task.values() if isinstance(value, list) for entry in value)
        return [entry for entry in entries if isinstance(entry, dict) and "original_width" in entry]
    annotations = [entry for entry in task["annotations"] if not entry.get("was_cancelled")]
    if not annotations:
        return None
    chosen = max(reversed(annotations), key=lambda entry: bool(entry.get("ground_truth")))
    # With a separate Labels tag, a region's geometry and its label are two results with one id.
    regions: defaultdict[Any, Region] = defaultdict(dict)
    for index, result in enumerate(chosen["result"]):
        if "original_width" in result:
            regions[result.get("id", index)] |= result | result["value"]
    return list(regions.values())


def _parse_region(region: Region) -> Shape:
    labels = [names[0] for key, names in region.items() if key.endswith("labels") and names]
    if not labels:
        raise UserError(f"the region {region.get('id', '')} has no label")
    label = labels[0].strip()
    if "rle" in region:
        return Shape(label, decode_mask=partial(_decode_brush, bytes(region["rle"])))
    # Coordinates are in percent of the image's size.
    scale = np.array([region["original_width"], region["original_height"]], float) / 100
    if "points" in region:
        return Shape(label, [create_polygon(region["points"]) * scale])
    if "radiusX" in region:
        points = create_ellipse(float(region["radiusX"]), float(region["radiusY"]))
    elif "height" in region:
        points = create_rectangle(0, 0, region["width"], region["height"])
    else:
        raise UserError(f"a '{label}' has no area; draw it as a polygon")
    # A shape rotates clockwise about (x, y): an ellipse's centre, or a rectangle's first corner.
    angle = np.radians(float(region.get("rotation") or 0))
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    points = points * scale @ rotation + scale * create_polygon([region["x"], region["y"]])
    return Shape(label, [points], is_box="radiusX" not in region)


def _decode_brush(data: bytes, size: Size) -> np.ndarray:
    """Decode a bit stream of repeated and literal runs of RGBA values, and threshold the alpha."""
    bits, position = "".join(f"{byte:08b}" for byte in data), 0
    error = UserError(f"a brush mask does not cover {size[1]}x{size[0]}")

    def read_integer(bit_count: int) -> int:
        nonlocal position
        position += bit_count
        if position > len(bits):
            raise error
        return int(bits[position - bit_count : position], 2)

    values, start = np.zeros(size[0] * size[1] * 4, np.uint8), 0
    value_count, value_bits = read_integer(32), read_integer(5) + 1
    if value_count != len(values) or value_bits > 8:
        raise error
    length_bits = [read_integer(4) + 1 for _ in range(4)]
    while start < value_count:
        is_repeated = read_integer(1)
        end = min(value_count, start + 1 + read_integer(length_bits[read_integer(2)]))
        values[start:end] = [
            read_integer(value_bits) for _ in range(1 if is_repeated else end - start)
        ]
        start = end
    alpha = values[3::4].reshape(size)
    return alpha > alpha.max() // 2
