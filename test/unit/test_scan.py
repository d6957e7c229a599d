"""The laser scan: range accuracy, unknown bearings, the blind zone and errors."""

import math

import numpy as np
import pytest
from world import (
    CAR,
    PERSON,
    ROAD,
    WALL,
    compute_true_ranges,
    create_frame,
    create_lens,
    create_road_labels,
    create_surroundings,
    create_transform,
    draw_board,
    get_range,
    reproject_labels,
)

from spidermesh_ros.classes import MFNET, get_class_names
from spidermesh_ros.errors import UserError
from spidermesh_ros.render.top_view import TopViewMarker, render_top_view
from spidermesh_ros.synthetic.canvas import CLASS_NAMES, LABEL_IDS
from spidermesh_ros.synthetic.scene import Street

CAMERAS = {
    "level": {},
    "pitched": {"pitch": 0.17},
    "rolled": {"pitch": -0.05, "roll": 0.1},
    "barrel": {"pitch": 0.1, "distortion": (-0.3, 0.1, 0.002, -0.001, 0.0)},
    "fisheye": {"model": "equidistant", "distortion": (-0.05, 0.01, 0.0, 0.0)},
}


def compute_range_errors(street, time, pitch=0.0, roll=0.0, **lens):
    """Return the relative range errors at cars and at other obstacles in view within 15 m."""
    labels = reproject_labels(street.render_full_labels(time), pitch, roll, **lens)
    surroundings = create_surroundings(camera_pose=(0, 0, 1.3, roll, pitch, 0), scan_max_range=16)
    scan = create_frame(labels, surroundings, lens=create_lens(**lens)).scan()
    truth, at_car = compute_true_ranges(street, time, scan.angles)
    assert not np.isfinite(scan.ranges[truth > 17]).any()
    evaluated = (truth <= 15) & (truth * np.cos(scan.angles) > 4) & (scan.ranges > 0)
    errors = np.abs(scan.ranges / truth - 1)
    return errors[evaluated & at_car], errors[evaluated & ~at_car]


@pytest.mark.parametrize("camera", CAMERAS)
def test_street_ranges_are_within_five_percent(camera):
    frames = [compute_range_errors(Street(0), time, **CAMERAS[camera]) for time in range(0, 21, 3)]
    cars, others = map(np.concatenate, zip(*frames, strict=True))
    assert len(others) > 300
    assert others.max() < 0.05
    # Where a wheel is occluded, the range is that of the body, at 20% of the camera's height.
    assert np.median(cars) < 0.02
    assert cars.max() < 1 / 3


def test_full_street_labels_differ_only_in_background():
    street = Street(2)
    plain, full = street.render_view(1.0).labels, street.render_full_labels(1.0)
    assert (np.where(full < len(MFNET), full, 0) == plain).all()
    assert CLASS_NAMES[9:] == ("road", "pavement", "building", "vegetation", "sky")
    assert (full[470, 300], full[0, 320]) == (9, 13)


@pytest.mark.parametrize("yaw", [0, 1.2, math.pi])
def test_bearings_and_ranges_are_relative_to_base_frame(yaw):
    surroundings = create_surroundings(camera_pose=(0.6, -0.2, 1.0, 0, 0, yaw), ground_z=-0.3)
    scan = create_frame(draw_board(create_road_labels(), PERSON, 6, 1), surroundings).scan()
    position = 0.6 - 0.2j + (6 + 1j) * np.exp(1j * yaw)
    bearing = yaw + np.angle(position * np.exp(-1j * yaw))
    assert get_range(scan, bearing) == pytest.approx(abs(position), rel=0.02)
    assert get_range(scan, yaw - 0.2) == np.inf


