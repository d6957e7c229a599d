"""Tests of reading intrinsics and extrinsics from calibration files and camera_info messages."""

from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import yaml

from devtools.bags import RGB, START, THERMAL, write_bag
from devtools.samples import SMALL, render_frame
from spidermesh_ros.calibration.edge_matching import compute_mean_distance
from spidermesh_ros.calibration.lenses import read_lens
from spidermesh_ros.errors import UserError
from spidermesh_ros.sensors.lens import Lens
from spidermesh_ros.sensors.registration import read_registration

K = np.array([[90.0, 0, 63], [0, 92, 49], [0, 0, 1]])
FISHEYE = [-0.03, 0.01, -0.004, 0.001]
MODELS = {
    "plumb_bob": [-0.25, 0.08, 0.002, -0.001, -0.004],
    "rational_polynomial": [0.5, 0.02, 0.002, -0.001, 0.001, 0.8, 0.1, 0.004],
    "equidistant": FISHEYE,
}
RAYS = np.array([[0, 0, 1], [0.5, -0.3, 1], [-1.2, 0.8, 2.0]])


def project_points(points, model):
    project = cv2.fisheye.projectPoints if model == "equidistant" else cv2.projectPoints
    zero = np.zeros((3, 1))
    return project(points[:, None], zero, zero, K, np.array(MODELS[model]))[0].reshape(-1, 2)


def create_camera_info(model, **overrides):
    fields = {"width": 128, "height": 96, "distortion_model": model, "d": MODELS[model]}
    return fields | {"k": K.ravel().tolist()} | overrides


def create_kalibr_camera(model, topic, **overrides):
    return {
        "camera_model": "pinhole",
        "intrinsics": [90, 92, 63, 49],
        "distortion_model": "equidistant" if model == "equidistant" else "radtan",
        "distortion_coeffs": MODELS[model],
        "resolution": [128, 96],
        "rostopic": topic,
        **overrides,
    }


@pytest.mark.parametrize("model", MODELS)
def test_lens_projection_and_unprojection_match_opencv(model):
    lens, pixels = Lens(128, 96, K, MODELS[model], model), project_points(RAYS, model)
    np.testing.assert_allclose(lens.project_rays(RAYS), pixels, atol=1e-6)
    unit = RAYS / np.linalg.norm(RAYS, axis=1, keepdims=True)
    np.testing.assert_allclose(lens.unproject_pixels(pixels), unit, atol=1e-6)
    assert np.isnan(lens.project_rays(np.array([[0, 0, -1.0]]))).all()


def test_lens_applies_binning_and_region_of_interest():
    roi = SimpleNamespace(x_offset=8, y_offset=4, width=100, height=80)
    info = SimpleNamespace(**create_camera_info("plumb_bob", roi=roi, binning_x=2, binning_y=2))
    lens = Lens.from_camera_info(info)
    assert lens.size == (40, 50)
    np.testing.assert_allclose(
        lens.project_rays(RAYS), (project_points(RAYS, "plumb_bob") - (8, 4)) / 2
    )


CAMERA_CALIBRATION = f"""image_width: 128
image_height: 96
camera_name: narrow_stereo
camera_matrix:
  rows: 3
  cols: 3
  data: {K.ravel().tolist()}
distortion_model: equidistant
distortion_coefficients: {{rows: 1, cols: 5, data: {[*FISHEYE, 0]}}}
"""
ROS_1 = {k.upper() if len(k) == 1 else k: v for k, v in create_camera_info("equidistant").items()}
FILES = {
    "camera_calibration": CAMERA_CALIBRATION,
    "OpenCV": "%YAML:1.0\n---\n" + CAMERA_CALIBRATION.replace("x:\n", "x: !!opencv-matrix\n"),
    "topic echo": (yaml.dump(create_camera_info("equidistant")) + "---\n") * 2,
    "ROS 1 echo": yaml.dump(ROS_1) + "---\n",
    "Kalibr": yaml.dump({"cam0": create_kalibr_camera("equidistant", "/cam")}),
}


@pytest.mark.parametrize("file_format", FILES)
def test_all_file_formats_give_same_lens(file_format, tmp_path):
    path = tmp_path / "lens.yaml"
    path.write_text(FILES[file_format])
    lens = read_lens(path, "thermal", SMALL, None)
    np.testing.assert_allclose(lens.project_rays(RAYS), project_points(RAYS, "equidistant"))
    with pytest.raises(UserError, match="calibrated at 128x96"):
        read_lens(path, "thermal", (480, 640), None)


POSE = np.eye(4)  # from RGB's coordinates to thermal's
POSE[:3] = np.column_stack([cv2.Rodrigues(np.array([0.02, -0.05, 0.03]))[0], (-0.1, 0.02, 0.01)])
CHAINS = {
    "RGB first": [("plumb_bob", RGB, {}), ("equidistant", THERMAL, {"T_cn_cnm1": POSE})],
    "thermal first": [
        ("equidistant", THERMAL, {}),
        ("plumb_bob", RGB, {"T_cn_cnm1": np.linalg.inv(POSE)}),
    ],
    "through the IMU": [
        ("plumb_bob", RGB, {"T_cam_imu": POSE}),
        ("equidistant", THERMAL, {"T_cam_imu": POSE @ POSE}),
    ],
}


