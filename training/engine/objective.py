"""The training objective: computes the loss terms of a batch."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from spidermesh_ros.classes import NO_LABEL, get_class_names
from spidermesh_ros.inference.optimization.graph import Normalize
from spidermesh_ros.models.model_file import ModelSpec
from spidermesh_ros.models.network import Network, Prediction
from spidermesh_training.data.batches import Batch
from spidermesh_training.data.labels import LabelSets
from spidermesh_training.engine.context_branch import predict_context_heads
from spidermesh_training.engine.distillation import FeatureDistillationLoss, LwfLoss
from spidermesh_training.engine.losses import (
    compute_class_weights,
    compute_demand_loss,
    compute_pseudo_label_loss,
    compute_segmentation_loss,
    compute_small_object_weights,
    create_membership_matrix,
    expand_class_weights,
)
from spidermesh_training.engine.teacher import Teacher
from spidermesh_training.recipe import Recipe

_PseudoBatch = tuple[Tensor, Tensor, list[Tensor]]  # RGB, thermal, pseudo-labels of each head


class Objective(nn.Module):
    """The network and its losses as one module, so that accelerate wraps all passes of a step.

    Args:
        network: The network to train.
        spec: The spec of the network.
        recipe: The training recipe.
        class_pixels: Pixel count of each class, for the class weights.
        sets: The partial labels of the run.
        lwf_loss: The loss for `loss.remember`.
        ema_network: The EMA network that pseudo-labels unlabelled frames. If None, each head labels
            them for the other.
        feature_loss: The loss for `distill.features`.
        teacher: The model `distill.model`.
    """

    class_weights: Tensor
    members: Tensor

    def __init__(
        self,
        network: Network,
        spec: ModelSpec,
        recipe: Recipe,
        class_pixels: np.ndarray,
        sets: LabelSets | None = None,
        lwf_loss: LwfLoss | None = None,
        ema_network: Network | None = None,
        feature_loss: FeatureDistillationLoss | None = None,
        teacher: Teacher | None = None,
    ) -> None:
        super().__init__()
        self.network = network
        self.normalize = Normalize(spec.normalization)
        sets = sets or LabelSets(len(class_pixels))
        weights = compute_class_weights(class_pixels, recipe.loss.class_balance)
        weights *= expand_class_weights(
            recipe.loss.class_weights, get_class_names(spec.classes), sets
        )
        self.register_buffer("class_weights", weights)
        self.register_buffer("members", create_membership_matrix(sets))
        self.lwf_loss = lwf_loss
        self.feature_loss = feature_loss
        # Store only the method: a submodule would be trained and synchronized among processes.
        self._predict_ema = ema_network.predict_coarse if ema_network else None
        self._teacher = teacher
        self._adds_context = recipe.model.add_context
        self._loss = recipe.loss
        self._semi = recipe.semi
        self._distill = recipe.distill

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return the weighted scalar loss terms of `batch`, by name."""
        rgb, thermal = batch["rgb"], batch["thermal"]
        labels = self._subsample_pixels(batch["labels"]).long()
        count = len(labels)
        if "weak_rgb" in batch:
            label_batch = self._label_with_ema if self._predict_ema else self._label_with_heads
            strong_rgb, strong_thermal, targets = label_batch(batch)
            rgb, thermal = torch.cat([rgb, strong_rgb]), torch.cat([thermal, strong_thermal])
        inputs = self.normalize(rgb, thermal)
        if self._adds_context:
            prediction = predict_context_heads(self.network, *inputs)
        else:
            prediction = self.network.predict_coarse(*inputs)
        heads = self._resize_logits(prediction, labels)

        weights: Tensor | float = 0
        if self._loss.small_people > 1:
            people = self._subsample_pixels(batch["people"])
            weights = compute_small_object_weights(people, self._loss.small_people)
        main, *auxiliary = (
            compute_segmentation_loss(
                head[:count], labels, self.class_weights, self._loss, self.members, weights
            )
            for head in heads
        )
        terms = {"main": main}
        if auxiliary:
            terms["auxiliary"] = self._loss.auxiliary * auxiliary[0]
        if self.lwf_loss:
            labelled = tuple(images[:count] for images in inputs)
            divergence = self.lwf_loss(labelled, prediction.logits[:count], labels)
            terms["remember"] = self._loss.remember * divergence
        if self._teacher and self._distill.weight:
            in_view = self._subsample_pixels(batch["in_view"])
            images, logits = (batch["rgb"], batch["thermal"]), prediction.logits[:count]
            divergence = self._teacher.compute_divergence(images, logits, in_view)
            terms["teacher"] = self._distill.weight * divergence
        if self.feature_loss:
            distance = self.feature_loss(prediction.features, batch["features"])
            terms["features"] = self._distill.features * distance
        if self._loss.demand and prediction.demand_rgb:
            rgb_demand, thermal_demand = self.network.compute_demand_maps(prediction)
            terms["demand"] = self._loss.demand * (
                compute_demand_loss(rgb_demand[:count], batch["blind"][:, 0])
                + compute_demand_loss(thermal_demand[:count], batch["blind"][:, 1])
            )
        if "weak_rgb" in batch and self._predict_ema:
            terms["unlabelled"] = self._semi.weight * compute_segmentation_loss(
                heads[0][count:], targets[0], self.class_weights, self._loss
            )
        elif "weak_rgb" in batch:
            # Cross-modal mutual learning: each head is trained on the other's pseudo-labels.
            masking = self._subsample_pixels(batch["in_frame"]), self._semi.ignore_background
            terms["mutual"] = self._semi.weight * (
                compute_pseudo_label_loss(heads[0][count:], targets[1], *masking)
                + compute_pseudo_label_loss(heads[1][count:], targets[0], *masking)
            )
        return terms

    @torch.no_grad()
    def _label_with_ema(self, batch: Batch) -> _PseudoBatch:
        """Pseudo-label with the EMA teacher's confident pixels, and CutMix adjacent frames."""
        assert self._predict_ema
        patch, in_frame = batch["patch"], self._subsample_pixels(batch["in_frame"])
        inputs = self.normalize(batch["weak_rgb"], batch["weak_thermal"])
        prediction = self._predict_ema(*inputs)
        confidence, labels = self._resize_logits(prediction, in_frame)[0].float().softmax(1).max(1)
        labels = labels.masked_fill(~in_frame | (confidence < self._semi.confidence), NO_LABEL)
        return (
            _apply_cutmix(batch["strong_rgb"], patch[..., None]),
            _apply_cutmix(batch["strong_thermal"], patch),
            [_apply_cutmix(labels, self._subsample_pixels(patch))],
        )

    @torch.no_grad()
    def _label_with_heads(self, batch: Batch) -> _PseudoBatch:
        """Pseudo-label with each head, and erase the patch in RGB (M-CutOut)."""
        inputs = self.normalize(batch["weak_rgb"], batch["weak_thermal"])
        prediction = self.network.predict_coarse(*inputs)
        heads = self._resize_logits(prediction, self._subsample_pixels(batch["in_frame"]))
        erased = batch["strong_rgb"] * ~batch["patch"][..., None]
        return erased, batch["strong_thermal"], [logits.argmax(1) for logits in heads]

    def _subsample_pixels(self, pixels: Tensor) -> Tensor:
        """Subsample NxHxW `pixels` by `loss.stride`, which saves much time for a small network."""
        stride = self._loss.stride
        height, width = (length // stride for length in pixels.shape[1:])
        # An even stride has no centre pixel. Alternate its neighbours to avoid a learnt offset.
        first, second = (
            pixels[:, offset::stride, offset::stride][:, :height, :width]
            for offset in ((stride - 1) // 2, stride // 2)
        )
        is_odd = torch.arange(len(pixels), device=pixels.device)[:, None, None] % 2 == 1
        return torch.where(is_odd, second, first)

    def _resize_logits(self, prediction: Prediction, labels: Tensor) -> list[Tensor]:
        return [
            _resize_by_matrices(logits, labels.shape[1:], self.network.align_corners)
            for logits in (prediction.logits, prediction.auxiliary_logits)
            if logits is not None
        ]


def _resize_by_matrices(logits: Tensor, size: torch.Size, align_corners: bool) -> Tensor:
    """Resize bilinearly in float32. The gradient of `interpolate` needs slow atomic additions."""
    # Losses over a few classes vectorise badly on channels-last logits.
    logits = logits.float().contiguous()
    if logits.shape[2:] == size:
        return logits
    with torch.autocast(logits.device.type, enabled=False):
        rows, columns = (
            F.interpolate(
                torch.eye(old, device=logits.device)[None], new, None, "linear", align_corners
            )[0]
            for old, new in zip(logits.shape[2:], size, strict=True)
        )
        return rows.T @ logits @ columns


def _apply_cutmix(images: Tensor, patch: Tensor) -> Tensor:
    return torch.where(patch, images.roll(1, 0), images)
