"""Selection of the camera_info, TF, lidar and depth topics that belong to a bag's RGB camera."""

import logging
import re
from collections.abc import Collection
from typing import NamedTuple

from spidermesh_ros.bags.reader import IMAGE_TYPES, Bag
from spidermesh_ros.bags.storage import TF_TYPE
from spidermesh_ros.bags.topics import NONE
from spidermesh_ros.errors import UserError
from spidermesh_ros.pipeline.geometry_problems import describe_wrong_type
from spidermesh_ros.pipeline.geometry_stage import get_required_inputs

_LOGGER = logging.getLogger(__name__)

_TYPES = {
    "camera_info": ("sensor_msgs/msg/CameraInfo",),
    "lidar": ("sensor_msgs/msg/PointCloud2",),
    "depth": IMAGE_TYPES,
}
_REQUIRED_BY = {"lidar": "lidar/points", "depth": "points"}
_TRANSPORT = "(/compressed|/compressedDepth|/zstd)?$"
# Only the topic name says whether depth is registered to RGB.
_REGISTERED_DEPTH = (
    r"((aligned_depth\w*|depth_registered)/image\w*|(^|/)depth/(image|depth_registered))"
    "(/compressedDepth|/zstd)?$"
)
_NOT_NODE_OUTPUT = r"^(?!.*spidermesh/)"


class SensorTopics(NamedTuple):
    """The topics that the user named. None is detected automatically, and "none" is disabled."""

    camera_info: str | None = None
    lidar: str | None = None
    depth: str | None = None
    tf: str | None = None

    def resolve_topics(self, bag: Bag, rgb: str, outputs: Collection[str]) -> dict[str, str]:
        """Return the input name of each topic in `bag` that the geometry `outputs` use.

        Raises:
            UserError: A named or required topic is missing, or there are several candidates.
        """
        required = get_required_inputs(outputs)
        inputs = self._select_tf_topics(bag, rgb) if "tf" in required else {}
        for name in (name for name in _TYPES if name in required):
            is_required = _REQUIRED_BY.get(name) in outputs
            if is_required or (getattr(self, name) or "").lower() != NONE:
                inputs |= dict.fromkeys(self._select_topic(bag, rgb, name, is_required), name)
        return inputs

    def _select_topic(self, bag: Bag, rgb: str, name: str, is_required: bool) -> list[str]:
        """Return the one topic of the input `name`, or none if it is optional and absent."""
        named = getattr(self, name)
        namespace = re.sub(f"[^/]*{_TRANSPORT}", "", rgb, count=1)
        pattern = {
            "camera_info": f"^{re.escape(namespace)}camera_info$",
            "lidar": _NOT_NODE_OUTPUT,
            "depth": _REGISTERED_DEPTH,
        }[name]
        pattern = f"^/?{re.escape(named.strip('/'))}$" if named else pattern
        candidates = [topic for topic in bag.types if bag.types[topic] in _TYPES[name]]
        matches = [topic for topic in candidates if re.search(pattern, topic)]
        if not named and name != "camera_info":
            # Each namespace with its own TF is a robot.
            robots = {_get_namespace(topic) for topic in _list_tf_topics(bag)}
            for robot in (n for n in robots if not _is_in_namespace(self.tf or rgb, n)):
                matches = [t for t in matches if len(robots) == 1 or not _is_in_namespace(t, robot)]
            # One topic per image stream; the raw one, if several transports were recorded.
            by_stream = {re.sub(_TRANSPORT, "", t): t for t in sorted(matches, reverse=True)}
            matches = list(by_stream.values())
        if name == "lidar" and not matches:
            for topic, type_name in bag.types.items():
                if type_name.endswith("/CustomMsg"):
                    _LOGGER.warning(describe_wrong_type(topic, type_name, "PointCloud2"))
        if len(matches) != 1 and (named or matches or is_required):
            cause = f"no {name} on {named}" if named else f"no unique {name} topic"
            option, listing = name.replace("_", "-"), ", ".join(candidates) or "there is none"
            raise UserError(f"{bag.path} has {cause}; give --{option} TOPIC ({listing})")
        return matches

    def _select_tf_topics(self, bag: Bag, rgb: str) -> dict[str, str]:
        """Return the dynamic and the static TF topics of the robot that has the `rgb` topic."""
        topics = _list_tf_topics(bag)
        if (self.tf or "").lower() == NONE:
            return {}
        listing = f"give --tf TOPIC ({', '.join(topics) or 'there is none'})"
        if self.tf and self.tf.strip("/") not in [topic.strip("/") for topic in topics]:
            raise UserError(f"{bag.path} has no TF on {self.tf}; {listing}")
        namespaces = {_get_namespace(topic) for topic in topics}
        if len(namespaces) > 1:
            namespaces = {n for n in namespaces if _is_in_namespace(self.tf or rgb, n)}
            if not namespaces:
                _LOGGER.warning(f"no TF topic shares a namespace with {rgb}; {listing}")
        selected: dict[str, str] = {}
        for name in ("tf", "tf_static"):
            of_kind = [t for t in topics if t.endswith("tf_static") == (name == "tf_static")]
            nearest = max(namespaces & set(map(_get_namespace, of_kind)), key=len, default=None)
            selected |= {topic: name for topic in of_kind if _get_namespace(topic) == nearest}
        return selected


def _list_tf_topics(bag: Bag) -> list[str]:
    return [topic for topic, type_name in bag.types.items() if type_name == TF_TYPE]


def _get_namespace(topic: str) -> str:
    """Return a topic's namespace between slashes; ROS 1 bags may omit the leading one."""
    return f"/{topic.lstrip('/')}".rpartition("/")[0] + "/"


def _is_in_namespace(topic: str, namespace: str) -> bool:
    return _get_namespace(topic).startswith(namespace)
