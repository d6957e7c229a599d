"""The executables. This module imports no library, so Ctrl-C is handled from the start."""

import os
import signal
import sys
from collections.abc import Sequence

_INTERRUPTED_STATUS = 130


def run_command(arguments: Sequence[str]) -> int:
    """Run a command and return its exit status. A user error is one line, without a traceback."""
    from spidermesh_ros.cli.app import run_app

    return run_app(arguments)


def _run_executable(arguments: Sequence[str]) -> None:
    # An extension module that is interrupted while it loads raises ImportError, or crashes.
    handler = signal.signal(signal.SIGINT, lambda *_: os._exit(_INTERRUPTED_STATUS))
    from spidermesh_ros.cli.app import run_app

    try:
        signal.signal(signal.SIGINT, handler)
        sys.exit(run_app(arguments))
    except (KeyboardInterrupt, Exception) as error:
        if not _is_interrupt(error):
            raise
        sys.exit(_INTERRUPTED_STATUS)


def _is_interrupt(error: BaseException | None) -> bool:
    """Return whether `error` is a KeyboardInterrupt, or was raised while handling one."""
    if error is None:
        return False
    return isinstance(error, KeyboardInterrupt) or _is_interrupt(
        error.__cause__ or error.__context__
    )


def main() -> None:
    """Run the `spidermesh` executable."""
    # A class name that the terminal cannot encode must not abort the command.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    _run_executable(sys.argv[1:])


def segmentation_node() -> None:
    """Run the `segmentation_node` executable, which equals `spidermesh node`."""
    _run_executable(["node", *sys.argv[1:]])
