"""The RGB camera's intrinsics, from its latest CameraInfo message."""

import re
from typing import Any

from spidermesh_ros.errors import Suggestion, UserError
from spidermesh_ros.media.pixels import format_size
from spidermesh_ros.sensors.lens import Lens

# A rectified image shares the raw image's camera_info, so only its topic's name identifies it.
_RECTIFIED_TOPIC = re.compile(r"(^|[/_])(rect|rectified|undistorted)($|[/_])")
# The principal point's distance from the centre, as a fraction of the image's size.
_MAX_HORIZONTAL_OFFSET, _MAX_DIAGONAL_OFFSET = 0.11, 0.08
# Offsets that are both this large, and equal within the tolerance, are those of a scaled matrix.
_MIN_SCALED_OFFSET, _SCALED_OFFSET_TOLERANCE = 0.14, 0.05
_MAX_ASPECT_RATIO = 1.2  # of the two focal lengths
_MIN_FOCAL_LENGTH = 0.05  # image widths


class CameraInfoCache:
    """Hold the latest CameraInfo, as `message`, for the images on `rgb_topic`."""

    def __init__(self, rgb_topic: str) -> None:
        self.message: Any = None
        self.rectification = "auto"  # the node's parameter
        self._has_rectified_name = bool(_RECTIFIED_TOPIC.search(rgb_topic))
        self._values: object = None
        self._lenses: dict[bool, Lens | UserError] = {}

    def get_lens(self, rectified: bool = False) -> Lens | UserError | None:
        """Return the lens, the error for an invalid message, or None if there is no message.

        `rectified` selects the rectified image's lens whatever the topic. A lens is created only
        when the calibration values change.
        """
        info, by_name = self.message, self.rectification == "auto" and self._has_rectified_name
        rectified = rectified or by_name or self.rectification == "rectified"
        if info is None:
            return None
        values = (
            info.width, info.height, info.distortion_model, info.binning_x, info.binning_y,
            info.header.frame_id, info.roi, *info.k, *info.p, *info.r, *info.d,
        )  # fmt: skip
        if values != self._values:
            self._values, self._lenses = values, {}
        if rectified not in self._lenses:
            try:
                self._lenses[rectified] = Lens.from_camera_info(info, rectified)
                _check_camera_matrix(info)
            except UserError as error:
                self._lenses[rectified] = UserError(f"the camera_info cannot be used: {error}")
        return self._lenses[rectified]

    def check_resolution(self) -> None:
        """Raise a UserError if a usable calibration seems to be for another image size."""
        if not isinstance(self.get_lens(), Lens):
            return
        info = self.message
        fx, _, cx, _, fy, cy = info.k[:6]
        x, y = _compute_center_offset(info)
        is_scaled = x * y > 0 and min(abs(x), abs(y)) > _MAX_DIAGONAL_OFFSET
        is_stretched = max(fx, fy) > _MAX_ASPECT_RATIO * min(fx, fy)
        if is_scaled or is_stretched or abs(x) > _MAX_HORIZONTAL_OFFSET:
            raise UserError(
                f"the camera_info's principal point ({cx:.0f}, {cy:.0f}) and focal lengths "
                f"({fx:.0f}, {fy:.0f}) do not fit {info.width}x{info.height}, so ranges may be "
                "wrong; calibrate at this resolution, or describe a cropped image with roi"
            )


def _compute_center_offset(info: Any) -> tuple[float, float]:
    """Return the principal point's offset from the centre, as fractions of the image's size."""
    return info.k[2] / info.width - 0.5, info.k[5] / info.height - 0.5


def _check_camera_matrix(info: Any) -> None:
    """Raise a UserError if K cannot be in pixels of the message's image size."""
    fx, _, cx, _, fy, cy = info.k[:6]
    size = f"{info.width}x{info.height}"
    if not (0 < cx < info.width and 0 < cy < info.height):
        raise UserError(
            f"its principal point ({cx:g}, {cy:g}) is outside the {size} image; "
            "calibrate at this resolution"
        )
    if min(fx, fy) <= _MIN_FOCAL_LENGTH * info.width:
        raise UserError(f"its focal length {min(fx, fy):g} is too small for {size}; give pixels")
    x, y = _compute_center_offset(info)
    if min(abs(x), abs(y)) > _MIN_SCALED_OFFSET and abs(x - y) < _SCALED_OFFSET_TOLERANCE:
        raise UserError(
            f"its principal point ({cx:.0f}, {cy:.0f}) is that of an image {1 + x + y:.1f} times "
            f"as large as {size}; calibrate at this resolution, or describe a crop with roi"
        )


def validate_lens(lens: Lens | UserError | None, shape: tuple[int, ...]) -> Lens:
    """Return `lens` if it is a Lens for images of `shape`, and otherwise raise a UserError."""
    if lens is None:
        raise UserError(
            "there is no camera_info; calibrate the RGB camera and publish rgb/camera_info, or set",
            Suggestion("camera_info", "TOPIC"),
        )
    if isinstance(lens, UserError):
        raise UserError(str(lens))
    if lens.size != shape:
        raise UserError(
            f"the camera_info is for {lens.width}x{lens.height} and the image is "
            f"{format_size(shape)}; give the camera_info of this image"
        )
    return lens
