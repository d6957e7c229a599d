"""The geometry stage on DDS. Its inputs are subscribed only while an output has a subscriber."""

import importlib.util
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile
from sensor_msgs.msg import CameraInfo, PointCloud2

from spidermesh_ros.errors import Problem, ProblemCode, UserError
from spidermesh_ros.pipeline.diagnostics import ERROR_DISPLAY_TIME
from spidermesh_ros.pipeline.geometry_problems import describe_wrong_type
from spidermesh_ros.pipeline.geometry_stage import (
    TF_TIMEOUT,
    TOPICS,
    GeometryInput,
    GeometryStage,
    get_required_inputs,
)
from spidermesh_ros.ros.messages import create_message, import_message_type
from spidermesh_ros.ros.publishers import Publishers
from spidermesh_ros.ros.subscriptions import QosMatchingSubscription, get_image_message_type
from spidermesh_ros.ros.worker import Failure
from spidermesh_ros.settings import Settings

_INPUT_TOPICS = {"camera_info": "rgb/camera_info", "depth": "depth/image", "lidar": "lidar/points"}
# If the thread falls behind, the oldest items are dropped.
_QUEUE_SIZES = {"camera_info": 1, "depth": 5, "lidar": 3}
_MAX_NEW_RESULTS = 2
_TF_POLL_PERIOD = 0.005  # seconds
_DISCOVERY_TIME = 2.0  # seconds after a new subscription in which no input is reported missing
_HAS_TF = importlib.util.find_spec("tf2_msgs") is not None


class _QueuedResult(NamedTuple):
    item: GeometryInput | None  # None if the thread has skipped it
    deadline: float  # the `time.monotonic()` until which it may wait for TF
    report_problems: Callable[[list[Problem]], None]


