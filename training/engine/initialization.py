"""Model initialization: random weights, ImageNet encoders, or an existing model file."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from spidermesh_ros.classes import (
    BACKGROUND,
    NO_LABEL,
    SCENERY,
    Classes,
    ClassFile,
    find_classes,
    get_canonical_name,
    get_class_names,
)
from spidermesh_ros.errors import UserError
from spidermesh_ros.inference.segmenter import Segmenter
from spidermesh_ros.models.dinov2 import restore_published_weights
from spidermesh_ros.models.model_file import ADDED_CLASSES, FOLDED_CLASSES, ModelFile, ModelSpec
from spidermesh_ros.models.network import Network
from spidermesh_ros.models.network_io import create_spec, load_network
from spidermesh_ros.models.registry import create_network
from spidermesh_ros.utils.sampling import sample_evenly
from spidermesh_training.data.class_map import ClassMap, append_new_classes
from spidermesh_training.data.dataset import Dataset
from spidermesh_training.data.selection import Source
from spidermesh_training.engine.context_branch import derive_large_spec
from spidermesh_training.evaluation.metrics import compute_confusion_matrix
from spidermesh_training.recipe import Recipe

_NEW_CLASS_BIAS = -4.0  # a low prior, so that a new class does not disturb the others
_SAMPLE_COUNT = 40
_MIN_CONFUSION = 0.1  # fraction of a new class's pixels
# A format 1 checkpoint has no model spec, and `spidermesh-lite-mfnet` then named this model.
_LITE_MFNET_OF_FORMAT_1: dict[str, Any] = {
    "architecture": "spidermesh-lite",
    "options": {"fusion": "dtm", "skips": "both"},
    "thermal": {"trained_range": (26, 133)},
    "terms": "Trained on frames of MFNet (Ha et al., IROS 2017), MSRS (Tang et al., 2022) and "
    "CamVid (Brostow et al.), from ImageNet encoders. For research and evaluation; MFNet and MSRS "
    "state no licence.",
}


class ModelInitializer:
    """Derives the spec and the initial weights of the model to train.

    Args:
        recipe: The training recipe.
        dataset: The opened `recipe.data`.
        resumes_format_1: Whether the run resumes from a checkpoint that has no model spec.

    Attributes:
        file: The model `model.start_from`, or None.
        inheritance: Mapping from the classes of `file` to those of the new model, or None.
        spec: The spec of the new model.
    """

    def __init__(self, recipe: Recipe, dataset: Dataset, resumes_format_1: bool = False) -> None:
        self._settings = settings = recipe.model
        self.file = ModelFile.open(settings.start_from) if settings.start_from else None
        if self.file and resumes_format_1 and settings.start_from == "spidermesh-lite-mfnet":
            old_spec = self.file.spec.replace_fields(**_LITE_MFNET_OF_FORMAT_1)
            self.file = replace(self.file, spec=old_spec)
        overrides = [*recipe.map.items()]
        classes = find_classes(settings.classes) if settings.classes else dataset.classes
        if self.file and settings.keep_classes:
            classes = append_new_classes(self.file.spec.classes, dataset.file, overrides)

        self.inheritance: ClassMap | None = None
        if self.file and settings.has_own_classes:
            old, background = self.file.spec.classes, ClassFile(classes=classes).background_id
            self.inheritance = ClassMap(get_class_names(old), get_class_names(classes), background)
        elif self.file:
            old_names = get_class_names(self.file.spec.classes)
            self.inheritance = dataset.create_class_map(old_names, overrides)

        architecture = settings.architecture or ""
        spec = self.file.spec if self.file else create_spec(architecture, classes, settings.options)
        options = _derive_options(spec, classes, settings.frozen)
        # Rows of the old classifier that are appended after the new model's class rows.
        self._folded_rows: list[int] = []
        if self.inheritance and ADDED_CLASSES not in options and not resumes_format_1:
            self._folded_rows = _get_background_rows(spec, self.inheritance)
            options.pop(FOLDED_CLASSES, None)
            options |= {FOLDED_CLASSES: len(self._folded_rows)} if self._folded_rows else {}
        self.spec: ModelSpec = spec.replace_thermal(
            dataset.thermal | settings.thermal
        ).replace_fields(
            classes=classes,
            options=options,
            input_size=settings.input_size or spec.input_size,
            terms=_join_terms(spec.terms, settings.terms),
            scores={},
        )
        if settings.add_context:
            self.spec = derive_large_spec(spec, self.spec, settings.context_weights)

    def create_network(self, data: Source) -> Network:
        """Create the network with its initial weights.

        A matched class inherits its classifier row, and a new class gets a random one. With
        `model.frozen`, frames of `data` determine which classes the new ones may replace.
        """
        spec, pretrained = self.spec, self._settings.encoder_weights or self._settings.pretrained
        network = create_network(spec.architecture, len(spec.classes), spec.options, pretrained)
        if not (self.file and self.inheritance):
            return network
        old, initial = load_network(self.file).state_dict(), network.state_dict()
        if self._settings.add_context:
            network.load_state_dict({**initial, **restore_published_weights(old)})
            return network
        shared_keys = initial.keys() & old.keys()
        state = initial | {
            key: old[key] for key in shared_keys if old[key].shape == initial[key].shape
        }
        for key in state if not network.added else ():
            if key.rpartition(".")[0].endswith("classifier"):
                if self._settings.keep_classes and key.endswith("bias"):
                    initial[key].fill_(_NEW_CLASS_BIAS)
                for row in range(len(spec.classes)):
                    source_ids = self.inheritance.get_source_ids(row)
                    if rows := _get_classifier_rows(self.file.spec, source_ids):
                        initial[key][row] = old[key][rows[0]]
                initial[key][len(spec.classes) :] = old[key][self._folded_rows]
                state[key] = initial[key]
        if self._settings.frozen:
            replaceable = torch.from_numpy(_find_replaceable_classes(self.file, data))
            state[f"added.{len(network.added) - 1}.replaceable"] = replaceable[:, None, None]
        network.load_state_dict(state)
        return network


def _derive_options(start: ModelSpec, classes: Classes, frozen: bool) -> dict[str, Any]:
    """Return the network options. Side branches are dropped if the class list changes."""
    options, added_count = dict(start.options), len(classes) - len(start.classes)
    if frozen and not added_count:
        raise UserError("the model has all of the data's classes already; use `train finetune`")
    if frozen:
        options[ADDED_CLASSES] = [*options.get(ADDED_CLASSES, []), added_count]
    elif get_class_names(classes) != get_class_names(start.classes):
        options.pop(ADDED_CLASSES, None)
    return options


def _get_classifier_rows(spec: ModelSpec, classes: Iterable[int]) -> list[int]:
    """Return the `classes` that the main classifier predicts, rather than a side branch."""
    count = len(spec.classes) - sum(spec.options.get(ADDED_CLASSES, []))
    return [index for index in classes if index < count]


def _get_background_rows(start: ModelSpec, inheritance: ClassMap) -> list[int]:
    """Return the old classifier rows that merge into the new background class.

    They are all kept, because a single linear row cannot represent their union.
    """
    if inheritance.background != 0:
        return []
    rows = _get_classifier_rows(start, range(len(start.classes)))
    kept = _get_classifier_rows(start, inheritance.get_source_ids(0))[:1]
    folded = range(len(rows), len(rows) + start.options.get(FOLDED_CLASSES, 0))
    dropped = [row for row in rows if inheritance.to_data[row] == 0 and row not in kept]
    return [*dropped, *folded] if inheritance.to_data[0] == 0 else dropped


def _find_replaceable_classes(start: ModelFile, data: Source) -> np.ndarray:
    """Return a 0/1 mask of the start model's classes that the new classes may replace.

    These are the background, scenery, and the classes often predicted on pixels of the new ones.
    """
    model = Segmenter.load(start, "torch", "cpu", thermal=data.dataset.thermal)
    count, matrix = len(model.classes), np.zeros((NO_LABEL + 1,) * 2, np.int64)
    for sample in sample_evenly(data.samples, _SAMPLE_COUNT):
        rgb, thermal, labels = data.dataset.read_frame(sample)
        assert labels is not None
        predicted = model(rgb, thermal).labels
        matrix += compute_confusion_matrix(data.to_model[labels], predicted, NO_LABEL + 1)
    confusion = matrix[count : len(data.class_map.model), :count]
    is_frequent = confusion > _MIN_CONFUSION * confusion.sum(1, keepdims=True)
    canonical_names = [get_canonical_name(name) for name in model.classes]
    replaceable = is_frequent.any(0) | np.isin(canonical_names, (BACKGROUND, *SCENERY))
    replaceable[confusion.sum(0).argmax()] = True
    names = ", ".join(name for name, flag in zip(model.classes, replaceable, strict=True) if flag)
    print(f"The new classes may take pixels from: {names}", flush=True)
    return replaceable.astype(np.float32)


def _join_terms(inherited: str, own: str) -> str:
    """Append the licence terms `own` to `inherited`, unless it contains them already."""
    return inherited if own in inherited else f"{inherited} {own}".strip()
