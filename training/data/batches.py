"""Sampling of training examples, and their assembly into batches of crops on the device.

Each example is a function of the seed and its index, so a resumed run continues the same sequence.
"""

import itertools
from collections.abc import Generator, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from spidermesh_ros.classes import (
    CAR,
    MFNET,
    PERSON,
    SCENERY,
    STREET,
    get_class_names,
    get_superclass_name,
)
from spidermesh_ros.errors import UserError
from spidermesh_ros.models.model_file import ModelSpec
from spidermesh_ros.synthetic.scene import Street
from spidermesh_ros.utils.parallel import prefetch_map
from spidermesh_training.data.augment import (
    Paste,
    Warp,
    copy_to_device,
    draw_paste,
    draw_random_warp,
    draw_weighted_index,
    warp_frames,
)
from spidermesh_training.data.dataset import DatasetFrame, Sample
from spidermesh_training.data.frame_cache import Frame, FrameCache, TeacherFeatures
from spidermesh_training.data.selection import Selection, Source
from spidermesh_training.recipe import Recipe

Batch = dict[str, Tensor]
_LABELLED, _UNLABELLED, _GENERATED = 0, 1, 2  # ids of the random streams
_GENERATED_FRAME_COUNT = 100  # rendering takes longer than a training step on a GPU


class Example(NamedTuple):
    """A frame and the parameters of its geometric augmentation."""

    frame: Frame
    pastes: list[tuple[Paste, Frame]]  # each with its donor
    warp: Warp
    features: np.ndarray | None = None  # targets of `distill.features`
    unlabelled: "Example | None" = None

    def compose_planes(self, device: torch.device) -> Tensor:
        """Return the planes of the frame on `device`, with the objects pasted."""
        planes = copy_to_device(self.frame.planes, device)
        for paste, donor in self.pastes:
            planes = paste(planes, copy_to_device(donor.planes, device))
        return planes


class ExampleSampler:
    """An infinite, deterministic sequence of examples. It never reads device memory.

    Attributes:
        cache: The frames.
        samples: Every frame that an example may use, apart from the generated ones.

    Raises:
        UserError: `augment.generated` is set and the classes are neither `mfnet` nor `street`.
    """

    def __init__(
        self,
        frames: Selection,
        spec: ModelSpec,
        recipe: Recipe,
        teacher: TeacherFeatures | None = None,
    ) -> None:
        names = get_class_names(spec.classes)
        if recipe.augment.generated and names not in map(get_class_names, (MFNET, STREET)):
            raise UserError(
                "generated frames have the classes of mfnet or street; set augment.generated=0"
            )
        superclasses = [get_superclass_name(name) for name in names]
        people, cars, scenery = (np.isin(superclasses, group) for group in (PERSON, CAR, SCENERY))
        self._focus_weights = weights = frames.inverse_frequency_weights
        self._close_up_weights = weights * (people | cars)
        pastable = weights * (frames.class_pixels > 0) * ~scenery
        self._paste_settings = [
            (recipe.augment.paste, pastable),
            (recipe.augment.paste_people, pastable * people),
        ]
        self._frames, self._recipe, self._teacher = frames, recipe, teacher
        self._close_up = recipe.augment.model_copy(update={"scale": (2, 4), "rare_class_focus": 1})
        self._size = recipe.augment.crop or spec.input_size
        self._unlabelled_samples = [replace(sample, labels=None) for sample in frames.unlabelled]
        self._get_generated_frame = cache(self._generate_frame)
        self.cache = FrameCache(spec)
        self.samples: list[tuple[Source, Sample]] = [
            *((source, sample) for source in frames.sources for sample in source.samples),
            *((frames.sources[0], sample) for sample in self._unlabelled_samples),
        ]

    def draw_example(self, index: int) -> Example:
        """Return the example with the zero-based `index` in the run."""
        rng = np.random.default_rng([self._recipe.seed, _LABELLED, index])
        frame, settings = self._draw_frame(index, rng), self._recipe.augment
        label_grid, pastes = frame.label_grid, []
        for probability, weights in self._paste_settings:
            if rng.random() < probability and (drawn := self._draw_paste(frame, weights, rng)):
                paste, donor = drawn
                grids = (torch.from_numpy(grid)[None] for grid in (label_grid, donor.label_grid))
                label_grid = paste(*grids)[0].numpy()
                pastes.append(drawn)
        weights = self._focus_weights
        if rng.random() < settings.close_up:
            settings, weights = self._close_up, self._close_up_weights
        warp = draw_random_warp(frame.size, label_grid, settings, self._size, weights, rng)
        example = Example(frame, pastes, warp)
        if self._teacher:
            pasted = example.compose_planes(frame.planes.device)[:3].permute(1, 2, 0).numpy()
            targets = self._teacher.compute_targets(frame.get_rgb(), pasted, warp)
            example = example._replace(features=targets)
        if self._unlabelled_samples:
            example = example._replace(unlabelled=self._draw_unlabelled_example(index))
        return example

    def _draw_frame(self, index: int, rng: np.random.Generator) -> Frame:
        if rng.random() < self._recipe.augment.generated:
            return self._get_generated_frame(int(rng.integers(_GENERATED_FRAME_COUNT)))
        main, *others = self._frames.sources
        draw, read = rng.random() if others else 1, self.cache.read_frame
        for source in others:
            if (draw := draw - source.sampling_ratio) < 0:
                return read(source, source.samples[rng.integers(len(source.samples))])
        return read(main, self._get_sample(main.samples, _LABELLED, index))

    def _draw_unlabelled_example(self, index: int) -> Example:
        rng = np.random.default_rng([self._recipe.seed, _UNLABELLED, index])
        sample = self._get_sample(self._unlabelled_samples, _UNLABELLED, index)
        frame = self.cache.read_frame(self._frames.sources[0], sample)
        settings, weights = self._recipe.augment, self._focus_weights
        warp = draw_random_warp(frame.size, frame.label_grid, settings, self._size, weights, rng)
        return Example(frame, [], warp)

    def _get_sample(self, samples: Sequence[Sample], stream: int, index: int) -> Sample:
        epoch, position = divmod(index, len(samples))
        return samples[_get_permutation(len(samples), self._recipe.seed, stream, epoch)[position]]

    def _draw_paste(
        self, frame: Frame, weights: np.ndarray, rng: np.random.Generator
    ) -> tuple[Paste, Frame] | None:
        if not weights.any():
            return None
        class_id = draw_weighted_index(weights, rng)
        donors = self._frames.samples_by_class[class_id]
        donor = self.cache.read_frame(*donors[rng.integers(len(donors))])
        # Pasting from a donor that lacks a camera would leave a black region in that image.
        if any(own and not other for own, other in zip(frame.cameras, donor.cameras, strict=True)):
            return None
        paste = draw_paste(frame.label_grid, donor.label_grid, class_id, rng)
        return None if paste is None else (paste, donor)

    def _generate_frame(self, index: int) -> Frame:
        rng = np.random.default_rng([self._recipe.seed, _GENERATED, index])
        daylight = float(np.clip(rng.uniform(-1, 2), 0, 1))
        glare = daylight * float(np.clip(rng.uniform(-2, 1.5), 0, 1))
        street = Street(seed=int(rng.integers(1, 2**31)))
        time = rng.uniform(0, 30)
        frame = DatasetFrame(*street.render_view(time, daylight, glare))
        if len(self._focus_weights) > len(MFNET):
            frame = frame._replace(labels=street.render_full_labels(time))
        return self.cache.preprocess_frame(frame)


