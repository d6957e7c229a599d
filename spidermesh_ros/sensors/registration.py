"""Registration: resampling the thermal image onto the RGB image's pixel grid."""

from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from spidermesh_ros.errors import Suggestion, UserError, prefix_errors
from spidermesh_ros.media.pixels import format_size
from spidermesh_ros.sensors.camchain import Camchain, is_camchain
from spidermesh_ros.sensors.lens_files import parse_external_lens, read_calibration
from spidermesh_ros.sensors.registration_file import RegistrationFile
from spidermesh_ros.sensors.valid_pixels import (
    invalidate_border,
    resample_thermal,
)
from spidermesh_ros.utils.files import expand_user_path

ALIGNED = "aligned"
WORKING_DISTANCE = 10.0  # metres
Size = tuple[int, ...]  # height, width
RemapMaps = tuple[np.ndarray, np.ndarray | None]  # the two maps of `cv2.remap`


class RegisteredThermal(NamedTuple):
    """A thermal image on the RGB pixel grid."""

    thermal: np.ndarray  # in the camera's own units
    outside_view: np.ndarray | None = None  # outside the thermal field of view


class Registration:
    """The default registration, under which only images of equal size may be fused."""

    setting = ""  # the argument from which `open_registration` recreates it in any process
    calibrated_size: Size | None = None  # of the thermal image, if a file specifies it

    def project_mask(self, resize_mask: Callable[[Size], np.ndarray], size: Size) -> np.ndarray:
        """Return a mask of RGB pixels on the thermal grid of `size`.

        `resize_mask` returns the bool mask at any height and width.
        """
        return resize_mask(size)

    def find_size_error(self, thermal_size: Size, rgb_size: Size | None) -> UserError | None:
        """Return the reason that images of these sizes cannot be fused, or None if they can."""
        if rgb_size in (None, thermal_size):
            return None
        assert rgb_size is not None
        return UserError(
            f"thermal is {format_size(thermal_size)} and RGB is {format_size(rgb_size)}, so they "
            "are not registered; create a registration file with `spidermesh calibrate` or, if "
            "both show the same view, set",
            Suggestion("registration", ALIGNED),
        )

    def warp_thermal(self, thermal: np.ndarray, rgb_size: Size | None) -> RegisteredThermal:
        """Resample an image whose size passed `find_size_error` onto the RGB pixel grid."""
        if rgb_size is None or rgb_size == thermal.shape:
            return RegisteredThermal(thermal)
        resize = partial(cv2.resize, dsize=rgb_size[::-1])
        return RegisteredThermal(resample_thermal(invalidate_border(thermal), resize))

    def get_output_size(self, thermal_size: Size, rgb_size: Size | None) -> Size:
        """Return the (height, width) of `warp_thermal`'s result."""
        return rgb_size or thermal_size

    def get_outside_view(self) -> np.ndarray | None:
        """Return the bool mask of RGB pixels that the thermal camera misses, if it is known."""
        return None

    def get_remap_maps(self, dtype: np.dtype) -> RemapMaps | None:
        """Return the maps with which `warp_thermal` remaps an image of `dtype`, if it has any."""
        return None


class _AlignedRegistration(Registration):
    setting = ALIGNED

    def find_size_error(self, thermal_size: Size, rgb_size: Size | None) -> UserError | None:
        return None


