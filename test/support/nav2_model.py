"""A model of Nav2's obstacle layer and collision monitor, configured by the shipped parameters.

docs/nav2.md compares it with Nav2. Positions are complex numbers x + iy in metres, in the odometry
frame, and times are seconds.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml

RESOLUTION, _FOOTPRINT_PADDING = 0.05, 0.01  # metres, as in Nav2's stock parameters
ROBOT_RADIUS = 0.4


class RobotPose(NamedTuple):
    """The pose of `base_link` in the odometry frame."""

    position: complex = 0j
    yaw: float = 0.0
    z: float = 0.0


def read_parameters(node_name, file_name="nav2_obstacle_layer.yaml"):
    """Return the parameters of the Nav2 node `node_name` in a file of config/."""
    section = yaml.safe_load((Path(__file__).parents[2] / "config" / file_name).read_text())
    return section[node_name].get(node_name, section[node_name])["ros__parameters"]


def project_scan(scan, pose, inf_is_valid=False):
    """Return the positions of the ranges from `range_min` to `range_max`; Nav2 drops the others."""
    ranges = scan.ranges.astype(float)
    if inf_is_valid:
        ranges[ranges == np.inf] = scan.range_max - 1e-4
    is_valid = (ranges >= scan.range_min) & (ranges < scan.range_max)
    return pose.position + ranges[is_valid] * np.exp(1j * (scan.angles[is_valid] + pose.yaw))


def _find_cells(positions):
    """Return the column and row of each position, as a complex number."""
    return np.floor(positions.real / RESOLUTION) + 1j * np.floor(positions.imag / RESOLUTION)


def _compute_chebyshev_norm(offsets):
    return np.maximum(abs(offsets.real), abs(offsets.imag))


def _find_crossed_cells(cells, ends, min_length, max_length):
    """Return whether each of `cells` is on a Bresenham line from cell 0 to one of `ends`."""
    ends = ends[ends != 0, None]
    lengths, steps = _compute_chebyshev_norm(ends), _compute_chebyshev_norm(cells)
    x, y = (
        np.sign(part) * ((abs(part) * steps + lengths // 2) // lengths)
        for part in (ends.real, ends.imag)
    )
    is_crossed = ((x + 1j * y == cells) & (steps <= lengths)).any(0)
    return is_crossed & (abs(cells) >= min_length) & (abs(cells) <= max_length)


class ObstacleLayer:
    """The local costmap's `camera_layer`, in a window that is centred on the robot."""

    def __init__(self):
        costmap = read_parameters("local_costmap")
        self._half_size = min(costmap["width"], costmap["height"]) / 2
        self._layer = layer = costmap["camera_layer"]
        self._sources = [layer[name] for name in layer["observation_sources"].split()]
        self._cells = np.empty(0, complex)
        self._update_time = 0.0

    @property
    def lethal_positions(self):
        """The centre of each lethal cell."""
        return (self._cells + 0.5 + 0.5j) * RESOLUTION

    def is_current(self, time):
        """Return whether Nav2's controller would use the costmap at `time`."""
        timeouts = (source.get("expected_update_rate") for source in self._sources)
        return all(time - self._update_time <= timeout for timeout in timeouts if timeout)

    def update_cells(self, scan, pose, time):
        """Clear along the rays of `scan`, then mark their ends, then clear the footprint."""
        self._update_time, origin = time, _find_cells(pose.position)
        sources = [source for source in self._sources if _is_within_heights(source, pose.z)]
        for source in (source for source in sources if source["clearing"]):
            rays = project_scan(scan, pose, source["inf_is_valid"]) - pose.position
            rays /= np.maximum(_compute_chebyshev_norm(rays) / (self._half_size - 1e-3), 1)
            limits = (source[f"raytrace_{end}_range"] / RESOLUTION for end in ("min", "max"))
            ends = np.unique(_find_cells(pose.position + rays) - origin)
            self._cells = self._cells[~_find_crossed_cells(self._cells - origin, ends, *limits)]
        for source in (source for source in sources if source["marking"]):
            points = project_scan(scan, pose, source["inf_is_valid"])
            points = points[abs(points - pose.position) < source["obstacle_max_range"]]
            if _is_within_heights(self._layer, pose.z):
                self._cells = np.union1d(self._cells, _find_cells(points))
        offsets = self.lethal_positions - pose.position
        is_in_window = _compute_chebyshev_norm(offsets) < self._half_size
        self._cells = self._cells[is_in_window & (abs(offsets) > ROBOT_RADIUS)]


def _is_within_heights(parameters, z):
    return parameters["min_obstacle_height"] <= z <= parameters["max_obstacle_height"]


class CollisionMonitor:
    """The source `camera` and the polygon `FootprintApproach`, as in Jazzy and later."""

    def __init__(self):
        parameters = read_parameters("collision_monitor")
        self._timeout = parameters["camera"]["source_timeout"]
        self._polygon = parameters["FootprintApproach"]
        self._points, self._update_time = np.empty(0, complex), -np.inf

    def update_points(self, scan, pose, time):
        """Replace the obstacle points by those of `scan`."""
        self._points, self._update_time = project_scan(scan, pose), time

    def limit_speed(self, speed, pose, time):
        """Return the forward `speed` in m/s, scaled by the time until the footprint collides."""
        if time - self._update_time > self._timeout:
            return 0.0
        horizon, step = (
            self._polygon[key] for key in ("time_before_collision", "simulation_time_step")
        )
        times = np.arange(0, horizon + step, step)
        centres = pose.position + speed * times[:, None] * np.exp(1j * pose.yaw)
        counts = (abs(self._points - centres) < ROBOT_RADIUS + _FOOTPRINT_PADDING).sum(1)
        collision_times = times[counts >= self._polygon["min_points"]]
        # Nav2 reports the start of the simulation step in which the collision occurs.
        return (
            speed * max(collision_times[0] - step, 0) / horizon if len(collision_times) else speed
        )
