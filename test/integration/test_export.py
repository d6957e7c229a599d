"""ONNX exports in float32, float16 and INT8, on OpenVINO and on ONNX Runtime."""

import os
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from tensorrt_rules import find_tensorrt_violations

from devtools.samples import render_frame
from spidermesh_ros import DEFAULT_MODEL, Segmenter
from spidermesh_ros.cli.main import run_command
from spidermesh_ros.errors import UserError
from spidermesh_ros.inference.backends.onnxruntime_backend import (
    CPU,
    CUDA,
    TENSORRT,
    has_gpu_provider,
    select_providers,
)
from spidermesh_ros.media.images import read_image
from spidermesh_ros.models.model_file import ModelFile
from spidermesh_ros.models.network_io import load_network, save_model
from spidermesh_ros.utils.onnx_runtime import ort

RELEASES = sorted((Path(__file__).parents[1] / "released").glob("*.tar.xz"))
SIZE = 240, 320
RUNTIMES = "openvino", "onnxruntime"


@pytest.fixture(scope="module")
def export_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "lite.onnx"
    arguments = ["export", DEFAULT_MODEL, "--input-size", "240", "320", "--out", str(path)]
    assert run_command(arguments) == 0
    return path


@pytest.fixture(scope="module")
def eager():
    return Segmenter.load(backend="eager", device="cpu", input_size=SIZE)


def test_export_has_static_shapes_standard_operators_and_no_local_paths(export_path):
    model = onnx.load(export_path)
    shapes = {
        x.name: [d.dim_value for d in x.type.tensor_type.shape.dim] for x in model.graph.input
    }
    assert shapes == {"rgb": [1, 240, 320, 3], "thermal": [1, 240, 320]}
    assert not find_tensorrt_violations(model)
    assert b".py" not in b"".join(part.SerializeToString() for part in model.graph.node)
    assert b"site-packages" not in export_path.read_bytes()
    assert ModelFile.open(export_path).spec == ModelFile.open(DEFAULT_MODEL).spec.replace_fields(
        input_size=(240, 320)
    )


def test_tensorrt_rules_reject_unsigned_quantization():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18]>
        graph (float[4] x) => (float[4] y) <float scale = {1.0}, uint8 zero = {0}> {
            quantized = QuantizeLinear(x, scale, zero)
            y = DequantizeLinear(quantized, scale, zero)
        }""")
    expected = {"QuantizeLinear: UINT8 output", "DequantizeLinear: UINT8 input"}
    assert find_tensorrt_violations(model) == expected


@pytest.mark.parametrize("backend", RUNTIMES)
def test_export_agrees_with_eager_from_concurrent_threads(backend, export_path, eager):
    segmenter = Segmenter.load(export_path, backend, "cpu", throughput=True)
    assert (segmenter.backend.name, segmenter.backend.device) == (backend, "cpu")
    rgb, thermal, _ = render_frame(3, (241, 317))
    frames = [(rgb, thermal), (rgb, None), (None, thermal), render_frame(9, (360, 640))[:2]]
    with ThreadPoolExecutor(2) as executor:
        results = list(executor.map(lambda frame: segmenter(*frame), frames))
    for frame, result in zip(frames, results, strict=True):
        expected = eager(*frame)
        assert (result.labels == expected.labels).mean() >= 0.999
        for name in ("confidence", "demand_rgb", "demand_thermal"):
            assert np.abs(getattr(result, name).astype(int) - getattr(expected, name)).mean() < 0.5


def test_execution_providers_are_ordered_by_speed_and_match_the_device():
    available = [CPU, "AzureExecutionProvider", CUDA, TENSORRT]
    assert select_providers("auto", available) == [TENSORRT, CUDA, CPU]
    assert select_providers("cuda:1", available) == [TENSORRT, CUDA]
    assert select_providers("cpu", available) == select_providers("auto", [CPU]) == [CPU]
    with pytest.raises(UserError, match="onnxruntime-gpu"):
        select_providers("cuda", [CPU])


@pytest.mark.skipif(has_gpu_provider(), reason="needs the CPU build of ONNX Runtime")
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_provider_that_fails_to_load_is_skipped_with_a_warning(export_path, monkeypatch, caplog):
    monkeypatch.setattr(ort, "get_available_providers", lambda: [TENSORRT, CUDA, CPU])
    assert Segmenter.load(export_path, "onnxruntime").backend.device == "cpu"
    assert [message.split()[0] for message in caplog.messages] == [TENSORRT, CUDA]
    with pytest.raises(UserError, match=f"{CUDA} cannot run"):
        Segmenter.load(export_path, device="cuda")


@pytest.mark.parametrize("backend", RUNTIMES)
def test_export_runs_in_the_node_with_only_its_runtime(backend, export_path, harness):
    labels = harness.subscribe_topic("spidermesh/labels")
    harness.connect_cameras()
    harness.start_node(base={}, model=export_path, backend=backend, device="cpu")
    harness.play_frames(until=lambda: labels)
    with open(f"/proc/{harness.process.pid}/maps") as maps:  # noqa: PTH123
        memory_maps = maps.read()
    assert [name for name in (*RUNTIMES, "libtorch") if name in memory_maps] == [backend]
    assert f"{backend} on cpu, in float32" in harness.log


ROBOT_SCRIPT = """
import sys
for name in ("torch", "timm", "openvino", "onnx", "scipy", "huggingface_hub", "jinja2"):
    sys.modules[name] = None
