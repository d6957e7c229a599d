"""Metrics: IoU and accuracy from a split's confusion matrix, and box recall and pixel precision.

The box metrics are for data sets that have bounding boxes instead of masks.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np

from spidermesh_training.data.boxes import Box, get_box_window

MIN_FOUND_FRACTION = 0.2  # a box is found if this fraction of its pixels has its class
MIN_BOX_HEIGHT = 0.05  # fraction of the image height; shorter boxes are left out of the recall
_HEIGHT_RANGES = {"tiny": (0, MIN_BOX_HEIGHT), "small": (MIN_BOX_HEIGHT, 0.1)}
_HEIGHT_RANGES |= {"medium": (0.1, 0.25), "large": (0.25, np.inf)}
_EPSILON = 1e-9
_MAX_EXACT_FLOAT32 = 2**24  # cv2.calcHist is three times as fast as NumPy, but counts in float32


def compute_confusion_matrix(
    truth: np.ndarray, predicted: np.ndarray, class_count: int
) -> np.ndarray:
    """Count the pixels by true class (rows) and predicted class (columns).

    Pixels with an id of `class_count` or more in either image, such as unlabelled ones, are
    ignored.
    """
    matrix = np.zeros((class_count, class_count), np.int64)
    images = [image.astype(np.uint8, copy=False).ravel() for image in (truth, predicted)]
    for start in range(0, truth.size, _MAX_EXACT_FLOAT32):
        chunks = [image[None, start : start + _MAX_EXACT_FLOAT32] for image in images]
        counts = cv2.calcHist(chunks, [0, 1], None, matrix.shape, [0, class_count] * 2)
        matrix += counts.astype(np.int64)
    return matrix


def compute_mean_iou(matrix: np.ndarray) -> float | None:
    """Return the mean IoU in percent over the classes in the ground truth, or None without any."""
    present = matrix.sum(1) > 0
    return float(compute_class_ious(matrix)[present].mean()) if present.any() else None


def compute_scores(matrix: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
    """Compute mIoU and per-class IoU and accuracy, in percent, from a confusion `matrix`.

    `names` holds the class name of each row. A class that does not occur in the ground truth scores
    None and is listed under "absent"; only "miou_all_classes" includes it, as 0.
    """
    pixel_counts = matrix.sum(1)
    accuracy = 100 * matrix.diagonal() / np.maximum(pixel_counts, 1)

    def key_by_name(values: np.ndarray) -> dict[str, float | None]:
        return {name: float(values[i]) if pixel_counts[i] else None for i, name in enumerate(names)}

    return {
        "miou": compute_mean_iou(matrix),
        "miou_all_classes": float(compute_class_ious(matrix).mean()),
        "iou": key_by_name(compute_class_ious(matrix)),
        "accuracy": key_by_name(accuracy),
        "absent": [name for name, count in zip(names, pixel_counts, strict=True) if not count],
    }


def compute_class_ious(matrix: np.ndarray) -> np.ndarray:
    """Return the IoU in percent of each row of a confusion `matrix`; extra columns are misses."""
    correct = matrix.diagonal()
    return 100 * correct / np.maximum(matrix.sum(0)[: len(correct)] + matrix.sum(1) - correct, 1)


class BoxScore(NamedTuple):
    """A ground-truth box, and whether at least MIN_FOUND_FRACTION of its pixels have its class."""

    box: Box
    is_found: bool


class FrameBoxes(NamedTuple):
    """The box scores and per-class pixel counts of one frame."""

    scores: list[BoxScore]
    predicted_pixels: np.ndarray  # number of pixels predicted as each class
    inside_pixels: np.ndarray  # number of those that lie in a box of that class

    @property
    def counted_scores(self) -> list[BoxScore]:
        """The scores of the boxes whose height is at least MIN_BOX_HEIGHT."""
        return [score for score in self.scores if score.box.height + _EPSILON >= MIN_BOX_HEIGHT]


def score_boxes(boxes: Sequence[Box], labels: np.ndarray, class_count: int) -> FrameBoxes:
    """Score predicted `labels`, in the data set's class ids, against one frame's `boxes`."""
    in_own_box, scores = np.zeros(labels.shape, bool), []
    for box in boxes:
        window = get_box_window(box.corners, labels.shape)
        correct = labels[window] == box.class_id
        in_own_box[window] |= correct
        scores.append(BoxScore(box, bool(correct.mean() >= MIN_FOUND_FRACTION)))
    predicted, inside = (
        np.bincount(pixels, minlength=class_count)[:class_count]
        for pixels in (labels.ravel(), labels[in_own_box])
    )
    return FrameBoxes(scores, predicted, inside)


def summarize_box_scores(
    frames: Sequence[FrameBoxes], names: Sequence[str], background: int | None
) -> dict[str, Any]:
    """Aggregate the box scores of `frames` for each class in `names` except `background`.

    Returns:
        Per class name: "found" (box recall in percent), "count" (number of boxes), "inside" (pixel
        precision in percent) and "by_size" (recall and count per height range). A percentage is
        None if its denominator is zero.
    """
    result = {}
    for index, name in enumerate(names):
        if index == background:
            continue
        all_scores = [s for frame in frames for s in frame.scores if s.box.class_id == index]
        counted = [s for frame in frames for s in frame.counted_scores if s.box.class_id == index]
        predicted = sum(frame.predicted_pixels[index] for frame in frames)
        inside = sum(frame.inside_pixels[index] for frame in frames)
        by_size = {
            size: _compute_recall([s for s in all_scores if low <= s.box.height + _EPSILON < high])
            for size, (low, high) in _HEIGHT_RANGES.items()
        }
        precision = float(100 * inside / predicted) if predicted else None
        result[name] = _compute_recall(counted) | {"inside": precision, "by_size": by_size}
    return result


def _compute_recall(scores: Sequence[BoxScore]) -> dict[str, Any]:
    recall = 100 * sum(score.is_found for score in scores) / len(scores) if scores else None
    return {"found": recall, "count": len(scores)}
