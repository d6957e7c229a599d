"""Tests of reading storage files from other recorders and converters, and of writing bags."""

import resource
import shutil
import sqlite3
import tracemalloc
from contextlib import closing

import numpy as np
import pytest
import yaml
from mcap.writer import CompressionType, IndexType, Writer
from rosbags import rosbag1

from devtools.bags import RGB, THERMAL, read_bag, write_bag
from spidermesh_ros.bags.reader import get_message_typestore, open_bag
from spidermesh_ros.bags.writer import create_bag, create_text_message
from spidermesh_ros.errors import UserError

IMAGE = "sensor_msgs/msg/Image"
# (topic, recording time) pairs; the time is also the value of every pixel.
FRAMES = [((RGB, THERMAL)[time % 2], time) for time in range(1, 41)]
UNCHUNKED = {"use_chunking": False}
NO_SUMMARY = {
    "index_types": IndexType.NONE,
    "repeat_channels": False,
    "repeat_schemas": False,
    "use_statistics": False,
    "use_summary_offsets": False,
}


def create_header(is_ros1=False):
    types = get_message_typestore(is_ros1).types
    stamp = types["builtin_interfaces/msg/Time"](1, 0)
    return types["std_msgs/msg/Header"](*([0] if is_ros1 else []), stamp, "camera")


def serialize_image(value, width, is_ros1=False):
    store, pixels = get_message_typestore(is_ros1), np.full(width, value % 256, np.uint8)
    image = store.types[IMAGE](create_header(is_ros1), 1, width, "mono8", 0, width, pixels)
    return bytes((store.serialize_ros1 if is_ros1 else store.serialize_cdr)(image, IMAGE))


def write_mcap(
    path,
    frames=FRAMES,
    *,
    profile="ros2",
    schema=(IMAGE, "ros2msg", b"unread"),
    encoding="cdr",
    metadata=None,
    width=100,
    before_finish=None,
    **options,
):
    writer = Writer(str(path), **{"chunk_size": 1000} | options)
    writer.start(profile)
    schema_id = writer.register_schema(*schema)
    channels = {
        topic: writer.register_channel(topic, encoding, schema_id, metadata or {})
        for topic in (RGB, THERMAL)
    }
    for topic, time in frames:
        writer.add_message(
            channels[topic], time, serialize_image(time, width, encoding == "ros1"), 0
        )
    if before_finish:
        before_finish(writer)
    writer.finish()
    return path


def create_image_records(frames):
    return [(topic, time / 1e9, np.full((2, 2), time, np.uint8)) for topic, time in frames]


def assert_bag_contains(path, frames=FRAMES):
    with open_bag(path) as bag:
        assert bag.image_topics == [THERMAL, RGB]
        assert bag.counts[RGB] + bag.counts[THERMAL] == len(frames)
        assert bag.start == frames[0][1]
        assert bag.duration == pytest.approx((frames[-1][1] - frames[0][1]) / 1e9, abs=1.1e-9)
        for topics in ([RGB, THERMAL], [THERMAL]):
            actual = [
                (topic, time, image.data[0]) for topic, time, image in bag.read_messages(topics)
            ]
            assert actual == [(topic, time, time) for topic, time in frames if topic in topics]


def add_non_ros_records(writer):
    for topic, definition, encoding in [
        ("/gps", ("foxglove.LocationFix", "protobuf", b"\xff\xfe"), "protobuf"),
        ("/as_json", (IMAGE, "jsonschema", b"{}"), "json"),
        (RGB, (IMAGE, "jsonschema", b"{}"), "json"),
        ("/notes", None, "json"),
    ]:
        schema_id = writer.register_schema(*definition) if definition else 0
        writer.add_message(writer.register_channel(topic, encoding, schema_id), 5, b"{}", 5)
    writer.register_channel("/silent/image", "cdr", 1)
    writer.add_attachment(0, 0, "lens.yaml", "text/yaml", b"k: 1")
    writer.add_metadata("robot", {"name": "one"})


