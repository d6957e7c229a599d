"""`spidermesh doctor`: compare the nodes' diagnostics with the ROS graph, and name the fixes."""

import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus
from rclpy.node import Node
from rclpy.qos import ReliabilityPolicy

from spidermesh_ros.calibration.from_frames import measure_misalignment
from spidermesh_ros.errors import UserError
from spidermesh_ros.pipeline.messages import HARDWARE_ID, PROBLEM_PREFIX
from spidermesh_ros.ros.messages import get_status_values
from spidermesh_ros.ros.session import open_ros_session
from spidermesh_ros.ros.subscriptions import QosMatchingSubscription, get_image_message_type
from spidermesh_ros.sensors.camera_setup import open_camera_setup
from spidermesh_ros.sensors.decoding import REPUBLISH_HINT
from spidermesh_ros.sensors.frames import CAMERAS, Camera
from spidermesh_ros.sensors.rig import Rig
from spidermesh_ros.sensors.synchronization import Pairer

_PAIR_COUNT = 6
_PAIR_INTERVAL = 0.25  # seconds, so that a moving vehicle shows several views
_RAW, _COMPRESSED = "sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage"
# A missed DDS announcement is repeated only after three seconds, so a node or camera that seems
# absent gets this many more seconds to be discovered.
_DISCOVERY_TIMEOUT = 5.0


class AlignmentCheck:
    """A finer alignment search than the consistency monitor's, which also finds zoom and roll.

    Args:
        node: The node that subscribes to the cameras.
        report: The segmentation node's diagnostic values.

    Raises:
        UserError: The reported registration file is not on this host.
    """

    def __init__(self, node: Node, report: Mapping[str, str]) -> None:
        pairer = Pairer(float(report["slop"]), float(report["thermal_offset"]))
        distance = float(report["working_distance"])
        camera_setup = open_camera_setup(report["registration"], working_distance=distance)
        self._rig = Rig(pairer, camera_setup, uses_thermal=True, watch_mode="none")
        self._rig.freeze_timeout = 0.0
        self._pairs: list[tuple[np.ndarray, np.ndarray]] = []
        self._next_pair_time = 0.0
        self._inputs = []
        for camera in CAMERAS:
            topic = report[f"{camera}_topic"]
            message_type, callback = (
                get_image_message_type(topic),
                partial(self._receive_image, camera),
            )
            self._inputs.append(QosMatchingSubscription(node, message_type, topic, callback))

    @property
    def is_done(self) -> bool:
        """Whether enough pairs have been collected."""
        return len(self._pairs) >= _PAIR_COUNT

    def update_subscriptions(self) -> None:
        """Match the cameras' reliability. Unsubscribe once done, so as not to delay discovery."""
        while self.is_done and self._inputs:
            self._inputs.pop().close()
        for subscription in self._inputs:
            subscription.match_publishers()

    def measure_offset(self) -> float | None:
        """Return the misalignment in pixels: 0 if aligned, and None if it cannot be measured."""
        return measure_misalignment(self._pairs) if self._pairs else None

    def _receive_image(self, camera: Camera, message: Any) -> None:
        now = time.monotonic()
        for rgb, thermal in () if self.is_done else self._rig.receive_image(camera, message, now):
            if rgb and thermal and now >= self._next_pair_time:
                self._next_pair_time = now + _PAIR_INTERVAL
                size = rgb.image.shape[:2]
                registered = self._rig.camera_setup.register_thermal(thermal.image, size)
                self._pairs.append((rgb.image, registered.thermal))


