"""Compatibility with files that releases wrote. scripts/release_samples.py made the archives."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from devtools.samples import SAMPLE_TRAIN_COMMAND
from spidermesh_ros import Segmenter
from spidermesh_ros.media.images import read_image
from spidermesh_ros.models.model_file import FOLDED_CLASSES, FORMAT, ModelFile

ARCHIVES = sorted((Path(__file__).parents[1] / "released").glob("*.tar.xz"))


@pytest.fixture(autouse=True, params=ARCHIVES, ids=lambda path: path.name)
def _extracted_archive(request, tmp_path, monkeypatch):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("model", ["model.safetensors", "model.onnx"])
def test_released_model_export_and_registration_reproduce_results(model):
    backend = "openvino" if model.endswith("onnx") else "torch"
    segmenter = Segmenter.load(model, backend, "cpu", registration="registration.yaml")
    result = segmenter(read_image(Path("rgb.png")), read_image(Path("thermal.png")))
    confidence = read_image(Path("predicted/confidence/rgb.png"))
    assert np.ptp(confidence) > 4  # so that no constant image is within the tolerance
    np.testing.assert_allclose(result.confidence.astype(int), confidence, atol=2)
    assert (result.labels == read_image(Path("predicted/labels/rgb.png"))).mean() > 0.999


def test_interrupted_run_resumes(cli):
    step = torch.load("interrupted/checkpoint.pt")["position"]["step"]
    Path("model.safetensors").rename("start.safetensors")
    output = cli(*SAMPLE_TRAIN_COMMAND.split(), "out=interrupted")
    assert f"Resuming at step {step}" in output
    assert ModelFile.open("interrupted/model.safetensors").spec.training["step"] == 6 > step


def test_run_with_removed_augment_key_resumes_with_one_warning(cli, caplog):
    path = Path("interrupted/recipe.yaml")
    path.write_text(path.read_text().replace("thermal_blur: 0.0", "thermal_blur: 0.15"))
    Path("model.safetensors").rename("start.safetensors")
    assert "Resuming at step" in cli("train", path, "data=data", "out=interrupted")
    assert caplog.text.count("ignoring augment.thermal_blur=0.15") == 1


def test_extracted_dataset_keeps_names_and_labels(cli):
    def read_files():
        return {path: path.read_bytes() for path in Path("data").glob("*/[rl]*/*")}

    before = read_files()
    options = ["--registration=registration.yaml", "--all", "--prelabel", "--out=data"]
    assert "10 pairs" in cli("bag", "extract", "drive", *options)
    assert read_files() == before
    assert len(json.loads(Path("data/manifest.json").read_text())["sources"]) == 1
    assert "on 2 val frames" in cli("eval", "data", "--no-signal-loss", "--out=scores")


def test_run_from_bundled_model_resumes_with_its_own_network_and_weights(cli):
    path = Path("interrupted/recipe.yaml")
    path.write_text(path.read_text().replace("start.safetensors", "spidermesh-lite-mfnet"))
    assert "Resuming at step" in cli("train", path, "data=data", "out=interrupted")
    resumed, expected = (f"{prefix}model.safetensors" for prefix in ("interrupted/", ""))
    spec, expected_spec = ModelFile.open(resumed).spec, ModelFile.open(expected).spec
    assert (spec.architecture, spec.format) == (expected_spec.architecture, FORMAT)
    assert spec.options.get(FOLDED_CLASSES) == expected_spec.options.get(FOLDED_CLASSES)
    assert spec.training["step"] == 6
    key = "rgb_encoder.stages.0.0.weight"
    torch.testing.assert_close(load_file(resumed)[key], load_file(expected)[key], atol=0.01, rtol=0)
    # The checkpoint now has the current format, which includes the model spec.
    assert "Resuming at step 6" in cli("train", path, "data=data", "out=interrupted")
