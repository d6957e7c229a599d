"""Calibration, TF, lidar and depth as real drivers publish them."""

import struct
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from test_geometry_outputs import COLORS, MILLISECOND, Robot, create_camera_info
from world import (
    FRAME_PERIOD_NS,
    MATRIX,
    PERSON,
    create_board_points,
    create_frame,
    create_header,
    create_point_cloud,
    create_result,
    create_road_labels,
    create_surroundings,
    create_transform,
    draw_board,
    get_range,
)

from spidermesh_ros.bags.sensor_topics import SensorTopics
from spidermesh_ros.errors import UserError
from spidermesh_ros.geometry.point_cloud import convert_depth_to_metres
from spidermesh_ros.geometry.transforms import TransformTree
from spidermesh_ros.pipeline.geometry_stage import GeometryInput
from spidermesh_ros.sensors.decoding import decode_depth
from spidermesh_ros.sensors.lens import Lens
from spidermesh_ros.synthetic.canvas import CLASS_NAMES

SECOND = 10**9
OPTICAL = -0.5, 0.5, -0.5, 0.5
TF, CLOUD, IMAGE = (
    "tf2_msgs/msg/TFMessage",
    "sensor_msgs/msg/PointCloud2",
    "sensor_msgs/msg/Image",
)


def get_problem_keys(robot):
    return [problem.key for problem in robot.stage.problems]


def add_odometry(tree, stamp, x=0.0):
    tree.add_transforms([create_transform("odom", "base_link", (x, 0, 0), stamp=stamp)])


def get_odometry(tree, stamp):
    return tree.lookup_transform("odom", "base_link", stamp).translation[0]


@pytest.mark.parametrize("topic", ["scan", "collision_scan"])
def test_scans_end_at_lidar_obstacle_that_labels_miss(topic):
    robot = Robot([topic])
    x, y = np.mgrid[3:6:0.1, -2:2:0.05].reshape(2, -1)
    robot.add_lidar(SECOND, np.vstack([np.c_[x, y, 0 * x], create_board_points(6, 0, 1)]))
    robot.add_result(SECOND)
    (scan,) = robot.published[topic]
    bearing = round(-scan.angle_min / scan.angle_increment)
    assert scan.ranges[bearing] == pytest.approx(6, abs=0.2)


@pytest.mark.parametrize("topic", ["scan", "markers"])
@pytest.mark.parametrize("name", ["lidar", "depth", "tf"])
def test_input_in_use_is_named_in_exactly_the_frames_that_lack_it(name, topic):
    robot = Robot([topic])
    add_input = {
        "lidar": lambda stamp: robot.add_lidar(stamp, create_board_points(6, 0)),
        "depth": lambda stamp: robot.add_depth(stamp, 6),
        "tf": lambda stamp: add_odometry(robot.stage.transforms, stamp),
    }[name]
    keys = []
    for index, is_live in enumerate([False, True, False, False, True], 1):
        if is_live:
            add_input(index * SECOND)
        robot.add_result(index * SECOND)
        keys.append(get_problem_keys(robot))
    assert keys == [[], [], [f"{name}_missing"], [f"{name}_missing"], []]


def test_lidar_clock_offset_is_named_with_driver_settings():
    robot = Robot(["scan"])
    robot.add_lidar(40 * SECOND, create_board_points(6, 0))
    robot.add_result(1040 * SECOND)
    (problem,) = robot.problems
    assert all(s in problem for s in ("-1000.00 s", "TIME_FROM_ROS_TIME", "use_timestamp_type"))


def scale_matrix(x, y):
    return {"info": create_camera_info(k=(np.diag([x, y, 1]) @ MATRIX).ravel())}


@pytest.mark.parametrize(
    ("changes", "fragment"),
    [
        (scale_matrix(0.5, 0.5), "principal point (160, 114)"),
        (scale_matrix(1.5, 1.5), "principal point (480, 342)"),
        (scale_matrix(1, 0.75), "focal lengths (560, 420)"),
        (scale_matrix(3, 3), "outside the 640x480 image"),
        (scale_matrix(1 / 640, 1 / 480), "give pixels"),
        ({"info": create_camera_info(d=np.full(5, np.nan))}, "distortion coefficients"),
        ({"info": create_camera_info(r=np.ones(9))}, "not a rotation"),
        ({"camera_pose": (0, 0, 1.3, 0, 6, 0)}, "not degrees"),
        ({"camera_pose": (0, 0, 1.3, 0, 0, 90)}, "not degrees"),
        ({"camera_pose": (0, 0, 130, 0, 0, 0)}, "give metres"),
    ],
)
def test_implausible_calibration_or_pose_is_named_once(changes, fragment):
    robot = Robot(**changes)
    robot.add_result(SECOND)
    (problem,) = robot.problems
    assert fragment in problem


@pytest.mark.parametrize(("scale", "has_scan"), [(0.5, False), (1.5, False), (1.2, True)])
def test_intrinsics_of_other_resolution_give_no_scan(scale, has_scan):
    robot = Robot(**scale_matrix(scale, scale))
    robot.add_result(SECOND)
    assert bool(robot.published["scan"]) == has_scan