WRITERS = {
    "default": {},
    "no message index": {"index_types": IndexType.CHUNK},
    "no chunk index": {"index_types": IndexType.MESSAGE},
    "no chunks, as in the preset fastwrite": UNCHUNKED,
    "no summary": NO_SUMMARY,
    "no chunks and no summary": UNCHUNKED | NO_SUMMARY,
    "no statistics": {"use_statistics": False},
    "no schemas in the summary": {"repeat_schemas": False},
    "no channels in the summary": {"repeat_channels": False},
    "no checksums": {"enable_crcs": False},
    "lz4": {"compression": CompressionType.LZ4},
    "uncompressed": {"compression": CompressionType.NONE},
    "no profile": {"profile": ""},
    "ros1": {
        "profile": "ros1",
        "encoding": "ros1",
        "schema": ("sensor_msgs/Image", "ros1msg", b""),
    },
    "ros2idl": {"schema": (IMAGE, "ros2idl", b"module sensor_msgs {};")},
    "DDS's names": {"schema": ("sensor_msgs::msg::dds_::Image_", "omgidl", b"")},
    "empty schema": {"schema": (IMAGE, "", b"")},
    "schema that the recorder did not find": {"schema": (IMAGE, "unknown", b"")},
    "other channel metadata": {"metadata": {"offered_qos_profiles": "- depth: 5", "by": "me"}},
    "non-ROS records": {"before_finish": add_non_ros_records},
    "non-ROS records, no summary": {"before_finish": add_non_ros_records} | NO_SUMMARY,
}


@pytest.mark.parametrize("writer", WRITERS)
def test_valid_mcap_variants_are_read_without_warning(writer, tmp_path, caplog, capfd):
    assert_bag_contains(write_mcap(tmp_path / "drive.mcap", **WRITERS[writer]))
    assert not caplog.records
    assert not capfd.readouterr().err


LAYOUTS = pytest.mark.parametrize(
    "layout", [{}, NO_SUMMARY, UNCHUNKED], ids=["indexed", "chunks", "unchunked"]
)


@LAYOUTS
@pytest.mark.parametrize("order", [sorted(FRAMES), FRAMES[::-1]], ids=["by topic", "backwards"])
def test_unordered_messages_are_sorted_by_time(order, layout, tmp_path):
    assert_bag_contains(write_mcap(tmp_path / "drive.mcap", order, width=200_000, **layout))


