"""Loss functions. Each returns zero, not NaN, for a batch with no labelled pixel."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from spidermesh_ros.classes import NO_LABEL
from spidermesh_ros.errors import create_choice_error
from spidermesh_training.data.labels import LabelSets
from spidermesh_training.recipe_sections import Loss

_DEMAND_MARGIN = 0.3
_MAX_FREQUENCY_RATIO = 1000  # prevents a class with very few pixels from dominating the loss
_SMALL_OBJECT_AREA = 0.01  # fraction of a batch's pixels


def compute_class_weights(class_pixels: np.ndarray, balance: float) -> Tensor:
    """Return a loss weight for each of the 256 label values.

    A class's weight is its inverse frequency, relative to the most frequent class in
    `class_pixels`, to the power `balance`. Partial labels have weight 1.
    """
    ratios = max(class_pixels.max(), 1) / np.maximum(class_pixels, 1)
    weights = torch.ones(NO_LABEL + 1)
    weights[: len(ratios)] = torch.from_numpy(np.minimum(ratios, _MAX_FREQUENCY_RATIO) ** balance)
    return weights


def expand_class_weights(
    weights: Mapping[str, float], names: Sequence[str], sets: LabelSets
) -> Tensor:
    """Return a weight for each of the 256 label values, from the `weights` of some class `names`.

    The default is 1. A partial label has the lowest weight of its classes.

    Raises:
        UserError: A key of `weights` is not in `names`.
    """
    table = torch.ones(NO_LABEL + 1)
    for name, weight in weights.items():
        if name not in names:
            raise create_choice_error("class in loss.class_weights", name, names)
        table[names.index(name)] = weight
    for label, classes in sets.sets.items():
        table[label] = table[sorted(classes)].min()
    return table


def create_membership_matrix(sets: LabelSets) -> Tensor:
    """Return a Cx256 0/1 matrix whose column `i` marks the classes that the label `i` allows."""
    members = torch.eye(sets.class_count, NO_LABEL + 1)
    for label, classes in sets.sets.items():
        members[sorted(classes), label] = 1
    return members


def compute_small_object_weights(objects: Tensor, max_weight: float) -> Tensor:
    """Return additional loss weights, up to `max_weight - 1`, on and around small objects.

    The weight falls with the objects' density in a window of 14 pixels, and is 0 from a density of
    one half. It covers a margin too; otherwise the model would learn to predict oversized masks.

    Args:
        objects: NxHxW mask of the objects.
        max_weight: Upper limit of a pixel's total weight.
    """
    height, width = objects.shape[1:]
    density = F.avg_pool2d(F.avg_pool2d(objects[:, None].float(), 2, ceil_mode=True), 7, 1, 3)
    weights = (max_weight - 1) * (density > 0) * (1 - 2 * density).clamp(min=0)
    return F.interpolate(weights, scale_factor=2.0)[:, 0, :height, :width]


def compute_segmentation_loss(
    logits: Tensor,
    labels: Tensor,
    weights: Tensor,
    settings: Loss,
    members: Tensor | None = None,
    extra_weights: Tensor | float = 0,
) -> Tensor:
    """Compute weighted cross-entropy, with optional hard pixel mining and Dice loss.

    A partial label constrains only the sum of its classes' probabilities.

    Args:
        logits: NxCxHxW class scores.
        labels: NxHxW class ids, partial labels or `NO_LABEL`.
        weights: Weight of each label value, from `compute_class_weights`.
        settings: The recipe's `loss` section.
        members: Classes of each label, from `create_membership_matrix`, if any label is partial.
        extra_weights: NxHxW weights to add to those of the labels, or a scalar.
    """
    class_count = logits.shape[1]
    if members is None:
        members = torch.eye(class_count, NO_LABEL + 1, device=logits.device)
    allowed = members.index_select(1, labels.flatten()).view(-1, *labels.shape).transpose(0, 1)
    probabilities = logits.float().softmax(1)
    possible = probabilities * allowed
    label_probability = possible.sum(1)
    valid = selected = labels != NO_LABEL
    if settings.hard_pixel_threshold is not None:
        threshold, minimum = settings.hard_pixel_threshold, settings.hard_pixel_minimum
        selected = _select_hard_pixels(label_probability.detach(), valid, threshold, minimum)
    weighted = (weights[labels] + extra_weights) * selected
    per_pixel = -(label_probability + settings.epsilon).log()
    loss = (per_pixel * weighted).sum() / weighted.sum().clamp(min=1)
    if settings.dice:
        is_single = labels < class_count
        overlap = _sum_by_class(possible, is_single)
        predicted = overlap + _sum_by_class(probabilities - possible, valid)
        sizes = _sum_by_class(allowed, is_single)
        dice = _compute_dice_loss(overlap, predicted, sizes, labels.numel(), settings)
        loss = loss + settings.dice * dice
    return loss


def _sum_by_class(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask[:, None].float()).sum((0, 2, 3))


def _select_hard_pixels(
    probability: Tensor, valid: Tensor, threshold: float, minimum: int
) -> Tensor:
    """Select pixels with a true-class probability below `threshold`, and the `minimum` worst."""
    probability = probability.masked_fill(~valid, 2)
    worst = probability.flatten().topk(min(minimum, probability.numel()), largest=False).values
    return valid & ((probability < threshold) | (probability <= worst[-1]))


def _compute_dice_loss(
    overlap: Tensor, predicted: Tensor, sizes: Tensor, pixel_count: int, settings: Loss
) -> Tensor:
    """Compute the batch's Dice loss, averaged over classes so that rare ones count fully.

    False positives of absent classes are penalized too. Most batches lack a rare class, and without
    a penalty the model would learn to over-predict it.
    """
    smoothing = settings.dice_smoothing * pixel_count if settings.dice_smoothing else 1
    dice_losses = 1 - (2 * overlap + smoothing) / (predicted + sizes + smoothing)
    if settings.dice_smoothing:
        return dice_losses.mean()
    false_positives = predicted / (predicted + _SMALL_OBJECT_AREA * pixel_count)
    losses = torch.where(sizes > 0, dice_losses, false_positives)
    return losses.sum() / (sizes > 0).sum().clamp(min=1)


def compute_demand_loss(demand: Tensor, corrupted: Tensor) -> Tensor:
    """Compute a hinge loss that raises a camera's demand map where its image is corrupted.

    Args:
        demand: Nx1xhxw demand map.
        corrupted: NxHxW mask of the camera's corrupted pixels.
    """
    coverage = F.adaptive_avg_pool2d(corrupted[:, None].float(), (demand.shape[2], demand.shape[3]))
    demand = demand.float()
    inside = (demand * coverage).sum() / coverage.sum().clamp(min=1)
    outside = (demand * (1 - coverage)).sum() / (1 - coverage).sum().clamp(min=1)
    return F.relu(_DEMAND_MARGIN + outside - inside) * (corrupted.any() & ~corrupted.all())


def compute_pseudo_label_loss(
    logits: Tensor, pseudo_labels: Tensor, in_frame: Tensor, ignore_background: bool
) -> Tensor:
    """Compute the mean cross-entropy with `pseudo_labels` over the NxHxW mask `in_frame`.

    With `ignore_background`, background pixels add no loss but still count in the denominator, as
    in the SpiderMesh paper's training.
    """
    per_pixel = F.cross_entropy(logits.float(), pseudo_labels, reduction="none")
    selected = in_frame & (pseudo_labels != 0) if ignore_background else in_frame
    return (per_pixel * selected).sum() / in_frame.sum().clamp(min=1)
