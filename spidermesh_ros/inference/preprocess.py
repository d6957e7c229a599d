"""Preprocessing of camera images: registration, resizing, thermal scaling and letterboxing.

The node, export, training and teachers all use this module. An extracted data set stores the
registered images, and the later steps depend only on those, so a stored frame and the live frame
give identical network inputs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from spidermesh_ros.errors import UserError
from spidermesh_ros.inference.letterbox import Letterbox, Size
from spidermesh_ros.media.pixels import check_size, convert_to_thermal
from spidermesh_ros.sensors.camera_setup import CameraSetup
from spidermesh_ros.sensors.thermal import ThermalHandling
from spidermesh_ros.sensors.valid_pixels import resample_thermal


@dataclass(frozen=True)
class PreprocessedFrame:
    """uint8 images of the letterbox's content size. A missing camera's image is None."""

    rgb: np.ndarray | None
    thermal: np.ndarray | None
    letterbox: Letterbox

    def create_network_inputs(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the padded RGB and thermal images. A missing one is black, as in training."""
        return self.letterbox.fit_image(self.rgb, (3,)), self.letterbox.fit_image(self.thermal)


@dataclass
class RawFrame:
    """Validated images at their cameras' sizes. A missing or ignored camera's image is None."""

    rgb: np.ndarray | None
    thermal: np.ndarray | None  # white-hot, without telemetry, in the camera's units
    letterbox: Letterbox
    handling: ThermalHandling | None
    camera_setup: CameraSetup

    @cached_property
    def registered_thermal(self) -> np.ndarray | None:
        """`thermal` on the RGB pixel grid, before resizing and scaling."""
        if self.thermal is None:
            return None
        return self.camera_setup.warp_thermal(self.thermal, self.letterbox.source).thermal

    def resize_thermal(self) -> np.ndarray:
        """Return `registered_thermal`, which must not be None, at the letterbox's content size."""
        assert self.registered_thermal is not None
        if self.letterbox.content == self.letterbox.source:
            return self.registered_thermal
        return resample_thermal(self.registered_thermal, self.letterbox.resize_image)

    def preprocess_images(self) -> PreprocessedFrame:
        """Register, resize and scale both images on the host."""
        rgb = None if self.rgb is None else self.letterbox.resize_image(self.rgb)
        if self.thermal is None or self.handling is None:
            return PreprocessedFrame(rgb, None, self.letterbox)
        return PreprocessedFrame(rgb, self.handling.to_uint8(self.resize_thermal()), self.letterbox)


def preprocess_images(
    rgb: np.ndarray | None,
    thermal: np.ndarray | None,
    input_size: Size | Callable[[Size], Size],
    handling: ThermalHandling | None,
    camera_setup: CameraSetup | None = None,
    rgb_size: tuple[int, int] | None = None,
) -> PreprocessedFrame:
    """Register, resize and scale one frame. Arguments and errors are as in `create_raw_frame`."""
    frame = create_raw_frame(rgb, thermal, input_size, handling, camera_setup, rgb_size)
    return frame.preprocess_images()


def create_raw_frame(
    rgb: np.ndarray | None,
    thermal: np.ndarray | None,
    input_size: Size | Callable[[Size], Size],
    handling: ThermalHandling | None,
    camera_setup: CameraSetup | None = None,
    rgb_size: tuple[int, int] | None = None,
) -> RawFrame:
    """Validate one frame's images and choose their letterbox.

    Args:
        rgb: HxWx3 uint8, or None.
        thermal: HxW in the camera's units, or None.
        input_size: The network's (height, width), or a function from the image's size to it.
        handling: The thermal scaling. If None, `thermal` is ignored.
        camera_setup: The registration, palette and body mask; by default, the images are aligned.
        rgb_size: The RGB camera's (height, width), used if `rgb` is None.

    Raises:
        UserError: No usable image is passed, or an image has an invalid type, shape or size.
    """
    setup = camera_setup or CameraSetup()
    if rgb is not None:
        _validate_rgb(rgb)
        rgb_size = rgb.shape[0], rgb.shape[1]
    if thermal is not None and handling is not None:
        _validate_thermal(thermal)
        thermal = setup.prepare_thermal(convert_to_thermal(thermal), rgb_size)
        height, width = setup.registration.get_output_size(thermal.shape, rgb_size)
    elif rgb is not None:
        thermal, (height, width) = None, rgb.shape[:2]
    else:
        required = "an RGB or a thermal image" if handling else "an RGB image"
        raise UserError(f"the model needs {required}")
    source = height, width
    letterbox = Letterbox(source, input_size(source) if callable(input_size) else input_size)
    return RawFrame(rgb, thermal, letterbox, handling, setup)


def _validate_rgb(rgb: np.ndarray) -> None:
    if not isinstance(rgb, np.ndarray) or rgb.shape[2:] != (3,) or rgb.dtype != np.uint8:
        raise UserError(f"rgb must be an HxWx3 uint8 array, not {_describe_array(rgb)}")
    check_size(*rgb.shape[:2])


def _validate_thermal(thermal: np.ndarray) -> None:
    if (
        not isinstance(thermal, np.ndarray)
        or thermal.ndim < 2
        or thermal.shape[2:] not in ((), (1,), (3,), (4,))
        or thermal.dtype.kind not in "uif"
    ):
        raise UserError(f"thermal must be an HxW array of numbers, not {_describe_array(thermal)}")
    check_size(*thermal.shape[:2])


def _describe_array(value: object) -> str:
    return f"{value.shape} {value.dtype}" if isinstance(value, np.ndarray) else type(value).__name__
