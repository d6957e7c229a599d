"""Tests of registration from image edges and from point correspondences."""

import cv2
import numpy as np
import pytest

from devtools.bags import convert_to_counts
from devtools.samples import SMALL, render_frame, write_frame
from spidermesh_ros.bags.topics import CameraTopics
from spidermesh_ros.calibration.edge_matching import compute_mean_distance
from spidermesh_ros.calibration.from_frames import fit_frames, measure_misalignment
from spidermesh_ros.calibration.recording import sample_pairs
from spidermesh_ros.errors import UserError
from spidermesh_ros.media.images import read_image
from spidermesh_ros.settings import Settings
from spidermesh_ros.utils.schema import read_yaml

SIZE = (480, 640)
CAMERA_MATRIX = np.array([[600, 0, 320], [0, 600, 240], [0, 0, 1.0]])


def create_similarity(scale, degrees, x, y):
    matrix = np.vstack([cv2.getRotationMatrix2D((320, 240), degrees, scale), (0, 0, 1)])
    matrix[:2, 2] += x, y
    return matrix


def warp_pairs(pairs, matrix, size=SIZE):
    return [
        (rgb, cv2.warpPerspective(convert_to_counts(t), matrix, size[::-1])) for rgb, t in pairs
    ]


@pytest.fixture(scope="module")
def real_fit(shared):
    pairs = sample_pairs(shared / "data/mfnet_subset/train", CameraTopics(), Settings(), 32)
    return pairs, fit_frames(pairs).homography


@pytest.mark.slow
@pytest.mark.parametrize(
    ("matrix", "size"),
    [
        (create_similarity(0.8, 5, 40, -40), SIZE),
        (create_similarity(1.25, -5, -40, 40), SIZE),
        (
            CAMERA_MATRIX
            @ cv2.Rodrigues(np.radians([2.0, 4, 0]))[0]
            @ np.linalg.inv(CAMERA_MATRIX),
            SIZE,
        ),
        (np.diag([0.25, 0.25, 1]) @ create_similarity(1.1, 2, 10, 20), (120, 160)),
    ],
    ids=["wide", "narrow", "rotated", "160x120"],
)
def test_known_warps_of_real_pairs_are_recovered(matrix, size, real_fit):
    pairs, unwarped = real_fit
    homography = fit_frames(warp_pairs(pairs, matrix, size)).homography
    assert compute_mean_distance(unwarped, homography @ matrix, SIZE) < 2


@pytest.mark.slow
def test_unrelated_or_blank_pairs_are_rejected(real_fit):
    pairs = real_fit[0][::3]
    unrelated = [(rgb, pairs[index - 2][1]) for index, (rgb, _) in enumerate(pairs)]
    for invalid_pairs in (unrelated, [(rgb * 0, thermal) for rgb, thermal in pairs[:4]]):
        with pytest.raises(UserError, match="do not match"):
            fit_frames(invalid_pairs)
    assert measure_misalignment(unrelated[:6]) is None


def test_misalignment_distinguishes_aligned_from_shifted_pairs(real_fit):
    pairs = real_fit[0][::8]
    assert measure_misalignment(pairs) == 0
    assert measure_misalignment(warp_pairs(pairs, create_similarity(1, 0, 24, 0))) == pytest.approx(
        24, abs=5
    )


HEADER = "thermal_x,thermal_y,rgb_x,rgb_y\n"
POINTS = "5,4,12.5,8\n55,6,112.5,12\n50,40,102.5,80\n8,42,18.5,84\n30,20,62.5,40\n"


@pytest.fixture
def points_command(tmp_path):
    write_frame(
        tmp_path / "pairs", "a", (render_frame(0, SMALL).rgb, render_frame(0, (48, 64)).thermal)
    )

    def create_command(text):
        (tmp_path / "points.csv").write_text(text, encoding="utf-8")
        files = "--points", tmp_path / "points.csv", "--out", tmp_path / "r.yaml"
        return "calibrate", tmp_path / "pairs", *files

    return create_command


@pytest.mark.parametrize(
    "text",
    [
        HEADER + POINTS,
        "Front rig, clicked on frame 12\n\n" + HEADER + POINTS,
        "\ufeff"
        + (HEADER + POINTS + ",,,\n").replace(",", ";").replace(".", ",").replace("\n", "\r\n"),
        "\n".join(", ".join(line.split(",")[::-1]) for line in (HEADER.upper() + POINTS).split()),
    ],
    ids=["plain", "titled", "spreadsheet", "reordered"],
)
def test_calibrate_fits_points_in_each_csv_dialect(text, points_command, cli, cli_error, tmp_path):
    cli(*points_command(text))
    homography = np.array(read_yaml(tmp_path / "r.yaml")["homography"], float)
    np.testing.assert_allclose(homography, [[2, 0, 2.5], [0, 2, 0], [0, 0, 1]], atol=1e-9)
    assert read_image(tmp_path / "r.png").shape == (480, 1280, 3)
    assert "--replace" in cli_error(*points_command(text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (POINTS, "must name the columns"),
        (HEADER + POINTS.replace("30,20", "36,20"), "point 5 is"),
        (HEADER + POINTS.replace("55,6", "550,6"), "outside an image"),
        (HEADER + POINTS.replace("12.5", "12,5", 1), "point 1 is not four numbers"),
        (HEADER + "".join(f"{n},{n},{n},{n}\n" for n in range(0, 40, 8)), "along one line"),
        (HEADER, "too few"),
    ],
    ids=range(6),
)
def test_invalid_points_are_reported(text, message, points_command, cli_error, tmp_path):
    assert message in cli_error(*points_command(text))
    assert not (tmp_path / "r.yaml").exists()


@pytest.mark.parametrize(
    ("transform", "matrix", "description"),
    [
        (np.fliplr, [[-1, 0, 127], [0, 1, 0], [0, 0, 1]], "mirrored left to right"),
        (np.rot90, [[0, -1, 127], [1, 0, 0], [0, 0, 1]], "a quarter to the left"),
    ],
)
def test_flip_or_rotation_is_detected_and_reported(transform, matrix, description):
    frames = [render_frame(index, SMALL) for index in range(0, 40, 10)]
    fit = fit_frames([(frame.rgb, transform(frame.thermal).copy()) for frame in frames])
    assert compute_mean_distance(np.array(matrix, float), fit.homography, SMALL) < 1
    assert description in fit.quality
