"""A robot on a flat road, whose camera's labels drive a costmap and a collision monitor."""

import math
from typing import NamedTuple

import cv2
import numpy as np
from nav2_model import CollisionMonitor, ObstacleLayer, RobotPose
from world import (
    FRAME_PERIOD_NS,
    MATRIX,
    PERSON,
    ROAD,
    create_frame,
    create_surroundings,
    create_transform,
)

from spidermesh_ros.geometry.transforms import Pose
from spidermesh_ros.synthetic.canvas import LABEL_IDS

FRAME_PERIOD = FRAME_PERIOD_NS / 1e9
CAMERA_POSES = {
    "level": (0, 0, 1.3, 0, 0, 0),
    "pitched": (0.4, 0, 1.0, 0, 0.25, 0),
    "low": (0.1, 0, 0.3, 0, 0, 0),
}


class Cylinder(NamedTuple):
    """An upright obstacle, by default a person. Lengths are metres, in the odometry frame."""

    position: complex
    radius: float = 0.25
    height: float = 1.7
    label: int = PERSON


def create_low_obstacle(position):
    """Create an obstacle of no known class, 0.3 m wide and 0.15 m high."""
    return Cylinder(position, 0.15, 0.15, LABEL_IDS["unlabeled"])


class Simulation:
    """Runs the scan at 10 Hz, with exact labels and odometry."""

    def __init__(self, camera_name, z=0.0):
        self.layer, self.monitor = ObstacleLayer(), CollisionMonitor()
        self.pose, self.stamp = RobotPose(z=z), 10**9
        self._surroundings = create_surroundings(camera_pose=CAMERA_POSES[camera_name])
        camera = Pose.from_camera_pose(CAMERA_POSES[camera_name])
        self._base_in_camera = camera.invert()
        self._background = np.full((480, 640), ROAD, np.uint8)
        horizon_row = MATRIX[1, 2] - MATRIX[1, 1] * math.tan(CAMERA_POSES[camera_name][4])
        self._background[: int(horizon_row) + 1] = LABEL_IDS["sky"]

    @property
    def time(self):
        """The current frame's stamp in seconds."""
        return self.stamp / 1e9

    def move_robot(self, speed=0.0, yaw_rate=0.0):
        """Advance by one frame period at `speed` m/s and `yaw_rate` rad/s."""
        position, yaw, z = self.pose
        position += speed * FRAME_PERIOD * np.exp(1j * yaw)
        self.pose = RobotPose(position, yaw + yaw_rate * FRAME_PERIOD, z)
        self.stamp += FRAME_PERIOD_NS

    def process_frame(self, *cylinders):
        """Render `cylinders`, and pass the frame's scans to the layer and the monitor."""
        position, yaw, z = self.pose
        translation = position.real, position.imag, z
        rotation = 0, 0, math.sin(yaw / 2), math.cos(yaw / 2)
        odometry = create_transform("odom", "base_link", translation, rotation, self.stamp)
        self._surroundings.transforms.add_transforms([odometry])
        labels = self._background.copy()
        for cylinder in cylinders:
            self._draw_cylinder(labels, cylinder)
        frame = create_frame(labels, self._surroundings, self.stamp)
        self.layer.update_cells(frame.scan(), self.pose, self.time)
        self.monitor.update_points(frame.collision_scan(), self.pose, self.time)

    def limit_speed(self, speed):
        """Return the collision monitor's output for a commanded `speed` in m/s."""
        return self.monitor.limit_speed(speed, self.pose, self.time)

    def compute_cell_distances(self, cylinder):
        """Return the distance in metres from each lethal cell to the surface of `cylinder`."""
        return np.maximum(abs(self.layer.lethal_positions - cylinder.position) - cylinder.radius, 0)

    def _draw_cylinder(self, labels, cylinder):
        centre = (cylinder.position - self.pose.position) * np.exp(-1j * self.pose.yaw)
        outline = centre + cylinder.radius * np.exp(1j * np.linspace(0, math.tau, 32))
        heights = np.linspace(0, cylinder.height, 20)[:, None]
        points = np.stack(np.broadcast_arrays(outline.real, outline.imag, heights)).reshape(3, -1)
        points = MATRIX @ self._base_in_camera.transform_points(points)
        points = points[:, points[2] > 0.05]
        if points.size:
            pixels = np.round(points[:2] / points[2]).T.astype(np.int32, order="C")
            cv2.fillConvexPoly(labels, cv2.convexHull(pixels), int(cylinder.label))
