"""Decoding and scaling of frames in the formats that real cameras and transports send."""

import gzip
import struct
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import zstandard
from rosbags.rosbag2 import Writer
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from devtools.samples import SMALL, create_raw_message, render_frame, write_registration
from spidermesh_ros import Segmenter
from spidermesh_ros.errors import ProblemCode, UserError
from spidermesh_ros.inference.preprocess import preprocess_images
from spidermesh_ros.media.images import encode_image
from spidermesh_ros.media.pixels import convert_to_rgb
from spidermesh_ros.sensors.camera_setup import open_camera_setup
from spidermesh_ros.sensors.decoding import decode_image, decode_thermal
from spidermesh_ros.sensors.rig import Rig
from spidermesh_ros.sensors.synchronization import Pairer
from spidermesh_ros.sensors.thermal import ThermalHandling
from spidermesh_ros.settings import Settings
from spidermesh_ros.tools.predict import open_source

RGB, GREY, _ = render_frame(0, SMALL)
scale_thermal = ThermalHandling().to_uint8


def create_counts(size=SMALL):
    return render_frame(0, size).thermal.astype(np.uint16) * 7 + 19_000


def create_compressed_message(format_name, image, suffix):
    return SimpleNamespace(format=format_name, data=encode_image(image, suffix))


