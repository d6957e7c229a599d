"""Augmentation of a batch on its device, with static shapes and no host synchronization."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from spidermesh_ros.classes import NO_LABEL, PERSON, get_class_names, get_superclass_name
from spidermesh_ros.models.model_file import ModelSpec
from spidermesh_training.data import photometric
from spidermesh_training.data.batch_random import BatchRandom, apply_randomly, apply_where
from spidermesh_training.data.batches import Batch
from spidermesh_training.data.labels import LabelSets
from spidermesh_training.data.outliers import OutlierExposure
from spidermesh_training.recipe import Recipe
from spidermesh_training.recipe_sections import Augment

_MASK_STRIDE = 4  # of the batch entry `blind`; the finest demand map has this stride too
_DARK_LEVEL = 16 / 255  # of locally averaged RGB, below which it counts as corrupted


class BatchAugmenter(nn.Module):
    """Converts the crops of `create_batch_iterator` to the input of the objective.

    Args:
        spec: The spec of the model to train.
        recipe: The training recipe.
        sets: The partial labels of the run. Outlier exposure adds to them.
    """

    is_person: Tensor

    def __init__(self, spec: ModelSpec, recipe: Recipe, sets: LabelSets) -> None:
        super().__init__()
        self._settings = settings = recipe.augment
        self._uses_thermal = spec.thermal is not None
        self._uses_ema_teacher = recipe.uses_ema_teacher
        self._semi, self._loss = recipe.semi, recipe.loss
        names = get_class_names(spec.classes)
        people = torch.tensor([get_superclass_name(name) == PERSON for name in names])
        self.register_buffer("is_person", F.pad(people, (0, NO_LABEL + 1 - len(names))))
        self.outliers = None
        if settings.outliers or settings.blank_views:
            self.outliers = OutlierExposure(names, sets, settings.outliers, settings.blank_views)

    def forward(self, crops: Batch) -> Batch:
        """Return the augmented batch.

        It has uint8 `rgb` (NxHxWx3), `thermal` and `labels` (NxHxW), the mask `in_view`, and the
        masks of each camera's corrupted pixels, `blind` (Nx2xhxw). Depending on the recipe, it also
        has the mask `people`, the targets `features`, and two views of the unlabelled crops.
        """
        images, labels, in_frame = crops["images"], crops["labels"], crops["in_frame"]
        has_rgb, has_thermal = crops["cameras"][:, :, None, None].split(1, dim=1)
        settings, random = self._settings, BatchRandom(images)
        if self._uses_thermal and settings.grey_as_thermal:
            selected = ~has_thermal & random.draw_bernoulli(settings.grey_as_thermal)
            images = apply_where(selected, _replace_thermal_with_grey, images)
            has_rgb, has_thermal = has_rgb & ~selected, has_thermal | selected
        if self.outliers:
            images, labels = self.outliers(images, labels, in_frame)
        rgb, thermal = self._simulate_cameras(images, in_frame & has_rgb, in_frame & has_thermal)

        batch = {"labels": labels[:, 0], "in_view": in_frame[:, 0]}
        if settings.hidden_people or self._loss.small_people > 1:
            batch["people"] = self.is_person[labels[:, 0].int()]
        erased = draw_erased_masks(rgb, has_rgb, has_thermal, settings)
        if settings.hidden_people:
            selected = has_rgb & random.draw_bernoulli(settings.hidden_people)
            people = batch["people"][:, None] & ~erased[1]
            rgb = apply_where(selected, photometric.occlude_objects, rgb, people)
        rgb, thermal, blind = corrupt_images(rgb, thermal, erased, settings)
        batch["rgb"], batch["thermal"] = _convert_to_uint8(rgb, thermal)
        if self._loss.demand:
            coarse = F.avg_pool2d(rgb.mean(1, keepdim=True), _MASK_STRIDE, ceil_mode=True)
            is_dark = photometric.apply_box_blur(coarse, 3) < _DARK_LEVEL
            batch["blind"] = torch.cat([blind[:, :1] | is_dark, blind[:, 1:]], 1)
        if "features" in crops:
            is_real = (labels == crops["labels"]).float()
            targets = crops["features"]
            batch["features"] = targets * F.interpolate(is_real, targets.shape[2:])
        if "unlabelled_images" in crops:
            batch.update(
                self._create_views(crops["unlabelled_images"], crops["unlabelled_in_frame"])
            )
        return batch

    def _simulate_cameras(
        self, images: Tensor, rgb_view: Tensor, thermal_view: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Apply the photometric effects. Pixels outside a camera's view stay black."""
        settings, rgb, thermal = self._settings, images[:, :3], images[:, 3:]
        if settings.color_jitter:
            rgb = photometric.jitter_rgb(rgb, settings.color_jitter)
        rgb = apply_randomly(settings.other_rgb, photometric.augment_rgb, rgb)
        # Registration leaves zeros where the thermal camera has a narrower field of view.
        thermal_view = thermal_view & (thermal > 0)
        if settings.thermal_jitter:
            thermal = photometric.jitter_thermal(thermal, settings.thermal_jitter)
        thermal = apply_randomly(settings.other_thermal, photometric.augment_thermal, thermal)
        thermal = apply_randomly(settings.black_hot, lambda each: 1 - each, thermal)
        return rgb * rgb_view, thermal * thermal_view

    def _create_views(self, images: Tensor, in_frame: Tensor) -> Batch:
        """Return a weakly augmented view to pseudo-label, and a strong one to train on."""
        weak = strong = self._simulate_cameras(images, in_frame, in_frame)
        if self._uses_ema_teacher:
            weak = images[:, :3], images[:, 3:]
            present = torch.ones_like(in_frame[:, :, :1, :1])
            erased = draw_erased_masks(images, present, present, self._settings)
            strong = corrupt_images(*strong, erased, self._settings)[:2]
        patch = BatchRandom(images).draw_rectangle(self._semi.cutout_side)
        views = {"patch": patch[:, 0], "in_frame": in_frame[:, 0]}
        views["weak_rgb"], views["weak_thermal"] = _convert_to_uint8(*weak)
        views["strong_rgb"], views["strong_thermal"] = _convert_to_uint8(*strong)
        return views


