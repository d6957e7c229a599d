"""Publishers that drop every message whose frame is older than `max_result_age`."""

import time
from typing import Any

from rclpy.node import Node

from spidermesh_ros.pipeline.geometry_stage import TOPICS
from spidermesh_ros.pipeline.output_monitor import OutputMonitor
from spidermesh_ros.render.colors import OUTPUTS
from spidermesh_ros.ros.publishers import Publishers
from spidermesh_ros.sensors.frames import get_stamp_nanoseconds

_RESULT_TOPICS = {*OUTPUTS, *TOPICS, "status"}
# The clouds are omitted, since they also stop when their own sensor does.
_PER_FRAME_GEOMETRY_TOPICS = TOPICS.keys() - {"points", "lidar/points"}


class MonitoredPublishers(Publishers):
    """The node's publishers, with `monitor` as the last step before DDS."""

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.monitor = OutputMonitor()

    def publish_message(self, topic: str, message: Any) -> None:
        """Publish `message` on `~/topic`, unless it is a stale result."""
        if topic in _RESULT_TOPICS:
            header = message.markers[0].header if topic == "markers" else message.header
            output = topic if topic in _PER_FRAME_GEOMETRY_TOPICS else None
            stamp = get_stamp_nanoseconds(header)
            if not self.monitor.accept_message(stamp, time.monotonic(), output):
                return
        super().publish_message(topic, message)
