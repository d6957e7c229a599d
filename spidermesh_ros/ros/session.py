"""Initialization, spinning and shutdown of rclpy, with the same signal handling everywhere."""

import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import rclpy
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.signals import SignalHandlerOptions

from spidermesh_ros.errors import UserError, describe_error

_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM


class Session:
    """An executor that SIGINT and SIGTERM stop."""

    def __init__(self) -> None:
        # Not an Event, whose lock would deadlock if one signal handler interrupted another.
        self.is_stopped = False
        self._executor = SingleThreadedExecutor()

    def spin(
        self, node: Node, until: Callable[[], object] | None = None, poll: float = 0.1
    ) -> bool:
        """Run callbacks until `until()`, tested every `poll` seconds. Return False on a signal."""
        self._executor.add_node(node)
        while not self.is_stopped:
            if until and until():
                return True
            self._executor.spin_once(poll)
        return False

    def sleep(self, seconds: float) -> bool:
        """Sleep for `seconds`. Return False if a signal ended the wait."""
        end = time.monotonic() + seconds
        while not self.is_stopped and (remaining := end - time.monotonic()) > 0:
            time.sleep(min(remaining, 0.1))
        return not self.is_stopped

    def stop(self) -> None:
        """End `spin` and `sleep`."""
        self.is_stopped = True


@contextmanager
def open_ros_session(arguments: Sequence[str] = ()) -> Iterator[Session]:
    """Initialize rclpy with the command line `arguments`, and shut it down after the block.

    SIGINT and SIGTERM only end `spin`, since rclpy's own handlers would shut the context down while
    the worker still publishes. Invalid arguments raise a UserError.
    """
    try:
        rclpy.init(args=list(arguments), signal_handler_options=SignalHandlerOptions.NO)
    except RuntimeError as error:
        cause = describe_error(error).partition(", at ")[0]
        raise UserError(f"ROS rejects its arguments or settings: {cause}") from None
    session = Session()
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: session.stop())
    try:
        yield session
    finally:
        rclpy.try_shutdown()
        # Python removes its handlers at exit, where a second Ctrl-C would give a non-zero status.
        for number in _STOP_SIGNALS if session.is_stopped else ():
            signal.signal(number, signal.SIG_IGN)
