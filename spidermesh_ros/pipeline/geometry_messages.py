"""Builders of scan and cloud messages, for rclpy's types and for those of rosbags."""

from typing import Any

from spidermesh_ros.geometry.point_cloud import Cloud
from spidermesh_ros.geometry.scan import Scan
from spidermesh_ros.pipeline.messages import MessageFactory


def create_scan_message(create: MessageFactory, header: Any, scan: Scan) -> Any:
    """Return a LaserScan."""
    return create("sensor_msgs/LaserScan", header=header, **scan._asdict())


def create_cloud_message(create: MessageFactory, header: Any, cloud: Cloud) -> Any:
    """Return a PointCloud2 with `header` instead of the cloud's own."""
    fields = [create("sensor_msgs/PointField", **field._asdict()) for field in cloud.fields]
    cloud = cloud._replace(header=header, fields=fields)
    return create("sensor_msgs/PointCloud2", **cloud._asdict())
