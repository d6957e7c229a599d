"""Tests of the metrics, box files, `eval` command and HTML report."""

import json
import re
import shutil

import cv2
import numpy as np
import pytest
from sklearn.metrics import jaccard_score, recall_score
from trees import make_cityscapes

from devtools.samples import make_dataset, render_frame, write_classes, write_frame
from spidermesh_ros.classes import CITYSCAPES, MFNET, get_class_names
from spidermesh_ros.errors import UserError
from spidermesh_ros.media.images import read_image
from spidermesh_ros.models.model_file import ModelFile
from spidermesh_ros.models.network_io import create_spec, load_network, save_model
from spidermesh_ros.models.registry import create_network
from spidermesh_training.data.boxes import Box, read_boxes
from spidermesh_training.data.class_map import ClassMap
from spidermesh_training.data.labels import CITYSCAPES_IDS
from spidermesh_training.data.layouts import open_dataset
from spidermesh_training.evaluation.free_space_metrics import score_free_space, summarize_free_space
from spidermesh_training.evaluation.metrics import (
    compute_confusion_matrix,
    compute_mean_iou,
    compute_scores,
    score_boxes,
    summarize_box_scores,
)
from spidermesh_training.evaluation.scoring import FrameScore, score_labels, summarize_scores


@pytest.mark.parametrize("seed", range(20))
def test_scores_agree_with_scikit_learn(seed):
    random = np.random.default_rng(seed)
    count = int(random.integers(2, 30))
    values = [*random.choice(count, random.integers(1, count + 1), replace=False), 255]
    truth = random.choice(values, (3, 20, 30)).astype(np.uint8)
    predicted = np.where(
        random.random(truth.shape) < 0.5, truth, random.integers(255, size=truth.shape)
    )
    predicted = (predicted % count).astype(np.uint8)
    matrix = sum(
        compute_confusion_matrix(t, p, count) for t, p in zip(truth, predicted, strict=True)
    )
    scores = compute_scores(matrix, range(count))

    pair, present = (truth[truth != 255], predicted[truth != 255]), sorted(values[:-1])
    assert scores["miou"] == pytest.approx(
        100 * jaccard_score(*pair, labels=present, average="macro")
    )
    all_class_iou = jaccard_score(*pair, labels=range(count), average="macro", zero_division=0)
    assert scores["miou_all_classes"] == pytest.approx(100 * all_class_iou)
    recall = 100 * recall_score(*pair, labels=present, average=None)
    assert [scores["accuracy"][index] for index in present] == pytest.approx(recall)


def test_iou_counts_confusion_with_class_0():
    assert compute_scores(np.array([[80, 10], [5, 5]]), "ab")["iou"]["b"] == 25


def run_eval(cli, out, *arguments):
    cli("eval", *arguments, "--out", out, "--device=cpu")
    return json.loads((out / "metrics.json").read_text())


@pytest.mark.slow
def test_time_of_day_and_signal_loss_metrics_match_segmenter(cli, tmp_path, segmenter):
    root = make_dataset(tmp_path / "data", train=0, size=(240, 320))
    metrics = run_eval(cli, tmp_path / "out", root)
    data = open_dataset(root)
    rgb, thermal, truth = data.read_frame(data.get_samples("val")[1])  # the only night frame
    table = metrics["signal_loss"]
    cameras = {"both": (rgb, thermal), "rgb_only": (rgb, None), "thermal_only": (None, thermal)}
    for condition, images in cameras.items():
        labels = segmenter(*images).labels
        expected = compute_mean_iou(compute_confusion_matrix(truth, labels * (labels < 9), 9))
        assert table["main"][condition]["night"] == expected
    assert table["main"]["both"]["night"] == metrics["night"]["miou"]
    assert table["main"]["both"]["all"] == metrics["miou"] != table["auxiliary"]["both"]["all"]
    assert "guardrail" in metrics["absent"]
    assert metrics["iou"]["guardrail"] is None


