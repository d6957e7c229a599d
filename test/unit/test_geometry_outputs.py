"""The geometry stage that the node and `bag segment` share."""

from collections import defaultdict

import numpy as np
import pytest
from world import (
    CAR,
    FRAME_PERIOD_NS,
    PERSON,
    create_board_points,
    create_header,
    create_point_cloud,
    create_result,
    create_road_labels,
    draw_board,
    read_added_field,
)

from devtools.bags import RGB, START, THERMAL, read_bag, write_bag
from devtools.samples import create_raw_message, render_frame
from spidermesh_ros.bags.reader import get_message_typestore
from spidermesh_ros.bags.writer import create_message
from spidermesh_ros.cli.main import run_command
from spidermesh_ros.errors import UserError
from spidermesh_ros.geometry.point_cloud import POINT, Cloud
from spidermesh_ros.pipeline.geometry_messages import create_cloud_message
from spidermesh_ros.pipeline.geometry_stage import TOPICS, GeometryInput, GeometryStage
from spidermesh_ros.pipeline.messages import create_header_message
from spidermesh_ros.settings import Settings
from spidermesh_ros.synthetic.canvas import CAMERA_MATRIX, CAMERA_POSE, CLASS_NAMES

MILLISECOND = 10**6
COLORS = np.full((256, 3), 51, np.uint8)


def create_camera_info(**changes):
    fields = {"width": 640, "height": 480, "k": np.array(CAMERA_MATRIX)} | changes
    return create_message("sensor_msgs/CameraInfo", **fields)


class Robot:
    def __init__(self, topics=TOPICS, info=True, rgb=RGB, **settings):
        self.published = defaultdict(list)
        self.stage = GeometryStage(create_message, self._receive_message, rgb)
        self.stage.configure_outputs(Settings(**{"camera_pose": CAMERA_POSE} | settings), topics)
        self.stage.add_input("camera_info", create_camera_info() if info is True else info)

    def _receive_message(self, topic, message):
        store, type_name = get_message_typestore(), message.__msgtype__
        assert type_name.replace("/msg/", "/") == TOPICS[topic]
        self.published[topic].append(
            store.deserialize_cdr(store.serialize_cdr(message, type_name), type_name)
        )

    def add_result(self, stamp, labels=None, names=CLASS_NAMES):
        labels = create_road_labels() if labels is None else labels
        result = create_result(labels)
        self.stage.add_input("result", GeometryInput(result, names, COLORS, stamp, "camera"))

    def add_depth(self, stamp, metres):
        image = create_raw_message(np.full((480, 640), 1000 * metres, np.uint16))
        image.header = create_header("camera", stamp)
        self.stage.add_input("depth", image)

    def add_lidar(self, stamp, points):
        self.stage.add_input("lidar", create_lidar_cloud(points, stamp))

    @property
    def problems(self):
        return [problem.format_text() for problem in self.stage.problems]


def create_lidar_cloud(points, stamp, frame_id="base_link"):
    cloud = Cloud(**vars(create_point_cloud(points)))._replace(
        data=points.astype("f4").ravel().view("u1")
    )
    return create_cloud_message(
        create_message, create_header_message(create_message, stamp, frame_id), cloud
    )


