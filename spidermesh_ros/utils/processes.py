"""Subprocesses that never outlive their parent."""

import ctypes
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress

from spidermesh_ros.errors import UserError, describe_error

_PRCTL = ctypes.CDLL(None).prctl
_PR_SET_PDEATHSIG = 1
_POLL_INTERVAL = 0.1  # seconds
# Not multiprocessing, which would import the parent's main module and leave a resource tracker.
_CHILD_PROGRAM = (
    f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import _serve_call; _serve_call()"
)


def set_parent_death_signal(signal_number: int) -> None:
    """Make Linux send `signal_number` to this process when the thread that started it exits."""
    _PRCTL(_PR_SET_PDEATHSIG, signal_number)


def call_in_subprocess(function: Callable[[], object]) -> None:
    """Call the picklable `function` in a new interpreter, and wait for it.

    Its imports and its memory stay out of this process. It is killed if this process dies, or if
    the main thread exits.

    Raises:
        UserError, OSError: `function` raised it.
        RuntimeError: `function` raised another exception, or the subprocess was killed.
    """
    # The request is in a file, since it may exceed a pipe's buffer; the reply is short.
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(read_descriptor, "rb") as reply:
        with os.fdopen(write_descriptor, "wb"), tempfile.TemporaryFile() as request:
            pickle.dump(function, request)
            request.seek(0)
            arguments = map(str, (os.getpid(), write_descriptor, *sys.path))
            command = [sys.executable, "-c", _CHILD_PROGRAM, *arguments]
            process = subprocess.Popen(command, stdin=request, pass_fds=[write_descriptor])
        try:
            while process.returncode is None and threading.main_thread().is_alive():
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_POLL_INTERVAL)
        finally:
            process.kill()
            process.wait()
        pickled_error = reply.read()
    if process.returncode:
        raise RuntimeError(
            f"the subprocess exited with status {process.returncode}; it may have run out of memory"
        )
    if pickled_error:
        raise pickle.loads(pickled_error)


def _serve_call() -> None:
    set_parent_death_signal(signal.SIGKILL)
    parent_pid, reply_descriptor = map(int, sys.argv[1:3])
    if os.getppid() != parent_pid:  # the parent died before the signal was set
        return
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    with os.fdopen(reply_descriptor, "wb") as reply:
        try:
            pickle.load(sys.stdin.buffer)()
        except (UserError, OSError) as error:
            pickle.dump(error, reply)
        except Exception as error:  # noqa: BLE001 - the parent may be unable to import its class
            message = f"{type(error).__name__}: {describe_error(error)[:2000]}"
            pickle.dump(RuntimeError(message), reply)
