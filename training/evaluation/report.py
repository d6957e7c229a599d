"""Rendering of evaluation results as a self-contained HTML page."""

import heapq
from pathlib import Path
from typing import Any

import cv2
import jinja2
import numpy as np

from spidermesh_ros.classes import PERSON, get_superclass_name
from spidermesh_ros.inference.segmenter import Segmenter
from spidermesh_ros.render.colors import create_palette, render_result_overlay
from spidermesh_ros.utils.parallel import parallel_map
from spidermesh_training.data.boxes import Box
from spidermesh_training.data.class_map import ClassMap
from spidermesh_training.data.dataset import Dataset, Sample
from spidermesh_training.evaluation.metrics import (
    MIN_BOX_HEIGHT,
    MIN_FOUND_FRACTION,
    compute_mean_iou,
)
from spidermesh_training.evaluation.predicted_masks import PredictedMasks
from spidermesh_training.evaluation.scoring import FrameScore, predict_sample
from spidermesh_training.evaluation.visualization import (
    encode_data_url,
    get_classes,
    render_frame_mosaic,
    render_object_crops,
)

_GALLERY_SIZE = 3
_MAX_MISSED_PEOPLE = 18


def render_page(template: str, **values: Any) -> str:
    """Render the Jinja `template` of this package with `values`, which are HTML-escaped."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.get_template(template).render(**values)


def render_report(
    metrics: dict[str, Any],
    frames: list[FrameScore],
    source: Segmenter | PredictedMasks,
    class_map: ClassMap,
    dataset: Dataset,
) -> str:
    """Return the HTML report of `metrics`, with the best and worst frames and the missed people.

    `frames` holds the per-frame scores of `source` on `dataset`. The frames that are shown are
    segmented again.
    """

    def render_entry(entry: tuple[float, Sample]) -> dict[str, Any]:
        score, sample = entry
        image = encode_data_url(render_frame_mosaic(source, dataset, sample))
        return {"name": sample.name, "score": score, "image": image}

    def render_gallery(entries: list[tuple[float, Sample]]) -> list[dict[str, Any]]:
        return list(parallel_map(render_entry, entries))

    scores = [(_compute_frame_score(frame), frame.sample) for frame in frames]
    ranked = sorted(((score, s) for score, s in scores if score is not None), key=lambda e: e[0])
    worst = ranked[: min(_GALLERY_SIZE, len(ranked) // 2)]
    best = ranked[len(worst) :][::-1][:_GALLERY_SIZE]
    colors = create_palette(dataset.classes, vivid=True).tolist()
    return render_page(
        "report.html.j2",
        metrics=metrics,
        classes=list(zip(class_map.data, colors, strict=False)),
        missed=_render_missed_people(frames, source, class_map, dataset),
        galleries={"Best": render_gallery(best), "Worst": render_gallery(worst)},
    )


def _compute_frame_score(frame: FrameScore) -> float | None:
    """Return the frame's mIoU, or its box recall if it has only boxes, in percent."""
    if frame.matrix.any() or not (frame.boxes and frame.boxes.counted_scores):
        return compute_mean_iou(frame.matrix)
    return 100 * float(np.mean([score.is_found for score in frame.boxes.counted_scores]))


def _render_missed_people(
    frames: list[FrameScore],
    source: Segmenter | PredictedMasks,
    class_map: ClassMap,
    dataset: Dataset,
) -> list[dict[str, Any]]:
    """Render crops of the tallest missed people, reading only the worst `frames` again."""
    person_ids = [i for i, name in enumerate(class_map.data) if get_superclass_name(name) == PERSON]

    def get_missed_boxes(frame: FrameScore) -> list[Box]:
        scores = frame.boxes.counted_scores if frame.boxes else ()
        return [s.box for s in scores if s.box.class_id in person_ids and not s.is_found]

    def compute_severity(frame: FrameScore) -> float:
        if frame.boxes:
            return max((box.height for box in get_missed_boxes(frame)), default=0)
        rows = frame.matrix[person_ids]
        return float((rows.sum() - rows[:, person_ids].sum()) / max(frame.matrix.sum(), 1))

    def render_crops(score: FrameScore) -> list[dict[str, Any]]:
        frame, boxes = dataset.read_frame(score.sample), get_missed_boxes(score)
        result = predict_sample(source, score.sample, frame)
        if frame.labels is not None and not score.boxes:
            is_person = np.isin(class_map.to_data, person_ids)
            predicted = cv2.LUT(result.labels, is_person.view(np.uint8)) > 0
            truth = cv2.LUT(frame.labels, np.isin(range(256), person_ids).view(np.uint8))
            boxes = [Box(person_ids[0], box) for box in _find_missed_boxes(truth, predicted)]
        boxes = sorted(boxes, key=lambda box: -box.height)[:_MAX_MISSED_PEOPLE]
        if not boxes:
            return []
        overlay = render_result_overlay(result, get_classes(source))
        return [
            {"name": score.sample.name, "height": box.height, "image": encode_data_url(image)}
            for box, image in zip(boxes, render_object_crops(frame, overlay, boxes), strict=True)
        ]

    worst = heapq.nlargest(_MAX_MISSED_PEOPLE, filter(compute_severity, frames), compute_severity)
    missed = [person for crops in parallel_map(render_crops, worst) for person in crops]
    return sorted(missed, key=lambda person: -person["height"])[:_MAX_MISSED_PEOPLE]


def _find_missed_boxes(truth: np.ndarray, predicted: np.ndarray) -> list[np.ndarray]:
    """Return the normalized corners of the connected components of `truth` that were not found."""
    count, components, stats, _ = cv2.connectedComponentsWithStats(truth)
    overlaps = np.bincount(components[predicted], minlength=count)
    size = np.tile(truth.shape[::-1], 2)
    return [
        np.array([left, top, left + width, top + height]) / size
        for overlap, (left, top, width, height, area) in zip(overlaps[1:], stats[1:], strict=True)
        if overlap < MIN_FOUND_FRACTION * area and height >= MIN_BOX_HEIGHT * len(truth)
    ]
