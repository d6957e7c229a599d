"""The training step: its objective, the optimizers and the EMA."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from batches import CPU, create_crops, load_test_recipe
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from spidermesh_ros import DEFAULT_MODEL
from spidermesh_ros.classes import MFNET
from spidermesh_ros.models.model_file import ModelFile
from spidermesh_ros.models.network import Network, Prediction
from spidermesh_ros.models.network_io import create_spec, load_network
from spidermesh_training.data.batch_augment import BatchAugmenter
from spidermesh_training.data.labels import LabelSets
from spidermesh_training.engine.distributed import start_accelerator
from spidermesh_training.engine.objective import Objective
from spidermesh_training.engine.optimizers import orthogonalize_matrices
from spidermesh_training.engine.teacher import Teacher
from spidermesh_training.engine.trainer import Trainer, synchronize_batch_norms

STUB_SPEC = create_spec("spidermesh-18", MFNET[:3])  # its inputs range from 0 to 1
LITE_SPEC = ModelFile.open("spidermesh-lite-mfnet").spec


class TwoHeadStub(Network):
    """The main head predicts class 1 for bright RGB; the auxiliary head always predicts class 2."""

    align_corners = False

    def predict_coarse(self, rgb, thermal):
        zero = torch.zeros_like(thermal)
        return Prediction(
            torch.cat([zero + 1, 5 * rgb[:, :1], zero], 1), torch.cat([zero, zero, zero + 3], 1)
        )


def test_mutual_loss_uses_other_heads_weak_view_pseudo_labels():
    dark, bright = (torch.full((1, 4, 4, 3), level, dtype=torch.uint8) for level in (0, 255))
    batch = {"rgb": dark, "weak_rgb": bright, "in_frame": bright[..., 0] > 0}
    batch |= dict.fromkeys(("thermal", "weak_thermal", "strong_thermal", "labels"), dark[..., 0])
    batch |= {"strong_rgb": bright, "patch": batch["in_frame"]}
    objective = Objective(
        TwoHeadStub(), STUB_SPEC, load_test_recipe("spidermesh-mfnet-semi"), np.ones(3)
    )
    main = F.cross_entropy(torch.tensor([1.0, 0, 0]), torch.tensor(2))
    auxiliary = F.cross_entropy(torch.tensor([0.0, 0, 3]), torch.tensor(1))
    torch.testing.assert_close(objective(batch)["mutual"], main + auxiliary)
    # For dark RGB the main head predicts background, which adds no loss.
    torch.testing.assert_close(objective(batch | {"weak_rgb": dark})["mutual"], main)


def test_ema_pseudo_labels_are_thresholded_and_follow_cutmix():
    # The teacher is confident of class 1 in frame 0. In frame 1, class 0 has a probability of 0.58.
    weak = torch.tensor([255, 0], dtype=torch.uint8).view(2, 1, 1, 1).expand(2, 4, 4, 3)
    patch = torch.zeros(2, 4, 4, dtype=torch.bool)
    patch[0, :1] = patch[1, :3] = True
    batch = {"rgb": weak, "weak_rgb": weak, "strong_rgb": weak // 5, "patch": patch}
    batch |= dict.fromkeys(("thermal", "weak_thermal", "strong_thermal"), weak[..., 0])
    batch |= {"labels": 0 * weak[..., 0], "in_frame": torch.ones_like(patch)}
    settings, network = load_test_recipe("spidermesh-mfnet"), TwoHeadStub()
    objective = Objective(network, STUB_SPEC, settings, np.ones(3), ema_network=network)
    dimmed = F.cross_entropy(torch.tensor([1.0, 1, 0]), torch.tensor(1))
    torch.testing.assert_close(objective(batch)["unlabelled"], dimmed)


@pytest.mark.parametrize("stride", [2, 3, 4])
def test_strided_loss_is_invariant_to_180_degree_rotation(stride):
    rng = torch.Generator().manual_seed(0)
    rgb = torch.randint(256, (1, 12, 12, 3), generator=rng, dtype=torch.uint8).repeat(2, 1, 1, 1)
    batch = {"rgb": rgb, "thermal": rgb[..., 1], "labels": rgb[..., 0] // 128}
    rotated = {key: images.flip(1, 2) for key, images in batch.items()}
    settings = load_test_recipe("spidermesh-mfnet", f"loss.stride={stride}")
    objective = Objective(TwoHeadStub(), STUB_SPEC, settings, np.ones(3))
    torch.testing.assert_close(objective(rotated)["main"], objective(batch)["main"])


def load_bundled_network():
    return load_network(ModelFile.open("spidermesh-lite-mfnet"))


@torch.no_grad()
def test_sync_batch_norm_conversion_preserves_logits():
    inputs = torch.rand(1, 4, 64, 96).split(3, dim=1)
    synchronized = synchronize_batch_norms(load_bundled_network()).eval()
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in synchronized.modules())
    torch.testing.assert_close(synchronized(*inputs).logits, load_bundled_network()(*inputs).logits)


def create_trainer(network, *changes, unlabelled=()):
    settings, sets = load_test_recipe("finetune", *changes), LabelSets(9)
    frames = SimpleNamespace(
        class_pixels=np.ones(sets.class_count),
        label_sets=sets,
        unlabelled=unlabelled,
        cameras=(True, True),
    )
    return Trainer(network, LITE_SPEC, settings, frames, start_accelerator(settings))


@pytest.mark.parametrize("teacher", ["auto", "other_head"])
def test_semi_supervised_step_gives_all_weights_gradients(teacher):
    network, crops = load_bundled_network(), create_crops()
    crops |= {f"unlabelled_{key}": crops[key] for key in ("images", "in_frame")}
    trainer = create_trainer(network, f"semi.teacher={teacher}", unlabelled=[None])
    terms = trainer.run_step(crops, 1e-3, 0)
    assert ("mutual" if teacher == "other_head" else "unlabelled") in terms
    assert [name for name, weight in network.named_parameters() if weight.grad is None] == []


@pytest.mark.slow
def test_street_step_traces_as_one_graph():
    """A graph break would synchronize the host, which a CUDA graph cannot capture either."""
    spec = ModelFile.open(DEFAULT_MODEL).spec
    recipe = load_test_recipe("spidermesh-street-distill", f"distill.model={DEFAULT_MODEL}")
    network, sets = load_network(ModelFile.open(DEFAULT_MODEL)).train(), LabelSets(14)
    teacher = Teacher(recipe.distill, spec, sets, CPU)
    augmenter = BatchAugmenter(spec, recipe, sets)
    objective = Objective(network, spec, recipe, np.ones(14), sets, teacher=teacher)

    @torch.compile(fullgraph=True, backend="eager", dynamic=False)
    def compute_terms(crops):
        batch = augmenter(crops)
        return batch, objective(batch)

    batch, terms = compute_terms(create_crops())
    assert terms.keys() == {"main", "auxiliary", "teacher", "demand"}
    sum(terms.values()).backward()
    assert all(weight.grad.isfinite().all() for weight in network.parameters())
    torch.testing.assert_close(terms, objective(batch))


class HostReadDetector(TorchDispatchMode):
    """Records the operations that would wait for a GPU, because they return values to the host."""

    def __init__(self):
        super().__init__()
        self.operations = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*function.tags}:
            self.operations.add(function.__name__)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", ["adamw", "sgd", "muon"])
def test_step_reads_no_value_on_the_host(name, monkeypatch):
    trainer = create_trainer(load_bundled_network(), f"optimizer.name={name}")
    # This selects the GPU's variant of the conditional effects.
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    crops = create_crops()
    trainer.run_step(crops, 1e-3, 0)
    with HostReadDetector() as detector:
        trainer.run_step(crops, 1e-3, 1)
    assert detector.operations <= {"index.Tensor"}  # tagged for boolean indices; these are integers


@pytest.mark.parametrize("name", ["adamw", "sgd", "muon"])
def test_overflowing_batch_is_skipped_and_training_continues(name):
    network = load_bundled_network()
    trainer = create_trainer(network, "optimizer.average=0", f"optimizer.name={name}")
    before = copy.deepcopy(trainer.get_deployed_weights())
    with network.fusions[1].register_forward_pre_hook(lambda _, x: (x[0] * torch.inf, x[1])):
        assert not trainer.run_step(create_crops(), 1e-3, 0)["main"].isfinite()
    torch.testing.assert_close(trainer.get_deployed_weights(), before, rtol=0, atol=0)
    assert trainer.run_step(create_crops(), 1e-3, 1)["main"].isfinite()
    assert trainer.is_finite()
    assert not torch.equal(network.classifier.weight, before["classifier.weight"])


def test_gradient_norm_limits_the_sgd_update():
    before = copy.deepcopy(network := load_bundled_network())
    changes = ["optimizer={name: sgd, weight_decay: 0, max_gradient_norm: 0.25}"]
    create_trainer(network, *changes).run_step(create_crops(), 1, 0)
    old, new = (torch.cat([w.flatten() for w in each.parameters()]) for each in (before, network))
    assert (new - old).norm().item() == pytest.approx(0.25, rel=1e-3)


def test_ema_updates_parameters_and_buffers():
    trainer = create_trainer(network := load_bundled_network())
    network.to("cpu:0")  # as under torchrun, which replaces every buffer
    before = copy.deepcopy(trainer.get_deployed_weights())
    trainer.run_step(create_crops(), 1e-3, 80_000)
    after = trainer.get_deployed_weights()
    for key, current in network.state_dict().items():
        if current.is_floating_point():
            torch.testing.assert_close(after[key], 0.99 * before[key] + 0.01 * current)


def test_fixed_statistics_freezes_buffers_but_not_weights():
    before = copy.deepcopy(network := load_bundled_network())
    create_trainer(network, "model.fixed_statistics=true").run_step(create_crops(), 1, 0)
    torch.testing.assert_close([*network.buffers()], [*before.buffers()], rtol=0, atol=0)
    assert not torch.equal(network.classifier.weight, before.classifier.weight)


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_orthogonalization_normalizes_singular_values_and_keeps_vectors(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    matrix[0] *= 10
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    values = (
        left.T @ orthogonalize_matrices(torch.stack([100 * matrix.flip(0), matrix]))[1] @ right.T
    )
    torch.testing.assert_close(values, torch.eye(16), rtol=0, atol=0.35)


def test_muon_updates_every_weight_and_resumes_exactly():
    def create_muon_trainer():
        return create_trainer(load_bundled_network(), "optimizer.name=muon", "optimizer.average=0")

    first, second = create_muon_trainer(), create_muon_trainer()
    first.run_step(create_crops(), 1e-3, 0)
    start, actual = dict(load_bundled_network().named_parameters()), first.get_deployed_weights()
    assert not any(torch.equal(actual[k], start[k]) for k in start if start[k].ndim == 4)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    for each in (first, second):
        torch.manual_seed(1)
        each.run_step(create_crops(), 1e-3, 1)
    torch.testing.assert_close(
        first.get_deployed_weights(), second.get_deployed_weights(), rtol=0, atol=0
    )


def test_disabled_auxiliary_head_is_not_run():
    network, inputs = load_bundled_network(), torch.rand(1, 4, 64, 96).split(3, dim=1)
    before = network(*inputs)
    network.disable_auxiliary_head()
    after = network(*inputs)
    assert after.auxiliary_logits is None
    torch.testing.assert_close(after.logits, before.logits)
