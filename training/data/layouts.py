"""Detection of a dataset's directory layout, and listing of its samples."""

import json
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any

from spidermesh_ros.classes import CAMVID, NO_LABEL, ClassFile, find_class_file
from spidermesh_ros.errors import UserError, describe_error
from spidermesh_ros.media.images import IMAGE_SUFFIXES, list_images_by_stem
from spidermesh_ros.media.pairing import match_cameras, match_names
from spidermesh_ros.utils.files import read_lines
from spidermesh_ros.utils.schema import read_yaml
from spidermesh_training.data.boxes import list_box_files
from spidermesh_training.data.dataset import Dataset, Sample, Split
from spidermesh_training.data.export_layouts import open_document_dataset, open_roboflow_masks
from spidermesh_training.data.labels import CITYSCAPES_IDS, LabelReader
from spidermesh_training.data.yolo_layout import open_yolo_dataset

MAIN_SPLITS = ("train", "val", "test")
MANIFEST_FILENAME = "manifest.json"  # present in a dataset that was extracted from bags
Files = Mapping[str, Path]


def open_dataset(root: Path, model_labelled: bool = False) -> Dataset:
    """Open the dataset at `root`, in any supported layout.

    Raises:
        UserError: The layout is unknown, or the labels are pseudo-labels and `model_labelled` is
            False.
    """
    dataset = _require_dataset(root)
    if dataset.file.model_labelled_by and not model_labelled:
        raise UserError(
            f"{root} is model-labelled, not ground truth for scoring or training; pass it to a "
            "recipe as distill.data, or allow it with --model-labelled (model_labelled=true)"
        )
    return dataset


def open_pseudo_labelled_dataset(root: Path) -> Dataset:
    """Open a dataset that `spidermesh teach` wrote. Any other raises `UserError`."""
    dataset = _require_dataset(root)
    if not dataset.file.model_labelled_by:
        raise UserError(f"{root} was not written by `spidermesh teach`")
    return dataset


def find_dataset(root: Path) -> Dataset | None:
    """Return the dataset in `root` or in its only subdirectory, or None if no layout matches.

    `root` may also be a dataset's YAML file, or a JSON file of annotations.
    """
    if root.is_file():
        return _open_dataset_file(root)
    children = _list_subdirectories(root)
    # An archive usually extracts into a single subdirectory.
    directories = (root, *children) if len(children) == 1 else (root,)
    # The last layout accepts any nesting, so the others take precedence in both directories.
    attempts = [*product(directories, _LAYOUTS), (root, open_document_dataset)]
    datasets = (open_layout(directory) for directory, open_layout in attempts)
    return next((dataset for dataset in datasets if dataset and dataset.splits), None)


def _open_dataset_file(path: Path) -> Dataset | None:
    if path.suffix.lower() == ".json":
        parent = path.absolute().parent
        root = parent.parent if parent.name == "annotations" else parent
        return open_document_dataset(root, path.absolute())
    own = _open_custom_dataset(path.parent) if path.name == "dataset.yaml" else None
    return own or open_yolo_dataset(path.parent, path)


def _require_dataset(root: Path) -> Dataset:
    if not root.exists():
        raise UserError(f"the data set {root} is not a directory or a file")
    if dataset := find_dataset(root):
        return dataset
    raise UserError(
        f"{root} is not MFNet, PST900, MSRS, Cityscapes or CamVid as downloaded, nor a YOLO, COCO, "
        "Roboflow, Label Studio, labelme or VOC export; your own data "
        "needs a dataset.yaml beside SPLIT/rgb or SPLIT/thermal, and SPLIT/labels or SPLIT/boxes"
    )


def open_unlabelled_dataset(directory: Path) -> Split:
    """List the images in `directory`, or in its `rgb/` and `thermal/` subdirectories.

    Raises:
        UserError: There are no images.
    """
    rgb = list_images_by_stem(directory / "rgb") or list_images_by_stem(directory)
    split = _match_files(*match_cameras(rgb, list_images_by_stem(directory / "thermal")), {})
    if not split.samples:
        raise UserError(f"{directory} has no images, neither in itself nor in rgb/ or thermal/")
    return split


def _list_subdirectories(directory: Path) -> list[Path]:
    paths = sorted(directory.glob("*"))
    return [path for path in paths if path.is_dir() and not path.name.startswith((".", "__"))]


def _match_files(rgb: Files, thermal: Files, labels: Files, boxes: Files | None = None) -> Split:
    """Match files by name. A file type that the entire split lacks is not required."""
    boxes = boxes or {}
    candidates = {"RGB image": rgb, "thermal image": thermal, "labels": labels, "box file": boxes}
    required = {file_type: files for file_type, files in candidates.items() if files}
    if not (rgb or thermal):
        required["RGB image"] = rgb
    split = Split([], [])
    for name, path in sorted({**boxes, **labels, **thermal, **rgb}.items()):
        if missing := [file_type for file_type, files in required.items() if name not in files]:
            split.errors.append(f"{path} has no {' and no '.join(missing)}")
        else:
            files = rgb.get(name), thermal.get(name), labels.get(name)
            split.samples.append(Sample(name, *files, boxes=boxes.get(name)))
    return split


