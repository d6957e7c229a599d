"""Decoding of raw and compressed image messages, and scaling of the decoded thermal values."""

import io
import pickle
import struct
import subprocess
import tracemalloc
import zlib
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from devtools.samples import create_raw_message, render_frame
from spidermesh_ros.errors import UserError
from spidermesh_ros.media.images import encode_image, read_image
from spidermesh_ros.media.pixels import convert_to_rgb, convert_to_thermal
from spidermesh_ros.sensors.decoding import _ENCODINGS, decode_compressed, decode_raw
from spidermesh_ros.sensors.thermal import ThermalHandling, compute_robust_range

IMAGE = np.random.default_rng(0).integers(0, 256, (6, 5, 3), np.uint8)
ORANGE = np.full((8, 8, 3), (200, 90, 30), np.uint8)
COUNTS = render_frame().thermal.astype(np.uint16) * 20 + 20_000
scale_thermal = ThermalHandling().to_uint8


def append_alpha(image):
    return np.dstack([image, np.full_like(image[:, :, 0], 7)])


@pytest.mark.parametrize("pad", [0, 1, 3])
@pytest.mark.parametrize("big_endian", [False, True])
@pytest.mark.parametrize(
    ("names", "stored"),
    [
        (["rgb8", "rgb16"], IMAGE),
        (["bgr8", "bgr16", "8UC3", "16UC3"], IMAGE[:, :, ::-1]),
        (["rgba8", "rgba16"], append_alpha(IMAGE)),
        (["bgra8", "bgra16", "8UC4", "16UC4"], append_alpha(IMAGE[:, :, ::-1])),
    ],
)
def test_colour_encodings_decode_to_same_image(names, stored, big_endian, pad):
    for name in names:
        image = stored.astype(np.uint16) * 257 if "16" in name else stored
        message = create_raw_message(image, name, pad=pad, big_endian=big_endian)
        np.testing.assert_array_equal(convert_to_rgb(decode_raw(message)), IMAGE)


@pytest.mark.parametrize("name", ["mono8", "8UC1", "mono16", "16UC1"])
def test_grey_converts_to_rgb(name):
    grey = IMAGE[:, :, 0]
    message = create_raw_message(grey.astype(np.uint16) * 257 if "16" in name else grey, name)
    np.testing.assert_array_equal(convert_to_rgb(decode_raw(message)), np.dstack([grey] * 3))


def create_yuv_message(name):
    y, u, v = 120, 82, 181  # ORANGE in BT.601, video range
    if name.startswith("nv"):
        chroma = np.tile((u, v) if name == "nv12" else (v, u), (4, 4))
        return create_raw_message(
            np.vstack([np.full((8, 8), y), chroma]).astype("u1"), name, height=8, pad=2
        )
    order = (u, y, v, y) if name in ("yuv422", "uyvy") else (y, u, y, v)
    return create_raw_message(np.tile(order, (8, 4)).astype("u1").reshape(8, 8, 2), name, pad=2)


@pytest.mark.parametrize("name", ["yuv422", "uyvy", "yuv422_yuy2", "yuyv", "nv12", "nv21"])
def test_yuv_decodes_to_expected_colours(name):
    np.testing.assert_allclose(decode_raw(create_yuv_message(name)).astype(int), ORANGE, atol=7)


def create_bayer_mosaic(pattern):
    cell = np.array([ORANGE[0, 0, "rgb".index(letter)] for letter in pattern]).reshape(2, 2)
    return np.tile(cell, (4, 4))


@pytest.mark.parametrize("pattern", ["rggb", "bggr", "gbrg", "grbg"])
def test_bayer_patterns_decode_to_expected_colours(pattern):
    cells = create_bayer_mosaic(pattern)
    for bits, image in ((8, cells), (16, cells.astype(np.uint16) * 257)):
        decoded = decode_raw(create_raw_message(image, f"bayer_{pattern}{bits}"))
        np.testing.assert_array_equal(convert_to_rgb(decoded), ORANGE)
    message = SimpleNamespace(format=f"bayer_{pattern}8; png ", data=encode_image(cells, ".png"))
    np.testing.assert_array_equal(decode_compressed(message), ORANGE)