class _Doctor(Node):
    def __init__(self) -> None:
        super().__init__("spidermesh_doctor")
        self.reports: dict[str, DiagnosticStatus] = {}
        self.is_misaligned = False
        self._alignment: dict[str, AlignmentCheck] = {}
        self.create_subscription(DiagnosticArray, "/diagnostics", self._receive_report, 50)

    def _receive_report(self, message: DiagnosticArray) -> None:
        self.reports |= {s.name: s for s in message.status if s.hardware_id == HARDWARE_ID}
        for name, status in self.reports.items():
            values = get_status_values(status)
            if name in self._alignment:
                self._alignment[name].update_subscriptions()
            elif values["mode"] == "fused":
                with suppress(UserError):
                    self._alignment[name] = AlignmentCheck(self, values)

    def is_complete(self) -> bool:
        """Return whether all nodes are OK and all alignment checks have their pairs."""
        return self.are_nodes_ok() and all(check.is_done for check in self._alignment.values())

    def find_unreported_nodes(self) -> Iterator[str]:
        """Yield a report line for each node in the ROS graph that has no diagnostics of its own."""
        for topic, _ in sorted(self.get_topic_names_and_types()):
            name = topic.removesuffix("/transition_event")
            count = self.count_publishers(f"{name}/classes") if name != topic else 0
            if count and name not in self.reports:
                yield (
                    f"{name}: no diagnostics received; it is loading its model, the CPU is "
                    "overloaded, or its /diagnostics is remapped"
                )
            elif count > 1:
                yield f"{name}: {count} nodes have this name; give each its own namespace"

    def are_nodes_ok(self) -> bool:
        """Return whether there is a node, and every node reports the level OK."""
        levels = {status.level for status in self.reports.values()}
        return levels == {DiagnosticStatus.OK} and not any(self.find_unreported_nodes())

    def find_camera_topics(self) -> dict[str, str]:
        """Return the type of each image topic that has a publisher and is not a node's output."""
        return {
            topic: type_name
            for topic, type_names in sorted(self.get_topic_names_and_types())
            for type_name in type_names
            if type_name in (_RAW, _COMPRESSED)
            and self.count_publishers(topic)
            and not topic.startswith(tuple(f"{name}/" for name in self.reports))
        }

    def describe_node(self, name: str, status: DiagnosticStatus) -> Iterator[str]:
        """Yield the report lines for the node `name`, from its latest `status`."""
        values = get_status_values(status)
        metrics = ""
        if float(values.get("output_rate_hz", 0)):
            rate, latency = float(values["output_rate_hz"]), float(values["latency_p50_ms"])
            metrics = f", {rate:.1f} results a second, {latency:.0f} ms each"
        yield f"{name}: {values['mode'].replace('_', ' ')}{metrics}"
        for key, text in values.items():
            if key.startswith(PROBLEM_PREFIX):
                yield f"  - {text}"
        for camera in CAMERAS:
            if f"{camera}_topic" in values and not float(values[f"{camera}_rate_hz"]):
                yield f"  - {self._explain_silence(camera, values[f'{camera}_topic'], name)}"
        # A misalignment that the consistency monitor detected is already among the problems.
        is_undecided = name in self._alignment and values.get("alignment") != "wrong"
        pixels = self._alignment[name].measure_offset() if is_undecided else None
        if pixels:
            self.is_misaligned = True
            yield (
                f"  - the cameras are not aligned: thermal is off by {pixels:.0f} pixels; record a "
                "bag, run `spidermesh calibrate BAG`, and set registration:=FILE"
            )
        elif status.level == DiagnosticStatus.OK:
            yield "  No problem found."
        if pixels is None and values["mode"] == "fused" and values["alignment"] == "unknown":
            yield "  Alignment is unchecked: it needs a lit scene, and the registration file here."

    def _explain_silence(self, camera: str, topic: str, node: str) -> str:
        topics, base = self.find_camera_topics(), topic.removesuffix("/compressed")
        if topic not in topics:
            if f"{topic}/compressed" in topics:
                return f"only {topic}/compressed is published; set {camera}_compressed:=true"
            if f"{base}/zstd" in topics and base not in topics:
                return f"only {base}/zstd is published; launch with {camera}:={base}/zstd"
            for stream in (f"{base}/{name}" for name in ("ffmpeg", "theora", "foxglove")):
                if self.count_publishers(stream) and base not in topics:
                    return f"only the video stream {stream} is published; {REPUBLISH_HINT}"
            if base in topics:
                return f"only {base} is published; set {camera}_compressed:=false"
            return (
                f"nothing publishes images on {topic}; launch with {camera}:=TOPIC, or remap "
                f"{camera}/image. {_format_topics(topics)}"
            )
        subscribers = [
            info
            for info in self.get_subscriptions_info_by_topic(topic)
            if f"{info.node_namespace.rstrip('/')}/{info.node_name}" == node
        ]
        if any(info.topic_type != topics[topic] for info in subscribers):
            compressed = str(topics[topic] == _COMPRESSED).lower()
            return f"{topic} carries {topics[topic]}; set {camera}_compressed:={compressed}"
        offered = {p.qos_profile.reliability for p in self.get_publishers_info_by_topic(topic)}
        requested = {info.qos_profile.reliability for info in subscribers}
        if ReliabilityPolicy.RELIABLE in requested - offered:
            override = f"qos_overrides.{topic}.subscription.reliability"
            return f"{topic} is best effort and the node requires reliable; remove {override}"
        return f"{topic} has a publisher, but no frames come from it; check the camera's driver"


def _format_topics(topics: dict[str, str]) -> str:
    return f"Image topics here: {', '.join(topics)}" if topics else "No image topic is published."


def diagnose_nodes(seconds: float) -> tuple[list[str], bool]:
    """Listen for at least `seconds`; return the report's lines and whether all nodes are OK."""
    with open_ros_session() as session:
        doctor = _Doctor()
        end = time.monotonic() + seconds
        session.spin(doctor, lambda: time.monotonic() > end)
        session.spin(
            doctor, lambda: doctor.is_complete() or time.monotonic() > end + _DISCOVERY_TIMEOUT
        )
        reports = sorted(doctor.reports.items())
        lines = [line for report in reports for line in doctor.describe_node(*report)]
        lines += doctor.find_unreported_nodes()
        healthy = doctor.are_nodes_ok() and not doctor.is_misaligned
        if not lines:
            lines = [
                f"No spidermesh node answered in ROS domain {doctor.context.get_domain_id()}.",
                "  - start one with `ros2 launch spidermesh_ros spidermesh.launch.py`; if one is "
                "running, let it load its model, and use its ROS_DOMAIN_ID and RMW_IMPLEMENTATION",
                f"  - {_format_topics(doctor.find_camera_topics())}",
            ]
        doctor.destroy_node()
    return lines, healthy
