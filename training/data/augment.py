"""Geometric augmentation. The host draws the parameters, and the device moves the pixels.

A frame is a 5xHxW uint8 tensor, whose planes are red, green, blue, thermal and the labels.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional as F

from spidermesh_ros.classes import NO_LABEL
from spidermesh_training.recipe_sections import Augment

GRID_STRIDE = 4  # of the subsampled labels on the host, which position crops and pasted objects
_MISREGISTRATION_PROBABILITY = 0.3
_ROTATION_STD = 4  # degrees


class Warp(NamedTuple):
    """An affine mapping from the pixels of an example to those of its source frame.

    Attributes:
        to_source: 2x3 matrix for the RGB and label images.
        to_thermal: 2x3 matrix for the thermal image, including any simulated misregistration.
        size: Height and width of the example, in pixels.
    """

    to_source: np.ndarray
    to_thermal: np.ndarray
    size: tuple[int, int]


class Paste(NamedTuple):
    """Copy-paste of one class. The shift is only horizontal, which preserves the perspective."""

    class_id: int
    is_mirrored: bool
    shift: float  # to the right, as a fraction of the frame height

    def __call__(self, planes: Tensor, donor: Tensor) -> Tensor:
        """Return CxHxW `planes` with the class's pixels of `donor`. The labels come last."""
        _, height, width = planes.shape
        if donor.shape[1] != height:
            size = height, max(1, round(donor.shape[2] * height / donor.shape[1]))
            donor = F.interpolate(donor[None], size, mode="nearest-exact")[0]
        donor = donor.flip(2) if self.is_mirrored else donor
        left = min(max(round(self.shift * height), 1 - donor.shape[2]), width - 1)
        donor = F.pad(donor, (left, width - donor.shape[2] - left), value=NO_LABEL)
        return torch.where(donor[-1] == self.class_id, donor, planes)


def draw_paste(
    label_grid: np.ndarray, donor_grid: np.ndarray, class_id: int, rng: Generator
) -> Paste | None:
    """Draw a position inside the frame for the pixels of `class_id` in a donor frame.

    Both grids are labels at `GRID_STRIDE`. Returns None if `donor_grid` lacks the class.
    """
    is_mirrored = bool(rng.integers(2))
    has_class = (donor_grid == class_id).any(0)
    columns = np.flatnonzero(has_class[::-1] if is_mirrored else has_class)
    if not len(columns):
        return None
    left, right = columns[0] / len(donor_grid), (columns[-1] + 1) / len(donor_grid)
    free_width = label_grid.shape[1] / len(label_grid) - (right - left)
    return Paste(class_id, is_mirrored, float(rng.random() * free_width - left))


