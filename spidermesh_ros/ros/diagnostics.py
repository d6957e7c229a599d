"""What the node reports about itself: `/diagnostics`, and the library's log on `/rosout`."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from diagnostic_msgs.msg import DiagnosticArray
from rclpy.node import Node
from std_msgs.msg import Header

from spidermesh_ros.errors import Problem, ProblemCode, Suggestion
from spidermesh_ros.pipeline.diagnostics import NO_INPUT, find_problems, get_mode, is_blind
from spidermesh_ros.pipeline.messages import ERROR, OK, WARN, Status
from spidermesh_ros.ros.live_pipeline import LivePipeline
from spidermesh_ros.ros.messages import create_message

_PERIOD = 1.0  # seconds
_DISCOVERY_TIME = 5.0  # seconds after activation in which missing frames are not yet logged


class Diagnostics:
    """Publish `/diagnostics` once a second and on each change, and log the changes."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._publisher = node.create_publisher(DiagnosticArray, "/diagnostics", 10)
        self._last_report: tuple[object, float] = (None, 0.0)  # its summary and its time
        self._logged: set[str] = set()

    def publish_report(
        self, state: str, live: LivePipeline | None, model: dict[str, str], problems: list[Problem]
    ) -> None:
        """Diagnose the node, and publish the report if it has changed or is due.

        Args:
            state: The lifecycle state.
            live: The running pipeline, or None while the node is not active.
            model: The values that describe the loaded model.
            problems: The problems with the lifecycle, the parameters and the model.
        """
        now = time.monotonic()
        if live:
            mode = get_mode(live.rig, now)
            live.node_problems = [*live.find_worker_problems(now), *problems]
            problems = [*find_problems(live.rig, live.topics, now), *live.node_problems]
            if live.result_count or now - live.start_time > _DISCOVERY_TIME:
                self._log_changes(mode, problems)
        else:
            message = f"the node is {state}; activate it with `ros2 lifecycle set`, or set"
            inactive = Problem(ProblemCode.NOT_ACTIVE, message, Suggestion("autostart", "true"))
            mode, problems = state, [*problems, inactive]

        summary = (mode, [problem.key for problem in problems])
        if summary == self._last_report[0] and now - self._last_report[1] < _PERIOD:
            return
        self._last_report = summary, now
        metrics = live.collect_metrics(now) if live else {}
        values = {"mode": mode, "state": state, **model, **metrics}
        is_failing = live and (mode == NO_INPUT or live.is_failing(now) or is_blind(live.rig, now))
        level = ERROR if is_failing else WARN if problems else OK
        message = "; ".join([mode, *(problem.format_text() for problem in problems)])
        status = Status(self._node.get_fully_qualified_name(), level, message, values, problems)
        header = Header(stamp=self._node.get_clock().now().to_msg())
        self._publisher.publish(status.create_message(create_message, header))

    def _log_changes(self, mode: str, problems: list[Problem]) -> None:
        logger = self._node.get_logger()
        for problem in problems:
            if problem.key not in self._logged:
                logger.warning(problem.format_text())
        if mode not in self._logged:
            if mode == NO_INPUT:
                logger.error("no usable frames, so nothing is published")
            else:
                logger.info(f"mode: {mode}")
        self._logged = {mode, *(problem.key for problem in problems)}


class _RosoutHandler(logging.Handler):
    def __init__(self, node: Node) -> None:
        super().__init__()
        self._logger = node.get_logger()

    def emit(self, record: logging.LogRecord) -> None:
        """Log the record through the node. rclpy allows only one severity for each call site."""
        if record.levelno >= logging.ERROR:
            self._logger.error(self.format(record))
        elif record.levelno >= logging.WARNING:
            self._logger.warning(self.format(record))
        else:
            self._logger.info(self.format(record))


@contextmanager
def forward_log_to_rosout(node: Node) -> Iterator[None]:
    """Send the library's log to the node's logger only, which also prints to stderr."""
    logger = logging.getLogger("spidermesh_ros")
    previous = logger.handlers, logger.propagate
    logger.handlers, logger.propagate = [_RosoutHandler(node)], False
    try:
        yield
    finally:
        logger.handlers, logger.propagate = previous
