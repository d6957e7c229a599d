"""The visibility mask: blank views, partly covered views and real frames."""

import cv2
import numpy as np
import pytest

from devtools.samples import render_blank_wall, render_frame
from spidermesh_ros.media.images import pair_directories, read_cameras
from spidermesh_ros.sensors.monitoring.validity import MASK_SHAPE, compute_visibility_mask
from spidermesh_ros.sensors.valid_pixels import get_invalid_value

Y, X = np.mgrid[-1:1:480j, -1:1:640j].astype(np.float32)
VIGNETTING = 1 - 0.25 * (X * X + Y * Y)


def create_noise(sigma, grain_size=1):
    shape = 480 // grain_size, 640 // grain_size
    return sigma * cv2.resize(np.random.default_rng(0).standard_normal(shape, "f4"), (640, 480))


def convert_to_rgb(grey):
    return cv2.cvtColor(grey.clip(0, 255).astype(np.uint8), cv2.COLOR_GRAY2RGB)


def render_grey_street():
    return render_frame().rgb[:, :, 1].astype(np.float32)


SURFACES = {
    "uniform": lambda: np.full_like(X, 128),
    "vignetted": lambda: 220 * VIGNETTING,
    "gradient": lambda: 120 + 80 * X + 30 * Y,
    "saturated": lambda: 300 * VIGNETTING,
    "lens cap": lambda: np.full_like(X, 4),
    "cloth": lambda: VIGNETTING * (100 + 30 * np.sin(60 * X) * np.sin(60 * Y)),
    "hand": lambda: 100 + cv2.GaussianBlur(create_noise(40, 120), (0, 0), 15),
    "defocused": lambda: cv2.GaussianBlur(render_grey_street(), (0, 0), 25),
    "fogged": lambda: 180 + render_grey_street() / 50,
    "underexposed": lambda: render_grey_street() / 50,
}


@pytest.mark.parametrize("name", SURFACES)
def test_blank_rgb_view_is_not_visible(name):
    surface = SURFACES[name]()
    for sigma, grain_size in ((0, 1), (2, 1), (10, 1), (3, 4), (20, 4)):
        rgb = convert_to_rgb(surface + create_noise(sigma, grain_size))
        assert not compute_visibility_mask(rgb, None).any(), (sigma, grain_size)


THERMAL_FORMATS = {
    "gain-controlled 8 bits": lambda t: cv2.normalize(t, None, 1, 255, cv2.NORM_MINMAX, cv2.CV_8U),
    "counts": lambda t: (8000 + 20 * t).astype(np.uint16),
    "signed": lambda t: (20 * t - 900).astype(np.int32),
    "kelvin": lambda t: 285 + t / 10,
    "normalized": lambda t: (t / 300).astype(np.float64),
}


@pytest.mark.parametrize("name", THERMAL_FORMATS)
def test_thermal_visibility_is_independent_of_units(name):
    convert = THERMAL_FORMATS[name]
    assert compute_visibility_mask(None, convert(render_frame().thermal.astype("f4"))).all()
    for grain_size in (1, 4, 8):
        stripes = create_noise(3, grain_size)[0]
        wall = convert(40 * VIGNETTING + create_noise(2, grain_size) + stripes)
        assert not compute_visibility_mask(None, wall).any()
        wall[:40] = wall[:, :10] = wall[:, -60:] = get_invalid_value(wall.dtype)
        assert not compute_visibility_mask(None, wall).any()


def test_hot_pixels_caption_and_robot_body_are_no_content():
    wall = render_blank_wall((150, 150, 150))[0]
    wall[create_noise(1) > 3] = 255
    cv2.putText(wall, "2026-01-01 12:00:00", (20, 50), cv2.FONT_HERSHEY_PLAIN, 2, (0, 0, 0), 3)
    assert not compute_visibility_mask(wall, None).any()
    body = Y > 0.3
    wall[body] = render_frame().rgb[::-1][body]
    assert compute_visibility_mask(wall, None).any()
    assert not compute_visibility_mask(wall, None, body).any()


@pytest.mark.parametrize(
    ("level", "rows", "columns"),
    [(0, np.s_[12:], np.s_[:]), (255, np.s_[14:], np.s_[8:20]), (140, np.s_[:], np.s_[:14])],
)
def test_cover_hides_only_region_that_no_camera_sees(level, rows, columns):
    hidden = np.zeros(MASK_SHAPE, bool)
    hidden[rows, columns] = True
    rgb, thermal, _ = render_frame()
    cover = convert_to_rgb(level + create_noise(2))
    rgb = np.where(np.kron(hidden, np.ones((20, 20), bool))[:, :, None], cover, rgb)
    mask = compute_visibility_mask(rgb, None)
    assert mask[hidden].mean() < 0.1
    assert mask[~hidden].mean() > 0.95
    assert compute_visibility_mask(rgb, thermal).all()


@pytest.mark.parametrize("daylight", [0.0, 1.0])
@pytest.mark.parametrize("size", [(96, 128), (480, 640), (720, 1280)])
def test_synthetic_street_is_visible(size, daylight):
    assert compute_visibility_mask(*render_frame(0, size, daylight)[:2])[12:].all()


@pytest.mark.parametrize("size", [(1, 1), (3, 900), (900, 3)])
def test_any_image_size_gives_mask(size):
    mask = compute_visibility_mask(np.zeros((*size, 3), np.uint8), np.full(size, np.nan))
    np.testing.assert_array_equal(mask, np.zeros(MASK_SHAPE))


@pytest.mark.parametrize("directory", ["msrs/val", "m3fd/val", "roadscene/val", "llvip/val"])
def test_real_ground_is_visible_by_day_at_night_and_in_haze(directory, shared):
    root = shared / "data" / directory
    files = list(pair_directories(root / "rgb", root / "thermal").values())[::2]
    fractions = [compute_visibility_mask(*read_cameras(*paths))[12:].mean() for paths in files]
    assert min(fractions) > 0.8
    assert np.mean(fractions) > 0.99
