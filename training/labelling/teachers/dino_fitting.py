"""Fitting of the DINOv2 teacher's head to labelled frames."""

from pathlib import Path

import cv2
import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional as F

from spidermesh_ros.classes import NO_LABEL, get_class_names
from spidermesh_ros.utils.parallel import prefetch_map
from spidermesh_ros.utils.progress import track_progress
from spidermesh_training.data.augment import draw_rare_pixel
from spidermesh_training.data.dataset import Dataset, Sample
from spidermesh_training.data.selection import select_frames
from spidermesh_training.engine.dino_features import MAX_INPUT_SIZE, PATCH_SIZE, Backbone
from spidermesh_training.engine.losses import compute_class_weights, compute_segmentation_loss
from spidermesh_training.labelling.teachers.dino import (
    DinoTeacher,
    PatchView,
    TeacherSpec,
    concatenate_camera_features,
)
from spidermesh_training.recipe import Recipe
from spidermesh_training.recipe_sections import Loss, Model

_CROP = np.array([16, 22])  # in patches
_BATCH_SIZE = 8
_LEARNING_RATE = 0.004
_LOSS = Loss(class_balance=0.15, dice=1)
_RARE_CLASS_FOCUS = 0.6  # probability that a crop is positioned on a rare class
_CAMERA_DROPOUT = 0.15  # probability per camera, so that the head works with either alone


def fit_teacher(
    dataset: Dataset, backbone: Backbone, steps: int, cache_directory: Path
) -> DinoTeacher:
    """Fit a teacher's head on the train split of `dataset` for `steps` steps, and return it.

    The `backbone` features of all frames are computed once and stored in `cache_directory`.
    """
    model = Model(architecture="teacher")
    recipe = Recipe(data=dataset.root, out=cache_directory, steps=steps, model=model)
    frames = select_frames(dataset, recipe, get_class_names(dataset.classes), uses_thermal=True)
    samples = frames.labelled
    spec = TeacherSpec(
        backbone=backbone.size,
        classes=dataset.classes,
        fitted_on=dataset.root.resolve().name,
        rgb=any(sample.rgb for sample in samples),
        thermal=any(sample.thermal for sample in samples),
        night=frames.has_night,
        size=np.clip(dataset.read_frame(samples[0]).size, 32, MAX_INPUT_SIZE).tolist(),
    )
    teacher = DinoTeacher(spec, backbone)

    def load_view(sample: Sample) -> tuple[PatchView, np.ndarray]:
        rgb, thermal, labels = dataset.read_frame(sample)
        assert labels is not None
        view = teacher.extract_patches(rgb, thermal, cache_directory)
        grid = view.pixels.shape[1::-1]
        return view, cv2.resize(labels, grid, interpolation=cv2.INTER_NEAREST_EXACT)

    def create_batch(step: int) -> list[Tensor]:
        random = np.random.default_rng(step)
        chosen = (samples[index] for index in random.integers(len(samples), size=_BATCH_SIZE))
        focus_weights = frames.inverse_frequency_weights
        crops = [_draw_crop(*load_view(sample), focus_weights, random) for sample in chosen]
        return [torch.from_numpy(np.stack(part)) for part in zip(*crops, strict=True)]

    for sample in track_progress(samples, "Computing features", len(samples)):
        load_view(sample)
    weights = compute_class_weights(frames.class_pixels, _LOSS.class_balance).to(teacher.device)
    optimizer = torch.optim.AdamW(teacher.head.train().parameters(), weight_decay=0.05)
    batches = prefetch_map(create_batch, range(steps), 1)
    for step, parts in enumerate(track_progress(batches, "Fitting", steps)):
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * (1 - step / steps)
        features, pixels, labels = (part.to(teacher.device) for part in parts)
        labels = labels[:, 1::2, 1::2].long()
        logits = teacher.head(features, pixels.permute(0, 3, 1, 2)).contiguous()
        logits = F.interpolate(logits, labels.shape[1:], mode="bilinear")
        compute_segmentation_loss(logits, labels, weights, _LOSS).backward()
        optimizer.step()
        optimizer.zero_grad()
    teacher.head.eval()
    return teacher


def _draw_crop(
    view: PatchView, labels: np.ndarray, focus_weights: np.ndarray, random: Generator
) -> list[np.ndarray]:
    """Return the features, pixels and labels of a random crop, with camera dropout and flip."""
    max_corner = np.maximum(np.array(labels.shape) // PATCH_SIZE - _CROP, 0)
    corner = random.integers(max_corner + 1)
    if random.random() < _RARE_CLASS_FOCUS:
        focus = draw_rare_pixel(labels, focus_weights, random)
        if focus is not None:
            corner = np.clip(focus[::-1] // PATCH_SIZE - random.integers(_CROP), 0, max_corner)
    (top, left), (bottom, right) = corner, corner + _CROP
    window = np.s_[top * PATCH_SIZE : bottom * PATCH_SIZE, left * PATCH_SIZE : right * PATCH_SIZE]
    features = [None if f is None else f[:, top:bottom, left:right] for f in view.features]
    pixels, labels = view.pixels[window].copy(), labels[window]
    if all(array is not None for array in features) and random.random() < 2 * _CAMERA_DROPOUT:
        dropped = random.integers(2)
        features[dropped], pixels[:, :, 3 if dropped else np.s_[:3]] = None, 0
    # A frame that is smaller than the crop is padded.
    stacked = concatenate_camera_features(features)
    padding = [(0, int(missing)) for missing in _CROP - stacked.shape[1:]]
    pixel_padding = [(0, PATCH_SIZE * missing) for _, missing in padding]
    stacked = np.pad(stacked, [(0, 0), *padding])
    pixels = np.pad(pixels, [*pixel_padding, (0, 0)])
    labels = np.pad(labels, pixel_padding, constant_values=NO_LABEL)
    if random.random() < 0.5:
        return [stacked[:, :, ::-1], pixels[:, ::-1], labels[:, ::-1]]
    return [stacked, pixels, labels]
