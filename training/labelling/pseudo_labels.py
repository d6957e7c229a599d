"""The output directory of a pseudo-labelling job, written frame by frame so that it can resume."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from spidermesh_ros.classes import ClassFile, get_class_names
from spidermesh_ros.errors import UserError, prefix_errors
from spidermesh_ros.media.images import write_image
from spidermesh_ros.render.colors import render_thermal
from spidermesh_ros.render.mosaic import render_titled_tile
from spidermesh_ros.sensors.camera_setup import CameraSetup
from spidermesh_ros.utils.files import lock_path, remove_partial_files, write_atomically
from spidermesh_ros.utils.progress import track_progress
from spidermesh_ros.utils.sampling import sample_evenly
from spidermesh_training.data.dataset import (
    Dataset,
    DatasetFrame,
    Sample,
    raise_dataset_errors,
    read_images,
)
from spidermesh_training.data.labels import LabelSets
from spidermesh_training.data.layouts import (
    find_dataset,
    open_pseudo_labelled_dataset,
    open_unlabelled_dataset,
)
from spidermesh_training.evaluation.visualization import render_labels
from spidermesh_training.labelling.ensemble import Ensemble, GroundTruth
from spidermesh_training.labelling.job_identity import JOB_FORMAT, validate_stored_job

_JOB_FILENAME, PREVIEW_FILENAME = "teaching.json", "preview.jpg"
_PREVIEW_COUNT = 12
_RESULT_PATTERNS = ("**/labels/*.png", "*.safetensors")


class FrameSource(NamedTuple):
    """The frames to label from one directory, and the registration to apply to raw pairs."""

    directory: Path
    samples: list[Sample]
    dataset: Dataset | None = None  # provides the frames' ground-truth masks or boxes
    camera_setup: CameraSetup | None = None


def open_source(directory: Path) -> FrameSource:
    """List the frames to label in `directory`: of a data set, only those of its train split.

    Raises:
        UserError: `directory` is not a directory, or holds invalid images or box files.
    """
    if dataset := find_dataset(directory):
        samples = [sample for sample in dataset.get_samples("train") if not sample.mirror]
        for sample in samples:
            dataset.read_boxes(sample)  # report invalid lines before hours of labelling
        return FrameSource(directory, samples, dataset)
    if not directory.is_dir():
        raise UserError(f"{directory} is not a directory")
    samples, errors = open_unlabelled_dataset(directory)
    raise_dataset_errors(directory, errors)
    return FrameSource(directory, samples)


@contextmanager
def lock_job_directory(out: Path, job: dict[str, Any], name: str = _JOB_FILENAME) -> Iterator[None]:
    """Lock `out` for the duration of the context, and store `job` in its JSON file `name`.

    Only the same job may resume in a directory, unless the earlier one wrote no result.

    Raises:
        UserError: `out` is locked, holds unrelated files, or holds the results of another job.
    """
    text = json.dumps({"format": JOB_FORMAT, **job}, indent=1, default=str)
    out.mkdir(parents=True, exist_ok=True)
    with lock_path(out, f"another process is working in {out}"):
        if not (out / name).is_file():
            if any(not path.name.startswith(".") for path in out.glob("*")):
                raise UserError(f"{out} is not empty and has no {name}; choose another --out")
        elif any(any(out.glob(pattern)) for pattern in _RESULT_PATTERNS):
            validate_stored_job(out / name, json.loads(text))
        with write_atomically(out / name) as path:
            path.write_text(text)
        yield


def read_label_sets(out: Path, target: ClassFile) -> LabelSets:
    """Return the label sets for `target`, with the partial labels of an earlier run in `out`."""
    path, names = out / "dataset.yaml", get_class_names(target.classes)
    partial = (ClassFile.from_file(path).partial or {}) if path.exists() else {}
    return LabelSets(len(names), {n: list(map(names.index, group)) for n, group in partial.items()})


def write_pseudo_labels(ensemble: Ensemble, splits: dict[str, FrameSource], out: Path) -> None:
    """Label each source of `splits` into the subdirectory of `out` that its key names.

    A frame that has a label file is skipped, which preserves manual corrections. dataset.yaml and a
    preview image are written too.
    """
    for split, source in splits.items():
        directory = out / split
        for modality in ("rgb", "thermal", "labels"):
            remove_partial_files(directory / modality)
        pending = [s for s in source.samples if not (directory / f"labels/{s.name}.png").exists()]
        for sample in track_progress(pending, f"Labelling {split}", len(pending)):
            frame, is_unchanged = _read_frame(source, sample)
            dataset = source.dataset
            truth = GroundTruth(dataset, dataset.read_boxes(sample)) if dataset else None
            labels = ensemble(frame, sample.get_time_of_day(frame.rgb) == "night", truth)
            _write_class_file(ensemble, out)
            _write_images(sample, frame, is_unchanged, directory)
            with write_atomically(directory / f"labels/{sample.name}.png") as path:
                write_image(path, labels)
    _write_preview(out)


def _read_frame(source: FrameSource, sample: Sample) -> tuple[DatasetFrame, bool]:
    """Return the registered frame, and whether its thermal image equals the thermal file."""
    if source.dataset:
        return source.dataset.read_frame(sample), sample.thermal != sample.rgb
    rgb, thermal = read_images(sample)
    if rgb is None or thermal is None:
        return DatasetFrame(rgb, thermal, None), True
    camera_setup = source.camera_setup or CameraSetup()
    with prefix_errors(sample.image):
        registered = camera_setup.register_thermal(thermal, rgb.shape[:2]).thermal
    return DatasetFrame(rgb, registered, None), registered is thermal


def _write_images(sample: Sample, frame: DatasetFrame, is_unchanged: bool, directory: Path) -> None:
    """Copy unchanged image files, so that training can detect duplicates of val frames."""
    sources = {"rgb": sample.rgb, "thermal": sample.thermal if is_unchanged else None}
    for modality, source in sources.items():
        if source:
            with write_atomically(directory / modality / f"{sample.name}{source.suffix}") as path:
                shutil.copyfile(source, path)
    if frame.thermal is not None and not is_unchanged:
        suffix = ".png" if frame.thermal.dtype.kind == "u" else ".tiff"
        with write_atomically(directory / "thermal" / f"{sample.name}{suffix}") as path:
            write_image(path, frame.thermal)


def _write_class_file(ensemble: Ensemble, out: Path) -> None:
    names = get_class_names(ensemble.target.classes)
    partial = {n: [names[i] for i in sorted(ids)] for n, ids in ensemble.sets.sets.items()}
    ensemble.target.model_copy(update={"partial": partial or None}).write_yaml(out / "dataset.yaml")


def _write_preview(out: Path) -> None:
    dataset = open_pseudo_labelled_dataset(out)
    samples: Sequence[Sample] = [s for split in dataset.splits.values() for s in split.samples]
    tiles = []
    for sample in sample_evenly(samples, _PREVIEW_COUNT):
        frame = dataset.read_frame(sample)
        assert frame.labels is not None
        image = render_labels(frame, dataset)
        rows, columns = np.ogrid[: frame.size[0], : frame.size[1]]
        image[(frame.labels == 255) & ((rows + columns) % 8 < 2)] = 255  # hatch ignored pixels
        thermal = None if frame.thermal is None else render_thermal(frame.thermal)
        tiles.append(render_titled_tile(image, f"Model-labelled: {sample.name}"))
        tiles.append(render_titled_tile(thermal, ""))
    tiles += [np.zeros_like(tiles[0])] * (-len(tiles) % 4)
    grid = cv2.vconcat([cv2.hconcat(tiles[i : i + 4]) for i in range(0, len(tiles), 4)])
    with write_atomically(out / PREVIEW_FILENAME) as path:
        write_image(path, grid)