def test_tf_and_camera_pose_yield_same_scan():
    labels = draw_board(create_road_labels(), CAR, 9, -1)
    surroundings = create_surroundings(camera_pose=())
    optical = create_transform("base_link", "camera", (0, 0, 1.3), (-0.5, 0.5, -0.5, 0.5))
    surroundings.transforms.add_transforms([optical], static=True)
    np.testing.assert_allclose(
        create_frame(labels, surroundings).scan().ranges, create_frame(labels).scan().ranges
    )


def test_road_is_obstacle_when_only_pavement_is_drivable():
    labels = create_road_labels()
    labels[228 + 91 :] = LABEL_IDS["pavement"]  # up to 8 m
    assert get_range(create_frame(labels).scan()) == np.inf
    surroundings = create_surroundings(drivable_classes=("sidewalk",))
    assert get_range(create_frame(labels, surroundings).scan()) == pytest.approx(8, rel=0.02)


def test_ground_between_legs_is_not_free():
    labels = draw_board(draw_board(create_road_labels(), PERSON, 5, 0, 0.6), ROAD, 5, 0, 0.3, 0.9)
    labels[:229][labels[:229] == ROAD] = WALL
    assert get_range(create_frame(labels).scan()) == pytest.approx(5, rel=0.02)


def test_ground_under_clipped_car_is_not_free():
    labels = draw_board(draw_board(create_road_labels(), CAR, 6, 3.4, 1.8), ROAD, 6, 3.6, 1.6, 0.25)
    assert get_range(create_frame(labels).collision_scan(), 0.49) == pytest.approx(
        6 / math.cos(0.49), rel=0.02
    )


def test_unlabelled_bearings_are_unknown():
    labels = draw_board(create_road_labels(), PERSON, 6, 0)
    labels[:, :150] = labels[440:] = labels[:300, 450:] = 255  # as beside a narrow thermal camera
    scan = create_frame(labels).scan()
    assert np.isnan([get_range(scan, 0.4), get_range(scan, -0.35), *scan.ranges[[0, -1]]]).all()
    assert get_range(scan, 0.2) == np.inf
    assert get_range(scan) == pytest.approx(6, rel=0.02)
    assert np.isnan(create_frame(np.full_like(labels, 255)).scan().ranges).all()


def test_bearing_that_enters_view_at_long_range_is_unknown():
    scan = create_frame(
        create_road_labels(), create_surroundings(camera_pose=(2, 0, 1.3, 0, 0, 0))
    ).scan()
    assert get_range(scan, 0.3) == np.inf
    assert np.isnan(get_range(scan, 0.44))


@pytest.mark.parametrize(
    ("height", "pitch", "limit"),
    [(1.3, 0, 15), (0.3, 0, 0.3 / math.tan(math.radians(3))), (1.3, 0.7, 1.3 / math.tan(0.313))],
)
def test_range_max_is_limited_by_grazing_angle_or_field_of_view(height, pitch, limit):
    surroundings = create_surroundings(camera_pose=(0, 0, height, 0, pitch, 0))
    scan = create_frame(np.full((480, 640), ROAD, np.uint8), surroundings).scan()
    assert scan.range_max == pytest.approx(limit, rel=0.02)
    assert get_range(scan) == np.inf


def test_obstacle_nearer_than_visible_ground_is_too_close():
    frame = create_frame(np.full((480, 640), WALL, np.uint8))
    scan, collision = frame.scan(), frame.collision_scan()
    assert scan.range_min == pytest.approx(1.3 * 560 / 252, rel=0.02)
    assert np.isneginf(scan.ranges[~np.isnan(scan.ranges)]).all()
    assert collision.range_min == 0 < get_range(collision) < 0.1
    # Beside the robot's path, a surface that may be a verge does not stop the robot.
    assert get_range(collision, 0.4) == pytest.approx(scan.range_min / math.cos(0.4), rel=0.03)


@pytest.mark.parametrize("lateral_offset", [0, 0.9])
def test_person_in_blind_zone_is_too_close_and_touches_in_collision_scan(lateral_offset):
    frame = create_frame(draw_board(create_road_labels(), PERSON, 2, lateral_offset))
    bearing = math.atan2(lateral_offset, 2)
    assert get_range(frame.scan(), bearing) == -np.inf
    assert not np.isfinite(frame.scan().ranges).any()
    assert get_range(frame.collision_scan(), bearing) < 0.1


