"""Tests of `spidermesh predict` and of its colour outputs."""

from contextlib import closing

import numpy as np
import pytest

from devtools.samples import SMALL, render_frame
from spidermesh_ros.classes import MFNET
from spidermesh_ros.media.images import read_image, write_image
from spidermesh_ros.media.video import VideoReader, VideoWriter
from spidermesh_ros.render.colors import colorize_labels, create_palette, draw_overlay


def test_directory_predictions_match_segmenter(cli, dataset, tmp_path, segmenter):
    (dataset / "val/rgb/0006D.png").rename(dataset / "val/rgb/0006D.JPG")
    cli(
        "predict",
        dataset / "val/rgb",
        dataset / "val/thermal",
        "--out",
        tmp_path / "o",
        "--device=cpu",
    )
    expected = segmenter(*render_frame(6, SMALL)[:2])
    for name in ("labels", "confidence", "demand_rgb", "demand_thermal"):
        written = read_image(tmp_path / "o" / name / "0006D.png")
        np.testing.assert_array_equal(written, getattr(expected, name))
    assert len(list((tmp_path / "o/overlay").iterdir())) == 3


def test_predict_accepts_rgb_rgba_rgbt_and_thermal_files(cli, tmp_path, segmenter):
    rgb, thermal, _ = render_frame()
    counts = thermal.astype(np.uint16) * 30
    cases = {
        "rgb": (rgb, (rgb, None)),
        "rgba": (np.dstack([rgb, np.full_like(thermal, 255)]), (rgb, None)),
        "four": (np.dstack([rgb, thermal]), (rgb, thermal)),
        "thermal": (counts, (None, counts)),
    }
    for name, (image, cameras) in cases.items():
        write_image(tmp_path / f"{name}.png", image)
        inputs = ["-"] * (name == "thermal") + [tmp_path / f"{name}.png"]
        cli("predict", *inputs, "--out", tmp_path / "o", "--outputs=labels", "--device=cpu")
        written = read_image(tmp_path / f"o/labels/{name}.png")
        np.testing.assert_array_equal(written, segmenter(*cameras).labels)


def write_video(path, images):
    with closing(VideoWriter(path, 5)) as video:
        for image in images:
            video.write(image if image.ndim == 3 else np.dstack([image] * 3))
    return path


def test_predict_pairs_videos_and_rejects_invalid_ones(cli, cli_error, tmp_path):
    frames = [render_frame(index, SMALL) for index in range(4)]
    rgb = write_video(tmp_path / "rgb.mp4", [frame.rgb for frame in frames])
    thermal = write_video(tmp_path / "thermal.mp4", [frame.thermal for frame in frames])
    cli("predict", rgb, thermal, "--out", tmp_path / "o")
    assert len(list(VideoReader(tmp_path / "o/overlay.mp4"))) == 4
    assert read_image(tmp_path / "o/labels/000003.png").shape == SMALL
    short = write_video(tmp_path / "short.mp4", [frames[0].thermal])
    command = "predict", rgb, short, "--thermal-offset=9", "--out", tmp_path / "o"
    assert "do not overlap in time" in cli_error(*command)
    short.write_bytes(b"not a video")
    assert "short.mp4" in cli_error("predict", short, "--out", tmp_path / "o")


def test_rgb_only_model_writes_no_demand_maps(cli, dataset, tmp_path, rgb_model):
    cli("predict", dataset / "val/rgb", "--model", rgb_model, "--out", tmp_path / "o")
    assert {p.name for p in (tmp_path / "o").glob("[a-z]*")} == {"labels", "confidence", "overlay"}


def test_dataset_labels_are_not_overwritten(cli_error, dataset):
    before = (dataset / "val/labels/0006D.png").read_bytes()
    assert "data set" in cli_error("predict", dataset / "val/rgb", "--out", dataset / "val")
    assert (dataset / "val/labels/0006D.png").read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.png"], "missing.png does not exist"),
        (["dataset.yaml"], "dataset.yaml: not an image"),
        (["val/rgb", "train/thermal"], "no partner"),
        (["val/rgb", "val/thermal/0006D.png"], "two images, two directories"),
        (["val/rgb", "--model", "nothing"], "spidermesh-lite-mfnet"),
        (["val/rgb", "--model", "dataset.yaml"], "not a model file"),
        (["val/rgb", "--backend", "tensorrt"], "openvino"),
        (["val/rgb", "--device", "cuda:63"], "not available"),
        (["val/rgb", "--input-size", "5", "5"], "input_size"),
        (["val/rgb", "--outputs", "label"], "labels"),
        (["val/rgb", "--colour"], "--colour"),
        ([], "rgb"),
    ],
)
def test_invalid_arguments_give_one_line_error(arguments, message, cli_error, dataset, monkeypatch):
    monkeypatch.chdir(dataset)
    assert message in cli_error("predict", *arguments, "--out", "../o").lower()


def test_palette_and_overlay_use_class_colors():
    labels = np.array([[0, 1, 255]], np.uint8)
    assert colorize_labels(labels, MFNET).tolist() == [[[0, 0, 0], [64, 0, 128], [0, 0, 0]]]
    image = np.full((1, 3, 3), 50, np.uint8)
    assert (draw_overlay(image, labels, MFNET) != image).any(2).tolist() == [[False, True, False]]
    assert len(np.unique(create_palette(MFNET, vivid=True)[:9], axis=0)) == 9


def test_jpeg_applies_only_to_color_outputs(cli, dataset, tmp_path):
    cli("predict", dataset / "val/rgb", "--jpeg", "--out", tmp_path / "out")
    suffixes = {path.parent.name: path.suffix for path in (tmp_path / "out").glob("*/*")}
    assert suffixes.pop("overlay") == ".jpg"
    assert set(suffixes.values()) == {".png"}


def test_hidden_input_file_has_a_replaceable_result(cli, cli_error, tmp_path):
    write_image(path := tmp_path / ".snapshot.png", render_frame(0, SMALL).rgb)
    command = "predict", path, "--outputs=labels", "--out", tmp_path / "o"
    for _ in range(2):
        cli(*command)
        assert read_image(tmp_path / "o/labels/.snapshot.png").shape == SMALL
    (tmp_path / "o/labels/.snapshot.png").write_bytes(b"edited")
    assert "has changed" in cli_error(*command)
