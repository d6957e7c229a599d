"""`spidermesh-street-large`, and the DINOv2 weights that its model file does not contain."""

import os
import subprocess

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

from devtools.samples import (
    SMALL,
    SPIDERMESH,
    render_blank_wall,
    render_frame,
    write_classes,
    write_frame,
)
from spidermesh_ros import DEFAULT_MODEL, Segmenter
from spidermesh_ros.errors import UserError
from spidermesh_ros.models.dinov2 import STATE_PREFIX, WEIGHTS_VARIABLE, Dinov2
from spidermesh_ros.models.model_file import ModelFile
from spidermesh_ros.models.network_io import load_network, save_model
from spidermesh_ros.sensors.decoding import decode_raw
from spidermesh_training.data.layouts import open_dataset
from spidermesh_training.evaluation.scoring import score_labeller

LARGE_MODEL = "spidermesh-street-large"


def contains_dinov2(path):
    return any(key.startswith(STATE_PREFIX) for key in load_file(path))


def load_eager_reference():
    return Segmenter.load(LARGE_MODEL, "eager", "cpu", SMALL)


@torch.no_grad()
def test_dinov2_features_equal_timms_at_its_native_grid():
    torch.manual_seed(0)
    dinov2, image = Dinov2(pretrained=False), torch.randn(1, 3, 592, 592)
    del dinov2.vit.blocks[6:]  # the first output block is enough
    for module in dinov2.modules():
        if isinstance(module, timm.layers.LayerScale):
            module.gamma.fill_(1)  # the initial 1e-5 would hide errors inside the blocks
    resized = F.interpolate(image, (518, 518), mode="bilinear")
    expected = dinov2.vit.forward_intermediates(resized, [5], norm=True, intermediates_only=True)
    torch.testing.assert_close(dinov2(image), expected[0], atol=1e-4, rtol=0)


def test_invalid_weights_file_is_rejected(tmp_path, monkeypatch):
    (tmp_path / "text").write_text("<html>404</html>")
    save_file({"cls_token": torch.zeros(1, 1, 384)}, tmp_path / "other")
    messages = {
        "missing": f"{WEIGHTS_VARIABLE} is .*missing', which is not a file",
        "text": "text is not model.safetensors of huggingface.co/timm/vit_small",
        "other": "the checksum of its weights differs",
    }
    for name, message in messages.items():
        monkeypatch.setenv(WEIGHTS_VARIABLE, str(tmp_path / name))
        with pytest.raises(UserError, match=message):
            load_eager_reference()


@pytest.mark.slow
def test_failed_download_is_reported_in_one_line(tmp_path):
    write_frame(tmp_path, "frame", render_frame(0, SMALL))
    command = [*SPIDERMESH, "predict", tmp_path / "rgb", "--out", tmp_path / "out"]
    command += ["--model", LARGE_MODEL, "--backend", "torch"]
    environment = os.environ | {"HF_HOME": str(tmp_path / "empty"), WEIGHTS_VARIABLE: ""}
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (process.returncode, len(process.stderr.splitlines())) == (1, 1), process.stderr
    assert "cannot download DINOv2" in process.stderr
    assert WEIGHTS_VARIABLE in process.stderr


def test_modified_dinov2_weights_are_stored_in_the_model_file(dinov2_weights, tmp_path):
    file, path = ModelFile.open(LARGE_MODEL), tmp_path / "model.safetensors"
    state = load_network(file).state_dict()
    state[f"{STATE_PREFIX}norm.bias"] += 1
    save_model(path, file.spec, state)
    torch.testing.assert_close(load_network(ModelFile.open(path)).state_dict(), state)


@pytest.mark.slow
def test_node_publishes_the_labels_and_demand_maps_of_the_reference(dinov2_weights, harness):
    rgb, thermal, _ = render_frame(0, SMALL)
    received = {
        name: harness.subscribe_topic(f"spidermesh/{name}", keep=decode_raw)
        for name in ("labels", "demand/rgb")
    }
    harness.connect_cameras()
    harness.start_node(model=LARGE_MODEL, precision="float32")
    harness.repeat_until(
        lambda: harness.send_images({"rgb": rgb, "thermal": thermal}),
        until=lambda: all(len(images) > 2 for images in received.values()),
        period=0.5,
    )
    expected = load_eager_reference()(rgb, thermal)
    assert (received["labels"][-1] == expected.labels).mean() >= 0.999
    np.testing.assert_allclose(received["demand/rgb"][-1].astype(int), expected.demand_rgb, atol=1)


