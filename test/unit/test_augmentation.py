"""Sampling of examples, and their geometric and photometric augmentation."""

import shutil

import numpy as np
import pytest
import torch
from batches import CPU, create_crops, create_sampler, draw_batch, render_planes

from devtools.samples import SMALL, make_dataset, render_frame, write_classes, write_frame
from spidermesh_ros.classes import CAMVID, NO_LABEL, STREET, get_class_names
from spidermesh_ros.errors import UserError
from spidermesh_training.data.augment import draw_paste, draw_random_warp, warp_frames
from spidermesh_training.data.batch_augment import draw_erased_masks
from spidermesh_training.data.batch_random import apply_where
from spidermesh_training.data.batches import create_batch_iterator
from spidermesh_training.data.labels import LabelSets
from spidermesh_training.data.outliers import OutlierExposure
from spidermesh_training.data.photometric import occlude_objects
from spidermesh_training.recipe_sections import Augment

CAR, PERSON, ROAD, PAVEMENT = 1, 2, 9, 10


def warp_planes(frames, settings, size, weights, seed=0):
    rng = np.random.default_rng(seed)
    warps = [
        draw_random_warp(each.shape[1:], each[4, ::4, ::4].numpy(), settings, size, weights, rng)
        for each in frames
    ]
    images, labels, _ = warp_frames(frames, warps)
    return torch.cat([(255 * images).round().byte(), labels], 1)


@pytest.mark.parametrize("flip", [0, 1])
def test_default_warp_is_identity_or_flip_beside_larger_frame(flip):
    frames = [render_planes(), render_planes(1, (120, 200))]
    warped = warp_planes(frames, Augment(flip=flip), SMALL, np.ones(9))
    assert torch.equal(warped[0], frames[0].flip([2] * flip))


@pytest.mark.parametrize("rotation", [0, 1])
def test_warp_keeps_labels_aligned_and_includes_rare_class(rotation):
    labels = torch.zeros(480, 640, dtype=torch.uint8)
    labels[20:70, 560:620] = 1
    frames = [torch.stack([*[labels * 200] * 4, labels])] * 8
    settings = Augment(trim=0.02, scale=(0.3, 2), rare_class_focus=1, rotation=rotation)
    for red, _, _, thermal, actual in warp_planes(frames, settings, (224, 320), np.eye(2)[1]):
        assert (actual == 1).any()
        assert ((thermal > 100) != (actual == 1)).sum() <= 4
        assert torch.equal(red, thermal)


@pytest.mark.parametrize("seed", range(4))
def test_paste_copies_both_cameras_and_preserves_rows(seed):
    donor = render_planes().repeat_interleave(4, 1).repeat_interleave(4, 2)
    grid = donor[4, ::4, ::4].numpy()
    paste = draw_paste(grid, grid, CAR, np.random.default_rng(seed))
    pasted = paste(0 * donor, donor)
    assert torch.equal((pasted[4] == CAR).sum(1), (donor[4] == CAR).sum(1))
    assert torch.equal(pasted.sum((1, 2)), donor[:, donor[4] == CAR].sum(1))
    smaller = paste(0 * render_planes(), donor)
    assert (smaller[4] == CAR).sum() * 16 == (donor[4] == CAR).sum()


def test_cutout_and_camera_dropout_masks_have_expected_area():
    def draw_masks(**settings):
        torch.manual_seed(0)
        images, present = torch.empty(40, 3, 100, 200), torch.ones(40, 1, 1, 1, dtype=torch.bool)
        return torch.cat(
            draw_erased_masks(images, present, present, Augment(**settings)), 1
        ).numpy()

    assert (draw_masks(m_cutout=1).sum((2, 3)) == (30 * 60, 0)).all()
    assert (draw_masks(cutout=1).all(1).sum((1, 2)) == 30 * 60).all()
    dropped = draw_masks(camera_dropout=1, m_cutout=1).mean((2, 3))
    assert set(map(tuple, dropped)) == {(0, 1), (1, 0)}
    assert not draw_masks(narrow_thermal=1, m_cutout=1)[:, 0].any()


