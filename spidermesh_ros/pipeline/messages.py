"""Builders of headers, images and statuses, for rclpy's message types and for those of rosbags."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from spidermesh_ros.errors import Problem

# Takes a type name such as "std_msgs/Header" and fields as keywords; the others are zero or empty.
MessageFactory = Callable[..., Any]

OK, WARN, ERROR = range(3)  # the levels of a DiagnosticStatus
HARDWARE_ID = "spidermesh"
PROBLEM_PREFIX = "problem_"
_MONO_ENCODINGS = {"uint8": "mono8", "uint16": "mono16", "int16": "16SC1", "int32": "32SC1"}
_MONO_ENCODINGS |= {"float32": "32FC1", "float64": "64FC1"}


def create_header_message(create: MessageFactory, stamp: int, frame_id: str) -> Any:
    """Return a Header for a `stamp` in nanoseconds."""
    seconds, nanoseconds = divmod(stamp, 10**9)
    time = create("builtin_interfaces/Time", sec=seconds, nanosec=nanoseconds)
    return create("std_msgs/Header", stamp=time, frame_id=frame_id)


def create_image_message(create: MessageFactory, header: Any, image: np.ndarray) -> Any:
    """Return an Image for an HxWx3 uint8 RGB array or an HxW array."""
    return create(
        "sensor_msgs/Image",
        header=header,
        height=image.shape[0],
        width=image.shape[1],
        encoding="rgb8" if image.ndim == 3 else _MONO_ENCODINGS[image.dtype.name],
        step=image[0].nbytes,
        data=image.ravel().view(np.uint8),
    )


class Status(NamedTuple):
    """The content of one message on `~/status` or `/diagnostics`."""

    name: str
    level: int
    message: str
    values: Mapping[str, object]
    problems: Sequence[Problem]

    def create_message(self, create: MessageFactory, header: Any) -> Any:
        """Return the DiagnosticArray, in which each problem is a `problem_*` key."""
        texts = {key: _format_value(value) for key, value in self.values.items()}
        texts |= {PROBLEM_PREFIX + problem.key: problem.format_text() for problem in self.problems}
        values = [create("diagnostic_msgs/KeyValue", key=k, value=v) for k, v in texts.items()]
        fields = {"name": self.name, "level": self.level, "message": self.message, "values": values}
        status = create("diagnostic_msgs/DiagnosticStatus", hardware_id=HARDWARE_ID, **fields)
        return create("diagnostic_msgs/DiagnosticArray", header=header, status=[status])


def _format_value(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.3f}" if isinstance(value, float) else str(value)
