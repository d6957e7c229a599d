"""Obstacle persistence: the temporal filter, and the memory of the blind zone."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from world import (
    FRAME_PERIOD_NS,
    PERSON,
    WALL,
    create_frame,
    create_road_labels,
    create_surroundings,
    create_transform,
    draw_board,
    get_range,
)


def create_odometry_frame(surroundings, index, labels, x=0.0, yaw=0.0, period=FRAME_PERIOD_NS):
    """Return the geometry of frame `index`, for which the robot is at `x` metres in odom."""
    stamp, rotation = (index + 1) * period, (0, 0, math.sin(yaw / 2), math.cos(yaw / 2))
    pose = create_transform("odom", "base_link", (x, 0, 0), rotation, stamp)
    surroundings.transforms.add_transforms([pose])
    return create_frame(labels, surroundings, stamp)


def compute_center_ranges(label_images, stamps=None, **options):
    surroundings = create_surroundings(**options)
    stamps = stamps or [FRAME_PERIOD_NS * index for index in range(len(label_images))]
    frames = (
        create_frame(labels, surroundings, stamp)
        for labels, stamp in zip(label_images, stamps, strict=True)
    )
    return [get_range(frame.scan()).round() for frame in frames]


def test_obstacle_appears_at_once_and_clears_after_two_frames():
    empty, person = create_road_labels(), draw_board(create_road_labels(), PERSON, 6, 0)
    images = [empty, person, empty, empty, empty]
    assert compute_center_ranges(images) == [np.inf, 6, 6, 6, np.inf]
    assert compute_center_ranges(images, steady=False) == [np.inf, 6, np.inf, np.inf, np.inf]
    # The stamps jump backwards, as when a bag loops.
    assert compute_center_ranges([person, empty], [100 * FRAME_PERIOD_NS, 0]) == [6, np.inf]


def test_held_obstacle_follows_odometry():
    surroundings, person = create_surroundings(), draw_board(create_road_labels(), PERSON, 9, 0)
    create_odometry_frame(surroundings, 0, person).scan()
    scan = create_odometry_frame(surroundings, 1, create_road_labels(), 2, 0.2).scan()
    assert get_range(scan, -0.2) == pytest.approx(7, rel=0.02)
    assert get_range(scan) == np.inf


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    rate=st.floats(1, 30),
    speed=st.floats(0, 15),
    yaw_rate=st.floats(-1, 1),
    has_odometry=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_filter_never_makes_bearing_freer_than_its_frame(rate, speed, yaw_rate, has_odometry, seed):
    random, period = np.random.default_rng(seed), round(1e9 / rate)
    surroundings = create_surroundings(fixed_frame="odom" if has_odometry else "absent")
    positions = random.uniform((1, -4), (15 + 6 * speed / rate, 4), (8, 2))
    for index in range(6):
        labels, x = create_road_labels(), speed * index / rate
        for ahead, left in positions - (x, 0):
            if ahead > 1 and random.random() < 0.6:
                draw_board(labels, random.choice([PERSON, WALL]), ahead, left, 0.5, 1)
        frame = create_odometry_frame(
            surroundings, index, labels, x, yaw_rate * index / rate, period
        )
        single = create_frame(labels, create_surroundings(steady=False))
        for name in ("scan", "collision_scan"):
            actual, expected = (getattr(each, name)().ranges for each in (frame, single))
            assert not np.isposinf(actual[~np.isposinf(expected)]).any()
            if name == "scan":
                assert not (actual > expected).any()


def approach_obstacle(label, height, surroundings):
    """Drive from 5 m to 1 m in front of an obstacle, and wait. Return the frame count."""
    distances = [*np.arange(5, 1, -0.25), *[1] * 5]
    for index, distance in enumerate(distances):
        labels = draw_board(create_road_labels(), label, distance, 0, 0.4, height)
        create_odometry_frame(surroundings, index, labels, 5 - distance).scan()
    return len(distances)


@pytest.mark.parametrize("steady", [True, False])
def test_low_obstacle_stays_in_blind_zone_until_its_ground_is_seen(steady):
    surroundings, empty = create_surroundings(steady=steady), create_road_labels()
    index = approach_obstacle(WALL, 0.2, surroundings)
    frame = create_odometry_frame(surroundings, index, empty, 4)
    assert get_range(frame.scan()) == get_range(frame.scan(), 0.2) == -np.inf
    assert get_range(frame.scan(), 0.45) == np.inf
    assert get_range(frame.collision_scan()) == pytest.approx(1, abs=0.1)
    assert get_range(create_odometry_frame(surroundings, index + 1, empty, 1).scan()) == np.inf


def test_person_who_leaves_blind_zone_is_forgotten():
    surroundings = create_surroundings()
    index = approach_obstacle(PERSON, 1.7, surroundings)
    for offset in range(3):
        scan = create_odometry_frame(surroundings, index + offset, create_road_labels(), 4).scan()
    assert np.isposinf(scan.ranges[~np.isnan(scan.ranges)]).all()


@pytest.mark.parametrize(("start", "expected"), [(0, -np.inf), (100 * FRAME_PERIOD_NS, np.inf)])
def test_too_close_obstacle_is_held_unless_time_jumps(start, expected):
    images = draw_board(create_road_labels(), PERSON, 2, 0), create_road_labels()
    assert compute_center_ranges(images, [start, FRAME_PERIOD_NS]) == [-np.inf, expected]


def test_blind_zone_memory_survives_gap_in_odometry():
    surroundings, empty = create_surroundings(), create_road_labels()
    index = approach_obstacle(WALL, 0.2, surroundings)
    for offset in range(8):
        assert (
            get_range(
                create_frame(empty, surroundings, (index + 1 + offset) * FRAME_PERIOD_NS).scan()
            )
            == -np.inf
        )
    scan = create_odometry_frame(surroundings, index + 8, empty, 4.5).collision_scan()
    assert get_range(scan) == pytest.approx(0.5, abs=0.1)
