"""The configuration of a camera pair: its registration, thermal polarity and robot body mask."""

from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np

from spidermesh_ros.errors import UserError, create_choice_error
from spidermesh_ros.media.images import read_image
from spidermesh_ros.media.pixels import format_size
from spidermesh_ros.sensors.registration import (
    WORKING_DISTANCE,
    RegisteredThermal,
    Registration,
    Size,
    open_registration,
)
from spidermesh_ros.sensors.thermal_layout import crop_telemetry
from spidermesh_ros.sensors.valid_pixels import (
    invalidate_border,
    invalidate_pixels,
    invert_polarity,
)
from spidermesh_ros.utils.files import expand_user_path

PALETTES = ("auto", "white_hot", "black_hot")
_ASPECT_TOLERANCE = 0.02


class BodyMask:
    """A binary mask loaded from the image file at `path`.

    The image must be white on the robot's body and black or transparent elsewhere. A file that is
    unreadable or uniform raises `UserError`.
    """

    def __init__(self, path: str | Path) -> None:
        self._path = path
        image = read_image(expand_user_path(path))
        if image.ndim == 3:
            has_alpha = image.shape[2] == 4 and np.ptp(image[:, :, 3]) > 0
            image = image[:, :, 3] if has_alpha else image[:, :, :3].max(2)
        # Threshold at half the maximum, which handles 0/1 masks and JPEG's blurred edges.
        self._mask = (image > image.max() / 2).astype(np.uint8)
        if self._mask.all() or not self._mask.any():
            raise UserError(f"the body mask {path} must be white on the robot and black elsewhere")
        self._resized: dict[Size, np.ndarray] = {}

    def validate_size(self, rgb_size: Size) -> None:
        """Raise `UserError` if the aspect ratio differs from that of `rgb_size` (height, width)."""
        height, width = self._mask.shape
        if abs(rgb_size[1] * height / (rgb_size[0] * width) - 1) > _ASPECT_TOLERANCE:
            raise UserError(
                f"the body mask {self._path} is {width}x{height} and RGB is "
                f"{format_size(rgb_size)}; draw it on a frame of this camera"
            )

    def resize_mask(self, size: Size) -> np.ndarray:
        """Return the mask as a cached bool array of `size` (height, width)."""
        if size not in self._resized:
            resized = cv2.resize(self._mask, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
            self._resized[size] = resized.astype(bool)
        return self._resized[size]


@dataclass
class CameraSetup:
    """Converts raw thermal frames to white-hot, registered and masked images."""

    registration: Registration = field(default_factory=Registration)
    palette: str = "auto"
    body_mask: BodyMask | None = None
    _thermal_masks: dict[Size, np.ndarray] = field(default_factory=dict, init=False)

    def remove_telemetry(self, thermal: np.ndarray, rgb_size: Size | None) -> np.ndarray:
        """Return a thermal frame without the telemetry that its camera appends to the image."""
        if size := self.registration.calibrated_size:
            return crop_telemetry(thermal, keep_size=thermal.shape == size)
        return thermal if thermal.shape == rgb_size else crop_telemetry(thermal)

    def get_thermal_body_mask(self, size: Size) -> np.ndarray | None:
        """Return the body mask on a thermal grid of `size`, or None if none applies to it."""
        if not self.body_mask or self.registration.calibrated_size not in (None, size):
            return None
        if size not in self._thermal_masks:
            resize_mask = self.body_mask.resize_mask
            self._thermal_masks[size] = self.registration.project_mask(resize_mask, size)
        return self._thermal_masks[size]

    def register_thermal(self, thermal: np.ndarray, rgb_size: Size | None) -> RegisteredThermal:
        """Crop, convert to white-hot, warp and mask a thermal frame.

        Args:
            thermal: An HxW frame in the camera's units.
            rgb_size: The RGB height and width, or None if no RGB frame is known.

        Raises:
            UserError: The image sizes do not fit the registration.
        """
        return self.warp_thermal(self.prepare_thermal(thermal, rgb_size), rgb_size)

    def prepare_thermal(self, thermal: np.ndarray, rgb_size: Size | None) -> np.ndarray:
        """Crop and convert to white-hot: the first half of `register_thermal`, with its errors."""
        thermal = self.remove_telemetry(thermal, rgb_size)
        if error := self.registration.find_size_error(thermal.shape, rgb_size):
            raise error
        if self.palette == "black_hot":
            thermal = invert_polarity(invalidate_border(thermal))
        return thermal

    def warp_thermal(self, thermal: np.ndarray, rgb_size: Size | None) -> RegisteredThermal:
        """Warp and mask a result of `prepare_thermal`: the second half of `register_thermal`."""
        thermal, outside_view = self.registration.warp_thermal(thermal, rgb_size)
        if self.body_mask:
            thermal = invalidate_pixels(thermal, self.body_mask.resize_mask(thermal.shape))
        return RegisteredThermal(thermal, outside_view)


def open_camera_setup(
    registration: str | Path | None,
    thermal_palette: str = "auto",
    body_mask: str | Path | None = None,
    working_distance: float = WORKING_DISTANCE,
) -> CameraSetup:
    """Create the setup that the node's parameters of the same names describe.

    Args:
        registration: A registration file, a Kalibr camchain, "aligned", or None for the default.
        thermal_palette: One of `PALETTES`.
        body_mask: An image file that is white where the RGB camera sees the robot.
        working_distance: The distance in metres at which a camchain's cameras are registered.

    Raises:
        UserError: A file or the palette is invalid.
    """
    if thermal_palette not in PALETTES:
        raise create_choice_error("thermal_palette", thermal_palette, PALETTES)
    opened = open_registration(registration, working_distance)
    return CameraSetup(opened, thermal_palette, BodyMask(body_mask) if body_mask else None)
