"""Selection of a run's training and validation frames, and their sampling ratios."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from spidermesh_ros.classes import NO_LABEL
from spidermesh_ros.errors import UserError
from spidermesh_training.data.class_map import ClassMap
from spidermesh_training.data.dataset import Dataset, Sample
from spidermesh_training.data.labels import LabelSets
from spidermesh_training.data.layouts import (
    open_dataset,
    open_pseudo_labelled_dataset,
    open_unlabelled_dataset,
)
from spidermesh_training.data.validation import Role, SampleStats, SplitUsage, validate_dataset
from spidermesh_training.recipe import Recipe

Stats = dict[Sample, SampleStats]


@dataclass(frozen=True)
class Source:
    """Samples of one dataset that supply the fraction `sampling_ratio` of the examples."""

    name: str
    dataset: Dataset
    samples: list[Sample]
    sampling_ratio: float
    class_map: ClassMap
    to_model: np.ndarray  # lookup table from dataset label to model class or partial label


@dataclass(frozen=True)
class Selection:
    """The frames of a run, and statistics of their labels and images."""

    sources: list[Source]  # `data`, then `mix`, then `distill.data`
    unlabelled: list[Sample]
    validation: list[Sample]  # never from `test`; if empty, the final weights are kept
    label_sets: LabelSets
    samples_by_class: list[list[tuple[Source, Sample]]]  # the frames that contain each class
    class_pixels: np.ndarray  # expected pixel count of each class in one epoch over `data`
    thermal_range: tuple[int, int] | None
    has_night: bool
    fingerprint: str
    image_fingerprints: dict[str, list[bytes]]  # of the training frames, by dataset name

    @property
    def labelled(self) -> list[Sample]:
        """The labelled training samples of the recipe's `data`."""
        return self.sources[0].samples

    @property
    def cameras(self) -> tuple[bool, bool]:
        """Whether any training frame has an RGB image, and whether any has a thermal image."""
        samples = [*self.unlabelled, *(s for source in self.sources for s in source.samples)]
        return any(s.rgb for s in samples), any(s.thermal for s in samples)

    @property
    def inverse_frequency_weights(self) -> np.ndarray:
        """The inverse square root of each class's pixel count."""
        return np.maximum(self.class_pixels, 1) ** -0.5


def select_frames(
    dataset: Dataset, recipe: Recipe, classes: Sequence[str], uses_thermal: bool
) -> Selection:
    """Validate all datasets of `recipe`, and select the training and validation frames.

    Args:
        dataset: The opened `recipe.data`.
        recipe: The training recipe.
        classes: Class names of the model to train.
        uses_thermal: Whether the model has a thermal input.

    Raises:
        UserError: A dataset has invalid files or no labels, or a training frame is also held out.
    """
    others = {f"mix.{name}": open_dataset(entry.data, True) for name, entry in recipe.mix.items()}
    if recipe.distill.data:
        others["distill.data"] = open_pseudo_labelled_dataset(recipe.distill.data)
    sets = LabelSets(len(classes))
    # If the model adopts the dataset's classes, `map` only selects the inherited classifier rows.
    overrides = [*recipe.map.items()] if recipe.model.has_own_classes else []
    main = _create_source("data", dataset, 1, dataset.create_class_map(classes, overrides), sets)
    mixed = [
        _create_source(
            name, other, entry.share, other.create_class_map(classes, [*entry.map.items()]), sets
        )
        for (name, other), entry in zip(others.items(), recipe.mix.values(), strict=False)
    ]
    usages = _list_split_usages(dataset, others, recipe)
    stats = validate_dataset(usages, uses_thermal)

    holdout = 0 if "val" in dataset.splits else recipe.holdout
    train, validation = _split_holdout(main.samples, holdout)
    if "val" in dataset.splits:
        validation = dataset.get_split("val").samples
    labelled, unlabelled = hide_labels(train, stats, recipe.semi.hide_labels, recipe.seed)
    unlabelled += [s for usage in usages if usage.role == "unlabelled" for s in usage.split.samples]
    pseudo = _create_pseudo_sources(others, recipe, classes, sets)
    rest = 1 - sum(source.sampling_ratio for source in (*mixed, *pseudo))
    counted = [replace(main, samples=labelled, sampling_ratio=max(rest, 0)), *mixed]

    pixels = {s: _count_class_pixels(stats[s], src, sets) for src in counted for s in src.samples}
    class_pixels = _sum_class_pixels(counted, pixels)
    unlabelled = unlabelled if recipe.semi.weight else []
    from_others = [
        sample
        for usage in usages
        if usage.dataset is not dataset and usage.role == "train"
        for sample in usage.split.samples
    ]
    names = [[s.name for s in group] for group in (labelled, unlabelled, validation, from_others)]
    image_fingerprints = {dataset.root.resolve().name: [stats[s].fingerprint for s in unlabelled]}
    for source in (*counted, *pseudo):
        fingerprints = image_fingerprints.setdefault(source.dataset.root.resolve().name, [])
        fingerprints += [stats[sample].fingerprint for sample in source.samples]
    return Selection(
        [*counted, *pseudo],
        unlabelled,
        validation,
        sets,
        samples_by_class=[
            [(src, s) for src in counted for s in src.samples if pixels[s][index]]
            for index in range(len(classes))
        ],
        class_pixels=class_pixels,
        thermal_range=_compute_thermal_range(train, stats),
        has_night=any(stats[sample].time_of_day == "night" for sample in labelled),
        fingerprint=hashlib.sha256(repr((names, class_pixels.tolist())).encode()).hexdigest(),
        image_fingerprints=image_fingerprints,
    )


