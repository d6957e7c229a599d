"""The problems that block or degrade geometry outputs. Time is counted in frames."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from spidermesh_ros.errors import Problem, ProblemCode, UserError

GEOMETRY_CODES = {
    ProblemCode.SENSOR_STAMPS, ProblemCode.SENSOR_MISSING, ProblemCode.SENSOR_TYPE,
    ProblemCode.CALIBRATION, ProblemCode.SCAN, ProblemCode.OBJECTS, ProblemCode.DEPTH,
    ProblemCode.LIDAR, ProblemCode.POINTS, ProblemCode.GEOMETRY_FAILED,
}  # fmt: skip
_PROBLEM_LIFETIME = 30  # frames until a problem that is not recorded again expires
_MAX_MISSED_FRAMES = 10  # frames for which a live sensor may have no match
_MAX_DELAY = 10.0  # seconds; a larger stamp offset can only be another clock
_LIDAR_CLOCK_HINT = " (Ouster: timestamp_mode TIME_FROM_ROS_TIME; Hesai: use_timestamp_type 1)"
_MISSING_MESSAGES = {
    "lidar": "the lidar was in use, but has no cloud for this frame; check its driver",
    "depth": "the depth camera was in use, but has no image for this frame; check its driver",
    "tf": "TF from base_frame to fixed_frame was in use, but does not cover this frame; "
    "check the odometry",
}


class ProblemTracker:
    """The current problems of a `GeometryStage`, and the history of its optional inputs."""

    def __init__(self) -> None:
        self.received_stamps: dict[str, int] = {}  # each sensor's latest since the last frame
        self._frame_index = 0
        self._problems: dict[str, tuple[int, Problem]] = {}
        self._miss_counts: Counter[str] = Counter()
        self._used_inputs: set[str] = set()

    def list_problems(self) -> list[Problem]:
        """Return the unexpired problems. A cause that blocks several outputs is listed once."""
        by_message: dict[str, Problem] = {}
        for frame_index, problem in self._problems.values():
            if self._frame_index - frame_index < _PROBLEM_LIFETIME:
                by_message.setdefault(problem.message, problem)
        return list(by_message.values())

    def clear_problems(self, required_inputs: Collection[str]) -> None:
        """Discard all problems, and the history of the inputs that are no longer required."""
        self._problems.clear()
        self._miss_counts.clear()
        self.received_stamps.clear()
        self._used_inputs.intersection_update(required_inputs)

    @contextmanager
    def record_errors(self, code: ProblemCode) -> Iterator[None]:
        """Record a UserError in the block as the problem `code`, or clear that on success."""
        try:
            yield
        except UserError as error:
            self._add_problem(Problem(code, error.message, error.suggestion))
        else:
            self._problems.pop(code, None)

    def record_match(self, sensor: str) -> None:
        """Record that a message of `sensor` matched a frame."""
        self._miss_counts[sensor] = 0
        self._problems.pop(ProblemCode.SENSOR_STAMPS.format_key(sensor), None)

    def record_availability(self, name: str, is_available: bool) -> None:
        """Record whether an input has data for this frame; it is missing if it had some before."""
        if is_available:
            self._used_inputs.add(name)
            self._problems.pop(ProblemCode.SENSOR_MISSING.format_key(name), None)
        elif name in self._used_inputs:
            self._add_problem(
                Problem(ProblemCode.SENSOR_MISSING, _MISSING_MESSAGES[name], source=name)
            )

    def start_frame(self, stamp: int) -> None:
        """Advance to the frame at `stamp`, and flag each live sensor that matches no frames."""
        self._frame_index += 1
        for sensor, sensor_stamp in self.received_stamps.items():
            self._miss_counts[sensor] += 1
            offset = (sensor_stamp - stamp) / 1e9
            if self._miss_counts[sensor] > _MAX_MISSED_FRAMES or abs(offset) > _MAX_DELAY:
                message = (
                    f"no {sensor} stamp is near a frame's: the latest is {offset:+.2f} s from the "
                    "image's; unless that is latency, put it on the RGB camera's clock"
                )
                message += _LIDAR_CLOCK_HINT if sensor == "lidar" else ""
                self._add_problem(Problem(ProblemCode.SENSOR_STAMPS, message, source=sensor))
        self.received_stamps.clear()

    def _add_problem(self, problem: Problem) -> None:
        self._problems[problem.key] = self._frame_index, problem


def raise_errors(errors: Sequence[UserError]) -> None:
    """Raise one UserError with the messages of all `errors`, if there are any."""
    if errors:
        message = ". ".join([*map(str, errors[:-1]), errors[-1].message])
        raise UserError(message, errors[-1].suggestion)


def describe_wrong_type(topic: str, actual: str, expected: str) -> str:
    """Return the message for a sensor `topic` whose message type is not the `expected` one."""
    hint = "; set the Livox driver's xfer_format to 0" if actual.endswith("/CustomMsg") else ""
    return f"{topic} is not used: its type is {actual}, not {expected}{hint}"
