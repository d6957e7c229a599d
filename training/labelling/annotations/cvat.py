"""CVAT's "Segmentation mask 1.1" archives: export of a model's prelabels and import of masks.

Exported prelabels are recorded, so that masks that are imported unedited can be recognized.
"""

import hashlib
import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from spidermesh_ros.classes import BACKGROUND, NO_LABEL, Classes, SegmentClass, get_class_names
from spidermesh_ros.errors import UserError, prefix_errors
from spidermesh_ros.media.images import (
    IMAGE_SUFFIXES,
    decode_file,
    encode_image,
    read_image,
    write_image,
)
from spidermesh_ros.utils.files import decode_text, write_atomically
from spidermesh_ros.utils.parallel import parallel_map
from spidermesh_ros.utils.progress import track_progress
from spidermesh_training.data.class_map import ClassMap, NamePairs
from spidermesh_training.data.dataset import read_images
from spidermesh_training.data.labels import LabelReader
from spidermesh_training.evaluation.scoring import NamedLabeller
from spidermesh_training.labelling.annotations.archive import FileReaders, ToolClassNames
from spidermesh_training.labelling.manifest import ExtractedDataset

LABEL_MAP_FILENAME = "labelmap.txt"
_CLASS_MASKS, _OBJECT_MASKS = "SegmentationClass", "SegmentationObject"
_TOLERANCE_KERNEL = np.ones((7, 7), np.uint8)  # a traced polygon deviates by up to three pixels


def write_prelabels(data: ExtractedDataset, model: NamedLabeller, name_pairs: NamePairs) -> int:
    """Prelabel the unlabelled train and val frames with `model`, and return their number.

    The masks, the images and CVAT's label definitions are written to the `cvat` directory of
    `data`. `name_pairs` holds explicit pairs of model and data set class names.
    """
    unlabelled = (name for name in data.names if not data.is_labelled(name))
    frames = [name for name in unlabelled if data.get_split_name(name) in ("train", "val")]
    names = ToolClassNames(data.file, data.root / "dataset.yaml")
    data_names = get_class_names(data.classes)
    class_map = ClassMap(model.classes, data_names, data.file.background_id, name_pairs)
    for line in class_map.describe_mapping():
        print(line, flush=True)
    background = names.background_id
    ids, colors = class_map.to_data.copy(), _assign_unique_colors(data.classes, background)
    ids[NO_LABEL] = background

    def create_prelabel(name: str) -> dict[str, bytes]:
        labels = ids[model(*read_images(data.get_sample(name))).labels]
        _store_prelabel(data, name, labels)
        # Without an object mask, CVAT would import the background as a shape that needs a label.
        objects = (labels + 1) * (labels != background)
        images = {_CLASS_MASKS: colors[labels], _OBJECT_MASKS: objects}
        return {key: encode_image(image, ".png") for key, image in images.items()}

    palette = {n: colors[i].tolist() for i, n in enumerate(names.escaped) if i != background}
    lines = [f"{BACKGROUND}:0,0,0::", *(f"{n}:{r},{g},{b}::" for n, (r, g, b) in palette.items())]
    directory = data.root / "cvat"
    with (
        write_atomically(directory / "model-labelled.zip") as masks_path,
        write_atomically(directory / "images.zip") as images_path,
        zipfile.ZipFile(masks_path, "w") as masks,
        zipfile.ZipFile(images_path, "w") as images,
    ):
        masks.writestr(LABEL_MAP_FILENAME, "\n".join(lines) + "\n")
        masks.writestr("ImageSets/Segmentation/default.txt", "".join(f"{n}\n" for n in frames))
        results = track_progress(parallel_map(create_prelabel, frames), "Prelabelling", len(frames))
        for pngs, name in zip(results, frames, strict=True):
            for subdirectory, png in pngs.items():
                masks.writestr(f"{subdirectory}/{name}.png", png)
            images.write(data.get_sample(name).image, f"{name}.png")
        data.save_manifest()
    labels = [
        {"name": name, "color": f"#{bytes(color).hex()}", "type": "any", "attributes": []}
        for name, color in palette.items()
    ]
    with write_atomically(directory / "labels.json") as path:
        path.write_text(json.dumps(labels, indent=1))
    return len(frames)


