"""The age limit on published results, and the detection of outputs that have stalled."""

import threading
from collections import deque
from collections.abc import Collection, Iterator

from spidermesh_ros.errors import Problem, ProblemCode, Suggestion
from spidermesh_ros.pipeline.diagnostics import ERROR_DISPLAY_TIME

RESULTS = "results"  # the output that stands for every image topic and the status
_UNLIMITED_STALL_TIMEOUT = 10.0  # seconds, if `max_result_age` is 0
_HISTORY_FRAMES = 64  # more than the geometry stage buffers


class OutputMonitor:
    """Track the frames that enter inference and the outputs that leave it, from any thread.

    Times are seconds on one steady clock, and stamps are nanoseconds.
    """

    def __init__(self) -> None:
        self.max_age = 0.0  # 0 is no limit
        self.max_rate = 0.0  # Hz; 0 is no limit
        self.stale_count = 0
        self._lock = threading.Lock()
        self._arrivals: deque[tuple[int, float]] = deque(maxlen=_HISTORY_FRAMES)
        self._last_stale: tuple[float, float] | None = None  # the time and the age
        # By output, the arrival of the first frame since it was last published.
        self._pending_since: dict[str, float | None] = {RESULTS: None}

    @property
    def stall_timeout(self) -> float:
        """The time for which frames may be pending before an output counts as stalled."""
        period = 1 / self.max_rate if self.max_rate else 0
        return (self.max_age or _UNLIMITED_STALL_TIMEOUT) + period

    def add_input(self, arrival: float) -> None:
        """Record that a frame was submitted for inference."""
        with self._lock:
            for output, since in self._pending_since.items():
                if since is None:
                    self._pending_since[output] = arrival

    def add_result(self, stamp: int, arrival: float, now: float) -> bool:
        """Record a finished inference, and return whether it is recent enough to be published."""
        with self._lock:
            self._arrivals.append((stamp, arrival))
        return self.accept_message(stamp, now, RESULTS)

    def accept_message(self, stamp: int, now: float, output: str | None = None) -> bool:
        """Return whether a message may be published, and count it as stale if not.

        Args:
            stamp: The message's stamp. The result with the nearest stamp is its source.
            now: The current time.
            output: The name of an output that every frame produces, which is then monitored.
        """
        with self._lock:
            _, arrival = min(reversed(self._arrivals), key=lambda entry: abs(entry[0] - stamp))
            if 0 < self.max_age < now - arrival:
                self.stale_count += 1
                self._last_stale = now, now - arrival
                if output:
                    self._pending_since.setdefault(output, arrival)
                return False
            if output:
                self._pending_since[output] = None
            return True

    def retain_outputs(self, outputs: Collection[str]) -> None:
        """Stop monitoring the topics that are not in `outputs`."""
        with self._lock:
            for output in self._pending_since.keys() - {RESULTS, *outputs}:
                del self._pending_since[output]

    def reset_timeouts(self) -> None:
        """Restart every output's timeout. Call it while there is no input."""
        with self._lock:
            self._pending_since = dict.fromkeys(self._pending_since)

    def find_stalled_outputs(self, now: float) -> list[str]:
        """Return the outputs for which frames have been pending for longer than the timeout."""
        timeout = self.stall_timeout
        with self._lock:
            pending = self._pending_since.items()
            return [name for name, since in pending if since is not None and now - since > timeout]

    def find_problems(self, now: float, has_other_cause: bool) -> Iterator[Problem]:
        """Yield a problem for stale messages, or else for stalled outputs.

        Args:
            now: The current time.
            has_other_cause: Whether another problem already explains why an output has stalled.
        """
        time, age = self._last_stale or (float("-inf"), 0.0)
        remedy = "reduce the CPU load or the input size, or set"
        if now - time < max(ERROR_DISPLAY_TIME, 2 * age):
            cause = f"results that are {age:.2f} s old exceed max_result_age and are not published"
            suggestion = Suggestion("max_result_age", f"{2 * age:.2g}" if age < 50 else "0")
            yield Problem(ProblemCode.STALE_RESULTS, f"{cause}; {remedy}", suggestion)
        elif not has_other_cause and (outputs := self.find_stalled_outputs(now)):
            cause = f"frames arrive, but these outputs have stopped: {', '.join(outputs)}"
            limit = 2 * (self.max_age or _UNLIMITED_STALL_TIMEOUT)
            suggestion = Suggestion("max_result_age", f"{limit:g}")
            yield Problem(ProblemCode.OUTPUT_STALLED, f"{cause}; {remedy}", suggestion)
