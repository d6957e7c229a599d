"""Object precision and recall."""

import numpy as np
import pytest

from spidermesh_ros.geometry.label_source import Labels
from spidermesh_ros.geometry.settings import GeometrySettings
from spidermesh_training.data.boxes import Box
from spidermesh_training.data.class_map import ClassMap
from spidermesh_training.evaluation.object_metrics import (
    match_boxes,
    score_objects,
    summarize_objects,
)

LEFT, RIGHT, TINY = (0.1, 0.1, 0.2, 0.5), (0.2, 0.1, 0.3, 0.5), (0.8, 0.8, 0.82, 0.84)
BOTH = 0.1, 0.1, 0.3, 0.5


@pytest.mark.parametrize(
    ("detections", "boxes", "expected"),
    [
        ([], [], (0, 0, 0)),
        ([LEFT], [], (0, 1, 0)),
        ([], [LEFT, TINY], (0, 0, 1)),
        ([BOTH], [LEFT, RIGHT], (1, 0, 2)),
        ([LEFT, LEFT], [LEFT], (1, 1, 1)),
        ([BOTH, LEFT], [LEFT, RIGHT], (2, 0, 2)),
        ([TINY, TINY], [TINY], (0, 1, 0)),
        ([(0.1, 0.1, 0.2, 0.22)], [LEFT], (1, 0, 1)),
        ([(0.1, 0.1, 0.2, 0.21)], [LEFT], (0, 1, 1)),
    ],
)
def test_boxes_match_one_to_one_at_iou_threshold(detections, boxes, expected):
    boxes = [Box(1, np.array(corners)) for corners in boxes]
    assert match_boxes(np.reshape(detections, (-1, 4)), boxes) == expected


@pytest.mark.parametrize(("min_score", "precision"), [(0.7, 100), (0.3, 50)])
def test_scores_follow_class_map_and_min_score(min_score, precision):
    class_map = ClassMap(["unlabeled", "car", "person"], ["none", "pedestrian", "auto", "dog"], 0)
    labels, confidence = np.zeros((100, 200), np.uint8), np.full((100, 200), 230, np.uint8)
    labels[10:50, 20:40] = labels[10:50, 150:160] = 2
    confidence[:, 100:] = 100
    boxes = [Box(1, np.array(LEFT)), Box(1, np.array(RIGHT))]
    settings = GeometrySettings(min_score=min_score)
    counts = score_objects(Labels(labels, confidence), boxes, class_map, settings)
    f1 = pytest.approx(2 * precision * 50 / (precision + 50))
    expected = {"pedestrian": {"precision": precision, "recall": 50, "f1": f1}}
    assert summarize_objects([counts, counts]) == expected
