"""Class matching by name, partial labels, and training on several datasets."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from devtools.samples import (
    compute_iou,
    render_frame,
    write_classes,
    write_frame,
)
from spidermesh_ros import DEFAULT_MODEL, Segmenter
from spidermesh_ros.classes import CAMVID, MFNET, STREET, get_class_names
from spidermesh_ros.errors import UserError
from spidermesh_ros.models.model_file import ModelFile
from spidermesh_ros.models.network_io import load_network
from spidermesh_training.data.class_map import ClassMap, parse_map
from spidermesh_training.data.labels import LabelSets
from spidermesh_training.data.layouts import open_dataset
from spidermesh_training.engine.distillation import LwfLoss
from spidermesh_training.engine.initialization import ModelInitializer
from spidermesh_training.engine.losses import (
    compute_class_weights,
    compute_segmentation_loss,
    create_membership_matrix,
)
from spidermesh_training.recipe import load_recipe
from spidermesh_training.recipe_sections import Loss


def get_target_names(class_map):
    ids = class_map.to_data[: len(class_map.model)]
    return [class_map.data[index] if index < 255 else None for index in ids]


def test_classes_match_by_name_synonym_superclass_and_override():
    model = ["_background_", "Pedestrians", "truck", "side-walk", "deer", "moose"]
    data = ["other", "person", "Car", "pavement", "animal", "rail"]
    class_map = ClassMap(model, data, 0, parse_map(["animal=deer"]))
    assert get_target_names(class_map) == ["other", "person", "Car", "pavement", "animal", "other"]
    description = "\n".join(class_map.describe_mapping())
    assert all(
        fragment in description for fragment in ("truck=Car", "taken as other: moose", "data: rail")
    )
    case_sensitive = ClassMap(["Person", "person"], ["person", "Person"], None)
    assert get_target_names(case_sensitive) == ["Person", "person"]
    assert get_target_names(ClassMap(["car", "sky"], ["truck", "sky"], None)) == [None, "sky"]
    assert ClassMap(["car", "sky"], ["truck", "sky"], None).get_candidate_ids(0) == {0}


@pytest.mark.parametrize(
    ("option", "cause"),
    [("car=kar", "no class is called 'kar'"), ("sky=pole", "one class list"), ("car", "=")],
)
def test_invalid_map_error_names_cause(option, cause):
    with pytest.raises(UserError, match=cause):
        ClassMap(get_class_names(CAMVID), get_class_names(MFNET), 0, parse_map([option]))


def test_background_candidates_are_unlabelled_classes():
    street = get_class_names(STREET)
    mfnet = ClassMap(street, get_class_names(MFNET), 0)
    assert mfnet.get_candidate_ids(0) == {0, 9, 10, 11, 12, 13}
    camvid = ClassMap(street, get_class_names(CAMVID), None)
    assert camvid.get_candidate_ids(get_class_names(CAMVID).index("pole")) == {0, 3, 4, 5, 6, 7, 8}
    assert camvid.get_candidate_ids(get_class_names(CAMVID).index("bicyclist")) == {2}


def test_partial_label_loss_depends_only_on_probability_sum():
    torch.manual_seed(0)
    sets = LabelSets(4)
    labels = torch.tensor([[[1, sets.get_label({0, 2}), sets.get_label({0, 2, 3}), 255]]])
    logits, weights = torch.randn(1, 4, 1, 4), compute_class_weights(np.ones(4), 0)
    p = logits.softmax(1)[0, :, 0]

    def compute_loss(logits, **settings):
        return compute_segmentation_loss(
            logits, labels, weights, Loss(**settings), create_membership_matrix(sets)
        )

    expected = -torch.stack([p[1, 0], p[[0, 2], 1].sum(), p[[0, 2, 3], 2].sum()]).log().mean()
    torch.testing.assert_close(compute_loss(logits), expected)
    labels[0, 0, 0] = 2
    swapped = logits.clone()
    swapped[0, [0, 2], 0, 1] = logits[0, [2, 0], 0, 1]
    torch.testing.assert_close(compute_loss(swapped, dice=1), compute_loss(logits, dice=1))


def test_lwf_loss_is_zero_until_inherited_logits_change():
    start, names = ModelFile.open("spidermesh-lite-mfnet"), [*get_class_names(MFNET), "deer"]
    sets = LabelSets(10)
    labels = torch.full((1, 32, 48), sets.get_label(range(9)))
    lwf_loss = LwfLoss(start, ClassMap(get_class_names(MFNET), names, 0), sets)
    inputs = torch.rand(1, 4, 64, 96).split(3, dim=1)
    logits = F.pad(
        load_network(start).predict_coarse(*inputs).logits, (0, 0, 0, 0, 0, 1), value=7.0
    )
    assert lwf_loss(inputs, logits, labels).item() == pytest.approx(0, abs=1e-5)
    logits[:, 4] += 20
    assert lwf_loss(inputs, logits, labels) > 1


@pytest.mark.parametrize(
    ("start", "replaceable"),
    [
        (DEFAULT_MODEL, "unlabeled, road, pavement, building, vegetation, sky"),
        ("spidermesh-lite-mfnet", "unlabeled"),
    ],
)
def test_adding_class_preserves_existing_predictions(start, replaceable, cli, tmp_path):
    data, size = tmp_path / "data", (192, 256)
    write_classes(data, ["background", "cloud"])
    for index in range(6):
        rgb, thermal, _ = render_frame(index * 5, size)
        sky = (thermal < np.percentile(thermal, 12)) & (np.arange(size[0])[:, None] < size[0] / 2)
        write_frame(data / "train", str(index), (rgb, thermal, sky.astype(np.uint8)))
    changes = ["steps=20", "batch_size=2", "model.input_size=[192,256]", "validations=1"]
    changes += [f"model.start_from={start}"]
    output = cli("train", "add-classes", f"data={data}", f"out={tmp_path}/run", *changes)
    assert f"may take pixels from: {replaceable}\n" in output
    file = ModelFile.open(tmp_path / "run/model.safetensors")
    old, model = Segmenter.load(start, "torch", "cpu", size), Segmenter.load(file, "torch", "cpu")
    assert (model.classes, file.spec.format) == ([*old.classes, "cloud"], 2)
    before, after = (each(rgb, thermal).labels for each in (old, model))
    new = len(old.classes)
    assert compute_iou(after, sky * new, new) > 0.3
    assert ((after == new) | (after == before)).mean() > 0.999
    assert (after[(before > 0) & (before < 9)] == new).mean() < 0.01

    # Fine-tuning on other classes drops the side branch.
    start = ModelInitializer(
        load_recipe("finetune", ["data=d", "out=o", f"model.start_from={file.path}"]),
        open_dataset(data),
    )
    assert not start.create_network(None).added


def test_scenery_absent_from_dataset_is_folded_into_background(dataset):
    start = ModelInitializer(load_recipe("finetune", ["data=d", "out=o"]), open_dataset(dataset))
    inputs = torch.rand(1, 4, 64, 96).split(3, dim=1)
    old = load_network(ModelFile.open(DEFAULT_MODEL)).predict_coarse(*inputs).logits.softmax(1)
    new = start.create_network(None).eval().predict_coarse(*inputs).logits.softmax(1)
    torch.testing.assert_close(new[:, 1:], old[:, 1:9])
    torch.testing.assert_close(new[:, 0], old[:, 0] + old[:, 9:].sum(1))