def test_thermal_encodings_scale_to_same_image():
    messages = [
        create_raw_message(COUNTS, "16UC1"),
        create_raw_message(COUNTS, "mono16", big_endian=True, pad=3),
        create_raw_message(COUNTS.astype(np.int16), "16SC1"),
        create_raw_message(COUNTS.astype(np.float32), "32FC1"),
    ]
    for message in messages:
        np.testing.assert_array_equal(
            scale_thermal(convert_to_thermal(decode_raw(message))), scale_thermal(COUNTS)
        )


def test_nan_does_not_affect_finite_pixels():
    with_holes = COUNTS.astype(np.float32)
    with_holes[100:104, 200:204], with_holes[0, 0] = np.nan, np.inf
    finite = np.isfinite(with_holes)
    np.testing.assert_allclose(
        scale_thermal(with_holes)[finite].astype(int), scale_thermal(COUNTS)[finite], atol=1
    )
    assert not scale_thermal(np.full((4, 4), np.nan)).any()


UNITS = {
    "counts": lambda kelvin: ((kelvin - 200) * 90).astype(np.uint16),
    "centikelvin": lambda kelvin: (kelvin * 100).astype(np.uint16),
    "tenths": lambda kelvin: ((kelvin - 293) * 10).astype(np.int16),
    "kelvin": lambda kelvin: kelvin.astype(np.float32),
    "celsius": lambda kelvin: kelvin - 273.15,
    "unit": lambda kelvin: (kelvin - 250) / 100,
}


@pytest.mark.parametrize("units", UNITS)
def test_scene_fills_trained_range_and_noise_does_not(units):
    scene = np.linspace(285, 307, 100 * 100).reshape(100, 100)
    assert compute_robust_range(scale_thermal(UNITS[units](scene))) == pytest.approx(
        (19, 120), abs=1.5
    )
    noise = np.random.default_rng(0).normal(295, 0.04, (100, 100))
    low, high = compute_robust_range(scale_thermal(UNITS[units](noise)))
    assert high - low < 15


def test_uint8_is_unchanged_and_fixed_range_is_frame_independent():
    assert scale_thermal(render_frame().thermal) is render_frame().thermal
    fixed = ThermalHandling(fixed_range=(1000, 1010)).to_uint8
    assert fixed(np.array([[1000, 1010, 60000, 0]], np.uint16)).tolist() == [[19, 120, 255, 0]]


def test_real_16_bit_frames_scale_to_trained_range(shared):
    paths = sorted((shared / "data/thermal16").iterdir())
    assert len(paths) == 5
    for path in paths:
        assert compute_robust_range(scale_thermal(read_image(path))) == pytest.approx(
            (19, 120), abs=2
        )


def test_three_channel_grey_is_accepted_and_false_colour_is_rejected():
    grey = render_frame().thermal
    np.testing.assert_array_equal(convert_to_thermal(np.dstack([grey] * 3)), grey)
    with pytest.raises(UserError, match="false colour"):
        convert_to_thermal(cv2.applyColorMap(grey, cv2.COLORMAP_INFERNO))


@pytest.mark.parametrize(
    "format_name", ["jpeg", "", "rgb8; jpeg compressed bgr8", "bgr8; jpeg compressed "]
)
def test_compressed_colour_decodes_to_rgb(format_name):
    stored = io.BytesIO()
    Image.fromarray(ORANGE).save(stored, "JPEG")
    decoded = decode_compressed(SimpleNamespace(format=format_name, data=stored.getvalue()))
    np.testing.assert_allclose(decoded.astype(int), ORANGE, atol=3)