def test_distant_person_at_side_of_view_does_not_touch():
    surroundings = create_surroundings(camera_pose=(2, 0, 1.3, 0, 0, 0))
    frame = create_frame(draw_board(create_road_labels(), PERSON, 5, 2.8), surroundings)
    assert np.nanmin(frame.collision_scan().ranges) == pytest.approx(math.hypot(7, 2.55), rel=0.03)


def test_bearing_that_leaves_view_never_marks_but_warns_of_collision():
    labels = draw_board(create_road_labels(), PERSON, 5, 0)
    labels[:300, 250:390] = 255
    frame = create_frame(labels)
    assert np.isnan(get_range(frame.scan()))
    assert get_range(frame.collision_scan()) == pytest.approx(5, rel=0.02)


def test_scan_min_range_excludes_robot_body():
    labels = create_road_labels()
    labels[440:] = CAR
    assert get_range(create_frame(labels).scan()) == -np.inf
    assert get_range(create_frame(labels, create_surroundings(scan_min_range=3.6)).scan()) == np.inf


def test_small_obstacle_and_thin_pole_end_bearing_whatever_min_area():
    labels, surroundings = create_road_labels(), create_surroundings(min_area=1000)
    labels[400:405, 318:323] = labels[200:320, 400:403] = WALL
    scan = create_frame(labels, surroundings).scan()
    assert get_range(scan) == pytest.approx(1.3 * 560 / 177, rel=0.02)
    assert get_range(scan, -math.atan(81 / 560)) == pytest.approx(8.05, rel=0.02)


def test_misspelt_class_is_named():
    settings = {"drivable_classes": ("road", "pavment"), "object_classes": ("persn",)}
    frame = create_frame(create_road_labels(), create_surroundings(**settings))
    assert get_range(frame.scan()) == np.inf
    assert "no class pavment; set drivable_classes" in str(frame.scan_errors[0])
    assert "no class persn; set object_classes" in frame.objects().errors[0]


@pytest.mark.parametrize(
    ("settings", "frame", "message"),
    [
        ({"camera_pose": ()}, {}, "'camera' to 'base_link'.*set camera_pose"),
        ({"camera_pose": (0, 0, 1)}, {}, "six numbers"),
        ({"camera_pose": (0, 0, 1.3, 0, -0.6, 0)}, {}, "above the horizon.*positive pitch"),
        ({"camera_pose": (0,) * 6}, {}, "ground_z"),
        ({"scan_min_range": 20}, {}, "below scan_max_range"),
        ({}, {"lens": None}, "rgb/camera_info"),
        ({}, {"lens": create_lens(size=(720, 1280))}, "1280x720.*640x480"),
        ({}, {"names": get_class_names(MFNET)}, "set drivable_classes from unlabeled, car"),
    ],
)
def test_configuration_error_states_fix(settings, frame, message):
    with pytest.raises(UserError, match=message):
        create_frame(create_road_labels(), create_surroundings(**settings), **frame).scan()


def test_top_view_draws_positive_y_on_left():
    scan = create_frame(draw_board(create_road_labels(), PERSON, 7, 2)).scan()
    image = render_top_view(scan, [TopViewMarker(7, 2, 0.5, (1, 2, 3))])
    row, column = np.argwhere((image == (1, 2, 3)).all(2)).mean(0)
    scale = (288 - 42) / 15
    assert (row, column) == pytest.approx((28 + 8 * scale, 192 - 2 * scale), abs=2)
    behind, beside = (image[round(28 + 3 * scale), round(192 - y * scale)] for y in (3.4, -3.4))
    assert (behind == image[0, 0]).all()
    assert beside[1] > behind[1]