def test_body_frame_is_not_taken_for_optical_frame():
    robot = Robot(camera_pose=())
    link = create_transform("base_link", "camera", (0, 0, 1.3))
    robot.stage.transforms.add_transforms([link], static=True)
    robot.add_result(SECOND)
    (problem,) = robot.problems
    assert "not an optical frame" in problem


@pytest.mark.parametrize("is_rectified", [False, True])
def test_stereo_camera_projects_as_opencv_over_whole_image(is_rectified):
    rotation = cv2.Rodrigues(np.array([0.02, -0.03, 0.01]))[0]
    distortion = np.array([-0.28, 0.09, 0.004, -0.003, 0])
    projection = np.array([[500, 0, 330, -500 * 0.3], [0, 500, 235, 0], [0, 0, 1, 0]])
    info = create_camera_info(d=distortion, r=rotation.ravel(), p=projection.ravel())
    pixels = np.mgrid[2:640:53, 2:480:53].reshape(2, -1).T.astype(float)
    rectified = pixels
    if not is_rectified:
        rectified = cv2.undistortPoints(pixels[:, None], MATRIX, distortion)[:, 0]
        rays = np.c_[rectified, np.ones(len(pixels))]
        pixels = cv2.projectPoints(rays, np.zeros(3), np.zeros(3), MATRIX, distortion)[0][:, 0]
        rays = rays @ (projection[:, :3] @ rotation).T
        rectified = rays[:, :2] / rays[:, 2:]
    scaled = 4 * np.c_[rectified, np.ones(len(pixels))] - projection[:, 3]
    points = np.linalg.solve(projection[:, :3], scaled.T)
    frame = create_frame(create_road_labels(), lens=Lens.from_camera_info(info, is_rectified))
    indices, samples = frame.inputs.project_cloud(create_point_cloud(points.T, "camera"))
    assert len(indices) == len(pixels)
    assert np.abs(np.c_[samples.columns, samples.rows] - pixels).max() < 0.6


@pytest.mark.parametrize(
    ("frame_id", "column", "expected"),
    [
        ("left_optical", (-56, 0, 0), (0.1, 0, 0)),
        ("right_stereo_left_optical", (0, -56, 0), (0, 0.1, 0)),
        ("zed_right_camera_optical_frame", (-56, 0, 0), (0, 0, 0)),
        ("camera_color_optical_frame", (-25, -0.1, -0.6), (0, 0, 0)),
    ],
)
def test_baseline_applies_only_in_other_cameras_frame(frame_id, column, expected):
    info = create_camera_info(p=np.c_[MATRIX, column].ravel())
    info.header = create_header(frame_id)
    assert Lens.from_camera_info(info).origin == pytest.approx(expected)


@pytest.mark.parametrize(
    ("topic", "rectification", "is_rectified"),
    [
        ("/camera/image_color_rect", "auto", True),
        ("/zed/rgb/color/rect/image", "auto", True),
        ("/direct/image_corrected", "auto", False),
        ("/camera/image", "rectified", True),
        ("/camera/image_rect", "raw", False),
    ],
)
def test_rectification_follows_parameter_then_topic_name(topic, rectification, is_rectified):
    info = create_camera_info(d=np.array([-0.3, 0, 0, 0, 0]))
    robots = Robot(["scan"]), Robot(["scan"], info, topic, rectification=rectification)
    for robot in robots:
        robot.add_result(SECOND, draw_board(create_road_labels(), PERSON, 7, 3))
    expected, actual = (robot.published["scan"][0].ranges for robot in robots)
    assert np.array_equal(expected, actual, equal_nan=True) == is_rectified


@pytest.mark.parametrize("prefix", ["", "robot/", "robot_"])
@pytest.mark.parametrize("is_root", [False, True])
def test_ground_is_taken_from_base_footprint(prefix, is_root):
    base, footprint = f"{prefix}base_link", f"{prefix}base_footprint"
    link = (footprint, base, (0, 0, 0.3)) if is_root else (base, footprint, (0, 0, -0.3))
    links = [create_transform(*link), create_transform(base, "camera", (0, 0, 1), OPTICAL)]
    labels = draw_board(create_road_labels(), PERSON, 7, 0)
    for ground_z, expected in (0, 7), (-0.1, 7 * 1.1 / 1.3):
        surroundings = create_surroundings(camera_pose=(), base_frame=base, ground_z=ground_z)
        surroundings.transforms.add_transforms(links, static=True)
        scan = create_frame(labels, surroundings).scan()
        assert get_range(scan) == pytest.approx(expected, abs=0.2)


def test_localization_jump_does_not_move_cloud():
    surroundings = create_surroundings()
    for index in 1, 2:
        stamp = index * FRAME_PERIOD_NS
        add_odometry(surroundings.transforms, stamp, index)
        jump = create_transform("map", "odom", (0, 5 * index, 0), stamp=stamp)
        surroundings.transforms.add_transforms([jump])
    frame = create_frame(create_road_labels(), surroundings, 2 * FRAME_PERIOD_NS).inputs
    cloud = create_point_cloud(np.ones((1, 3)), "base_link")
    pose = frame.camera_pose @ frame.read_cloud(cloud)[1]
    assert pose.translation == pytest.approx((-1, 0, 0))


