"""The object teacher: SAM 2 masks for ground-truth boxes and for detections on both cameras."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np
import torch

from spidermesh_ros.classes import NO_LABEL, PERSON, get_superclass_name
from spidermesh_training.data.boxes import Box, get_box_window
from spidermesh_training.engine.pretrained import (
    Runtime,
    load_transformers_model,
    preprocess_for_teacher,
)

DETECTOR = "facebook/detr-resnet-50"
DETECTOR_CLASSES = ("person", "car", "truck", "bus", "bicycle", "motorcycle")  # of COCO's 80
_DETECTOR_PIXELS = 600 * 800
_MIN_SCORE = 0.3

SAM = "facebook/sam2.1-hiera-tiny"
_SAM_SIZE = 1024
_BOX_BATCH_SIZE = 8  # each takes 50 MB
_BOX_MARGIN = 0.08  # how far a mask may extend beyond its box, as a fraction of the box size

_MAX_INPUT_SIZE = (1024, 1024)
# The lower threshold applies to a detection on the primary camera or on both cameras.
_CONFIRMED_THRESHOLD, _UNCONFIRMED_THRESHOLD = 0.8, 0.9
_MATCH_IOU = 0.5  # two boxes with a higher IoU are the same object
# Below either limit, a mask may have missed its object, so the rest of its box is ignored.
_MIN_QUALITY, _MIN_FILL = 0.5, 0.15


class Detection(NamedTuple):
    """A detected box and its class probability."""

    box: Box
    score: float


class Detector:
    """The DETR detector for people, cars and bikes, which was trained on photographs."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._model = load_transformers_model("DetrForObjectDetection", DETECTOR, runtime)
        self._model.to(memory_format=torch.channels_last)
        self._columns = [self._model.config.label2id[name] for name in DETECTOR_CLASSES]

    def __call__(self, image: np.ndarray, class_ids: np.ndarray) -> list[Detection]:
        """Return the detections in `image` whose score is at least _MIN_SCORE.

        `class_ids` holds the caller's id for each of DETECTOR_CLASSES, or -1 to skip the class. The
        probabilities of classes with the same id are summed.
        """
        scale = (_DETECTOR_PIXELS / (image.shape[0] * image.shape[1])) ** 0.5
        size = round(image.shape[0] * scale), round(image.shape[1] * scale)
        with self._runtime.enable_inference_mode():
            output = self._model(self._runtime.create_batch(image, size))
        scores = output.logits[0].float().softmax(1)[:, self._columns].cpu().numpy()
        centres, sizes = np.hsplit(output.pred_boxes[0].float().cpu().numpy(), 2)
        boxes = np.hstack([centres - sizes / 2, centres + sizes / 2]).clip(0, 1)
        return [
            Detection(Box(class_id, box), float(score))
            for class_id in sorted(set(class_ids.tolist()) - {-1})
            for score, box in zip(scores[:, class_ids == class_id].sum(1), boxes, strict=True)
            if score >= _MIN_SCORE
        ]


class InstanceMask(NamedTuple):
    """The mask of one object within a window of the image."""

    window: tuple[slice, slice]
    mask: np.ndarray  # covers only `window`, so that many instances take little memory
    quality: float  # the IoU that SAM predicts for the mask


class Sam:
    """The SAM 2 model, which predicts masks from box prompts."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._model = load_transformers_model("Sam2Model", SAM, runtime)

    def __call__(self, image: np.ndarray, boxes: np.ndarray) -> list[InstanceMask]:
        """Return a mask for each of the Nx4 `boxes`, whose corners are fractions of the image."""
        with self._runtime.enable_inference_mode():
            return list(self._predict_masks(image, boxes))

    def _predict_masks(self, image: np.ndarray, boxes: np.ndarray) -> Iterator[InstanceMask]:
        batch = self._runtime.create_batch(image, (_SAM_SIZE, _SAM_SIZE))
        embeddings = self._model.get_image_embeddings(batch)
        for start in range(0, len(boxes), _BOX_BATCH_SIZE):
            chunk = boxes[start : start + _BOX_BATCH_SIZE]
            prompts = torch.from_numpy(chunk * _SAM_SIZE).float()[None].to(self._runtime.device)
            output = self._model(
                image_embeddings=embeddings, input_boxes=prompts, multimask_output=False
            )
            logits = output.pred_masks[0, :, 0].float().cpu().numpy()
            qualities = output.iou_scores[0, :, 0]
            for box, box_logits, quality in zip(chunk, logits, qualities, strict=True):
                margin = _BOX_MARGIN * (box[2:] - box[:2])
                window = get_box_window(box + np.r_[-margin, margin], image.shape)
                mask = cv2.resize(box_logits, image.shape[1::-1])[window] > 0
                yield InstanceMask(window, mask, float(quality))


class ObjectMasks(NamedTuple):
    """The object teacher's labels for one frame."""

    labels: np.ndarray  # class ids, and NO_LABEL where there may be an object
    assigned: np.ndarray  # boolean mask of the pixels at which `labels` applies


