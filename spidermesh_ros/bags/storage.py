"""The interface of a bag's storage files, and its SQLite and ROS 1 implementations."""

import sqlite3
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from rosbags import rosbag1

TF_TYPE = "tf2_msgs/msg/TFMessage"


class Topic(NamedTuple):
    """A topic name and one message type that was recorded on it."""

    name: str
    message_type: str  # in ROS 2 notation, such as sensor_msgs/msg/Image


class Record(NamedTuple):
    """One serialized message of a storage file."""

    topic: Topic
    time: int  # recording time in nanoseconds
    data: bytes
    is_ros1: bool = False


class Storage(ABC):
    """One open storage file of a bag.

    Attributes:
        repair_hint: Instruction for repairing a damaged file of this format.
        counts: Number of messages per topic.
        start: Recording time of the first message, in nanoseconds.
        end: Recording time of the last message, in nanoseconds.
        is_truncated: Whether the end of the file is missing.
    """

    repair_hint: str
    counts: Counter[Topic]
    start: int
    end: int
    is_truncated = False

    @abstractmethod
    def __init__(self, path: Path, stack: ExitStack) -> None:
        """Open the file at `path`, which stays open until `stack` closes."""

    @abstractmethod
    def read_records(self, topics: Collection[Topic]) -> Iterator[Record]:
        """Yield the records of `topics` in order of recording time."""


class SqliteFile(Storage):
    """A rosbag2 SQLite file.

    It is queried directly, because rosbags rejects a file in which the recorder stored no
    definition for one of the message types.
    """

    repair_hint = "run `sqlite3 FILE.db3 .recover | sqlite3 REPAIRED.db3`, and open that"

    def __init__(self, path: Path, stack: ExitStack) -> None:
        path.open("rb").close()  # raises a specific OSError, unlike SQLite
        # A killed recorder leaves its last messages in the write-ahead log; `immutable` ignores it.
        mode = "mode=ro" if Path(f"{path}-wal").exists() else "immutable=1"
        uri = f"{path.absolute().as_uri()}?{mode}"
        database = sqlite3.connect(uri, uri=True, check_same_thread=False)
        self._execute = stack.enter_context(closing(database)).execute
        rows = self._execute("SELECT id, name, type FROM topics")
        self._topics = {topic_id: Topic(name, type_name) for topic_id, name, type_name in rows}
        self.counts = Counter()
        for topic_id, count in self._execute("SELECT topic_id, COUNT(*) FROM messages GROUP BY 1"):
            self.counts[self._topics[topic_id]] += count
        times = self._execute("SELECT MIN(timestamp), MAX(timestamp) FROM messages")
        self.start, self.end = times.fetchone()

    def read_records(self, topics: Collection[Topic]) -> Iterator[Record]:
        """Yield the records of `topics` in order of recording time."""
        topic_ids = ",".join(str(i) for i, topic in self._topics.items() if topic in topics)
        for topic_id, time, data in self._execute(
            "SELECT topic_id, timestamp, data FROM messages "
            f"WHERE topic_id IN ({topic_ids}) ORDER BY timestamp"
        ):
            yield Record(self._topics[topic_id], time, data)


class Ros1File(Storage):
    """A ROS 1 `.bag` file, read with rosbags."""

    repair_hint = "run `rosbag reindex` on a copy"

    def __init__(self, path: Path, stack: ExitStack) -> None:
        self._reader = stack.enter_context(rosbag1.Reader(path))
        self._topics = {
            c.id: Topic(c.topic, convert_to_ros2_type_name(c.msgtype))
            for c in self._reader.connections
        }
        self.counts = Counter()
        for connection in self._reader.connections:
            self.counts[self._topics[connection.id]] += connection.msgcount
        self.start, self.end = self._reader.start_time, self._reader.end_time

    def read_records(self, topics: Collection[Topic]) -> Iterator[Record]:
        """Yield the records of `topics` in order of recording time."""
        connections = [c for c in self._reader.connections if self._topics[c.id] in topics]
        # rosbags reads all connections if the list is empty.
        for connection, time, data in self._reader.messages(connections) if connections else ():
            yield Record(self._topics[connection.id], time, data, is_ros1=True)


def convert_to_ros2_type_name(type_name: str) -> str:
    """Convert a ROS 1 or DDS message type name to ROS 2 notation.

    Both `sensor_msgs/Image` and `sensor_msgs::msg::dds_::Image_` become `sensor_msgs/msg/Image`. A
    name in any other notation is returned unchanged.
    """
    parts = type_name.replace("::", "/").removesuffix("_").split("/")
    if parts[-1] == "tfMessage":  # the tf1 message type, which has the same fields
        return TF_TYPE
    return f"{parts[0]}/msg/{parts[-1]}" if len(parts) == 2 or "msg" in parts else type_name