def test_clock_reset_discards_poses_of_previous_run():
    tree = TransformTree()
    for stamp in range(SECOND, 5 * SECOND, FRAME_PERIOD_NS):
        add_odometry(tree, stamp, 100)
    for stamp in 2050, 2150, 2250:
        add_odometry(tree, stamp * MILLISECOND, 1)
        assert get_odometry(tree, (stamp + 50) * MILLISECOND) == 1
    with pytest.raises(UserError, match="another time"):
        get_odometry(tree, 4 * SECOND)


@pytest.mark.parametrize("stamps", [[0], [0, 0], [99 * SECOND], [SECOND]])
def test_unstamped_or_late_transform_keeps_history(stamps):
    tree = TransformTree()
    for second in 100, 101:
        add_odometry(tree, second * SECOND, second)
    for stamp in stamps:
        add_odometry(tree, stamp)
    assert get_odometry(tree, 100_500 * MILLISECOND) == 100.5
    add_odometry(tree, 102 * SECOND, 102)
    assert get_odometry(tree, 100_500 * MILLISECOND) == 100.5


def test_only_live_transform_below_fixed_frame_is_pending():
    stage, result = Robot(["scan"]).stage, create_result(create_road_labels())
    stage.transforms.add_transforms([create_transform("map", "odom", stamp=SECOND // 2)])
    add_odometry(stage.transforms, SECOND)
    pending = [
        stage.is_transform_pending(GeometryInput(result, CLASS_NAMES, COLORS, stamp, "camera"))
        for stamp in (SECOND, 3 * SECOND // 2, 3 * SECOND)
    ]
    assert pending == [False, True, False]


@pytest.mark.parametrize("scale", [1, 1000])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_float_depth_unit_is_detected_despite_far_sky(scale, dtype):
    metres = np.r_[np.full(80, 1000), np.linspace(0.4, 9, 20), np.nan].astype(dtype)
    np.testing.assert_allclose(convert_depth_to_metres(metres * scale), metres, 1e-5)


def test_compressed_depth_is_decoded():
    def create_message(encoding, values):
        data = struct.pack("<iff", 0, 10100, -1009) + cv2.imencode(".png", values)[1].tobytes()
        return SimpleNamespace(format=encoding, data=data)

    values = np.array([[0, 1011, 4041]], np.uint16)
    assert (decode_depth(create_message("16UC1; compressedDepth png", values)) == values).all()
    message = create_message("32FC1; compressedDepth", values)
    np.testing.assert_allclose(decode_depth(message), [[np.nan, 5, 2]])
    message.data = message.data[:8]
    with pytest.raises(UserError):
        decode_depth(message)
    with pytest.raises(UserError, match="format to png"):
        decode_depth(create_message("16UC1; compressedDepth rvl", values))


def test_both_clouds_have_same_label_type():
    robot = Robot(["points", "lidar/points"])
    robot.add_result(SECOND)
    robot.add_depth(SECOND, 6)
    robot.add_lidar(SECOND, create_board_points(6, 0))
    fields = [field for (cloud,) in robot.published.values() for field in cloud.fields]
    assert [field.datatype for field in fields if field.name == "label"] == [6, 6]


def resolve_topics(types, rgb="/robot1/camera/image", **named):
    bag = SimpleNamespace(path="bag", types=types)
    return set(SensorTopics(**named).resolve_topics(bag, rgb, ["scan"]))


def test_bag_uses_only_topics_of_cameras_robot(caplog):
    suffixes = {"tf": TF, "tf_static": TF, "points": CLOUD, "depth/image": IMAGE}
    types = {f"/robot{n}/{name}": suffixes[name] for n in (1, 10) for name in suffixes}
    assert resolve_topics(types | {"/tf": TF}) == {f"/robot1/{name}" for name in suffixes}
    assert resolve_topics(types, "/image", tf="/robot10/tf") == {f"/robot10/{s}" for s in suffixes}
    shared = {"/robot1/tf": TF, "/tf_static": TF}
    assert resolve_topics(shared) == set(shared)
    assert not caplog.text
    assert not resolve_topics(types, "/image")
    assert "--tf TOPIC" in caplog.text


@pytest.mark.parametrize(
    "topics",
    [
        ["/zed/zed_node/depth/depth_registered"],
        ["/camera/aligned_depth_to_color/image_raw/compressedDepth"],
        ["/depth/image", "/depth/image/compressedDepth"],
    ],
)
def test_bag_depth_topic_is_detected(topics):
    types = dict.fromkeys([*topics, "/camera/depth/image_rect_raw"], IMAGE)
    assert resolve_topics(types) == {topics[0]}


def test_bag_livox_custom_message_is_named(caplog):
    assert not resolve_topics({"/livox/lidar": "livox_ros_driver2/msg/CustomMsg"})
    assert "xfer_format to 0" in caplog.text
