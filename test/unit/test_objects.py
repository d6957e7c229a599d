"""Object detection, ranging and tracking."""

from random import Random

import cv2
import numpy as np
import pytest
from world import (
    CAR,
    FRAME_PERIOD_NS,
    LENS,
    PERSON,
    create_board_points,
    create_frame,
    create_point_cloud,
    create_road_labels,
    create_surroundings,
    draw_board,
)

from spidermesh_ros.classes import CITYSCAPES, get_class_names
from spidermesh_ros.geometry.label_source import Labels
from spidermesh_ros.synthetic.canvas import CLASS_NAMES, Billboard, Canvas
from spidermesh_ros.synthetic.props import draw_person


def detect_objects(labels, **sensors):
    objects, errors = create_frame(labels).objects(**sensors)
    assert not errors
    return sorted(objects, key=lambda detection: detection.box.left)


def track_ids(label_images, period=FRAME_PERIOD_NS):
    surroundings = create_surroundings()
    frames = [
        create_frame(labels, surroundings, index * period)
        for index, labels in enumerate(label_images)
    ]
    return [[o.id for o in sorted(f.objects().objects, key=lambda o: o.box.left)] for f in frames]


def create_people_labels(*positions):
    labels = create_road_labels()
    for position in positions:
        draw_board(labels, PERSON, *position)
    return labels


def test_ground_plane_provides_position_and_size():
    person, car = detect_objects(draw_board(create_people_labels((7, 1.5)), CAR, 12, -2, 1.8, 1.5))
    assert (person.category, person.label, person.box) == ("person", PERSON, (180, 196, 41, 137))
    assert person.score == pytest.approx(0.8)
    assert person.box_3d.position == pytest.approx((7, 1.5, 0.85), abs=0.07)
    assert person.box_3d.size[1:] == pytest.approx((0.5, 1.7), abs=0.05)
    assert (car.category, car.box_3d.source) == ("car", "ground")
    assert car.box_3d.position == pytest.approx((12, -2, 0.75), abs=0.2)


def test_classes_map_to_object_categories():
    names = get_class_names(CITYSCAPES)
    labels = np.zeros((480, 640), np.uint8)
    for left, name in ((3, "rider"), (1, "bicycle"), (-1, "truck"), (-3, "pole")):
        draw_board(labels, names.index(name), 8, left)
    objects = create_frame(labels, names=names).objects().objects
    categories = {names[detection.label]: detection.category for detection in objects}
    assert categories == {"rider": "person", "bicycle": "bike", "truck": "car"}


def test_missing_calibration_yields_2d_boxes_and_error():
    (person,), (error,) = create_frame(create_people_labels((7, 0)), lens=None).objects()
    assert (person.id, person.box_3d) == (1, None)
    assert "camera_info" in error
    pitched_up = create_surroundings(camera_pose=(0, 0, 1.3, 0, -0.6, 0))
    (person,), (error,) = create_frame(create_people_labels((7, 0)), pitched_up).objects()
    assert person.box_3d is None
    assert "above the horizon" in error


def test_object_beyond_ground_range_needs_lidar():
    labels = create_people_labels((40, 0))
    assert detect_objects(labels)[0].box_3d is None
    box = detect_objects(labels, cloud=create_point_cloud(create_board_points(40, 0, step=0.2)))[
        0
    ].box_3d
    assert (box.source, round(box.range)) == ("lidar", 40)


@pytest.mark.parametrize("source", ["lidar", "depth"])
def test_range_splits_adjacent_people_and_excludes_wall(source):
    positions = (9, 0.55), (6, 0)
    labels = create_people_labels(
        *((*position, 0.62, 1.8) for position in positions)
    )  # masks wider than the people
    assert len(detect_objects(labels)) == 1
    depth = np.full(labels.shape, 12_000, np.uint16)
    for position in positions:
        draw_board(depth, 1000 * position[0], *position)
    points = np.vstack(
        [
            create_board_points(12, 0, 6, 3),
            *(create_board_points(*position) for position in positions),
        ]
    )
    sensor = {"cloud": create_point_cloud(points)} if source == "lidar" else {"depth": depth}
    objects = detect_objects(labels, **sensor)
    assert [detection.box_3d.source for detection in objects] == [source] * 2
    np.testing.assert_allclose([o.box_3d.position[:2] for o in objects], positions, atol=0.1)


def draw_people(*positions, time=0.0):
    """Return the labels and the thermal image of the street's people at (x, y) `positions`."""
    canvas = Canvas()
    for seed, (x, y) in enumerate(positions):
        draw_person(Billboard(canvas, -y, x), Random(seed), time)
    return canvas.labels, canvas.thermal


def detect_boxes(labels, thermal=None):
    result = Labels(labels, np.full_like(labels, 230), thermal)
    frame = create_surroundings().frame(result, CLASS_NAMES, 0, "camera", LENS)
    return sorted(frame.objects().objects, key=lambda detection: detection.box.left)