def test_glare_dusk_and_darkness_are_included_in_corruption_mask(dataset):
    plain, glare = draw_batch(dataset), draw_batch(dataset, m_cutout=1, glare=1)
    is_day = plain["rgb"].mean((1, 2, 3)) > 80
    assert plain["blind"][~is_day, 0].mean() > 0.3 > 0.05 > plain["blind"][is_day, 0].mean()
    changed = (glare["rgb"] != plain["rgb"]).any(3)
    assert glare["rgb"][is_day][changed[is_day]].mean() > 220
    assert glare["blind"][:, 0][changed[:, ::4, ::4]].all()
    assert changed.mean() == pytest.approx(0.09, abs=0.01)
    dusk = draw_batch(dataset, dusk=1)
    assert dusk["blind"][:, 0].all()
    assert dusk["rgb"].mean() < 0.35 * plain["rgb"].mean()


@pytest.mark.parametrize("black_hot", [0, 1])
def test_photometric_augmentation_preserves_geometry_and_padding(black_hot, dataset):
    effects = {"other_rgb": 1, "other_thermal": 1, "color_jitter": 0.3, "thermal_jitter": 0.3}
    before = draw_batch(dataset, scale=[0.6, 0.6])
    after = draw_batch(dataset, scale=[0.6, 0.6], black_hot=black_hot, **effects)
    np.testing.assert_array_equal(after["labels"], before["labels"])
    margin = before["labels"] == NO_LABEL
    assert margin.mean() == pytest.approx(1 - 0.6**2, abs=0.02)
    assert not (after["thermal"][margin].any() or after["rgb"][margin].any())
    assert (after["rgb"] != before["rgb"]).any((1, 2, 3)).all()
    for old, new, inside in zip(before["thermal"], after["thermal"], ~margin, strict=True):
        assert np.corrcoef(old[inside], new[inside])[0, 1] * (1 - 2 * black_hot) > 0.25


def test_cpu_applies_effect_only_to_selected_examples():
    images, counts = torch.arange(4.0).view(4, 1, 1, 1), []
    result = apply_where(images > 1, lambda each: counts.append(len(each)) or -each, images)
    assert (result.flatten().tolist(), counts) == ([0, 1, -2, -3], [2])


def test_occlude_objects_removes_people_from_rgb():
    people = torch.zeros(1, 1, 100, 200, dtype=torch.bool)
    people[..., 30:70, 90:105] = True
    assert occlude_objects(people.float(), people)[people].max() < 0.35


@pytest.mark.parametrize("setting", ["close_up", "paste_people"])
def test_augmentation_increases_person_pixel_fraction(setting, dataset):
    plain, augmented = draw_batch(dataset), draw_batch(dataset, **{setting: 1})
    assert (augmented["labels"] == PERSON).mean() > 1.5 * (plain["labels"] == PERSON).mean()


def test_grey_as_thermal_feeds_rgb_to_thermal_input(tmp_path):
    write_classes(tmp_path, get_class_names(STREET))
    rgb, _, labels = render_frame(0, SMALL)
    write_frame(tmp_path / "train", "photo", (rgb, labels), ("rgb", "labels"))
    batch = draw_batch(tmp_path, 2, grey_as_thermal=1, camera_dropout=1)
    assert not batch["rgb"].any()
    for thermal in batch["thermal"]:
        assert np.corrcoef(thermal.ravel(), rgb.mean(2).ravel())[0, 1] > 0.9


def test_generated_frames_have_the_street_classes(dataset):
    assert ((draw_batch(dataset, 2, generated=1)["labels"] == ROAD).mean((1, 2)) > 0.1).all()


