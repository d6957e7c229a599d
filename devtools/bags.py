"""Generated bags in every storage format, written by the libraries that define the formats."""

from types import SimpleNamespace

import cv2
import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.rosbag2 import CompressionFormat, CompressionMode, StoragePlugin

from devtools.samples import SMALL, create_raw_message, render_frame
from spidermesh_ros.bags.reader import get_message_typestore
from spidermesh_ros.media.images import encode_image

RGB, THERMAL = "/camera/image_raw", "/boson/image_raw"
START = 1_700_000_000


def convert_to_counts(grey):
    """Return the 8-bit image `grey` as the 16-bit counts of a radiometric camera."""
    return grey.astype(np.uint16) * 40 + 21_000


def generate_records(frames=20, rate=10, size=SMALL, thermal_size=None, thermal_offset=0.0):
    """Yield (topic, recording time in seconds, image[, stamp]) for `frames` RGB-thermal pairs."""
    for index in range(frames):
        rgb, thermal, _ = render_frame(index % 40, size)
        time = START + index / rate
        yield RGB, time, rgb
        thermal = cv2.resize(thermal, (thermal_size or size)[::-1])
        yield THERMAL, time + 0.002, convert_to_counts(thermal), time - thermal_offset


def write_bag(path, records, storage="mcap", compression=None):
    """Write `records` to a bag at `path`; `storage` is "mcap", "sqlite3" or "ros1"."""
    is_ros1 = storage == "ros1"
    store = get_message_typestore(is_ros1=is_ros1)
    if is_ros1:
        writer = rosbag1.Writer(path)
        if compression:
            writer.set_compression(writer.CompressionFormat[compression])
    else:
        writer = rosbag2.Writer(path, version=8, storage_plugin=StoragePlugin[storage.upper()])
        if compression:
            writer.set_compression(CompressionMode[compression], CompressionFormat.ZSTD)
    connections = {}
    with writer:
        for topic, time, image, *stamp in records:
            message = _create_message(store, topic, image, stamp[0] if stamp else time, is_ros1)
            name = message.__msgtype__
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, name, typestore=store)
            serialize = store.serialize_ros1 if is_ros1 else store.serialize_cdr
            writer.write(connections[topic], round(time * 1e9), serialize(message, name))
    return path


def _create_message(store, topic, image, stamp, is_ros1):
    if hasattr(image, "__msgtype__"):
        return image
    if isinstance(image, dict):
        return _create_camera_info(
            store, _create_message(store, topic, render_frame(0, SMALL).rgb, stamp, is_ros1), image
        )
    fields = vars(image if isinstance(image, SimpleNamespace) else create_raw_message(image)).copy()
    time = store.types["builtin_interfaces/msg/Time"](*divmod(round(stamp * 1e9), 10**9))
    fields["header"] = store.types["std_msgs/msg/Header"](*[0] * is_ros1, time, topic.split("/")[1])
    if topic.endswith("/compressed"):
        data = np.frombuffer(encode_image(image, ".png"), np.uint8)
        return store.types["sensor_msgs/msg/CompressedImage"](fields["header"], "png", data)
    fields["data"] = np.frombuffer(fields["data"], np.uint8)
    return store.types["sensor_msgs/msg/Image"](**fields)


def _create_camera_info(store, image, lens):
    roi = store.types["sensor_msgs/msg/RegionOfInterest"](0, 0, 0, 0, False)
    unused = {"r": np.zeros(9), "p": np.zeros(12), "binning_x": 0, "binning_y": 0, "roi": roi}
    arrays = {key: np.array(lens[key], float) for key in "kd"}
    return store.types["sensor_msgs/msg/CameraInfo"](image.header, **lens | arrays | unused)


def read_bag(path):
    """Return the messages by topic, deserialized with the bag's own definitions."""
    from rosbags.highlevel import AnyReader

    messages = {}
    with AnyReader([path]) as reader:
        for connection, _, data in reader.messages():
            message = reader.deserialize(data, connection.msgtype)
            messages.setdefault(connection.topic, []).append(message)
    return messages