@pytest.mark.parametrize("count", [2, 3])
def test_touching_people_are_split_by_shape_with_own_ranges(count):
    positions = ((7, 0.5), (7, -0.05), (6, -0.55))[:count]
    labels, _ = draw_people(*positions)
    assert cv2.connectedComponents(labels)[0] == 2
    actual = [person.box_3d.position[:2] for person in detect_boxes(labels)]
    np.testing.assert_allclose(actual, positions, atol=0.25)


@pytest.mark.parametrize("distance", [1.5, 2, 3, 6, 15])
def test_single_person_is_never_split(distance):
    for time in np.arange(0, 1, 0.1):
        labels, thermal = draw_people((distance, 0), time=time)
        assert len(detect_boxes(labels, thermal)) == 1
    lying = draw_board(create_road_labels(), PERSON, distance + 3, 0, width=1.7, height=0.35)
    assert len(detect_boxes(lying)) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("convert", "expected"),
    [
        (lambda thermal: thermal, 2),
        (lambda thermal: 255 - thermal, 2),
        (lambda thermal: thermal.astype(np.uint16) * 40 + 21_000, 2),
        (lambda thermal: np.where(thermal > 0, thermal, np.nan), 1),
        (np.zeros_like, 1),
        (lambda thermal: None, 1),
    ],
)
def test_thermal_splits_people_whom_mask_joins(convert, expected):
    labels, thermal = draw_people((7, 0.35), (7, -0.35))
    cv2.fillConvexPoly(labels, cv2.convexHull(cv2.findNonZero(labels)), PERSON)
    assert len(detect_boxes(labels, convert(thermal))) == expected


def test_range_step_splits_car_from_truck_whose_side_spans_its_range():
    labels = draw_board(create_road_labels(), CAR, 6, 0, 1.8, 1.5)
    sides = [(x, -2.2, 0.1, 1.5) for x in np.arange(14, 4.5, -0.1)]
    for side in sides:
        draw_board(labels, CAR, *side)
    boards = [(6, 0, 1.8, 1.5), *sides]
    points = np.vstack([create_board_points(*board, step=0.09) for board in boards])
    car, _ = detect_objects(labels, cloud=create_point_cloud(points))
    assert car.box_3d.position[:2] == pytest.approx((6, 0), abs=0.1)


def test_invalid_sensor_is_reported_with_fallback_to_ground_plane():
    frame = create_frame(create_people_labels((7, 0)))
    (person,), errors = frame.objects(
        create_point_cloud(create_board_points(7, 0), "lidar"), np.ones((2, 2), np.uint16)
    )
    assert person.box_3d.source == "ground"
    assert "'lidar' to 'base_link'" in errors[0]
    assert "registered" in errors[1]
    for sensor in (
        {"cloud": create_point_cloud(np.empty((0, 3)))},
        {"depth": np.full((480, 640), np.nan)},
    ):
        assert detect_objects(create_people_labels((7, 0)), **sensor)[0].box_3d.source == "ground"


@pytest.mark.parametrize("period", [FRAME_PERIOD_NS, 0])
def test_single_frame_object_is_suppressed_and_new_person_is_delayed(period):
    empty, person, small = create_road_labels(), create_people_labels((6, 0)), create_road_labels()
    small[400:405, 100:105] = PERSON
    small[440:460, 500:520] = PERSON  # 12 cm
    assert track_ids([small, small, person, empty, empty], period) == [[]] * 5
    assert track_ids([empty, person, person, empty, person], period) == [[], [], [1], [], [1]]


def test_track_ids_persist_while_people_cross():
    ids = track_ids(
        [create_people_labels((9, -1.5 + 0.3 * n), (6, 1 - 0.2 * n)) for n in range(11)]
    )
    near, far = ids[0]
    assert ids[5] == [near]
    assert ids[-1] == [far, near]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("cell_size", [2, 9, 60])
def test_random_labels_yield_finite_results(cell_size):
    random, surroundings = np.random.default_rng(cell_size), create_surroundings()
    for index in range(2):
        cells = random.choice(np.uint8([0, 1, 2, 3, 9, 255]), (480 // cell_size, 640 // cell_size))
        labels = cv2.resize(cells, (640, 480), interpolation=cv2.INTER_NEAREST)
        frame, cloud = (
            create_frame(labels, surroundings, index),
            create_point_cloud(random.normal(0, 6, (20_000, 3))),
        )
        objects, errors = frame.objects(cloud, random.uniform(-1, 20, labels.shape))
        assert not errors
        assert len({detection.id for detection in objects}) == len(objects)
        assert np.isfinite(
            [detection.box_3d[:2] for detection in objects if detection.box_3d]
        ).all()
        assert not (abs(frame.scan().ranges) < 2.5).any()
        assert frame.label_cloud(cloud).width == 20_000


def test_fast_person_keeps_id_and_expired_id_is_not_reused():
    running = [create_people_labels((6, 2 - 0.7 * step)) for step in range(4)]
    ids = track_ids([*running, *[create_road_labels()] * 12, running[-1], running[-1]])
    assert ids[:4] == [[1]] * 4
    assert ids[-1] == [2]
