"""Track confirmation, velocities, coasting and the messages that carry them."""

from collections import defaultdict

import numpy as np
import pytest
from world import (
    CAR,
    FRAME_PERIOD_NS,
    LENS,
    PERSON,
    create_board_points,
    create_point_cloud,
    create_road_labels,
    create_surroundings,
    create_transform,
    draw_board,
)

from spidermesh_ros.bags.writer import create_message
from spidermesh_ros.geometry.label_source import Labels
from spidermesh_ros.pipeline import object_messages
from spidermesh_ros.pipeline.messages import create_header_message
from spidermesh_ros.render.top_view import TopViewMarker, render_top_view
from spidermesh_ros.synthetic.canvas import CLASS_NAMES
from spidermesh_ros.synthetic.scene import Pedestrian, Street

CROSSING = Pedestrian(13, 3, 0, -1.4), Pedestrian(17, -3.5, 0, 1.4)
ALONG_ROAD = Pedestrian(18, 1.5, -1.4, 0), Pedestrian(9, -1.8, 1.4, 0)
DIAGONAL = Pedestrian(12, -2, 1, 1), Pedestrian(24, 2.5, -1, -0.8)


class Sequence:
    """Feeds label images to one `Surroundings`, by default at 10 Hz."""

    def __init__(self, lens=LENS, period=FRAME_PERIOD_NS, **settings):
        self.surroundings, self.stamp = create_surroundings(**settings), 0
        self._lens, self._period = lens, period

    def add_frame(self, labels, pose=None, score=0.9, points=None):
        """Return the objects. `pose` is the robot's x, y and yaw in odom; `points` is a cloud."""
        self.stamp += self._period
        if pose:
            x, y, yaw = pose
            rotation = 0, 0, np.sin(yaw / 2), np.cos(yaw / 2)
            transform = create_transform("odom", "base_link", (x, y, 0), rotation, self.stamp)
            self.surroundings.transforms.add_transforms([transform], False)
        result = Labels(labels, np.full_like(labels, round(255 * score)))
        self._frame = self.surroundings.frame(result, CLASS_NAMES, self.stamp, "camera", self._lens)
        cloud = None if points is None else create_point_cloud(points, stamp=self.stamp)
        return self._frame.objects(cloud).objects

    def get_tracks(self):
        return self._frame.tracks()


def draw_person(x, y=0.0):
    return draw_board(create_road_labels(), PERSON, x, y)


@pytest.mark.parametrize(("seed", "pedestrians"), [(0, CROSSING), (1, ALONG_ROAD), (2, DIAGONAL)])
def test_velocities_and_ids_while_robot_drives_and_turns(seed, pedestrians):
    street, sequence = Street(seed, pedestrians, slalom=0.8), Sequence()
    first_frames, errors, ids = {}, defaultdict(list), defaultdict(set)
    for index in range(50):
        time = index / 10
        x, y, yaw = pose = street.get_camera_pose(time)
        for item in sequence.add_frame(street.render_full_labels(time), pose):
            age = index - first_frames.setdefault(item.id, index)
            if not item.box_3d:
                continue
            position = complex(x, y) + complex(*item.box_3d.position[:2]) * np.exp(1j * yaw)
            expected = 0
            if item.category == "person":
                distances = [
                    abs(complex(p.x + p.vx * time, p.y + p.vy * time) - position)
                    for p in pedestrians
                ]
                person = pedestrians[np.argmin(distances)]
                expected = complex(person.vx, person.vy)
                ids[person].add(item.id)
            if age >= 10 and item.box_3d.range < 10:
                velocity = complex(*item.velocity) * np.exp(1j * yaw)
                errors[item.category].append(abs(velocity - expected))
    assert len(errors["person"]) > 30
    assert len(errors["car"]) > 5 or pedestrians is not CROSSING
    assert max(errors["person"] + errors["car"]) < 0.3
    assert [len(ids[person]) for person in pedestrians] == [1, 1]
    assert ids[pedestrians[0]] != ids[pedestrians[1]]


@pytest.mark.parametrize("has_odometry", [True, False])
def test_tracks_are_in_fixed_frame_or_relative_to_robot(has_odometry):
    sequence = Sequence()
    for index in range(12):  # the robot drives at 2 m/s along odom's y axis, towards a person
        pose = (5, 0.2 * index, np.pi / 2) if has_odometry else None
        (person,) = sequence.add_frame(draw_person(8 - 0.2 * index, 0.1 * index), pose)
    frame_id, (point,) = sequence.get_tracks()
    expected = (3.9, 8, -1, 0) if has_odometry else (5.8, 1.1, -2, 1)
    assert frame_id == ("odom" if has_odometry else "base_link")
    assert point[["x", "y", "vx", "vy"]].tolist() == pytest.approx(expected, abs=0.15)
    assert point[["z", "id", "label", "score"]].tolist() == pytest.approx(
        (0.85, 1, PERSON, 0.9), abs=0.03
    )
    assert person.velocity == pytest.approx((0 if has_odometry else -2, 1), abs=0.15)


def test_id_survives_arrival_of_odometry_without_false_velocity():
    sequence = Sequence()
    for index in range(10):
        (person,) = sequence.add_frame(draw_person(6), (100, -50, 1) if index > 4 else None)
        assert (person.id, person.velocity) == (1, pytest.approx((0, 0), abs=1e-3))


