"""Tests of the pairing of image files and of videos."""

import cv2
import numpy as np
import pytest

from spidermesh_ros.errors import UserError
from spidermesh_ros.media.images import pair_directories
from spidermesh_ros.media.video import VideoReader, pair_videos


@pytest.fixture
def pair_names(tmp_path):
    def create_and_pair_files(rgb, thermal, thermal_directory="thermal", **options):
        for directory, names in (("rgb", rgb), (thermal_directory, thermal)):
            (tmp_path / directory).mkdir(exist_ok=True)
            for name in names:
                (tmp_path / directory / f"{name}.png").touch()
        pairs = pair_directories(tmp_path / "rgb", tmp_path / thermal_directory, **options)
        return {name: partner and partner.stem for name, (_, partner) in pairs.items()}

    return create_and_pair_files


@pytest.mark.parametrize(
    ("rgb", "thermal"),
    [
        ("rgb_{:04}", "thermal_{:04}"),
        ("{:05}D", "{:05}D_th"),
        ("frame{:06}", "{}"),
        ("cam0-{}", "cam1-{}"),
        ("MAX_{:04}", "IRX_{:04}"),
        ("DJI_202405011200{0:02}_{0:04}_V", "DJI_202405011201{0:02}_{0:04}_T"),
        ("17000000{:02}.98", "17000000{:02}.950000"),
        ("17000000{:02}050000000", "17000000{:02}010"),
        ("rgb_17000000{:02}_90000000", "ir_17000000{:02}_110000000"),
        ("2024-05-01_12-00-{:02}.100", "20240501T1200{:02}_140"),
    ],
)
def test_files_pair_by_number_or_timestamp(rgb, thermal, pair_names):
    expected = {rgb.format(index): thermal.format(index) for index in (1, 2, 10)}
    assert pair_names(expected, expected.values()) == expected


def test_cameras_may_share_a_directory(pair_names):
    expected = {"DJI_0001_W": "DJI_0001_T", "DJI_0002_W": "DJI_0002_T"}
    assert pair_names(expected, expected.values(), "rgb") == expected


@pytest.mark.parametrize(
    ("rgb", "thermal"),
    [
        (["rgb_1", "rgb_2"], ["ir_2", "ir_3"]),
        (["1D", "2N"], ["1N", "2D"]),
        (["left"], ["right"]),
        (["1700000000.0"], ["1700000005.0"]),
        (["20240501_120000_0001"], ["20240501_120000_0002"]),
    ],
)
def test_unrelated_files_are_rejected(rgb, thermal, pair_names):
    with pytest.raises(UserError, match="no partner"):
        pair_names(rgb, thermal)


def test_timestamps_use_the_offset_and_report_gaps(pair_names, caplog):
    rgb, thermal = ["1700000001.00", "1700000002.00"], ["1700000005.97", "1700000006.08"]
    pairs = pair_names(rgb, thermal, thermal_offset=-5, keep_unpaired=True)
    assert pairs == {rgb[0]: thermal[0], rgb[1]: None}
    assert "1 of the 2 images" in caplog.text


def write_counting_video(path, rate, frame_count):
    """Write a video whose frame `index` has the grey level `8 * index`."""
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), rate, (64, 48))
    for index in range(frame_count):
        writer.write(np.full((48, 64, 3), 8 * index + 4, np.uint8))
    writer.release()
    return path


def read_partner_indices(rgb, thermal, offset=0):
    pairs = pair_videos(VideoReader(rgb), VideoReader(thermal), offset)
    return [None if image is None else int(image.mean() // 8) for _, image in pairs]


@pytest.mark.parametrize(
    ("rate", "frame_count", "offset", "expected"),
    [
        (30, 12, 0, [0, 3, 6, 9]),
        (4, 2, 0, [0, 0, 1, 1]),
        (25, 4, 0, [0, 1, 2, 3]),
        (10, 2, 0, [0, 1, None, None]),
        (10, 4, 0.1, [None, 0, 1, 2]),
    ],
)
def test_videos_pair_by_time(rate, frame_count, offset, expected, tmp_path, caplog):
    rgb = write_counting_video(tmp_path / "rgb.mp4", 10, 4)
    thermal = write_counting_video(tmp_path / "thermal.mp4", rate, frame_count)
    assert read_partner_indices(rgb, thermal, offset) == expected
    assert ("RGB alone" in caplog.text) == (None in expected)


@pytest.mark.parametrize("suffix", [".mkv", ".ts"])
def test_video_without_duration_is_paired(suffix, tmp_path):
    rgb = write_counting_video(tmp_path / f"rgb{suffix}", 10, 4)
    if suffix == ".mkv":
        data = bytearray(rgb.read_bytes())
        offset = data.index(b"\x44\x89\x88")
        data[offset : offset + 11] = b"\xec\x89" + bytes(9)  # a Void element replaces Duration
        rgb.write_bytes(data)
    assert VideoReader(rgb).frame_count == 4
    thermal = write_counting_video(tmp_path / "thermal.mp4", 20, 8)
    assert read_partner_indices(rgb, thermal) == [0, 2, 4, 6]
