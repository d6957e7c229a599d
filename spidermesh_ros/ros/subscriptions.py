"""The node's inputs: QoS-matching subscriptions, and synchronization through message_filters."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from rcl_interfaces.msg import ParameterDescriptor
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSPolicyKind, QoSProfile, ReliabilityPolicy
from rclpy.qos_overriding_options import QoSOverridingOptions
from sensor_msgs.msg import CameraInfo, CompressedImage, Image

from spidermesh_ros.errors import Problem, ProblemCode, Suggestion, UserError, create_choice_error
from spidermesh_ros.ros.messages import create_header
from spidermesh_ros.sensors.frames import CAMERAS, Camera, Pair, get_stamp_nanoseconds
from spidermesh_ros.sensors.synchronization import Pairer
from spidermesh_ros.settings import Settings

try:
    from rclpy.event_handler import SubscriptionEventCallbacks
except ImportError:  # Humble
    from rclpy.qos_event import SubscriptionEventCallbacks

_RELIABILITIES = {
    "auto": None,
    "reliable": ReliabilityPolicy.RELIABLE,
    "best_effort": ReliabilityPolicy.BEST_EFFORT,
}
_DURABILITIES = {
    "auto": None,
    "volatile": DurabilityPolicy.VOLATILE,
    "transient_local": DurabilityPolicy.TRANSIENT_LOCAL,
    "system_default": DurabilityPolicy.SYSTEM_DEFAULT,
}
_OVERRIDABLE = (QoSPolicyKind.HISTORY, QoSPolicyKind.DEPTH)
_QUEUE_SIZE = 10  # of message_filters


class QosMatchingSubscription:
    """A subscription that takes its publishers' reliability, and for CameraInfo their durability.

    Best effort loses large images from a reliable camera, and reliable does not match a best-effort
    one. Call `match_publishers` on the executor's thread, often enough to notice a new publisher.
    """

    def __init__(
        self, node: Node, message_type: type, topic: str, callback: Callable[[Any], None]
    ) -> None:
        self._node, self._topic = node, topic
        self._message_type, self._callback = message_type, callback
        self._reliability = self._read_override("reliability", _RELIABILITIES)
        self._durability = self._read_override("durability", _DURABILITIES)
        self._subscription: Any = None
        self._policies: tuple[Any, ...] = ()
        self.publishers: list[str] = []  # node names
        self.publisher_types: set[str] = set()
        self.match_publishers()

    def match_publishers(self) -> None:
        """Update `publishers`, and resubscribe if their QoS has changed."""
        publishers = self._node.get_publishers_info_by_topic(self._topic)
        self.publishers = sorted(
            f"{p.node_namespace.rstrip('/')}/{p.node_name}" for p in publishers
        )
        self.publisher_types = {info.topic_type for info in publishers}
        if self._subscription and not publishers:
            return
        offered = {info.qos_profile.reliability for info in publishers}
        matched = "best_effort" if ReliabilityPolicy.BEST_EFFORT in offered else "reliable"
        reliability = self._reliability or _RELIABILITIES[matched]
        # A latched image or cloud would be stale, whereas a calibration stays valid.
        durabilities = {info.qos_profile.durability for info in publishers}
        is_latched = durabilities == {DurabilityPolicy.TRANSIENT_LOCAL}
        matched = (
            "transient_local" if is_latched and self._message_type is CameraInfo else "volatile"
        )
        durability = _DURABILITIES[matched] if self._durability is None else self._durability
        if self._subscription is None or self._policies != (reliability, durability):
            self._policies = reliability, durability
            self.close()
            self._subscription = self._node.create_subscription(
                self._message_type,
                self._topic,
                lambda message: self._callback(message),  # rclpy cannot inspect a built-in
                QoSProfile(depth=5, reliability=reliability, durability=durability),
                qos_overriding_options=QoSOverridingOptions(_OVERRIDABLE),
                event_callbacks=SubscriptionEventCallbacks(incompatible_qos=self._log_mismatch),
            )

    def close(self) -> None:
        """Destroy the subscription."""
        if self._subscription:
            self._node.destroy_subscription(self._subscription)
            self._subscription = None

    def _log_mismatch(self, event: Any) -> None:
        """Replace rclpy's warning, which appears even if `match_publishers` will fix the QoS."""
        policy = QoSPolicyKind(event.last_policy_kind)
        overrides = {
            QoSPolicyKind.RELIABILITY: self._reliability,
            QoSPolicyKind.DURABILITY: self._durability,
        }
        if overrides.get(policy, True) is not None:
            topic = self._node.resolve_topic_name(self._topic)
            self._node.get_logger().warning(
                f"a publisher on {topic} is incompatible: its {policy.name.lower()} is not "
                "the one that qos_overrides request"
            )

    def _read_override(self, policy: str, choices: dict[str, Any]) -> Any:
        """Read a standard QoS override here, since rclpy would fix its first value."""
        topic = self._node.resolve_topic_name(self._topic)
        name = f"qos_overrides.{topic}.subscription.{policy}"
        if not self._node.has_parameter(name):
            descriptor = ParameterDescriptor(description=", ".join(choices), read_only=True)
            self._node.declare_parameter(name, "auto", descriptor)
        choice = str(self._node.get_parameter(name).value).lower()
        if choice not in choices:
            raise create_choice_error(name, choice, choices)
        return choices[choice]