import spidermesh_ros.ros.node
from spidermesh_ros.cli.main import run_command
images, *models = sys.argv[1:]
print([run_command(["predict", images, "--model", model, "--out=out"]) for model in models])
"""


def test_robot_installation_runs_exports_only_and_writes_no_telemetry(
    export_path, dataset, tmp_path
):
    (home := tmp_path / "home").mkdir()
    unset = "CI", "ORT_DISABLE_TELEMETRY", "XDG_CACHE_HOME"
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    process = subprocess.run(
        [sys.executable, "-c", ROBOT_SCRIPT, dataset / "val/rgb", export_path, DEFAULT_MODEL],
        capture_output=True,
        text=True,
        cwd=tmp_path,
        env=environment | {"HOME": str(home)},
    )
    assert process.stdout.endswith("[0, 1]\n"), process.stderr
    assert "needs torch, which is not installed; run `spidermesh export`" in process.stderr
    assert not any(home.iterdir())  # ONNX Runtime's telemetry would store a device identifier


@pytest.mark.parametrize("backend", RUNTIMES)
def test_export_with_a_damaged_graph_raises_a_user_error(backend, export_path, tmp_path):
    model = onnx.load(export_path)
    model.graph.node[5].op_type = "Damaged"
    onnx.save(model, path := tmp_path / "damaged.onnx")
    with pytest.raises(UserError, match=r"damaged\.onnx"):
        Segmenter.load(path, backend, "cpu")


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_released_export_runs_on_onnx_runtime(release, tmp_path):
    with tarfile.open(release) as archive:
        archive.extractall(tmp_path, filter="data")
    registration = tmp_path / "registration.yaml"
    segmenter = Segmenter.load(tmp_path / "model.onnx", "onnxruntime", registration=registration)
    labels = segmenter(*(read_image(tmp_path / f"{n}.png") for n in ("rgb", "thermal"))).labels
    assert (labels == read_image(tmp_path / "predicted/labels/rgb.png")).mean() > 0.999


@pytest.mark.slow
@pytest.mark.parametrize("model", [DEFAULT_MODEL, "mmfanet-camvid"])
def test_float16_export_suits_tensorrt_and_keeps_the_labels(model, cli, tmp_path):
    cli("export", model, "--float16", "--input-size", *SIZE, "--out", path := tmp_path / "16.onnx")
    exported = onnx.load(path)
    assert not find_tensorrt_violations(exported)
    assert {x.data_type for x in exported.graph.initializer} == {
        TensorProto.FLOAT16,
        TensorProto.INT64,
    }
    frame = render_frame(7)[:2]
    expected = Segmenter.load(model, "eager", "cpu", SIZE)(*frame).labels
    for backend in RUNTIMES:
        assert (Segmenter.load(path, backend)(*frame).labels == expected).mean() > 0.995


def test_model_that_overflows_float16_is_not_exported(cli_error, tmp_path):
    file = ModelFile.open(DEFAULT_MODEL)
    state = load_network(file).state_dict()
    state["classifier.bias"] += 70_000
    save_model(path := tmp_path / "offset.safetensors", file.spec, state)
    options = "--float16", "--input-size", 96, 128, "--out", tmp_path / "16.onnx"
    assert "too large for float16" in cli_error("export", path, *options)
    assert list(tmp_path.iterdir()) == [path]


def test_unsupported_uses_of_an_export_raise_specific_errors(export_path, cli_error, tmp_path):
    with pytest.raises(UserError, match="fixed at 240 by 320"):
        Segmenter.load(export_path, input_size=(480, 640))
    for backend in RUNTIMES:
        with pytest.raises(UserError, match="exported in float32"):
            Segmenter.load(export_path, backend, precision="int8")
    with pytest.raises(UserError, match="needs backend 'openvino' or"):
        Segmenter.load(export_path, "eager")
    assert "is an export" in cli_error("export", export_path, "--out", tmp_path / "again.onnx")
    assert ".onnx" in cli_error("export", DEFAULT_MODEL, "--out", tmp_path / "model.bin")
    options = "--float16", "--int8", tmp_path, "--out", tmp_path / "both.onnx"
    assert "mutually exclusive" in cli_error("export", DEFAULT_MODEL, *options)
    (tmp_path / "cut.onnx").write_bytes(export_path.read_bytes()[:9999])
    assert "damaged" in cli_error("bench", tmp_path / "cut.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["cut.onnx"]


NETWORK_AUDIT_SCRIPT = """
import sys
sys.addaudithook(lambda event, _: event.startswith(("socket.connect", "socket.getaddr", "urllib"))
                 and print("network", event))
from spidermesh_ros.cli.main import run_command
print(run_command(sys.argv[1:]))
"""


@pytest.mark.slow
def test_int8_export_is_scored_on_val_and_sends_no_telemetry(dataset, eager, tmp_path, monkeypatch):
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    path = tmp_path / "int8.onnx"
    options = ["--int8", dataset, "--max-loss=20", "--input-size", "240", "320", "--out", path]
    command = [sys.executable, "-c", NETWORK_AUDIT_SCRIPT, "export", DEFAULT_MODEL, *options]
    output = subprocess.check_output(command, text=True)
    assert output.endswith("\n0\n")
    assert "val mIoU" in output
    assert "network" not in output
    assert not (tmp_path / "home/intel").exists()
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(path).graph.node}
    assert not find_tensorrt_violations(onnx.load(path))
    frame = render_frame(3)[:2]
    for backend in RUNTIMES:
        assert (Segmenter.load(path, backend)(*frame).labels == eager(*frame).labels).mean() > 0.98
