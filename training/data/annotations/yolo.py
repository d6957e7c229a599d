"""Parsing of YOLO's `data.yaml`, class lists and label files."""

from pathlib import PurePosixPath
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, NonNegativeInt, PositiveInt

from spidermesh_ros.errors import UserError, prefix_errors
from spidermesh_ros.sensors.lens_files import ExternalFormat
from spidermesh_ros.utils.files import decode_text
from spidermesh_ros.utils.schema import parse_yaml
from spidermesh_training.data.annotations.shapes import AnnotatedImage, Shape, create_rectangle
from spidermesh_training.data.boxes import parse_rows

_PathList = Annotated[
    list[str] | None, BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
]


class _DataFile(ExternalFormat):
    names: Annotated[
        dict[NonNegativeInt, str],
        BeforeValidator(lambda value: dict(enumerate(value)) if isinstance(value, list) else value),
    ]
    nc: PositiveInt | None = None
    path: str | None = None
    train: _PathList = None
    val: _PathList = None
    valid: _PathList = None
    validation: _PathList = None
    test: _PathList = None
    kpt_shape: Any = None
    masks_dir: str | None = None
    label_mapping: dict[int, str] | None = None


class YoloConfig(NamedTuple):
    """The contents of a `data.yaml`, or of a plain list of class names.

    Attributes:
        names: The class names by id.
        splits: The image directories or list files of each split, relative to `base`.
        base: The `path` key.
        has_keypoints: Whether each row is a box followed by keypoints.
        mask_directory: The directory that replaces `images` in the path of a PNG mask, if any.
        label_mapping: Maps stored mask values to class ids, or to `ignore_label`.
    """

    names: dict[int, str]
    splits: dict[str, list[str]]
    base: str = ""
    has_keypoints: bool = False
    mask_directory: str | None = None
    label_mapping: dict[int, str] | None = None


def is_config_name(path: PurePosixPath) -> bool:
    """Return whether `path` has the name of a file that may list YOLO's classes."""
    return path.name == "classes.txt" or path.suffix in (".yaml", ".yml", ".names", ".labels")


def parse_config(data: bytes, path: PurePosixPath) -> YoloConfig | None:
    """Parse the contents `data` of the file `path`; return None for YAML without `names`.

    Raises:
        UserError: The file is invalid.
    """
    if path.suffix not in (".yaml", ".yml"):
        names = enumerate(line.strip() for line in decode_text(data, path).strip().splitlines())
        return YoloConfig({index: name for index, name in names if name}, {})
    values = parse_yaml(data, path) if b"names" in data else None
    if not (isinstance(values, dict) and "names" in values):
        return None
    with prefix_errors(path):
        file = _DataFile.validate_values(values)
        if file.nc not in (None, len(file.names)):
            raise UserError(f"nc is {file.nc}, but names has {len(file.names)} entries")
    splits = {
        "train": file.train,
        "val": file.val or file.valid or file.validation,
        "test": file.test,
    }
    return YoloConfig(
        {index: " ".join(name.split()) for index, name in sorted(file.names.items())},
        {name: paths for name, paths in splits.items() if paths and any(paths)},
        file.path or "",
        bool(file.kpt_shape),
        file.masks_dir,
        file.label_mapping,
    )


def parse_labels(data: bytes, path: PurePosixPath, config: YoloConfig) -> AnnotatedImage:
    """Parse the label file `path`. A `UserError` names the file and the invalid line."""

    def get_name(class_id: float) -> str:
        if class_id not in config.names:
            raise UserError(f"the class must be an id from 0 to {max(config.names, default=0)}")
        return config.names[int(class_id)]

    shapes = []
    for name, points in parse_rows(data, path, get_name, config.has_keypoints):
        is_box = len(points) == 2
        polygon = create_rectangle(*points.ravel()) if is_box else points
        shapes.append(Shape(name, [polygon], is_box=is_box))
    return AnnotatedImage(path, shapes, is_normalized=True)
