"""Feature distillation: its targets, its loss and a training run."""

import shutil
from functools import partial

import numpy as np
import pytest
import torch
from batches import draw_batch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from spidermesh_ros import DEFAULT_MODEL
from spidermesh_ros.classes import NO_LABEL
from spidermesh_ros.models.model_file import ModelFile
from spidermesh_training.data.frame_cache import TeacherFeatures
from spidermesh_training.engine import distillation

# This teacher's features are the image itself, which shows where each target was sampled.
COLOR_TEACHER = TeacherFeatures(3, lambda rgb: rgb.transpose(2, 0, 1) + 1.0)


def create_examples(dataset, teacher, **augment):
    batch = draw_batch(dataset, 30, teacher=teacher, crop=[64, 96], flip=0.5, **augment)
    return [{key: batch[key][i] for key in ("rgb", "labels", "features")} for i in range(30)]


def sample_cell_centres(image):
    """Return the four pixels around the centre of each 16x16 cell."""
    return np.stack([image[row::16, column::16] for row in (7, 8) for column in (7, 8)])


@pytest.mark.parametrize("augment", [{}, {"paste": 1}])
def test_targets_follow_warp_and_exclude_pasted_pixels(dataset, augment):
    errors, masked_count = [], 0
    for example in create_examples(dataset, COLOR_TEACHER, **augment):
        valid = example["features"].any(0)
        expected = sample_cell_centres(example["rgb"]).mean(0)
        errors += [*np.abs(example["features"].transpose(1, 2, 0) - 1 - expected).mean(2)[valid]]
        masked_count += (~valid).sum()
    assert np.median(errors) < 1
    assert np.mean(errors) < 3  # cells on the border of a pasted object include part of it
    assert (masked_count > 0) == ("paste" in augment)


def test_targets_are_zero_outside_frame_and_for_uncached_frames(dataset):
    for example in create_examples(dataset, COLOR_TEACHER, scale=[0.4, 0.4]):
        valid, outside = (
            example["features"].any(0),
            sample_cell_centres(example["labels"]) == NO_LABEL,
        )
        assert valid[~outside.any(0)].all()
        assert not valid[outside.all(0)].any()
        assert 0 < valid.mean() < 1
    empty_teacher = TeacherFeatures(3, lambda rgb: None)
    assert not any(example["features"].any() for example in create_examples(dataset, empty_teacher))


def test_loss_is_cosine_distance_over_nonzero_targets():
    loss = distillation.FeatureDistillationLoss([1, 2], 2)
    loss.project.load_state_dict({"weight": torch.eye(2)[..., None, None], "bias": torch.zeros(2)})
    decoded = torch.tensor([1.0, 0])[None, :, None, None].expand(1, 2, 2, 6)
    targets = torch.tensor([[5.0, 0, 0], [0, 3, 0]])[None, :, None]
    assert loss([None, decoded], targets).item() == pytest.approx(0.5)
    assert loss([None, decoded], 0 * targets).item() == 0


@pytest.mark.slow
def test_run_reduces_feature_loss_and_deletes_feature_cache(
    dataset, cli, cli_error, tmp_path, monkeypatch
):
    run = tmp_path / "run"
    command = ["train", "finetune", f"data={dataset}", f"out={run}", "distill.features=1"]
    command += ["steps=10", "validations=1", "model.input_size=[64,96]", "augment.crop=[64,96]"]
    command += ["optimizer.rate=0.005", "optimizer.warmup_steps=0"]
    # Pretrained weights would need a download; random features are valid targets too.
    monkeypatch.setattr(distillation, "Backbone", partial(distillation.Backbone, pretrained=False))
    cli(*command)
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss/features")
    assert events[-1].value < 0.8 * events[0].value
    assert "imitation" in torch.load(run / "checkpoint.pt")["learner"]
    assert not (run / ".features").exists()

    assert "frozen" in cli_error("train", "add-classes", *command[2:])
    for directory in dataset.glob("*/rgb"):
        shutil.rmtree(directory)
    assert "needs RGB" in cli_error(*command, f"out={tmp_path}/thermal")


@pytest.mark.slow
def test_context_branch_is_trained_while_the_start_model_is_frozen(
    dataset, dinov2_weights, cli, cli_error, tmp_path
):
    command = ["train", "spidermesh-street-large", f"data={dataset}", f"out={tmp_path / 'run'}"]
    command += ["mix=null", "steps=2", "batch_size=2", "model.input_size=[96,128]"]
    command += ["augment.crop=[64,96]", "model.context_weights={person: 0.75}"]
    assert "needs a spidermesh-small" in cli_error(*command, "model.start_from=mmfanet-camvid")
    cli(*command)
    file = ModelFile.open(tmp_path / "run/model.safetensors")
    assert file.spec.architecture == "spidermesh-large"
    assert file.spec.training["model_labelled_by"] == [DEFAULT_MODEL]
    start, trained = (load_file(each.path) for each in (ModelFile.open(DEFAULT_MODEL), file))
    changed = {key for key in start if not torch.equal(start[key], trained[key])}
    assert changed == {"classifier.weight", "classifier.bias"}
    centred = start["classifier.bias"].float() - start["classifier.bias"].float().mean()
    expected = centred[1:3] * torch.tensor([0.5, 0.25])
    torch.testing.assert_close(trained["classifier.bias"][1:3], expected.half())
    assert trained["context_decoder.projection.1.running_mean"].any()
