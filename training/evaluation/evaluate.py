"""The `eval` command: scoring a model on a split with the same `Segmenter` as in deployment."""

import json
import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from spidermesh_ros.classes import Classes, ClassFile, get_canonical_name, get_class_names
from spidermesh_ros.errors import UserError
from spidermesh_ros.geometry.settings import GeometrySettings
from spidermesh_ros.inference.result import Result
from spidermesh_ros.inference.segmenter import Segmenter
from spidermesh_ros.media.images import write_image
from spidermesh_ros.models.model_file import ModelFile
from spidermesh_ros.settings import Settings
from spidermesh_ros.utils.output_directory import replace_outputs
from spidermesh_ros.utils.parallel import parallel_map
from spidermesh_ros.utils.progress import track_progress
from spidermesh_training.data.class_map import ClassMap, NamePairs
from spidermesh_training.data.dataset import Dataset, Sample
from spidermesh_training.data.labels import CITYSCAPES_IDS
from spidermesh_training.data.overlap import describe_overlap, find_training_frames
from spidermesh_training.evaluation.free_space_metrics import OBSTACLE_CLASS
from spidermesh_training.evaluation.predicted_masks import PredictedMasks
from spidermesh_training.evaluation.report import render_report
from spidermesh_training.evaluation.scoring import (
    FrameScore,
    score_frames,
    sum_confusion_matrices,
    summarize_scores,
)

_LOGGER = logging.getLogger(__name__)
METRICS_FORMAT = 1
METRICS_FILENAME, REPORT_FILENAME, CITYSCAPES_DIRECTORY = (
    "metrics.json",
    "report.html",
    "cityscapes",
)
# Whether the RGB and the thermal image are present in each signal-loss condition.
_CONDITIONS = {"both": (True, True), "rgb_only": (True, False), "thermal_only": (False, True)}


def evaluate_model(
    dataset: Dataset,
    split: str,
    settings: Settings,
    name_pairs: NamePairs,
    signal_loss: bool,
    cityscapes_ids: bool,
    out: Path,
) -> dict[str, Any] | None:
    """Score a model on `split` of `dataset`, and write metrics.json and report.html.

    Args:
        settings: The model and its inference settings.
        name_pairs: Explicit pairs of model and data set class names, from `--map`.
        signal_loss: Also score with each camera missing, if the data and the model have both.
        cityscapes_ids: Also write the predictions for the Cityscapes test server.
        out: The output directory.

    Returns:
        The metrics, or None with `cityscapes_ids` on a split without labels, such as the test
        split.

    Raises:
        UserError: No class matches, the split has no labels to score, or `cityscapes_ids` is set
            for a data set in another layout.
    """
    samples, file = dataset.get_samples(split), ModelFile.open(settings.model)
    class_map = _match_classes(file.spec.classes, dataset, name_pairs)
    if cityscapes_ids and dataset.layout != "cityscapes":
        raise UserError(f"--cityscapes-ids needs the Cityscapes layout in {dataset.root}")
    has_pairs = all(sample.rgb and sample.thermal for sample in samples)
    signal_loss = signal_loss and has_pairs and bool(file.spec.thermal)
    thermal = dataset.thermal | settings.thermal_changes
    arguments = settings.get_segmenter_arguments(model=file, registration=None, thermal=thermal)

    names = [METRICS_FILENAME, REPORT_FILENAME] + ([CITYSCAPES_DIRECTORY] if cityscapes_ids else [])
    with replace_outputs(out, "eval", names) as temporary:
        heads = {
            head: Segmenter.load(**arguments, head=head, throughput=True)
            for head in (file.heads if signal_loss and samples[0].labels else ["main"])
        }
        if cityscapes_ids:
            _write_label_ids(
                heads["main"], class_map, dataset, samples, temporary / CITYSCAPES_DIRECTORY
            )
        labellers = {
            f"{head} {condition}": partial(_segment_cameras, segmenter, *_CONDITIONS[condition])
            for head, segmenter in heads.items()
            for condition in (_CONDITIONS if signal_loss else ["both"])
        }
        scores = score_frames(labellers, class_map, dataset, samples, True, settings.geometry)
        if cityscapes_ids and not any(f.matrix.any() or f.boxes for f in scores["main both"]):
            return None
        backend = heads["main"].backend
        description = {"model": Path(settings.model).name, "split": split, "frames": len(samples)}
        description |= {"backend": backend.name, "precision": backend.precision}
        if overlap := find_training_frames(file, samples):
            description["trained_on"] = overlap
            _LOGGER.warning(describe_overlap(overlap, len(samples)))
        return _write_results(description, scores, heads["main"], class_map, dataset, temporary)


