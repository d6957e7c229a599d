"""Tests of the teachers, `teach`, `adapt`, and the augmentations for small labelled data sets."""

import json
import os
import shutil
import subprocess

import cv2
import numpy as np
import pytest
import torch

from devtools.bags import RGB, START, write_bag
from devtools.samples import (
    SMALL,
    SPIDERMESH,
    compute_iou,
    make_dataset,
    render_frame,
    write_classes,
    write_frame,
)
from spidermesh_ros import DEFAULT_MODEL, Segmenter
from spidermesh_ros.classes import MFNET, STREET, ClassFile, get_class_names
from spidermesh_ros.errors import UserError
from spidermesh_ros.media.images import read_image, write_image
from spidermesh_ros.models.model_file import ModelFile, find_model
from spidermesh_ros.synthetic.scene import Street
from spidermesh_training.data.boxes import Box
from spidermesh_training.data.dataset import DatasetFrame, compute_dark_mask
from spidermesh_training.data.labels import LabelSets
from spidermesh_training.data.layouts import open_dataset
from spidermesh_training.data.selection import select_frames
from spidermesh_training.engine.dino_features import Backbone
from spidermesh_training.engine.pretrained import Runtime
from spidermesh_training.labelling.ensemble import Ensemble, GroundTruth
from spidermesh_training.labelling.job_identity import (
    JOB_FORMAT,
    get_model_identity,
    validate_stored_job,
)
from spidermesh_training.labelling.pseudo_labels import lock_job_directory
from spidermesh_training.labelling.teachers.dino import TeacherSpec
from spidermesh_training.labelling.teachers.dino_fitting import fit_teacher
from spidermesh_training.labelling.teachers.objects import Detection, merge_detections
from spidermesh_training.recipe import load_recipe

CPU = Runtime(torch.device("cpu"))


def select_training_frames(data, *changes):
    recipe = load_recipe("finetune", [f"data={data}", "out=unused", *changes])
    return recipe, select_frames(
        open_dataset(data), recipe, get_class_names(MFNET), uses_thermal=True
    )


@pytest.fixture
def teach_command(dataset, tmp_path):
    pairs = make_dataset(tmp_path / "pairs", train=2, val=0, size=(120, 160)) / "train"
    photos = make_dataset(tmp_path / "photos", train=2, val=0, size=(90, 120)) / "train/rgb"
    return "teach", dataset, pairs, photos, "--model", DEFAULT_MODEL, "--out", tmp_path / "t"


def test_pseudo_labels_are_trained_on_but_not_scored_by_default(
    teach_command, dataset, cli, cli_error, tmp_path
):
    assert "4 model-labelled frames" in cli(*teach_command)
    out = tmp_path / "t"
    labels = read_image(out / "1-train/labels/0000D.png")
    assert compute_iou(labels, render_frame(0, (120, 160)).labels, 1) > 0.4
    assert 255 in labels

    changes = [f"distill.data={out}", "distill.share=1", "distill.without_thermal=1"]
    _, frames = select_training_frames(dataset, *changes)
    assert [len(source.samples) for source in frames.sources] == [6, 2, 2]
    assert [source.sampling_ratio for source in frames.sources] == [0, 0, 1]

    eval_command = ("eval", out, "--split=1-train", "--no-signal-loss", "--out", tmp_path / "e")
    assert "model-labelled" in cli_error(*eval_command)
    assert "2 model-labelled" in cli(*eval_command, "--model-labelled")
    assert "labels are model-labelled" in (tmp_path / "e/report.html").read_text()
    assert "not empty" in cli_error("teach", dataset, out / "1-train", "--out", dataset)
    train_command = "train", "finetune", f"data={dataset}", f"out={tmp_path}/run"
    assert "not written by" in cli_error(*train_command, f"distill.data={dataset}")
    for modality in ("rgb", "thermal", "labels"):
        shutil.copy(dataset / f"val/{modality}/0006D.png", out / f"1-train/{modality}")
    assert "one frame is in val" in cli_error(*train_command, f"distill.data={out}")


def test_teach_resumes_and_preserves_corrected_label(teach_command, cli, cli_error, tmp_path):
    cli(*teach_command)
    deleted, corrected = sorted(tmp_path.glob("t/1-train/labels/*"))
    expected = deleted.read_bytes()
    deleted.unlink()
    write_image(corrected, np.ones((120, 160), np.uint8))
    cli(*teach_command)
    assert deleted.read_bytes() == expected
    assert read_image(corrected).all()
    assert "has changed or is missing" in cli_error(*teach_command[:3], *teach_command[4:])
    assert "no class is called 'kar'" in cli_error(*teach_command, "--map", "kar=car")


