"""Parsing of COCO, labelme and Label Studio JSON, and of Pascal VOC XML."""

import base64
import json
from collections import defaultdict
from functools import partial
from pathlib import PurePosixPath
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from spidermesh_ros.errors import UserError, describe_error
from spidermesh_ros.media.images import decode_file
from spidermesh_training.data.annotations.label_studio import is_task_list, parse_tasks
from spidermesh_training.data.annotations.shapes import (
    AnnotatedImage,
    Shape,
    Size,
    create_ellipse,
    create_polygon,
    create_rectangle,
    create_size,
    parse_image_url,
    to_posix_path,
)

DOCUMENT_SUFFIXES = (".json", ".xml")


class Document(NamedTuple):
    """One annotation file: its format, its images, and the class names that it declares."""

    format: str
    images: list[AnnotatedImage]
    class_names: tuple[str, ...] = ()


def parse_document(data: bytes, path: PurePosixPath) -> Document | None:
    """Parse the contents `data` of the file `path`; return None if it holds no annotations.

    Raises:
        UserError: The file is invalid, or has a shape without an area.
    """
    try:
        if path.suffix.lower() == ".xml":
            return _parse_voc(ElementTree.fromstring(data), path)
        values = json.loads(data)
        if is_task_list(values):
            return Document("label-studio", parse_tasks(values))
        if isinstance(values, dict) and "shapes" in values:
            return Document("labelme", [_parse_labelme(values, path)])
        return _parse_coco(values) if isinstance(values, dict) and "annotations" in values else None
    except UserError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, ElementTree.ParseError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else describe_error(error)
        raise UserError(f"it is not valid COCO, labelme, Label Studio or VOC: {cause}") from None


def _parse_labelme(values: dict[str, Any], path: PurePosixPath) -> AnnotatedImage:
    shapes = []
    for entry in values["shapes"]:
        label, shape_type = entry["label"].strip(), entry.get("shape_type") or "polygon"
        points = create_polygon(entry["points"])
        if shape_type == "mask":
            decode = partial(_decode_patch, base64.b64decode(entry["mask"]), points[0])
            shapes.append(Shape(label, decode_mask=decode))
            continue
        if shape_type == "rectangle":
            points = create_rectangle(*points.min(0), *points.max(0))
        elif shape_type == "circle":
            radius = float(np.linalg.norm(points[1] - points[0]))
            points = points[0] + create_ellipse(radius, radius)
        elif shape_type not in ("polygon", "oriented_rectangle"):
            raise UserError(f"{shape_type} '{label}' has no area; draw it as a polygon")
        shapes.append(Shape(label, [points]))
    size = create_size(values.get("imageHeight"), values.get("imageWidth"))
    return AnnotatedImage(_get_image_path(values.get("imagePath"), path), shapes, size)


def _get_image_path(recorded: str | None, path: PurePosixPath) -> PurePosixPath:
    """Return the image of the per-image file `path`. Renaming both leaves `recorded` outdated."""
    image = to_posix_path(recorded or "")
    return image if image.stem == path.stem else PurePosixPath(path.name)


def _decode_patch(png: bytes, origin: np.ndarray, size: Size) -> np.ndarray:
    patch = np.atleast_3d(decode_file(png, palette_indices=True))[:, :, 0]
    rows, columns = np.argwhere(patch).T + origin[::-1].astype(int)[:, None]
    inside = (rows >= 0) & (rows < size[0]) & (columns >= 0) & (columns < size[1])
    mask = np.zeros(size, bool)
    mask[rows[inside], columns[inside]] = True
    return mask


def _parse_coco(values: dict[str, Any]) -> Document | None:
    if any("segments_info" in entry or "caption" in entry for entry in values["annotations"][:1]):
        return None
    categories = sorted(values["categories"], key=lambda category: category["id"])
    names = {category["id"]: str(category["name"] or "").strip() for category in categories}
    shapes = defaultdict(list)
    for entry in values["annotations"]:
        if entry["category_id"] not in names:
            raise UserError(f"category_id {entry['category_id']} is not in `categories`")
        shapes[entry["image_id"]].append(_parse_coco_shape(entry, names[entry["category_id"]]))
    if unknown := shapes.keys() - {image["id"] for image in values["images"]}:
        raise UserError(f"image_id {unknown.pop()} has annotations, but is not in `images`")
    images = [
        AnnotatedImage(
            parse_image_url(image["file_name"]),
            shapes[image["id"]],
            create_size(image.get("height"), image.get("width")),
        )
        for image in values["images"]
    ]
    # Roboflow lists the project as a category without annotations, and as the others' parent.
    parents = {c.get("supercategory") for c in categories if c.get("supercategory") != c["name"]}
    unused_parents = parents - {shape.label for image in images for shape in image.shapes}
    return Document("coco", images, tuple(n for n in names.values() if n not in unused_parents))


def _parse_coco_shape(entry: dict[str, Any], label: str) -> Shape:
    outline = entry.get("segmentation")
    if isinstance(outline, dict):
        return Shape(label, decode_mask=partial(_decode_rle, outline["counts"], outline["size"]))
    if outline and any(outline):
        parts = outline if isinstance(outline[0], list) else [outline]
        return Shape(label, [create_polygon(part) for part in parts])
    left, top, width, height = map(float, entry["bbox"])
    return Shape(label, [create_rectangle(left, top, left + width, top + height)], is_box=True)


def _decode_rle(counts: list[int] | str, rle_size: list[int], size: Size) -> np.ndarray:
    from pycocotools import mask as coco_mask

    rle: Any = {"counts": counts, "size": rle_size}
    if tuple(rle_size) != size or (isinstance(counts, list) and sum(counts) != size[0] * size[1]):
        raise UserError(f"a run-length mask does not cover {size[1]}x{size[0]}")
    is_compressed = isinstance(counts, str)
    return coco_mask.decode(rle if is_compressed else coco_mask.frPyObjects(rle, *size)) > 0


def _parse_voc(root: ElementTree.Element, path: PurePosixPath) -> Document | None:
    if root.tag != "annotation":
        return None
    shapes = []
    for entry in root.iterfind("object"):
        label = entry.findtext("name", "").strip()
        if (polygon := entry.find("polygon")) is not None:  # Roboflow's x1, y1, x2, ...
            shapes.append(Shape(label, [create_polygon([value.text for value in polygon])]))
        else:
            sides = (
                entry.findtext(f"bndbox/{key}", "") for key in ("xmin", "ymin", "xmax", "ymax")
            )
            shapes.append(Shape(label, [create_rectangle(*map(float, sides))], is_box=True))
    size = create_size(root.findtext("size/height"), root.findtext("size/width"))
    image_path = _get_image_path(root.findtext("filename"), path)
    return Document("voc", [AnnotatedImage(image_path, shapes, size)])