def _create_source(
    name: str, dataset: Dataset, ratio: float, class_map: ClassMap, sets: LabelSets
) -> Source:
    members = {index: [index] for index in range(len(dataset.classes))} | dataset.partial
    to_model = np.full(NO_LABEL + 1, NO_LABEL, np.uint8)
    for label, ids in members.items():
        to_model[label] = sets.get_label(set().union(*map(class_map.get_candidate_ids, ids)))
    samples = [s for split in dataset.training_splits.values() for s in split.samples if s.labels]
    return Source(name, dataset, samples, ratio, class_map, to_model)


def _create_pseudo_sources(
    others: dict[str, Dataset], recipe: Recipe, classes: Sequence[str], sets: LabelSets
) -> list[Source]:
    """Create the sources of `distill.data`, with separate ratios for pairs and RGB-only frames."""
    if not (pseudo := others.get("distill.data")):
        return []
    class_map = pseudo.create_class_map(classes)
    source = _create_source("distill.data", pseudo, recipe.distill.share, class_map, sets)
    pairs = [sample for sample in source.samples if sample.thermal]
    rgb_only = [sample for sample in source.samples if not sample.thermal]
    if not (pairs and rgb_only):
        return [source]
    ratio = source.sampling_ratio * recipe.distill.without_thermal
    return [
        replace(source, samples=pairs, sampling_ratio=source.sampling_ratio - ratio),
        replace(source, samples=rgb_only, sampling_ratio=ratio),
    ]


def _list_split_usages(
    dataset: Dataset, others: dict[str, Dataset], recipe: Recipe
) -> list[SplitUsage]:
    usages = []
    for prefix, each in {"": dataset, **{f"{n}/": d for n, d in others.items()}}.items():
        splits = {name: split for name, split in each.training_splits.items() if any(split)}
        if not any(s.errors or any(f.labels for f in s.samples) for s in splits.values()):
            has_boxes = any(f.boxes for split in splits.values() for f in split.samples)
            hint = "; `spidermesh teach` makes masks from its boxes" if has_boxes else ""
            raise UserError(f"the train split of {each.root} has no labelled frames{hint}")
        usages += [SplitUsage(prefix + n, each, split, "train") for n, split in splits.items()]
        for name, split in each.held_out_splits.items():
            role: Role = "val" if name == "val" and each is dataset else "unused"
            usages.append(SplitUsage(prefix + name, each, split, role))
    val = dataset.splits.get("val")
    if val and not val.errors and not any(sample.labels for sample in val.samples):
        raise UserError(f"the val split of {dataset.root} has no labelled frames")
    if recipe.semi.unlabelled:
        split = open_unlabelled_dataset(recipe.semi.unlabelled)
        usages.append(SplitUsage("unlabelled", dataset, split, "unlabelled"))
    return usages


def _count_class_pixels(stats: SampleStats, source: Source, sets: LabelSets) -> np.ndarray:
    """Count pixels per class. A partial label that includes class 0 counts as that background."""
    counts = np.bincount(source.to_model, stats.label_pixels, NO_LABEL + 1).astype(np.int64)
    counts[0] += sum(counts[label] for label, classes in sets.sets.items() if 0 in classes)
    return counts[: sets.class_count]


def _sum_class_pixels(sources: list[Source], pixels: dict[Sample, np.ndarray]) -> np.ndarray:
    total = np.zeros(len(next(iter(pixels.values()))), np.int64)
    for source in sources:
        epochs = source.sampling_ratio / len(source.samples) * len(sources[0].samples)
        epochs = epochs / sum(each.sampling_ratio for each in sources) if len(sources) > 1 else 1
        counts = np.sum([pixels[sample] for sample in source.samples], axis=0)
        total += np.ceil(counts * epochs).astype(np.int64)
    return total


def _compute_thermal_range(samples: list[Sample], stats: Stats) -> tuple[int, int] | None:
    ranges = [stats[s].thermal_range for s in samples if stats[s].thermal_range]
    low, high = np.mean(np.array(ranges), axis=0) if ranges else (0, 0)
    return (round(low), round(high)) if high > low + 1 else None


def _group_by_origin(samples: list[Sample]) -> list[list[Sample]]:
    """Group each frame with its mirrored copy, so that no split separates them."""
    groups: dict[str, list[Sample]] = {}
    for sample in samples:
        groups.setdefault(sample.origin or sample.name, []).append(sample)
    return list(groups.values())


def _split_holdout(train: list[Sample], fraction: float) -> tuple[list[Sample], list[Sample]]:
    """Hold out the last `fraction`. A random subset would leak adjacent frames into training."""
    groups = _group_by_origin(train)
    boundary = max(1, round(len(groups) * (1 - fraction)))
    held_out = [group[0] for group in groups[boundary:]]
    return [sample for group in groups[:boundary] for sample in group], held_out


def hide_labels(
    train: list[Sample], stats: Stats, fraction: float, seed: int
) -> tuple[list[Sample], list[Sample]]:
    """Split `train` into labelled and unlabelled samples, with about `fraction` unlabelled.

    Every class stays present among the labelled samples. `seed` determines the split.
    """
    groups = _group_by_origin(train)
    order = np.random.default_rng(seed).permutation(len(groups)).tolist()
    has_class = np.array([stats[groups[index][0]].label_pixels[:NO_LABEL] > 0 for index in order])
    required = {order[position] for position in has_class.argmax(0)[has_class.any(0)]}
    order.sort(key=lambda index: index not in required)
    count = max(1, len(required), round(len(groups) * (1 - fraction)))
    labelled = {sample for index in order[:count] for sample in groups[index]}
    return [s for s in train if s in labelled], [s for s in train if s not in labelled]