@LAYOUTS
def test_peak_memory_is_independent_of_file_size(layout, tmp_path):
    frames = sorted(((RGB, THERMAL)[time % 2], time) for time in range(400))
    path = write_mcap(tmp_path / "drive.mcap", frames, width=100_000, **layout)
    tracemalloc.start()
    with open_bag(path) as bag:
        count = sum(1 for _ in bag.read_messages([RGB, THERMAL]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 400
    assert peak < 10e6  # of 40 MB


def test_truncated_unchunked_mcap_yields_complete_messages(tmp_path, caplog):
    path = write_mcap(tmp_path / "drive.mcap", **UNCHUNKED)
    data = path.read_bytes()
    path.write_bytes(data[: data.index(bytes([31] * 100)) + 50])
    assert_bag_contains(path, FRAMES[:30])
    assert "cut short; 30 messages" in caplog.text


@pytest.mark.parametrize("layout", [{}, NO_SUMMARY], ids=["indexed", "chunks"])
@pytest.mark.parametrize(
    ("compression", "old", "new", "cause"),
    [
        (CompressionType.NONE, bytes([31] * 100), bytes(100), "damaged .*mcap recover"),
        (CompressionType.ZSTD, b"zstd", b"zlib", "its compression is 'zlib'"),
        (CompressionType.ZSTD, b"\x89MCAP", b"#ROSB", "not an MCAP file"),
    ],
    ids=["pixels", "compression", "format"],
)
def test_corrupt_mcap_error_names_cause(compression, old, new, cause, layout, tmp_path):
    path = write_mcap(tmp_path / "drive.mcap", compression=compression, **layout)
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(UserError, match=f"drive.mcap .*{cause}"):
        assert_bag_contains(path)


def test_non_ros_image_type_is_reported(cli_error, tmp_path):
    schema = "foxglove.RawImage", "protobuf", b""
    path = write_mcap(tmp_path / "drive.mcap", schema=schema, encoding="protobuf")
    error = cli_error("bag", "extract", path, "--out", tmp_path / "data", lines=3)
    assert f"{RGB} holds foxglove.RawImage in protobuf" in error


def test_per_camera_files_are_merged(tmp_path):
    for index, camera in enumerate((RGB, THERMAL)):
        write_mcap(tmp_path / f"{index}.mcap", [frame for frame in FRAMES if frame[0] == camera])
    assert_bag_contains(tmp_path)


def test_sqlite_opens_with_undefined_type_and_special_filename(tmp_path):
    path = next(
        write_bag(tmp_path / "drive", create_image_records(FRAMES), "sqlite3").glob("*.db3")
    )
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE message_definitions SET encoding = 'unknown'")
    assert_bag_contains(path.rename(tmp_path / "run #2, 50%25?.db3"))


def test_sqlite_reads_write_ahead_log_of_killed_recorder(tmp_path):
    path = next(
        write_bag(tmp_path / "drive", create_image_records(FRAMES), "sqlite3").glob("*.db3")
    )
    with closing(sqlite3.connect(path, isolation_level=None)) as recorder:
        recorder.execute("PRAGMA journal_mode = WAL")  # the preset `resilient`
        recorder.execute("INSERT INTO messages VALUES (NULL, 1, 41, ?)", [serialize_image(41, 4)])
        killed = shutil.copytree(path.parent, tmp_path / "killed")
    assert_bag_contains(killed, [*FRAMES, (THERMAL, 41)])


def create_other_messages(is_ros1):
    """Return (topic, message) pairs of a CameraInfo, a TFMessage and a PointCloud2."""
    types = get_message_typestore(is_ros1).types
    region = types["sensor_msgs/msg/RegionOfInterest"](0, 0, 0, 0, False)
    matrices = np.zeros(5), np.arange(9.0), np.zeros(9), np.zeros(12)
    camera_info = create_header(is_ros1), 2, 2, "plumb_bob", *matrices, 0, 0, region
    pose = types["geometry_msgs/msg/Transform"](
        types["geometry_msgs/msg/Vector3"](0, 0, 1.5),
        types["geometry_msgs/msg/Quaternion"](0, 0, 0, 1),
    )
    transform = types["geometry_msgs/msg/TransformStamped"](create_header(is_ros1), "lidar", pose)
    cloud = create_header(is_ros1), 1, 3, [], False, 4, 12, np.zeros(12, np.uint8), True
    return [
        ("/info", types["sensor_msgs/msg/CameraInfo"](*camera_info)),
        ("/tf", types["tf2_msgs/msg/TFMessage"]([transform])),
        ("/points", types["sensor_msgs/msg/PointCloud2"](*cloud)),
    ]


@pytest.mark.parametrize("name", ["others.bag", "others.mcap", "others.db3"])
def test_camera_info_tf_and_clouds_are_merged_with_images_by_time(name, tmp_path):
    write_mcap(tmp_path / "images.mcap", [(RGB, 1), (RGB, 3), (RGB, 5)])
    if name.endswith(".bag"):
        store = get_message_typestore(is_ros1=True)
        with rosbag1.Writer(tmp_path / name) as writer:
            for index, (topic, message) in enumerate(create_other_messages(is_ros1=True)):
                type_name = message.__msgtype__
                connection = writer.add_connection(topic, type_name, typestore=store)
                writer.write(connection, 2 * index + 2, store.serialize_ros1(message, type_name))
    else:
        with create_bag(tmp_path / name) as out:
            for index, (topic, message) in enumerate(create_other_messages(is_ros1=False)):
                out.write_message(topic[1:], 2 * index + 2, message)
    with open_bag(tmp_path) as bag:
        _, times, messages = zip(*bag.read_messages(bag.types), strict=True)
    assert times == (1, 2, 3, 4, 5, 6)
    camera_info, tf, cloud = messages[1::2]
    assert (camera_info.k[2], tf.transforms[0].transform.translation.z, cloud.width) == (2, 1.5, 3)


@pytest.mark.parametrize("storage", ["sqlite3", "mcap"])
def test_output_directory_uses_source_storage_and_humble_metadata(storage, tmp_path):
    source = write_bag(tmp_path / "drive", create_image_records(FRAMES), storage)
    with open_bag(source) as bag, create_bag(tmp_path / "out", bag) as out:
        out.write_message("classes", 1, create_text_message("car"), latched=True)
    assert read_bag(tmp_path / "out")["/spidermesh/classes"][0].data == "car"
    [metadata_values] = yaml.safe_load((tmp_path / "out/metadata.yaml").read_text()).values()
    assert metadata_values["storage_identifier"] == storage
    # Humble requires the QoS profiles as a string, and their policies as integers.
    profiles = metadata_values["topics_with_message_count"][0]["topic_metadata"][
        "offered_qos_profiles"
    ]
    assert yaml.safe_load(profiles)[0]["durability"] == 1


def test_failed_sqlite_write_leaves_no_files(tmp_path):
    with pytest.raises(UserError, match="cannot hold"), create_bag(tmp_path / "run#2/out.db3"):
        pass
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        with pytest.raises(UserError, match="disk full"), create_bag(tmp_path / "out.db3") as out:
            out.write_message("classes", 1, create_text_message("x" * 500_000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())
