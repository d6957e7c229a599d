"""Tests and times a GPU: `python scripts/check_device.py [DEVICE [MODEL...]] [OPTION...]`.

It runs the default model with each combination of kernel rewrites, then with 8-bit and 16-bit
thermal at two camera sizes. Each step compares two frames with the NumPy reference, and prints
median times from host arrays to host arrays. Each MODEL is timed against `eager`.

It needs no ROS, OpenVINO, data or network; `--full` needs pytest, hypothesis and accelerate.
With DEVICE `cpu`, it runs the same code on small frames.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
import traceback
from functools import cache, partial
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))  # the package need not be installed

import numpy as np  # noqa: E402
import torch  # noqa: E402

from devtools import device_checks  # noqa: E402
from devtools.samples import SMALL, SPIDERMESH, make_dataset, render_frame  # noqa: E402
from spidermesh_ros import DEFAULT_MODEL, Segmenter  # noqa: E402
from spidermesh_ros.inference.backends.torch_backend import choose_device  # noqa: E402
from spidermesh_ros.inference.device.kernel_rewrites import DEFAULT_REWRITES  # noqa: E402
from spidermesh_ros.inference.letterbox import choose_input_size  # noqa: E402
from spidermesh_ros.models.model_file import ModelFile, list_bundled_models  # noqa: E402
from spidermesh_ros.models.registry import ARCHITECTURES  # noqa: E402
from spidermesh_ros.sensors.camera_setup import open_camera_setup  # noqa: E402
from spidermesh_ros.tools.random_weights import write_random_model  # noqa: E402

REWRITES = {rewrite.__name__: rewrite for rewrite in DEFAULT_REWRITES}


def measure_milliseconds(function, device):
    """Return the median duration of `function`, which receives the index of the call."""
    durations = []
    for index in range(2 if device == "cpu" else 200):
        started = time.perf_counter()
        function(index)
        durations.append(1000 * (time.perf_counter() - started))
    return np.median(durations)


def profile_kernels(function):
    """Return the number of kernels and copies of one call, and their summed time in ms."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        function(0)
    events = [e for e in profiler.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    return len(events), sum(event.device_time for event in events) / 1000


@cache
def create_backend(input_size, device, rewrites=None, compile=False):
    """Return the default model's spec and back end; the reference if `rewrites` is None."""
    spec = ModelFile.open(DEFAULT_MODEL).spec.replace_fields(input_size=input_size)
    if rewrites is None:
        return spec, device_checks.create_reference_backend(spec, device)
    precision = "float32" if device == "cpu" else "float16"
    options = {"rewrites": [REWRITES[name] for name in rewrites], "compile": compile}
    return spec, device_checks.create_device_backend(spec, device, precision, **options)


def check_frames(size, dtype, is_registered, rewrites, compile, device, work_directory):
    input_size = choose_input_size(SMALL if device == "cpu" else (480, 640), size)
    path = device_checks.write_partial_registration(work_directory / "registration.yaml", size)
    setup = open_camera_setup(path if is_registered else None)
    segmenter = Segmenter(*create_backend(input_size, device, rewrites, compile), setup)
    reference = Segmenter(*create_backend(input_size, device), setup)
    class_ids = device_checks.find_drivable_ids(segmenter.spec)
    frames = [device_checks.render_raw_pair(i, size, dtype, is_registered) for i in (0, 9)]

    # The first call runs the stages directly, the second captures them, and the third replays.
    results = [segmenter(*frame) for frame in 2 * frames]
    comparisons = [
        device_checks.compare_results(result, expected, class_ids)
        for result, expected in zip(results, 2 * [reference(*f) for f in frames], strict=True)
    ]
    agreement = min(fraction for fraction, _ in comparisons)
    error = max(errors.mean((1, 2)).max() for _, errors in comparisons)
    print(f"  {agreement:.2%} equal labels; mean error of the other outputs {error:.2f} levels")

    def read_labels(index):
        return segmenter(*frames[index % 2]).labels

    def read_all_outputs(index):
        result = segmenter(*frames[index % 2])
        return result.labels, device_checks.read_continuous_outputs(result, class_ids)

    labels_ms, all_ms = (measure_milliseconds(f, device) for f in (read_labels, read_all_outputs))
    print(f"  labels {labels_ms:.2f} ms, all four outputs {all_ms:.2f} ms")
    assert agreement >= 0.995 and error < 2, "the results differ from the reference"
    if device != "cpu":
        print("  {} kernels and copies, {:.2f} ms in sum".format(*profile_kernels(read_labels)))


def run_tests():
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "test/gpu"]
    subprocess.run(command, cwd=ROOT, check=True)


