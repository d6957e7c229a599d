"""A subscriber that groups the camera and node messages by stamp into complete frames."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from diagnostic_msgs.msg import DiagnosticArray
from rclpy.node import Node
from sensor_msgs.msg import Image, LaserScan
from std_msgs.msg import String
from visualization_msgs.msg import MarkerArray

from spidermesh_ros.classes import DRIVABLE, Classes, SegmentClass
from spidermesh_ros.geometry.components import create_class_table
from spidermesh_ros.pipeline.object_messages import ARROW, CUBE
from spidermesh_ros.render.top_view import TopViewMarker
from spidermesh_ros.ros.messages import create_latched_qos, get_status_values
from spidermesh_ros.sensors.decoding import decode_raw
from spidermesh_ros.sensors.frames import get_stamp_nanoseconds

_INPUTS = {"rgb": "rgb/image", "thermal": "thermal/image", "truth": "truth/labels"}
_OUTPUTS = {n: f"spidermesh/{n}" for n in ("labels", "overlay", "demand/rgb", "demand/thermal")}
_MAX_PENDING_FRAMES = 200


@dataclass(frozen=True)
class ViewedFrame:
    """The inputs and outputs that share one stamp."""

    name: str  # The data set frame's name, or "" for the synthetic street.
    mode: str
    latency: float  # Seconds from the camera's stamp until the labels were received.
    images: dict[str, np.ndarray]
    markers: list[TopViewMarker] | None  # None for a data set, whose camera pose is unknown.
    scan: LaserScan | None


class Viewer(Node):
    """A node that calls `on_frame` for each frame whose messages have all arrived.

    If `with_truth` is set, a frame includes the ground-truth labels; otherwise it includes the
    markers and, if the model has a drivable class, the scan.
    """

    def __init__(
        self, namespace: str, with_truth: bool, on_frame: Callable[[ViewedFrame], None]
    ) -> None:
        super().__init__("viewer", namespace=namespace)
        self.classes: Classes = ()
        self._with_truth = with_truth
        self._on_frame = on_frame
        self._top_view_parts: list[str] = []
        self._pending: dict[int, dict[str, Any]] = {}
        qos = create_latched_qos()
        self.create_subscription(String, "spidermesh/classes", self._on_classes, qos)
        self._subscribe_topics({"status": "spidermesh/status"}, DiagnosticArray)
        self._subscribe_topics(_OUTPUTS)

    def _subscribe_topics(self, topics: dict[str, str], message_type: type = Image) -> None:
        for part, topic in topics.items():
            self.create_subscription(message_type, topic, partial(self._on_message, part), 10)

    def _on_classes(self, message: String) -> None:
        entries = json.loads(message.data)
        # The player waits for its subscribers, so subscribe to it only once the node is running.
        if not self.classes:
            if not self._with_truth:
                self._subscribe_top_view(tuple(entry["name"] for entry in entries))
            self._subscribe_topics(_INPUTS)
        self.classes = tuple(SegmentClass(name=e["name"], color=e["color"]) for e in entries)

    def _subscribe_top_view(self, names: tuple[str, ...]) -> None:
        message_types = {"markers": MarkerArray}
        if create_class_table(names, DRIVABLE).any():  # Otherwise the node would log a warning.
            message_types["scan"] = LaserScan
        for part, message_type in message_types.items():
            self._subscribe_topics({part: f"spidermesh/{part}"}, message_type)
        self._top_view_parts = list(message_types)

    def _on_message(self, part: str, message: Any) -> None:
        stamp = get_stamp_nanoseconds((message.markers[0] if part == "markers" else message).header)
        parts = self._pending.setdefault(stamp, {})
        parts[part] = message
        if part == "labels":
            parts["latency"] = time.time() - stamp / 1e9
        if len(self._pending) > _MAX_PENDING_FRAMES:
            del self._pending[min(self._pending)]
        if "status" not in parts:
            return
        status = get_status_values(parts["status"].status[0])
        required = ["labels", "overlay", *(c for c in ("rgb", "thermal") if status[c] == "true")]
        if status["demand_maps"] == "true":
            required += ["demand/rgb", "demand/thermal"]
        if self._with_truth:
            required.append("truth")
        if all(name in parts for name in required + self._top_view_parts):
            self._pending = {s: p for s, p in self._pending.items() if s > stamp}
            name = parts["truth"].header.frame_id if self._with_truth else ""
            images = {name: decode_raw(parts[name]) for name in required}
            markers = _convert_markers(parts["markers"]) if "markers" in parts else None
            mode, latency = status["mode"], parts["latency"]
            self._on_frame(ViewedFrame(name, mode, latency, images, markers, parts.get("scan")))


def _convert_markers(message: MarkerArray) -> list[TopViewMarker]:
    captions = {marker.id: marker.text for marker in message.markers if marker.text}
    arrows = {marker.id: marker.points for marker in message.markers if marker.type == ARROW}
    velocities = {id_: (p[1].x - p[0].x, p[1].y - p[0].y) for id_, p in arrows.items() if p}
    markers = []
    for box in (marker for marker in message.markers if marker.type == CUBE):
        color = round(255 * box.color.r), round(255 * box.color.g), round(255 * box.color.b)
        centre, caption = box.pose.position, captions[box.id]
        velocity = velocities.get(box.id, (0.0, 0.0))
        markers.append(TopViewMarker(centre.x, centre.y, box.scale.y, color, caption, velocity))
    return markers
