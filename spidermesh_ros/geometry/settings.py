"""The user-configurable settings of the scan and the object detection."""

from typing import NamedTuple

from spidermesh_ros.classes import BIKE, CAR, DRIVABLE, PERSON


class GeometrySettings(NamedTuple):
    """The geometry parameters, with lengths in metres and angles in radians."""

    base_frame: str = "base_link"
    camera_pose: tuple[float, ...] = ()  # x, y, z, roll, pitch, yaw; empty takes it from TF
    ground_z: float = 0.0
    drivable_classes: tuple[str, ...] = DRIVABLE
    object_classes: tuple[str, ...] = (PERSON, BIKE, CAR)
    scan_min_range: float = 0.0  # nearer ground is ignored, for example the robot's own bonnet
    scan_max_range: float = 15.0
    min_area: int = 40  # minimum object area in pixels; scaled up for images above 640x480
    steady: bool = True  # temporal filter: hold obstacles for two frames, and confirm new objects
    fixed_frame: str = "odom"  # the continuous frame through which the robot's motion is taken
    min_score: float = 0.7  # the minimum mean confidence of a published object
    free_threshold: float = 0.985  # the drivable classes' summed probability on free ground
    max_slope: float = 0.2  # rise over run; lidar or depth points on steeper ground are obstacles
    obstacle_min_height: float = 0.12  # of a lidar or depth point above the local ground
    obstacle_max_height: float = 2.0  # the robot passes below higher points