@pytest.mark.slow
@pytest.mark.parametrize("model", ["spidermesh-street", "spidermesh-lite-mfnet"])
def test_format_1_job_resumes_after_bundled_weights_change(
    model, dataset, cli, cli_error, tmp_path
):
    file_checksums = {
        "spidermesh-street": "23fda230e41242f8",
        "spidermesh-lite-mfnet": "4997184509f16280",
    }
    command = "teach", dataset / "val/rgb", "--out", tmp_path / "out", "--model"
    cli(*command, model)
    job_path, label_path = tmp_path / "out/teaching.json", min(tmp_path.glob("out/*/labels/*"))
    released_job = json.loads(job_path.read_text()) | {"format": 1, "model": file_checksums[model]}
    job_path.write_text(json.dumps(released_job))
    label_path.unlink()
    assert "other frames or options" in cli_error(*command, "mmfanet-camvid")
    cli(*command, model)
    assert label_path.exists()


def test_format_1_adapt_job_resumes_only_from_the_same_bundled_model(tmp_path):
    released_checksum = "e616bcfce4b090392053863f97ffdfa191a8f0f59a5d552f2f284be4b9fb4b2e"
    shutil.copy(find_model(DEFAULT_MODEL), copy_path := tmp_path / f"{DEFAULT_MODEL}.safetensors")
    job_path = tmp_path / "job.json"
    job_path.write_text(json.dumps({"format": 1, "start": released_checksum}))

    def create_job(model):
        file = ModelFile.open(model)
        return {"format": JOB_FORMAT, "start": get_model_identity(file.path, file.weights_sha256)}

    validate_stored_job(job_path, create_job(DEFAULT_MODEL))
    for other_model in (copy_path, "mmfanet-camvid"):
        with pytest.raises(UserError, match="other frames or options"):
            validate_stored_job(job_path, create_job(other_model))
    for text, message in {'{"format": 4}': "needs a newer", "{": "is damaged"}.items():
        job_path.write_text(text)
        with pytest.raises(UserError, match=message):
            validate_stored_job(job_path, create_job(DEFAULT_MODEL))


@pytest.mark.slow
def test_dino_teacher_fits_saves_and_skips_unsupported_frames(dataset, tmp_path):
    # Random backbone weights avoid a download, and their features still distinguish the frames.
    backbone = Backbone("small", CPU, pretrained=False)
    teacher = fit_teacher(open_dataset(dataset), backbone, 30, tmp_path / "features")
    rgb, thermal, truth = render_frame(2, SMALL)
    assert compute_iou(teacher(rgb, thermal).labels, truth, 1) > 0.3
    assert teacher(rgb, None).labels.shape == teacher(None, thermal).labels.shape == SMALL
    assert len(list((tmp_path / "features").iterdir())) == 12
    teacher.save(tmp_path / "teacher.safetensors")
    spec = TeacherSpec.from_file(tmp_path / "teacher.safetensors")
    assert (spec.classes, spec.thermal, spec.night) == (MFNET, True, True)

    teacher.spec = spec.model_copy(update={"night": False})
    ensemble = Ensemble(ClassFile(classes=STREET), LabelSets(14), teacher, None, False, ())
    assert (ensemble(DatasetFrame(rgb, thermal, None), True, None) == 255).all()
    by_day = ensemble(DatasetFrame(rgb, thermal, None), False, None)
    assert 0 not in by_day  # the teacher cannot distinguish background from road
    assert ensemble.sets.sets[254] == {0, 9, 10, 11, 12, 13}


