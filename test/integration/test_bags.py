"""Opening bags, finding their cameras, and segmenting them."""

import json
import shutil
import sqlite3

import numpy as np
import pytest

from devtools.bags import (
    RGB,
    START,
    THERMAL,
    convert_to_counts,
    generate_records,
    read_bag,
    write_bag,
)
from devtools.samples import SMALL, create_raw_message, render_frame
from spidermesh_ros import Segmenter
from spidermesh_ros.bags.files import is_bag
from spidermesh_ros.cli.main import run_command
from spidermesh_ros.media.images import read_image
from spidermesh_ros.media.video import VideoReader
from spidermesh_ros.sensors.decoding import decode_raw
from spidermesh_ros.sensors.frames import get_stamp_nanoseconds

FAST_OPTIONS = ["--input-size", *SMALL, "--device=cpu"]


def write_split_bag(path):
    records = list(generate_records())
    path.mkdir()
    # By name, the later file comes first.
    for number, part in ((9, records[:15]), (10, records[15:])):
        written = write_bag(path.with_name(f"part{number}"), part)
        shutil.move(next(written.glob("*.mcap")), path / f"drive_{number}.mcap")
    return path


def write_without_metadata(path, *bag_format):
    (write_bag(path, generate_records(), *bag_format) / "metadata.yaml").unlink()
    return path


def write_humble_bag(path):
    with sqlite3.connect(
        next(write_bag(path, generate_records(), "sqlite3").glob("*.db3"))
    ) as database:
        database.executescript(
            "DROP TABLE message_definitions; UPDATE schema SET schema_version = 3;"
            "ALTER TABLE topics DROP COLUMN type_description_hash;"
        )
    return path


BAG_WRITERS = {
    "mcap": lambda path: write_bag(path, generate_records()),
    "one file": lambda path: next(write_bag(path, generate_records()).glob("*.mcap")),
    "sqlite3": lambda path: write_bag(path, generate_records(), "sqlite3"),
    "split": write_split_bag,
    "zstd chunks": lambda path: write_bag(path, generate_records(), "mcap", "STORAGE"),
    "zstd file": lambda path: write_bag(path, generate_records(), "sqlite3", "FILE"),
    "zstd messages, no metadata": lambda path: write_without_metadata(path, "sqlite3", "MESSAGE"),
    "no metadata": write_without_metadata,
    "no definitions": write_humble_bag,
    "ros1": lambda path: write_bag(path.with_suffix(".bag"), generate_records(), "ros1"),
    "ros1 lz4": lambda path: write_bag(path.with_suffix(".bag"), generate_records(), "ros1", "LZ4"),
    "png topics": lambda path: write_bag(
        path, [(f"{t}/compressed", *r) for t, *r in generate_records()]
    ),
}


@pytest.mark.parametrize("bag_format", BAG_WRITERS)
def test_all_bag_formats_give_identical_lossless_pairs(bag_format, cli, tmp_path):
    cli(
        "bag",
        "extract",
        BAG_WRITERS[bag_format](tmp_path / "drive"),
        "--all",
        "--out",
        tmp_path / "data",
    )
    for camera, expected in (
        ("rgb", lambda v: v.rgb),
        ("thermal", lambda v: convert_to_counts(v.thermal)),
    ):
        files = sorted((tmp_path / "data").glob(f"*/{camera}/*"), key=lambda path: path.name)
        assert len(files) == 20
        for index, file in enumerate(files):
            np.testing.assert_array_equal(
                read_image(file), expected(render_frame(index, SMALL)), strict=True
            )


def truncate_file(path, pattern, padding=b""):
    file = next(path.parent.rglob(pattern))
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 2 // 3] + padding)
    return path


