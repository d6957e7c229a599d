"""The scans and the shipped Nav2 parameters, in a model of the costmap and collision monitor."""

import numpy as np
import pytest
from nav2_model import ROBOT_RADIUS, read_parameters
from nav2_simulation import CAMERA_POSES, FRAME_PERIOD, Cylinder, Simulation, create_low_obstacle

from spidermesh_ros.synthetic.canvas import CLASS_NAMES

SPEED = 0.5  # m/s, the limit in Nav2's stock parameters
STRIDE = 1.4 * FRAME_PERIOD  # metres that a person walks in one frame
MARK_TOLERANCE = 0.15  # metres from an obstacle's surface
with_each_camera = pytest.mark.parametrize("camera_name", CAMERA_POSES)


def is_marked(simulation, cylinder):
    return (simulation.compute_cell_distances(cylinder) < MARK_TOLERANCE).any()


def run_frames(simulation, frame_count, *cylinders, speed=0.0):
    for _ in range(frame_count):
        simulation.move_robot(speed)
        simulation.process_frame(*cylinders)


@pytest.mark.parametrize(
    ("camera_name", "distance", "speed"),
    [("level", 5, 0), ("level", 6.5, SPEED), ("pitched", 2, 0), ("pitched", 6.5, SPEED),
     ("low", 2, 0)],
)  # fmt: skip
def test_crossing_person_is_marked_and_leaves_no_lethal_cell(camera_name, distance, speed):
    simulation = Simulation(camera_name)
    for y in np.arange(-0.6 * distance - 0.5, 0.6 * distance + 0.5, STRIDE):
        person = Cylinder(complex(distance, y))
        run_frames(simulation, 1, person, speed=speed)
        assert is_marked(simulation, person) or abs(y) > 0.5
    run_frames(simulation, 3)
    assert not len(simulation.layer.lethal_positions)


@pytest.mark.parametrize(
    ("camera_name", "distance"), [("level", 2), ("pitched", 1.4), ("low", 0.8)]
)
def test_person_crossing_blind_zone_stops_robot_and_leaves_no_lethal_cell(camera_name, distance):
    simulation = Simulation(camera_name)
    for y in np.arange(-distance, distance, STRIDE):
        run_frames(simulation, 1, Cylinder(complex(distance, y)))
        if abs(y) < 0.3:
            assert simulation.limit_speed(SPEED) == simulation.limit_speed(0.1) == 0
    run_frames(simulation, 3)
    assert not len(simulation.layer.lethal_positions)
    assert simulation.limit_speed(SPEED) == SPEED


@with_each_camera
@pytest.mark.parametrize("obstacle", [Cylinder(4), create_low_obstacle(4)], ids=["person", "low"])
def test_approached_obstacle_stays_marked_in_blind_zone(camera_name, obstacle):
    simulation = Simulation(camera_name)
    while simulation.pose.position.real < 3.2:
        run_frames(simulation, 1, obstacle, speed=1)
        assert is_marked(simulation, obstacle)
    run_frames(simulation, 5, obstacle)
    assert is_marked(simulation, obstacle)
    assert simulation.limit_speed(SPEED) < SPEED


@with_each_camera
def test_robot_stops_for_approached_person_and_resumes_when_they_leave(camera_name):
    simulation, person, speed = Simulation(camera_name), Cylinder(3.6), SPEED
    while speed:
        run_frames(simulation, 1, person, speed=speed)
        speed = simulation.limit_speed(SPEED)
        assert abs(person.position - simulation.pose.position) > person.radius + ROBOT_RADIUS
    assert is_marked(simulation, person)
    for y in np.arange(0, 3, STRIDE):
        run_frames(simulation, 1, Cylinder(person.position + 1j * y))
    assert not len(simulation.layer.lethal_positions)
    assert simulation.limit_speed(SPEED) == SPEED


def test_robot_stops_at_remembered_position_of_low_obstacle():
    simulation, obstacle, speed = Simulation("level"), create_low_obstacle(3.5), SPEED
    while speed:
        run_frames(simulation, 1, obstacle, speed=speed)
        speed = simulation.limit_speed(SPEED)
        gap = abs(obstacle.position - simulation.pose.position) - obstacle.radius - ROBOT_RADIUS
        assert gap > 0
    assert gap < 0.15
    assert simulation.limit_speed(-SPEED) == -SPEED


@with_each_camera
def test_passed_person_leaves_no_lethal_cell_on_occluded_ground(camera_name):
    simulation, person = Simulation(camera_name), Cylinder(4.5 + 1j)
    run_frames(simulation, 45, person, speed=1)
    assert is_marked(simulation, person)
    assert simulation.compute_cell_distances(person).max() < 0.3


@pytest.mark.parametrize("z", [-300, -1.5, 2.5, 4000])
def test_obstacle_is_marked_and_cleared_at_any_altitude(z):
    simulation, person = Simulation("level", z), Cylinder(5)
    run_frames(simulation, 1, person)
    assert is_marked(simulation, person)
    run_frames(simulation, 3)
    assert not len(simulation.layer.lethal_positions)


def test_robot_stops_one_second_after_last_scan():
    simulation = Simulation("level")
    assert simulation.limit_speed(SPEED) == 0
    run_frames(simulation, 1)
    for frame_count, expected_speed in ((9, SPEED), (2, 0)):
        for _ in range(frame_count):
            simulation.move_robot()
        assert simulation.limit_speed(SPEED) == expected_speed
        assert simulation.layer.is_current(simulation.time) == bool(expected_speed)


def test_costmaps_have_same_camera_layer_before_inflation():
    local, global_ = map(read_parameters, ("local_costmap", "global_costmap"))
    del local["camera_layer"]["camera_marks"]["expected_update_rate"]
    assert local["camera_layer"] == global_["camera_layer"]
    assert local["plugins"][-2:] == global_["plugins"][-2:] == ["camera_layer", "inflation_layer"]


def test_nav2_examples_clear_and_never_mark_free_bearing():
    def read_sources(layer_name, *file_name):
        costmap = read_parameters("local_costmap", *file_name)
        assert layer_name in costmap["plugins"]
        layer = costmap[layer_name]
        return [layer[name] for name in layer["observation_sources"].split()]

    sources = read_sources("camera_layer")
    roles = {(source["marking"], source["clearing"], source["inf_is_valid"]) for source in sources}
    assert roles == {(True, False, False), (False, True, True)}
    (source,) = read_sources("semantic_layer", "nav2_semantic_layer.yaml")
    costs = {c: source[t]["max_cost"] for t in source["class_types"] for c in source[t]["classes"]}
    assert costs.keys() == set(CLASS_NAMES)
    assert (costs["road"], costs["person"]) == (0, 254)
