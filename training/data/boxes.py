"""Bounding boxes, and YOLO's text rows: `class cx cy w h` or `class x1 y1 x2 y2 x3 y3 ...`."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePath
from typing import NamedTuple, TypeVar

import numpy as np

from spidermesh_ros.errors import UserError
from spidermesh_ros.utils.files import decode_text

Label = TypeVar("Label")
_TOLERANCE = 0.02  # annotation tools round, and some let a box extend past the border


class Box(NamedTuple):
    """An annotated bounding box in normalized coordinates."""

    class_id: int
    corners: np.ndarray  # left, top, right, bottom, as fractions of the image size

    @property
    def height(self) -> float:
        """The height as a fraction of the image height."""
        return float(self.corners[3] - self.corners[1])


def get_box_window(corners: np.ndarray, shape: tuple[int, ...]) -> tuple[slice, slice]:
    """Return the non-empty row and column slices that `corners` cover in an image of `shape`."""
    size = np.array(shape[1::-1])
    left, top = np.clip(np.rint(corners[:2] * size), 0, size - 1).astype(int)
    right, bottom = np.clip(np.rint(corners[2:] * size), (left + 1, top + 1), size).astype(int)
    return slice(top, bottom), slice(left, right)


def list_box_files(directory: Path) -> dict[str, Path]:
    """Return the box files in `directory` by frame name, without labelImg's `classes.txt`."""
    files = (path for path in sorted(directory.glob("*")) if path.suffix.lower() == ".txt")
    return {p.stem: p for p in files if p.name != "classes.txt" and not p.name.startswith(".")}


def read_boxes(path: Path, class_count: int, background: int | None) -> list[Box]:
    """Read the boxes of one frame.

    Args:
        path: Text file with one box or polygon per line. `#` starts a comment.
        class_count: Number of classes in the dataset.
        background: Id of the background class, which no box may have, or None.

    Raises:
        UserError: A line is not a valid box. The message names the file and the line.
    """

    def validate_class_id(class_id: float) -> int:
        if class_id not in range(class_count):
            raise UserError(f"the class must be an id of dataset.yaml, from 0 to {class_count - 1}")
        if class_id == background:
            raise UserError(
                f"class {background} is the background; boxes take their ids from dataset.yaml, "
                "so list the background last there if yours start at 0"
            )
        return int(class_id)

    return [
        Box(class_id, np.concatenate([points.min(0), points.max(0)]).clip(0, 1))
        for class_id, points in parse_rows(path.read_bytes(), path, validate_class_id)
    ]


def parse_rows(
    data: bytes, path: PurePath, get_label: Callable[[float], Label], has_keypoints: bool = False
) -> list[tuple[Label, np.ndarray]]:
    """Parse the contents `data` of the YOLO label file `path`.

    Args:
        get_label: Converts a class id, or raises `UserError`.
        has_keypoints: Whether each row is a box followed by keypoints, which are skipped.

    Returns:
        Each row's label, and its Nx2 points as fractions of the image size: two opposite corners
        of a box, or the vertices of a polygon.

    Raises:
        UserError: A line is invalid. The message names the file and the line.
    """
    rows = []
    for number, line in enumerate(decode_text(data, path).splitlines(), start=1):
        if text := line.partition("#")[0].strip():
            try:
                class_id, *values = _parse_numbers(text, has_keypoints)
                rows.append((get_label(class_id), _create_points(values)))
            except UserError as error:
                raise UserError(f"{path}, line {number} ({text[:50]!r}): {error}") from None
    return rows


def _parse_numbers(line: str, has_keypoints: bool) -> list[float]:
    # Commas are separators, unless the line has five fields already: then they are decimal commas.
    fields = re.split(r"[\s;]+", line)
    if len(fields) < 5:
        fields = re.split(r"[\s;,]+", line)
    if has_keypoints or len(fields) == 6:  # the sixth field is a confidence or a track id
        fields = fields[:5]
    with suppress(ValueError):
        if len(fields) >= 5 and len(fields) % 2:
            return [float(field.strip(",").replace(",", ".")) for field in fields]
    raise UserError("a row is five numbers, `class cx cy w h`, or a polygon, `class x1 y1 ...`")


def _create_points(values: list[float]) -> np.ndarray:
    if not all(-_TOLERANCE <= value <= 1 + _TOLERANCE for value in values):
        raise UserError("coordinates must be shares of the image size from 0 to 1, not pixels")
    points = np.reshape(values, (-1, 2))
    if len(points) > 2:
        return points
    centre, size = points
    if size.min() <= 0:
        raise UserError("the box has no area")
    return np.array([centre - size / 2, centre + size / 2])