def test_outliers_change_pixels_and_are_never_ground(dataset):
    plain, batch = draw_batch(dataset), draw_batch(dataset, outliers=1)
    relabelled, changed = batch["labels"] != plain["labels"], (batch["rgb"] != plain["rgb"]).any(3)
    assert relabelled.any((1, 2)).all()
    assert (relabelled & changed).sum() > 0.8 * (relabelled | changed).sum()
    for label in np.unique(batch["labels"][relabelled]):
        assert not batch["label_sets"][label] & {ROAD, PAVEMENT}


def test_blank_views_are_smooth_and_never_ground(dataset):
    batch = draw_batch(dataset, blank_views=1)
    (label,) = np.unique(batch["labels"])
    names = {STREET[index].name for index in batch["label_sets"][label]}
    assert names == {"unlabeled", "building", "sky"}
    assert batch["rgb"].std((1, 2)).mean() < 0.5 * draw_batch(dataset)["rgb"].std((1, 2)).mean()


def test_outlier_exposure_needs_a_class_for_obstacles():
    with pytest.raises(UserError, match="need a class named background"):
        OutlierExposure(["road", "car"], LabelSets(2), 1, 0)
    crops, names = create_crops(), get_class_names(CAMVID)
    exposure = OutlierExposure(names, LabelSets(len(names)), 0, 1)
    assert exposure(crops["images"], crops["labels"], crops["in_frame"])[1].unique() == 254


def test_mixed_single_camera_datasets_follow_sampling_ratios(dataset, tmp_path):
    rgb_only, thermal_only = (make_dataset(tmp_path / n, 3, 0, (90, 120)) for n in ("a", "b"))
    shutil.rmtree(rgb_only / "train/thermal")
    shutil.rmtree(thermal_only / "train/rgb")
    write_classes(rgb_only, ["background", "automobile", "walker", *"abcdef"])
    changes = [f"mix.a={{data: {rgb_only}, share: 0.5, map: {{walker: person}}}}"]
    changes += [f"mix.b={{data: {thermal_only}, share: 0.25}}"]
    batch = draw_batch(dataset, 200, changes, black_hot=1)
    lacks_thermal = ~batch["thermal"].any((1, 2))
    assert lacks_thermal.sum() == pytest.approx(100, abs=20)
    assert (~batch["rgb"].any((1, 2, 3))).sum() == pytest.approx(50, abs=18)
    assert batch["blind"][lacks_thermal, 1].all()
    *classes, partial = np.unique(batch["labels"][lacks_thermal])
    assert classes == [CAR, PERSON]
    assert batch["label_sets"][partial] == set(range(14)) - {CAR, PERSON}

    leaky = make_dataset(tmp_path / "leaky", train=7, val=0)
    with pytest.raises(UserError, match=r"val \(0006D.png\) and mix.a/train"):
        create_sampler(dataset, [f"mix.a.data={leaky}", "mix.a.share=0.1"])


def test_rgb_only_frames_never_lose_rgb(dataset):
    for directory in dataset.glob("*/thermal"):
        shutil.rmtree(directory)
    batch = draw_batch(dataset, camera_dropout=1, dusk=1)
    np.testing.assert_array_equal(batch["rgb"], draw_batch(dataset)["rgb"])


def test_batches_do_not_depend_on_cache_workers_or_first_step(dataset):
    cached, streamed = (create_sampler(dataset, paste=1, scale=[0.7, 2])[0] for _ in range(2))
    frame_bytes = 5 * SMALL[0] * SMALL[1]
    assert cached.cache.cache_frames(cached.samples, {CPU: 4.5 * frame_bytes}) == [4]
    batches = create_batch_iterator(cached, 4, 0, CPU)
    expected = [next(batches) for _ in range(3)][-1]
    actual = next(create_batch_iterator(streamed, 4, 2, CPU, workers=2))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    shard = next(create_batch_iterator(streamed, 4, 2, CPU, shard=(1, 2)))
    assert torch.equal(shard["labels"], expected["labels"][1::2])
