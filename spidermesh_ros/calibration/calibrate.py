"""CameraSetup files from a recording or a Kalibr camchain, and images to verify them."""

from pathlib import Path

import cv2
import numpy as np

from spidermesh_ros.bags.topics import CameraTopics
from spidermesh_ros.calibration.edge_matching import Pairs
from spidermesh_ros.calibration.from_frames import fit_frames
from spidermesh_ros.calibration.from_points import fit_points
from spidermesh_ros.calibration.lenses import Lenses, Sizes, read_lens, read_recorded_lenses
from spidermesh_ros.calibration.recording import is_image_directory
from spidermesh_ros.errors import UserError, prefix_errors
from spidermesh_ros.media.images import write_image
from spidermesh_ros.render.colors import render_thermal
from spidermesh_ros.render.mosaic import render_titled_tile
from spidermesh_ros.sensors.camchain import Camchain, is_camchain
from spidermesh_ros.sensors.camera_setup import CameraSetup, open_camera_setup
from spidermesh_ros.sensors.frames import CAMERA_DISPLAY_NAMES, Camera
from spidermesh_ros.sensors.lens_files import read_calibration
from spidermesh_ros.sensors.registration_file import RegistrationFile
from spidermesh_ros.utils.files import write_atomically
from spidermesh_ros.utils.sampling import sample_evenly

_TILE_SIZE = (480, 640)
_EDGE_COLOR = (0, 255, 0)
_ROW_COUNT = 3


def _render_comparison(pairs: Pairs, camera_setup: CameraSetup) -> np.ndarray:
    """Draw the thermal edges on the RGB image, one row per pair: resized only, and registered."""
    rows = []
    for rgb, thermal in pairs:
        grey = render_thermal(thermal)[:, :, 0]
        grey = cv2.equalizeHist(np.ascontiguousarray(grey))
        before = cv2.resize(grey, rgb.shape[1::-1])
        after = camera_setup.register_thermal(grey, rgb.shape[:2]).thermal
        rows.append([_draw_edges(rgb, before, "Before"), _draw_edges(rgb, after, "After")])
    return np.vstack([np.hstack(row) for row in rows])


def _draw_edges(rgb: np.ndarray, thermal: np.ndarray, title: str) -> np.ndarray:
    tile = render_titled_tile(rgb, f"{title}: thermal edges on RGB", size=_TILE_SIZE)
    grey = render_titled_tile(cv2.cvtColor(thermal, cv2.COLOR_GRAY2RGB), "", size=_TILE_SIZE)[
        :, :, 0
    ]
    edges = cv2.Canny(cv2.GaussianBlur(grey, (0, 0), 1.5), 40, 100) > 0
    edges[:28] = False  # Exclude the title bar.
    tile[edges] = _EDGE_COLOR
    return tile


def calibrate_from_camchain(
    path: Path, topics: CameraTopics, distance: float
) -> tuple[RegistrationFile, str]:
    """Compute a registration from the intrinsics and extrinsics in a Kalibr camchain.

    Args:
        path: The camchain file.
        topics: Selects the two cameras, by topic or as `camN`.
        distance: The scene depth in metres at which the registration is exact.

    Returns:
        The registration and a description of its accuracy.

    Raises:
        UserError: If the file is not a usable camchain.
    """
    values = read_calibration(path)
    with prefix_errors(path):
        if not is_camchain(values):
            raise UserError("not a Kalibr camchain: expected the key cam0")
        file = Camchain(values).compute_registration(distance, topics.rgb, topics.thermal)
    return file, f"it is exact at {distance:g} m"


def calibrate_from_recording(
    source: Path,
    pairs: Pairs,
    topics: CameraTopics,
    lens_files: dict[Camera, Path | None],
    points: Path | None,
) -> tuple[RegistrationFile, str]:
    """Fit a registration to image pairs or to point correspondences.

    Args:
        source: The bag or image directory that `pairs` were sampled from.
        pairs: Unregistered (RGB, thermal) images.
        topics: The image topics of the bag.
        lens_files: An optional intrinsics file per camera, which overrides the bag's camera_info.
        points: A CSV file of point correspondences, or None to match the edges of `pairs`.

    Returns:
        The registration, and a description of the fit quality and of the lens models used.

    Raises:
        UserError: If an input file is invalid or the fit is poor.
    """
    sizes: Sizes = {"rgb": pairs[0][0].shape, "thermal": pairs[0][1].shape}
    lenses: Lenses = {
        camera: read_lens(path, camera, sizes[camera], getattr(topics, camera))
        for camera, path in lens_files.items()
        if path
    }
    if not is_image_directory(source):
        missing = {camera: size for camera, size in sizes.items() if camera not in lenses}
        lenses |= read_recorded_lenses(source, topics, missing)
    if points:
        fit = fit_points(points, sizes["rgb"], sizes["thermal"], lenses)
    else:
        fit = fit_frames(pairs, lenses)
    rgb, thermal = (lenses.get(camera) or size for camera, size in sizes.items())
    notes = [f"the {CAMERA_DISPLAY_NAMES[c]} lens is {lens.model}" for c, lens in lenses.items()]
    quality = "; ".join([fit.quality, *notes])
    return RegistrationFile.from_homography(rgb, thermal, fit.homography), quality


def write_alignment_image(path: Path, pairs: Pairs, registration: Path) -> None:
    """Write an image of up to three `pairs` before and after applying the file `registration`."""
    image = _render_comparison(sample_evenly(pairs, _ROW_COUNT), open_camera_setup(registration))
    with write_atomically(path) as temporary_path:
        write_image(temporary_path, image)