def warp_frames(frames: Sequence[Tensor], warps: Sequence[Warp]) -> tuple[Tensor, Tensor, Tensor]:
    """Resample `frames`, which may differ in size, as one batch on their device.

    Returns:
        Nx4xHxW images from 0 to 1, Nx1xHxW uint8 labels, and the Nx1xHxW mask of the pixels inside
        a frame. Outside it, the images are black and the label is `NO_LABEL`.
    """
    device = frames[0].device
    height, width = (max(frame.shape[axis] for frame in frames) for axis in (1, 2))
    canvas = torch.zeros(len(frames), 5, height, width, device=device)
    canvas[:, 4] = -1
    for target, frame in zip(canvas, frames, strict=True):
        target[:, : frame.shape[1], : frame.shape[2]] = frame
    # `grid_sample` takes coordinates from -1 to 1, between the outer edges of the canvas.
    to_unit = np.array([[2 / width, 0, 1 / width - 1], [0, 2 / height, 1 / height - 1]])
    matrices = to_unit[:, :2] @ np.array([[warp.to_source, warp.to_thermal] for warp in warps])
    matrices[..., 2] += to_unit[:, 2]
    coefficients = copy_to_device(torch.from_numpy(matrices).float(), device)
    x, y, offset = coefficients[..., None, None].unbind(3)
    rows, columns = (torch.arange(side, device=device) for side in warps[0].size)
    # With x and y as separate planes, a CPU vectorizes both this sum and the sampling.
    grids = (columns * x + (rows[:, None] * y + offset)).movedim(2, -1)
    rgb = F.grid_sample(canvas[:, :3], grids[:, 0], align_corners=False)
    thermal = F.grid_sample(canvas[:, 3:4], grids[:, 1], align_corners=False)
    labels = F.grid_sample(canvas[:, 4:] + 1, grids[:, 0], "nearest", align_corners=False) - 1
    in_frame = labels >= 0
    images = torch.cat([rgb, thermal], 1).mul_(in_frame / 255)
    return images, labels.masked_fill_(~in_frame, NO_LABEL).to(torch.uint8), in_frame


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` on `device`. A copy from pinned memory does not wait for the device."""
    if tensor.is_cpu and device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def draw_random_warp(
    frame_size: tuple[int, int],
    label_grid: np.ndarray,
    settings: Augment,
    size: tuple[int, int],
    class_weights: np.ndarray,
    rng: Generator,
) -> Warp:
    """Draw one affine transform that trims, scales, crops, rotates and flips a frame.

    Args:
        frame_size: Height and width of the frame, in pixels.
        label_grid: The frame's labels at `GRID_STRIDE`.
        settings: The recipe's `augment` section.
        size: Height and width of the example, in pixels.
        class_weights: Sampling weight of each class, for `settings.rare_class_focus`.
        rng: Random number generator.
    """
    extent = np.array(frame_size[::-1], float)  # all pairs in this function are (x, y)
    output = np.array(size[::-1], float)
    start, end = rng.uniform(0, settings.trim, (2, 2)) * extent
    trimmed = extent - start - end
    zoom = np.exp(rng.uniform(*np.log(sorted(settings.scale)))) * extent / trimmed
    view = output / zoom
    corner = start + rng.random(2) * (trimmed - view)
    if rng.random() < settings.rare_class_focus:
        focus = _draw_rare_cell(label_grid, class_weights, rng)
        if focus is not None:
            limits = np.sort([start, start + trimmed - view], axis=0)
            corner = np.clip(focus - view * rng.uniform(0.2, 0.8, 2), *limits)

    offset = corner + 0.5 / zoom - 0.5
    to_source = np.array([[1 / zoom[0], 0, offset[0]], [0, 1 / zoom[1], offset[1]]])
    if rng.random() < settings.rotation:
        centre = (output - 1) / 2
        rotation = cv2.getRotationMatrix2D(centre.tolist(), rng.normal(0, _ROTATION_STD), 1)
        to_source = to_source @ np.vstack([rotation, [0, 0, 1]])
    if rng.random() < settings.flip:
        to_source = to_source @ np.array([[-1, 0, size[1] - 1], [0, 1, 0], [0, 0, 1]])

    to_thermal = to_source.copy()
    if settings.misregistration and rng.random() < _MISREGISTRATION_PROBABILITY:
        to_thermal[:, 2] += rng.uniform(-1, 1, 2) * settings.misregistration
    return Warp(to_source, to_thermal, size)


def draw_rare_pixel(
    labels: np.ndarray, class_weights: np.ndarray, rng: Generator
) -> np.ndarray | None:
    """Draw a class in proportion to `class_weights`, and return (x, y) of one of its pixels.

    Returns None if `labels` contains no class with a positive weight.
    """
    return _draw_rare_cell(labels[::GRID_STRIDE, ::GRID_STRIDE], class_weights, rng)


def _draw_rare_cell(
    grid: np.ndarray, class_weights: np.ndarray, rng: Generator
) -> np.ndarray | None:
    weights = class_weights * (np.bincount(grid.ravel(), minlength=256)[: len(class_weights)] > 0)
    if not weights.any():
        return None
    cells = np.flatnonzero(grid == draw_weighted_index(weights, rng))
    row, column = divmod(cells[rng.integers(len(cells))], grid.shape[1])
    return GRID_STRIDE * np.array([column, row])


def draw_weighted_index(weights: np.ndarray, rng: Generator) -> int:
    """Return an index into `weights`, with a probability that is proportional to its value."""
    cumulative = weights.cumsum()
    return int(cumulative.searchsorted(rng.random() * cumulative[-1], side="right"))
