"""The `bag import-labels` command: importing an annotation tool's export into a data set."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from spidermesh_ros.errors import UserError, prefix_errors
from spidermesh_ros.media.images import decode_file, encode_png, read_image, write_image
from spidermesh_ros.media.pixels import format_size
from spidermesh_ros.utils.files import write_atomically
from spidermesh_ros.utils.progress import track_progress
from spidermesh_training.data.annotations.shapes import AnnotatedImage, list_original_stems
from spidermesh_training.data.labels import LabelReader
from spidermesh_training.labelling.annotations.archive import ToolClassNames, open_export
from spidermesh_training.labelling.annotations.cvat import (
    LABEL_MAP_FILENAME,
    is_prelabel,
    read_cvat_masks,
)
from spidermesh_training.labelling.annotations.polygons import read_annotated_images
from spidermesh_training.labelling.manifest import ExtractedDataset


def import_labels(
    export: Path, data: ExtractedDataset, accept_untouched: bool, replace: bool
) -> Counter[str]:
    """Import the masks of the annotation tool's `export` as the labels of `data`.

    The whole export is validated first, so an invalid one changes nothing.

    Args:
        accept_untouched: Also import blank masks and unedited prelabels.
        replace: Overwrite existing labels that differ.

    Returns:
        The number of frames per outcome: "imported", or skipped as "known" (identical to the stored
        label), "model-labelled", "blank" or "different" (from the stored label).

    Raises:
        UserError: The export is invalid, has no masks, or has several masks for one frame.
    """
    names, outcomes = ToolClassNames(data.file, data.root / "dataset.yaml"), Counter[str]()
    masks: dict[str, bytes] = {}  # as PNG, so that a large export fits in memory
    for name, labels in track_progress(_read_masks(export, data, names), "Reading masks", None):
        if name in masks:
            raise UserError(f"{export} labels {name} more than once; remove all but one")
        masks[name] = encode_png(labels)
    if not masks:
        raise UserError(
            f"{export} holds no masks; give CVAT's 'Segmentation mask 1.1', or outlines in the "
            "format of COCO, Label Studio, labelme or YOLO"
        )
    for name, png in masks.items():
        labels = decode_file(png)
        old_path = data.get_sample(name).labels
        stored = LabelReader.from_classes(data.classes).read_labels(old_path) if old_path else None
        if stored is not None and np.array_equal(stored, labels):
            outcomes["known"] += 1
        elif not accept_untouched and is_prelabel(data, name, labels, names.background_id):
            outcomes["model-labelled"] += 1
        elif (labels == names.background_id).all() and not accept_untouched:
            outcomes["blank"] += 1
        elif old_path and not replace:
            outcomes["different"] += 1
        else:
            split = data.get_split_name(name) if old_path else data.manifest.frames[name].side
            assert split is not None
            data.move_frame(name, split)
            with write_atomically(data.get_output_path(name, split, "labels")) as path:
                write_image(path, labels)
            outcomes["imported"] += 1
    return outcomes


def _read_masks(
    export: Path, data: ExtractedDataset, names: ToolClassNames
) -> Iterator[tuple[str, np.ndarray]]:
    frame_names = set(data.names)

    def find_frame(stem: str) -> tuple[str, tuple[int, ...]]:
        name = next((each for each in list_original_stems(stem) if each in frame_names), None)
        if name is None:
            raise UserError(f"{stem} is not a frame of {data.root}")
        return name, read_image(data.get_sample(name).image).shape[:2]

    with prefix_errors(export), open_export(export) as files:
        if not any(path.name == LABEL_MAP_FILENAME for path in files):
            for annotated in read_annotated_images(files):
                name, size = find_frame(annotated.path.stem)
                with prefix_errors(name):
                    labels = _rasterize_outlines(annotated, size, names)
                yield name, labels
            return
        for stem, labels in read_cvat_masks(files, names):
            name, size = find_frame(stem)
            if labels.shape != size:
                sizes = f"{format_size(labels.shape)}, not {format_size(size)}"
                raise UserError(f"the mask of {name} is {sizes}")
            yield name, labels


def _rasterize_outlines(
    annotated: AnnotatedImage, size: tuple[int, ...], names: ToolClassNames
) -> np.ndarray:
    for shape in annotated.shapes:
        if shape.is_box:
            raise UserError(f"a '{shape.label}' is only a box; draw its outline")
    return annotated.rasterize_labels(size, names.get_class_id, names.background_id)