def draw_erased_masks(
    images: Tensor, has_rgb: Tensor, has_thermal: Tensor, settings: Augment
) -> tuple[Tensor, Tensor]:
    """Return Nx1xHxW masks of the pixels to erase in RGB and in thermal.

    A camera that is missing, by the Nx1x1x1 `has_rgb` or `has_thermal`, is erased entirely. Only
    `cutout` erases the same pixels in both cameras of a pair.
    """
    random = BatchRandom(images)
    is_dropped = has_rgb & has_thermal & random.draw_bernoulli(settings.camera_dropout)
    drops_rgb = random.draw_bernoulli(0.5)
    is_eligible = has_rgb & ~is_dropped
    is_narrow = is_eligible & random.draw_bernoulli(settings.narrow_thermal)
    border = is_narrow & ~random.draw_rectangle(random.draw_uniform(0.6, 0.95))
    has_m_cutout = is_eligible & ~is_narrow & random.draw_bernoulli(settings.m_cutout)
    m_cutout = has_m_cutout & random.draw_rectangle(settings.cutout_side)
    has_cutout = is_eligible & random.draw_bernoulli(settings.cutout)
    cutout = has_cutout & random.draw_rectangle(settings.cutout_side)
    return (
        ~has_rgb | (is_dropped & drops_rgb) | m_cutout | cutout,
        ~has_thermal | (is_dropped & ~drops_rgb) | border | cutout,
    )


def corrupt_images(
    rgb: Tensor, thermal: Tensor, erased: tuple[Tensor, Tensor], settings: Augment
) -> tuple[Tensor, Tensor, Tensor]:
    """Erase the masks of `draw_erased_masks`, and apply glare and low light.

    Returns:
        RGB, thermal, and Nx2xhxw masks of their corrupted pixels at stride 4.
    """
    random = BatchRandom(rgb)
    blind = torch.cat([mask[:, :, ::_MASK_STRIDE, ::_MASK_STRIDE] for mask in erased], 1)
    blind_rgb, blind_thermal = blind.split(1, dim=1)
    keeps_rgb = ~blind_rgb.all(3, keepdim=True).all(2, keepdim=True)
    loses_thermal = blind_thermal.any(3, keepdim=True).any(2, keepdim=True)
    result = rgb * ~erased[0]
    if settings.glare:
        selected = keeps_rgb & random.draw_bernoulli(settings.glare)
        result = apply_where(selected, _fill_with_glare, result, rgb, erased[0])
    if settings.dusk:
        selected = keeps_rgb & ~loses_thermal & random.draw_bernoulli(settings.dusk)
        result = apply_where(selected, photometric.darken_rgb, result)
        blind = torch.cat([blind_rgb | selected, blind_thermal], 1)
    return result, thermal * ~erased[1], blind


def _fill_with_glare(rgb: Tensor, original: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask, photometric.overexpose_rgb(original), rgb)


def _replace_thermal_with_grey(images: Tensor) -> Tensor:
    """Use a random mixture of the colours as thermal, since shapes are equal in both cameras."""
    weights = BatchRandom(images).draw_uniform(0.05, 1, (3, 1, 1))
    grey = (images[:, :3] * weights).sum(1, keepdim=True) / weights.sum(1, keepdim=True)
    return torch.cat([images[:, :3], grey], 1)


def _convert_to_uint8(rgb: Tensor, thermal: Tensor) -> tuple[Tensor, Tensor]:
    """Convert NCHW images from 0 to 1 to a deployed model's input: NxHxWx3 and NxHxW uint8."""
    rgb, thermal = ((255 * each).round_().to(torch.uint8) for each in (rgb, thermal))
    return torch.stack(rgb.unbind(1), 3), thermal[:, 0]
