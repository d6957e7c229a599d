"""Reading of bags: opening their storage files and deserializing messages in order of time."""

import heapq
import logging
import tempfile
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import zstandard
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from spidermesh_ros.bags.files import MCAP_SUFFIX, ROS1_SUFFIX, SQLITE_SUFFIX, is_storage_file
from spidermesh_ros.bags.mcap_file import McapFile
from spidermesh_ros.bags.storage import TF_TYPE, Record, Ros1File, SqliteFile, Storage, Topic
from spidermesh_ros.errors import UserError, describe_error
from spidermesh_ros.utils.schema import read_yaml

_LOGGER = logging.getLogger(__name__)

IMAGE_TYPES = ("sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage")
_STORAGE_CLASSES: dict[str, type[Storage]] = {
    ROS1_SUFFIX: Ros1File,
    SQLITE_SUFFIX: SqliteFile,
    MCAP_SUFFIX: McapFile,
}
_MAX_MESSAGE_BYTES = 2**29  # 64 megapixels of 8 bytes
_HEADER = "std_msgs/Header header"
_RESULTS = "vision_msgs/ObjectHypothesisWithPose[] results"
# The message definitions of vision_msgs 4 (Humble and later), which rosbags lacks.
_VISION_FIELDS = {
    "Point2D": ("float64 x", "float64 y"),
    "Pose2D": ("vision_msgs/Point2D position", "float64 theta"),
    "BoundingBox2D": ("vision_msgs/Pose2D center", "float64 size_x", "float64 size_y"),
    "BoundingBox3D": ("geometry_msgs/Pose center", "geometry_msgs/Vector3 size"),
    "ObjectHypothesis": ("string class_id", "float64 score"),
    "ObjectHypothesisWithPose": (
        "vision_msgs/ObjectHypothesis hypothesis",
        "geometry_msgs/PoseWithCovariance pose",
    ),
    "Detection2D": (_HEADER, _RESULTS, "vision_msgs/BoundingBox2D bbox", "string id"),
    "Detection3D": (_HEADER, _RESULTS, "vision_msgs/BoundingBox3D bbox", "string id"),
    "Detection2DArray": (_HEADER, "vision_msgs/Detection2D[] detections"),
    "Detection3DArray": (_HEADER, "vision_msgs/Detection3D[] detections"),
}


class Bag:
    """The open storage files of one recording, read as a single message stream.

    Attributes:
        path: The path that the bag was opened with.
        is_sqlite: Whether all storage files with messages are SQLite files.
        start: Recording time of the first message, in nanoseconds.
        duration: Time from the first message to the last, in seconds.
        types: Message type per topic name.
        counts: Number of messages per topic name.
    """

    def __init__(self, path: Path, files: dict[Path, Storage]) -> None:
        self.path = path
        nonempty = [(name, file) for name, file in files.items() if file.counts.total()]
        if not nonempty:
            raise UserError(f"{path} holds no message that can be read")
        self._files = dict(sorted(nonempty, key=lambda item: item[1].start))
        self.is_sqlite = all(isinstance(file, SqliteFile) for _, file in nonempty)
        self.start = min(file.start for _, file in nonempty)
        self.duration = (max(file.end for _, file in nonempty) - self.start) / 1e9
        counts = sum((file.counts for _, file in nonempty), Counter())
        # If a topic has several types, the last one is kept: an image type, else the most frequent.
        self.types = dict(
            sorted(counts, key=lambda t: (t.name, t.message_type in IMAGE_TYPES, counts[t]))
        )
        self.counts = {name: counts[Topic(name, self.types[name])] for name in self.types}

    @property
    def image_topics(self) -> list[str]:
        """The names of the topics that hold Image or CompressedImage messages."""
        return [topic for topic, type_name in self.types.items() if type_name in IMAGE_TYPES]

    def read_messages(self, topics: Collection[str]) -> Iterator[tuple[str, int, Any]]:
        """Yield the messages of `topics`, of any standard ROS type, in order of recording time.

        Yields:
            The topic name, the recording time in nanoseconds, and the message, which is None if it
            cannot be deserialized.

        Raises:
            UserError: A storage file is damaged.
        """
        requested = {Topic(name, self.types[name]) for name in self.types if name in topics}
        # Files with the same topics are consecutive in time; files of per-camera recorders overlap.
        paths_by_topics = defaultdict(list)
        for name, file in self._files.items():
            paths_by_topics[frozenset(requested & file.counts.keys())].append(name)
        streams = [self._read_records(paths, key) for key, paths in paths_by_topics.items() if key]
        for record in heapq.merge(*streams, key=lambda record: record.time):
            message = None
            with suppress(Exception):  # the generated parsers raise many exception types
                message = _deserialize_record(record)
            yield record.topic.name, record.time, message

    def _read_records(self, paths: list[Path], topics: Collection[Topic]) -> Iterator[Record]:
        for path in paths:
            with _report_read_errors(path, self._files[path].repair_hint):
                yield from self._files[path].read_records(topics)