class ObjectTeacher:
    """Labels objects by prompting SAM 2 with ground-truth boxes and detections."""

    def __init__(self, runtime: Runtime, classes: Sequence[str]) -> None:
        self._runtime, self._classes = runtime, classes
        self._sam = Sam(runtime)

    @cached_property
    def detector(self) -> Detector:
        """The detector, which is loaded on first use."""
        return Detector(self._runtime)

    def __call__(
        self,
        rgb: np.ndarray | None,
        thermal: np.ndarray | None,
        is_night: bool,
        boxes: Sequence[Box],
        boxed_classes: set[int],
        detected_ids: np.ndarray | None,
    ) -> ObjectMasks:
        """Return the object labels of a registered pair, of which one image may be None.

        Args:
            is_night: Whether thermal, instead of RGB, is the primary camera.
            boxes: The ground-truth boxes, with output class ids.
            boxed_classes: The classes that only `boxes` label. Other detections of these classes
                are marked NO_LABEL.
            detected_ids: The output class id, or -1, for each of DETECTOR_CLASSES. None disables
                the detector.
        """
        inputs = preprocess_for_teacher(rgb, thermal, _MAX_INPUT_SIZE)
        # The primary camera, with the more accurate contours, is RGB by day and thermal at night.
        by_priority = (inputs.thermal, inputs.rgb) if is_night else (inputs.rgb, inputs.thermal)
        images = [image for image in by_priority if image is not None]
        confident, uncertain = list(boxes), list[Box]()
        if detected_ids is not None:
            detections = [self.detector(image, detected_ids) for image in images]
            detected, uncertain = merge_detections(detections)
            confident += [box for box in detected if box.class_id not in boxed_classes]
            uncertain += [box for box in detected if box.class_id in boxed_classes]
            uncertain = [box for box in uncertain if not _has_match(box, confident)]
        # Drawing order: small objects cover large ones, and a rider covers the bike.
        confident.sort(
            key=lambda b: (get_superclass_name(self._classes[b.class_id]) == PERSON, -b.height)
        )
        corners = np.array([box.corners for box in confident])
        masks = self._sam(images[0], corners) if confident else []
        drawn = _draw_masks(confident, masks, uncertain, images[0].shape[:2])
        size = inputs.letterbox.source[::-1]
        labels, assigned = (
            cv2.resize(array, size, interpolation=cv2.INTER_NEAREST_EXACT) for array in drawn
        )
        return ObjectMasks(labels, assigned > 0)


def merge_detections(cameras: Sequence[Sequence[Detection]]) -> tuple[list[Box], list[Box]]:
    """Merge the detections of `cameras`, primary first, into high- and low-confidence boxes."""
    confident: list[Box] = []
    uncertain: list[Box] = []
    for rank, detections in enumerate(cameras):
        others = [d.box for index, camera in enumerate(cameras) if index != rank for d in camera]
        for box, score in sorted(detections, key=lambda detection: -detection.score):
            is_confirmed = rank == 0 or _has_match(box, others)
            if score < (_CONFIRMED_THRESHOLD if is_confirmed else _UNCONFIRMED_THRESHOLD):
                uncertain.append(box)
            # The primary camera's boxes may overlap, as in a crowd; the other's are duplicates.
            elif rank == 0 or not _has_match(box, confident):
                confident.append(box)
    return confident, uncertain


def _has_match(box: Box, others: Sequence[Box]) -> bool:
    """Return whether one of `others` has the class of `box` and an IoU with it above _MATCH_IOU."""
    for other in others:
        a, b = box.corners, other.corners
        intersection = np.prod((np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0))
        union = np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - intersection
        if box.class_id == other.class_id and intersection > _MATCH_IOU * union:
            return True
    return False


def _draw_masks(
    confident: Sequence[Box],
    masks: Sequence[InstanceMask],
    uncertain: Sequence[Box],
    size: tuple[int, ...],
) -> tuple[np.ndarray, np.ndarray]:
    labels, assigned = np.full(size, NO_LABEL, np.uint8), np.zeros(size, np.uint8)
    for box in uncertain:
        assigned[get_box_window(box.corners, size)] = 1
    for box, (window, mask, quality) in zip(confident, masks, strict=True):
        if quality < _MIN_QUALITY or mask.mean() < _MIN_FILL:
            assigned[get_box_window(box.corners, size)] = 1
        labels[window][mask], assigned[window][mask] = box.class_id, 1
    return labels, assigned
