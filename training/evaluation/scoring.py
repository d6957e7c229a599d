"""The scoring loop shared by `eval`, validation and teachers, and scoring of a node's output."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import cv2
import numpy as np

from spidermesh_ros.classes import (
    BIKE,
    CAR,
    DRIVABLE,
    NO_LABEL,
    PERSON,
    Classes,
    find_class_ids,
    get_class_names,
    get_superclass_name,
)
from spidermesh_ros.geometry.free_space import compute_free_space, find_drivable_ids
from spidermesh_ros.geometry.settings import GeometrySettings
from spidermesh_ros.inference.result import Result
from spidermesh_ros.utils.parallel import parallel_map, prefetch_map
from spidermesh_ros.utils.progress import track_progress
from spidermesh_training.data.boxes import Box
from spidermesh_training.data.class_map import ClassMap
from spidermesh_training.data.dataset import Dataset, DatasetFrame, Sample
from spidermesh_training.data.layouts import open_dataset
from spidermesh_training.evaluation.free_space_metrics import (
    OBSTACLE_CLASS,
    FreeSpaceCounts,
    score_free_space,
    summarize_free_space,
)
from spidermesh_training.evaluation.metrics import (
    FrameBoxes,
    compute_confusion_matrix,
    compute_mean_iou,
    compute_scores,
    score_boxes,
    summarize_box_scores,
)
from spidermesh_training.evaluation.object_metrics import (
    ObjectCounts,
    score_objects,
    summarize_objects,
)
from spidermesh_training.evaluation.predicted_masks import PredictedMasks

Labeller = Callable[[np.ndarray | None, np.ndarray | None], Result]
_ROAD_USERS = {"person": (PERSON,), "vehicle": (CAR, BIKE)}


class NamedLabeller(Protocol):
    """A `Segmenter` or a teacher: a labeller that exposes its class names."""

    classes: list[str]

    def __call__(self, rgb: np.ndarray | None, thermal: np.ndarray | None) -> Result: ...


class FrameScore(NamedTuple):
    """The confusion matrix and box scores of one labeller on one frame."""

    sample: Sample
    time_of_day: str | None
    # Rows are true classes. The last column counts predictions of classes that the data set lacks.
    matrix: np.ndarray
    called_drivable: np.ndarray  # pixels of each true class that were predicted as drivable
    boxes: FrameBoxes | None
    free_space: FreeSpaceCounts | None = None
    objects: ObjectCounts | None = None


def predict_sample(
    source: Labeller | PredictedMasks, sample: Sample, frame: DatasetFrame
) -> Result:
    """Return the result of a labeller on `frame`, or the stored prediction for its `sample`."""
    if isinstance(source, PredictedMasks):
        return source.read_result(sample, frame)
    return source(frame.rgb, frame.thermal)


def score_frames(
    labellers: Mapping[str, Labeller | PredictedMasks],
    class_map: ClassMap,
    dataset: Dataset,
    samples: Sequence[Sample],
    in_parallel: bool = False,
    geometry: GeometrySettings | None = None,
) -> dict[str, list[FrameScore]]:
    """Score each labeller on the `samples` that have masks or boxes, reading each frame once.

    Set `in_parallel` to score several frames concurrently, with segmenters that were loaded with
    `throughput=True`. With `geometry`, the node's outputs under these settings are scored too.

    Returns:
        The frame scores for each key of `labellers`, in the order of `samples`.
    """
    scores_free_space = (
        geometry
        and find_drivable_ids(class_map.model, geometry)
        and find_class_ids(class_map.data, [OBSTACLE_CLASS, *geometry.drivable_classes])
    )

    def score_sample(sample: Sample) -> list[FrameScore]:
        frame, boxes = dataset.read_frame(sample), dataset.read_boxes(sample)
        time, scores = sample.get_time_of_day(frame.rgb), []
        for labeller in labellers.values():
            result = predict_sample(labeller, sample, frame)
            parts = score_labels(result.labels, frame.labels, boxes, class_map, dataset)
            free_space = objects = None
            if geometry and scores_free_space and frame.labels is not None:
                mask = compute_free_space(result, class_map.model, geometry).free
                drivable = geometry.drivable_classes
                free_space = score_free_space(mask, frame.labels, class_map.data, drivable)
            if geometry and boxes is not None:
                objects = score_objects(result, boxes, class_map, geometry)
            scores.append(FrameScore(sample, time, *parts, free_space, objects))
        return scores

    labelled = [sample for sample in samples if sample.labels or sample.boxes]
    if in_parallel:
        scores = parallel_map(score_sample, labelled)
    else:
        scores = prefetch_map(score_sample, labelled, threads=1)
    rows = list(track_progress(scores, "Scoring", len(labelled)))
    return {name: [row[index] for row in rows] for index, name in enumerate(labellers)}


def score_labels(
    labels: np.ndarray,
    truth: np.ndarray | None,
    boxes: list[Box] | None,
    class_map: ClassMap,
    dataset: Dataset,
) -> tuple[np.ndarray, np.ndarray, FrameBoxes | None]:
    """Score predicted `labels`, in the model's class ids, against one frame's `truth` and `boxes`.

    Returns:
        The `matrix`, `called_drivable` and `boxes` fields of a `FrameScore`.
    """
    count = len(class_map.data)
    matrix, called_drivable = np.zeros((count, count + 1), np.int64), np.zeros(count, np.int64)
    if truth is not None:
        joint = compute_confusion_matrix(truth, labels, NO_LABEL + 1)
        columns = np.minimum(class_map.to_data, count)
        np.add.at(matrix.T, columns, joint[:count].T)
        called_drivable = joint[:count, find_class_ids(class_map.model, DRIVABLE)].sum(1)
        for label, candidates in dataset.partial.items():
            # Score a partial label as background, and accept any of its candidates as correct.
            if (background := class_map.background) in candidates:
                allowed = np.where(np.isin(columns, candidates), background, columns)
                np.add.at(matrix[background], allowed, joint[label])
    if boxes is None:
        return matrix, called_drivable, None
    return matrix, called_drivable, score_boxes(boxes, cv2.LUT(labels, class_map.to_data), count)


def summarize_scores(frames: Sequence[FrameScore], class_map: ClassMap) -> dict[str, Any]:
    """Aggregate the scores of `frames` to the metrics of `compute_scores`, in percent.

    Where they apply, the result also has "miou_matched" (mIoU over the classes that the model and
    the data set share), "called_drivable" (person and vehicle pixels predicted as drivable),
    "boxes" (see `summarize_box_scores`), "objects" (see `summarize_objects`) and "free_space" (see
    `summarize_free_space`).
    """
    names, matrix = class_map.data, sum_confusion_matrices(frames, len(class_map.data))
    summary = compute_scores(matrix, names)
    ious = [summary["iou"][names[index]] for index in class_map.matched]
    if len({*class_map.matched, class_map.background} - {None}) < len(names):
        valid_ious = [iou for iou in ious if iou is not None]
        summary["miou_matched"] = float(np.mean(valid_ious)) if valid_ious else None
    if find_class_ids(class_map.model, DRIVABLE) and matrix.any():
        drivable_pixels = np.sum([frame.called_drivable for frame in frames], axis=0)
        summary["called_drivable"] = {}
        for group, superclasses in _ROAD_USERS.items():
            rows = [i for i, name in enumerate(names) if get_superclass_name(name) in superclasses]
            pixels = matrix[rows].sum()
            percentage = float(100 * drivable_pixels[rows].sum() / pixels) if pixels else None
            summary["called_drivable"][group] = percentage
    if box_scores := [frame.boxes for frame in frames if frame.boxes]:
        summary["boxes"] = summarize_box_scores(box_scores, names, class_map.background)
    if object_counts := [frame.objects for frame in frames if frame.objects]:
        summary["objects"] = summarize_objects(object_counts)
    counts = [frame.free_space for frame in frames if frame.free_space]
    if any(map(any, counts)):
        summary["free_space"] = summarize_free_space(counts)
    return summary


def sum_confusion_matrices(frames: Sequence[FrameScore], class_count: int) -> np.ndarray:
    """Return the sum of the frames' matrices, of shape (`class_count`, `class_count` + 1)."""
    return sum((f.matrix for f in frames), np.zeros((class_count, class_count + 1), np.int64))


