"""The schema of the registration file, and the remap grid that is computed from it."""

from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, BeforeValidator, PositiveInt, model_validator

from spidermesh_ros.media.pixels import check_size
from spidermesh_ros.sensors.lens import Lens
from spidermesh_ros.sensors.lens_files import flatten_matrix, parse_external_lens
from spidermesh_ros.utils.schema import Schema

FORMAT = 1


def _to_rows(values: Any) -> Any:
    """Reshape nine numbers, as CameraInfo and most calibration tools print them, to three rows."""
    values = flatten_matrix(values)
    is_flat = isinstance(values, list | tuple) and len(values) == 9
    return [values[0:3], values[3:6], values[6:9]] if is_flat else values


def _check_rank(rows: Any) -> Any:
    if np.linalg.matrix_rank(np.array(rows)) < 3:
        raise ValueError("the matrix cannot be inverted")
    return rows


_Row = tuple[float, float, float]
Matrix = Annotated[tuple[_Row, _Row, _Row], BeforeValidator(_to_rows), AfterValidator(_check_rank)]


class CameraEntry(Schema):
    """One camera's image size and optional intrinsics. Other tools' formats are accepted too."""

    width: PositiveInt
    height: PositiveInt
    camera_matrix: Matrix | None = None
    distortion: Annotated[tuple[float, ...], BeforeValidator(flatten_matrix)] = ()
    distortion_model: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _convert_external_format(cls, values: Any) -> Any:
        lens = parse_external_lens(values) if isinstance(values, dict) else None
        return _to_entry(lens) if lens else values

    @model_validator(mode="after")
    def _check_camera(self) -> "CameraEntry":
        check_size(self.height, self.width)
        self.get_lens()
        return self

    @property
    def size(self) -> tuple[int, int]:
        """The image's (height, width), in pixels."""
        return self.height, self.width

    def get_lens(self) -> Lens | None:
        """Return the lens, or None if the image has no distortion.

        Raises:
            ValueError: Distortion is specified without `camera_matrix`.
        """
        if not (self.distortion or self.distortion_model):
            return None
        if not self.camera_matrix:
            raise ValueError("distortion needs a camera_matrix")
        model = self.distortion_model or ""
        lens = Lens(self.width, self.height, self.camera_matrix, self.distortion, model)
        return lens if lens.has_distortion else None


def _to_entry(camera: Lens | tuple[int, ...]) -> dict[str, Any]:
    if not isinstance(camera, Lens):
        return {"width": camera[1], "height": camera[0]}
    return _to_entry(camera.size) | {
        "camera_matrix": camera.matrix.tolist(),
        "distortion": camera.distortion,
        "distortion_model": camera.model,
    }


class RegistrationFile(Schema):
    """The two cameras and the homography between them."""

    format: int = FORMAT
    rgb: CameraEntry
    thermal: CameraEntry
    homography: Matrix  # from undistorted thermal pixels to undistorted RGB pixels

    @model_validator(mode="before")
    @classmethod
    def _check_format(cls, values: Any) -> Any:
        if isinstance(values, dict) and str(values.get("format", FORMAT)) != str(FORMAT):
            raise ValueError(f"format {values['format']} needs a newer spidermesh_ros")
        return values

    @classmethod
    def from_homography(
        cls, rgb: Lens | tuple[int, ...], thermal: Lens | tuple[int, ...], homography: np.ndarray
    ) -> "RegistrationFile":
        """Create a registration, or raise `UserError` if the values are invalid.

        Args:
            rgb: The RGB camera's lens, or the shape of its image if it has no distortion.
            thermal: The same for the thermal camera.
            homography: The 3x3 mapping from undistorted thermal to undistorted RGB pixels.
        """
        cameras = {"rgb": _to_entry(rgb), "thermal": _to_entry(thermal)}
        return cls.validate_values(
            cameras | {"homography": homography.tolist()}, "the registration"
        )

    def compute_remap_grid(self) -> np.ndarray:
        """Return each RGB pixel's thermal (x, y) as HxWx2 float32, with NaN where undefined."""
        rows, columns = np.indices(self.rgb.size, float).reshape(2, -1)
        # Coordinates stay homogeneous, as a fisheye's field of view may exceed 180 degrees.
        points = np.column_stack([columns, rows, np.ones_like(rows)])
        if lens := self.rgb.get_lens():
            points = lens.unproject_pixels(points[:, :2]) @ lens.matrix.T
        homography = np.array(self.homography)
        # A homography's scale may be negative, so "in front" is the sign at the thermal centre.
        front = homography[2] @ (self.thermal.width / 2, self.thermal.height / 2, 1)
        points = points @ np.linalg.inv(homography).T * np.sign(front)
        if lens := self.thermal.get_lens():
            pixels = lens.project_rays(points @ np.linalg.inv(lens.matrix).T)
        else:
            points[points[:, 2] <= 0] = np.nan
            pixels = points[:, :2] / points[:, 2:]
        return pixels.reshape(*self.rgb.size, 2).astype(np.float32)
