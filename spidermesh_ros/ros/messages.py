"""The message factory for rclpy, and shortcuts for programs that talk to the node."""

import importlib
from array import array
from functools import cache
from typing import Any

import numpy as np
from rclpy.qos import DurabilityPolicy, QoSProfile

from spidermesh_ros.pipeline import messages


def create_latched_qos() -> QoSProfile:
    """Return the QoS under which a late subscriber receives the last message."""
    return QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)


@cache
def import_message_type(type_name: str) -> Any:
    """Return the message class for a name such as "std_msgs/Header"."""
    package, name = type_name.split("/")
    return getattr(importlib.import_module(f"{package}.msg"), name)


def create_message(type_name: str, /, **fields: Any) -> Any:
    """Create an rclpy message. This is the node's `MessageFactory`."""
    if type_name == "diagnostic_msgs/DiagnosticStatus":
        fields["level"] = bytes([fields["level"]])  # rclpy takes a `byte` field as bytes
    arrays = {name: _pack_array(v) for name, v in fields.items() if isinstance(v, np.ndarray)}
    return import_message_type(type_name)(**fields | arrays)


def create_header(stamp: int, frame_id: str) -> Any:
    """Return a Header for a `stamp` in nanoseconds."""
    return messages.create_header_message(create_message, stamp, frame_id)


def create_image_message(image: np.ndarray, header: Any) -> Any:
    """Return an Image for an HxWx3 uint8 RGB array or an HxW array."""
    return messages.create_image_message(create_message, header, image)


def get_status_values(status: Any) -> dict[str, str]:
    """Return a DiagnosticStatus's values by key."""
    return {pair.key: pair.value for pair in status.values}


def _pack_array(values: np.ndarray) -> array:
    """Convert to `array`, since Humble checks any other sequence element by element."""
    packed = array(values.dtype.char)
    packed.frombytes(values.view(np.uint8).data)
    return packed
