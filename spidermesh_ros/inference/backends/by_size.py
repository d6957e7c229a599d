"""A pool with one back end per input size."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np

from spidermesh_ros.errors import UserError, describe_error
from spidermesh_ros.inference.backends.base import Backend
from spidermesh_ros.inference.letterbox import Letterbox, Size, choose_input_size
from spidermesh_ros.inference.result import Result
from spidermesh_ros.utils.allocator import release_memory

_LOGGER = logging.getLogger(__name__)


class BackendsBySize:
    """Creates a back end for each input size on demand, since each is compiled for one size.

    Args:
        default_size: The model's input (height, width).
        default_backend: The back end for that size. It is released if no frame needs it.
        create: Returns the back end for another size, or raises UserError.
        blocking: Whether a frame waits for `create`. If False, `create` runs on another thread, and
            frames are letterboxed to an existing size meanwhile.
    """

    def __init__(
        self,
        default_size: Size,
        default_backend: Backend,
        create: Callable[[Size], Backend],
        blocking: bool = True,
    ) -> None:
        self.name, self.device = default_backend.name, default_backend.device
        self._default_size, self._create, self._latest = default_size, create, default_backend
        self._backends = {default_size: default_backend}
        self._used_sizes: set[Size] = set()
        self._blocking, self._can_create = blocking, True
        self._pending: tuple[Size, Future[Backend]] | None = None
        self._lock = threading.Lock()

    @property
    def precision(self) -> str:
        return self._latest.precision

    def select_input_size(self, camera_size: Size) -> Size:
        """Return the input (height, width) for a camera. A new size compiles the network."""
        size = choose_input_size(self._default_size, camera_size)
        with self._lock:
            if size not in self._backends and self._can_create and not self._pending:
                self._start_creation(size)
            is_finished = self._finish_creation()
            if size in self._backends:
                self._used_sizes.add(size)
            else:
                size = max(self._backends, key=lambda ready: Letterbox(camera_size, ready).content)
            if not self._can_create:
                self._used_sizes.add(size)
            self._backends = {used: self._backends[used] for used in {*self._used_sizes, size}}
            self._latest = self._backends[size]
        if is_finished and not self._blocking:
            release_memory()
        return size

    def get_backend(self, size: Size) -> Backend:
        """Return the back end for a result of `select_input_size`."""
        return self._backends[size]

    def __call__(self, rgb: np.ndarray, thermal: np.ndarray, letterbox: Letterbox) -> Result:
        return self.get_backend(letterbox.canvas)(rgb, thermal, letterbox)

    def _start_creation(self, size: Size) -> None:
        future: Future[Backend] = Future()
        create = self._create

        def create_backend() -> None:
            try:
                future.set_result(create(size))
            except Exception as error:  # noqa: BLE001 - `_finish_creation` handles it
                future.set_exception(error)

        if self._blocking:
            create_backend()
        else:
            # A daemon thread that is in native code at interpreter exit would abort the process.
            threading.Thread(target=create_backend, name="input size", daemon=False).start()
        self._pending = size, future

    def _finish_creation(self) -> bool:
        """Add the pending back end if it is ready. Return whether its creation has just ended."""
        if not self._pending or not self._pending[1].done():
            return False
        (size, future), self._pending = self._pending, None
        error = future.exception()
        if error is None:
            self._backends[size] = future.result()
            self._used_sizes.add(size)
        elif self._blocking and not isinstance(error, UserError):
            raise error
        else:
            self._can_create = False
            _LOGGER.warning(
                f"{describe_error(error)}; frames of a new aspect ratio are letterboxed until the "
                "model is reloaded"
            )
        return True