def _list_splits(root: Path, *names: str, skip_unlabelled: bool = False) -> dict[str, Split]:
    splits = {}
    for directory in _list_subdirectories(root):
        rgb, thermal, labels = (list_images_by_stem(directory / part) for part in names)
        boxes = list_box_files(directory / "boxes")
        rgb, thermal = match_cameras(rgb, thermal)
        labels, boxes = (match_names(rgb or thermal, files) for files in (labels, boxes))
        if skip_unlabelled and (labelled := labels or boxes):
            rgb, thermal = (
                {n: p for n, p in files.items() if n in labelled} for files in (rgb, thermal)
            )
        splits[directory.name] = _match_files(rgb, thermal, labels, boxes)
    return {name: split for name, split in splits.items() if any(split)}


def _open_custom_dataset(root: Path) -> Dataset | None:
    # YOLO's file may have the same name.
    if not (root / "dataset.yaml").is_file() or "names" in read_yaml(root / "dataset.yaml"):
        return None
    file = ClassFile.from_file(root / "dataset.yaml")
    # Extracted and pseudo-labelled frames are labelled incrementally; skip those with no label.
    skip_unlabelled = (root / MANIFEST_FILENAME).is_file() or bool(file.model_labelled_by)
    splits = _list_splits(root, "rgb", "thermal", "labels", skip_unlabelled=skip_unlabelled)
    masks = [s.labels for split in splits.values() for s in split.samples if s.labels]
    reader = LabelReader.from_class_file(file, masks)
    return Dataset(root, "own", reader, splits, file, _read_thermal_scaling(root))


def _create_benchmark(
    root: Path, layout: str, splits: dict[str, Split], ids: Mapping[int, int] | None = None
) -> Dataset:
    """Create a benchmark dataset. `ids` maps stored values to class ids, if they differ."""
    file = find_class_file(layout)
    reader = LabelReader(file.classes, ids) if ids else LabelReader.from_classes(file.classes)
    return Dataset(root, layout, reader, splits, file)


def _read_thermal_scaling(root: Path) -> dict[str, Any]:
    if not (root / MANIFEST_FILENAME).is_file():
        return {}
    try:
        return dict(json.loads((root / MANIFEST_FILENAME).read_bytes()).get("thermal", {}))
    except (ValueError, TypeError, AttributeError) as error:
        raise UserError(f"{root / MANIFEST_FILENAME} is damaged: {describe_error(error)}") from None


def _open_pst900(root: Path) -> Dataset | None:
    if not any(root.glob("*/thermal_raw")):
        return None
    splits = _list_splits(root, "rgb", "thermal", "labels")
    return _create_benchmark(root, "pst900", splits)


def _open_msrs(root: Path) -> Dataset | None:
    if not any(root.glob("*/Segmentation_labels")):
        return None
    splits = _list_splits(root, "vi", "ir", "Segmentation_labels")
    splits = {name: splits[name] for name in MAIN_SPLITS if name in splits}
    return _create_benchmark(root, "msrs", splits)


def _open_camvid(root: Path) -> Dataset | None:
    splits = {
        name: _match_files(
            list_images_by_stem(root / name), {}, list_images_by_stem(root / f"{name}annot")
        )
        for name in MAIN_SPLITS
        if (root / f"{name}annot").is_dir()
    }
    ids = {index: index for index in range(len(CAMVID))} | {len(CAMVID): NO_LABEL}
    return _create_benchmark(root, "camvid", splits, ids)


def _open_cityscapes(root: Path) -> Dataset | None:
    def list_frames(directory: Path, suffix: str) -> Files:
        return {
            stem.removesuffix(suffix): path
            for city in _list_subdirectories(directory)
            for stem, path in list_images_by_stem(city).items()
            if stem.endswith(suffix)
        }

    splits = {
        directory.name: _match_files(
            list_frames(directory, "_leftImg8bit"),
            {},
            list_frames(root / "gtFine" / directory.name, "_gtFine_labelIds"),
        )
        for directory in _list_subdirectories(root / "leftImg8bit")
    }
    ids = dict.fromkeys(range(34), NO_LABEL) | {id_: n for n, id_ in enumerate(CITYSCAPES_IDS)}
    return _create_benchmark(root, "cityscapes", splits, ids)


def _open_mfnet(root: Path) -> Dataset | None:
    if not (root / "images").is_dir():
        return None
    images, labels = list_images_by_stem(root / "images"), list_images_by_stem(root / "labels")
    if not labels and any(root.glob("labels/**/*.txt")):  # YOLO has the same directory names
        return None
    splits = {
        name: _read_mfnet_split(root / f"{name}.txt", images, labels)
        for name in (*MAIN_SPLITS, "test_day", "test_night")
        if (root / f"{name}.txt").is_file()
    }
    return _create_benchmark(root, "mfnet", splits)


def _read_mfnet_split(listing: Path, images: Files, labels: Files) -> Split:
    split = Split([], [])
    entries = (Path(line) for line in read_lines(listing))
    names = (e.stem if e.suffix.lower() in IMAGE_SUFFIXES else e.name for e in entries)
    for name in dict.fromkeys(names):
        origin = name.removesuffix("_flip")
        # The list may name mirrored frames that have no files of their own.
        stored = name if name in images and name in labels else origin
        if stored in images and stored in labels:
            image = images[stored]
            split.samples.append(Sample(name, image, image, labels[stored], stored != name, origin))
        else:
            directory = "labels" if stored in images else "images"
            split.errors.append(f"{listing} lists '{name}', which is not in {directory}/")
    return split


_LAYOUTS = (
    _open_custom_dataset,
    _open_mfnet,
    _open_pst900,
    _open_msrs,
    _open_cityscapes,
    _open_camvid,
    open_roboflow_masks,
    open_yolo_dataset,
)
