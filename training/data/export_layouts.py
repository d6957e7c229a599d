"""The layouts of COCO, Label Studio, labelme and VOC annotations, and of Roboflow's masks."""

import csv
import logging
import re
from collections import defaultdict
from itertools import takewhile
from pathlib import Path, PurePosixPath

from spidermesh_ros.errors import UserError, prefix_errors
from spidermesh_ros.media.images import find_images, list_images_by_stem
from spidermesh_ros.utils.files import read_lines
from spidermesh_training.data.annotations.documents import DOCUMENT_SUFFIXES, parse_document
from spidermesh_training.data.annotations.shapes import list_original_stems
from spidermesh_training.data.dataset import Dataset
from spidermesh_training.data.export_builder import Entry, ExportBuilder, find_split_name

_LOGGER = logging.getLogger(__name__)
# Files without these belong to other programs, and need not be valid.
_DOCUMENT_KEYS = re.compile(rb'"(annotations|annotation_id|images|shapes)"|<annotation')


def open_document_dataset(root: Path, document: Path | None = None) -> Dataset | None:
    """Open the annotation files in `root` and its subdirectories, or only the file `document`.

    Returns:
        The data set, or None if there are no annotations.

    Raises:
        UserError: An annotation file is invalid.
    """
    builder, class_names, images_by_stem = None, list[str](), defaultdict(list)
    for path in [document] if document else _list_documents(root):
        with prefix_errors(path):
            data = path.read_bytes()
            parsed = _DOCUMENT_KEYS.search(data) and parse_document(data, PurePosixPath(path.name))
        if not data.strip():
            _LOGGER.warning(f"{path} is empty, so no annotation is read from it")
        if not parsed:
            continue
        if not builder:
            builder = ExportBuilder(root, parsed.format)
            for image in find_images(root):
                for stem in list_original_stems(image.stem):
                    images_by_stem[stem].append(image)
        class_names += parsed.class_names
        split = find_split_name(path if parsed.class_names else path.parent, root)
        for annotated in parsed.images:
            stems = list_original_stems(annotated.path.stem)
            candidates = next(filter(None, map(images_by_stem.get, stems)), [])
            best = _choose_images(candidates, annotated.path, path, split, root)
            if len(best) == 1:
                image_split = split or find_split_name(best[0].parent, root)
                builder.add_entry(image_split, Entry(best[0], path, annotated))
            else:
                cause = f"matches both {best[0]} and {best[1]}" if best else f"is not in {root}"
                builder.add_entry(split, f"{path} annotates {annotated.path}, which {cause}")
    return builder.create_shape_dataset(class_names) if builder else None


def _list_documents(root: Path) -> list[Path]:
    paths = [
        path
        for path in sorted([*root.glob("*.*"), *root.glob("*/*.*"), *root.glob("*/*/*.json")])
        if path.suffix.lower() in DOCUMENT_SUFFIXES
        and not any(part.startswith((".", "__")) for part in path.relative_to(root).parts)
    ]
    # COCO's other files describe the same images for other tasks.
    return [path for path in paths if path.name.startswith("instances_")] or paths


def _choose_images(
    candidates: list[Path], recorded: PurePosixPath, document: Path, split: str | None, root: Path
) -> list[Path]:
    """Return the `candidates` that fit the `recorded` path and the location of `document` best."""

    def rank_image(image: Path) -> tuple[int, ...]:
        is_equal = map(str.__eq__, image.parts[::-1], recorded.parts[::-1])
        return (
            image.stem == recorded.stem,
            sum(takewhile(bool, is_equal)),
            image.is_relative_to(document.parent),
            find_split_name(image.parent, root) == split,
            bool({"images", "rgb", "visible", "JPEGImages"} & {*image.relative_to(root).parts}),
        )

    if len(candidates) < 2:
        return candidates
    best = max(map(rank_image, candidates))
    return [image for image in candidates if rank_image(image) == best]


def open_roboflow_masks(root: Path) -> Dataset | None:
    """Open `SPLIT/{NAME.jpg,NAME_mask.png,_classes.csv}`, or return None for another layout."""
    builder, names = ExportBuilder(root, "roboflow"), dict[int, str]()
    for path in sorted([*root.glob("_classes.csv"), *root.glob("*/_classes.csv")]):
        images = list_images_by_stem(path.parent)
        masks = {stem: images.pop(stem) for stem in [*images] if stem.endswith("_mask")}
        if not masks:  # a classification export
            continue
        for value, name in _read_class_table(path).items():
            if names.setdefault(value, name) != name:
                raise UserError(
                    f"{path} names {value} '{name}', and another split '{names[value]}'"
                )
        for stem, image in images.items():
            mask = masks.get(f"{stem}_mask")
            entry = Entry(image, mask) if mask else f"{image} has no {stem}_mask.png"
            builder.add_entry(find_split_name(path.parent, root), entry)
    if not builder.entries:
        return None
    values = sorted(names)
    ids = {value: index for index, value in enumerate(values)}
    return builder.create_mask_dataset([names[value] for value in values], ids)


def _read_class_table(path: Path) -> dict[int, str]:
    """Return the `Class` column by the `Pixel Value` column, or raise `UserError`."""
    lines = read_lines(path)
    start = next((index for index, line in enumerate(lines) if "pixel" in line.lower()), None)
    if start is None or "class" not in lines[start].lower():
        raise UserError(f"{path} needs the columns `Pixel Value` and `Class`")
    delimiter = max(",;\t|", key=lines[start].count)
    header, *rows = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    value_column, name_column = (
        next(index for index, title in enumerate(header) if word in title.lower())
        for word in ("pixel", "class")
    )
    names = {}
    for row in (row for row in rows if any(row) and row != header):
        try:
            names[int(float(row[value_column]))] = " ".join(row[name_column].split())
        except (ValueError, IndexError, OverflowError):
            raise UserError(f"{path}: {row} is not a pixel value and a class name") from None
    return names
