"""Back end benchmarks. Candidates run round-robin, so that all see the same system load."""

import multiprocessing
import os
import platform
import re
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from importlib import metadata
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from spidermesh_ros.errors import UserError, create_choice_error
from spidermesh_ros.inference.backends.base import BACKENDS, PRECISIONS, BackendOptions
from spidermesh_ros.inference.letterbox import choose_input_size
from spidermesh_ros.inference.segmenter import ImagePair
from spidermesh_ros.media.pixels import check_size
from spidermesh_ros.models.model_file import ModelFile
from spidermesh_ros.synthetic.scene import Street
from spidermesh_ros.tools.benchmark_process import CPU, EXTRAS, STAGES, Candidate, run_timing_worker
from spidermesh_ros.utils.progress import track_progress

FORMAT = 1
FRAME_COUNT = 12
# Long enough for a fast candidate to reach its steady state, with warm caches.
_SLICE_SECONDS = 1.0


def run_benchmark(
    model: str,
    against: str | None,
    backends: str | None,
    device: str,
    input_size: tuple[int, int] | None,
    camera_size: tuple[int, int] | None,
    frames: Sequence[ImagePair] | None,
    rounds: int,
    threads: int = 0,
) -> dict[str, Any]:
    """Time `model` on several back ends and return the contents of `bench.json`.

    Args:
        model: A bundled model's name, a model file, or an architecture to run with random weights.
        against: Another model, whose eager run is the baseline.
        backends: Comma-separated back ends or precisions; None selects the available back ends.
        device: auto, cpu, cuda or cuda:N.
        input_size: The network's input (height, width); None derives it from `camera_size`.
        camera_size: The (height, width) of the frames; None uses the network's input size.
        frames: (RGB, thermal) inputs; None renders the synthetic street.
        rounds: The number of one-second time slices per candidate.
        threads: The maximum number of CPU threads; 0 uses all cores.

    Raises:
        UserError: If an option is invalid, a model fails to load or a worker process dies.
    """
    BackendOptions(device=device, threads=threads)
    with tempfile.TemporaryDirectory() as directory:
        file = _open_model(model, Path(directory))
        if against or not file.export:  # an export needs no torch
            from spidermesh_ros.inference.backends.torch_backend import choose_device

            device = str(choose_device(device))
        spec = file.spec.replace_fields(input_size=input_size or file.spec.input_size)
        camera_size = camera_size or spec.input_size
        frames = _resize_frames(frames or _render_frames(), camera_size)
        candidates = []
        if against:
            baseline = _open_model(against, Path(directory)).path
            candidates.append(Candidate(against, "eager", baseline, device, input_size, threads))
        for backend in _parse_backends(backends, device, is_export=bool(file.export)):
            path = file.path
            if backend == "int8" and not (file.activations or file.export):
                path = _calibrate_model(file, frames[:4], Path(directory))
            candidates.append(Candidate(model, backend, path, device, input_size, threads))
        rows = _time_candidates(candidates, frames, rounds)
    is_fixed = input_size or file.export
    size = spec.input_size if is_fixed else choose_input_size(spec.input_size, camera_size)
    sizes = {"input_size": size, "camera_size": camera_size, "threads": threads}
    return {"format": FORMAT, "machine": _describe_machine(device), **sizes, "contenders": rows}


def _open_model(model: str, directory: Path) -> ModelFile:
    if model.lower().endswith(".onnx"):
        return ModelFile.open(model)
    from spidermesh_ros.models.registry import ARCHITECTURES
    from spidermesh_ros.tools.random_weights import write_random_model

    if model not in ARCHITECTURES:
        return ModelFile.open(model)
    write_random_model(path := directory / f"{model}.safetensors", model)
    return ModelFile.open(path)


def _calibrate_model(file: ModelFile, frames: Sequence[ImagePair], directory: Path) -> Path:
    from safetensors.torch import load_file

    from spidermesh_ros.inference.int8_calibration import calibrate_activations
    from spidermesh_ros.models.network_io import save_model

    path = directory / "int8.safetensors"
    weights = load_file(file.weights_path)
    save_model(path, file.spec, weights, calibrate_activations(frames, file, file.spec))
    return path