@pytest.mark.slow
def test_daylight_teacher_labels_only_lit_scenery_at_night(tmp_path):
    target = ClassFile(classes=STREET)
    write_classes(tmp_path, [entry.model_dump(mode="json") for entry in STREET])
    rgb, thermal, _ = render_frame(0, SMALL)
    truth = cv2.resize(Street().render_full_labels(1), SMALL[::-1], interpolation=cv2.INTER_NEAREST)
    write_frame(tmp_path / "train", "0D", (rgb, thermal, truth))
    backbone = Backbone("small", CPU, pretrained=False)
    teacher = fit_teacher(open_dataset(tmp_path), backbone, 40, tmp_path / ".features")
    ensemble = Ensemble(target, LabelSets(14), teacher, None, False, ())
    labels = ensemble(DatasetFrame(rgb, thermal, None), True, None)
    assert compute_iou(labels, truth, 9) > 0.5
    assert not np.isin(labels, [*range(9), 11, 12]).any()
    assert {11, 13} in ensemble.sets.sets.values()
    assert (ensemble(DatasetFrame(rgb // 40, thermal, None), True, None) == 255).all()


def test_ensemble_preserves_ground_truth_and_labels_remaining_pixels(dataset):
    data, (rgb, thermal, truth) = open_dataset(dataset), render_frame(2, (360, 480))
    road_model = Segmenter.load("mmfanet-camvid", "torch", "cpu")
    ensemble = Ensemble(ClassFile(classes=STREET), LabelSets(14), road_model, None, False, ())
    by_day, by_night = (
        ensemble(DatasetFrame(rgb, thermal, truth), night, GroundTruth(data, None))
        for night in (0, 1)
    )
    for labels in (by_day, by_night):
        np.testing.assert_array_equal(np.where((labels > 0) & (labels < 9), labels, 0), truth)
    assert (by_day == 9).mean() > 0.05
    assert [ensemble.sets.sets[n] for n in np.unique(by_night[truth == 0])] == [{0, *range(9, 14)}]


def test_merge_detections_lowers_threshold_for_primary_or_both_cameras():
    def create_detection(left, score):
        return Detection(Box(2, np.array([left, 0, left + 0.1, 1])), score)

    primary = [create_detection(0, 0.85), create_detection(0.2, 0.4), create_detection(0.8, 0.5)]
    secondary = [
        create_detection(0.01, 0.99),
        create_detection(0.2, 0.85),
        create_detection(0.4, 0.85),
        create_detection(0.6, 0.95),
    ]
    confident, uncertain = (
        [box.corners[0] for box in boxes] for boxes in merge_detections([primary, secondary])
    )
    assert (sorted(confident), sorted(uncertain)) == ([0, 0.2, 0.6], [0.2, 0.4, 0.8])


@pytest.mark.slow
def test_teacher_download_failure_prints_one_line(dataset, tmp_path):
    command = [*SPIDERMESH, "teach", dataset / "train", "--out", tmp_path / "out"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "nothing")}
    process = subprocess.run(command, env=offline, capture_output=True, text=True)
    assert (process.returncode, len(process.stderr.splitlines())) == (1, 1), process.stderr
    assert "cannot download the teacher facebook/sam2" in process.stderr


@pytest.mark.slow
def test_adapt_labels_bag_and_keeps_start_model_after_regression(
    shared, teacher_downloads, tmp_path
):
    real = open_dataset(shared / "data/mfnet_subset")
    day_samples = [sample for sample in real.get_samples("train") if sample.name[-1] == "D"]
    frames = [real.read_frame(sample) for sample in day_samples[::4]]
    frames = sorted(frames, key=lambda frame: -(frame.labels == 1).sum())[:10]
    records = [(RGB, START + second, frame.rgb) for second, frame in enumerate(frames)]
    bag, out = write_bag(tmp_path / "drive", records), tmp_path / "out"
    # A learning rate of 1 degrades the model, so `adapt` must output the start model.
    options = ["--thermal=none", "--frames=5", "--set=steps=2", "--set=optimizer.rate=1"]
    command = [*SPIDERMESH, "adapt", bag, *options, "--set=batch_size=2", "--out", out]
    output = subprocess.check_output(command, env=teacher_downloads, text=True)
    assert "the start model" in output
    assert (out / "model.safetensors").read_bytes() == find_model(DEFAULT_MODEL).read_bytes()
    assert "masks are model-labelled" in (out / "report.html").read_text()
    label_path = min(out.glob("taught/train-1/labels/*"))
    assert compute_iou(read_image(label_path), frames[0].labels, 1) > 0.6
    train_names = {path.name for path in out.glob("taught/train-1/rgb/*")}
    assert not train_names & {path.name for path in out.glob("taught/val-1/rgb/*")}


def test_missing_teacher_file_is_reported_as_missing(tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        TeacherSpec.from_file(tmp_path / "teacher.safetensors")


def test_dark_mask_covers_night_but_not_day():
    night, day = (
        compute_dark_mask(render_frame(0, SMALL, daylight).rgb).mean() for daylight in (0, 1)
    )
    assert night > 0.3 > 0.05 > day


def test_teach_rejects_locked_output_directory(dataset, cli_error, tmp_path):
    with lock_job_directory(tmp_path / "out", {}):
        command = ["teach", dataset / "val/rgb", "--model=spidermesh-street"]
        assert "another process" in cli_error(*command, "--out", tmp_path / "out")