class _CalibratedRegistration(Registration):
    def __init__(self, path: Path, file: RegistrationFile) -> None:
        self._path, self.setting = path, str(path.resolve())
        self._file, self.calibrated_size = file, file.thermal.size
        pixels = file.compute_remap_grid()
        last = np.array([file.thermal.width - 1, file.thermal.height - 1], np.float32)
        self._unseen = ~np.asarray(((pixels >= -0.5) & (pixels <= last + 0.5)).all(2))
        if self._unseen.all():
            raise UserError(f"{path} puts the thermal image wholly outside the RGB image")
        # Replicate the edge pixels, so that interpolation does not blend them with the black fill.
        pixels = np.clip(pixels, 0, last)
        pixels[self._unseen] = -10
        self._maps = cv2.convertMaps(pixels[:, :, 0].copy(), pixels[:, :, 1].copy(), cv2.CV_16SC2)

    def project_mask(self, resize_mask: Callable[[Size], np.ndarray], size: Size) -> np.ndarray:
        columns, rows = self._maps[0][resize_mask(self._unseen.shape) & ~self._unseen].T
        mask = np.zeros(size, np.uint8)
        mask[rows, columns] = 1
        # Where thermal has the higher resolution, dilation fills the gaps between mapped pixels.
        return cv2.dilate(mask, np.ones((3, 3), np.uint8)).astype(bool)

    def find_size_error(self, thermal_size: Size, rgb_size: Size | None) -> UserError | None:
        for camera, lens, size in (
            ("thermal", self._file.thermal, thermal_size),
            ("RGB", self._file.rgb, rgb_size),
        ):
            if size and size != lens.size:
                return UserError(
                    f"{camera} is {format_size(size)}, but the registration {self._path} was made "
                    f"for {format_size(lens.size)}; calibrate at this size"
                )
        return None

    def warp_thermal(self, thermal: np.ndarray, rgb_size: Size | None) -> RegisteredThermal:
        warped = resample_thermal(invalidate_border(thermal), self._remap_image)
        return RegisteredThermal(warped, self._unseen)

    def get_output_size(self, thermal_size: Size, rgb_size: Size | None) -> Size:
        return self._unseen.shape

    def get_outside_view(self) -> np.ndarray | None:
        return self._unseen

    def get_remap_maps(self, dtype: np.dtype) -> RemapMaps:
        # A float map is twice as fast in OpenCV 5, but there it rounds 8 bits unlike OpenCV 4.
        return self._maps if dtype == np.uint8 else (self._float_map, None)

    @cached_property
    def _float_map(self) -> np.ndarray:
        return cv2.convertMaps(self._maps[0], self._maps[1], cv2.CV_32FC2)[0]

    def _remap_image(self, image: np.ndarray) -> np.ndarray:
        return remap_image(image, self.get_remap_maps(image.dtype))


def remap_image(image: np.ndarray, maps: RemapMaps) -> np.ndarray:
    """Sample `image` bilinearly at `maps`, with 0 outside the image."""
    return cv2.remap(image, *maps, cv2.INTER_LINEAR)  # type: ignore[arg-type]


def open_registration(
    setting: str | Path | None, working_distance: float = WORKING_DISTANCE
) -> Registration:
    """Create the registration that the `registration` parameter describes.

    Args:
        setting: A registration file, a Kalibr camchain, "aligned", or None for the default.
        working_distance: The distance in metres at which a camchain's cameras are registered.

    Raises:
        UserError: The file is missing or invalid.
    """
    if file := read_registration(setting, working_distance):
        return _CalibratedRegistration(expand_user_path(setting or ""), file)
    return _AlignedRegistration() if setting else Registration()


def read_registration(
    setting: str | Path | None, working_distance: float = WORKING_DISTANCE
) -> RegistrationFile | None:
    """Read the file that `setting` names, or return None if it names none.

    This is fast, since no remap grid is computed. The arguments and errors are those of
    `open_registration`.
    """
    if not setting or setting == ALIGNED:
        return None
    path = expand_user_path(setting)
    if not path.is_file():
        raise UserError(f"registration '{setting}' is neither a file nor '{ALIGNED}'")
    values = read_calibration(path)
    with prefix_errors(path):
        if is_camchain(values):
            return Camchain(values).compute_registration(working_distance)
        if parse_external_lens(values):
            raise UserError(
                "this is one camera's lens; give it to `spidermesh calibrate` as --rgb-lens or "
                "--thermal-lens"
            )
    return RegistrationFile.validate_values(values, path)
