"""What the layouts of annotation tools share: split names, cameras, class lists and samples."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from spidermesh_ros.classes import BACKGROUND, ClassFile, get_canonical_name
from spidermesh_ros.media.images import list_images_by_stem
from spidermesh_ros.media.pairing import match_names, split_words
from spidermesh_training.data.annotations.shapes import AnnotatedImage
from spidermesh_training.data.dataset import Dataset, Sample, Split
from spidermesh_training.data.labels import LabelReader

_LOGGER = logging.getLogger(__name__)
_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_RGB_DIRECTORIES = ("images", "rgb", "visible")
_THERMAL_DIRECTORIES = ("thermal", "infrared", "ir", "lwir")


class Entry(NamedTuple):
    """An image, and its mask or annotation file with the shapes that were parsed from it."""

    image: Path
    source: Path | None
    annotations: AnnotatedImage | None = None


def find_split_name(path: Path, root: Path) -> str | None:
    """Return the split that a word in `path` below `root` names, as in `instances_val2017`."""
    words = split_words(str(path.relative_to(root)))
    return next((_SPLIT_NAMES[word] for word in words if word in _SPLIT_NAMES), None)


class ExportBuilder:
    """Collects the entries of an export at `root`, and creates its `Dataset`."""

    def __init__(self, root: Path, layout: str) -> None:
        self._root, self._layout = root, layout
        self.entries: dict[str, list[Entry]] = {}
        self._errors: dict[str, list[str]] = {}
        self._list_images = cache(list_images_by_stem)
        self._match_thermal_files = cache(self._match_thermal_directory)

    def add_entry(self, split: str | None, entry: Entry | str) -> None:
        """Add an entry, or the error message that replaces it, to `split`; None means `train`."""
        entries = self.entries.setdefault(split or "train", [])
        if isinstance(entry, str):
            self._errors.setdefault(split or "train", []).append(entry)
        else:
            entries.append(entry)

    def create_shape_dataset(self, declared_names: Iterable[str]) -> Dataset:
        """Create a data set of masks if most shapes are outlines, and otherwise of boxes."""
        entries = [entry for split in self.entries.values() for entry in split]
        annotations = {entry.image: entry.annotations for entry in entries if entry.annotations}
        shapes = [shape for image in annotations.values() for shape in image.shapes]
        names = list(dict.fromkeys([*declared_names, *sorted({shape.label for shape in shapes})]))
        # Fine-tuning merges a model's other classes into the background only if its id is 0.
        background = next((n for n in names if get_canonical_name(n) == BACKGROUND), BACKGROUND)
        names = [background, *(name for name in names if name not in (background, "__ignore__"))]
        file = ClassFile.validate_values({"classes": names}, self._root)
        box_count = sum(shape.is_box for shape in shapes)
        has_masks = 2 * box_count < len(shapes)
        if has_masks and box_count:
            _LOGGER.warning(
                f"{self._root} has {box_count} boxes without outlines; they are ignored"
            )
        splits = self._create_splits(has_masks)
        reader = LabelReader.from_classes(file.classes)
        return Dataset(self._root, self._layout, reader, splits, file, annotations=annotations)

    def create_mask_dataset(self, names: Sequence[str], ids: Mapping[int, int]) -> Dataset:
        """Create a data set of mask files, whose stored values `ids` maps to indices of `names`."""
        file = ClassFile.validate_values({"classes": list(names)}, self._root)
        reader = LabelReader(file.classes, ids)
        return Dataset(
            self._root, self._layout, reader, self._create_splits(True), file, annotations={}
        )

    def _create_splits(self, has_masks: bool) -> dict[str, Split]:
        splits = {}
        for name, entries in self.entries.items():
            split = splits[name] = Split([], self._errors.get(name, []))
            unique = {entry.image: entry for entry in entries}
            if len(unique) < len(entries):
                image = Counter(entry.image for entry in entries).most_common(1)[0][0]
                split.errors.append(f"{image} is annotated more than once; remove all but one")
            has_unique_stems = len({image.stem for image in unique}) == len(unique)
            for image, source, _ in unique.values():
                long_name = "_".join(image.parts[len(self._root.parts) :])
                masks, boxes = (source, None) if has_masks else (None, source)
                stem = image.stem if has_unique_stems else long_name
                split.samples.append(Sample(stem, *self._find_cameras(image), masks, boxes=boxes))
            if any(sample.rgb and sample.thermal for sample in split.samples):
                unpaired = (sample for sample in split.samples if not sample.thermal)
                split.errors.extend(f"{sample.image} has no thermal image" for sample in unpaired)
        return splits

    def _find_cameras(self, image: Path) -> tuple[Path | None, Path | None]:
        """Return the RGB and the thermal path of the annotated `image`."""
        words = split_words("/".join(image.parts[len(self._root.parts) : -1]))
        is_thermal = {*words, self._root.name.lower()} & {*_THERMAL_DIRECTORIES}
        if is_thermal and "rgb" not in words:
            return None, image
        return image, self._match_thermal_files(image.parent).get(image.stem)

    def _match_thermal_directory(self, directory: Path) -> dict[str, Path]:
        for name in _THERMAL_DIRECTORIES:
            parallel = replace_directory(directory, self._root, _RGB_DIRECTORIES, name)
            if parallel and (files := self._list_images(parallel)):
                return match_names(self._list_images(directory), files)
        return {}


def replace_directory(
    path: Path, root: Path, names: Sequence[str], replacement: str
) -> Path | None:
    """Replace the last component of `path` below `root` that is in `names`, or return None."""
    parts = path.parts
    start = len(root.parts) if path.is_relative_to(root) else 0
    indices = [index for index in range(start, len(parts)) if parts[index] in names]
    return Path(*parts[: indices[-1]], replacement, *parts[indices[-1] + 1 :]) if indices else None
