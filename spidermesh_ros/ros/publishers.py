"""The node's output topics."""

import importlib.util
from collections.abc import Iterable
from typing import Any

from rclpy.node import Node
from rclpy.qos import QoSProfile
from rclpy.qos_overriding_options import QoSOverridingOptions

from spidermesh_ros.classes import Classes, serialize_classes
from spidermesh_ros.pipeline.geometry_stage import TOPICS
from spidermesh_ros.render.colors import OUTPUTS
from spidermesh_ros.ros.messages import create_latched_qos, create_message, import_message_type

_LATCHED_TOPICS = {"classes": "std_msgs/String", "label_info": "vision_msgs/LabelInfo"}
_TOPIC_TYPES = dict.fromkeys(OUTPUTS, "sensor_msgs/Image") | TOPICS | _LATCHED_TOPICS
_TOPIC_TYPES["status"] = "diagnostic_msgs/DiagnosticArray"


class Publishers:
    """A publisher under `~/` for each output whose message package is installed."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._publishers = {
            topic: self._create_publisher(topic, import_message_type(type_name))
            for topic, type_name in _TOPIC_TYPES.items()
            if importlib.util.find_spec(type_name.partition("/")[0])
        }

    def select_subscribed_topics(self, topics: Iterable[str]) -> list[str]:
        """Return those of `topics` that have a subscriber, in their order."""
        publishers = self._publishers
        return [t for t in topics if t in publishers and publishers[t].get_subscription_count()]

    def publish_message(self, topic: str, message: Any) -> None:
        """Publish `message` on `~/topic`."""
        self._publishers[topic].publish(message)

    def publish_classes(self, classes: Classes) -> None:
        """Publish the model's classes on the latched topics."""
        text = serialize_classes(classes)
        self.publish_message("classes", create_message("std_msgs/String", data=text))
        if "label_info" in self._publishers:
            class_map = [
                create_message("vision_msgs/VisionClass", class_id=index, class_name=entry.name)
                for index, entry in enumerate(classes)
            ]
            info = create_message("vision_msgs/LabelInfo", class_map=class_map)
            info.header.stamp = self._node.get_clock().now().to_msg()
            self.publish_message("label_info", info)

    def _create_publisher(self, topic: str, message_type: type) -> Any:
        if topic in _LATCHED_TOPICS:
            return self._node.create_publisher(message_type, f"~/{topic}", create_latched_qos())
        # Reliable, which RViz requires and best-effort subscribers also match.
        overrides = QoSOverridingOptions.with_default_policies()
        return self._node.create_publisher(
            message_type, f"~/{topic}", QoSProfile(depth=5), qos_overriding_options=overrides
        )
