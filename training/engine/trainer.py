"""The optimization step, and the state that it updates: network, optimizer and EMA."""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from accelerate import Accelerator
from timm.layers import convert_sync_batchnorm
from timm.utils import ModelEmaV3
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from spidermesh_ros.models.encoders import Encoder
from spidermesh_ros.models.model_file import ModelSpec
from spidermesh_ros.models.network import Network
from spidermesh_ros.models.spidermesh import SpiderMesh
from spidermesh_training.data.batch_augment import BatchAugmenter
from spidermesh_training.data.batches import Batch
from spidermesh_training.data.selection import Selection
from spidermesh_training.engine.context_branch import freeze_all_but_context
from spidermesh_training.engine.cuda_graph import GraphedFunction
from spidermesh_training.engine.distillation import FeatureDistillationLoss, LwfLoss
from spidermesh_training.engine.objective import Objective
from spidermesh_training.engine.optimizers import create_optimizer
from spidermesh_training.engine.teacher import Teacher
from spidermesh_training.recipe import Recipe

_StepResult = tuple[list[str], Tensor, list[Tensor | None]]  # loss names, losses, gradients
_DEFAULT_UPDATE_INTERVAL = 8
_MOBILENET_ARCHITECTURES = ("spidermesh-lite", "spidermesh-small", "spidermesh-large")