def get_image_message_type(topic: str) -> type:
    """Return Image or CompressedImage, according to image_transport's topic suffixes."""
    return (
        CompressedImage if topic.endswith(("/compressed", "/compressedDepth", "/zstd")) else Image
    )


def create_pairer(settings: Settings) -> Pairer:
    """Return the synchronizer that `sync_policy` selects."""
    if settings.sync_policy == "nearest":
        return Pairer()
    return _MessageFiltersPairer(settings.sync_policy == "exact", settings.slop)


def import_message_filters() -> Any:
    """Return the message_filters module, or raise a UserError if it is not installed."""
    try:
        import message_filters
    except ImportError:
        raise UserError(
            "sync_policy 'approximate' and 'exact' need message_filters, which is not installed; "
            "install ros-$ROS_DISTRO-message-filters, or use sync_policy 'nearest'"
        ) from None
    return message_filters


class _MessageFiltersPairer(Pairer):
    """Pair through message_filters, which has no fallback to a single camera."""

    falls_back = False

    def __init__(self, is_exact: bool, slop: float) -> None:
        super().__init__(slop)
        self._is_exact = is_exact
        library = import_message_filters()
        self._inputs = {camera: library.SimpleFilter() for camera in CAMERAS}
        filters = list(self._inputs.values())
        if is_exact:
            self._synchronizer = library.TimeSynchronizer(filters, _QUEUE_SIZE)
        else:
            self._synchronizer = library.ApproximateTimeSynchronizer(filters, _QUEUE_SIZE, slop)
        self._matches: list[Pair] = []
        self._synchronizer.registerCallback(
            lambda rgb, thermal: self._matches.append(Pair(rgb.frame, thermal.frame))
        )

    def create_slop_problem(self) -> Problem:
        """Return the problem to report when the clocks agree and yet no stamps match."""
        message = "no stamps match; sync_policy 'exact' needs equal stamps, so try"
        problem = Problem(ProblemCode.SLOP, message, Suggestion("sync_policy", "nearest"))
        return problem if self._is_exact else super().create_slop_problem()

    def _find_match(self, camera: Camera) -> Pair | None:
        frame = self._queues[camera].pop()
        offset = self.thermal_offset if camera == "thermal" else 0
        header = create_header(get_stamp_nanoseconds(frame.header, offset), frame.header.frame_id)
        self._inputs[camera].signalMessage(SimpleNamespace(header=header, frame=frame))
        return self._matches.pop() if self._matches else None
