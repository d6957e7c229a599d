"""The node's background threads for inference and for loading models."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, NamedTuple, TypeVar

from spidermesh_ros.errors import UserError, describe_error
from spidermesh_ros.inference.letterbox import Size
from spidermesh_ros.inference.segmenter import Segmenter
from spidermesh_ros.settings import MODEL_SETTINGS, Settings

Job = TypeVar("Job")
Output = TypeVar("Output")


class Failure(NamedTuple):
    """An exception that was caught so that the node can continue."""

    time: float  # seconds of `time.monotonic()`
    message: str

    @classmethod
    def from_error(cls, error: BaseException) -> "Failure":
        """Record `error` at the current time, in at most 300 characters."""
        return cls(time.monotonic(), describe_error(error)[:300] or type(error).__name__)


class Worker(Generic[Job, Output]):
    """A thread that processes only the newest job, so that memory and result age are bounded.

    Args:
        process: Called with each job. An exception is counted, and the next job is processed.
        deliver: Called with each output on a second thread, while the next job is processed.
    """

    def __init__(self, process: Callable[[Job], Output], deliver: Callable[[Output], None]) -> None:
        self.max_rate = 0.0  # jobs per second; 0 is no limit
        self.superseded_count = self.failure_count = 0
        self.last_failure: Failure | None = None
        self._process, self._deliver = process, deliver
        self._job: Job | None = None
        self._is_stopping = False
        self._condition = threading.Condition()
        self._thread = threading.Thread(target=self._process_jobs, name="inference", daemon=True)
        self._thread.start()

    def submit_job(self, job: Job) -> None:
        """Queue `job`, replacing one that has not been started."""
        with self._condition:
            if self._job is not None:
                self.superseded_count += 1
            self._job = job
            self._condition.notify()

    @property
    def is_alive(self) -> bool:
        """Whether the thread is running."""
        return self._thread.is_alive()

    def close(self) -> None:
        """Stop the thread, and return once the current job has been delivered."""
        with self._condition:
            self._is_stopping = True
            self._condition.notify()
        self._thread.join()

    def _process_jobs(self) -> None:
        start_time = float("-inf")
        delivery: Future[None] | None = None
        with ThreadPoolExecutor(1, "delivery") as executor:
            while (job := self._wait_for_job(start_time)) is not None:
                start_time = time.monotonic()
                try:
                    output = self._process(job)
                except Exception as error:  # noqa: BLE001 - the next frame may succeed
                    self._record_failure(error)
                    continue
                if delivery:
                    delivery.exception()  # blocks, so that slow deliveries never accumulate
                delivery = executor.submit(self._deliver, output)
                delivery.add_done_callback(lambda future: self._record_failure(future.exception()))

    def _wait_for_job(self, last_start_time: float) -> Job | None:
        with self._condition:
            # Apply the rate limit before taking the job, so that the newest one is taken.
            while not self._is_stopping and (delay := self._compute_delay(last_start_time)) > 0:
                self._condition.wait(delay)
            self._condition.wait_for(lambda: self._is_stopping or self._job is not None)
            job, self._job = self._job, None
            return None if self._is_stopping else job

    def _record_failure(self, error: BaseException | None) -> None:
        if error:
            self.failure_count += 1
            self.last_failure = Failure.from_error(error)

    def _compute_delay(self, last_start_time: float) -> float:
        return last_start_time + 1 / self.max_rate - time.monotonic() if self.max_rate else 0


class ModelLoader:
    """Hold the current model, and load its replacement on another thread while it keeps running."""

    def __init__(self, settings: Settings) -> None:
        self.segmenter = _load_segmenter(settings)
        self.settings = settings  # those that `segmenter` was loaded with
        self._executor = ThreadPoolExecutor(1)
        self._pending: tuple[Settings, Future[Segmenter]] | None = None

    def update_model(self, requested: Settings, reload: bool = False) -> bool:
        """Start or poll the loading of a model, and return whether it has just been swapped in.

        Args:
            requested: The settings of the model that should run.
            reload: Load even if the settings are unchanged, for a file that was replaced.

        Raises:
            UserError: The requested model failed to load.
        """
        if reload or (self._pending is None and not _is_same_model(requested, self.settings)):
            size = self.segmenter.camera_size
            self._pending = requested, self._executor.submit(_load_segmenter, requested, size)
        if self._pending is None or not self._pending[1].done():
            return False
        (settings, future), self._pending = self._pending, None
        if not _is_same_model(settings, requested):
            return False
        if error := future.exception():
            raise UserError(describe_error(error))
        self.segmenter, self.settings = future.result(), settings
        return True

    def close(self) -> None:
        """Wait for a model that is loading, and cancel those that are queued."""
        self._executor.shutdown(cancel_futures=True)


def _load_segmenter(settings: Settings, camera_size: Size | None = None) -> Segmenter:
    segmenter = Segmenter.load(**settings.get_segmenter_arguments(), blocking=False)
    segmenter.warm_up(camera_size)
    return segmenter


def _is_same_model(first: Settings, second: Settings) -> bool:
    return all(getattr(first, name) == getattr(second, name) for name in MODEL_SETTINGS)
