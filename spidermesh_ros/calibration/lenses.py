"""Reading existing camera intrinsics, and undistorting points and images with them."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from spidermesh_ros.bags.reader import Bag, open_bag
from spidermesh_ros.bags.topics import CameraTopics
from spidermesh_ros.errors import UserError, prefix_errors
from spidermesh_ros.media.pixels import format_size
from spidermesh_ros.sensors.camchain import Camchain, is_camchain
from spidermesh_ros.sensors.frames import CAMERA_DISPLAY_NAMES, CAMERAS, Camera
from spidermesh_ros.sensors.lens import Lens
from spidermesh_ros.sensors.lens_files import parse_external_lens, read_calibration

_LOGGER = logging.getLogger(__name__)

Lenses = dict[Camera, Lens]
Sizes = dict[Camera, tuple[int, ...]]


def read_lens(path: Path, camera: Camera, size: tuple[int, ...], topic: str | None) -> Lens:
    """Read one camera's intrinsics from a calibration file.

    Args:
        path: A file from camera_calibration or Kalibr, or an echoed camera_info message.
        camera: The camera to read.
        size: The camera's image shape, which the calibration must match.
        topic: Selects among the cameras of a camchain.

    Raises:
        UserError: If the format is unknown or the calibrated size differs from `size`.
    """
    values = read_calibration(path)
    with prefix_errors(path):
        if is_camchain(values):
            chain = Camchain(values)
            return _validate_size(chain.get_lens(chain.find_camera(camera, topic)), camera, size)
        if lens := parse_external_lens(values):
            return _validate_size(lens, camera, size)
        raise UserError("not a camera_calibration file, a Kalibr camchain or an echoed camera_info")


def read_recorded_lenses(path: Path, topics: CameraTopics, sizes: Sizes) -> Lenses:
    """Read intrinsics from the camera_info topic next to each image topic of the bag `path`.

    Only the cameras in `sizes` are read. A camera without a calibration is omitted from the result;
    so is one with an unusable calibration, with a warning.
    """
    lenses = {}
    with open_bag(path) as bag:
        resolved = topics.resolve_topics(bag)
        for camera in (camera for camera in CAMERAS if camera in sizes):
            try:
                if lens := _read_camera_info(bag, getattr(resolved, camera)):
                    lenses[camera] = _validate_size(lens, camera, sizes[camera])
            except UserError as error:
                name = CAMERA_DISPLAY_NAMES[camera]
                _LOGGER.warning(f"the {name} camera_info is not used: {error}")
    return lenses


def _read_camera_info(bag: Bag, topic: str) -> Lens | None:
    """Return the intrinsics for the image `topic`, or None if it has none or is rectified."""
    namespace, slash, name = re.sub("/(compressed|zstd)$", "", topic).rpartition("/")
    info_topic = f"{namespace}{slash}camera_info"
    if bag.types.get(info_topic) != "sensor_msgs/msg/CameraInfo" or "rect" in name:
        return None
    _, _, info = next(bag.read_messages([info_topic]))
    # A driver without a calibration publishes zeros.
    if info is None or not getattr(info, "k" if hasattr(info, "k") else "K")[0]:
        return None
    return Lens.from_camera_info(info)


def _validate_size(lens: Lens, camera: Camera, size: tuple[int, ...]) -> Lens:
    if lens.size != size[:2]:
        actual = f"{CAMERA_DISPLAY_NAMES[camera]} is {format_size(size)}"
        raise UserError(f"the lens was calibrated at {format_size(lens.size)}, but {actual}")
    return lens


def undistort_points(pixels: np.ndarray, lens: Lens | None) -> np.ndarray:
    """Undistort Nx2 `pixels`; invalid points become NaN. Without a `lens`, return the input."""
    if lens is None:
        return pixels
    points = lens.unproject_pixels(pixels) @ lens.matrix.T
    points[points[:, 2] <= 0] = np.nan
    return points[:, :2] / points[:, 2:]


def undistort_images(images: Sequence[np.ndarray], lens: Lens | None) -> Sequence[np.ndarray]:
    """Undistort `images`, keeping the camera matrix. Without distortion, return the input."""
    if lens is None or not lens.has_distortion:
        return images
    rows, columns = np.indices(lens.size, float).reshape(2, -1)
    rays = np.column_stack([columns, rows, np.ones_like(rows)]) @ np.linalg.inv(lens.matrix).T
    grid = np.nan_to_num(lens.project_rays(rays)).reshape(*lens.size, 2).astype(np.float32)
    x, y = cv2.split(grid)
    # Replicate the border, since a black one would be the strongest edge in the image.
    return [cv2.remap(i, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE) for i in images]
