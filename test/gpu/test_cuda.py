"""The CUDA back end. `pytest -m gpu test/gpu` needs neither ROS nor OpenVINO."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from devtools import device_checks
from devtools.samples import render_frame
from spidermesh_ros import DEFAULT_MODEL, Segmenter
from spidermesh_ros.models.model_file import ModelFile
from spidermesh_ros.models.network_io import load_network, save_model
from spidermesh_ros.tools.random_weights import write_random_model
from spidermesh_ros.utils import allocator

FAMILIES = ["spidermesh-large", "spidermesh-18", "spidermesh-50", "spidermesh-b4", "mmfanet"]

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


@pytest.mark.parametrize("size", [(480, 640), (720, 1280)])
def test_cuda_is_selected_and_each_result_matches_its_frame(size):
    on_gpu, eager = Segmenter.load(), Segmenter.load(backend="eager", device="cpu")
    assert (on_gpu.backend.device[:4], on_gpu.backend.precision) == ("cuda", "float16")
    frames = [
        render_frame(0, size)[:2],
        render_frame(9, size)[:2],
        (None, render_frame(20, size).thermal),
    ]
    # Results are read after all frames have run, to detect aliasing of the CUDA graph's buffers.
    for result, frame in zip([on_gpu(*frame) for frame in frames], frames, strict=True):
        expected = eager(*frame)
        assert (result.labels == expected.labels).mean() >= 0.995
        for name in ("confidence", "demand_rgb", "demand_thermal"):
            assert np.abs(getattr(result, name).astype(int) - getattr(expected, name)).mean() < 2


@pytest.mark.parametrize("size", [(240, 320), (1080, 1920)])
def test_captured_stages_match_numpy_as_dtypes_and_cameras_change(size, tmp_path):
    path = device_checks.write_partial_registration(tmp_path / "registration.yaml", size)
    on_gpu, reference = (
        Segmenter.load(backend="torch", device=device, registration=path)
        for device in ("cuda", "cpu")
    )
    for dtype, class_ids in ("uint8", [9, 10]), ("uint16", [1]), ("float32", [9]):
        pairs = [device_checks.render_raw_pair(i, size, dtype, True) for i in (0, 9, 20)]
        frames = [*pairs, *((None, thermal) for _, thermal in pairs)]
        for result, frame in zip([on_gpu(*frame) for frame in frames], frames, strict=True):
            agreement, errors = device_checks.compare_results(result, reference(*frame), class_ids)
            assert agreement >= 0.995
            assert errors.mean((1, 2)).max() < 2


@pytest.mark.slow
def test_compiled_network_matches_the_default():
    compiled, default = Segmenter.load(compile=True), Segmenter.load()
    for frame in (render_frame(0)[:2], render_frame(9)[:2], (render_frame(20).rgb, None)):
        assert (compiled(*frame).labels == default(*frame).labels).mean() >= 0.995


@pytest.mark.parametrize("name", FAMILIES)
def test_cuda_graph_matches_eager_for_every_architecture_family(name, tmp_path):
    write_random_model(tmp_path / "model.safetensors", name)
    fast, eager = (
        Segmenter.load(tmp_path / "model.safetensors", b, "cuda") for b in ("torch", "eager")
    )
    for frame in (render_frame(0)[:2], render_frame(9)[:2]):
        # Random weights give many nearly equal logits, whose order float16 may change.
        assert (fast(*frame).labels == eager(*frame).labels).mean() >= 0.95


def test_float16_overflow_falls_back_to_float32(tmp_path, capfd):
    file = ModelFile.open(DEFAULT_MODEL)
    state = load_network(file).state_dict()
    for key in ("classifier.weight", "classifier.bias"):
        state[key] *= 1e5
    save_model(tmp_path / "scaled.safetensors", file.spec, state)
    overflowing, eager = (
        Segmenter.load(tmp_path / "scaled.safetensors"),
        Segmenter.load(backend="eager"),
    )
    assert (
        overflowing(*render_frame()[:2]).labels == eager(*render_frame()[:2]).labels
    ).mean() >= 0.995
    assert overflowing.backend.precision == "float32"
    assert "overflows float16" in capfd.readouterr().err


def test_bench_runs_on_the_gpu(cli, tmp_path):
    cli("bench", "--device=cuda", "--rounds=1", "--out", tmp_path / "bench.json")
    eager, fast = json.loads((tmp_path / "bench.json").read_text())["contenders"]
    assert (eager["backend"], fast["backend"]) == ("eager", "torch")
    assert fast["same_labels"] >= 0.995
    assert fast["gpu_peak_mb"] > 0


def test_inference_continues_while_another_model_loads():
    segmenter = Segmenter.load()
    expected = segmenter(*render_frame()[:2]).labels
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(Segmenter.load, "mmfanet-camvid")
        while not future.done():
            np.testing.assert_array_equal(segmenter(*render_frame()[:2]).labels, expected)
    assert future.result()(render_frame().rgb).labels.any()


def test_deleted_model_releases_gpu_memory():
    segmenter = Segmenter.load("mmfanet-camvid")
    reserved_bytes = torch.cuda.memory_reserved()
    del segmenter
    allocator.release_memory()
    assert torch.cuda.memory_reserved() < reserved_bytes
