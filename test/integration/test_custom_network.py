"""A network that is defined outside the package: the example of docs/custom-networks.md."""

import json
import os
import re
import sys
from pathlib import Path

import pytest
import torch

from devtools.samples import SMALL, render_frame
from spidermesh_ros import Segmenter
from spidermesh_ros.classes import MFNET
from spidermesh_ros.errors import UserError
from spidermesh_ros.models.factories import (
    ALLOWLIST_VARIABLE,
    ENTRY_POINT_GROUP,
    compute_factory_checksum,
)
from spidermesh_ros.models.model_file import ModelFile
from spidermesh_ros.models.network_io import create_spec, load_network, save_model
from spidermesh_ros.models.registry import create_network

FACTORY = "my_networks:EarlyFusion"
MANUAL = Path(__file__).parents[2] / "docs/custom-networks.md"
RGB_NETWORK = """
class RgbNetwork(nn.Module):
    def __init__(self, class_count, extra_count=0):
        super().__init__()
        self.head = nn.Conv2d(3, class_count + extra_count, 1)
        self.register_buffer("gain", torch.tensor(2.0), persistent=False)

    def forward(self, x, labels=None):
        return {"out": self.head(x) * self.gain}
"""


@pytest.fixture(autouse=True)
def _user_module(tmp_path, monkeypatch):
    example = re.search(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    (tmp_path / "my_networks.py").write_text(example + RGB_NETWORK)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv(ALLOWLIST_VARIABLE, "")
    yield
    sys.modules.pop("my_networks", None)


@pytest.mark.slow
def test_custom_network_goes_from_train_to_the_node(cli, dataset, tmp_path, harness):
    model, export = tmp_path / "run/model.safetensors", tmp_path / "early.onnx"
    changes = f"model.architecture={FACTORY} model.options.width=16 model.input_size=[96,128]"
    changes += " steps=3 batch_size=2 validations=1"
    cli("train", "finetune", f"data={dataset}", f"out={model.parent}", *changes.split())
    assert "mIoU" in cli("eval", dataset, "--model", model, "--out", tmp_path / "eval")
    cli("eval", dataset, "--split=train", "--model", model, "--out", tmp_path / "eval")
    metrics = json.loads((tmp_path / "eval/metrics.json").read_text())
    assert len(metrics["trained_on"]["data"]) == metrics["frames"]
    assert "of labels equal" in cli("export", model, "--out", export)
    labels = harness.subscribe_topic("spidermesh/labels")
    harness.connect_cameras()
    harness.start_node(model=model)
    harness.play_frames(until=lambda: labels and harness.report["message"] == "fused")
    assert max(labels[0].data) < len(MFNET)

    rgb, thermal, _ = render_frame(0, SMALL)
    expected = Segmenter.load(model, "eager", "cpu")(rgb, thermal).labels
    os.environ[ALLOWLIST_VARIABLE] = ""
    assert (
        Segmenter.load(export, precision="float32")(rgb, thermal).labels == expected
    ).mean() > 0.99
    with pytest.raises(UserError, match=ALLOWLIST_VARIABLE):
        Segmenter.load(model)


def test_model_file_imports_only_an_allowed_or_installed_factory(tmp_path):
    spec = create_spec(FACTORY, MFNET, {"width": "8"})
    assert (spec.options, spec.heads, bool(spec.thermal)) == ({"width": 8}, ("main",), True)
    network = create_network(FACTORY, len(MFNET), spec.options)
    save_model(path := tmp_path / "model.safetensors", spec, network.state_dict())
    os.environ[ALLOWLIST_VARIABLE] = ""
    del sys.modules["my_networks"]
    with pytest.raises(UserError, match=f"{ALLOWLIST_VARIABLE}={FACTORY}"):
        load_network(ModelFile.open(path))
    assert "my_networks" not in sys.modules

    (distribution := tmp_path / "mine-1.0.dist-info").mkdir()
    (distribution / "METADATA").write_text("Name: mine\nVersion: 1.0\n")
    (distribution / "entry_points.txt").write_text(f"[{ENTRY_POINT_GROUP}]\nearly = {FACTORY}\n")
    torch.testing.assert_close(
        load_network(ModelFile.open(path)).state_dict(), network.state_dict()
    )
    assert create_spec("early", MFNET).architecture == FACTORY
    checksum = compute_factory_checksum(FACTORY)
    (tmp_path / "my_networks.py").write_text("")
    assert compute_factory_checksum(FACTORY) != checksum


def test_checkpoint_of_custom_rgb_network_is_imported(cli, tmp_path):
    from my_networks import RgbNetwork

    module, model = RgbNetwork(len(MFNET)), tmp_path / "model.safetensors"
    torch.save({"model": module.state_dict()}, tmp_path / "last.pt")
    options = "--architecture=my_networks:RgbNetwork", "--classes=mfnet", "--mean=0", "--std=1"
    cli("import", tmp_path / "last.pt", *options, "--input-size", *SMALL, "--out", model)
    rgb = render_frame(0, SMALL).rgb
    expected = module(torch.tensor(rgb).permute(2, 0, 1)[None] / 255)["out"][0].argmax(0)
    segmenter = Segmenter.load(model, "eager", "cpu")
    assert not segmenter.uses_thermal
    assert (segmenter(rgb).labels == expected.numpy()).mean() > 0.999


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("my_network:EarlyFusion", {}, "No module named 'my_network'"),
        ("my_networks:Early", {}, "has no function 'Early'"),
        ("my_networks.py:EarlyFusion", {}, "package.module:factory"),
        (FACTORY, {"depth": 2}, "unexpected keyword argument 'depth'"),
        ("my_networks:RgbNetwork", {"extra_count": 1}, r"Nx9xHxW, not \(1, 10, 8, 8\)"),
    ],
)
def test_invalid_factory_names_the_cause(name, options, message):
    os.environ[ALLOWLIST_VARIABLE] = name
    with pytest.raises(UserError, match=message):
        create_network(name, len(MFNET), options)(torch.zeros(1, 3, 8, 8))