@lru_cache(maxsize=4)
def _get_permutation(count: int, seed: int, stream: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, stream, epoch, count]).permutation(count)


def crop_examples(examples: Sequence[Example], device: torch.device) -> Batch:
    """Apply the geometric augmentation of `examples` on `device`.

    Returns:
        `images`, `labels` and `in_frame`, as `warp_frames` describes them, and the Nx2 booleans
        `cameras`. Depending on the examples, also `features`, `unlabelled_images` and
        `unlabelled_in_frame`.
    """
    frames = [example.compose_planes(device) for example in examples]
    images, labels, in_frame = warp_frames(frames, [example.warp for example in examples])
    cameras = copy_to_device(torch.tensor([each.frame.cameras for each in examples]), device)
    crops = {"images": images, "labels": labels, "in_frame": in_frame, "cameras": cameras}
    if features := [each.features for each in examples if each.features is not None]:
        crops["features"] = copy_to_device(torch.from_numpy(np.stack(features)), device)
    if unlabelled := [each.unlabelled for each in examples if each.unlabelled]:
        extra = crop_examples(unlabelled, device)
        crops |= {f"unlabelled_{key}": extra[key] for key in ("images", "in_frame")}
    return crops


def create_batch_iterator(
    sampler: ExampleSampler,
    batch_size: int,
    first_step: int,
    device: torch.device,
    shard: tuple[int, int] = (0, 1),
    workers: int = 0,
) -> Generator[Batch, None, None]:
    """Yield this process's shard of each batch without end, as a result of `crop_examples`.

    Args:
        sampler: The example sequence.
        batch_size: Number of examples in a batch, over all processes.
        first_step: Index of the first batch.
        device: The device of the batches.
        shard: The index of this process, and the number of processes.
        workers: Number of threads that read frames in advance; 0 reads them on demand.
    """

    def draw_examples(step: int) -> list[Example]:
        indices = range(step * batch_size + shard[0], (step + 1) * batch_size, shard[1])
        return [sampler.draw_example(index) for index in indices]

    steps = itertools.count(first_step)
    drawn = prefetch_map(draw_examples, steps, workers) if workers else map(draw_examples, steps)
    for examples in drawn:
        yield crop_examples(examples, device)
