"""The node's scan, objects and clouds, over real DDS."""

import time

import numpy as np
import pytest
from node_helpers import require_package, subscribe_modes
from sensor_msgs.msg import CameraInfo, LaserScan, PointCloud2
from visualization_msgs.msg import MarkerArray
from world import (
    LENS,
    create_board_points,
    create_point_cloud,
    create_surroundings,
    read_added_field,
)

from devtools.node_harness import BEST_EFFORT, create_header
from devtools.samples import render_frame
from spidermesh_ros.classes import STREET, get_class_names
from spidermesh_ros.geometry.point_cloud import POINT, Cloud
from spidermesh_ros.pipeline.geometry_messages import create_cloud_message
from spidermesh_ros.ros.messages import create_latched_qos, create_message
from spidermesh_ros.sensors.decoding import decode_raw
from spidermesh_ros.sensors.frames import get_stamp_nanoseconds
from spidermesh_ros.synthetic.canvas import CAMERA_MATRIX, CAMERA_POSE


def create_street_sender(harness):
    """Return a function that sends one frame of a static street, with its camera_info."""
    harness.connect_cameras()
    harness.create_camera("info", "rgb/camera_info", message_type=CameraInfo)
    rgb, thermal, _ = render_frame(0, (480, 640))

    def send_frame(stamp=None, **replacements):
        harness.cameras["info"].publish(CameraInfo(height=480, width=640, k=CAMERA_MATRIX))
        harness.send_images({"rgb": rgb, "thermal": thermal} | replacements, stamp)

    return send_frame


def compute_street_geometry(segmenter):
    result = segmenter(*render_frame(0, (480, 640))[:2])
    surroundings = create_surroundings(drivable_classes=("unlabeled",))
    return surroundings.frame(result, get_class_names(STREET), 0, "rgb_optical", LENS)


def test_geometry_outputs_match_library_results(harness, segmenter):
    scans = harness.subscribe_topic("spidermesh/scan", LaserScan)
    markers = harness.subscribe_topic("spidermesh/markers", MarkerArray, keep=lambda m: m.markers)
    tracks = harness.subscribe_topic("spidermesh/tracks", PointCloud2)
    lidar_clouds = harness.subscribe_topic("spidermesh/lidar/points", PointCloud2)
    clouds = harness.subscribe_topic("spidermesh/points", PointCloud2)
    labels, modes = harness.subscribe_topic("spidermesh/labels"), subscribe_modes(harness)
    send_frame, expected = create_street_sender(harness), compute_street_geometry(segmenter)
    harness.start_node(
        base={"device": "cpu"}, drivable_classes="[unlabeled]", steady=False, timeout=1
    )

    def list_problems():
        return [text for key, text in harness.report.items() if key.startswith("problem_")]

    harness.repeat_until(
        send_frame,
        lambda: labels and len(list_problems()) == 1 and "camera_pose" in list_problems()[0],
    )
    assert "six numbers" in harness.set_parameter("camera_pose", [1.0, 2.0]).reason
    assert harness.set_parameter("camera_pose", list(CAMERA_POSE)).successful
    harness.repeat_until(send_frame, lambda: scans and modes[-1] == "fused" and not list_problems())
    count = len(scans)
    harness.repeat_until(send_frame, lambda: len(scans) > count + 2)
    assert scans[-1].header.frame_id == "base_link"
    np.testing.assert_array_equal(scans[-1].ranges, expected.scan().ranges)
    positions = [found.box_3d.position[0] for found in expected.objects().objects if found.box_3d]
    assert [m.pose.position.x for m in markers[-1] if m.type == m.CUBE] == positions != []
    assert (tracks[-1].header.frame_id, tracks[-1].width) == ("base_link", len(positions))

    harness.create_camera("depth")
    harness.create_camera("lidar", "lidar/points", BEST_EFFORT, PointCloud2)
    points = create_board_points(6, 0, width=8, step=0.1).astype("f4")
    cloud = Cloud(**vars(create_point_cloud(points)))._replace(data=points.ravel().view("u1"))

    def send_sweep():
        send_frame(stamp := time.time())
        harness.cameras["lidar"].publish(
            create_cloud_message(create_message, create_header(stamp, "base_link"), cloud)
        )

    harness.repeat_until(send_sweep, lambda: lidar_clouds)
    np.testing.assert_array_equal(
        read_added_field(lidar_clouds[0]), read_added_field(expected.label_cloud(cloud))
    )

    assert harness.set_parameter("organised_points", True).successful
    count = len(labels)
    harness.repeat_until(send_frame, lambda: len(labels) > count + 5)
    harness.send_images(
        {"depth": np.full((480, 640), 2000, np.uint16)},
        get_stamp_nanoseconds(labels[-2].header) / 1e9,
    )
    late = labels[-2]
    harness.wait_until(lambda: clouds)
    assert (clouds[0].header, clouds[0].height) == (late.header, 480)
    np.testing.assert_array_equal(
        np.frombuffer(clouds[0].data, POINT)["label"], decode_raw(late).ravel()
    )

    harness.repeat_until(lambda: send_frame(rgb=None), lambda: modes[-1] == "thermal_only")
    count = len(scans)
    harness.repeat_until(lambda: send_frame(rgb=None), lambda: len(scans) > count + 2)


