"""Builders of object messages, for rclpy's types and for those of rosbags."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from spidermesh_ros.geometry.detection import BoundingBox3D, SceneObject
from spidermesh_ros.geometry.point_cloud import Cloud, Field
from spidermesh_ros.geometry.surroundings import FrameGeometry
from spidermesh_ros.geometry.tracking import TRACK_POINT
from spidermesh_ros.pipeline.geometry_messages import create_cloud_message
from spidermesh_ros.pipeline.messages import MessageFactory

ARROW, CUBE, _TEXT = 0, 1, 9  # Marker types
_DELETE_ALL = 3
_MARKER_LIFETIME = 2  # seconds, so that objects disappear from RViz when the cameras stop
_TEXT_HEIGHT = 0.3  # metres
_MIN_ARROW_SPEED = 0.3  # m/s; a lower speed is within the estimate's error
_ARROW_SCALE = 0.08, 0.2, 0.25  # the shaft's diameter, the head's diameter and its length
_YAW_VARIANCE = math.pi**2 / 3  # of a uniform distribution, as the heading is not estimated
_TRACK_FIELDS = [
    Field(name, offset, {"f": 7, "u": 6}[dtype.kind])  # PointField's FLOAT32 and UINT32
    for name, (dtype, offset, *_) in (TRACK_POINT.fields or {}).items()
]


def create_detections_message(
    create: MessageFactory, header: Any, objects: list[SceneObject], colors: np.ndarray
) -> Any:
    """Return a Detection2DArray, with boxes in pixels."""
    detections = []
    for item in objects:
        left, top, width, height = map(float, item.box)
        box = create("vision_msgs/BoundingBox2D", size_x=width, size_y=height)
        centre = getattr(box.center, "position", box.center)  # vision_msgs 3 has no `position`
        centre.x, centre.y = left + width / 2, top + height / 2
        detections.append(_create_detection(create, "Detection2D", header, item, box))
    return create("vision_msgs/Detection2DArray", header=header, detections=detections)


def create_detections_3d_message(
    create: MessageFactory, header: Any, objects: list[SceneObject], colors: np.ndarray
) -> Any:
    """Return a Detection3DArray of the objects that have a 3D box, with their covariances."""
    detections = []
    for item in objects:
        if box_3d := item.box_3d:
            center, size = _create_pose(create, box_3d), _create_xyz(create, "Vector3", box_3d.size)
            box = create("vision_msgs/BoundingBox3D", center=center, size=size)
            detection = _create_detection(create, "Detection3D", header, item, box)
            detection.results[0].pose.pose = box.center
            covariance = detection.results[0].pose.covariance.reshape(6, 6)
            covariance[:3, :3], covariance[5, 5] = item.covariance, _YAW_VARIANCE
            detections.append(detection)
    return create("vision_msgs/Detection3DArray", header=header, detections=detections)


def create_markers_message(
    create: MessageFactory, header: Any, objects: list[SceneObject], colors: np.ndarray
) -> Any:
    """Return a MarkerArray: DELETEALL, then each object's box, caption and velocity arrow.

    `colors` is the 256x3 palette. An arrow's length is the distance covered in one second.
    """
    lifetime = create("builtin_interfaces/Duration", sec=_MARKER_LIFETIME)

    def create_marker(**fields: Any) -> Any:
        return create("visualization_msgs/Marker", header=header, lifetime=lifetime, **fields)

    markers = [create_marker(action=_DELETE_ALL)]
    for item in objects:
        if box_3d := item.box_3d:
            red, green, blue = (colors[item.label] / 255).tolist()
            box = create_marker(
                ns="boxes",
                id=item.id,
                type=CUBE,
                pose=_create_pose(create, box_3d),
                scale=_create_xyz(create, "Vector3", box_3d.size),
                color=create("std_msgs/ColorRGBA", r=red, g=green, b=blue, a=0.6),
            )
            caption = create_marker(
                ns="captions",
                id=item.id,
                type=_TEXT,
                pose=_create_pose(create, box_3d, z_offset=box_3d.size[2] / 2 + _TEXT_HEIGHT),
                scale=_create_xyz(create, "Vector3", (0, 0, _TEXT_HEIGHT)),
                color=create("std_msgs/ColorRGBA", r=1.0, g=1.0, b=1.0, a=1.0),
                text=f"{item.category} {item.id}",
            )
            markers += [box, caption]
            if item.velocity and math.hypot(*item.velocity) >= _MIN_ARROW_SPEED:
                (x, y, z), (vx, vy) = box_3d.position, item.velocity
                ends = (x, y, z), (x + vx, y + vy, z)
                arrow = create_marker(
                    ns="velocities",
                    id=item.id,
                    type=ARROW,
                    points=[_create_xyz(create, "Point", end) for end in ends],
                    scale=_create_xyz(create, "Vector3", _ARROW_SCALE),
                    color=create("std_msgs/ColorRGBA", r=1.0, g=0.85, b=0.0, a=1.0),
                )
                markers.append(arrow)
    return create("visualization_msgs/MarkerArray", markers=markers)


def create_tracks_message(
    create: MessageFactory, header: Any, points: np.ndarray, colors: np.ndarray
) -> Any:
    """Return a PointCloud2 of `points`, an array of `TRACK_POINT`."""
    step, data = points.itemsize, points.view(np.uint8)
    cloud = Cloud(header, 1, len(points), _TRACK_FIELDS, False, step, len(data), data, True)
    return create_cloud_message(create, header, cloud)


def _create_detection(
    create: MessageFactory, name: str, header: Any, item: SceneObject, box: Any
) -> Any:
    hypothesis = create("vision_msgs/ObjectHypothesis", class_id=item.category, score=item.score)
    result = create("vision_msgs/ObjectHypothesisWithPose", hypothesis=hypothesis)
    return create(f"vision_msgs/{name}", header=header, results=[result], bbox=box, id=str(item.id))


def _create_pose(create: MessageFactory, box_3d: BoundingBox3D, z_offset: float = 0.0) -> Any:
    x, y, z = box_3d.position
    angle = box_3d.yaw / 2
    orientation = create("geometry_msgs/Quaternion", z=math.sin(angle), w=math.cos(angle))
    position = _create_xyz(create, "Point", (x, y, z + z_offset))
    return create("geometry_msgs/Pose", position=position, orientation=orientation)


def _create_xyz(create: MessageFactory, name: str, values: tuple[float, float, float]) -> Any:
    x, y, z = map(float, values)
    return create(f"geometry_msgs/{name}", x=x, y=y, z=z)


def _get_image_objects(frame: FrameGeometry) -> tuple[str, list[SceneObject]]:
    return frame.frame_id, frame.objects().objects


def _get_base_objects(frame: FrameGeometry) -> tuple[str, list[SceneObject]]:
    return frame.inputs.settings.base_frame, frame.objects().objects


class ObjectOutput(NamedTuple):
    """A topic whose message is built from a frame's objects and the 256x3 class colours."""

    type_name: str
    build: Callable[[MessageFactory, Any, Any, np.ndarray], Any]
    # Returns the header's frame id and the content that `build` takes.
    select: Callable[[FrameGeometry], tuple[str, Any]] = _get_base_objects


OBJECT_OUTPUTS = {
    "detections": ObjectOutput(
        "vision_msgs/Detection2DArray", create_detections_message, _get_image_objects
    ),
    "detections_3d": ObjectOutput("vision_msgs/Detection3DArray", create_detections_3d_message),
    "markers": ObjectOutput("visualization_msgs/MarkerArray", create_markers_message),
    "tracks": ObjectOutput("sensor_msgs/PointCloud2", create_tracks_message, FrameGeometry.tracks),
}