def time_against_eager(name, device, work_directory):
    """Time `torch` and `eager` in one process, since `bench` would start CUDA for each one."""
    model, on_cpu = name, device == "cpu"
    if name in ARCHITECTURES:
        write_random_model(model := work_directory / "random.safetensors", name)
    size = SMALL if on_cpu else ModelFile.open(model).spec.input_size
    # Random weights have near-ties between logits, for which `auto` would select float32.
    precision = "float16" if name in ARCHITECTURES and not on_cpu else "auto"
    eager = Segmenter.load(model, "eager", device, size)
    fast = Segmenter.load(model, "torch", device, size, precision=precision)
    frame, times, labels = render_frame(3, size)[:2], {eager: [], fast: []}, {}
    for _ in range(3 if on_cpu else 30):
        for segmenter, durations in times.items():
            started = time.perf_counter()
            labels[segmenter] = segmenter(*frame).labels
            durations.append(1000 * (time.perf_counter() - started))
    eager_ms, fast_ms = map(np.median, times.values())
    print(
        f"{name}: eager {eager_ms:.2f} ms, {fast.backend.precision} {fast_ms:.2f} ms, "
        f"{eager_ms / fast_ms:.1f}x; {np.mean(labels[eager] == labels[fast]):.2%} the same labels"
    )


def run_training(precision, device, work_directory):
    data, out = make_dataset(work_directory / f"data-{precision}"), work_directory / precision
    keys = [f"data={data}", f"out={out}", f"mixed_precision={precision}"]
    keys += ["steps=10", "validations=1"]
    keys += [f"model.input_size={list(SMALL)}"] if device == "cpu" else []
    visible = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    command = [*SPIDERMESH, "train", "finetune", *keys]
    subprocess.run(command, cwd=ROOT, env=os.environ | visible, check=True)


def create_steps(arguments, options):
    """Return the functions that the command line `arguments` select, by name."""
    on_cpu, steps = options["device"] == "cpu", {}
    check = partial(check_frames, compile=arguments.compile, **options)
    sizes = [SMALL] if on_cpu else [(480, 640), (1080, 1920)]
    if not arguments.compile:
        for count in range(len(REWRITES) + 1):
            for rewrites in itertools.combinations(REWRITES, count):
                name = f"rewrites: {', '.join(rewrites) or 'none'}"
                steps[name] = partial(check, sizes[0], "uint8", False, rewrites)
    for size, dtype, is_registered in itertools.product(sizes, ("uint8", "uint16"), (False, True)):
        name = f"{size[1]}x{size[0]}, {dtype} thermal, {'warped' if is_registered else 'aligned'}"
        steps[name] = partial(check, size, dtype, is_registered, tuple(arguments.rewrites))
    if arguments.full and not on_cpu:
        steps["tests"] = run_tests
    all_models = [*list_bundled_models(), *ARCHITECTURES] if arguments.full else []
    for name in arguments.models or all_models:
        steps[name] = partial(time_against_eager, name, **options)
    if arguments.full:
        for precision in ["bf16"] if on_cpu else ["bf16", "fp16"]:
            steps[f"training in {precision}"] = partial(run_training, precision, **options)
    return steps


def run_checks(arguments):
    """Run every step, and return the names of those that failed."""
    failed, started = [], time.perf_counter()
    with tempfile.TemporaryDirectory() as work_directory:
        device = str(choose_device(arguments.device))
        options = {"device": device, "work_directory": Path(work_directory)}
        for name, step in create_steps(arguments, options).items():
            print(f"[{time.perf_counter() - started:3.0f} s] {name}")
            try:
                step()
            except Exception:  # noqa: BLE001 - printed, and reported as failed
                traceback.print_exc(limit=-6)
                failed.append(name)
    return failed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", nargs="?", default="cuda")
    parser.add_argument("models", nargs="*", help="bundled models, model files or architectures")
    parser.add_argument("--compile", action="store_true", help="use torch.compile, not rewrites")
    parser.add_argument("--rewrites", nargs="*", choices=REWRITES, default=list(REWRITES))
    parser.add_argument("--full", action="store_true", help="add tests, all models and training")
    sys.stdout.reconfigure(line_buffering=True)
    failures = run_checks(parser.parse_args())
    sys.exit(f"Failed: {'; '.join(failures)}" if failures else 0)