def test_compressed_keeps_16_bits():
    message = SimpleNamespace(format="mono16; png compressed ", data=encode_image(COUNTS, ".png"))
    np.testing.assert_array_equal(decode_compressed(message), COUNTS)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"data": b"123"}, "too few"),
        ({"step": 0}, "step 0"),
        ({"width": 0}, "empty"),
        ({"encoding": "h264"}, "h264"),
        ({"encoding": "yuyv"}, "odd size"),
        ({"width": 8001, "height": 8000}, "limit"),
    ],
)
def test_malformed_message_error_states_cause(change, cause):
    with pytest.raises(UserError, match=cause):
        decode_raw(SimpleNamespace(**vars(create_raw_message(IMAGE)) | change))


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_truncated_file_is_rejected_without_stderr_output(suffix, capfd):
    data = encode_image(render_frame().rgb, suffix)
    with pytest.raises(UserError, match="damaged"):
        decode_compressed(SimpleNamespace(format="", data=data[: len(data) // 2]))
    assert not capfd.readouterr().err


@pytest.mark.parametrize("size", [8001, 11000, 60000])
def test_oversized_image_is_rejected_before_allocation(size):
    png = bytearray(encode_image(IMAGE, ".png"))
    png[16:24] = struct.pack(">II", size, size)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    tracemalloc.start()
    with pytest.raises(UserError, match="limit"):
        decode_compressed(SimpleNamespace(format="png", data=png))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6


@settings(max_examples=600)
@given(
    encoding=st.sampled_from(sorted(_ENCODINGS)) | st.text(max_size=5),
    height=st.integers(0, 8) | st.integers(0, 2**32 - 1),
    width=st.integers(0, 8) | st.integers(0, 2**32 - 1),
    step=st.integers(0, 70) | st.integers(0, 2**32 - 1),
    is_bigendian=st.integers(0, 255),
    length=st.integers(0, 900),
)
def test_arbitrary_header_yields_image_or_user_error(length, **fields):
    message = SimpleNamespace(data=np.random.default_rng(length).bytes(length), **fields)
    for convert in (convert_to_rgb, lambda image: scale_thermal(convert_to_thermal(image))):
        try:
            image = convert(decode_raw(message))
        except UserError:
            continue
        assert (image.shape[:2], image.dtype) == ((message.height, message.width), np.uint8)


@settings(max_examples=300)
@given(st.sampled_from([".png", ".jpg", ".tiff"]), st.integers(0, 200), st.binary(max_size=4))
def test_corrupted_file_yields_image_or_user_error(suffix, position, patch):
    data = bytearray(encode_image(IMAGE, suffix))
    data[position : position + len(patch)] = patch
    try:
        image = convert_to_rgb(decode_compressed(SimpleNamespace(format="", data=data)))
    except UserError:
        return
    assert image.shape[2] == 3


CV_BRIDGE = """
import pickle, sys
from cv_bridge import CvBridge, CvBridgeError
from sensor_msgs.msg import Image
results = {}
for fields, encoding in pickle.load(sys.stdin.buffer):
    try:
        results[fields["encoding"]] = CvBridge().imgmsg_to_cv2(Image(**fields), encoding).tolist()
    except (CvBridgeError, RuntimeError):
        pass
pickle.dump(results, sys.stdout.buffer)
"""


def test_decoder_matches_cv_bridge():
    python = ["/usr/bin/python3", "-I", "-c"]
    if subprocess.run([*python, "import cv_bridge, sensor_msgs.msg"], env={}).returncode:
        pytest.skip("needs Debian's python3-cv-bridge and python3-sensor-msgs")
    requests, actual = [], {}
    for name, encoding in _ENCODINGS.items():
        is_untyped = name[0].isdigit()
        name = name.upper() if is_untyped else name
        shape = (12 if encoding.planar else 8, 8, encoding.channels)
        stored = np.random.default_rng(1).uniform(0, 256 if "1" in encoding.dtype else 30000, shape)
        fields = vars(create_raw_message(stored.astype(encoding.dtype), name, height=8))
        actual[name] = decode_raw(SimpleNamespace(**fields))
        del fields["header"]
        target_encoding = (
            "passthrough"
            if is_untyped or actual[name].ndim == 2
            else f"rgb{8 * actual[name].itemsize}"
        )
        requests.append((fields, target_encoding))
    process = subprocess.run(
        [*python, CV_BRIDGE],
        input=pickle.dumps(requests),
        stdout=subprocess.PIPE,
        env={},
        check=True,
    )
    expected = pickle.loads(process.stdout)
    assert len(expected) >= 29, sorted(expected)
    for name, reference in expected.items():
        reference = np.array(reference)
        if name[0].isdigit() and reference.ndim == 3:
            reference = reference[:, :, 2::-1]
        np.testing.assert_allclose(actual[name].astype(float), reference, atol=1, err_msg=name)
