"""Lower bounds on the bundled weights' accuracy on real frames, as docs/cards reports it."""

import cv2
import numpy as np
import pytest
import torch

from devtools.model_metrics import (
    THERMAL_TRANSFORMS,
    measure_demand,
    read_val_frames,
    score_thermal_transform,
)
from devtools.samples import compute_iou, render_blank_wall, render_frame
from spidermesh_ros import Segmenter
from spidermesh_ros.classes import CAMVID, MFNET, get_class_names
from spidermesh_ros.media.images import read_thermal
from spidermesh_training.data.layouts import open_dataset


@pytest.fixture(scope="module")
def msrs(shared):
    return open_dataset(shared / "data/msrs")


@pytest.fixture(scope="module")
def camvid(shared):
    dataset = open_dataset(shared / "data/camvid")
    return [dataset.read_frame(sample) for sample in dataset.get_samples("val")[::10]]


@pytest.mark.slow
def test_thermal_transforms_reduce_miou_within_limits(segmenter, msrs):
    def compute_miou(name):
        return score_thermal_transform(segmenter, msrs, THERMAL_TRANSFORMS[name], 4)["miou"]

    baseline = compute_miou("as recorded")
    assert baseline > 62
    allowed = {"16-bit counts": 1, "half resolution": 3, "4 pixels left": 4, "black-hot": 3}
    for name, loss in allowed.items():
        assert compute_miou(name) >= baseline - loss, name


def test_auxiliary_head_segments_msrs(msrs):
    head = Segmenter.load(backend="torch", device="cpu", head="auxiliary")
    assert (
        score_thermal_transform(head, msrs, THERMAL_TRANSFORMS["as recorded"], stride=6)["miou"]
        > 50
    )


def test_people_and_cars_are_detected_in_flir_images(segmenter, shared):
    roadscene = open_dataset(shared / "data/roadscene")
    boxes = score_thermal_transform(segmenter, roadscene, THERMAL_TRANSFORMS["as recorded"])[
        "boxes"
    ]
    assert boxes["person"]["found"] > 81
    assert boxes["car"]["found"] > 85
    assert min(boxes["person"]["inside"], boxes["car"]["inside"]) > 80
    inverted = score_thermal_transform(segmenter, roadscene, THERMAL_TRANSFORMS["black-hot"])[
        "boxes"
    ]
    assert inverted["person"]["found"] > 78


@pytest.mark.parametrize("color", [(220, 220, 215), (120, 120, 120), (150, 90, 70), (40, 40, 45)])
def test_blank_wall_is_not_labelled_drivable(segmenter, color):
    drivable_ids = [segmenter.classes.index(name) for name in ("road", "pavement")]
    assert np.isin(segmenter(*render_blank_wall(color)).labels, drivable_ids).mean() < 0.1


def test_thermal_only_raw_counts_segment_cars_and_drivable_lane(segmenter, shared):
    for path in (shared / "data/thermal16").glob("drive*"):
        names = np.array(segmenter.classes)[segmenter(None, read_thermal(path)).labels]
        assert (names == "car").mean() > 0.005, path.name
        assert (names[330:400, 280:360] == "road").mean() > 0.95, path.name


def test_rgb_demand_rises_in_corrupted_patches_and_at_night(segmenter, msrs):
    metrics = measure_demand(segmenter, read_val_frames(msrs, stride=6))
    assert min(metrics["rise when blanked"], metrics["rise when overexposed"]) >= 0.1
    assert metrics["night"] > metrics["day"]
    assert min(metrics["rgb spread"], metrics["thermal spread"]) > 0.01


def test_road_cars_and_people_are_found_without_thermal(segmenter, camvid):
    labels = cv2.vconcat([segmenter(frame.rgb).labels for frame in camvid])
    truth = cv2.vconcat([frame.labels for frame in camvid])
    truth[truth == get_class_names(CAMVID).index("bicyclist")] = get_class_names(CAMVID).index(
        "pedestrian"
    )
    floors = {"road": 0.9, "pavement": 0.72, "car": 0.5, "person": 0.45}
    for name, minimum in floors.items():
        expected = truth == get_class_names(CAMVID).index(name.replace("person", "pedestrian"))
        assert compute_iou(labels == segmenter.classes.index(name), expected, 1) > minimum, name


def test_nine_class_model_folds_scenery_into_unlabeled():
    nine, street = (
        Segmenter.load(name, "torch", "cpu", precision="float32")
        for name in ("spidermesh-lite-mfnet", "spidermesh-street")
    )
    assert nine.classes == get_class_names(MFNET) == street.classes[:9]
    folded, unfolded = (model(*render_frame()[:2]) for model in (nine, street))
    assert (folded.labels == np.where(unfolded.labels < 9, unfolded.labels, 0)).mean() > 0.995
    # Class 0's probability is the sum over the folded classes.
    summed, separate = (
        torch.tensor(each.get_network_logits()).softmax(0) for each in (folded, unfolded)
    )
    torch.testing.assert_close(summed[0], separate[0] + separate[9:].sum(0), atol=1e-4, rtol=0)


def test_mmfanet_finds_road_pavement_cars_and_people(camvid):
    model = Segmenter.load("mmfanet-camvid", device="cpu")
    labels = cv2.vconcat([model(frame.rgb).labels for frame in camvid])
    truth = cv2.vconcat([frame.labels for frame in camvid])
    for name, minimum in {"road": 0.9, "pavement": 0.8, "car": 0.7, "pedestrian": 0.5}.items():
        assert compute_iou(labels, truth, model.classes.index(name)) > minimum, name
