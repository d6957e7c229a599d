"""Selection of the per-class logit offsets that `scripts/bundle.py` adds to a model's biases.

Class-balanced crops and pasting oversample rare objects, so a trained model over-segments them; a
penalty on each of their logits corrects that at no cost. An offset on the person logit trades
pixel precision for box recall.
"""

import cv2
import numpy as np

from spidermesh_ros.inference.letterbox import Letterbox
from spidermesh_ros.inference.result import Result
from spidermesh_training.evaluation.metrics import (
    compute_class_ious,
    compute_confusion_matrix,
    score_boxes,
    summarize_box_scores,
)

# Larger penalties would suppress whole objects in unfamiliar scenes.
OFFSETS = np.arange(0, 2.01, 0.25).tolist()
_LOGIT_STRIDE = 4


def choose_class_penalties(pairs, class_count):
    """Return the value in OFFSETS with the best IoU for each of the first `class_count` classes.

    Each of `pairs` holds CxHxW logits and HxW true ids. A class keeps a pixel if its logit exceeds
    the second highest by the penalty.
    """
    size = class_count + 1  # the last id stands for all other classes
    matrices = np.zeros((len(OFFSETS), size, size), np.int64)
    for logits, labels in pairs:
        second, first = np.partition(logits, -2, axis=0)[-2:]
        top_ids, margin = np.minimum(logits.argmax(0), class_count), first - second
        for matrix, penalty in zip(matrices, OFFSETS, strict=True):
            predicted = np.where(margin >= penalty, top_ids, class_count)
            matrix += compute_confusion_matrix(labels, predicted, size)
    ious = [compute_class_ious(matrix)[:class_count] for matrix in matrices]
    return np.take(OFFSETS, np.argmax(ious, 0))


def compute_logits_and_labels(segmenter, frame):
    """Return both at the logits' stride. `frame` must have the model input's aspect ratio."""
    logits = segmenter(frame.rgb, frame.thermal).get_network_logits()
    size = logits.shape[2], logits.shape[1]
    return logits, cv2.resize(frame.labels, size, interpolation=cv2.INTER_NEAREST_EXACT)


def score_person_offsets(segmenter, dataset):
    """Return `boxes.person` of `eval` on the `val` split of `dataset`, for each of OFFSETS."""
    class_map = dataset.create_class_map(segmenter.classes)
    is_person = (np.array(segmenter.classes) == "person").astype(np.float32)[:, None, None]
    frames = {offset: [] for offset in OFFSETS}
    for sample in dataset.get_samples("val"):
        frame, boxes = dataset.read_frame(sample), dataset.read_boxes(sample)
        logits = segmenter(frame.rgb, frame.thermal).get_network_logits()
        letterbox = Letterbox(frame.size, tuple(_LOGIT_STRIDE * side for side in logits.shape[1:]))
        for offset, scores in frames.items():
            result = Result([(logits + offset * is_person)[None]], letterbox, align_corners=False)
            labels = cv2.LUT(result.labels, class_map.to_data)
            scores.append(score_boxes(boxes, labels, len(class_map.data)))
    return {
        offset: summarize_box_scores(scores, class_map.data, class_map.background)["person"]
        for offset, scores in frames.items()
    }


def choose_person_offset(scores, minimum_found):
    """Return the smallest offset in `scores` that finds `minimum_found` percent of the people."""
    offsets = [offset for offset, score in scores.items() if round(score["found"]) >= minimum_found]
    if not offsets:
        raise ValueError(f"no offset up to {max(scores)} finds {minimum_found}% of the people")
    return min(offsets)
