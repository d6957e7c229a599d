"""Merging of ground truth and several teachers' predictions into one pseudo-label mask."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from spidermesh_ros.classes import (
    DRIVABLE,
    NO_LABEL,
    SCENERY,
    SKY,
    ClassFile,
    get_class_names,
    get_superclass_name,
)
from spidermesh_ros.inference.segmenter import Segmenter
from spidermesh_training.data.boxes import Box
from spidermesh_training.data.class_map import ClassMap, NamePairs, select_relevant_pairs
from spidermesh_training.data.dataset import Dataset, DatasetFrame, compute_dark_mask
from spidermesh_training.data.labels import LabelSets
from spidermesh_training.labelling.teachers.dino import DinoTeacher
from spidermesh_training.labelling.teachers.objects import (
    DETECTOR_CLASSES,
    ObjectMasks,
    ObjectTeacher,
)

DenseTeacher = DinoTeacher | Segmenter
_MIN_CONFIDENCE = 0.6 * 255  # the dense teacher's predictions below this are discarded


class GroundTruth(NamedTuple):
    """The data set that a frame belongs to, and its boxes. Both take precedence over teachers."""

    dataset: Dataset
    boxes: list[Box] | None


@dataclass
class Ensemble:
    """Labels frames from, in order of precedence: masks, boxes, the detector and `dense`.

    A pixel that none of them assigns is not assumed to be background. It gets a partial label: the
    set of the classes that none of them can predict.

    Attributes:
        target: The classes of the output labels.
        sets: The partial labels in use, to which labelling adds.
        dense: The teacher that predicts a class for every pixel, if any.
        objects: The teacher that converts boxes and detections to masks, if any.
        uses_detector: Whether `objects` also runs its detector.
        name_pairs: Explicit pairs of class names, from `--map`.
    """

    target: ClassFile
    sets: LabelSets
    dense: DenseTeacher | None
    objects: ObjectTeacher | None
    uses_detector: bool
    name_pairs: NamePairs

    def create_class_map(self, names: Sequence[str]) -> ClassMap:
        """Map a teacher's or source's class `names` to `target`, with the relevant `name_pairs`."""
        target_names = get_class_names(self.target.classes)
        pairs = select_relevant_pairs(self.name_pairs, names, target_names)
        return ClassMap(names, target_names, self.target.background_id, pairs)

    def __call__(
        self, frame: DatasetFrame, is_night: bool, truth: GroundTruth | None
    ) -> np.ndarray:
        """Return the HxW uint8 labels of `frame`: class ids, partial labels or NO_LABEL."""
        labels, assigned = np.full(frame.size, NO_LABEL, np.uint8), np.zeros(frame.size, bool)
        annotated: set[int] = set()  # classes that the ground-truth mask labels exhaustively
        if truth and frame.labels is not None:
            annotated, assigned = self._apply_masks(frame.labels, truth.dataset, labels)
        located, objects = self._segment_objects(frame, is_night, truth, annotated)
        is_object = np.zeros(frame.size, bool)
        if objects:
            is_object = objects.assigned & ~assigned
            labels[is_object] = objects.labels[is_object]
            assigned = assigned | objects.assigned

        unknown = set(range(len(self.target.classes))) - annotated - located
        if self.dense and _supports_frame(self.dense, frame, is_night):
            self._apply_dense_teacher(frame, labels, assigned, is_object, located, unknown)
        elif isinstance(self.dense, DinoTeacher) and self.dense.spec.rgb and frame.rgb is not None:
            scenery = self._label_night_scenery(frame.rgb, frame.thermal, unknown)
            labels[~assigned] = scenery[~assigned]
        else:
            labels[~assigned] = self.sets.get_label(unknown)
        return labels

    def _apply_masks(
        self, mask: np.ndarray, dataset: Dataset, labels: np.ndarray
    ) -> tuple[set[int], np.ndarray]:
        """Copy `mask` to `labels`; return its annotated classes and the assigned pixels."""
        class_map = self.create_class_map(get_class_names(dataset.classes))
        ids = cv2.LUT(mask, class_map.to_data)
        annotated = class_map.matched
        assigned = np.isin(ids, list(annotated)) | (mask == NO_LABEL)
        labels[assigned] = ids[assigned]
        return annotated, assigned

    def _segment_objects(
        self, frame: DatasetFrame, is_night: bool, truth: GroundTruth | None, annotated: set[int]
    ) -> tuple[set[int], ObjectMasks | None]:
        """Return the classes that boxes or the detector locate exhaustively, and their masks."""
        boxes: list[Box] = []
        boxed: set[int] = set()
        if truth and truth.boxes is not None:
            class_map = self.create_class_map(get_class_names(truth.dataset.classes))
            boxed = class_map.matched - annotated
            mapped = (Box(int(class_map.to_data[box.class_id]), box.corners) for box in truth.boxes)
            boxes = [box for box in mapped if box.class_id in boxed]
        detector_map = self.create_class_map(DETECTOR_CLASSES)
        detected = detector_map.matched - annotated if self.uses_detector else set()
        if not (self.objects and (boxed or detected)):
            return set(), None
        ids = detector_map.to_data[: len(DETECTOR_CLASSES)].astype(int)
        ids[~np.isin(ids, list(detected))] = -1
        cameras = frame.rgb, frame.thermal
        objects = self.objects(*cameras, is_night, boxes, boxed, ids if detected else None)
        return boxed | detected, objects

    def _apply_dense_teacher(
        self,
        frame: DatasetFrame,
        labels: np.ndarray,
        assigned: np.ndarray,
        is_object: np.ndarray,
        located: set[int],
        unknown: set[int],
    ) -> None:
        """Fill the unassigned pixels of `labels` in place, and ignore conflicts on objects."""
        assert self.dense is not None
        class_map = self.create_class_map(self.dense.classes)
        result = self.dense(frame.rgb, frame.thermal)
        predicted = cv2.LUT(result.labels, class_map.to_data)
        is_confident = result.confidence >= _MIN_CONFIDENCE
        predictable = class_map.matched & unknown

        table = np.full(NO_LABEL + 1, self.sets.get_label(unknown - predictable), np.uint8)
        table[list(class_map.matched)] = self.sets.get_label(unknown)
        table[list(predictable)] = list(predictable)
        table[list(class_map.matched & located)] = NO_LABEL  # missed by the boxes and the detector
        merged = np.where(is_confident, cv2.LUT(predicted, table), self.sets.get_label(unknown))
        labels[~assigned] = merged[~assigned]
        # Scenery predicted on an object is due to low resolution; another object is a conflict.
        names = class_map.data
        object_ids = [i for i in class_map.matched if get_superclass_name(names[i]) not in SCENERY]
        is_conflict = is_confident & (predicted != labels) & np.isin(predicted, object_ids)
        labels[is_object & is_conflict] = NO_LABEL

    def _label_night_scenery(
        self, rgb: np.ndarray, thermal: np.ndarray | None, unknown: set[int]
    ) -> np.ndarray:
        """Label only the lit scenery of a night frame, with a DINOv2 teacher fitted on daylight.

        DINOv2 recognizes lit scenery at any hour, but confuses a dark sky with the structures below
        it. Scenery that is not drivable therefore gets a partial label that includes the sky.
        """
        assert self.dense is not None
        class_map, result = self.create_class_map(self.dense.classes), self.dense(rgb, thermal)
        superclasses = [get_superclass_name(name) for name in self.dense.classes]
        target_ids = class_map.to_data.tolist()
        sky = {target_ids[i] for i, name in enumerate(superclasses) if name == SKY} & unknown
        table = np.full(NO_LABEL + 1, self.sets.get_label(unknown), np.uint8)
        for index, name in enumerate(superclasses):
            if name in SCENERY and target_ids[index] in class_map.matched & unknown:
                alternatives = set() if name in DRIVABLE else sky
                table[index] = self.sets.get_label({target_ids[index], *alternatives})
        is_confident = (result.confidence >= _MIN_CONFIDENCE) & ~compute_dark_mask(rgb)
        return np.where(is_confident, cv2.LUT(result.labels, table), table[NO_LABEL])


def _supports_frame(teacher: DenseTeacher, frame: DatasetFrame, is_night: bool) -> bool:
    """Return whether `teacher` is reliable for all classes: a daylight one is not at night."""
    if isinstance(teacher, DinoTeacher):
        rgb, thermal, night = teacher.spec.rgb, teacher.spec.thermal, teacher.spec.night
    else:
        rgb, thermal, night = True, teacher.uses_thermal, teacher.uses_thermal
    has_camera = (rgb and frame.rgb is not None) or (thermal and frame.thermal is not None)
    return has_camera and (night or not is_night or not rgb)