def score_labeller(
    labeller: Labeller,
    class_map: ClassMap,
    dataset: Dataset,
    samples: Sequence[Sample],
    in_parallel: bool = False,
) -> dict[str, Any]:
    """Score one `labeller` with `score_frames`, and return the metrics of `summarize_scores`."""
    frames = score_frames({"": labeller}, class_map, dataset, samples, in_parallel)[""]
    return summarize_scores(frames, class_map)


class LiveScorer:
    """Accumulates the mIoU of the labels that a running node publishes for a data set's frames."""

    def __init__(self, dataset: Dataset, classes: Classes, frame_count: int) -> None:
        self._dataset, self._frame_count = dataset, frame_count
        self._class_map = dataset.create_class_map(get_class_names(classes))
        # Keyed by frame name, because the player resends a frame until the model has processed it.
        self._matrices: dict[str, np.ndarray] = {}

    @classmethod
    def from_dataset(cls, data: Path, split: str | None, classes: Classes) -> "LiveScorer | None":
        """Create a scorer for a model with `classes`, or return None if `split` has no masks."""
        dataset = open_dataset(data)
        frame_count = sum(sample.labels is not None for sample in dataset.get_samples(split))
        return cls(dataset, classes, frame_count) if frame_count else None

    def add_frame(self, name: str, truth: np.ndarray, labels: np.ndarray) -> None:
        """Score `labels` against `truth`, replacing any earlier score of the frame `name`."""
        self._matrices[name] = score_labels(labels, truth, None, self._class_map, self._dataset)[0]

    @property
    def is_complete(self) -> bool:
        """Whether every frame with a mask has been scored."""
        return len(self._matrices) == self._frame_count

    def format_summary(self) -> str:
        """Return the class mapping, the mIoU and the number of scored frames as text."""
        miou = compute_mean_iou(np.sum(list(self._matrices.values()), 0))
        score = "No labelled pixel" if miou is None else f"mIoU {miou:.2f}"
        line = f"{score} on {len(self._matrices)} of {self._frame_count} frames"
        return "\n".join([*self._class_map.describe_mapping(), line])
