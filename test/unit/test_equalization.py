"""The tone curve with which the bundled SpiderMesh models scale thermal images."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from devtools.samples import render_frame
from spidermesh_ros.errors import UserError
from spidermesh_ros.media.images import read_thermal
from spidermesh_ros.sensors.thermal import ThermalHandling, enable_8_bit_scaling

IMAGE = render_frame().thermal
COUNTS = IMAGE.astype(np.uint16) * 7 + 28_000
VARIANTS = {
    "counts": COUNTS,
    "few counts": IMAGE.astype(np.uint16) + 8000,
    "signed": IMAGE.astype(np.int16) - 100,
    "kelvin": IMAGE.astype(np.float32) / 10 + 280,
    "celsius": IMAGE / 10 - 5,
    "unit": IMAGE / 1000,
    "bright 8 bits": IMAGE + np.uint8(255 - IMAGE.max()),
}


def scale_thermal(thermal, **overrides):
    handling = ThermalHandling(
        equalize=True, trained_range=(8, 250), **enable_8_bit_scaling(overrides)
    )
    return handling.to_uint8(thermal).astype(int)


@pytest.mark.parametrize("variant", VARIANTS)
def test_output_is_independent_of_dtype_and_units(variant):
    assert np.abs(scale_thermal(VARIANTS[variant]) - scale_thermal(IMAGE)).max() <= 1


def test_low_contrast_image_fills_range_and_noise_does_not():
    assert np.ptp(scale_thermal(IMAGE // 12 + 120)) > 230
    noise = np.random.default_rng(0).normal(8000, 5, (240, 320)).astype(np.uint16)
    assert np.ptp(np.percentile(scale_thermal(noise), (1, 99))) < 100
    assert np.unique(scale_thermal(np.full((20, 30), 8000, np.uint16))).tolist() == [129]


@pytest.mark.parametrize("offset", [5000, 30_000])
def test_hot_outlier_preserves_most_scene_contrast(offset):
    with_fire = COUNTS.copy()
    with_fire[:64, :96] += offset
    assert scale_thermal(with_fire)[64:].std() > 0.85 * scale_thermal(COUNTS)[64:].std()


@pytest.mark.parametrize("variant", ["counts", "kelvin", "bright 8 bits"])
def test_black_border_stays_black_and_does_not_affect_interior(variant):
    bordered = np.pad(VARIANTS[variant], 60)
    inside = scale_thermal(bordered)[60:-60, 60:-60]
    assert scale_thermal(bordered).sum() == inside.sum()
    assert np.abs(inside - scale_thermal(VARIANTS[variant])).mean() < 2


def test_output_does_not_flicker_when_hot_object_enters():
    def scale_with_person(width):
        thermal = COUNTS.copy()
        thermal[200:300, :width] = COUNTS.max() + 300
        return scale_thermal(thermal)[:, 40:]

    frames = [scale_with_person(width) for width in range(0, 40, 2)]
    assert max(np.abs(a - b).mean() for a, b in pairwise(frames)) < 6


def test_real_clips_do_not_flicker_and_raw_counts_fill_range(shared):
    for clip in ("crossing", "crowd"):
        paths = sorted((shared / "data/clips" / clip / "thermal").iterdir())
        means = [scale_thermal(read_thermal(path)).mean() for path in paths]
        assert np.abs(np.diff(means)).max() < 2, clip
    for path in (shared / "data/thermal16").glob("drive*"):
        assert np.ptp(np.percentile(scale_thermal(read_thermal(path)), (25, 75))) > 60


def test_settings_are_applied_or_rejected():
    bounds = np.array([[100, 200]], np.uint8)
    for thermal in (bounds, bounds.astype(np.uint16)):
        assert scale_thermal(thermal, fixed_range=(100, 200)).tolist() == [[8, 250]]
    for thermal in (IMAGE, COUNTS):
        assert np.ptp(scale_thermal(thermal, min_span=10 * np.ptp(thermal).item())) <= 25
    with pytest.raises(UserError, match="8 bits"):
        scale_thermal(bounds, fixed_range=(7000, 9000))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_largest_floats_are_invalid_pixels(dtype):
    marked, holed = VARIANTS["kelvin"].astype(dtype), VARIANTS["kelvin"].astype(dtype)
    marked[:100], marked[100:200], holed[:200] = np.finfo(dtype).min, np.finfo(dtype).max, np.nan
    np.testing.assert_array_equal(scale_thermal(marked), scale_thermal(holed))


@pytest.mark.filterwarnings("error")
@settings(max_examples=150)
@given(
    arrays.arrays(
        st.sampled_from([np.uint8, np.uint16, np.int16, np.int32, np.float32, np.float64]),
        arrays.array_shapes(min_dims=2, max_dims=2, max_side=12),
    )
)
def test_tone_curve_is_monotonic(thermal):
    greys = scale_thermal(thermal)
    valid = greys > 0
    assert (np.diff(greys[valid][np.argsort(thermal[valid])]) >= 0).all()
    assert ((greys[valid] >= 8) & (greys[valid] <= 250)).all()
