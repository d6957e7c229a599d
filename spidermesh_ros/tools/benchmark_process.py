"""The benchmark's worker: one process per model and back end, to measure its memory alone."""

import itertools
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from spidermesh_ros.errors import UserError
from spidermesh_ros.inference.backends.base import PRECISIONS, Backend
from spidermesh_ros.inference.letterbox import Letterbox
from spidermesh_ros.inference.preprocess import RawFrame
from spidermesh_ros.inference.result import Result
from spidermesh_ros.inference.segmenter import ImagePair, Segmenter, run_backend

STAGES = ("prepare", "network", "labels")
EXTRAS = ("confidence", "demand_rgb")  # Optional outputs, excluded from the total.
CPU = "cpu"  # The key of the CPU time per frame, summed over all threads.
_COMPARED_FRAME_COUNT = 3


@dataclass(frozen=True)
class Candidate:
    """A model and the options with which it is timed."""

    model: str  # The name from the command line.
    backend: str  # A back end, or a precision to run on the `auto` back end.
    path: Path
    device: str
    input_size: tuple[int, int] | None
    threads: int

    def load_segmenter(self) -> Segmenter:
        """Load the model with this candidate's options."""
        is_precision = self.backend in PRECISIONS
        backend, precision = ("auto", self.backend) if is_precision else (self.backend, "auto")
        arguments = self.path, backend, self.device, self.input_size
        return Segmenter.load(*arguments, precision=precision, threads=self.threads)


class _TimedBackend:
    """A back end wrapper that stores the duration of the latest call in `seconds`."""

    def __init__(self, backend: Backend) -> None:
        self.name, self.device, self._backend = backend.name, backend.device, backend
        self.seconds = 0.0
        self.uses_torch_cuda = self.device.startswith("cuda") and self.name != "onnxruntime"

    @property
    def precision(self) -> str:
        return self._backend.precision

    def __call__(self, rgb: np.ndarray, thermal: np.ndarray, letterbox: Letterbox) -> Result:
        started = time.perf_counter()
        result = self._backend(rgb, thermal, letterbox)
        if self.uses_torch_cuda:
            import torch

            torch.cuda.synchronize(self.device)
        self.seconds = time.perf_counter() - started
        return result


class _TimedCudaBackend(_TimedBackend):
    """Forwards raw frames, so the duration includes preprocessing and every output."""

    def run_raw_frame(self, frame: RawFrame) -> Result:
        self.seconds, result = _time_call(run_backend, self._backend, frame)
        return result


def run_timing_worker(
    candidate: Candidate, frames: Sequence[ImagePair], parent: Connection
) -> None:
    """Time `candidate` on `frames` as requested through the pipe `parent`.

    The worker first sends the labels of the first frames, or the UserError from loading. For each
    duration in seconds that it receives, it runs that long and sends a list of per-frame timings.
    On receiving 0 it sends its precision, device and peak memory, and returns.
    """
    try:
        segmenter = candidate.load_segmenter()
    except UserError as error:
        parent.send(error)
        return
    backend = segmenter.backend
    is_cuda_backend = backend.name == "torch" and backend.device.startswith("cuda")
    segmenter.backend = timed = (_TimedCudaBackend if is_cuda_backend else _TimedBackend)(backend)
    parent.send([segmenter(*frame).labels for frame in frames[:_COMPARED_FRAME_COUNT]])
    stream = itertools.cycle(frames)
    while seconds := parent.recv():
        timings: list[dict[str, float]] = []
        end, cpu_before = time.perf_counter() + seconds, time.process_time()
        while not timings or time.perf_counter() < end:
            call_time, result = _time_call(segmenter, *next(stream))
            label_time = _time_call(getattr, result, "labels")[0]
            durations = call_time - timed.seconds, timed.seconds, label_time
            timings.append(dict(zip(STAGES, durations, strict=True)))
        timings[-1][CPU] = (time.process_time() - cpu_before) / len(timings)
        timings[-1] |= {name: _time_call(getattr, result, name)[0] for name in EXTRAS}
        parent.send(timings)
    parent.send({"precision": timed.precision, "device": timed.device} | _get_peak_memory(timed))


def _time_call(function: Any, *arguments: Any) -> tuple[float, Any]:
    """Call `function` and return the elapsed seconds and its result."""
    started = time.perf_counter()
    value = function(*arguments)
    return time.perf_counter() - started, value


def _get_peak_memory(backend: _TimedBackend) -> dict[str, float]:
    # getrusage would report the parent's peak, which a child inherits.
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    peaks = {"peak_mb": int(kilobytes) * 1024 / 1e6}
    if backend.uses_torch_cuda:
        import torch

        peaks["gpu_peak_mb"] = torch.cuda.max_memory_reserved(backend.device) / 1e6
    return peaks