@pytest.mark.parametrize(
    ("compression", "padding"), [(None, b""), ("STORAGE", bytes(5000)), ("FILE", b"")], ids=range(3)
)
def test_truncated_mcap_yields_readable_messages(compression, padding, tmp_path, capfd):
    bag = write_bag(tmp_path / "drive", generate_records(30, size=(240, 320)), "mcap", compression)
    truncate_file(bag, "*.mcap*", padding)
    assert run_command(["bag", "extract", str(bag), "--all", "--out", str(tmp_path / "data")]) == 0
    pairs = len(list((tmp_path / "data").glob("*/rgb/*")))
    assert 12 <= pairs <= 21
    stderr = capfd.readouterr().err
    assert any(f"cut short; {n} messages" in stderr for n in (2 * pairs, 2 * pairs + 1)), stderr


@pytest.mark.parametrize(
    ("name", "bag_format", "pattern", "repair"),
    [("drive", "sqlite3", "*.db3", ".recover"), ("drive.bag", "ros1", "*.bag", "rosbag reindex")],
)
def test_other_truncated_formats_report_repair_command(
    name, bag_format, pattern, repair, cli_error, tmp_path
):
    assert repair in cli_error(
        "bag",
        "info",
        truncate_file(write_bag(tmp_path / name, generate_records(), bag_format), pattern),
    )


def test_invalid_bag_paths_are_rejected(cli_error, tmp_path):
    assert "does not exist" in cli_error("bag", "info", tmp_path / "nothing")
    assert "not a bag" in cli_error("bag", "info", tmp_path)
    (tmp_path / "empty.mcap").touch()
    assert "no message" in cli_error("bag", "info", tmp_path)


def test_info_classifies_topics_and_measures_stamp_lag(cli, tmp_path):
    others = [
        ("/camera/depth/image", START + 3, convert_to_counts(render_frame(0, SMALL).thermal)),
        ("/camera/infra1/image", START + 3, render_frame(0, SMALL).thermal),
        ("/boson/image_color", START + 3, render_frame(0, SMALL).rgb),
        (f"{RGB}/compressed", START + 3, render_frame(0, SMALL).rgb),
    ]
    printed = cli(
        "bag", "info", write_bag(tmp_path / "b", [*generate_records(thermal_offset=0.4), *others])
    )
    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in printed.splitlines()}
    assert rows[THERMAL] == "20 mono16 128x96 10.0 0.402 s thermal"
    assert rows["/camera/depth/image"].endswith("depth")
    assert rows["/boson/image_color"].endswith("false colour")
    assert (rows["--rgb"], rows["--thermal"]) == (RGB, THERMAL)
    assert "+0.402 s. If that is transport delay" in printed


def test_depth_is_never_detected_as_thermal(shared, cli, cli_error, tmp_path):
    bag = shared / "data/bags/spot_raw.bag"
    assert "16UC1" in cli("bag", "info", bag)
    assert "give --thermal TOPIC" in cli_error("bag", "extract", bag, "--out", tmp_path / "data")
    assert not (tmp_path / "data").exists()
    assert "1 pairs" in cli("bag", "extract", bag, "--thermal=none", "--out", tmp_path / "data")


@pytest.mark.parametrize(
    ("recording", "options", "suggestion"),
    [
        ({}, ["--rgb=/wrong"], f"{RGB} (rgb)"),
        ({}, [f"--thermal={RGB}"], "both cameras"),
        ({"thermal_offset": 3600}, [], "--thermal-offset 3600.00"),
        ({"thermal_offset": 0.03}, ["--slop=0.01"], "--thermal-offset 0.03"),
        ({"thermal_size": (60, 80)}, [], "--registration aligned"),
    ],
)
def test_no_pairs_error_suggests_option(recording, options, suggestion, cli_error, tmp_path):
    bag = write_bag(tmp_path / "drive", generate_records(**recording))
    assert suggestion in cli_error("bag", "extract", bag, *options, "--out", tmp_path / "data")