def test_report_is_self_contained_and_escapes_names(cli, dataset, tmp_path):
    names = ["<script>alert(1)</script>", *get_class_names(MFNET)[1:]]
    write_classes(dataset, names)
    for path in dataset.glob("val/*/0006D.png"):
        path.rename(path.with_name('"><b onclick=x>.png'))
    bundled = ModelFile.open("spidermesh-lite-mfnet")
    spec = bundled.spec.replace_fields(classes=names)
    save_model(tmp_path / "m.safetensors", spec, load_network(bundled).state_dict())
    options = ["--model", tmp_path / "m.safetensors", "--backend=torch", "--no-signal-loss"]
    run_eval(cli, tmp_path / "out", dataset, *options)
    page = (tmp_path / "out/report.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert "&lt;b onclick=x&gt;" in page
    assert re.findall(r'(?:src|href)="(.{5})', page) == ["data:"] * page.count("<img")


def test_eval_rejects_unknown_classes_and_splits(cli_error, dataset, tmp_path, rgb_model):
    assert "no class is called 'x'" in cli_error("eval", dataset, "--map=x=car", "--out", tmp_path)
    write_classes(dataset, ["background", *"abcdefgh"])
    assert "--map" in cli_error("eval", dataset, "--model", rgb_model, "--out", tmp_path)
    assert "only train, val" in cli_error("eval", dataset, "--split=test", "--out", tmp_path)
    assert "dataset.yaml" in cli_error("eval", dataset / "val", "--out", tmp_path)


def test_eval_writes_cityscapes_label_ids(cli, cli_error, tmp_path):
    model, root = tmp_path / "m.safetensors", make_cityscapes(tmp_path / "city")
    spec = create_spec("mmfanet", CITYSCAPES).replace_fields(input_size=(64, 64))
    save_model(model, spec, create_network("mmfanet", 19).state_dict())
    options = [root, "--model", model, "--backend=torch"]
    assert "signal_loss" not in run_eval(cli, tmp_path / "val", *options)
    assert "no labelled pixel" in cli_error("eval", *options, "--split=test", "--out", tmp_path)
    cli("eval", *options, "--split=test", "--cityscapes-ids", "--out", tmp_path / "test")
    written = read_image(tmp_path / "test/cityscapes/town_000003_000019.png")
    assert written.shape == (96, 128)
    assert set(np.unique(written)) <= set(CITYSCAPES_IDS)


def test_box_scores_report_recall_precision_and_size_ranges():
    labels = np.zeros((100, 100), np.uint8)
    labels[0:50, 0:2] = labels[0:8, 50:51] = labels[90:100, 90:100] = 1
    corners = [(0, 0, 0.1, 0.5), (0.5, 0, 0.6, 0.08), (0.2, 0.2, 0.3, 0.24)]
    frame = score_boxes([Box(1, np.array(box)) for box in corners], labels, 3)
    result = summarize_box_scores([frame], ["none", "person", "car"], background=0)
    assert result["person"]["count"] == 2
    assert result["person"]["found"] == 50
    assert result["person"]["inside"] == pytest.approx(100 * 108 / 208)
    sizes = {
        size: (score["found"], score["count"])
        for size, score in result["person"]["by_size"].items()
    }
    assert sizes == {"tiny": (0, 1), "small": (0, 1), "medium": (None, 0), "large": (100, 1)}
    assert (result["car"]["found"], result["car"]["inside"]) == (None, None)


@pytest.mark.parametrize(
    "text",
    ["\ufeff1 0.5 0.5 0.2 0.4\r\n\r\n", "1\t0,5\t0,5\t0,2\t0,4", "1.0, .5, .5, .2, 4e-1 # near"],
)
def test_read_boxes_accepts_format_variants(text, tmp_path):
    (tmp_path / "a.txt").write_bytes(text.encode())
    ((class_id, corners),) = read_boxes(tmp_path / "a.txt", 3, 0)
    assert (class_id, corners.tolist()) == (1, pytest.approx([0.4, 0.3, 0.6, 0.7]))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1 320 240 50 80", "not pixels"),
        ("3 .5 .5 .1 .1", "from 0 to 2"),
        ("0 .5 .5 .1 .1", "is the background"),
        ("person .5 .5 .1 .1", "five numbers"),
        ("1 .5 .5 .1 nan", "shares"),
        ("1 .5 .5 0 .1", "no area"),
    ],
)
def test_invalid_box_line_is_reported(line, cause, tmp_path):
    (tmp_path / "a.txt").write_text(f"1 .5 .5 .1 .1\n{line}")
    with pytest.raises(UserError, match=f"a.txt, line 2 .*{cause}"):
        read_boxes(tmp_path / "a.txt", 3, 0)


def test_eval_scores_thermal_box_dataset_with_synonym_classes(cli, tmp_path):
    write_classes(tmp_path / "data", ["vehicle", "pedestrian"])
    _, thermal, labels = render_frame(0, daylight=0)
    write_frame(tmp_path / "data/val", "a", [thermal], ["thermal"])
    _, _, stats, _ = cv2.connectedComponentsWithStats((labels == 1).astype(np.uint8))
    left, top, width, height = max(stats[1:], key=lambda row: row[4])[:4] / (640, 480, 640, 480)
    car = f"0 {left + width / 2} {top + height / 2} {width} {height}"
    (tmp_path / "data/val/boxes").mkdir()
    (tmp_path / "data/val/boxes/a.txt").write_text(f"{car}\n1 0.5 0.1 0.1 0.15")
    metrics = run_eval(cli, tmp_path / "out", tmp_path / "data")
    assert [metrics["boxes"][name]["found"] for name in ("vehicle", "pedestrian")] == [100, 0]
    assert [metrics["objects"][name]["recall"] for name in ("vehicle", "pedestrian")] == [100, 0]
    assert "<h2>Objects</h2>" in (tmp_path / "out/report.html").read_text()
    assert (tmp_path / "out/report.html").read_text().count("A missed person") == 1