@pytest.mark.slow
def test_export_runs_without_the_dinov2_file(dinov2_weights, cli, tmp_path, monkeypatch):
    cli("export", LARGE_MODEL, "--input-size", *SMALL, "--out", tmp_path / "large.onnx")
    expected = load_eager_reference()(*render_frame(0, SMALL)[:2]).labels
    monkeypatch.setenv(WEIGHTS_VARIABLE, str(tmp_path / "missing"))
    labels = Segmenter.load(tmp_path / "large.onnx")(*render_frame(0, SMALL)[:2]).labels
    assert (labels == expected).mean() >= 0.999


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["finetune", "adapt"])
def test_training_keeps_dinov2_frozen_and_inherits_classes(recipe, dinov2_weights, cli, tmp_path):
    data_directory, frame = tmp_path / "data", render_frame(0, SMALL)
    write_classes(data_directory, ["background", "deer", "car"])
    labels = np.where(frame.labels == 1, 2, frame.labels == 2).astype(np.uint8)
    for name in ("first", "second"):
        write_frame(data_directory / "train", name, (frame.rgb, frame.thermal, labels))
    keys = [f"model.start_from={LARGE_MODEL}", "model.fixed_statistics=true", "holdout=0"]
    keys += ["optimizer.rate=1e-6"]  # so that the inherited classes can be compared
    keys += [f"model.input_size={list(SMALL)}", "augment.crop=null", "steps=2", "batch_size=2"]
    cli("train", recipe, f"data={data_directory}", f"out={tmp_path / 'run'}", *keys)

    path = tmp_path / "run/model.safetensors"
    assert not contains_dinov2(path)
    trained, start = load_file(path), load_file(ModelFile.open(LARGE_MODEL).weights_path)
    key = "context_decoder.projection.0.weight"
    assert not torch.equal(trained[key], start[key].float())
    segmenter = Segmenter.load(path, "torch", "cpu")
    assert segmenter(*frame[:2]).demand_rgb.shape == SMALL
    for key in ("classifier.weight", "context_classifier.weight"):
        car_row = trained[key][segmenter.classes.index("car")]
        torch.testing.assert_close(car_row, start[key][1].float(), atol=1e-4, rtol=0)


def test_bundled_file_is_small_and_has_the_default_classes():
    file = ModelFile.open(LARGE_MODEL)
    assert not contains_dinov2(file.path)
    assert file.path.stat().st_size < 10e6
    assert file.spec.classes == ModelFile.open(DEFAULT_MODEL).spec.classes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "precision", "min_agreement"),
    [("torch", "float32", 0.999), ("openvino", "float32", 0.999), ("openvino", "int8", 0.97)],
)
def test_back_ends_match_the_reference(backend, precision, min_agreement, dinov2_weights):
    segmenter = Segmenter.load(LARGE_MODEL, backend, "cpu", SMALL, precision=precision)
    images = render_frame(0, SMALL)[:2]
    expected = load_eager_reference()(*images).labels
    assert (segmenter(*images).labels == expected).mean() >= min_agreement


@pytest.mark.slow
def test_blank_wall_is_not_labelled_drivable(dinov2_weights):
    segmenter = Segmenter.load(LARGE_MODEL, "torch", "cpu")
    drivable_ids = [segmenter.classes.index(name) for name in ("road", "pavement")]
    for color in ((220, 220, 215), (40, 40, 45)):
        assert np.isin(segmenter(*render_blank_wall(color)).labels, drivable_ids).mean() < 0.01


@pytest.mark.slow
def test_person_precision_on_unseen_camera_exceeds_the_default(dinov2_weights, shared):
    dataset, people = open_dataset(shared / "data/llvip"), {}
    samples = dataset.get_samples("val")[::10]
    for name in (LARGE_MODEL, DEFAULT_MODEL):
        segmenter = Segmenter.load(name, "torch", "cpu")
        class_map = dataset.create_class_map(segmenter.classes)
        people[name] = score_labeller(segmenter, class_map, dataset, samples)["boxes"]["person"]
    assert people[LARGE_MODEL]["found"] > 85
    assert people[LARGE_MODEL]["inside"] > people[DEFAULT_MODEL]["inside"] + 5
