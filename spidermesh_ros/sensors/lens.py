"""Camera intrinsics and lens distortion: conversion between pixels and rays.

Rays are in the optical frame: x to the right, y down, z forward.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from spidermesh_ros.errors import UserError, create_choice_error

PLUMB_BOB, RATIONAL, EQUIDISTANT = "plumb_bob", "rational_polynomial", "equidistant"
# Includes the names that Kalibr and OpenCV use.
_MODELS = {
    **dict.fromkeys((PLUMB_BOB, "radtan", "none"), PLUMB_BOB),
    RATIONAL: RATIONAL,
    **dict.fromkeys((EQUIDISTANT, "equi", "fisheye"), EQUIDISTANT),
}
_TABLE_ROWS = 8192
_TANGENTIAL_ITERATIONS = 8
_MAX_AXIAL_OFFSET = 0.01  # metres; rectified stereo cameras lie in one plane


class Lens:
    """The intrinsics and the distortion model of a camera.

    Attributes:
        rotation: The 3x3 rotation of this camera's rays into its CameraInfo's frame.
        origin: The optical centre in that frame, in metres; it is not 0 for a second stereo camera.
    """

    def __init__(
        self,
        width: int,
        height: int,
        camera_matrix: Any,
        distortion: Sequence[float] = (),
        model: str = PLUMB_BOB,
    ) -> None:
        """Validate the calibration and tabulate its radial distortion.

        Args:
            width: The image width, in pixels.
            height: The image height, in pixels.
            camera_matrix: The 3x3 intrinsic matrix, nested or as nine numbers.
            distortion: k1, k2, p1, p2[, k3[, k4, k5, k6]], or k1 to k4 for a fisheye.
            model: The name of the distortion model in ROS, Kalibr or OpenCV.

        Raises:
            UserError: The matrix, the model name or the coefficient count is invalid.
        """
        self.width, self.height = width, height
        self.rotation, self.origin = np.eye(3), np.zeros(3)
        self.matrix = np.array(camera_matrix, float).reshape(3, 3)
        if not (np.isfinite(self.matrix).all() and (self.matrix.diagonal() > 0).all()):
            raise UserError("the camera matrix has no focal length; is the camera calibrated?")
        name = model.strip().lower() or PLUMB_BOB
        if name not in _MODELS:
            raise create_choice_error("distortion model", model, _MODELS)
        self.model = _MODELS[name]
        self.distortion = tuple(map(float, distortion))
        if not np.isfinite(self.distortion).all():
            raise UserError("the distortion coefficients must be finite; calibrate the camera")
        # Drivers pad the list with zeros.
        max_count = 4 if self.model == EQUIDISTANT else 8
        if any(self.distortion[max_count:]) or len(self.distortion) in (1, 2, 3, 6, 7):
            counts = "4" if self.model == EQUIDISTANT else "4, 5 or 8"
            raise UserError(f"{self.model} distortion needs {counts} numbers")
        self.distortion = self.distortion[:max_count]
        self._coefficients = (*self.distortion, *[0.0] * 8)[:8]
        self._angles, self._radii = self._create_radial_table()

    @classmethod
    def from_camera_info(cls, info: Any, rectified: bool = False) -> "Lens":
        """Create a lens from a ROS 1 or ROS 2 CameraInfo, applying its ROI and binning.

        With `rectified`, the result describes the rectified image and has no distortion. An invalid
        calibration raises `UserError`.
        """

        def get_field(name: str) -> Any:
            return getattr(
                info, name, getattr(info, name.upper(), np.zeros(12 if name == "p" else 9))
            )

        matrix = np.array(get_field("k"), float).reshape(3, 3)
        if rectified and get_field("p")[0]:
            matrix = np.array(get_field("p"), float).reshape(3, 4)[:, :3]
        size = np.array([info.width, info.height])
        roi = getattr(info, "roi", None)
        if roi and roi.width and roi.height:
            matrix[:2, 2] -= roi.x_offset, roi.y_offset
            size = np.array([roi.width, roi.height])
        binning = np.array([getattr(info, f"binning_{axis}", 0) or 1 for axis in "xy"])
        matrix[:2] /= binning[:, None]
        width, height = map(int, size // binning)
        distortion = () if rectified else (get_field("d"), info.distortion_model)
        lens = cls(width, height, matrix, *distortion)
        frame_id = getattr(getattr(info, "header", None), "frame_id", "")
        rotation, lens.origin = _read_stereo_pose(get_field("r"), get_field("p"), frame_id)
        if not rectified:
            lens.rotation = rotation
        return lens

    @property
    def size(self) -> tuple[int, int]:
        """The image's (height, width), in pixels."""
        return self.height, self.width

    @property
    def has_distortion(self) -> bool:
        """Whether the lens differs from an ideal pinhole."""
        return self.model == EQUIDISTANT or any(self.distortion)

    def unproject_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Convert Nx2 pixels (x, y) to Nx3 unit rays, with NaN outside the model's domain."""
        inverse = np.linalg.inv(self.matrix)
        distorted = np.asarray(pixels, float) @ inverse[:2, :2].T + inverse[:2, 2]
        rays = self._undistort_points(distorted)
        if self.model != EQUIDISTANT and any(self._coefficients[2:4]):
            for _ in range(_TANGENTIAL_ITERATIONS):
                tangential = self._compute_tangential(rays[:, :2] / rays[:, 2:])
                rays = self._undistort_points(distorted - tangential)
        return rays

    def project_rays(self, rays: np.ndarray) -> np.ndarray:
        """Convert Nx3 rays of any length to Nx2 pixels (x, y); NaN outside the model's domain."""
        rays = np.asarray(rays, float)
        lateral = np.hypot(rays[:, 0], rays[:, 1])
        angles = np.arctan2(lateral, rays[:, 2])
        angles[angles > self._angles[-1]] = np.nan
        direction = rays[:, :2] / np.maximum(lateral, 1e-300)[:, None]
        distorted = direction * self._compute_radii(angles)[:, None]
        if self.model != EQUIDISTANT:
            distorted += self._compute_tangential(direction * np.tan(angles)[:, None])
        return distorted @ self.matrix[:2, :2].T + self.matrix[:2, 2]

    def _compute_radii(self, angles: np.ndarray) -> np.ndarray:
        """Return the distorted radius, in focal lengths, for `angles` from the optical axis."""
        if self.model == EQUIDISTANT:
            k1, k2, k3, k4 = self._coefficients[:4]
            a2 = angles**2
            return angles * (1 + a2 * (k1 + a2 * (k2 + a2 * (k3 + a2 * k4))))
        k1, k2, _, _, k3, k4, k5, k6 = self._coefficients
        r = np.tan(angles)
        r2 = r * r
        return r * (1 + r2 * (k1 + r2 * (k2 + r2 * k3))) / (1 + r2 * (k4 + r2 * (k5 + r2 * k6)))

    def _create_radial_table(self) -> tuple[np.ndarray, np.ndarray]:
        """Tabulate angles and radii for as long as the distortion polynomial is increasing.

        Beyond that angle, it would map rays from outside the field of view back into the image.
        """
        max_angle = np.radians(179 if self.model == EQUIDISTANT else 89)
        angles = np.linspace(0, max_angle, _TABLE_ROWS)
        radii = self._compute_radii(angles)
        end = int(np.argmin(np.append(np.diff(radii) > 0, False))) + 1
        return angles[:end], radii[:end]

    def _undistort_points(self, distorted: np.ndarray) -> np.ndarray:
        radii = np.hypot(distorted[:, 0], distorted[:, 1])
        angles = np.interp(radii, self._radii, self._angles, right=np.nan)
        scale = np.sin(angles) / np.maximum(radii, 1e-300)
        return np.column_stack([distorted * scale[:, None], np.cos(angles)])

    def _compute_tangential(self, points: np.ndarray) -> np.ndarray:
        p1, p2 = self._coefficients[2:4]
        x, y = points.T
        r2 = x * x + y * y
        return np.column_stack(
            [2 * p1 * x * y + p2 * (r2 + 2 * x * x), 2 * p2 * x * y + p1 * (r2 + 2 * y * y)]
        )


def _read_stereo_pose(r: Any, p: Any, frame_id: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the raw camera's rotation and optical centre in `frame_id`, from R and P."""
    rotation, projection = np.array(r, float).reshape(3, 3), np.array(p, float).reshape(3, 4)
    if not (np.isfinite(rotation).all() and np.isfinite(projection).all()):
        raise UserError("R and P must be finite; calibrate the camera")
    # Some RGB-D drivers store the extrinsics of their depth camera here.
    if abs(projection[2, 3]) > _MAX_AXIAL_OFFSET:
        return np.eye(3), np.zeros(3)
    if not np.allclose(rotation @ rotation.T, np.eye(3), atol=0.01):
        if rotation.any():
            raise UserError("R is not a rotation matrix; calibrate the camera")
        rotation = np.eye(3)
    # A right camera with a frame of its own, as on a ZED, has its baseline in TF already.
    has_own_frame = "right" in frame_id.lower() and "left" not in frame_id.lower()
    if has_own_frame or not np.linalg.det(projection[:, :3]):
        return rotation, np.zeros(3)
    return rotation, -np.linalg.solve(projection[:, :3], projection[:, 3])