def test_fast_rotation_keeps_ids_of_distant_people():
    sequence, ids = Sequence(), []
    for index in range(5):
        yaw, labels = 0.1 * index, create_road_labels()  # 1 rad/s, or the people's spacing
        for bearing in 0.1, 0.2, 0.3:
            draw_board(labels, PERSON, 30 * np.cos(bearing - yaw), 30 * np.sin(bearing - yaw))
        people = sorted(sequence.add_frame(labels, (0, 0, yaw)), key=lambda item: item.box.left)
        ids.append([person.id for person in people])
    assert sorted(ids[0]) == [1, 2, 3]
    assert ids == [ids[0]] * 5


def test_occluded_person_coasts_and_keeps_id():
    sequence = Sequence()
    for index in range(22):
        y, is_hidden = 2 - 0.14 * index, 12 <= index < 20
        objects = sequence.add_frame(create_road_labels() if is_hidden else draw_person(7, y))
        assert [item.id for item in objects] == ([] if is_hidden else [1])
        (point,) = sequence.get_tracks().points
        assert (point["id"], point["y"]) == (1, pytest.approx(y, abs=0.1))
    for _ in range(11):
        sequence.add_frame(create_road_labels())
    assert len(sequence.get_tracks().points) == 0


def test_low_score_continues_track_but_is_not_published():
    sequence, labels = Sequence(), draw_person(6)
    scores = [0.32] * 3 + [0.9] * 2 + [0.5] * 3 + [0.9]
    ids = [[item.id for item in sequence.add_frame(labels, score=score)] for score in scores]
    assert ids == [[]] * 4 + [[1]] + [[]] * 3 + [[1]]
    assert len(Sequence(min_score=0.3).add_frame(labels, score=0.32)) == 1


def test_marginal_score_needs_four_frames():
    sequence = Sequence()
    sequence.add_frame(create_road_labels())
    assert [len(sequence.add_frame(draw_person(6), score=0.72)) for _ in range(4)] == [0, 0, 0, 1]


def test_change_of_range_source_adds_no_velocity():
    sequence = Sequence()
    for index in range(20):  # the ground gives 7 m, and the lidar 6 m
        points = create_board_points(6, 0) if 5 <= index < 12 else None
        (person,) = sequence.add_frame(draw_person(7), points=points)
        assert (person.id, person.velocity) == (1, pytest.approx((0, 0), abs=0.05))
        if index in (5, 19):
            expected = person.box_3d.position[0]
            assert sequence.get_tracks().points["x"] == pytest.approx([expected], abs=0.01)


@pytest.mark.parametrize("rate", [2, 10, 30])
def test_closing_speed_of_fast_car_from_lidar(rate):
    sequence = Sequence(period=10**9 // rate)
    for index in range(rate * 3 // 2 + 1):
        board = 40 - 15 * index / rate, 0, 1.8, 1.5
        labels = draw_board(create_road_labels(), CAR, *board)
        (car,) = sequence.add_frame(labels, points=create_board_points(*board, step=0.1))
    assert (car.id, car.velocity) == (1, pytest.approx((-15, 0), abs=0.3))


def test_tracking_without_calibration_has_ids_but_no_positions():
    sequence = Sequence(lens=None)
    for index in range(5):
        (person,) = sequence.add_frame(draw_person(6, 0.15 * index))
        assert (person.id, person.velocity, person.covariance) == (1, None, None)
    assert len(sequence.get_tracks().points) == 0


def test_range_variance_grows_with_distance_only_from_ground():
    def get_deviations(distance, points=None):
        objects = Sequence().add_frame(draw_person(distance), points=points)
        message = object_messages.create_detections_3d_message(create_message, None, objects, None)
        return np.sqrt(message.detections[0].results[0].pose.covariance[[0, 7]])

    near, far = get_deviations(5), get_deviations(15)
    assert far[0] > 7 * near[0]
    assert far[0] > 10 * far[1]
    assert get_deviations(15, create_board_points(15, 0))[0] < 0.15


def test_markers_have_arrow_only_for_moving_object():
    sequence = Sequence()
    for index in range(10):
        objects = sequence.add_frame(draw_board(draw_person(6, 0.1 * index), CAR, 9, -2, 1.8, 1.5))
    header, colors = create_header_message(create_message, 0, "base_link"), np.zeros((256, 3))
    message = object_messages.create_markers_message(create_message, header, objects, colors)
    (arrow,) = [marker for marker in message.markers if marker.ns == "velocities"]
    assert arrow.type == arrow.ARROW
    ends = [(point.x, point.y) for point in arrow.points]
    np.testing.assert_allclose(ends, [(6, 0.9), (6, 1.9)], atol=0.1)


def test_top_view_draws_arrow_along_velocity():
    marker = TopViewMarker(10, 0, 0.5, (0, 0, 255))
    still, moving = (render_top_view(None, [marker._replace(velocity=(0, v))]) for v in (0, 3))
    columns = np.flatnonzero((still != moving).any((0, 2))) - still.shape[1] // 2
    assert columns.min() < -30
    assert columns.max() < 5
