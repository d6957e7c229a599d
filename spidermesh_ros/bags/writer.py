"""Writing the node's output topics into a new bag, and the message factory for rosbags."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from rosbags.interfaces import (
    Nodetype,
    Qos,
    QosDurability,
    QosHistory,
    QosLiveliness,
    QosReliability,
    QosTime,
)
from rosbags.rosbag2 import StoragePlugin, Writer

from spidermesh_ros.bags.reader import Bag, get_message_typestore
from spidermesh_ros.errors import UserError
from spidermesh_ros.utils.files import PARTIAL_SUFFIX, annotate_write_errors

NODE_NAME = "/spidermesh"
_PLUGINS = {".mcap": StoragePlugin.MCAP, ".db3": StoragePlugin.SQLITE3}
_NO_LIMIT = QosTime(0, 0)
_LATCHED = Qos(
    QosHistory.KEEP_LAST, 1, QosReliability.RELIABLE, QosDurability.TRANSIENT_LOCAL,
    _NO_LIMIT, _NO_LIMIT, QosLiveliness.AUTOMATIC, _NO_LIMIT, avoid_ros_namespace_conventions=False,
)  # fmt: skip


class OutputBag:
    """A bag that is open for writing. `create_bag` creates it."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._connections: dict[str, Any] = {}

    def write_message(self, name: str, time: int, message: Any, latched: bool = False) -> None:
        """Write `message` on `/spidermesh/name`, at the recording `time` in nanoseconds."""
        type_name, typestore = message.__msgtype__, get_message_typestore()
        if name not in self._connections:
            qos = [_LATCHED] if latched else []
            self._connections[name] = self._writer.add_connection(
                f"{NODE_NAME}/{name}", type_name, typestore=typestore, offered_qos_profiles=qos
            )
        self._writer.write(
            self._connections[name], time, typestore.serialize_cdr(message, type_name)
        )


@contextmanager
def create_bag(path: Path, source: Bag | None = None) -> Iterator[OutputBag]:
    """Create a bag atomically: it appears at `path` only when the block succeeds.

    Args:
        path: An .mcap or .db3 file, or else a directory.
        source: A directory uses SQLite if this bag does, since stock Humble supports nothing else.

    Raises:
        UserError: The bag cannot be written.
    """
    is_file = path.suffix in _PLUGINS
    suffix = path.suffix if is_file else ".db3" if source and source.is_sqlite else ".mcap"
    # rosbags passes the path to SQLite as an unescaped URI, which would name another file.
    if suffix == ".db3" and set(str(path.absolute())) & set("?#%"):
        raise UserError(f"{path}: an SQLite bag's path cannot hold ?, # or %; give another --out")
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        TemporaryDirectory(prefix=PARTIAL_SUFFIX, dir=path.parent) as temporary,
        annotate_write_errors(path),
    ):
        partial = Path(temporary) / (path.stem if is_file else path.name)
        try:
            # Version 9 changed how QoS is stored, which releases before Jazzy cannot read.
            with Writer(partial, version=8, storage_plugin=_PLUGINS[suffix]) as writer:
                yield OutputBag(writer)
        except sqlite3.OperationalError as error:
            raise UserError(f"{path} cannot be written ({error}); is the disk full?") from None
        (next(partial.glob(f"*{suffix}")) if is_file else partial).rename(path)


def create_message(type_name: str, /, **fields: Any) -> Any:
    """Create a rosbags message. This is the bag's `MessageFactory`."""
    type_name = type_name if "/msg/" in type_name else type_name.replace("/", "/msg/")
    layout = get_message_typestore().fielddefs[type_name][1]
    defaults = {name: _create_default(*field) for name, field in layout if name not in fields}
    if type_name == "geometry_msgs/msg/Quaternion" and "w" in defaults:
        defaults["w"] = 1.0
    return get_message_typestore().types[type_name](**fields, **defaults)


def _create_default(node: Nodetype, detail: Any) -> Any:
    if node == Nodetype.NAME:
        return create_message(detail)
    if node == Nodetype.BASE:
        return "" if detail[0] == "string" else 0
    (inner, element), length = detail
    return np.zeros(length, element[0]) if inner == Nodetype.BASE else []


def create_text_message(text: str) -> Any:
    """Return a std_msgs/String."""
    return create_message("std_msgs/String", data=text)