def read_cvat_masks(files: FileReaders, names: ToolClassNames) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the frame name and the labels, in the data set's ids, of each mask in `files`.

    Raises:
        UserError: The label map or a mask is invalid, or a label matches no class.
    """
    read_map = next(read for path, read in files.items() if path.name == LABEL_MAP_FILENAME)
    classes, ids = _parse_label_map(decode_text(read_map(), LABEL_MAP_FILENAME), names)
    reader = LabelReader.from_classes(classes)
    for path, read in files.items():
        if _CLASS_MASKS in path.parts and path.suffix.lower() in IMAGE_SUFFIXES:
            with prefix_errors(path.name):
                labels = ids[reader.convert_image(decode_file(read()))]
            yield path.stem, labels


def _parse_label_map(text: str, names: ToolClassNames) -> tuple[Classes, np.ndarray]:
    """Return the classes and colours of CVAT's label map, and a table to the data set's ids."""
    classes: list[SegmentClass] = []
    ids = np.full(NO_LABEL + 1, NO_LABEL, np.uint8)
    for line in filter(None, map(str.strip, text.splitlines())):
        # Match on the colour field, because a name may contain a colon or begin with #.
        entry = re.match(r"(.*?)\s*:\s*(\d+)\s*,\s*(\d+)\s*,\s*(\d+)\s*(:|$)", line)
        if entry and len(classes) < NO_LABEL:
            ids[len(classes)] = names.get_class_id(entry[1])
            values = {"name": entry[1], "color": entry.group(2, 3, 4)}
            classes.append(SegmentClass.validate_values(values, line))
        elif not line.startswith("#"):
            raise UserError(f"{LABEL_MAP_FILENAME}: expected `name:red,green,blue::`, not {line}")
    return tuple(classes), ids


def _assign_unique_colors(classes: Classes, background: int) -> np.ndarray:
    """Return a 256x3 table of class colours, shifted in blue where black or already used.

    CVAT identifies labels by colour.
    """
    table = np.zeros((NO_LABEL + 1, 3), np.uint8)
    used = {(0, 0, 0)}
    for index, entry in enumerate(classes):
        red, green, blue = entry.color
        if index != background:
            while (red, green, blue) in used:
                blue = (blue + 37) % 256
            used.add((red, green, blue))
            table[index] = red, green, blue
    return table


def _store_prelabel(data: ExtractedDataset, name: str, labels: np.ndarray) -> None:
    """Save `labels`, and record their checksum in the manifest entry of the frame `name`."""
    checksum, entry = _compute_checksum(labels), data.manifest.frames[name]
    with write_atomically(_get_prelabel_path(data, checksum)) as path:
        write_image(path, labels)
    entry.model_labelled = list(dict.fromkeys([*entry.model_labelled, checksum]))


def is_prelabel(data: ExtractedDataset, name: str, labels: np.ndarray, background: int) -> bool:
    """Return whether `labels` is an unedited prelabel of the frame `name`, even as polygons.

    `background` is the label of unannotated pixels.
    """
    checksums = data.manifest.frames[name].model_labelled
    originals = filter(Path.exists, (_get_prelabel_path(data, checksum) for checksum in checksums))
    return _compute_checksum(labels) in checksums or any(
        _matches_as_polygons(labels, read_image(path), background) for path in originals
    )


def _get_prelabel_path(data: ExtractedDataset, checksum: str) -> Path:
    return data.root / "cvat" / "model-labelled" / f"{checksum}.png"


def _compute_checksum(labels: np.ndarray) -> str:
    return hashlib.sha256(labels.tobytes()).hexdigest()[:16]


def _matches_as_polygons(labels: np.ndarray, original: np.ndarray, background: int) -> bool:
    """Return whether `labels` equals `original` apart from the effects of polygon conversion.

    The conversion fills holes and drops small connected components.
    """
    if labels.shape != original.shape:
        return False
    for class_id in set(np.unique(labels).tolist()) - {background}:
        mask = (original == class_id).astype(np.uint8)
        contours = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
        filled = cv2.drawContours(mask, contours, -1, (1,), cv2.FILLED)
        if not cv2.dilate(filled, _TOLERANCE_KERNEL)[labels == class_id].all():
            return False
    erased = (labels == background) & (original != background)
    return not cv2.erode(erased.astype(np.uint8), _TOLERANCE_KERNEL).any()
