"""Object precision and recall of the node's single-frame detections, against labelled boxes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from spidermesh_ros.geometry.association import assign_pairs
from spidermesh_ros.geometry.components import create_class_table
from spidermesh_ros.geometry.label_source import LabelSource
from spidermesh_ros.geometry.settings import GeometrySettings
from spidermesh_ros.geometry.surroundings import Surroundings
from spidermesh_training.data.boxes import Box
from spidermesh_training.data.class_map import ClassMap
from spidermesh_training.evaluation.metrics import MIN_BOX_HEIGHT

MIN_IOU = 0.3
_EPSILON = 1e-9
# True positives, false positives and boxes of at least MIN_BOX_HEIGHT, by data set class name.
ObjectCounts = dict[str, tuple[int, int, int]]


def score_objects(
    result: LabelSource, boxes: Sequence[Box], class_map: ClassMap, settings: GeometrySettings
) -> ObjectCounts:
    """Match the objects that the node publishes for `result`, as its first frame, with `boxes`.

    Returns:
        The counts of each data set class to which one of `settings.object_classes` maps.
    """
    frame = Surroundings(settings).frame(result, class_map.model, 0, "camera", None)
    objects = frame.objects().objects
    corners = np.array([item.box for item in objects], float).reshape(-1, 4)
    corners[:, 2:] += corners[:, :2]
    corners /= np.tile(result.labels.shape[::-1], 2)
    class_ids = class_map.to_data[[item.label for item in objects]]
    is_object = create_class_table(tuple(class_map.model), tuple(settings.object_classes)) > 0
    return {
        name: match_boxes(corners[class_ids == index], [b for b in boxes if b.class_id == index])
        for index, name in enumerate(class_map.data)
        if index != class_map.background and index in class_map.to_data[is_object]
    }


def match_boxes(detections: np.ndarray, boxes: Sequence[Box]) -> tuple[int, int, int]:
    """Match Nx4 normalized corners one to one with `boxes`, at an IoU of at least MIN_IOU.

    Returns:
        The numbers of true positives, false positives, and boxes of at least MIN_BOX_HEIGHT. A
        detection that matches a shorter box is in neither of the first two.
    """
    is_counted = np.array([box.height + _EPSILON >= MIN_BOX_HEIGHT for box in boxes], bool)
    ious = _compute_ious(detections, np.array([box.corners for box in boxes]).reshape(-1, 4))
    is_match = ious + _EPSILON >= MIN_IOU
    # One more match with a counted box outweighs any number of matches with shorter boxes.
    gains = is_match * (1 + is_counted * len(boxes))
    max_gain = 1.0 + len(boxes)
    _, matched = assign_pairs(max_gain - gains, max_gain)
    return int(is_counted[matched].sum()), len(detections) - len(matched), int(is_counted.sum())


def summarize_objects(frames: Sequence[ObjectCounts]) -> dict[str, dict[str, Any]]:
    """Return "precision", "recall" and "f1" in percent by class name; None for a ratio of 0 / 0."""
    summary = {}
    for name in frames[0]:
        true, false, box_count = np.sum([frame[name] for frame in frames], 0).tolist()
        ratios = {"precision": true + false, "recall": box_count}
        ratios["f1"] = (true + false + box_count) / 2
        summary[name] = {key: 100 * true / n if n else None for key, n in ratios.items()}
    return summary


def _compute_ious(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    starts = np.maximum(first[:, None, :2], second[:, :2])
    ends = np.minimum(first[:, None, 2:], second[:, 2:])
    intersections = np.maximum(ends - starts, 0).prod(2)
    first_areas, second_areas = ((c[:, 2:] - c[:, :2]).prod(1) for c in (first, second))
    return intersections / (first_areas[:, None] + second_areas - intersections)