def test_person_appears_in_every_message_and_is_cleared_in_next_frame():
    robot = Robot(base_frame="base")
    robot.add_result(FRAME_PERIOD_NS, draw_board(create_road_labels(), PERSON, 7, 1))
    robot.add_result(2 * FRAME_PERIOD_NS)
    scan = robot.published["scan"][0]
    assert (scan.header.frame_id, scan.header.stamp.nanosec) == ("base", FRAME_PERIOD_NS)
    bearing = round((np.arctan2(1, 7) - scan.angle_min) / scan.angle_increment)
    assert scan.ranges[bearing] == pytest.approx(7.07, abs=0.15)

    (detection_2d,), (detection_3d,) = (
        robot.published[t][0].detections for t in ("detections", "detections_3d")
    )
    assert (detection_2d.header.frame_id, detection_3d.header.frame_id) == ("camera", "base")
    box, centre = detection_2d.bbox, detection_3d.bbox.center.position
    box_values = box.center.position.x, box.center.position.y, box.size_x, box.size_y
    assert box_values == (240.5, 264.5, 41, 137)
    assert (centre.x, centre.y, centre.z) == pytest.approx((7, 1, 0.85), abs=0.1)
    for detection in detection_2d, detection_3d:
        hypothesis = detection.results[0].hypothesis
        assert (detection.id, hypothesis.class_id) == ("1", "person")
        assert hypothesis.score == pytest.approx(0.8)

    tracks, empty = robot.published["tracks"]
    assert (tracks.header.frame_id, tracks.width, empty.width) == ("base", 1, 0)
    point = {
        field.name: np.frombuffer(tracks.data, {6: "u4", 7: "f4"}[field.datatype], 1, field.offset)
        for field in tracks.fields
    }
    assert list(point) == ["x", "y", "z", "vx", "vy", "id", "label", "score"]
    expected = 7, 1, 0.85, 0, 0, 1, PERSON, 0.8
    assert np.concatenate(list(point.values())) == pytest.approx(expected, abs=0.1)

    first, second = (message.markers for message in robot.published["markers"])
    clear, cube, caption = first
    assert (clear.action, cube.type) == (clear.DELETEALL, cube.CUBE)
    assert (cube.pose, cube.scale, caption.text) == (
        detection_3d.bbox.center,
        detection_3d.bbox.size,
        "person 1",
    )
    assert [marker.action for marker in second] == [clear.DELETEALL]
    assert robot.problems == []


@pytest.mark.parametrize("sensor", ["lidar", "depth"])
def test_objects_use_sensor_range_only_with_matching_stamp(sensor):
    robot = Robot(["detections_3d"])
    if sensor == "lidar":
        robot.add_lidar(FRAME_PERIOD_NS, create_board_points(6, 0))
    else:
        robot.add_depth(FRAME_PERIOD_NS, 6)
    for stamp in FRAME_PERIOD_NS, 9 * FRAME_PERIOD_NS:
        robot.add_result(stamp, draw_board(create_road_labels(), PERSON, 7, 0))
    distances = [m.detections[0].bbox.center.position.x for m in robot.published["detections_3d"]]
    assert distances == pytest.approx([6, 7], abs=0.1)
    assert list(robot.published) == ["detections_3d"]


def test_cloud_waits_for_nearest_frame():
    robot, points = Robot(["lidar/points"]), create_board_points(7, 0, 0.3)
    robot.add_result(FRAME_PERIOD_NS, draw_board(create_road_labels(), PERSON, 7, 0))
    robot.add_lidar(180 * MILLISECOND, points)
    assert not robot.published
    robot.add_result(2 * FRAME_PERIOD_NS, draw_board(create_road_labels(), CAR, 7, 0))
    robot.add_lidar(120 * MILLISECOND, points)
    early, late = robot.published["lidar/points"]
    assert (set(read_added_field(early)), set(read_added_field(late))) == ({CAR}, {PERSON})
    assert (late.header.frame_id, late.header.stamp.nanosec) == ("base_link", 120 * MILLISECOND)


@pytest.mark.parametrize("late", [0, 1, 3])
@pytest.mark.parametrize("skew", [0, -8, 8])
def test_points_use_matching_depth_image_at_any_delay(late, skew):
    robot, lost = Robot(["points"], organised_points=True), 5
    for number in range(1, 8 + late):
        if number < 8:
            robot.add_result(number * 33 * MILLISECOND)
        if (own := number - late) > 0 and own != lost:
            robot.add_depth((own * 33 + skew) * MILLISECOND, own)
    clouds = robot.published["points"]
    frames = [cloud.header.stamp.nanosec / (33 * MILLISECOND) for cloud in clouds]
    assert frames == [1, 2, 3, 4, 6, 7]
    assert [cloud.data.view(POINT)["z"][0] for cloud in clouds] == pytest.approx(frames)
    assert (clouds[0].height, clouds[0].width) == (480, 640)


