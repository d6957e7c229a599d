"""Inspection of a bag's image topics, and selection of the RGB and thermal topics among them."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice

import numpy as np

from spidermesh_ros.bags.reader import Bag
from spidermesh_ros.errors import UserError
from spidermesh_ros.media.pixels import format_size, is_coloured
from spidermesh_ros.sensors.decoding import REPUBLISH_HINT, decode_image, decode_thermal
from spidermesh_ros.sensors.frames import THERMAL_NAME_PATTERN, get_stamp_nanoseconds
from spidermesh_ros.sensors.synchronization import FrameRateEstimator

NONE = "none"  # the option value that disables a topic
_SAMPLE_COUNT = 16
# These names mean thermal only if the image is grey, because FLIR also makes colour cameras.
_THERMAL_IF_GREY = re.compile(r"flir(?!.*(blackfly|spinnaker))")
_DEPTH = re.compile(r"depth|disparity")
_RGB = re.compile(r"rgb|colou?r|visible")
_VIDEO_STREAM = re.compile(r"FFMPEGPacket|CompressedVideo|theora_image_transport|[hH]26[45]")
_TRANSPORT = re.compile(r"/(compressed|zstd)$")
_MAX_TRANSPORT_DELAY = 2.0  # seconds
_NODE_OUTPUT = re.compile(r"/(labels|confidence|overlay|demand/.*)$|spidermesh/color$")


@dataclass(frozen=True)
class ImageTopic:
    """The properties of an image topic, estimated from its first messages."""

    name: str
    count: int
    encoding: str
    size: str
    is_8_bit: bool
    rate: float  # Hz
    stamp_lag: float | None  # recording time minus stamp, in seconds; None if stamps are zero
    inferred_camera: str  # "rgb", "thermal", "depth", or a free-text description


def describe_topic(bag: Bag, name: str) -> ImageTopic:
    """Infer the encoding, size, rate and camera of image topic `name` from its first messages."""
    estimator, encoding, image = FrameRateEstimator(), "", None
    reason = "its messages cannot be parsed"
    for _, time, message in islice(bag.read_messages([name]), _SAMPLE_COUNT):
        if message is None:
            continue
        estimator.add_frame(get_stamp_nanoseconds(message.header) / 1e9, time / 1e9)
        encoding = message.encoding if hasattr(message, "step") else message.format or "compressed"
        # A camera's first frames may be black, so decode until a frame has colour.
        if image is None or (image.ndim == 3 and not is_coloured(image)):
            try:
                image = decode_image(message)
                # A stacked thermal frame decodes as colour although its image is grey.
                with suppress(UserError):
                    image = decode_thermal(message) if _has_colour(image) else image
            except UserError as error:
                reason = str(error)
    period = estimator.stamp_period or estimator.arrival_period
    return ImageTopic(
        name,
        bag.counts[name],
        encoding,
        size="" if image is None else format_size(image.shape),
        is_8_bit=image is not None and image.dtype == np.uint8,
        rate=1 / period if period else 0,
        stamp_lag=-estimator.clock_offset if any(estimator.stamps) else None,
        inferred_camera=f"unreadable: {reason}" if image is None else _infer_camera(name, image),
    )


def _has_colour(image: np.ndarray) -> bool:
    return image.ndim == 3 and is_coloured(image)


def find_video_streams(bag: Bag) -> dict[str, str]:
    """Return the topics that hold encoded video, each with the reason why it cannot be read."""
    advice = f"a video stream; play it and {REPUBLISH_HINT}"
    return {
        topic: f"holds {type_name.rpartition('/')[2]} messages, {advice}"
        for topic, type_name in bag.types.items()
        if _VIDEO_STREAM.search(type_name)
    }


def describe_stamp_lag(rgb_lag: float, thermal_lag: float) -> str:
    """Describe the difference between the cameras' stamp lags, in seconds, and how to correct it.

    A recording cannot distinguish transport delay from a clock offset, so `--thermal-offset` is
    suggested only for a difference above 2 s.
    """
    difference = thermal_lag - rgb_lag
    line = f"Stamp lag, thermal minus RGB: {difference:+.3f} s"
    if abs(difference) > _MAX_TRANSPORT_DELAY:
        return f"{line}. The clocks differ: give --thermal-offset {difference:.3f}"
    return f"{line}. If that is transport delay, and the clocks agree, it needs no setting."


def _infer_camera(name: str, image: np.ndarray) -> str:
    """Classify a topic by its `name` and a decoded `image`, for `ImageTopic.inferred_camera`."""
    name, coloured = name.lower(), _has_colour(image)
    if _NODE_OUTPUT.search(name):
        return "a node's output"
    if _DEPTH.search(name):
        return "depth"
    # A thermal camera's driver may also publish the visible camera that is built into it.
    camera = name.rpartition("image")[0] or name
    if coloured and THERMAL_NAME_PATTERN.search(name) and not re.search("rgb|visible", camera):
        return "thermal in false colour"
    if not coloured and (THERMAL_NAME_PATTERN.search(name) or _THERMAL_IF_GREY.search(name)):
        return "thermal"
    if coloured or (image.ndim == 3 and _RGB.search(name)):
        return "rgb"
    return "grey, of an unknown kind"


def find_candidate_topics(topics: list[ImageTopic], camera: str) -> list[str]:
    """Return the names of the `topics` whose inferred camera is `camera`.

    If image_transport recorded a topic both raw and compressed, only the raw one is returned.
    """
    names = [topic.name for topic in topics if topic.inferred_camera == camera]
    return [n for n in names if not (_TRANSPORT.search(n) and _TRANSPORT.sub("", n) in names)]


@dataclass(frozen=True)
class CameraTopics:
    """The names of a bag's camera topics. None requests automatic detection."""

    rgb: str | None = None
    thermal: str | None = None

    def resolve_topics(self, bag: Bag) -> "CameraTopics":
        """Return a copy whose names are image topics of `bag`, detecting those that are None.

        In the result, `thermal` is None only if it was set to "none".

        Raises:
            UserError: A named topic has no images, detection finds no or several topics, or both
                cameras resolve to the same topic.
        """

        @cache
        def describe_topics() -> list[ImageTopic]:
            return [describe_topic(bag, name) for name in bag.image_topics]

        def resolve_topic(camera: str, name: str | None) -> str:
            # ROS 1 bags may store a name without its leading slash.
            same_name = [t for t in bag.image_topics if name and t.strip("/") == name.strip("/")]
            matches = same_name if name else find_candidate_topics(describe_topics(), camera)
            if len(matches) == 1:
                return matches[0]
            streams = {t.strip("/"): f"{t} {text}" for t, text in find_video_streams(bag).items()}
            if name and name.strip("/") in streams:
                raise UserError(streams[name.strip("/")])
            if name:
                cause = f"{bag.path} has no images on {name}"
            else:
                cause = f"{'several topics look' if matches else 'no topic looks'} like {camera}"
            listing = ", ".join(f"{t.name} ({t.inferred_camera})" for t in describe_topics())
            listing = "; ".join([listing or "there are none", *streams.values()])
            none_hint = f" (or --thermal {NONE})" if camera == "thermal" else ""
            raise UserError(f"{cause}; give --{camera} TOPIC{none_hint}. Image topics: {listing}")

        rgb = resolve_topic("rgb", self.rgb)
        is_disabled = (self.thermal or "").lower() == NONE
        thermal = None if is_disabled else resolve_topic("thermal", self.thermal)
        if rgb == thermal:
            raise UserError(f"{rgb} cannot be both cameras")
        return replace(self, rgb=rgb, thermal=thermal)
