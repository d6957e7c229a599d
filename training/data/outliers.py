"""Synthetic content that is never free ground: unknown obstacles and blank views."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from spidermesh_ros.classes import (
    BACKGROUND,
    BIKE,
    CAR,
    NO_LABEL,
    PERSON,
    SKY,
    get_canonical_name,
    get_superclass_name,
)
from spidermesh_ros.errors import UserError
from spidermesh_training.data.batch_random import BatchRandom, apply_where
from spidermesh_training.data.labels import LabelSets

_OBSTACLE_CLASSES = (BACKGROUND, "building", "wall", "vegetation", "car_stop", "color_cone")
_BLANK_CLASSES = (BACKGROUND, "building", "wall", SKY)
_MIN_RADIUS, _MAX_RADIUS = 0.024, 0.26  # of an obstacle, as fractions of the crop height


class OutlierExposure(nn.Module):
    """Pastes unknown obstacles into a batch, and replaces examples with blank views.

    Args:
        names: Class names of the model.
        sets: The partial labels of the run, to which those of the synthetic content are added.
        obstacle_probability: `augment.outliers`.
        blank_probability: `augment.blank_views`.

    Raises:
        UserError: The model has no class for the synthetic content.
    """

    obstacle_labels: Tensor

    def __init__(
        self,
        names: Sequence[str],
        sets: LabelSets,
        obstacle_probability: float,
        blank_probability: float,
    ) -> None:
        super().__init__()
        self._obstacle_probability = obstacle_probability
        self._blank_probability = blank_probability
        obstacle_ids = _find_class_ids(names, _OBSTACLE_CLASSES)
        blank_ids = _find_class_ids(names, _BLANK_CLASSES)
        if not blank_ids:
            raise UserError(
                "augment.outliers and augment.blank_views need a class named "
                f"{' or '.join(_BLANK_CLASSES)}; the model has {', '.join(names)}"
            )
        self._blank_label = sets.get_label(blank_ids)
        # By the label of the texture: a person or vehicle in it may also keep its own class.
        labels = torch.full((NO_LABEL + 1,), sets.get_label(obstacle_ids), dtype=torch.uint8)
        for index, name in enumerate(names):
            if get_superclass_name(name) in (PERSON, CAR, BIKE):
                labels[index] = sets.get_label({index, *obstacle_ids})
        self.register_buffer("obstacle_labels", labels)

    def forward(self, images: Tensor, labels: Tensor, in_frame: Tensor) -> tuple[Tensor, Tensor]:
        """Return new Nx4xHxW `images` and Nx1xHxW `labels`, changed only where `in_frame`."""
        random = BatchRandom(images)
        if self._obstacle_probability:
            selected = random.draw_bernoulli(self._obstacle_probability)
            alpha = apply_where(selected, _draw_shapes, (in_frame & selected).float())
            # The texture is the preceding example, upside down.
            images = apply_where(selected, _blend_textures, images, images.roll(1, 0), alpha)
            texture_labels = self.obstacle_labels[labels.roll(1, 0).flip(2).int()]
            labels = torch.where(alpha > 0.5, texture_labels, labels)
        if self._blank_probability:
            selected = random.draw_bernoulli(self._blank_probability)
            images = apply_where(selected, _create_blank_views, images)
            labels = labels.masked_fill(selected & in_frame, self._blank_label)
        return images, labels


def _find_class_ids(names: Sequence[str], candidates: Sequence[str]) -> list[int]:
    canonical_names = set(map(get_canonical_name, candidates))
    return [i for i, name in enumerate(names) if get_canonical_name(name) in canonical_names]


def _draw_shapes(visibility: Tensor) -> Tensor:
    """Multiply Nx1xHxW `visibility` by the opacity of a noisy superellipse in the lower half."""
    random, (height, width) = BatchRandom(visibility), visibility.shape[2:]
    y, x = random.get_coordinates()
    radius = random.draw_log_uniform(_MIN_RADIUS, _MAX_RADIUS)
    x_radius = radius * random.draw_log_uniform(0.5, 1.8) * (height / width)
    x = (x - random.draw_uniform(-0.45, 0.45)) / x_radius
    y = (y - random.draw_uniform(0, 0.45)) / radius
    exponent = random.draw_log_uniform(1.5, 10)
    distance = (x.abs() ** exponent + y.abs() ** exponent) ** (1 / exponent)
    distance = distance + random.draw_uniform(0, 0.5) * random.draw_smooth_noise(14)
    return ((1 - distance) * (radius * height) + 0.5).clamp(0, 1) * visibility


def _blend_textures(images: Tensor, donors: Tensor, alpha: Tensor) -> Tensor:
    random = BatchRandom(images)
    tint = random.draw_normal(0.25, (4, 1, 1)).exp() * random.draw_log_uniform(0.5, 1.4)
    textures = (donors.flip(2) * tint + random.draw_normal(0.07, (4, 1, 1))).clamp(0, 1)
    return images.lerp(textures, alpha)


def _create_blank_views(images: Tensor) -> Tensor:
    """Return views of a plain wall or a covered lens, with vignetting and sensor noise."""
    random = BatchRandom(images)
    y, x = (axis - random.draw_normal(0.15) for axis in random.get_coordinates())
    shading = 1 - random.draw_uniform(0, 0.8, (2, 1, 1)) * (x * x + y * y)
    shading = shading + random.draw_uniform(0, 0.55) ** 2 * random.draw_smooth_noise(4)
    color = random.draw_uniform() ** 1.5 * random.draw_normal(0.2, (3, 1, 1)).exp()
    rgb = color * shading[:, :1]
    rgb = rgb + random.draw_log_uniform(0.002, 0.04) * torch.randn_like(rgb)
    thermal = shading[:, 1:] * random.draw_log_uniform(0.05, 0.9)
    thermal = thermal + random.draw_log_uniform(0.001, 0.03) * torch.randn_like(thermal)
    # Thermal scaling stretches a uniform scene, and its noise, over the whole range.
    low, high = thermal.amin((2, 3), keepdim=True), thermal.amax((2, 3), keepdim=True)
    thermal = torch.where(random.draw_bernoulli(0.6), (thermal - low) / (high - low), thermal)
    return torch.cat([rgb, thermal], 1).clamp(0, 1)
