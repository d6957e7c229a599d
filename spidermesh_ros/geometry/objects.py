"""The objects of each frame: detection, ranging and tracking in sequence."""

from typing import Any

import numpy as np

from spidermesh_ros.classes import CAR
from spidermesh_ros.errors import UserError
from spidermesh_ros.geometry.detection import (
    BoundingBox3D,
    Detection,
    SceneObject,
    detect_objects,
    estimate_boxes_3d,
)
from spidermesh_ros.geometry.frame_inputs import FrameInputs
from spidermesh_ros.geometry.ranging import RangeSamples
from spidermesh_ros.geometry.tracking import Tracker, Tracks

_MIN_CAR_WIDTH = 0.4  # metres; a narrower part is a mirror, or a surface seen through a window


class ObjectEstimator:
    """Finds and tracks the objects of one camera. Call it in frame order."""

    def __init__(self) -> None:
        self._tracker = Tracker()

    def find_objects(
        self, frame: FrameInputs, cloud: Any, depth: np.ndarray | None
    ) -> tuple[list[SceneObject], list[UserError]]:
        """Return the objects, and why they have no 3D box or why a sensor was not used.

        Args:
            frame: The result and its calibration.
            cloud: A PointCloud2, or None.
            depth: A depth image registered to RGB, or None.
        """
        errors: list[UserError] = []
        try:
            view = frame.view
        except UserError as error:
            view = None
            errors.append(error)
        sensors = _sample_sensors(frame, cloud, depth, errors) if view else {}
        focal = view.lens.focal_length if view else 0
        detections = detect_objects(frame.result, frame.components, frame.min_area, sensors, focal)
        boxes = estimate_boxes_3d(detections, view) if view else [None] * len(detections)
        kept = [i for i, box in enumerate(boxes) if not (box and _is_fragment(detections[i], box))]
        detections, boxes = [detections[i] for i in kept], [boxes[i] for i in kept]
        return self._tracker.update_tracks(frame, view, detections, boxes), errors

    def get_tracks(self) -> Tracks:
        """Return the tracks' states after the last call of `find_objects`."""
        return self._tracker.get_tracks()


def _is_fragment(detection: Detection, box: BoundingBox3D) -> bool:
    is_car_part = detection.is_split and detection.component.category == CAR
    return box.is_fragment or (is_car_part and box.size[1] < _MIN_CAR_WIDTH)


def _sample_sensors(
    frame: FrameInputs, cloud: Any, depth: np.ndarray | None, errors: list[UserError]
) -> dict[str, RangeSamples]:
    """Return each sensor's samples on object pixels; append to `errors` for an unusable one."""
    sensors = {}
    for source, data, read in (
        ("lidar", cloud, frame.project_cloud),
        ("depth", depth, frame.sample_depth),
    ):
        try:
            if data is not None:
                samples = read(data).samples
                on_objects = frame.object_table.take(samples.sample_image(frame.result.labels))
                sensors[source] = samples.select_points(np.flatnonzero(on_objects))
        except UserError as error:
            errors.append(error)
    return sensors
