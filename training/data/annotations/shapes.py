"""The shapes that annotation tools store, and their conversion to masks and boxes."""

import logging
import re
from collections.abc import Callable, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from spidermesh_ros.classes import NO_LABEL
from spidermesh_ros.errors import UserError

_LOGGER = logging.getLogger(__name__)
Size = tuple[int, ...]  # height, width
_ANGLES = np.linspace(0, 2 * np.pi, 72, endpoint=False)
_MAX_COORDINATE = 10  # in image sizes; rasterization time and memory grow with the perimeter
_MIN_VISIBLE_FRACTION = 0.1
_RENAMING_PATTERNS = (
    r"(_[a-zA-Z]+\.rf\.[0-9a-zA-Z]+)+$",  # Roboflow: NAME.png becomes NAME_png.rf.HASH.jpg
    r"^[0-9a-f]{8}__",  # Label Studio, on export from a storage
    r"^[0-9a-f]{8}-",  # Label Studio, on upload
)


class Shape(NamedTuple):
    """One annotation.

    Attributes:
        label: The tool's name of the class.
        polygons: Nx2 arrays of (x, y).
        decode_mask: Returns the boolean mask for an image size, for a shape without polygons.
        is_box: Whether the polygon only bounds the object.
    """

    label: str
    polygons: Sequence[np.ndarray] = ()
    decode_mask: Callable[[Size], np.ndarray] | None = None
    is_box: bool = False


class AnnotatedImage(NamedTuple):
    """The annotations of one image.

    Attributes:
        path: The image's path as the tool recorded it.
        shapes: The annotations, in file order.
        size: The image's size as the tool recorded it, if it did.
        is_normalized: Whether coordinates are fractions of the image size, instead of pixels.
    """

    path: PurePosixPath
    shapes: list[Shape]
    size: Size | None = None
    is_normalized: bool = False

    def rasterize_labels(
        self, size: Size, get_class_id: Callable[[str], int], background_id: int
    ) -> np.ndarray:
        """Return the HxW uint8 labels of an image of `size`. Pixels inside a box are ignored.

        A smaller shape covers a larger one, whatever their order. A warning names any shape that
        is still hidden.

        Raises:
            UserError: `size` is not the recorded size, or a shape or its label is invalid.
        """
        if self.size not in (None, size):
            assert self.size
            recorded = f"{self.size[1]}x{self.size[0]}"
            raise UserError(f"the annotated image is {recorded}, not {size[1]}x{size[0]}")
        layers = [(shape, np.flatnonzero(self._draw_mask(shape, size))) for shape in self.shapes]
        layers.sort(key=lambda layer: (not layer[0].is_box, -len(layer[1])))
        labels = np.full(size[0] * size[1], background_id, np.uint8)
        for shape, pixels in layers:
            labels[pixels] = NO_LABEL if shape.is_box else get_class_id(shape.label)
        for shape, pixels in layers:
            visible_count = np.count_nonzero(labels[pixels] == get_class_id(shape.label))
            if not shape.is_box and visible_count <= _MIN_VISIBLE_FRACTION * len(pixels):
                cause = "is covered by other classes" if len(pixels) else "covers no pixel"
                _LOGGER.warning(f"a '{shape.label}' on {self.path.name} {cause}")
        return labels.reshape(size)

    def compute_corners(self, shape: Shape, size: Size) -> np.ndarray | None:
        """Return the left, top, right and bottom of `shape` as fractions, or None if empty."""
        if shape.decode_mask:
            pixels = np.argwhere(shape.decode_mask(size))[:, ::-1]
            points = np.concatenate([pixels, pixels + 1]) / size[::-1]
        else:
            points = np.concatenate(shape.polygons) / (1 if self.is_normalized else size[::-1])
        return np.concatenate([points.min(0), points.max(0)]).clip(0, 1) if len(points) else None

    def _draw_mask(self, shape: Shape, size: Size) -> np.ndarray:
        """Rasterize by COCO's rule, as CVAT does."""
        from pycocotools import mask as coco_mask

        if shape.decode_mask:
            return shape.decode_mask(size)
        polygons = [points * (size[::-1] if self.is_normalized else 1) for points in shape.polygons]
        if not all((abs(points) < _MAX_COORDINATE * max(size)).all() for points in polygons):
            raise UserError("a polygon has a point far outside the image")
        # pycocotools would interpret two points as a box.
        with_area = [points.ravel().tolist() for points in polygons if len(points) > 2]
        if not with_area:
            return np.zeros(size, bool)
        return coco_mask.decode(coco_mask.merge(coco_mask.frPyObjects(with_area, *size))) > 0


def create_polygon(coordinates: Any) -> np.ndarray:
    """Convert a flat or nested list of x and y values to an Nx2 array, or raise `UserError`."""
    points = np.asarray(coordinates, float).reshape(-1, 2)
    if not np.isfinite(points).all():
        raise UserError("a shape has a coordinate that is null, NaN or infinite")
    return points


def create_rectangle(left: float, top: float, right: float, bottom: float) -> np.ndarray:
    """Return the four corners of an axis-aligned rectangle."""
    return create_polygon([left, top, right, top, right, bottom, left, bottom])


def create_ellipse(x_radius: float, y_radius: float) -> np.ndarray:
    """Return a polygon that approximates an axis-aligned ellipse around the origin."""
    return np.column_stack([x_radius * np.cos(_ANGLES), y_radius * np.sin(_ANGLES)])


def create_size(height: Any, width: Any) -> Size | None:
    """Return (height, width) as integers, or None if the tool left either unset."""
    size = int(float(height or 0)), int(float(width or 0))
    return size if all(size) else None


def to_posix_path(name: str) -> PurePosixPath:
    """Convert `name` to a POSIX path; some Windows programs write backslashes as separators."""
    return PurePosixPath(name.replace("\\", "/"))


def parse_image_url(url: str) -> PurePosixPath:
    """Return the path in `url`, which may be a plain path or Label Studio's `...?d=PATH`."""
    if "://" in url or url.startswith("/data/"):
        url = unquote(url.rpartition("?d=")[2].partition("?")[0])
    return to_posix_path(url)


def list_original_stems(stem: str) -> list[str]:
    """Return `stem`, and the stems that it had before each renaming by an annotation tool."""
    stems = [stem]
    for pattern in _RENAMING_PATTERNS:
        stems += [re.sub(pattern, "", each) for each in stems]
    return list(dict.fromkeys(stems))
