"""Lidar and depth in the scan: measured heights overrule labels, and slopes are not obstacles."""

import math

import numpy as np
import pytest
from world import (
    FRAME_PERIOD_NS,
    LENS,
    PERSON,
    create_board_points,
    create_frame,
    create_point_cloud,
    create_road_labels,
    create_surroundings,
    draw_board,
    get_range,
)

from spidermesh_ros.geometry.label_source import Labels
from spidermesh_ros.synthetic.canvas import CLASS_NAMES, LABEL_IDS

HEIGHT = 1.3  # of the camera and of the lidar
BEAMS = {"dense": np.linspace(-25, 2, 64), "sparse": np.linspace(-15, 15, 16)}


def create_ground_points(beams="dense", slope=0.0, slope_start=3.0):
    """Return a lidar's returns from ground that is level up to `slope_start` metres ahead."""
    pitch, yaw = np.meshgrid(np.radians(BEAMS[beams]), np.radians(np.arange(-60, 60, 0.3)))
    rays = np.stack([np.cos(yaw), np.sin(yaw), np.tan(pitch)], -1).reshape(-1, 3)
    level = -HEIGHT / rays[:, 2]
    inclined = (HEIGHT + slope * slope_start) / (slope * rays[:, 0] - rays[:, 2])
    ranges = np.where((level > 0) & (level * rays[:, 0] < slope_start), level, inclined)
    points = (rays * ranges[:, None] + (0, 0, HEIGHT))[ranges > 0]
    return points + np.random.default_rng(0).normal(0, 0.01, points.shape)


def compute_scan(points, labels=None, **settings):
    labels = create_road_labels() if labels is None else labels
    frame = create_frame(labels, create_surroundings(**settings))
    return frame.scan(create_point_cloud(np.concatenate(points)))


@pytest.mark.parametrize("beams", BEAMS)
@pytest.mark.parametrize("distance", [1.5, 4, 12])
def test_wall_labelled_as_road_ends_bearing_at_true_range(beams, distance):
    scan = compute_scan([create_ground_points(beams), create_board_points(distance, 0, step=0.02)])
    assert scan.range_min < get_range(scan) == pytest.approx(distance, abs=0.02)
    assert get_range(scan, 0.4) == np.inf


@pytest.mark.parametrize(("height", "expected"), [(1.0, 6), (2.5, np.inf)])
def test_overhang_blocks_only_below_clearance_height(height, expected):
    bar = create_board_points(6, 0, 3, 0.15, 0.02) + np.array([0, 0, height])
    assert get_range(compute_scan([create_ground_points(), bar])) == pytest.approx(expected, 0.01)


@pytest.mark.parametrize("beams", BEAMS)
@pytest.mark.parametrize("slope", [-0.15, 0.1, 0.18])
def test_slope_is_free_and_obstacle_on_it_is_not(beams, slope):
    labels, ground = (
        np.full((480, 640), LABEL_IDS["road"], np.uint8),
        create_ground_points(beams, slope),
    )
    scan = compute_scan([ground], labels)
    assert np.isposinf(scan.ranges[abs(scan.angles) < 0.45]).all()
    board = create_board_points(9, 0, height=0.6) + np.array([0, 0, 6 * slope])
    assert get_range(compute_scan([ground, board], labels)) == pytest.approx(9, abs=0.02)


@pytest.mark.parametrize("slope", [-0.05, 0, 0.08])
def test_flat_verge_ends_bearing_at_its_range_on_measured_ground(slope):
    labels = create_road_labels()
    labels[: round(228 + 560 * (HEIGHT - 6 * slope) / 9)] = LABEL_IDS["vegetation"]
    scan = compute_scan([create_ground_points(slope=slope)], labels)
    assert get_range(scan) == pytest.approx(9, rel=0.03)


def test_dust_reflections_and_missing_returns_are_not_obstacles():
    dust, mirrored = [[5, 0, 1.0]], create_board_points(7, 0, 0.3, 1.0) * (1, 1, -1)
    invalid = [[0, 0, 0], [np.nan] * 3, [np.inf, 0, 1]] * 5
    scan = compute_scan([create_ground_points(), dust, mirrored, invalid])
    assert np.isposinf(scan.ranges[abs(scan.angles) < 0.45]).all()


def test_scan_min_range_excludes_returns_from_robot():
    points = [create_ground_points(), create_board_points(1, 0, step=0.01)]
    assert get_range(compute_scan(points, scan_min_range=1.2)) == np.inf


@pytest.mark.parametrize(("bump_height", "expected"), [(0, np.inf), (0.12, 5)])
def test_uncertain_road_is_free_only_where_lidar_finds_it_flat(bump_height, expected):
    labels = create_road_labels()
    confidence = np.full_like(labels, 255)
    confidence[350:374, 290:350] = 200
    bump = create_board_points(5, 0, 0.6, bump_height + 0.05, 0.02)
    cloud = create_point_cloud(np.concatenate([create_ground_points(), bump]))
    result = Labels(labels, confidence)
    frame = create_surroundings().frame(result, CLASS_NAMES, FRAME_PERIOD_NS, "camera", LENS)
    assert get_range(frame.scan(cloud)) == pytest.approx(expected, rel=0.03)


def test_depth_overrules_labels():
    rows = np.arange(480, dtype=np.float32)[:, None]
    depth = np.tile(560 * HEIGHT / np.maximum(rows - 228, 1e-3), 640)
    depth[draw_board(np.zeros((480, 640), np.uint8), 1, 7, 1, height=0.5) > 0] = 7
    scan = create_frame(create_road_labels()).scan(depth=depth)
    assert get_range(scan, math.atan2(1, 7)) == pytest.approx(math.hypot(7, 1), abs=0.03)
    assert np.isposinf(scan.ranges[(scan.angles > -0.45) & (scan.angles < 0.09)]).all()


@pytest.mark.parametrize("points", [np.empty((0, 3)), np.full((3, 3), -50.0)])
def test_cloud_without_points_in_view_leaves_camera_scan(points):
    labels = draw_board(create_road_labels(), PERSON, 6, 0)
    np.testing.assert_array_equal(
        compute_scan([points], labels).ranges, create_frame(labels).scan().ranges
    )


def test_cloud_without_pose_is_reported():
    frame = create_frame(draw_board(create_road_labels(), PERSON, 6, 0))
    scan = frame.scan(create_point_cloud(create_ground_points(), "velodyne"))
    assert get_range(scan) == pytest.approx(6, rel=0.02)
    assert "the lidar has no pose" in str(frame.scan_errors[0])
