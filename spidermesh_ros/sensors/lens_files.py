"""Parsing of the calibration formats of camera_calibration, a printed CameraInfo and Kalibr."""

import re
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
)

from spidermesh_ros.errors import UserError, describe_error, prefix_errors
from spidermesh_ros.sensors.lens import Lens
from spidermesh_ros.utils.files import expand_user_path
from spidermesh_ros.utils.schema import parse_yaml

Format = TypeVar("Format", bound="ExternalFormat")
# OpenCV's header, tag and first marker, and the line that `ros2 topic echo` ends each message with.
_OPENCV_MARKUP = re.compile(rb"\A(\xef\xbb\xbf)?%YAML.*\s+(---)?|!!opencv-matrix")
_END_OF_MESSAGE = re.compile(rb"[\r\n]---(?=\s|$)")


def flatten_matrix(matrix: Any) -> Any:
    """Return the elements of a list of rows, or of a mapping of `rows`, `cols` and `data`.

    Any other value is returned unchanged, for the schema to validate.
    """
    values = matrix.get("data", matrix) if isinstance(matrix, dict) else matrix
    is_nested = isinstance(values, list) and all(isinstance(row, list) for row in values)
    if is_nested and len({len(row) for row in values}) == 1:
        return [value for row in values for value in row]
    return values


_Numbers = Annotated[tuple[float, ...], BeforeValidator(flatten_matrix)]
_FlatMatrix = Annotated[_Numbers, Field(min_length=9, max_length=9)]


class ExternalFormat(BaseModel):
    """The base schema for another tool's file format. Unknown keys are ignored."""

    model_config = ConfigDict(allow_inf_nan=False)

    @classmethod
    def validate_values(cls: type[Format], values: Any) -> Format:
        """Return an instance for the parsed YAML `values`; raise `UserError` if invalid."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise UserError(describe_error(error)) from None


class _CameraCalibration(ExternalFormat):
    # A lens that is pasted into a registration file may keep that file's keys.
    image_width: PositiveInt = Field(validation_alias=AliasChoices("image_width", "width"))
    image_height: PositiveInt = Field(validation_alias=AliasChoices("image_height", "height"))
    camera_matrix: _FlatMatrix
    distortion_model: str = ""
    distortion_coefficients: _Numbers = Field(
        validation_alias=AliasChoices("distortion_coefficients", "distortion")
    )

    def create_lens(self) -> Lens:
        """Return the lens; raise `UserError` if the calibration is invalid."""
        size, distortion = (self.image_width, self.image_height), self.distortion_coefficients
        return Lens(*size, self.camera_matrix, distortion, self.distortion_model)


class _Region(ExternalFormat):
    x_offset: int = 0
    y_offset: int = 0
    width: int = 0
    height: int = 0


class _CameraInfo(ExternalFormat):
    width: PositiveInt
    height: PositiveInt
    k: _FlatMatrix
    d: _Numbers
    distortion_model: str = ""
    binning_x: int = 0
    binning_y: int = 0
    roi: _Region | None = None


class _Kalibr(ExternalFormat):
    camera_model: str = "pinhole"
    intrinsics: tuple[float, ...]
    distortion_model: str
    distortion_coeffs: tuple[float, ...]
    resolution: tuple[PositiveInt, PositiveInt]

    def create_lens(self) -> Lens:
        """Return the lens; raise `UserError` if Kalibr's model is unsupported or incomplete."""
        if self.camera_model.lower() != "pinhole" or self.distortion_model == "fov":
            raise UserError(
                f"Kalibr's model {self.camera_model}-{self.distortion_model} is not supported; "
                "calibrate with pinhole-radtan, or pinhole-equi for a fisheye"
            )
        if len(self.intrinsics) != 4:
            raise UserError("intrinsics must be the four numbers fu, fv, pu, pv")
        fu, fv, pu, pv = self.intrinsics
        matrix = [fu, 0, pu, 0, fv, pv, 0, 0, 1]
        return Lens(*self.resolution, matrix, self.distortion_coeffs, self.distortion_model)


def parse_external_lens(values: dict[str, Any]) -> Lens | None:
    """Parse a lens from `values` in the Kalibr, camera_calibration or CameraInfo format.

    Returns:
        The lens, or None if `values` match none of the three formats.

    Raises:
        UserError: The format is recognized, but its values are invalid or unsupported.
    """
    if "intrinsics" in values:
        return _Kalibr.validate_values(values).create_lens()
    if values.keys() & {"image_width", "distortion_coefficients", "projection_matrix"}:
        return _CameraCalibration.validate_values(values).create_lens()
    if "k" in values or "K" in values:
        lower_case = {str(key).lower(): value for key, value in values.items()}
        return Lens.from_camera_info(_CameraInfo.validate_values(lower_case))
    return None


def read_calibration(path: Path) -> dict[str, Any]:
    """Return the first non-empty YAML document in the file at `path`, without OpenCV's markup.

    Raises:
        UserError: The file is unreadable or is not a YAML mapping.
    """
    with prefix_errors(path):
        text = _OPENCV_MARKUP.sub(b"", expand_user_path(path).read_bytes())
    documents = (parse_yaml(part, path) for part in _END_OF_MESSAGE.split(text))
    values = next(filter(None, documents), None)
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold 'key: value' lines")
    return values
