"""Distillation losses: learning without forgetting (LwF) and DINOv2 feature distillation."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn import functional as F

from spidermesh_ros.classes import NO_LABEL
from spidermesh_ros.models.model_file import ModelFile
from spidermesh_ros.models.network_io import load_network
from spidermesh_ros.utils.progress import track_progress
from spidermesh_training.data.class_map import ClassMap
from spidermesh_training.data.frame_cache import FrameCache, TeacherFeatures
from spidermesh_training.data.labels import LabelSets
from spidermesh_training.data.selection import Source
from spidermesh_training.engine.dino_features import (
    MAX_INPUT_SIZE,
    WIDTHS,
    Backbone,
    load_cached_features,
)
from spidermesh_training.engine.pretrained import Runtime, preprocess_for_teacher

# Softened probabilities also convey each pixel's similarity to classes that the data lacks.
_TEMPERATURE = 2.0
_MASKED_LOGIT = -1e4
_DECODER_INDEX = 1  # in `Prediction.features`


def compute_distillation_loss(logits: Tensor, teacher_logits: Tensor, mask: Tensor) -> Tensor:
    """Return the KL divergence of NxCxHxW logits at temperature 2, as its mean in the `mask`."""
    student, teacher = ((x.float() / _TEMPERATURE).log_softmax(1) for x in (logits, teacher_logits))
    divergence = (teacher.exp() * (teacher - student)).sum(1)
    return _TEMPERATURE**2 * (divergence * mask).sum() / mask.sum().clamp(min=1)


class LwfLoss(nn.Module):
    """Learning without forgetting: keeps the start model's predictions where labels permit.

    The loss is the KL divergence between the class distributions of the frozen `start` model and
    the trained model, at temperature 2, over the inherited classes that each pixel's label allows.

    Args:
        start: The model that training starts from.
        inheritance: Mapping from the classes of `start` to those of the trained model.
        sets: The partial labels of the run.
    """

    old_rows: Tensor
    new_rows: Tensor
    candidates: Tensor

    def __init__(self, start: ModelFile, inheritance: ClassMap, sets: LabelSets) -> None:
        super().__init__()
        self._network = load_network(start).requires_grad_(False)
        self._network.drop_auxiliary_head()
        inherited = [row for row in range(sets.class_count) if inheritance.get_source_ids(row)]
        self.register_buffer("new_rows", torch.tensor(inherited))
        old_rows = [inheritance.get_source_ids(row)[0] for row in inherited]
        self.register_buffer("old_rows", torch.tensor(old_rows))
        # For each label, the inherited classes that it does not rule out.
        candidates = torch.zeros(NO_LABEL + 1, sets.class_count, dtype=torch.bool)
        for label, classes in sets.sets.items():
            candidates[label, sorted(classes)] = True
        for new_class in set(range(sets.class_count)) - set(inherited):
            candidates[new_class] = True
        self.register_buffer("candidates", candidates[:, inherited])

    def forward(self, inputs: tuple[Tensor, Tensor], logits: Tensor, labels: Tensor) -> Tensor:
        """Return the loss for normalized `inputs` and the trained model's coarse `logits`."""
        with torch.no_grad():
            old = self._network.predict_coarse(*inputs).logits[:, self.old_rows]
        cells = F.interpolate(labels[:, None].float(), logits.shape[2:], mode="nearest-exact")
        allowed = self.candidates[cells[:, 0].long()].movedim(-1, 1)
        target, predicted = (
            each.float().masked_fill(~allowed, _MASKED_LOGIT)
            for each in (old, logits[:, self.new_rows])
        )
        return compute_distillation_loss(predicted, target, allowed.any(1))


class FeatureDistillationLoss(nn.Module):
    """Cosine distance between projected decoder features and the teacher's features.

    Features carry more information about a pixel than its class. The 1x1 projection is trained with
    the network but not deployed.
    """

    def __init__(self, feature_widths: Sequence[int], teacher_width: int) -> None:
        super().__init__()
        self.project = nn.Conv2d(feature_widths[_DECODER_INDEX], teacher_width, 1)

    def forward(self, features: Sequence[Tensor], targets: Tensor) -> Tensor:
        """Return the mean distance over the cells where the NxCxHxW `targets` are nonzero."""
        count, _, rows, columns = targets.shape
        cells = F.adaptive_avg_pool2d(features[_DECODER_INDEX][:count], (rows, columns))
        distance = 1 - F.cosine_similarity(self.project(cells).float(), targets)
        valid = targets.any(1)
        return (distance * valid).sum() / valid.sum().clamp(min=1)


def fill_feature_cache(
    directory: Path,
    size: str,
    sources: Sequence[Source],
    frames: FrameCache,
    accelerator: Accelerator,
) -> None:
    """Cache the teacher's features of every RGB frame, since they cost more than a training step.

    Args:
        directory: Root of the feature cache.
        size: DINOv2 backbone, "small" or "base".
        sources: The training frames.
        frames: Reader of preprocessed frames.
        accelerator: Provides the device, the precision and the process index.
    """
    backbone = Backbone(size, Runtime(accelerator.device, accelerator.mixed_precision == "bf16"))
    samples = [(source, sample) for source in sources for sample in source.samples if sample.rgb]
    # Each process starts at a different index, so those with a common disk divide the work.
    first = len(samples) * accelerator.process_index // accelerator.num_processes
    rotated = samples[first:] + samples[:first]
    for source, sample in track_progress(rotated, "Computing features", len(samples)):
        rgb = frames.read_frame(source, sample).get_rgb()
        backbone.extract_features(_preprocess_rgb(rgb), directory / size)


def open_feature_cache(directory: Path, size: str) -> TeacherFeatures:
    """Return a reader of the features that `fill_feature_cache` wrote for the backbone `size`."""
    return TeacherFeatures(WIDTHS[size], partial(_load_last_block, directory / size, WIDTHS[size]))


def _load_last_block(directory: Path, width: int, rgb: np.ndarray) -> np.ndarray | None:
    features = load_cached_features(_preprocess_rgb(rgb), directory)
    return None if features is None else features[-width:]


def _preprocess_rgb(rgb: np.ndarray | None) -> np.ndarray:
    resized = preprocess_for_teacher(rgb, None, MAX_INPUT_SIZE).rgb
    assert resized is not None
    return resized