def _parse_backends(text: str | None, device: str, is_export: bool) -> list[str]:
    known = [*BACKENDS, *PRECISIONS[1:]]
    if text is None:
        runtimes = ["openvino"] if device in ("auto", "cpu") else []
        names = [*runtimes, "onnxruntime"] if is_export else ["eager", "torch", *runtimes]
        # Without any runtime, loading on `auto` reports what to install.
        return [name for name in names if name == "eager" or find_spec(name)] or ["auto"]
    names = [name.strip() for name in text.split(",")]
    for name in names:
        if name not in known:
            raise create_choice_error("backend", name, known)
    return names


def _render_frames() -> list[ImagePair]:
    return [Street().render_view(index, daylight=index % 2)[:2] for index in range(FRAME_COUNT)]


def _resize_frames(frames: Sequence[ImagePair], size: tuple[int, int]) -> list[ImagePair]:
    def resize_image(image: np.ndarray | None) -> np.ndarray | None:
        return None if image is None else cv2.resize(image, size[::-1])

    check_size(*size)
    return [(resize_image(rgb), resize_image(thermal)) for rgb, thermal in frames]


def _time_candidates(
    candidates: Sequence[Candidate], frames: Sequence[ImagePair], rounds: int
) -> list[dict]:
    """Return one report row per candidate, with speedups relative to the first."""
    with ExitStack() as stack:
        pipes, labels = [], []
        for candidate in track_progress(candidates, "Loading", len(candidates)):
            is_cached = candidate.device == "cpu" or candidate.backend == "onnxruntime"
            if is_cached and candidate.backend not in ("eager", "torch"):
                # Fill the cache here, so that conversion does not count towards peak memory.
                candidate.load_segmenter()(*frames[0])
            pipes.append(_start_worker(candidate, frames, stack))
            labels.append(_receive_reply(pipes[-1]))
        timings: list[list[dict[str, float]]] = [[] for _ in candidates]
        for _ in track_progress(range(rounds), "Timing", rounds):
            for pipe, samples in zip(pipes, timings, strict=True):
                pipe.send(_SLICE_SECONDS)
                samples += _receive_reply(pipe)
        rows: list[dict[str, Any]] = []
        for candidate, pipe, samples in zip(candidates, pipes, timings, strict=True):
            pipe.send(0)
            rows.append({"model": candidate.model, "backend": candidate.backend})
            rows[-1] |= _summarize_timings(samples) | _receive_reply(pipe)
    results = list(zip(rows, labels, strict=True))
    eager = {row["model"]: predicted for row, predicted in results if row["backend"] == "eager"}
    for row, predicted in results:
        row["speedup"] = rows[0]["p50_ms"] / row["p50_ms"]
        expected = eager.get(row["model"])
        row["same_labels"] = expected and float(np.mean(np.equal(predicted, expected)))
    return rows


def _describe_machine(device: str) -> dict[str, Any]:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    info: dict[str, Any] = {"cpu": names[0] if names else platform.machine()}
    info |= {"cores": len(os.sched_getaffinity(0)), "device": device}
    torch = sys.modules.get("torch")
    if torch and device.startswith("cuda"):
        info["gpu"] = torch.cuda.get_device_name(device)
    for library in ("torch", "openvino", "onnxruntime", "onnxruntime-gpu"):
        with suppress(metadata.PackageNotFoundError):
            info[library] = metadata.version(library)
    return info


def _start_worker(
    candidate: Candidate, frames: Sequence[ImagePair], stack: ExitStack
) -> Connection:
    context = multiprocessing.get_context("spawn")
    parent_end, child_end = context.Pipe()
    process = context.Process(target=run_timing_worker, args=(candidate, frames, child_end))
    process.start()
    child_end.close()
    stack.callback(process.join)
    stack.callback(process.kill)
    return parent_end


def _receive_reply(pipe: Connection) -> Any:
    try:
        reply = pipe.recv()
    except EOFError:
        raise UserError("a candidate's process died; it may have run out of memory") from None
    if isinstance(reply, UserError):
        raise reply
    return reply


def _summarize_timings(timings: list[dict[str, float]]) -> dict[str, Any]:
    totals = [1000 * sum(timing[stage] for stage in STAGES) for timing in timings]
    return {
        "frames": len(totals),
        **{f"p{p}_ms": float(np.percentile(totals, p)) for p in (50, 99)},
        "cpu_ms": 1000 * float(np.median([t[CPU] for t in timings if CPU in t])),
        "stages_ms": {
            stage: 1000 * float(np.median([t[stage] for t in timings if stage in t]))
            for stage in (*STAGES, *EXTRAS)
        },
    }
