"""Distillation from a model file, and narrowing of partial labels."""

import pytest
import torch
from batches import CPU, create_sampler

from devtools.samples import render_frame
from spidermesh_ros import DEFAULT_MODEL
from spidermesh_ros.classes import CAMVID, MFNET, NO_LABEL
from spidermesh_ros.errors import UserError
from spidermesh_ros.inference.optimization.graph import Normalize
from spidermesh_ros.models.model_file import ModelFile
from spidermesh_ros.models.network_io import load_network
from spidermesh_training.data.labels import LabelSets
from spidermesh_training.engine.teacher import Teacher
from spidermesh_training.recipe_sections import Distill

SETTINGS = Distill(model=DEFAULT_MODEL, narrow_labels=0.3)
FILE = ModelFile.open(DEFAULT_MODEL)


def test_divergence_is_zero_for_the_teachers_own_classes_folded_into_background():
    images = tuple(torch.from_numpy(each)[None] for each in render_frame(0, (64, 96))[:2])
    teacher = Teacher(SETTINGS, FILE.spec.replace_fields(classes=MFNET), LabelSets(9), CPU)
    own = load_network(FILE).predict_coarse(*Normalize(FILE.spec.normalization)(*images)).logits
    logits = own[:, :9].clone()
    logits[:, 0] = own[:, [0, *range(9, 14)]].logsumexp(1)
    in_view = torch.ones(1, 64, 96, dtype=torch.bool)
    assert teacher.compute_divergence(images, logits, in_view) < 1e-5
    logits[:, 4, :8] += 30
    assert teacher.compute_divergence(images, logits, in_view) > 1
    in_view[:, :32] = False
    assert teacher.compute_divergence(images, logits, in_view) < 1e-5


def test_narrowing_keeps_one_or_two_probable_classes_that_the_label_allows():
    sets = LabelSets(14)
    partial = sets.get_label({0, 9, 10, 11})
    labels = torch.tensor([[2, partial, partial, partial, NO_LABEL]], dtype=torch.uint8)
    probabilities = torch.zeros(14, 1, 5)
    probabilities[[1, 9, 10, 11], 0] = torch.tensor(
        [[0.9, 0.9, 0, 0, 0.9], [0, 0.08, 0.7, 0.4, 0.1], [0, 0.02, 0.3, 0.3, 0], [0, 0, 0, 0.3, 0]]
    )
    narrowed = Teacher(SETTINGS, FILE.spec, sets, CPU).narrow_labels(labels, probabilities)
    assert narrowed.tolist() == [[2, 9, sets.get_label({9, 10}), partial, 1]]


def test_cached_and_uncached_frames_get_the_same_narrowed_labels(dataset):
    results = []
    for free_bytes in (0, 1e9):
        sampler, _, _, frames = create_sampler(dataset)
        source = frames.sources[0]
        del source.samples[1:]
        sampler.cache.cache_frames(sampler.samples, {CPU: free_bytes})
        before = sampler.draw_example(0).frame.planes[4]
        Teacher(SETTINGS, FILE.spec, frames.label_sets, CPU).narrow_cached_labels(
            sampler.cache, [source]
        )
        results.append(sampler.draw_example(0).frame.planes[4])
    assert torch.equal(*results)
    assert torch.equal(results[0][before < 14], before[before < 14])
    assert (before < 14).float().mean() < 0.3 < 0.6 < (results[0] < 14).float().mean()


@pytest.mark.parametrize(
    ("student", "cause"),
    [
        (FILE.spec.replace_fields(classes=CAMVID), "lacks the classes pole"),
        (FILE.spec.replace_thermal({"equalize": False}), "thermal.equalize=True"),
    ],
)
def test_incompatible_teacher_error_names_cause(student, cause):
    with pytest.raises(UserError, match=cause):
        Teacher(SETTINGS, student, LabelSets(len(student.classes)), CPU)
