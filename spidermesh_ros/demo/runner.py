"""Runs the demo: the player and the node as subprocesses, and the viewer in this process."""

import json
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager

import numpy as np

from spidermesh_ros.demo.recording import Recording
from spidermesh_ros.demo.viewer import ViewedFrame, Viewer
from spidermesh_ros.errors import UserError
from spidermesh_ros.ros.dds import get_localhost_variables, get_middleware_warning
from spidermesh_ros.ros.session import open_ros_session
from spidermesh_ros.utils.processes import set_parent_death_signal

_LOGGER = logging.getLogger(__name__)

_RESULT_TIMEOUT = 180.0  # Seconds. Converting a large model takes minutes on a slow CPU.
_DRAIN_TIMEOUT = 2.0  # Seconds to wait for the last results after the player exits.


def run_demo(
    parameters: Mapping[str, object],
    player_options: Mapping[str, object],
    recording: Recording,
    on_truth: Callable[[str, np.ndarray, np.ndarray], None] | None,
    should_stop: Callable[[], bool],
) -> None:
    """Run until `should_stop` returns True, the player has no more frames, or a signal arrives.

    Args:
        parameters: The node's ROS parameters.
        player_options: Options of `spidermesh play`; those with a false value are omitted.
        recording: Receives each frame, and is closed at the end.
        on_truth: Called with each frame's name, ground-truth labels and predicted labels. None if
            the player publishes no ground truth.
        should_stop: Polled while the viewer spins.

    Raises:
        UserError: If the node exits, the player fails, or no result arrives within 180 s.
    """
    if warning := get_middleware_warning(os.environ):
        _LOGGER.warning(warning)
    os.environ.update(get_localhost_variables(os.environ))
    # A unique namespace keeps the player's frames from reaching a real node on this host.
    namespace = f"/demo_{os.getpid()}"
    ros_arguments = ["--ros-args", "-r", f"__ns:={namespace}"]
    node_arguments = []
    # No robot acts on the demo, so it shows the results of a slow model too.
    for name, value in {"max_result_age": 0.0, **parameters}.items():
        # JSON is valid YAML, so a path is parsed as a string whichever characters it contains.
        node_arguments += ["-p", f"{name}:={json.dumps(value, ensure_ascii=False)}"]
    player_arguments = [f"--{name}={value}" for name, value in player_options.items() if value]
    started = time.monotonic()

    def on_frame(frame: ViewedFrame) -> None:
        recording.add_frame(frame, viewer.classes)
        if on_truth:
            on_truth(frame.name, frame.images["truth"], frame.images["labels"])

    def is_finished() -> bool:
        if node.poll() is not None:
            raise UserError(f"the node stopped with exit status {node.returncode}")
        if player.poll():
            raise UserError(f"the player stopped with exit status {player.returncode}")
        idle_time = time.monotonic() - max([started, *recording.arrival_times[-1:]])
        if idle_time > _RESULT_TIMEOUT:
            raise UserError(f"node output timed out: no result within {_RESULT_TIMEOUT:.0f} s")
        return should_stop() or (player.returncode == 0 and idle_time > _DRAIN_TIMEOUT)

    with (
        _spawn_command("play", "--listeners=2", *player_arguments, *ros_arguments) as player,
        _spawn_command("node", *ros_arguments, *node_arguments) as node,
        open_ros_session() as session,
        closing(recording),
    ):
        viewer = Viewer(namespace, on_truth is not None, on_frame)
        try:
            session.spin(viewer, is_finished)
        finally:
            viewer.destroy_node()


@contextmanager
def _spawn_command(*arguments: str) -> Iterator[subprocess.Popen]:
    """Run `spidermesh` with `arguments` in a subprocess, and terminate it on exit.

    The subprocess has its own session, so Ctrl-C reaches only the demo, which stops its children in
    order. PR_SET_PDEATHSIG terminates it even if the demo is killed.
    """
    process = subprocess.Popen(
        [sys.executable, "-m", "spidermesh_ros", *arguments],
        start_new_session=True,
        preexec_fn=lambda: set_parent_death_signal(signal.SIGTERM),
    )
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