@pytest.mark.parametrize("bits", [10, 12, 14, 16])
def test_rgb_of_any_bit_depth_converts_to_8_bits(bits):
    image = RGB.astype(np.uint16) << (bits - 8)
    np.testing.assert_allclose(convert_to_rgb(image).astype(int), RGB, atol=1)
    rig = Rig(Pairer(), open_camera_setup(None), uses_thermal=False)
    rig.receive_image("rgb", create_raw_message(image, "rgb16", stamp=1), 0)
    (dark_pair,) = rig.receive_image("rgb", create_raw_message(image // 8, "rgb16", stamp=2), 1)
    np.testing.assert_allclose(dark_pair.rgb.image.astype(int), RGB / 8, atol=1)


@pytest.mark.parametrize("compress", [gzip.compress, zstandard.compress])
def test_zstd_transport_decodes_and_rejects_truncated_data(compress):
    header = struct.pack("<IIBII", *SMALL, 1, 2 * SMALL[1], 6) + b"mono16"
    data = header + compress(create_counts().astype(">u2").tobytes())
    np.testing.assert_array_equal(
        decode_image(SimpleNamespace(format="zstd", data=data)), create_counts()
    )
    for end in (5, 26, 300):
        with pytest.raises(UserError, match=r"cut short|too few"):
            decode_image(SimpleNamespace(format="zstd", data=data[:end]))


def test_compressed_transport_channel_order_and_video_rejection():
    tiff_data = cv2.imencode(".tiff", RGB)[1].tobytes()
    for name, expected in (("rgb8", RGB), ("bgr8", RGB[:, :, ::-1])):
        message = SimpleNamespace(format=f"{name}; tiff compressed ", data=tiff_data)
        np.testing.assert_array_equal(decode_image(message), expected)
    assert (
        decode_image(
            create_compressed_message("bayer_rggb8; jpeg compressed mono8", GREY, ".jpg")
        ).ndim
        == 2
    )
    with pytest.raises(UserError, match="video stream"):
        decode_image(SimpleNamespace(format="h264", data=b"\0\0\0\1"))


def test_jpeg_of_16_bit_counts_is_rejected_unless_full_range():
    format_name = "mono16; jpeg compressed mono8"
    with pytest.raises(UserError, match="png"):
        decode_thermal(
            create_compressed_message(format_name, (create_counts() >> 8).astype(np.uint8), ".jpg")
        )
    assert decode_thermal(create_compressed_message(format_name, GREY, ".jpg")).shape == SMALL


def test_video_stream_in_bag_is_listed_and_rejected_with_hint(cli, cli_error, tmp_path):
    message_type, store = (
        "ffmpeg_image_transport_msgs/msg/FFMPEGPacket",
        get_typestore(Stores.EMPTY),
    )
    store.register(get_types_from_msg("uint64 pts", message_type))
    with Writer(tmp_path / "b", version=8) as bag:
        topic = bag.add_connection("/front/ffmpeg", message_type, typestore=store)
        bag.write(topic, 1, store.serialize_cdr(store.types[message_type](1), message_type))
    assert "/front/ffmpeg holds FFMPEGPacket" in cli("bag", "info", tmp_path / "b")
    for rgb in ([], ["--rgb=/front/ffmpeg"]):
        assert "republish" in cli_error(
            "bag", "extract", tmp_path / "b", *rgb, "--out", tmp_path / "d"
        )


def test_16_bit_video_keeps_bit_depth(tmp_path):
    options = [cv2.VIDEOWRITER_PROP_DEPTH, cv2.CV_16U, cv2.VIDEOWRITER_PROP_IS_COLOR, 0]
    codec, path = cv2.VideoWriter.fourcc(*"FFV1"), tmp_path / "t.mkv"
    video = cv2.VideoWriter(str(path), cv2.CAP_FFMPEG, codec, 10, SMALL[::-1], options)
    video.write(create_counts())
    video.release()
    ((_, _, thermal),) = open_source(None, path).frames()
    np.testing.assert_array_equal(thermal, create_counts(), strict=True)


@pytest.mark.parametrize(("size", "rows"), [((60, 80), 3), ((120, 160), 2), ((512, 640), 2)])
@pytest.mark.parametrize("is_header", [False, True])
def test_telemetry_rows_are_removed(size, rows, is_header, tmp_path):
    image, above = create_counts(size), rows * is_header

    def create_frame(counter):
        telemetry = np.zeros((rows, size[1]), np.uint16)
        telemetry[0, 1] = counter
        return np.vstack([telemetry, image] if is_header else [image, telemetry])

    shift = [[1, 0, 0], [0, 1, -above], [0, 0, 1]]
    path = write_registration(tmp_path / "r.yaml", shift, size, create_frame(0).shape)
    for registration in map(open_camera_setup, (None, path)):
        np.testing.assert_array_equal(
            registration.register_thermal(create_frame(0), size).thermal, image
        )
        rig = Rig(Pairer(), registration, uses_thermal=True)
        for n in range(1, 5):
            rig.receive_image(
                "rgb", create_raw_message(np.roll(render_frame(0, size).rgb, n, 1), stamp=n), n / 5
            )
            rig.receive_image("thermal", create_raw_message(create_frame(n), stamp=n), n / 5)
        rig.receive_image("rgb", create_raw_message(render_frame(0, size).rgb, stamp=5), 1.1)
        rig.receive_image("thermal", create_raw_message(create_frame(5), stamp=5), 1.1)
        assert rig.last_errors["thermal"].problem.code is ProblemCode.FROZEN


def test_stacked_frame_yields_temperature_half():
    size = (192, 256)
    grey = render_frame(0, size).thermal
    frame = np.vstack([grey + np.uint16(0x8000), create_counts(size)]).astype("<u2")
    yuyv = frame.view(np.uint8).reshape(384, 256, 2)
    remove_telemetry = open_camera_setup(None).remove_telemetry
    for message in (create_raw_message(yuyv, "yuv422_yuy2"), create_raw_message(frame)):
        np.testing.assert_array_equal(
            remove_telemetry(decode_thermal(message), size), create_counts(size)
        )
    converted = cv2.cvtColor(yuyv, cv2.COLOR_YUV2RGB_YUYV)
    np.testing.assert_array_equal(
        decode_thermal(create_raw_message(converted)), converted[:192, :, 1]
    )


def test_hot_outlier_does_not_reduce_scene_contrast():
    with_fire = create_counts()
    with_fire[:24, :32] += 17_000
    assert (scale_thermal(with_fire)[:24, :32] == 255).all()
    np.testing.assert_allclose(
        scale_thermal(with_fire)[24:].astype(int), scale_thermal(create_counts())[24:], atol=8
    )


@pytest.mark.parametrize("dtype", [np.uint16, np.int16, np.float32])
@pytest.mark.parametrize("rgb_size", [SMALL, (192, 256)])
def test_black_border_and_blended_pixels_are_invalid(dtype, rgb_size):
    inside = cv2.blur(np.pad(np.ones((84, 116)), 6), (3, 3))
    unblended = (create_counts() * (inside > 0.999)).astype(np.uint16)

    def preprocess_thermal(thermal):
        aligned = open_camera_setup("aligned")
        return preprocess_images(None, thermal, SMALL, ThermalHandling(), aligned, rgb_size).thermal

    rectified = np.rint(create_counts() * inside).astype(dtype)
    np.testing.assert_allclose(
        preprocess_thermal(rectified).astype(int), preprocess_thermal(unblended), atol=1
    )


def test_zero_degrees_in_cold_scene_is_valid():
    assert scale_thermal(np.tile(np.arange(-10, 11, dtype=np.float32), (9, 1)))[0, 10] == 70


@pytest.mark.parametrize(("divisor", "offset"), [(12, 3), (12, 90), (4, 150)])
def test_8_bits_with_few_levels_are_scaled_like_counts(divisor, offset):
    low_contrast = GREY // divisor + np.uint8(offset)
    np.testing.assert_allclose(
        scale_thermal(low_contrast).astype(int),
        scale_thermal(low_contrast * np.uint16(100)),
        atol=1,
    )


def test_thermal_settings_are_applied_or_rejected(segmenter, cli_error, tmp_path):
    def load_handling(**settings):
        changes = Settings(**settings).thermal_changes
        return Segmenter.load(device="cpu", backend="eager", thermal=changes).spec.thermal

    darkest, brightest = segmenter.spec.thermal.trained_range
    bounds = np.array([[50, 200]], np.uint8)
    fixed = load_handling(thermal_low=50, thermal_high=200)
    assert fixed.to_uint8(bounds).tolist() == [[darkest, brightest]]
    per_frame = load_handling(thermal_scaling="per_frame")
    assert per_frame.to_uint8(bounds // 2).tolist() == [[darkest, brightest]]
    with pytest.raises(UserError, match="8 bits"):
        fixed.model_copy(update={"fixed_range": (21_000, 24_000)}).to_uint8(bounds)
    for unused in (["--thermal-low=5"], ["--thermal-high=5", "--thermal-min-span=3"]):
        assert "cannot apply" in cli_error("predict", "a.png", *unused, "--out", tmp_path / "out")