@pytest.mark.parametrize(
    ("changes", "names", "fragment"),
    [
        ({"camera_pose": ()}, CLASS_NAMES, "set camera_pose"),
        ({"info": None}, CLASS_NAMES, "rgb/camera_info"),
        ({"info": create_camera_info(k=np.zeros(9))}, CLASS_NAMES, "calibrated"),
        ({"info": create_camera_info(width=320)}, CLASS_NAMES, "320x480"),
        ({"camera_pose": (0, 0, 1.3, 0, -1, 0)}, CLASS_NAMES, "above the horizon"),
        ({}, CLASS_NAMES[:9], "set drivable_classes"),
    ],
)
def test_each_cause_gives_one_problem_and_2d_boxes_remain(changes, names, fragment):
    robot = Robot(**changes)
    robot.add_result(FRAME_PERIOD_NS, draw_board(create_road_labels(), PERSON, 7, 1), names)
    (problem,) = robot.problems
    assert fragment in problem
    assert not robot.published["scan"]
    assert len(robot.published["detections"][0].detections) == 1


def test_sensor_clock_problem_expires_when_sensor_stops():
    robot = Robot(["lidar/points", "points"])
    for number in range(12):
        robot.add_lidar((36_000 + number) * FRAME_PERIOD_NS, create_board_points(7, 0))
        robot.add_result(number * FRAME_PERIOD_NS)
    (problem,) = robot.problems
    assert "no lidar stamp" in problem
    for number in range(12, 42):
        robot.add_result(number * FRAME_PERIOD_NS)
    assert (robot.problems, robot.published) == ([], {})


def test_rectified_image_is_not_undistorted_again():
    info = create_camera_info(d=np.array([-0.3, 0, 0, 0, 0]))
    scans = []
    for robot in Robot(), Robot(info=info, rgb="/camera/image_rect_color"), Robot(info=info):
        robot.add_result(FRAME_PERIOD_NS, draw_board(create_road_labels(), PERSON, 7, 3))
        scans.append(np.nanmin(robot.published["scan"][0].ranges))
    assert scans[0] == scans[1] != scans[2]


def test_list_settings_accept_strings():
    settings = Settings(camera_pose="[0, 0 1.3,0,0,0]", drivable_classes="road, bike lane")
    assert (settings.camera_pose, settings.drivable_classes) == (CAMERA_POSE, ("road", "bike lane"))
    for pose in "0,0,1", "0,0,nan,0,0,0", "high", 3:
        with pytest.raises(UserError, match="camera_pose"):
            Settings.validate_values({"camera_pose": pose}, "option")


def create_tf_message(parent, child, stamp, z, rotation=(0, 0, 0, 1)):
    link = create_message("geometry_msgs/TransformStamped", child_frame_id=child)
    link.header = create_header_message(create_message, stamp, parent)
    link.transform.translation.z = z
    link.transform.rotation = get_message_typestore().types["geometry_msgs/msg/Quaternion"](
        *rotation
    )
    return create_message("tf2_msgs/TFMessage", transforms=[link])


def generate_recording():
    lens = {"width": 640, "height": 480, "distortion_model": "", "k": CAMERA_MATRIX, "d": []}
    for number in range(3):
        time, stamp = START + number / 8, START * 10**9 + number * 125 * MILLISECOND
        rgb, thermal, _ = render_frame(number, (480, 640))
        yield RGB, time, rgb
        yield THERMAL, time, thermal
        yield "/camera/camera_info", time + 0.01, lens
        yield "/tf", time + 0.01, create_tf_message("base_link", "mast", stamp, 1.0)
        yield "/velodyne", time + 0.02, create_lidar_cloud(create_board_points(3, 0), stamp, "mast")
        yield "/depth/image", time + 0.11, np.full((480, 640), 2000 + number, np.uint16), time
    yield (
        "/tf_static",
        time + 0.12,
        create_tf_message("mast", "camera", 0, 0.3, (-0.5, 0.5, -0.5, 0.5)),
    )


