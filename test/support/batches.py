"""Training batches for tests, from data sets on disk or from synthetic frames."""

import numpy as np
import torch

from devtools.samples import SMALL, render_frame
from spidermesh_ros.classes import STREET, get_class_names
from spidermesh_ros.models.network_io import create_spec
from spidermesh_training.data.batch_augment import BatchAugmenter
from spidermesh_training.data.batches import ExampleSampler, create_batch_iterator
from spidermesh_training.data.layouts import open_dataset
from spidermesh_training.data.selection import select_frames
from spidermesh_training.recipe import load_recipe

CPU = torch.device("cpu")


def create_sampler(root, changes=(), teacher=None, classes=STREET, **augment):
    """Return a sampler, its recipe, spec and frames. The only augmentations are `augment`."""
    overrides = [f"data={root}", "out=o", "model.classes=street", "augment={flip: 0}", *changes]
    overrides += [f"augment.{key}={value}" for key, value in augment.items()]
    recipe = load_recipe("finetune", overrides)
    frames = select_frames(open_dataset(root), recipe, get_class_names(classes), uses_thermal=True)
    spec = create_spec("spidermesh-small", classes).replace_fields(input_size=SMALL)
    return ExampleSampler(frames, spec, recipe, teacher), recipe, spec, frames


def draw_batch(root, count=12, changes=(), teacher=None, **augment):
    """Return an augmented batch of `count` examples as arrays, and the run's `label_sets`."""
    sampler, recipe, spec, frames = create_sampler(root, changes, teacher, **augment)
    sampler.cache.cache_frames(sampler.samples, {CPU: 1e9})
    torch.manual_seed(0)
    crops = next(create_batch_iterator(sampler, count, 0, CPU))
    batch = BatchAugmenter(spec, recipe, frames.label_sets)(crops)
    return {key: each.numpy() for key, each in batch.items()} | {
        "label_sets": frames.label_sets.sets
    }


def render_planes(index=0, size=SMALL):
    """Return a synthetic frame as 5xHxW planes."""
    return torch.from_numpy(np.dstack(render_frame(index, size))).permute(2, 0, 1).contiguous()


def create_crops(device=CPU):
    """Return two synthetic 64x96 crops, in the format of `create_batch_iterator`."""
    planes = torch.stack([render_planes(index, (64, 96)) for index in (0, 9)]).to(device)
    labels = planes[:, 4:]
    cameras = torch.ones(2, 2, dtype=torch.bool, device=device)
    return {
        "images": planes[:, :4] / 255,
        "labels": labels,
        "in_frame": labels < 255,
        "cameras": cameras,
    }


def load_test_recipe(name, *changes):
    return load_recipe(name, ["data=d", "out=o", *changes])
