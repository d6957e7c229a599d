"""The node's optional inputs, over real DDS."""

import time

import pytest
from diagnostic_msgs.msg import DiagnosticArray
from sensor_msgs.msg import CameraInfo, LaserScan, PointCloud2
from std_msgs.msg import String

from devtools.node_harness import POSED, create_header
from devtools.samples import SMALL
from spidermesh_ros.ros.messages import create_latched_qos, get_status_values
from spidermesh_ros.sensors.frames import get_stamp_nanoseconds


@pytest.fixture
def scans(harness):
    """The scans of a node whose camera_info was published once, before it started."""
    height, width = SMALL
    info = CameraInfo(height=height, width=width)
    info.k = [100.0, 0.0, width / 2, 0.0, 100.0, height / 2, 0.0, 0.0, 1.0]
    harness.node.create_publisher(CameraInfo, "rgb/camera_info", create_latched_qos()).publish(info)
    harness.connect_cameras()
    received = harness.subscribe_topic("spidermesh/scan", LaserScan)
    remapping = "-r", "depth/image:=aligned/compressedDepth"
    harness.start_node(*remapping, drivable_classes="unlabeled", **POSED)
    harness.play_frames(until=lambda: received)
    return received


def test_status_names_lidar_in_first_frame_without_it(harness, scans):
    statuses = harness.subscribe_topic("spidermesh/status", DiagnosticArray)
    lidar = harness.node.create_publisher(PointCloud2, "lidar/points", 5)

    def send_frame_and_cloud():
        now = time.time()
        lidar.publish(PointCloud2(header=create_header(now, "base_link")))
        harness.send_images(harness.create_frames(), now)

    harness.wait_until(lidar.get_subscription_count)
    count = len(scans)
    harness.repeat_until(send_frame_and_cloud, lambda: statuses and len(scans) > count + 10)
    limit = (time.time() + 0.3) * 1e9  # beyond the slop of the last cloud

    def list_late_statuses():
        return [s.status[0] for s in statuses if get_stamp_nanoseconds(s.header) > limit]

    harness.spin_for(0.3)
    harness.play_frames(until=list_late_statuses)
    assert "problem_lidar_missing" in get_status_values(list_late_statuses()[0])

    harness.node.create_publisher(String, "aligned/compressedDepth", 1)
    harness.wait_until(lambda: "problem_depth_type" in harness.report)
    assert "not sensor_msgs/msg/CompressedImage" in harness.report["problem_depth_type"]


def test_result_waits_for_slow_delayed_odometry(harness, scans):
    tf = pytest.importorskip("tf2_msgs.msg")
    from geometry_msgs.msg import TransformStamped

    publisher = harness.node.create_publisher(tf.TFMessage, "/tf", 100)

    def publish_odometry():
        link = TransformStamped(header=create_header(time.time() - 0.05, "odom"))
        link.child_frame_id = "base_link"
        publisher.publish(tf.TFMessage(transforms=[link]))

    timer = harness.node.create_timer(0.4, publish_odometry)
    statuses = harness.subscribe_topic("spidermesh/status", DiagnosticArray)
    harness.play_frames(until=lambda: len(statuses) > 60)
    missing = ["problem_tf_missing" in get_status_values(s.status[0]) for s in statuses]
    assert sum(missing) < 0.2 * len(missing)
    timer.cancel()
    harness.play_frames(until=lambda: "problem_tf_missing" in harness.report)
