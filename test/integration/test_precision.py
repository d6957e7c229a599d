"""16-bit and INT8 inference, and the thread limit."""

import json
import subprocess
import sys
from functools import reduce
from operator import getitem

import numpy as np
import pytest
import torch

from devtools.samples import SMALL, render_frame
from spidermesh_ros import DEFAULT_MODEL, Segmenter
from spidermesh_ros.errors import UserError
from spidermesh_ros.inference.backends.openvino_backend import get_16_bit_precisions
from spidermesh_ros.inference.optimization.quantization import Int8Conv
from spidermesh_ros.models.model_file import ModelFile, list_bundled_models
from spidermesh_ros.models.network_io import load_network, save_model


def test_auto_selects_16_bits_or_else_int8_for_the_default_model(segmenter):
    assert segmenter.backend.precision == [*get_16_bit_precisions(), "int8"][0]
    frame, eager = render_frame(5)[:2], Segmenter.load(backend="eager", device="cpu")
    assert (segmenter(*frame).labels == eager(*frame).labels).mean() > 0.99


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "keys", "max_loss"),
    [("msrs", ["miou"], 0.3), ("m3fd", ["boxes", "person", "found"], 2)],
)
def test_int8_loss_of_the_default_model_is_within_limits(
    data, keys, max_loss, shared, cli, tmp_path
):
    def compute_score(precision):
        options = "--split=val", "--no-signal-loss", "--device=cpu", f"--precision={precision}"
        cli("eval", shared / "data" / data, *options, "--out", tmp_path)
        return reduce(getitem, keys, json.loads((tmp_path / "metrics.json").read_text()))

    assert compute_score("float32") - compute_score("int8") <= max_loss


@pytest.mark.slow
def test_auto_keeps_float32_for_a_model_whose_labels_would_change(tmp_path):
    file = ModelFile.open(DEFAULT_MODEL)
    state = load_network(file).state_dict()
    state["classifier.bias"] += 5000  # preserves the softmax, but exceeds 16-bit precision
    save_model(path := tmp_path / "offset.safetensors", file.spec, state)
    raw = {"fixed_range": (27_000, 31_000)}
    for _ in ("converted", "from the cache"):
        loaded = Segmenter.load(path, device="cpu", input_size=SMALL, thermal=raw)
        assert loaded.backend.precision == "float32"


@pytest.mark.slow
# test_large_model.py covers the large model, which needs DINOv2.
@pytest.mark.parametrize(
    "model", sorted(list_bundled_models().keys() - {"spidermesh-street-large"})
)
def test_bundled_models_run_in_int8_without_data(model):
    int8 = Segmenter.load(model, precision="int8")
    reference = Segmenter.load(model, "torch", "cpu")
    assert int8.backend.precision == "int8"
    for frame in (render_frame(5)[:2], (render_frame(5).rgb, None)):
        assert 0.97 < (int8(*frame).labels == reference(*frame).labels).mean() < 1


@pytest.mark.parametrize("groups", [1, 8])
@torch.no_grad()
def test_int8_preserves_a_low_magnitude_channel(groups):
    torch.manual_seed(0)
    scales = torch.logspace(0, -1.7, 8).view(1, 8, 1, 1)
    x, conv = torch.rand(1, 8, 20, 20) * scales, torch.nn.Conv2d(8, 8, 3, groups=groups)
    conv.weight /= scales.transpose(0, 1) if groups > 1 else scales
    expected, values = conv(x), x[0].flatten(1)
    int8 = Int8Conv(conv, torch.stack([values.amin(1), values.amax(1), values.mean(1)]))
    assert (int8(x) - expected).std() < 0.03 * expected.std()


@torch.no_grad()
def test_int8_weights_cannot_saturate_a_cpu_without_vnni():
    torch.manual_seed(0)
    activations = torch.tensor([[0.0], [1.0], [0.5]]).expand(3, 8)
    int8 = Int8Conv(torch.nn.Conv2d(8, 8, 3), activations)
    for _ in ("unsigned", "signed"):
        integer_weights = (int8.conv.weight / int8.step.view(-1, 1, 1, 1)).round()
        assert 2**14 < 2 * 255 * integer_weights.abs().max() < 2**15  # vpmaddubsw sums two products
        int8.use_signed_inputs()


def test_torch_runs_in_the_requested_precision():
    reduced, reference = (
        Segmenter.load(backend="torch", device="cpu", input_size=SMALL, precision=precision)
        for precision in ("bfloat16", "auto")
    )
    assert (reduced.backend.precision, reference.backend.precision) == ("bfloat16", "float32")
    frame = render_frame()[:2]
    assert 0.97 < np.mean(reduced(*frame).labels == reference(*frame).labels) < 1


def test_unsupported_options_raise_specific_errors(rgb_model):
    cases = {
        "bfloat16": {"precision": "bf16"},
        "needs backend 'openvino' or": {"precision": "int8", "backend": "torch"},
        "float32 only": {"precision": "float16", "backend": "eager"},
        "export --int8": {"precision": "int8", "model": rgb_model},
        "threads must be a count": {"threads": -1},
    }
    for unsupported in {"bfloat16", "float16"} - {*get_16_bit_precisions()}:
        cases[f"this CPU has no {unsupported}"] = {"precision": unsupported, "backend": "openvino"}
    for message, arguments in cases.items():
        with pytest.raises(UserError, match=message):
            Segmenter.load(**arguments)


THREAD_LIMIT_SCRIPT = """
import cv2, sys, torch
from spidermesh_ros import Segmenter
from spidermesh_ros.utils.parallel import get_parallel_frame_count
get_counts = lambda: (cv2.getNumThreads(), torch.get_num_threads(), get_parallel_frame_count())
before = get_counts()
Segmenter.load(sys.argv[1], "torch", "cpu", threads=1)
assert get_counts() == (1, 1, 1)
Segmenter.load(sys.argv[1], "torch", "cpu")
assert get_counts() == before
backend = Segmenter.load(sys.argv[1], "openvino", input_size=(96, 128), threads=1).backend
assert backend._idle.get().get_compiled_model().get_property("INFERENCE_NUM_THREADS") == 1
"""


@pytest.mark.slow
def test_thread_limit_applies_to_every_library_until_reset(rgb_model, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    subprocess.run([sys.executable, "-c", THREAD_LIMIT_SCRIPT, rgb_model], check=True)