@require_package("tf2_msgs")
@require_package("vision_msgs")
def test_detections_use_tf_and_inputs_are_subscribed_lazily(harness, segmenter):
    from geometry_msgs.msg import Quaternion, TransformStamped
    from tf2_msgs.msg import TFMessage
    from vision_msgs.msg import Detection2DArray, Detection3DArray

    static_link = TransformStamped(header=create_header(0, "mast"), child_frame_id="rgb_optical")
    static_link.transform.rotation = Quaternion(x=-0.5, y=0.5, z=-0.5, w=0.5)
    harness.node.create_publisher(TFMessage, "/tf_static", create_latched_qos()).publish(
        TFMessage(transforms=[static_link])
    )
    harness.create_camera("tf", "/tf", message_type=TFMessage)
    send_frame, modes = create_street_sender(harness), subscribe_modes(harness)
    harness.start_node(base={"device": "cpu"}, timeout=1)

    def send_with_tf():
        link = TransformStamped(
            header=create_header(time.time(), "base_link"), child_frame_id="mast"
        )
        link.transform.translation.z = 1.3
        harness.cameras["tf"].publish(TFMessage(transforms=[link]))
        send_frame()

    harness.repeat_until(send_with_tf, lambda: modes[-3:] == ["fused"] * 3)
    assert not any(harness.cameras[name].get_subscription_count() for name in ("tf", "info"))
    detections_2d = harness.subscribe_topic(
        "spidermesh/detections", Detection2DArray, keep=lambda m: m.detections
    )
    detections_3d = harness.subscribe_topic(
        "spidermesh/detections_3d", Detection3DArray, keep=lambda m: m.detections
    )
    harness.repeat_until(
        send_with_tf, lambda: len(detections_2d) > 2 and detections_3d and detections_3d[-1]
    )
    count = len(detections_2d)
    harness.repeat_until(send_with_tf, lambda: len(detections_2d) > count + 2)
    expected = compute_street_geometry(segmenter).objects().objects
    assert [(d.results[0].hypothesis.class_id, d.bbox.size_x) for d in detections_2d[-1]] == [
        (found.category, found.box.width) for found in expected
    ]
    distances = [found.box_3d.position[0] for found in expected if found.box_3d]
    assert [d.bbox.center.position.x for d in detections_3d[-1]] == pytest.approx(
        distances, rel=1e-3
    )


@require_package("vision_msgs")
def test_label_info_is_latched(harness):
    from vision_msgs.msg import LabelInfo

    harness.start_node()
    infos = harness.subscribe_topic("spidermesh/label_info", LabelInfo, create_latched_qos())
    harness.wait_until(lambda: infos)
    assert (infos[0].class_map[2].class_id, infos[0].class_map[2].class_name) == (2, "person")
