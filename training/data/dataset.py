"""Datasets: the files of each frame, how they are read, and day/night classification."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from spidermesh_ros.classes import NO_LABEL, Classes, ClassFile, get_class_names
from spidermesh_ros.errors import UserError, prefix_errors
from spidermesh_ros.media.images import read_cameras, read_thermal
from spidermesh_ros.media.pixels import format_size
from spidermesh_training.data.annotations.shapes import AnnotatedImage
from spidermesh_training.data.boxes import Box, read_boxes
from spidermesh_training.data.class_map import ClassMap, NamePairs
from spidermesh_training.data.labels import LabelReader

# Grey levels for `is_night` and `compute_dark_mask`.
_DARK_SCENE, _DARK_SKY, _RAISED_BLACK_LEVEL, _NO_SIGNAL = 45, 130, 30, 16
_MIN_DAY_SKY_RATIO = 1.1  # sky brightness over scene brightness


def is_night(rgb: np.ndarray) -> bool:
    """Classify an RGB image as night.

    A night image is either dark with no bright sky, or has a black level raised by the camera's
    gain and a sky that is no brighter than the scene.
    """
    step = max(1, len(rgb) // 96)
    thumbnail = cv2.resize(rgb[::step, ::step], (32, 24), interpolation=cv2.INTER_AREA)
    grey, blue = thumbnail.mean(2), thumbnail[:, :, 2]
    scene, sky = np.median(grey), np.percentile(blue[:8], 75)
    if np.median(blue) < _DARK_SCENE:
        return bool(sky < _DARK_SKY)
    return bool(grey.min() > _RAISED_BLACK_LEVEL and sky < min(_MIN_DAY_SKY_RATIO * scene, 200))


def compute_dark_mask(rgb: np.ndarray) -> np.ndarray:
    """Return an HxW mask of the nearly black regions of `rgb`, whether natural or augmented."""
    return cv2.blur(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), (15, 15)) < _NO_SIGNAL


@dataclass(frozen=True)
class Sample:
    """The file paths of one frame."""

    name: str
    rgb: Path | None
    thermal: Path | None = None  # the same as `rgb` for a four-channel file
    labels: Path | None = None  # a mask or an annotation file, for `Dataset.read_frame`
    mirror: bool = False
    origin: str | None = None  # name of the unmirrored frame, if the layout defines one
    boxes: Path | None = None

    @property
    def image(self) -> Path:
        """The path of the RGB file, or else of the thermal file."""
        path = self.rgb or self.thermal
        assert path is not None
        return path

    def get_time_of_day(self, rgb: np.ndarray | None) -> str | None:
        """Return "day" or "night", or None if neither the name nor `rgb` determines it.

        A name that follows MFNet's convention, a frame number and then D or N, takes precedence.
        """
        if match := re.search(r"\d([DN])(_flip)?$", self.name):
            return {"D": "day", "N": "night"}[match[1]]
        if rgb is None:
            return None
        return "night" if is_night(rgb) else "day"


class DatasetFrame(NamedTuple):
    """The decoded images of one frame. A missing image is None."""

    rgb: np.ndarray | None
    thermal: np.ndarray | None
    labels: np.ndarray | None

    @property
    def size(self) -> tuple[int, int]:
        """Height and width, in pixels."""
        image = self.thermal if self.rgb is None else self.rgb
        assert image is not None
        return image.shape[0], image.shape[1]


class Split(NamedTuple):
    """The samples of one split, and the errors found while listing them."""

    samples: list[Sample]
    errors: list[str]  # missing counterpart files, detected without opening a file


@dataclass(frozen=True)
class Dataset:
    """A dataset on disk: its splits, classes and label encoding."""

    root: Path
    layout: str
    label_reader: LabelReader
    splits: dict[str, Split]
    file: ClassFile
    thermal: dict[str, Any] = field(default_factory=dict)  # thermal scaling overrides of its node
    # The shapes by image path, in an annotation tool's export; None in any other layout.
    annotations: Mapping[Path, AnnotatedImage] | None = None

    @property
    def classes(self) -> Classes:
        """The classes, in id order."""
        return self.file.classes

    @property
    def partial(self) -> dict[int, list[int]]:
        """The class ids that each partial label includes."""
        names, sets = get_class_names(self.classes), self.file.partial or {}
        return {label: [names.index(name) for name in members] for label, members in sets.items()}

    @property
    def training_splits(self) -> dict[str, Split]:
        """`train`, or all splits not held out if `teach` wrote one for each input directory."""
        if not self.file.model_labelled_by:
            return {"train": self.get_split("train")}
        return {name: s for name, s in self.splits.items() if name not in self.held_out_splits}

    @property
    def held_out_splits(self) -> dict[str, Split]:
        """The splits `val` and `test`, and the numbered `val-1`, `val-2` of several sources."""
        names = (name for name in self.splits if re.fullmatch(r"(val|test)(-\d+)?", name))
        return {name: self.splits[name] for name in names}

    def create_class_map(self, model: Sequence[str], overrides: NamePairs = ()) -> ClassMap:
        """Match the class names `model` to this dataset's classes, with explicit `overrides`."""
        return ClassMap(model, get_class_names(self.classes), self.file.background_id, overrides)

    def get_split(self, name: str) -> Split:
        """Return the split `name`, or raise `UserError` if it does not exist."""
        if name not in self.splits:
            raise UserError(f"{self.root} has no split '{name}', only {', '.join(self.splits)}")
        return self.splits[name]

    def get_samples(self, split: str | None = None) -> list[Sample]:
        """Return the samples of `split`, which defaults to `scoring_split`.

        Raises:
            UserError: The split does not exist, is empty, or has missing files.
        """
        name = split or self.scoring_split
        samples, errors = self.get_split(name)
        raise_dataset_errors(self.root, errors)
        if not samples:
            raise UserError(f"the {name} split of {self.root} is empty")
        return samples

    @property
    def scoring_split(self) -> str:
        """The default split for evaluation: `val`, or `test` if only that exists.

        An annotation tool's export without splits is scored whole.
        """
        if self.annotations is not None and len(self.splits) == 1:
            return next(iter(self.splits))
        return "test" if "val" not in self.splits and "test" in self.splits else "val"

    def read_frame(self, sample: Sample) -> DatasetFrame:
        """Decode the images and labels of `sample`, mirrored if it specifies that.

        Raises:
            UserError: A file cannot be decoded, or the image sizes differ.
        """
        frame = DatasetFrame(*read_images(sample), None)
        labels = self._read_labels(sample, frame.size)
        frame = frame._replace(labels=labels)
        for path, image in ((sample.thermal, frame.thermal), (sample.labels, labels)):
            if image is not None and image.shape != frame.size:
                actual, expected = format_size(image.shape), format_size(frame.size)
                raise UserError(f"{path} is {actual}, and {sample.image.name} {expected}")
        if sample.mirror:
            return DatasetFrame(*(None if i is None else i[:, ::-1].copy() for i in frame))
        return frame

    def read_boxes(self, sample: Sample) -> list[Box] | None:
        """Read the bounding boxes of `sample`, or return None if it has no box file."""
        if sample.boxes is None:
            return None
        if not (self.annotations and (annotated := self.annotations.get(sample.image))):
            return read_boxes(sample.boxes, len(self.classes), self.file.background_id)
        size = (1, 1) if annotated.is_normalized else annotated.size
        size = size or DatasetFrame(*read_images(sample), None).size
        with prefix_errors(sample.boxes):
            return [
                Box(class_id, corners)
                for shape in annotated.shapes
                if (class_id := self._get_class_id(shape.label)) not in (0, NO_LABEL)
                and (corners := annotated.compute_corners(shape, size)) is not None
            ]

    def _read_labels(self, sample: Sample, size: tuple[int, int]) -> np.ndarray | None:
        if sample.labels is None:
            return None
        if not (self.annotations and (annotated := self.annotations.get(sample.image))):
            return self.label_reader.read_labels(sample.labels)
        with prefix_errors(sample.image):
            return annotated.rasterize_labels(size, self._get_class_id, background_id=0)

    def _get_class_id(self, label: str) -> int:
        names = get_class_names(self.classes)
        return names.index(label) if label in names else NO_LABEL  # labelme's `__ignore__`


def read_images(sample: Sample) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Decode the RGB and thermal images of `sample`. A missing image is None."""
    if sample.rgb is None:
        return None, read_thermal(sample.image)
    return read_cameras(sample.rgb, sample.thermal)


def raise_dataset_errors(root: Path, errors: Sequence[str]) -> None:
    """Raise one `UserError` that lists all `errors` of the dataset at `root`, if there are any."""
    if len(errors) == 1:
        raise UserError(errors[0])
    if errors:
        raise UserError("\n  ".join([f"{root} has {len(errors)} errors:", *errors]))