def write_camchain(path, order="RGB first"):
    cameras = (
        create_kalibr_camera(model, topic, **{key: pose.tolist() for key, pose in poses.items()})
        for model, topic, poses in CHAINS[order]
    )
    path.write_text(yaml.dump({f"cam{n}": camera for n, camera in enumerate(cameras)}))
    return path


@pytest.mark.parametrize("order", CHAINS)
def test_camchain_registers_points_at_working_distance(order, tmp_path):
    remap_grid = read_registration(
        write_camchain(tmp_path / "c.yaml", order), 2.0
    ).compute_remap_grid()
    points = RAYS * 2 / RAYS[:, 2:]
    expected = project_points(points @ POSE[:3, :3].T + POSE[:3, 3], "equidistant")
    for pixel, position in zip(project_points(points, "plumb_bob"), expected, strict=True):
        actual = [cv2.getRectSubPix(plane, (1, 1), pixel)[0, 0] for plane in cv2.split(remap_grid)]
        np.testing.assert_allclose(actual, position, atol=0.02)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("pinhole", "omni", "omni-radtan is not supported"),
        ("T_cn_cnm1", "T", "no extrinsics"),
        ("boson", "second", "--thermal camN"),
        ("- 96", "- many", "resolution"),
    ],
)
def test_invalid_camchain_is_reported(old, new, message, tmp_path):
    path = write_camchain(tmp_path / "c.yaml")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        read_registration(path)


def test_calibrate_converts_a_camchain(cli, tmp_path):
    path = write_camchain(tmp_path / "c.yaml")
    expected = read_registration(path, 3.0)
    path.write_text(path.read_text().replace("boson", "second"))
    options = "--thermal=cam1", "--working-distance=3", "--out", tmp_path / "r.yaml"
    cli("calibrate", "--camchain", path, *options)
    assert read_registration(tmp_path / "r.yaml") == expected


def test_calibrate_reads_intrinsics_from_bag(cli, tmp_path):
    grid = np.indices(SMALL)[::-1].reshape(2, -1).T.astype(float)[:, None]
    distortion_map = cv2.fisheye.undistortPoints(grid, K, np.array(FISHEYE), P=K)
    distortion_map = distortion_map.reshape(*SMALL, 2).astype(np.float32)
    records = [("/boson/camera_info", START, create_camera_info("equidistant"))]
    for n in range(4):
        rgb, thermal, _ = render_frame(10 * n, SMALL)
        thermal = cv2.remap(
            thermal, distortion_map, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
        )
        records += [(RGB, START + n / 10, rgb), (THERMAL, START + n / 10, thermal)]
    stdout = cli("calibrate", write_bag(tmp_path / "b", records), "--out", tmp_path / "r.yaml")
    file = read_registration(tmp_path / "r.yaml")
    assert "the thermal lens is equidistant" in stdout
    assert file.thermal.distortion == tuple(FISHEYE)
    assert compute_mean_distance(np.eye(3), np.array(file.homography), SMALL) < 0.5


@pytest.mark.parametrize("distortion_key", ["distortion", "distortion_coefficients"])
@pytest.mark.parametrize(
    "template",
    [
        "{{rows: {rows}, cols: {columns}, data: {flat}}}",
        "!!opencv-matrix {{rows: {rows}, cols: {columns}, dt: d, data: {flat}}}",
        "{nested}",
    ],
)
def test_pasted_matrices_load_in_a_registration_file(template, distortion_key, tmp_path):
    def format_matrix(nested):
        flat = np.ravel(nested).tolist()
        return template.format(rows=len(nested), columns=len(nested[0]), flat=flat, nested=nested)

    matrix, distortion = [[90, 0, 64], [0, 91, 48], [0, 0, 1]], [-0.2, 0.05, 0, 0, 0]
    homography = [[1, 0, 4], [0, 1, 2], [0, 0, 1]]
    (tmp_path / "pasted.yaml").write_text(
        "rgb: {width: 128, height: 96}\n"
        f"thermal:\n  width: 128\n  height: 96\n  camera_matrix: {format_matrix(matrix)}\n"
        f"  distortion_model: plumb_bob\n  {distortion_key}: {format_matrix([distortion])}\n"
        f"homography: {format_matrix(homography)}\n"
    )
    file = read_registration(tmp_path / "pasted.yaml")
    np.testing.assert_array_equal(file.thermal.camera_matrix, matrix)
    np.testing.assert_array_equal(file.thermal.distortion[:5], distortion)
    np.testing.assert_array_equal(file.homography, homography)