@cache
def get_message_typestore(is_ros1: bool = False) -> Any:
    """Return the cached rosbags type store for ROS 2, or for ROS 1 if `is_ros1`.

    Sensor messages are identical in all ROS 2 releases, so a bag need not hold their definitions.
    """
    if not is_ros1:
        store = get_typestore(Stores.ROS2_HUMBLE)
        for name, fields in _VISION_FIELDS.items():
            store.register(get_types_from_msg("\n".join(fields), f"vision_msgs/msg/{name}"))
        return store
    store = get_typestore(Stores.ROS1_NOETIC)  # lacks the tf2 message type
    store.register(get_types_from_msg("geometry_msgs/TransformStamped[] transforms", TF_TYPE))
    return store


def _deserialize_record(record: Record) -> Any:
    data, type_name = record.data, record.topic.message_type
    if record.is_ros1:
        message = get_message_typestore(is_ros1=True).deserialize_ros1(data, type_name)
        if type_name == "sensor_msgs/msg/CameraInfo":  # ROS 2 uses lower-case field names
            message.d, message.k, message.r, message.p = message.D, message.K, message.R, message.P
        return message
    # Per-message compression is declared only in metadata.yaml, which may be missing.
    if data[:4] == zstandard.FRAME_HEADER:
        data = zstandard.ZstdDecompressor().stream_reader(data).read(_MAX_MESSAGE_BYTES)
    return get_message_typestore().deserialize_cdr(data, type_name)


@contextmanager
def open_bag(path: Path) -> Iterator[Bag]:
    """Open a bag for the duration of the context, and warn about truncated or missing files.

    Args:
        path: A bag directory, its metadata.yaml, or one storage file.

    Raises:
        UserError: `path` is not a bag, a file is damaged, or no message can be read.
    """
    with ExitStack() as stack:
        paths = _list_storage_files(path.parent if path.name == "metadata.yaml" else path)
        files = {file_path: _open_file(file_path, stack) for file_path in paths}
        bag = Bag(path, files)
        for name, file in files.items():
            if file.is_truncated:
                count, seconds = file.counts.total(), max(0, file.end - file.start) / 1e9
                _LOGGER.warning(
                    f"{name} is cut short; {count} messages over {seconds:.1f} s can be read"
                )
        if not bag.image_topics:
            for topic, type_name in bag.types.items():
                if "Image" in type_name:
                    _LOGGER.warning(
                        f"{topic} holds {type_name}; only ROS's Image and CompressedImage are read"
                    )
        yield bag


def _open_file(path: Path, stack: ExitStack) -> Storage:
    decompressed = _decompress_file(path, stack)
    storage = _STORAGE_CLASSES[decompressed.suffix.lower()]
    with _report_read_errors(path, storage.repair_hint):
        return storage(decompressed, stack)


@contextmanager
def _report_read_errors(path: Path, repair_hint: str) -> Iterator[None]:
    """Convert errors from reading `path` to a UserError, with `repair_hint` if it is damaged."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{path} cannot be read: {error}") from None
    except Exception as error:  # sqlite, zstd, lz4 and bz2 each raise their own types
        if isinstance(error, OSError) and error.filename:
            raise
        cause = describe_error(error)[:100] or type(error).__name__
        raise UserError(f"{path} is cut short or damaged ({cause}); {repair_hint}") from None


def _list_storage_files(path: Path) -> list[Path]:
    if not path.exists():
        raise UserError(f"{path} does not exist")
    files = sorted(filter(is_storage_file, path.iterdir() if path.is_dir() else [path]))
    if not files:
        raise UserError(f"{path} is not a bag: an .mcap, .db3 or .bag file, or their directory")
    # Playing a compressed bag leaves a decompressed copy beside each file.
    files = [file for file in files if file.suffix != ".zstd" or file.with_suffix("") not in files]
    filenames = {file.name.removesuffix(".zstd") for file in files}
    # A truncated metadata.yaml is ignored, like a missing one.
    with suppress(OSError, UserError, KeyError, TypeError):
        metadata = read_yaml(path / "metadata.yaml")["rosbag2_bagfile_information"]
        for name in metadata["relative_file_paths"]:
            if Path(name).name.removesuffix(".zstd") not in filenames:
                _LOGGER.warning(f"{path} lacks {name}, which its metadata.yaml lists")
    return files


def _decompress_file(path: Path, stack: ExitStack) -> Path:
    """Return a temporary decompressed copy of a `.zstd` file, or `path` for any other file."""
    if path.suffix.lower() != ".zstd":
        return path
    copy = Path(stack.enter_context(tempfile.TemporaryDirectory())) / path.stem
    # After a decompression error, the partial output is read like any other truncated file.
    with path.open("rb") as source, copy.open("wb") as target, suppress(zstandard.ZstdError):
        zstandard.ZstdDecompressor().copy_stream(source, target)
    return copy
