"""Thermal-to-RGB registration, its file format, and point clouds from registered depth."""

import cv2
import numpy as np
import pytest

from devtools.samples import SMALL, write_registration
from spidermesh_ros.errors import UserError
from spidermesh_ros.geometry.point_cloud import create_labelled_points
from spidermesh_ros.sensors.camera_setup import open_camera_setup
from spidermesh_ros.sensors.registration_file import RegistrationFile

HALF_SIZE_SHIFTED = [[0.5, 0, 30], [0, 0.5, 20], [0, 0, 1]]
MATRIX = [[110.0, 0, 64], [0, 110, 48], [0, 0, 1]]
BARREL = [-0.25, 0.05, 0.002, -0.001, 0.0]


@pytest.mark.parametrize("scale", [1, -3])
def test_homography_warps_thermal_and_masks_uncovered_pixels(tmp_path, scale):
    path = write_registration(tmp_path / "r.yaml", np.array(HALF_SIZE_SHIFTED) * scale)
    thermal = np.full(SMALL, 50, np.uint8)
    thermal[38:43, 58:63] = 250
    warped, unseen = open_camera_setup(path).register_thermal(thermal, SMALL)
    assert warped[40, 60] == 250
    assert not unseen[20:68, 30:94].any()
    assert (~unseen).sum() == 48 * 64
    assert not warped[unseen].any()
    assert warped[~unseen].min() == 50


def test_remap_grid_with_two_distorted_lenses_matches_opencv():
    lens = {"width": 128, "height": 96, "camera_matrix": np.ravel(MATRIX).tolist()}
    homography = np.array([[1.05, 0.02, -3], [-0.01, 1.04, 2], [1e-4, 0, 1]])
    file = RegistrationFile(
        rgb=lens | {"distortion": [0.08, 0, 0, 0]},
        thermal=lens | {"distortion": BARREL},
        homography=homography.tolist(),
    )
    matrix = np.array(MATRIX)

    def project_pixel(pixel, distortion):
        ray = np.linalg.solve(matrix, pixel)[None]
        pixels, _ = cv2.projectPoints(ray, np.zeros(3), np.zeros(3), matrix, np.array(distortion))
        return pixels[0, 0]

    for ideal in ([20.0, 15, 1], [100.0, 70, 1], [64.0, 48, 1]):
        x, y = project_pixel(homography @ ideal, [0.08, 0, 0, 0])
        actual = [
            cv2.getRectSubPix(m, (1, 1), (x, y))[0, 0] for m in cv2.split(file.compute_remap_grid())
        ]
        np.testing.assert_allclose(actual, project_pixel(ideal, BARREL), atol=0.05)


def test_distortion_does_not_map_out_of_view_pixels_into_image(tmp_path):
    narrow = [[0.15, 0, 55], [0, 0.15, 40], [0, 0, 1]]
    lens = {"camera_matrix": MATRIX, "distortion": [-0.15, 0, 0, 0]}
    registration = open_camera_setup(write_registration(tmp_path / "r.yaml", narrow, **lens))
    rows, columns = np.nonzero(
        ~registration.register_thermal(np.ones(SMALL, np.uint8), SMALL).outside_view
    )
    assert np.ptp(rows) < 20
    assert np.ptp(columns) < 26


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("format: 1", "format: 2", "newer"),
        ("homography", "homograpy", "did you mean 'homography'"),
        ("0.5", "0", "inverted"),
        ("30.0", "3000", "wholly outside"),
        ("30.0", "thirty", "thirty"),
        ("width: 128", "width: 9999999", "limit"),
    ],
)
def test_invalid_registration_file_is_rejected(tmp_path, old, new, cause):
    path = write_registration(tmp_path / "r.yaml", HALF_SIZE_SHIFTED)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(UserError, match=cause):
        open_camera_setup(path)


def test_registration_for_other_image_size_is_rejected(tmp_path):
    registration = open_camera_setup(write_registration(tmp_path / "r.yaml", HALF_SIZE_SHIFTED))
    with pytest.raises(UserError, match=r"RGB is 640x480.*made for 128x96"):
        registration.register_thermal(np.zeros(SMALL, np.uint8), (480, 640))


@pytest.mark.parametrize(
    "depth",
    [np.array([[0, 2000], [4000, 0]], np.uint16), np.array([[np.nan, 2], [4, np.inf]], np.float32)],
)
def test_points_have_position_class_and_colour(depth):
    colors = np.zeros((256, 3), np.uint8)
    colors[2] = (1, 2, 3)
    labels = np.array([[0, 2], [255, 0]], np.uint8)
    points = create_labelled_points(depth, labels, (2, 4, 0.5, 0.5), colors)
    np.testing.assert_allclose(
        points[["x", "y", "z"]].tolist(), [(0.5, -0.25, 2), (-1, 0.5, 4)], 1e-6
    )
    assert points["label"].tolist() == [2, 255]
    assert points["rgb"].view(np.uint32).tolist() == [0x010203, 0]
    with pytest.raises(UserError, match="registered"):
        create_labelled_points(depth[:1], labels, (2, 4, 0.5, 0.5), colors)