def evaluate_masks(
    dataset: Dataset,
    split: str,
    directory: Path,
    class_file: ClassFile,
    name_pairs: NamePairs,
    geometry: GeometrySettings,
    out: Path,
) -> dict[str, Any]:
    """Score the predicted label images in `directory` as `evaluate_model` scores a model.

    `class_file` has the classes of those images.

    Raises:
        UserError: An image is missing or invalid, no class matches, or the split has no labels.
    """
    samples = [sample for sample in dataset.get_samples(split) if sample.labels or sample.boxes]
    masks = PredictedMasks(directory, class_file, samples)
    class_map = _match_classes(masks.classes, dataset, name_pairs)
    with replace_outputs(out, "eval", [METRICS_FILENAME, REPORT_FILENAME]) as temporary:
        scores = score_frames({"main both": masks}, class_map, dataset, samples, True, geometry)
        description = {"model": directory.resolve().name, "split": split, "frames": len(samples)}
        return _write_results(description, scores, masks, class_map, dataset, temporary)


def _match_classes(classes: Classes, dataset: Dataset, name_pairs: NamePairs) -> ClassMap:
    class_map = dataset.create_class_map(get_class_names(classes), name_pairs)
    # Unknown obstacles are scored against the free space, so they need no class in the model.
    if not class_map.matched and OBSTACLE_CLASS not in map(get_canonical_name, class_map.data):
        raise UserError(
            f"none of the model's classes ({', '.join(class_map.model)}) matches a class of "
            f"{dataset.root} ({', '.join(class_map.data)}); pair them with --map"
        )
    for line in class_map.describe_mapping():
        print(line, flush=True)
    return class_map


def _write_results(
    description: dict[str, Any],
    scores: Mapping[str, list[FrameScore]],
    source: Segmenter | PredictedMasks,
    class_map: ClassMap,
    dataset: Dataset,
    out: Path,
) -> dict[str, Any]:
    """Write metrics.json, which includes `description`, and report.html; return the metrics."""
    metrics = {"format": METRICS_FORMAT, **description, **_compute_metrics(scores, class_map)}
    if metrics["miou"] is None and "boxes" not in metrics:
        raise UserError(f"this split of {dataset.root} has no labelled pixel to score")
    metrics |= {
        "data": dataset.root.resolve().name,
        "classes_matched": class_map.describe_mapping(),
    }
    if teacher := dataset.file.model_labelled_by:
        metrics["model_labelled_by"] = teacher
    (out / METRICS_FILENAME).write_text(json.dumps(metrics, indent=1), encoding="utf-8")
    page = render_report(metrics, scores["main both"], source, class_map, dataset)
    (out / REPORT_FILENAME).write_text(page, encoding="utf-8")
    return metrics


def _write_label_ids(
    segmenter: Segmenter, class_map: ClassMap, dataset: Dataset, samples: list[Sample], out: Path
) -> None:
    """Write one PNG of Cityscapes label ids per sample to `out`, as the test server requires."""
    label_ids = np.zeros(256, np.uint8)  # 0 is the Cityscapes id for unlabelled
    label_ids[: len(CITYSCAPES_IDS)] = CITYSCAPES_IDS
    label_ids = label_ids[class_map.to_data]

    def write_prediction(sample: Sample) -> None:
        labels = segmenter(dataset.read_frame(sample).rgb).labels
        write_image(out / f"{sample.name}.png", label_ids[labels])

    for _ in track_progress(parallel_map(write_prediction, samples), "Predicting", len(samples)):
        pass


def _segment_cameras(
    segmenter: Segmenter,
    has_rgb: bool,
    has_thermal: bool,
    rgb: np.ndarray | None,
    thermal: np.ndarray | None,
) -> Result:
    return segmenter(rgb if has_rgb else None, thermal if has_thermal else None)


def _compute_metrics(scores: Mapping[str, list[FrameScore]], class_map: ClassMap) -> dict[str, Any]:
    """Aggregate the frame `scores`, keyed by "HEAD CONDITION", to the values of metrics.json."""

    def summarize_by_time(frames: list[FrameScore]) -> dict[str, dict[str, Any]]:
        groups = {t: [f for f in frames if f.time_of_day == t] for t in ("day", "night")}
        groups = {time: group for time, group in groups.items() if group} | {"all": frames}
        return {time: summarize_scores(group, class_map) for time, group in groups.items()}

    times = summarize_by_time(scores["main both"])
    metrics = times.pop("all") | times
    for name, frames in scores.items() if len(scores) > 1 else ():
        head, condition = name.split()
        summaries = summarize_by_time(frames)
        if metrics["miou"] is not None:
            table = metrics.setdefault("signal_loss", {}).setdefault(head, {})
            table[condition] = {time: summary["miou"] for time, summary in summaries.items()}
        if "boxes" in metrics and head == "main":
            metrics.setdefault("boxes_by_cameras", {})[condition] = summaries["all"]["boxes"]
        if "objects" in metrics and head == "main":
            metrics.setdefault("objects_by_cameras", {})[condition] = summaries["all"]["objects"]
    matrix = sum_confusion_matrices(scores["main both"], len(class_map.data))
    metrics["confusion"] = matrix[:, :-1].tolist()
    if matrix[:, -1].any():
        metrics["confusion_other"] = matrix[:, -1].tolist()
    return metrics
