"""The loss functions and their weights."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from spidermesh_ros.errors import UserError
from spidermesh_training.data.labels import LabelSets
from spidermesh_training.engine.losses import (
    compute_class_weights,
    compute_demand_loss,
    compute_segmentation_loss,
    compute_small_object_weights,
    expand_class_weights,
)
from spidermesh_training.recipe_sections import Loss

UNIFORM_WEIGHTS = compute_class_weights(np.ones(4), 0)


@pytest.fixture
def logits_and_labels():
    torch.manual_seed(0)
    labels = torch.randint(0, 3, (2, 16, 16))
    labels[:, :3] = 255
    return 3 * torch.randn(2, 4, 16, 16), labels


def test_cross_entropy_matches_torch(logits_and_labels):
    weights = compute_class_weights(np.array([100, 25, 4, 1]), 0.5)
    assert weights[:4].tolist() == [1, 2, 5, 10]
    expected = F.cross_entropy(*logits_and_labels, weight=weights[:4], ignore_index=255)
    torch.testing.assert_close(
        compute_segmentation_loss(*logits_and_labels, weights, Loss()), expected
    )


@pytest.mark.parametrize("minimum", [1, 400])
def test_hard_pixel_mining_averages_highest_losses(logits_and_labels, minimum):
    losses = F.cross_entropy(*logits_and_labels, ignore_index=255, reduction="none")[
        logits_and_labels[1] != 255
    ]
    kept = max(minimum, int((torch.exp(-losses) < 0.7).sum()))
    settings = Loss(hard_pixel_threshold=0.7, hard_pixel_minimum=minimum)
    torch.testing.assert_close(
        compute_segmentation_loss(*logits_and_labels, UNIFORM_WEIGHTS, settings),
        losses.topk(kept).values.mean(),
    )


def compute_dice_term(logits, labels, **settings):
    with_dice = compute_segmentation_loss(logits, labels, UNIFORM_WEIGHTS, Loss(dice=1, **settings))
    return with_dice - compute_segmentation_loss(logits, labels, UNIFORM_WEIGHTS, Loss())


def test_dice_loss_matches_definition(logits_and_labels):
    logits, labels = logits_and_labels[0][:, :3], logits_and_labels[1]
    probabilities = logits.softmax(1).movedim(1, -1)[labels != 255]
    truth = F.one_hot(labels[labels != 255])
    dice = (2 * (probabilities * truth).sum(0) + 1) / ((probabilities + truth).sum(0) + 1)
    torch.testing.assert_close(compute_dice_term(logits, labels), 1 - dice.mean())


def test_dice_loss_penalizes_false_positives_of_absent_class():
    labels = torch.zeros(1, 100, 100, dtype=torch.long)
    logits = torch.zeros(1, 2, 100, 100)
    logits[:, 0] = 20
    assert compute_dice_term(logits, labels) == pytest.approx(0, abs=1e-4)
    logits[:, 1, :10, :10] = 40
    assert compute_dice_term(logits, labels) == pytest.approx(0.5, abs=0.01)


def test_smoothed_dice_loss_averages_over_all_classes(logits_and_labels):
    logits, labels = logits_and_labels
    probabilities = logits.softmax(1).movedim(1, -1)[labels != 255]
    truth, smoothing = F.one_hot(labels[labels != 255], 4), 0.01 * labels.numel()
    overlap, total = (probabilities * truth).sum(0), (probabilities + truth).sum(0)
    expected = 1 - ((2 * overlap + smoothing) / (total + smoothing)).mean()
    torch.testing.assert_close(compute_dice_term(logits, labels, dice_smoothing=0.01), expected)


def test_small_object_weights_cover_small_objects_and_their_margin():
    people = torch.zeros(1, 101, 101, dtype=torch.bool)
    people[0, 10:90, 10:50] = people[0, 20:26, 70:72] = True
    weights = compute_small_object_weights(people, max_weight=5)[0]
    assert weights.shape == (101, 101)
    assert weights[22, [70, 75]].tolist() == pytest.approx([4 * (1 - 2 * 12 / 14**2)] * 2)
    assert weights[50, 30] == weights[50, 80] == 0


def test_partial_label_has_lowest_weight_of_its_classes():
    sets, names = LabelSets(4), ["road", "car", "bike", "sky"]
    labels = [0, 1, sets.get_label({1, 2}), sets.get_label({0, 1})]
    assert expand_class_weights({"car": 3, "bike": 2}, names, sets)[labels].tolist() == [1, 3, 2, 1]
    with pytest.raises(UserError, match=r"loss\.class_weights"):
        expand_class_weights({"cra": 3}, names, sets)


def test_losses_are_zero_without_labels_or_corrupted_pixels(logits_and_labels):
    settings = Loss(dice=1, hard_pixel_threshold=0.7)
    assert (
        compute_segmentation_loss(
            logits_and_labels[0],
            torch.full_like(logits_and_labels[1], 255),
            UNIFORM_WEIGHTS,
            settings,
        )
        == 0
    )
    corrupted = torch.zeros(1, 8, 8, dtype=torch.bool)
    assert compute_demand_loss(torch.ones(1, 1, 4, 4), corrupted) == 0
    corrupted[:, :4] = True
    ideal = corrupted[:, None, ::2, ::2].float()
    assert compute_demand_loss(ideal, corrupted) == 0 < compute_demand_loss(1 - ideal, corrupted)