def test_segment_continues_through_lost_camera_and_undecodable_frame(cli, cli_error, tmp_path):
    records = [r for r in generate_records(30) if r[0] != RGB or not START + 1 <= r[1] < START + 2]
    records[4] = (*records[4][:2], create_raw_message(render_frame(0, SMALL).rgb, height=500))
    bag = write_bag(tmp_path / "drive", records)
    assert "1 rgb broken" in cli("bag", "segment", bag, *FAST_OPTIONS, "--out", tmp_path / "out")
    written = read_bag(tmp_path / "out")
    modes = [message.status[0].message for message in written["/spidermesh/status"]]
    assert (modes[0], modes[-1], set(modes)) == ("fused", "fused", {"fused", "thermal_only"})
    assert {message.header.frame_id for message in written["/spidermesh/labels"]} == {"camera"}
    assert len(written["/spidermesh/demand/rgb"]) == len(modes)
    assert json.loads(written["/spidermesh/classes"][0].data)[1]["name"] == "car"
    assert "exists" in cli_error("bag", "segment", bag, "--out", bag)

    cli("bag", "segment", bag, *FAST_OPTIONS, "--out", tmp_path / "out.mp4")
    assert VideoReader(tmp_path / "out.mp4").frame_count == len(modes)


def test_segment_and_live_node_give_identical_labels(harness, cli, tmp_path):
    records = list(generate_records(6, size=(240, 320)))
    bag = write_bag(tmp_path / "drive", records)
    cli("bag", "segment", bag, "--device=cpu", "--outputs=labels", "--out", tmp_path / "out.mcap")
    offline = read_bag(tmp_path / "out.mcap")["/spidermesh/labels"]
    live = harness.subscribe_topic("spidermesh/labels")
    harness.connect_cameras()
    harness.start_node(base={"device": "cpu"}, timeout=30)
    for expected, rgb, thermal in zip(offline, records[::2], records[1::2], strict=True):
        stamp = get_stamp_nanoseconds(expected.header)
        harness.repeat_until(
            lambda: harness.send_images({"rgb": rgb[2], "thermal": thermal[2]}, rgb[1]),  # noqa: B023
            lambda: live and get_stamp_nanoseconds(live[-1].header) == stamp,  # noqa: B023
            period=0.2,
        )
        assert len(np.unique(decode_raw(expected))) > 1
        np.testing.assert_array_equal(decode_raw(live[-1]), decode_raw(expected))


def test_segment_reads_parameter_file_and_options_override_it(cli, segmenter, tmp_path):
    records = [
        r for r in generate_records(30) if r[0] != THERMAL or not START + 1 <= r[1] < START + 2
    ]
    bag = write_bag(tmp_path / "drive", records)
    (tmp_path / "node.yaml").write_text(
        "front:\n  spidermesh:\n    ros__parameters:\n      {timeout: 5.0, thermal_scaling: fixed,"
        " thermal_low: 21000.0, thermal_high: 24000.0, use_sim_time: true}\n"
    )
    command = ["bag", "segment", bag, "--params-file", tmp_path / "node.yaml", "--outputs=labels"]
    assert "rgb_only" not in cli(*command, "--out", tmp_path / "long_timeout")
    assert "rgb_only" in cli(*command, "--timeout=0.3", "--out", tmp_path / "short_timeout")
    spec = segmenter.spec.replace_thermal({"fixed_range": (21000, 24000)})
    expected = Segmenter(spec, segmenter.backend)(records[0][2], records[1][2]).labels
    assert (expected != segmenter(records[0][2], records[1][2]).labels).any()
    first = read_bag(tmp_path / "long_timeout")["/spidermesh/labels"][0]
    np.testing.assert_array_equal(decode_raw(first), expected)


def test_is_bag_ignores_hidden_and_unrelated_compressed_files(tmp_path):
    for name in ("._drive.mcap", "notes.txt.zstd"):
        (tmp_path / name).touch()
    assert not is_bag(tmp_path)
    (tmp_path / "drive_0.DB3.zstd").touch()
    assert is_bag(tmp_path)
