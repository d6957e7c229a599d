"""CameraSetup for one working distance, from the lenses and extrinsics in a Kalibr camchain."""

import re
from typing import Any

import numpy as np

from spidermesh_ros.errors import UserError, prefix_errors
from spidermesh_ros.sensors.frames import THERMAL_NAME_PATTERN, Camera
from spidermesh_ros.sensors.lens import Lens
from spidermesh_ros.sensors.lens_files import ExternalFormat, parse_external_lens
from spidermesh_ros.sensors.registration_file import RegistrationFile

_Row = tuple[float, float, float, float]
_Transform = tuple[_Row, _Row, _Row, _Row]


class _ChainEntry(ExternalFormat):
    rostopic: str = ""
    T_cn_cnm1: _Transform | None = None  # from the previous camera's coordinates to this one's
    T_cam_imu: _Transform | None = None


def is_camchain(values: dict[str, Any]) -> bool:
    """Return whether the parsed YAML `values` are a Kalibr camchain."""
    return "cam0" in values


class Camchain:
    """The cameras `cam0`, `cam1`, ... in the parsed YAML `values` of a Kalibr camchain."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values
        self._entries: dict[str, _ChainEntry] = {}
        while (name := f"cam{len(self._entries)}") in values:
            with prefix_errors(name):
                self._entries[name] = _ChainEntry.validate_values(values[name])

    def find_camera(
        self, camera: Camera, selector: str | None = None, exclude: str | None = None
    ) -> str:
        """Return the camchain key of `camera`, such as "cam1".

        Args:
            camera: "rgb" or "thermal".
            selector: The camera's topic or key. Without it, the topic names decide.
            exclude: A key that is already assigned to the other camera.

        Raises:
            UserError: No entry matches, or several do.
        """
        topics = {name: entry.rostopic for name, entry in self._entries.items() if name != exclude}
        if selector:
            query = re.sub("/(compressed|zstd)$", "", selector).strip("/")
            keys = [name for name, topic in topics.items() if query in (name, topic.strip("/"))]
        elif len(topics) == 1:
            keys = list(topics)
        else:
            keys = [
                name
                for name, topic in topics.items()
                if bool(THERMAL_NAME_PATTERN.search(topic.lower())) == (camera == "thermal")
            ]
        if len(keys) != 1:
            listing = ", ".join(f"{name} ({topic})" for name, topic in topics.items())
            raise UserError(
                f"cannot tell which of {listing or 'its cameras'} is the {camera} camera; run "
                f"`spidermesh calibrate --camchain FILE --{camera} camN`"
            )
        return keys[0]

    def get_lens(self, name: str) -> Lens:
        """Return the lens of the camera with the key `name`; raise `UserError` if it has none."""
        with prefix_errors(name):
            if lens := parse_external_lens(self._values[name]):
                return lens
            raise UserError("the camera has no intrinsics")

    def compute_registration(
        self, distance: float, rgb: str | None = None, thermal: str | None = None
    ) -> RegistrationFile:
        """Compute the registration that is exact for a plane in front of the RGB camera.

        Args:
            distance: The distance of the plane, in metres.
            rgb: The topic or key of the RGB camera. None infers it from the topic names.
            thermal: The same for the thermal camera.

        Raises:
            UserError: `distance` is not positive, a camera cannot be identified, or the intrinsics
                or extrinsics are missing or invalid.
        """
        if not distance > 0:
            raise UserError(f"the working distance must be above 0 metres, not {distance}")
        if len(self._entries) < 2:
            raise UserError("the file has one camera only; calibrate both in one Kalibr run")
        rgb = rgb and self.find_camera("rgb", rgb)
        thermal = self.find_camera("thermal", thermal, exclude=rgb)
        rgb = rgb or self.find_camera("rgb", exclude=thermal)
        pose = self._compute_pose(thermal) @ np.linalg.inv(self._compute_pose(rgb))
        plane_mapping = pose[:3, :3] + np.outer(pose[:3, 3], (0, 0, 1 / distance))
        lenses = self.get_lens(rgb), self.get_lens(thermal)
        homography = lenses[0].matrix @ np.linalg.inv(lenses[1].matrix @ plane_mapping)
        return RegistrationFile.from_homography(*lenses, homography)

    def _compute_pose(self, name: str) -> np.ndarray:
        """Return the 4x4 transform from the cameras' common frame to that of camera `name`."""
        entries = list(self._entries.values())
        transforms = [entry.T_cn_cnm1 for entry in entries[1:]]
        if all(transforms):
            transforms = transforms[: list(self._entries).index(name)]
        elif all(entry.T_cam_imu for entry in entries):
            transforms = [self._entries[name].T_cam_imu]
        else:
            raise UserError("the file has no extrinsics: each camera after cam0 needs T_cn_cnm1")
        pose = np.eye(4)
        for transform in transforms:
            pose = np.array(transform) @ pose
        rotation = pose[:3, :3]
        is_rotation = np.allclose(rotation @ rotation.T, np.eye(3), atol=0.01)
        if not (is_rotation and np.allclose(pose[3], (0, 0, 0, 1))):
            raise UserError(f"{name}: its extrinsics are not a rotation and a translation")
        return pose