class GeometryWorker:
    """Run `GeometryStage` on its own thread, so that it never delays the labels."""

    def __init__(self, node: Node, publishers: Publishers, rgb_topic: str) -> None:
        self._node, self._publishers = node, publishers
        self._stage = GeometryStage(create_message, publishers.publish_message, rgb_topic)
        if not _HAS_TF:
            self._stage.transforms.missing_transform_hint = " (tf2_msgs is not installed)"
        self._request: tuple[Settings, list[str]] = Settings(), []
        self._subscriptions: dict[str, QosMatchingSubscription] = {}
        self._tf_subscriptions: list[Any] = []
        self._subscription_time = 0.0
        self.last_result_time = 0.0  # the `time.monotonic()` at which a result was last finished
        self._problems: list[Problem] = []
        self._failure: Failure | None = None
        self._queues = {name: deque[Any](maxlen=size) for name, size in _QUEUE_SIZES.items()}
        self._new_results: deque[_QueuedResult] = deque()
        self._waiting_results: deque[_QueuedResult] = deque()  # only the thread uses these
        self._message_types = {
            "camera_info": CameraInfo,
            "depth": get_image_message_type(node.resolve_topic_name(_INPUT_TOPICS["depth"])),
            "lidar": PointCloud2,
        }
        self._type_problems: list[Problem] = []
        self._is_stopping = False
        self._has_work = threading.Event()
        self._thread = threading.Thread(target=self._process_inputs, name="geometry", daemon=True)
        self._thread.start()

    @property
    def has_subscribers(self) -> bool:
        """Whether any geometry output had a subscriber at the last `apply_settings`."""
        return bool(self._request[1])

    def find_problems(self, now: float) -> Iterator[Problem]:
        """Yield the stage's problems and any recent exception, at `time.monotonic()` `now`."""
        if now - self._subscription_time > _DISCOVERY_TIME:
            yield from self._problems
        yield from self._find_worker_problems(now)

    def _find_worker_problems(self, now: float) -> Iterator[Problem]:
        yield from self._type_problems
        if (failure := self._failure) and now - failure.time < ERROR_DISPLAY_TIME:
            yield Problem(ProblemCode.GEOMETRY_FAILED, f"the geometry failed: {failure.message}")

    def apply_settings(self, settings: Settings) -> None:
        """Adopt `settings`, and match the inputs to the ROS graph, on the executor's thread."""
        topics = self._publishers.select_subscribed_topics(TOPICS)
        try:
            self._update_subscriptions(get_required_inputs(topics))
        except UserError as error:  # an invalid QoS override, which must not end the node
            self._failure = Failure.from_error(error)
        self._type_problems = list(self._find_type_problems())
        if (settings, topics) != self._request:
            self._request = settings, topics
            self._has_work.set()

    def submit_result(
        self, item: GeometryInput, report_problems: Callable[[list[Problem]], None]
    ) -> None:
        """Queue a result, from any thread.

        Args:
            item: The result.
            report_problems: Called in order on the geometry thread, with that frame's problems.
        """
        timeout = TF_TIMEOUT * min(self._request[0].max_result_age or 1, 1)
        self._new_results.append(_QueuedResult(item, time.monotonic() + timeout, report_problems))
        self._has_work.set()

    def _submit_message(self, name: str, item: Any) -> None:
        self._queues[name].append(item)
        self._has_work.set()

    def close(self) -> None:
        """Destroy the subscriptions and stop the thread."""
        self._update_subscriptions(set())
        self._is_stopping = True
        self._has_work.set()
        self._thread.join()

    def _update_subscriptions(self, required: set[str]) -> None:
        subscriptions = self._subscriptions
        for name in subscriptions.keys() - required:
            subscriptions.pop(name).close()
        for name in _INPUT_TOPICS.keys() & required:
            if name not in subscriptions:
                callback = partial(self._submit_message, name)
                subscriptions[name] = QosMatchingSubscription(
                    self._node, self._message_types[name], _INPUT_TOPICS[name], callback
                )
                self._subscription_time = time.monotonic()
            subscriptions[name].match_publishers()
        while self._tf_subscriptions and "tf" not in required:
            self._node.destroy_subscription(self._tf_subscriptions.pop())
        if "tf" in required and not self._tf_subscriptions and _HAS_TF:
            self._tf_subscriptions = [self._subscribe_to_tf(static) for static in (False, True)]
            self._subscription_time = time.monotonic()

    def _find_type_problems(self) -> Iterator[Problem]:
        for name in sorted(self._subscriptions.keys() - {"camera_info"}):
            expected = f"sensor_msgs/msg/{self._message_types[name].__name__}"
            if actual := self._subscriptions[name].publisher_types - {expected}:
                topic = self._node.resolve_topic_name(_INPUT_TOPICS[name])
                message = describe_wrong_type(topic, min(actual), expected)
                yield Problem(ProblemCode.SENSOR_TYPE, message, source=name)

    def _subscribe_to_tf(self, static: bool) -> Any:
        """Subscribe with the QoS that tf2_ros uses."""
        durability = DurabilityPolicy.TRANSIENT_LOCAL if static else DurabilityPolicy.VOLATILE
        return self._node.create_subscription(
            import_message_type("tf2_msgs/TFMessage"),
            "/tf_static" if static else "/tf",
            lambda message: self._stage.transforms.add_transforms(message.transforms, static),
            QoSProfile(depth=100, durability=durability),
        )

    def _process_inputs(self) -> None:
        while True:
            self._has_work.wait(_TF_POLL_PERIOD if self._waiting_results else None)
            self._has_work.clear()
            if self._is_stopping:
                return
            self._stage.configure_outputs(*self._request)
            for name, queue in self._queues.items():
                for _ in range(len(queue)):
                    self._run_step(self._stage.add_input, name, queue.popleft())
            self._process_results()
            self._problems = self._stage.problems

    def _process_results(self) -> None:
        """Process the results whose transforms have arrived or timed out, in order."""
        for remaining_count in range(len(self._new_results), 0, -1):
            result = self._new_results.popleft()
            is_skipped = remaining_count > _MAX_NEW_RESULTS
            self._waiting_results.append(result._replace(item=None) if is_skipped else result)
        while self._waiting_results:
            item, deadline, report_problems = self._waiting_results[0]
            if item is not None:
                if time.monotonic() < deadline and self._stage.is_transform_pending(item):
                    return
                self._run_step(self._stage.add_input, "result", item)
            self._waiting_results.popleft()
            self.last_result_time = time.monotonic()
            problems = [*self._stage.problems, *self._find_worker_problems(time.monotonic())]
            self._run_step(report_problems, problems)

    def _run_step(self, step: Callable[..., None], *arguments: Any) -> None:
        try:
            step(*arguments)
        except Exception as error:  # noqa: BLE001 - the next item may succeed
            self._failure = Failure.from_error(error)
