"""Errors that a user can fix: the exception that commands print, and the diagnostic problems."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import Enum
from typing import NamedTuple

from pydantic import ValidationError


class Suggestion(NamedTuple):
    """A parameter and the value that would fix an error. It completes the error's message."""

    parameter: str
    value: str


def _append_suggestion(message: str, suggestion: Suggestion | None, as_option: bool) -> str:
    if suggestion is None:
        return message
    name, value = suggestion
    setting = f"--{name.replace('_', '-')} {value}" if as_option else f"{name}:={value}"
    return f"{message} {setting}"


class UserError(ValueError):
    """Invalid input. Commands print the one-line message without a traceback.

    Args:
        message: The cause and the fix. With a `suggestion`, it ends with a verb such as "set".
        suggestion: The parameter value that fixes the error.
    """

    def __init__(self, message: str, suggestion: Suggestion | None = None) -> None:
        super().__init__(message)
        self.message, self.suggestion = message, suggestion

    def __str__(self) -> str:
        return self.format_text()

    def format_text(self, as_option: bool = False) -> str:
        """Return the message, with the suggestion as `name:=value` or else as `--name value`."""
        return _append_suggestion(self.message, self.suggestion, as_option)


class ProblemCode(str, Enum):
    """The diagnostic codes. docs/troubleshooting.md gives the cause and the fix of each.

    The value is the template of the key that is published after `problem_`, so a code without a
    source equals its key.
    """

    # One camera; the source is "rgb" or "thermal".
    NO_FRAMES = "{source}"
    SILENT = "{source}_silent"
    MULTIPLE_PUBLISHERS = "{source}_publishers"
    UNDECODABLE = "{source}_broken"
    FLAT = "{source}_flat"
    OBSCURED = "{source}_obscured"
    FROZEN = "{source}_frozen"
    UNREGISTERED = "{source}_unregistered"
    INTERLEAVED = "{source}_mixed"
    BLURRED = "{source}_smeared"
    # RGB-thermal consistency.
    MISALIGNED = "misaligned"
    UNMATCHED = "unmatched"
    PALETTE = "palette"
    SWAPPED = "swapped"
    # Synchronization; the source is "lidar" or "depth".
    ZERO_STAMPS = "stamps"
    STAMP_OFFSET = "offset"
    SLOP = "slop"
    SENSOR_STAMPS = "{source}_stamps"
    SENSOR_MISSING = "{source}_missing"  # also for the source "tf"
    SENSOR_TYPE = "{source}_type"
    # Geometry outputs.
    CALIBRATION = "calibration"
    SCAN = "scan"
    OBJECTS = "objects"
    DEPTH = "depth"
    LIDAR = "lidar"
    POINTS = "points"
    GEOMETRY_FAILED = "geometry"
    # The node.
    INFERENCE_FAILED = "inference"
    STALE_RESULTS = "stale"
    OUTPUT_STALLED = "stalled"
    WORKER_DIED = "worker"
    NOT_ACTIVE = "state"
    TRANSITION_FAILED = "transition"
    MODEL_LOAD_FAILED = "model"
    THERMAL_SETTINGS = "thermal_settings"

    def format_key(self, source: str = "") -> str:
        """Return the diagnostic key for a camera or sensor, without the `problem_` prefix."""
        return self.value.format(source=source)


class Problem(NamedTuple):
    """A condition that degrades or stops an output. Classify it by `code`, never by its text."""

    code: ProblemCode
    message: str  # as in UserError
    suggestion: Suggestion | None = None
    source: str = ""  # the camera or sensor, where the code has one

    @property
    def key(self) -> str:
        """The identity of the problem, which is stable while the values in its message change."""
        return self.code.format_key(self.source)

    def format_text(self, as_option: bool = False) -> str:
        """Return the message, with the suggestion as `name:=value` or else as `--name value`."""
        return _append_suggestion(self.message, self.suggestion, as_option)


def create_choice_error(name: str, value: object, choices: Iterable[str]) -> UserError:
    """Return the error for a `value` of the setting `name` that is not among its `choices`."""
    return UserError(f"unknown {name} '{value}'; choose from {', '.join(choices)}")


@contextmanager
def prefix_errors(source: object) -> Iterator[None]:
    """Re-raise a UserError or OSError as a UserError that starts with `source`, such as a path."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{source}: {error.message}", error.suggestion) from None
    except OSError as error:
        raise UserError(f"{source}: {error.strerror}") from None


@contextmanager
def report_download_errors(resource: str, remedy: str) -> Iterator[None]:
    """Convert any failure to download `resource` to a UserError that ends with `remedy`."""
    try:
        yield
    except Exception as error:  # noqa: BLE001 - the hub client's errors share no base class
        raise UserError(
            f"cannot download {resource} ({describe_error(error)[:100]}); {remedy}"
        ) from None


def describe_error(error: BaseException) -> str:
    """Return an exception's message on one line; for a ValidationError, its first entry."""
    if isinstance(error, ValidationError):
        details = error.errors()[0]
        key = ".".join(map(str, details["loc"]))
        cause = details["msg"].removeprefix("Value error, ")
        if isinstance(details["input"], str):
            cause += f" (got {details['input'][:60]!r})"
        return f"{key}: {cause}" if key else cause
    return " ".join(str(error).split())