class Trainer:
    """Trains a network one step at a time.

    Args:
        network: The network to train. It is moved to the accelerator's device.
        spec: The spec of the network.
        recipe: The training recipe.
        frames: The training frames, for their class statistics and available cameras.
        accelerator: Provides the device, mixed precision and gradient synchronization.
        lwf_loss: The loss for `loss.remember`.
        feature_loss: The loss for `distill.features`, whose projection is trained too.
        teacher: The model `distill.model`.
    """

    def __init__(
        self,
        network: Network,
        spec: ModelSpec,
        recipe: Recipe,
        frames: Selection,
        accelerator: Accelerator,
        lwf_loss: LwfLoss | None = None,
        feature_loss: FeatureDistillationLoss | None = None,
        teacher: Teacher | None = None,
    ) -> None:
        self._accelerator = accelerator
        self._feature_loss = feature_loss and feature_loss.to(accelerator.device)
        if accelerator.num_processes > 1 and accelerator.device.type == "cuda":
            # The ASPP's pooled BatchNorm sees one value per frame, so it needs the whole batch.
            network = synchronize_batch_norms(network)
        self._network = network.to(accelerator.device).train()
        for component in _get_frozen_norm_modules(network, recipe, frames):
            for module in component.modules():
                module.training = not isinstance(module, nn.BatchNorm2d | nn.SyncBatchNorm)
        if recipe.model.frozen:
            network.eval().requires_grad_(False).added[-1].train().requires_grad_()
        if recipe.model.add_context:
            freeze_all_but_context(network)
        uses_ema_teacher = bool(frames.unlabelled) and recipe.uses_ema_teacher
        if not (recipe.loss.auxiliary or (frames.unlabelled and not uses_ema_teacher)):
            network.disable_auxiliary_head()
        network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        decay = recipe.optimizer.average
        self._ema = ModelEmaV3(network, decay, use_warmup=True) if decay else None
        ema_network = self._ema.module if self._ema and uses_ema_teacher else None
        pixels, sets = frames.class_pixels, frames.label_sets
        # The augmenter comes first, since it adds partial labels.
        self._augment: Callable = BatchAugmenter(spec, recipe, sets).to(accelerator.device)
        objective = Objective(
            network, spec, recipe, pixels, sets, lwf_loss, ema_network, feature_loss, teacher
        )
        objective.to(accelerator.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        weights = list(network.named_parameters())
        weights += feature_loss.named_parameters() if feature_loss else ()
        self._weights = [weight for _, weight in weights]
        bfloat16 = accelerator.mixed_precision == "bf16"
        self._optimizer = create_optimizer(weights, recipe.optimizer, bfloat16)
        self._max_gradient_norm = recipe.optimizer.max_gradient_norm or math.inf
        self._update_interval = _get_update_interval(recipe, spec, accelerator)
        skips_updates = self._update_interval > 1 and not recipe.model.trains_branch_only
        self._intermittent = _get_intermittent_modules(network) if skips_updates else []

        is_cuda = accelerator.device.type == "cuda"
        self.is_compiled = is_cuda and recipe.compile
        if self.is_compiled:
            self._augment = torch.compile(self._augment, dynamic=False)
            objective.forward = torch.compile(objective.forward, dynamic=False)  # type: ignore[method-assign]
        self._objective = accelerator.prepare(objective)
        # A graph has neither collectives nor a varying set of trained weights.
        is_static = accelerator.num_processes == 1 and not skips_updates
        self._run_passes: Callable[[Batch], _StepResult] = self._compute_gradients
        if is_cuda and is_static and recipe.cuda_graph:
            self._run_passes = GraphedFunction(self._compute_gradients)

    def run_step(self, crops: Batch, learning_rate: float, step: int) -> dict[str, Tensor]:
        """Augment `crops` and train on them, as the zero-based `step` of the run.

        It does not wait for the device. If the loss or a gradient is not finite, the weights and
        BatchNorm statistics stay unchanged.

        Returns:
            The scalar loss terms by name, averaged over all processes.
        """
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate * group["rate_factor"]
        for module in self._intermittent:
            module.requires_grad_(step % self._update_interval == 0)
        names, losses, gradients = self._run_passes(crops)
        for weight, gradient in zip(self._weights, gradients, strict=True):
            weight.grad = gradient
        self._update_weights(losses.sum(), [each for each in gradients if each is not None])
        if self._ema:
            torch._foreach_lerp_(*self._averaged_tensors, 1 - self._ema.get_decay(step + 1))
        # The next replay of a graph overwrites `losses`.
        return dict(zip(names, losses.clone(), strict=True))

    def _compute_gradients(self, crops: Batch) -> _StepResult:
        """Run the augmentation, and the forward and backward passes."""
        self._optimizer.zero_grad()
        with torch.no_grad():
            batch = self._augment(crops)
            snapshots = [torch.cat(buffers) for buffers in self._flat_buffers]
        terms = self._objective(batch)
        losses = torch.stack(list(terms.values()))
        self._accelerator.backward(losses.sum())
        losses = self._accelerator.reduce(losses.detach(), "mean")
        # Restore BatchNorm's running statistics, which skipping the update does not protect.
        for buffers, snapshot in zip(self._flat_buffers, snapshots, strict=True):
            kept = torch.where(losses.sum().isfinite(), torch.cat(buffers), snapshot)
            torch._foreach_copy_(buffers, kept.split([len(buffer) for buffer in buffers]))
        return list(terms), losses, [weight.grad for weight in self._weights]

    def _update_weights(self, loss: Tensor, gradients: list[Tensor]) -> None:
        optimizer: Any = self._optimizer
        if scaler := self._accelerator.scaler:
            scaler.unscale_(optimizer)
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        # A fused optimizer divides by `grad_scale`, and skips the step if `found_inf` is 1.
        optimizer.grad_scale = (norm / self._max_gradient_norm).nan_to_num(1, 1).clamp(min=1)
        optimizer.found_inf = (~(norm + loss).isfinite()).float()
        optimizer.step()
        if scaler:
            scaler.update()

    @cached_property
    def _flat_buffers(self) -> list[list[Tensor]]:
        """One-dimensional views of the BatchNorm buffers, grouped by dtype."""
        norms = (each for each in self._network.modules() if isinstance(each, _BatchNorm))
        groups = defaultdict(list)
        for buffer in (buffer for norm in norms for buffer in norm.buffers()):
            groups[buffer.dtype].append(buffer.view(-1))
        return list(groups.values())

    @cached_property
    def _averaged_tensors(self) -> tuple[list[Tensor], list[Tensor]]:
        """The EMA's and the network's tensors. timm would collect them again in every update."""
        assert self._ema
        averages, current = (
            [tensor for tensor in network.state_dict().values() if tensor.is_floating_point()]
            for network in (self._ema.module, self._network)
        )
        return averages, current

    def get_deployed_weights(self) -> dict[str, Tensor]:
        """Return the state dict to deploy, on the CPU: the EMA's if `optimizer.average` is set."""
        network = self._ema.module if self._ema else self._network
        return {key: tensor.cpu() for key, tensor in network.state_dict().items()}

    def is_finite(self) -> bool:
        """Return whether all weights and buffers of the network are finite."""
        return all(tensor.isfinite().all() for tensor in self._network.state_dict().values())

    def state_dict(self) -> dict[str, Any]:
        """Return the state of each component, by checkpoint key."""
        return {name: component.state_dict() for name, component in self._get_components().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the components from a result of `state_dict`."""
        for name, component in self._get_components().items():
            # A run may move between a GPU, which has a gradient scaler, and a CPU.
            if name != "scaler" or name in state:
                component.load_state_dict(state[name])
        for group in self._optimizer.param_groups:
            group["fused"] = True  # earlier releases stored SGD as unfused

    def _get_components(self) -> dict[str, Any]:
        components = {
            "network": self._network,
            "optimizer": self._optimizer,
            "average": self._ema,
            "imitation": self._feature_loss,
            "scaler": self._accelerator.scaler,
        }
        return {name: component for name, component in components.items() if component is not None}


def _get_frozen_norm_modules(
    network: Network, recipe: Recipe, frames: Selection
) -> list[nn.Module]:
    if recipe.model.fixed_statistics:
        return [network]
    if not (recipe.model.start_from and isinstance(network, SpiderMesh)):
        return []
    # A camera that no frame has is black in every batch, so its variances would decay to zero.
    encoders = network.rgb_encoder, network.thermal_encoder
    return [encoder for encoder, used in zip(encoders, frames.cameras, strict=True) if not used]


def _get_intermittent_modules(network: Network) -> list[nn.Module]:
    """Return the modules to update intermittently: first stage, first fusion, depthwise filters.

    In the lite network they hold few of the weights, but their gradients take a quarter of a step.
    """
    encoders = [module for module in network.children() if isinstance(module, Encoder)]
    layers = (module for encoder in encoders for module in encoder.modules())
    depthwise = [layer for layer in layers if isinstance(layer, nn.Conv2d) and layer.groups > 1]
    first_fusion = [network.fusions[0]] if isinstance(network, SpiderMesh) else []
    return [*(encoder.stages[0] for encoder in encoders), *first_fusion, *depthwise]


def _get_update_interval(recipe: Recipe, spec: ModelSpec, accelerator: Accelerator) -> int:
    """Return the steps between updates of the intermittent modules.

    The default exceeds 1 only for pretrained MobileNets on a CPU, where they change little.
    """
    model = recipe.model
    is_pretrained = model.start_from or model.pretrained or model.encoder_weights
    benefits = is_pretrained and spec.architecture in _MOBILENET_ARCHITECTURES
    default = _DEFAULT_UPDATE_INTERVAL if benefits and accelerator.device.type == "cpu" else 1
    return recipe.optimizer.costly_weights_every or default


def synchronize_batch_norms(network: Network) -> Network:
    """Convert the BatchNorm layers of `network` to `SyncBatchNorm`.

    This uses timm's converter, since torch's would drop the activation of a `BatchNormAct2d`.
    """
    return convert_sync_batchnorm(network)
