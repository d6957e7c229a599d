"""Sampling unregistered image pairs evenly from a bag or an image directory."""

from pathlib import Path

import numpy as np

from spidermesh_ros.bags.reader import open_bag
from spidermesh_ros.bags.replay import Replay, drop_repeated_frames
from spidermesh_ros.bags.topics import CameraTopics
from spidermesh_ros.errors import UserError
from spidermesh_ros.media.images import pair_directories, read_cameras
from spidermesh_ros.sensors.camera_setup import open_camera_setup
from spidermesh_ros.sensors.registration import ALIGNED
from spidermesh_ros.sensors.thermal_layout import crop_telemetry
from spidermesh_ros.settings import Settings
from spidermesh_ros.utils.sampling import sample_evenly


def is_image_directory(source: Path) -> bool:
    """Return whether `source` is a directory with an rgb/ subdirectory, rather than a bag."""
    return (source / "rgb").is_dir()


def sample_pairs(
    source: Path, topics: CameraTopics, settings: Settings, count: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return up to `count` evenly spaced (RGB, thermal) pairs, without thermal telemetry rows.

    Args:
        source: A bag, or a directory that contains rgb/ and thermal/.
        topics: The bag's image topics; unset ones are detected.
        settings: The parameters for synchronizing the bag's frames.
        count: The maximum number of pairs.

    Raises:
        UserError: If `source` has no pairs, or the image size varies.
    """
    if is_image_directory(source):
        files = pair_directories(source / "rgb", source / "thermal").values()
        frames = [read_cameras(rgb, thermal) for rgb, thermal in sample_evenly(files, count) if rgb]
    else:
        with open_bag(source) as bag:
            settings = settings.model_copy(update={"watch": "none"})
            replay = Replay(bag, topics.resolve_topics(bag), settings, open_camera_setup(ALIGNED))
            distinct = drop_repeated_frames(replay.read_complete_pairs("Reading"))
            samples = sample_evenly(distinct, count)
            frames = [(pair.reference_frame.image, pair.images[1]) for pair in samples]
    pairs = [(rgb, crop_telemetry(thermal)) for rgb, thermal in frames if thermal is not None]
    if not pairs:
        raise UserError(f"{source} contains no thermal images to calibrate with")
    if len({(rgb.shape, thermal.shape) for rgb, thermal in pairs}) > 1:
        raise UserError(f"the image size varies in {source}; a registration is valid for one size")
    return pairs
