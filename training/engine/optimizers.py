"""The optimizers and the learning rate schedule."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from spidermesh_training.recipe import Recipe
from spidermesh_training.recipe_sections import Optimizer

_MIN_CHANNELS = 16
_NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315
_ITERATIONS = 5
_ADAMW_UPDATE_RMS = 0.2  # RMS of a typical AdamW update, so that one learning rate serves both


class Muon(torch.optim.AdamW):
    """Muon (Jordan et al., 2024): momentum with all singular values normalized to about 1.

    Parameter groups with `orthogonal` set get the Muon update, and the others AdamW's. The
    implementations in torch and timm always compute in bfloat16, which most CPUs only emulate; this
    one does so only if `bfloat16` is True. As in torch's fused optimizers, the gradients are
    divided by the attribute `grad_scale`, and the step is skipped if `found_inf` is 1.
    """

    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None

    def __init__(
        self,
        groups: Iterable[dict[str, Any]],
        lr: float,
        betas: tuple[float, float],
        bfloat16: bool,
    ) -> None:
        super().__init__(groups, lr, betas=betas, fused=True)
        self._dtype = torch.bfloat16 if bfloat16 else torch.float32

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update all parameters that have a gradient."""
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if group["orthogonal"] and weights:
                self._update_weights(weights, group)
        super().step()

    def _update_weights(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        """Apply the Muon update in batched operations, since kernel launches dominate on a GPU."""
        # Use AdamW's state keys, which its `load_state_dict` expects.
        for weight in weights:
            if not self.state[weight]:
                self.state[weight].update(step=torch.zeros(()), exp_avg=torch.zeros_like(weight))
        one = weights[0].new_ones(())
        is_applied = one if self.found_inf is None else 1 - self.found_inf
        scale = one if self.grad_scale is None else self.grad_scale
        torch._foreach_mul_(weights, 1 - is_applied * (group["lr"] * group["weight_decay"]))
        by_shape, momentum = defaultdict(list), group["betas"][0]
        for weight in weights:
            by_shape[weight.shape].append(weight)
        for shape, bucket in by_shape.items():
            stored = [self.state[weight]["exp_avg"] for weight in bucket]
            gradients = torch.stack([cast(Tensor, weight.grad) for weight in bucket])
            gradients = (gradients / scale).nan_to_num(0, 0, 0) * is_applied
            averages = torch.stack(stored).lerp(gradients, is_applied * (1 - momentum))
            torch._foreach_copy_(stored, averages.unbind())
            nesterov = gradients.lerp(averages, momentum).flatten(2)
            step_size = group["lr"] * _ADAMW_UPDATE_RMS * max(nesterov.shape[1:]) ** 0.5
            updates = orthogonalize_matrices(nesterov.to(self._dtype)).float() * is_applied
            torch._foreach_sub_(bucket, updates.reshape(-1, *shape).unbind(), alpha=step_size)
        for weight in weights:
            weight.grad = None


def create_optimizer(
    weights: Iterable[tuple[str, Tensor]], settings: Optimizer, bfloat16: bool
) -> torch.optim.Optimizer:
    """Create a fused optimizer, which can skip a step without synchronizing the host.

    Args:
        weights: The named parameters. Each group of them gets a `rate_factor` for its schedule.
        settings: The recipe's `optimizer` section.
        bfloat16: Whether Muon may compute in bfloat16.
    """
    grouped: dict[tuple[float, float, bool], list[Tensor]] = {}
    for name, parameter in weights:
        in_encoder = name.removeprefix("module.").partition(".")[0].endswith("encoder")
        # AdamW's weight decay is strong enough to distort BatchNorm scales and biases.
        decays = settings.name == "sgd" or parameter.ndim > 1
        factor = settings.encoder_rate_factor if in_encoder else 1
        orthogonal = settings.name == "muon" and mixes_channels(name, parameter)
        key = factor, settings.weight_decay * decays, orthogonal
        grouped.setdefault(key, []).append(parameter)
    groups = [
        {"params": parameters, "rate_factor": factor, "weight_decay": decay, "orthogonal": muon}
        for (factor, decay, muon), parameters in grouped.items()
    ]
    betas = settings.momentum, settings.beta2
    if settings.name == "muon":
        return Muon(groups, settings.rate, betas, bfloat16)
    if settings.name == "adamw":
        return torch.optim.AdamW(groups, settings.rate, betas, fused=True)
    optimizer = torch.optim.SGD(groups, settings.rate, settings.momentum, fused=True)
    # If its first step were skipped, fused SGD would leave its momentum uninitialized.
    for parameters in grouped.values():
        for parameter in parameters:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def mixes_channels(name: str, weight: Tensor) -> bool:
    """Return whether Muon applies: a non-classifier weight with 16 or more channels in and out."""
    return weight.ndim > 1 and min(weight.shape[:2]) >= _MIN_CHANNELS and "classifier" not in name


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Approximately orthogonalize a BxMxN batch of matrices by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ
    matrices = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    for _ in range(_ITERATIONS):
        gram = matrices.bmm(matrices.mT)
        matrices = matrices.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), matrices, beta=a)
    return matrices


@dataclass
class TrainingState:
    """The progress of a run. Checkpoints store these fields under the key `position`."""

    step: int = 0
    seconds: float = 0.0
    validations: int = 0
    best_miou: float = -1.0


class Schedule:
    """The length, validation times and learning rate of a run over `frame_count` frames."""

    def __init__(self, recipe: Recipe, frame_count: int) -> None:
        self._recipe = recipe
        self._epochs_per_step = recipe.batch_size / frame_count
        self._steps = recipe.steps or math.ceil(
            (recipe.epochs or 0) * frame_count / recipe.batch_size
        )

    def get_progress(self, state: TrainingState) -> float:
        """Return the completed fraction of the run, from 0 to 1."""
        if self._recipe.minutes:
            return min(1.0, state.seconds / (60 * self._recipe.minutes))
        return state.step / self._steps

    def count_due_validations(self, state: TrainingState) -> int:
        """Return the number of validations that are scheduled up to `state`."""
        return math.floor(self.get_progress(state) * self._recipe.validations + 1e-9)

    def get_learning_rate(self, state: TrainingState) -> float:
        """Return the learning rate at `state`, including warmup and decay."""
        settings = self._recipe.optimizer
        if settings.decay == "exponential":
            decay = settings.gamma ** math.floor(state.step * self._epochs_per_step)
        else:
            decay = (1 - self.get_progress(state)) ** settings.power
        return settings.rate * decay * min(1, (state.step + 1) / (settings.warmup_steps + 1))
