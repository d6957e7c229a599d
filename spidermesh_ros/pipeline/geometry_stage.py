"""The geometry stage: from results and the other sensors' messages to scans, objects and clouds."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from spidermesh_ros.errors import Problem, ProblemCode, prefix_errors
from spidermesh_ros.geometry.camera_info import CameraInfoCache, validate_lens
from spidermesh_ros.geometry.label_source import LabelSource
from spidermesh_ros.geometry.point_cloud import (
    create_cloud,
    create_labelled_points,
    create_organised_points,
)
from spidermesh_ros.geometry.surroundings import FrameGeometry, Surroundings
from spidermesh_ros.pipeline import geometry_messages as builders
from spidermesh_ros.pipeline.geometry_problems import ProblemTracker, raise_errors
from spidermesh_ros.pipeline.messages import MessageFactory, create_header_message
from spidermesh_ros.pipeline.object_messages import OBJECT_OUTPUTS
from spidermesh_ros.pipeline.sensor_matching import CloudMatcher, DepthMatcher, StampedBuffer
from spidermesh_ros.sensors.decoding import decode_depth
from spidermesh_ros.sensors.frames import get_stamp_nanoseconds
from spidermesh_ros.settings import Settings

_SCAN_OUTPUTS = {"scan": FrameGeometry.scan, "collision_scan": FrameGeometry.collision_scan}
TOPICS = {
    **dict.fromkeys(_SCAN_OUTPUTS, "sensor_msgs/LaserScan"),
    **{topic: output.type_name for topic, output in OBJECT_OUTPUTS.items()},
    "lidar/points": "sensor_msgs/PointCloud2",
    "points": "sensor_msgs/PointCloud2",
}
_OBJECT_TOPICS = set(OBJECT_OUTPUTS)
_RANGED_TOPICS = {*_SCAN_OUTPUTS, *_OBJECT_TOPICS}  # these use lidar and depth if available
_TOPICS_BY_INPUT = {
    "camera_info": set(TOPICS),
    "tf": {"lidar/points", *_RANGED_TOPICS},
    "lidar": {"lidar/points", *_RANGED_TOPICS},
    "depth": {"points", *_RANGED_TOPICS},
}
_LIDAR_SLOP_NS = 25 * 10**7  # a sweep takes 0.1 s, and may be stamped at its start
_DEPTH_SLOP_NS = 10**8  # for the scan and the objects, which never wait for a sensor
_SILENCE_NS = 10**9  # for the clouds, which wait for their sensor
TF_TIMEOUT = 0.6  # seconds for which a result may wait for its transforms


def get_required_inputs(topics: Collection[str]) -> set[str]:
    """Return the names of the inputs that the output `topics` use."""
    return {name for name, users in _TOPICS_BY_INPUT.items() if not users.isdisjoint(topics)}


class GeometryInput(NamedTuple):
    """One segmentation result, as the geometry stage takes it."""

    result: LabelSource
    class_names: Sequence[str]
    colors: np.ndarray  # 256x3
    stamp: int  # nanoseconds
    frame_id: str


class GeometryStage:
    """Compute the requested geometry topics. Invalid input becomes one of `problems`.

    Nothing is computed or buffered for other topics. Use the stage from one thread; only
    `transforms` may be fed from another.

    Args:
        create_message: The message factory.
        publish: Called with each output's topic and message.
        rgb_topic: The RGB image topic, whose name says whether the images are rectified.
    """

    def __init__(
        self, create_message: MessageFactory, publish: Callable[[str, Any], None], rgb_topic: str
    ) -> None:
        self._create_message, self._publish = create_message, publish
        self._tracker = ProblemTracker()
        self._camera_info = CameraInfoCache(rgb_topic)
        self._settings = Settings()
        self._topics: set[str] = set()
        self._surroundings = Surroundings()
        self.transforms = self._surroundings.transforms
        self._clouds: StampedBuffer[Any] = StampedBuffer(20)
        self._lidar: CloudMatcher[FrameGeometry, Any] = CloudMatcher(_LIDAR_SLOP_NS)
        self._depth: DepthMatcher[tuple[np.ndarray, np.ndarray, int, str], Any] = DepthMatcher()

    @property
    def problems(self) -> list[Problem]:
        """The current reasons that a requested output is missing or incomplete."""
        return self._tracker.list_problems()

    def configure_outputs(self, settings: Settings, topics: Collection[str]) -> None:
        """Apply `settings`, and select the keys of `TOPICS` to compute."""
        if settings is not self._settings:
            self._settings, self._surroundings.settings = settings, settings.geometry
            self._camera_info.rectification = settings.rectification
        if set(topics) != self._topics:
            self._topics = set(topics)
            self._tracker.clear_problems(get_required_inputs(topics))
            if "lidar/points" not in topics:
                self._lidar.clear()
            if "lidar" not in get_required_inputs(topics):
                self._clouds.clear()
            if "depth" not in get_required_inputs(topics):
                self._depth.clear()

    def is_transform_pending(self, item: GeometryInput) -> bool:
        """Return whether a live transform that a result needs has not yet reached its stamp."""
        settings = self._settings
        sources = [settings.base_frame, *([] if settings.camera_pose else [item.frame_id])]
        return "tf" in get_required_inputs(self._topics) and any(
            self.transforms.is_pending(source, settings.fixed_frame, item.stamp)
            for source in sources
        )

    def add_input(self, name: str, item: Any) -> None:
        """Process a `GeometryInput` as "result", or a "camera_info", "depth" or "lidar" message."""
        if name == "camera_info":
            self._camera_info.message = item
        elif name == "depth":
            self._add_depth(item)
        elif name == "lidar":
            self._add_cloud(item)
        else:
            self._add_result(item)

    def flush_outputs(self) -> None:
        """Publish the clouds that still wait for a nearer frame, after the last result."""
        self._publish_lidar(is_last=True)

    def _add_depth(self, image: Any) -> None:
        self._tracker.received_stamps["depth"] = get_stamp_nanoseconds(image.header)
        self._depth.depths.add_item(get_stamp_nanoseconds(image.header), image)
        self._publish_points()

    def _add_cloud(self, cloud: Any) -> None:
        self._tracker.received_stamps["lidar"] = get_stamp_nanoseconds(cloud.header)
        self._clouds.add_item(get_stamp_nanoseconds(cloud.header), cloud)
        if "lidar/points" in self._topics:
            self._lidar.add_cloud(get_stamp_nanoseconds(cloud.header), cloud)
            self._publish_lidar()

    def _add_result(self, item: GeometryInput) -> None:
        self._tracker.start_frame(item.stamp)
        result, names, colors, stamp, frame_id = item
        lens = self._camera_info.get_lens()
        frame = self._surroundings.frame(result, names, stamp, frame_id, lens)
        self._check_inputs(frame)
        if self._topics & _RANGED_TOPICS:
            cloud, depth = self._match_sensors(stamp)
            if self._topics & _SCAN_OUTPUTS.keys():
                self._publish_scans(frame, cloud, depth)
            if self._topics & _OBJECT_TOPICS:
                self._publish_objects(frame, cloud, depth, colors)
        if "lidar/points" in self._topics:
            self._lidar.frames.add_item(stamp, frame)
            self._publish_lidar()
        if "points" in self._topics:
            # Buffer only the labels, not the logits and the camera images.
            pending = result.labels, colors, stamp, frame_id
            self._depth.add_frame(stamp, pending, self._settings.slop * 1e9)
            self._publish_points()

    def _check_inputs(self, frame: FrameGeometry) -> None:
        """Record a suspect calibration, and which optional inputs have data for `frame`."""
        required = get_required_inputs(self._topics)
        with self._tracker.record_errors(ProblemCode.CALIBRATION):
            self._camera_info.check_resolution()
        for sensor, buffer, slop in (
            ("lidar", self._clouds, _LIDAR_SLOP_NS),
            ("depth", self._depth.depths, _DEPTH_SLOP_NS),
        ):
            if sensor in required:
                tolerance = slop if self._topics & _RANGED_TOPICS else _SILENCE_NS
                nearest = buffer.find_nearest(frame.stamp, tolerance)
                self._tracker.record_availability(sensor, nearest is not None)
        if "tf" in required:
            self._tracker.record_availability("tf", frame.inputs.base_pose is not None)

    def _match_sensors(self, stamp: int) -> tuple[Any, np.ndarray | None]:
        """Return the cloud and the decoded depth image nearest to `stamp`; either may be None."""
        cloud = self._clouds.find_nearest(stamp, _LIDAR_SLOP_NS)
        if cloud is not None:
            self._tracker.record_match("lidar")
        image, depth = self._depth.depths.find_nearest(stamp, _DEPTH_SLOP_NS), None
        if image is not None:
            self._tracker.record_match("depth")
            with self._tracker.record_errors(ProblemCode.DEPTH):
                depth = _decode_depth(image)
        return cloud, depth

    def _publish_scans(self, frame: FrameGeometry, cloud: Any, depth: np.ndarray | None) -> None:
        origin = frame.stamp, self._settings.base_frame
        with self._tracker.record_errors(ProblemCode.SCAN):
            for topic, compute_scan in _SCAN_OUTPUTS.items():
                scan = compute_scan(frame, cloud, depth)
                self._publish_output(topic, builders.create_scan_message, origin, scan)
            raise_errors(frame.scan_errors)

    def _publish_objects(
        self, frame: FrameGeometry, cloud: Any, depth: np.ndarray | None, colors: np.ndarray
    ) -> None:
        frame.objects(cloud, depth)
        with self._tracker.record_errors(ProblemCode.OBJECTS):
            raise_errors(frame.object_errors)
        for topic, output in OBJECT_OUTPUTS.items():
            if topic in self._topics:
                frame_id, content = output.select(frame)
                self._publish_output(topic, output.build, (frame.stamp, frame_id), content, colors)

    def _publish_lidar(self, is_last: bool = False) -> None:
        for frame, cloud in self._lidar.pop_matches(is_last):
            self._tracker.record_match("lidar")
            with self._tracker.record_errors(ProblemCode.LIDAR):
                origin = get_stamp_nanoseconds(cloud.header), cloud.header.frame_id
                points = frame.label_cloud(cloud)
                self._publish_output("lidar/points", builders.create_cloud_message, origin, points)

    def _publish_points(self) -> None:
        is_organised = self._settings.organised_points
        create_points = create_organised_points if is_organised else create_labelled_points
        for (labels, colors, stamp, frame), image in self._depth.pop_matches():
            self._tracker.record_match("depth")
            with self._tracker.record_errors(ProblemCode.POINTS):
                # As in depth_image_proc, the images are assumed to be rectified.
                lens = validate_lens(self._camera_info.get_lens(rectified=True), labels.shape)
                projection = lens.matrix[(0, 1, 0, 1), (0, 1, 2, 2)].tolist()
                depth = _decode_depth(image)
                points = create_points(depth, labels, projection, colors)
                for axis in np.flatnonzero(lens.origin):
                    points["xyz"[axis]] += lens.origin[axis]
                cloud = create_cloud(points)
                self._publish_output("points", builders.create_cloud_message, (stamp, frame), cloud)

    def _publish_output(
        self, topic: str, build: Callable[..., Any], origin: tuple[int, str], *content: Any
    ) -> None:
        """Build and publish a message if `topic` is requested. `origin` is (stamp, frame id)."""
        if topic in self._topics:
            header = create_header_message(self._create_message, *origin)
            self._publish(topic, build(self._create_message, header, *content))


def _decode_depth(message: Any) -> np.ndarray:
    with prefix_errors("the depth image"):
        return decode_depth(message)