def test_scores_handle_unmatched_classes_and_count_drivable_errors(dataset):
    data, truth = open_dataset(dataset), np.array([[0, 0, 1, 2, 2, 2, 2]], np.uint8)
    labels = np.array([[0, 1, 2, 3, 3, 3, 0]], np.uint8)
    model = ["road", "sky", "automobile", "pedestrian"]

    def compute_summary(class_map):
        parts = score_labels(labels, truth, None, class_map, data)
        return summarize_scores([FrameScore(None, None, *parts)], class_map)

    with_background = compute_summary(data.create_class_map(model))
    assert [*with_background["iou"].values()][:3] == pytest.approx([100 * 2 / 3, 100, 75])
    assert with_background["called_drivable"] == {"person": 25, "vehicle": 0}
    without = compute_summary(ClassMap(model, ["wall", "car", "person"], None))
    assert [*without["iou"].values()] == [0, 100, 75]


def test_camvid_model_is_scored_on_other_datasets_without_map(shared, cli, tmp_path):
    for name in ("msrs", "m3fd"):
        shutil.copytree(
            shared / "data" / name / "val",
            tmp_path / name / "val",
            ignore=lambda _, names: sorted(names)[4:],
        )
        shutil.copy(shared / "data" / name / "dataset.yaml", tmp_path / name)
    model = ["--model=mmfanet-camvid"]
    assert run_eval(cli, tmp_path / "a", tmp_path / "msrs", *model)["iou"]["unlabeled"] > 50
    assert run_eval(cli, tmp_path / "b", tmp_path / "m3fd", *model)["boxes"]["car"]["count"]


def write_predictions(directory, data, transform=lambda labels: labels):
    directory.mkdir(parents=True)
    for path in (data / "val/labels").iterdir():
        cv2.imwrite(str(directory / path.name), transform(read_image(path)))
    return directory


def test_predicted_masks_score_like_their_model(cli, tmp_path):
    data, out = make_dataset(tmp_path / "data"), tmp_path / "out"
    cli("predict", data / "val/rgb", data / "val/thermal", "--out", tmp_path / "predicted")
    cli("eval", data, "--no-signal-loss", "--out", out)
    expected = json.loads((out / "metrics.json").read_text())
    options = "--predictions", tmp_path / "predicted", "--prediction-classes=spidermesh-street"
    cli("eval", data, *options, "--out", out)
    actual = json.loads((out / "metrics.json").read_text())
    assert (actual["confusion"], actual["model"]) == (expected["confusion"], "predicted")


def test_predicted_masks_must_be_complete_and_of_frame_size(cli, cli_error, tmp_path):
    data = make_dataset(tmp_path / "data")
    command = "eval", data, "--out", tmp_path / "out", "--predictions"
    exact = write_predictions(tmp_path / "exact", data)
    assert "mIoU 100.00" in cli(*command, exact)
    next(exact.iterdir()).unlink()
    assert "no prediction for 1 of" in cli_error(*command, exact)
    halved = write_predictions(tmp_path / "halved", data, lambda labels: labels[::2, ::2])
    assert "predict at that size" in cli_error(*command, halved)


def test_free_space_counts_obstacles_by_blocked_third_and_height():
    truth, free = np.ones((100, 100), np.uint8), np.ones((100, 100), np.uint8)
    truth[10:13, :10] = truth[30:33, :10] = truth[50, :10] = 2
    free[10, :10] = free[30, :9] = free[50] = 0
    counts = score_free_space(free, truth, ["unlabeled", "sidewalk", "obstacle"], ["pavement"])
    assert summarize_free_space([counts]) == {
        "obstacles_detected": 50,
        "obstacle_count": 2,
        "ground_blocked": pytest.approx(100 * 90 / 9930),
    }


@pytest.mark.slow
def test_default_model_detects_road_obstacles_and_leaves_ground_free(cli, shared, tmp_path):
    def score_dataset(name):
        cli("eval", shared / "data" / name, "--out", tmp_path / name)
        return json.loads((tmp_path / name / "metrics.json").read_text())["free_space"]

    assert score_dataset("road_obstacles")["obstacles_detected"] >= 84
    assert score_dataset("camvid")["ground_blocked"] <= 3
