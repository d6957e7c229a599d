"""A model file as a teacher: distillation of its outputs, and narrowing of partial labels."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from spidermesh_ros.classes import NO_LABEL, ClassFile, get_class_names
from spidermesh_ros.errors import UserError
from spidermesh_ros.inference.optimization.graph import Normalize
from spidermesh_ros.models.layers import resize_like
from spidermesh_ros.models.model_file import ModelFile, ModelSpec
from spidermesh_ros.models.network_io import load_network
from spidermesh_ros.utils.parallel import prefetch_map
from spidermesh_ros.utils.progress import track_progress
from spidermesh_training.data.class_map import ClassMap
from spidermesh_training.data.frame_cache import FrameCache
from spidermesh_training.data.labels import LabelSets
from spidermesh_training.data.selection import Source
from spidermesh_training.engine.distillation import compute_distillation_loss
from spidermesh_training.engine.losses import create_membership_matrix
from spidermesh_training.recipe_sections import Distill

_SIZE_MULTIPLE = 32  # pixels; padding limits the number of input shapes
_RESERVED_LABEL_COUNT = 16  # partial labels that outlier exposure may need


class Teacher:
    """The frozen model `settings.model`, whose classes are mapped to the student's by name.

    Args:
        settings: The recipe's `distill` section.
        student: The spec of the model to train.
        sets: The partial labels of the run. For narrowing, all pairs of classes are added to them,
            if there are enough free ids.
        device: The device to run on.

    Raises:
        UserError: The teacher lacks a class of the student, or scales thermal differently.
    """

    def __init__(
        self, settings: Distill, student: ModelSpec, sets: LabelSets, device: torch.device
    ) -> None:
        assert settings.model
        file = ModelFile.open(settings.model)
        own, other = file.spec.thermal, student.thermal
        if own and other and own.equalize != other.equalize:
            raise UserError(
                f"distill.model has thermal.equalize={own.equalize}, and the model to train has "
                f"{other.equalize}; choose another teacher, or set model.thermal.equalize"
            )
        self._class_groups = _group_teacher_classes(file.spec, student)
        self._network = load_network(file).requires_grad_(False)
        self._network.drop_auxiliary_head()
        self._network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._normalize = Normalize(file.spec.normalization).to(device)
        self._device, self._threshold = device, settings.narrow_labels
        self._members = create_membership_matrix(sets).to(device)
        self._members[:, NO_LABEL] = 1
        if self._threshold:
            self._pair_labels = _allocate_pair_labels(sets).to(device)

    @torch.no_grad()
    def predict_logits(self, rgb: Tensor, thermal: Tensor) -> Tensor:
        """Return coarse logits of the student's classes, for NxHxWx3 and NxHxW uint8 images."""
        logits = self._network.predict_coarse(*self._normalize(rgb, thermal)).logits.float()
        groups = [torch.stack([logits[:, i] for i in group]) for group in self._class_groups]
        return torch.stack([group.logsumexp(0) for group in groups], 1)

    def compute_divergence(
        self, images: tuple[Tensor, Tensor], logits: Tensor, in_view: Tensor
    ) -> Tensor:
        """Return the distillation loss of the student's coarse `logits` for the uint8 `images`.

        `in_view` is the NxHxW mask of the pixels to average over, at any resolution.
        """
        targets = resize_like(self.predict_logits(*images), logits, self._network.align_corners)
        mask = F.interpolate(in_view[:, None].float(), logits.shape[2:])[:, 0]
        return compute_distillation_loss(logits, targets, mask)

    def narrow_cached_labels(self, cache: FrameCache, sources: Sequence[Source]) -> None:
        """Replace the labels of every sample of `sources` in `cache` with narrowed ones."""
        samples = [(source, sample) for source in sources for sample in source.samples]
        frames = prefetch_map(lambda pair: cache.read_frame(*pair), samples)
        progress = track_progress(frames, "Narrowing labels", len(samples))
        # cuDNN's search would take seconds for each frame size.
        with torch.backends.cudnn.flags(enabled=True, benchmark=False):
            for frame, (source, sample) in zip(progress, samples, strict=True):
                planes = frame.planes.to(self._device)
                if planes[4].max() >= len(self._class_groups):
                    labels = self.narrow_labels(planes[4], self._predict_probabilities(planes))
                    cache.replace_labels(source, sample, labels.cpu().numpy())

    def narrow_labels(self, labels: Tensor, probabilities: Tensor) -> Tensor:
        """Return HxW uint8 `labels` without the classes that the CxHxW `probabilities` rule out.

        A class stays if its probability is at least `distill.narrow_labels` times that of the most
        probable class that the label allows. If more than two stay, the label is unchanged.
        """
        scores = (probabilities + 1e-6) * self._members[:, labels.int()]
        values, ids = scores.topk(2, dim=0)
        minimum = self._threshold * values[0]
        narrowed = self._pair_labels[ids[0], torch.where(values[1] >= minimum, ids[1], ids[0])]
        is_ambiguous = ((scores >= minimum).sum(0) > 2) | (narrowed == NO_LABEL)
        return torch.where(is_ambiguous, labels, narrowed)

    def _predict_probabilities(self, planes: Tensor) -> Tensor:
        """Return the mean CxHxW probabilities for a frame and for its mirror image."""
        _, height, width = planes.shape
        padded = F.pad(planes[:4], (0, -width % _SIZE_MULTIPLE, 0, -height % _SIZE_MULTIPLE))
        images = torch.stack([padded, padded.flip(2)])
        logits = self.predict_logits(images[:, :3].permute(0, 2, 3, 1).contiguous(), images[:, 3])
        plain, mirrored = resize_like(logits, images, self._network.align_corners).softmax(1)
        return (plain + mirrored.flip(2))[:, :height, :width] / 2


def _group_teacher_classes(teacher: ModelSpec, student: ModelSpec) -> list[list[int]]:
    """Return the teacher's class ids for each student class. Unmatched ones join the background."""
    names, background = (
        get_class_names(student.classes),
        ClassFile(classes=student.classes).background_id,
    )
    to_student = ClassMap(get_class_names(teacher.classes), names, background).to_data.tolist()
    groups = [[i for i, to in enumerate(to_student) if to == row] for row in range(len(names))]
    if missing := [name for name, group in zip(names, groups, strict=True) if not group]:
        raise UserError(
            f"distill.model lacks the classes {', '.join(missing)} of the model to train"
        )
    return groups


def _allocate_pair_labels(sets: LabelSets) -> Tensor:
    """Return the CxC labels of each two classes, or `NO_LABEL` for pairs if ids are too few."""
    count = sets.class_count
    labels = torch.full((count, count), NO_LABEL, dtype=torch.uint8)
    labels.diagonal().copy_(torch.arange(count))
    pairs = list(itertools.combinations(range(count), 2))
    if count + len(sets.sets) + len(pairs) + _RESERVED_LABEL_COUNT <= NO_LABEL:
        for first, second in pairs:
            labels[first, second] = labels[second, first] = sets.get_label((first, second))
    return labels