@pytest.mark.parametrize("storage", ["mcap", "sqlite3"])
def test_bag_tf_gives_same_scan_as_camera_pose(storage, tmp_path, cli):
    bag = write_bag(tmp_path / "in", generate_recording(), storage)
    common = "bag", "segment", bag, "--drivable-classes", "unlabeled", "--input-size", 96, 128
    all_outputs = ",".join(topic.replace("/", "_") for topic in TOPICS)
    cli(*common, "--outputs", all_outputs, "--out", tmp_path / "tf")
    cli(*common, "--outputs=scan", "--camera-pose=0,0,1.3,0,0,0", "--out", tmp_path / "pose")
    by_tf, by_pose = read_bag(tmp_path / "tf"), read_bag(tmp_path / "pose")
    assert {len(by_tf[f"/spidermesh/{topic}"]) for topic in TOPICS} == {3}
    for tf_scan, pose_scan in zip(
        by_tf["/spidermesh/scan"], by_pose["/spidermesh/scan"], strict=True
    ):
        np.testing.assert_allclose(tf_scan.ranges, pose_scan.ranges, rtol=0.02)
    depths = [cloud.data.view(POINT)["z"][0] for cloud in by_tf["/spidermesh/points"]]
    assert depths == pytest.approx([2, 2.001, 2.002])
    assert read_added_field(by_tf["/spidermesh/lidar/points"][0]).min() < 9


def test_missing_bag_input_suggests_option(tmp_path, cli_error):
    bag = write_bag(tmp_path / "in", (r for r in generate_recording() if r[0] in (RGB, THERMAL)))
    command = "bag", "segment", bag, "--input-size", 96, 128, "--out", tmp_path / "out"
    assert "--lidar TOPIC" in cli_error(*command, "--outputs=lidar_points")
    assert "no depth on /d;" in cli_error(*command, "--outputs=markers", "--depth=/d")


def test_bag_status_and_warning_report_missing_camera_info(tmp_path, capfd):
    bag = write_bag(tmp_path / "in", (r for r in generate_recording() if r[0] in (RGB, THERMAL)))
    options = "--input-size", 96, 128, "--outputs=scan", "--out", tmp_path / "out"
    assert run_command([str(part) for part in ("bag", "segment", bag, *options)]) == 0
    assert "--camera-info TOPIC" in capfd.readouterr().err
    status = read_bag(tmp_path / "out")["/spidermesh/status"][-1].status[0]
    assert (status.level, status.values[-1].key) == (status.WARN, "problem_scan")


def test_bag_waits_for_tf_and_status_is_of_its_own_frame(tmp_path):
    def generate_records():
        yield from (
            r for r in generate_recording() if r[0] in ("/camera/camera_info", "/tf_static")
        )
        for number, time in enumerate([0, 0.25, 0.5, 1.0]):
            yield RGB, START + 1 + time, render_frame(number, (480, 640)).rgb
        for time in 1, 1.5:
            message = create_tf_message("base_link", "mast", round((START + time) * 1e9), 1.0)
            yield "/tf", START + time + 0.05, message

    bag = write_bag(tmp_path / "in", sorted(generate_records(), key=lambda record: record[1]))
    options = "--input-size", 96, 128, "--outputs=scan", "--thermal=none", "--out", tmp_path / "out"
    assert run_command([str(part) for part in ("bag", "segment", bag, *options)]) == 0
    outputs = read_bag(tmp_path / "out")
    assert len(outputs["/spidermesh/scan"]) == 3
    lacks_pose = [
        any("no pose" in pair.value for pair in message.status[0].values)
        for message in outputs["/spidermesh/status"]
    ]
    assert lacks_pose == [False, False, False, True]
