"""Tests that commands replace only their own output, completely, and not after a failure."""

import resource
import subprocess
from contextlib import closing

import pytest

from devtools.bags import generate_records, write_bag
from devtools.samples import SMALL, SPIDERMESH, render_frame
from spidermesh_ros import DEFAULT_MODEL
from spidermesh_ros.errors import UserError
from spidermesh_ros.media.video import VideoReader, VideoWriter
from spidermesh_ros.utils.output_directory import replace_outputs


def read_contents(directory):
    files = (path for path in directory.rglob("*") if path.is_file() and path.name[0] != ".")
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}


@pytest.fixture
def cwd(dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("command", "user_file"),
    [
        ("predict data/val/rgb --out out", "labels/0006D.png"),
        ("predict data/val/rgb --out out", "overlay/holiday/beach.jpg"),
        ("eval data --out out", "report.html"),
        (f"export {DEFAULT_MODEL} --out out/model.onnx", "model.onnx"),
        ("bench --out out/bench.json", "bench.json"),
        ("demo --out out", "demo.mp4"),
        ("bag segment data --out out/video.mp4", "video.mp4"),
        ("calibrate data/train --out out/registration.yaml", "registration.png"),
        ("import data --classes mfnet --out out/model.safetensors", "model.safetensors"),
    ],
)
def test_untracked_file_is_not_overwritten(command, user_file, cli_error, cwd):
    (cwd / "out" / user_file).parent.mkdir(parents=True)
    (cwd / "out" / user_file).write_bytes(b"mine")
    assert f"{user_file} exists" in cli_error(*command.split())
    assert read_contents(cwd / "out") == {user_file: b"mine"}


def test_rerun_removes_all_earlier_output(cli, cli_error, cwd):
    cli("predict", "data/val/rgb", "--out=out")
    (cwd / "out/notes.txt").write_text("mine")
    assert "the input" in cli_error("predict", "out/overlay", "--out=out")
    cli("predict", "data/val/rgb/0007N.png", "--outputs=labels", "--out=out")
    assert read_contents(cwd / "out").keys() == {"labels/0007N.png", "notes.txt"}
    assert not (cwd / "out/overlay").exists()

    (cwd / "out/labels/0007N.png").write_bytes(b"corrected")
    assert "has changed" in cli_error("predict", "data/val/rgb", "--out=out")


def test_output_survives_failure_concurrent_run_and_symlink(tmp_path):
    def write_output(text, callback=lambda: None):
        with replace_outputs(tmp_path / "out", "test", ["a"]) as staging:
            (staging / "a").write_text(text)
            callback()

    write_output("first")
    with pytest.raises(ZeroDivisionError):
        write_output("failed", lambda: 1 / 0)
    with pytest.raises(UserError, match="another process"):
        write_output("outer", lambda: write_output("inner"))
    assert read_contents(tmp_path / "out") == {"a": b"first"}
    (tmp_path / "out/a").rename(tmp_path / "kept")
    (tmp_path / "out/a").symlink_to(tmp_path / "kept")
    with pytest.raises(UserError, match="exists"):
        write_output("through the link")
    assert (tmp_path / "kept").read_text() == "first"


@pytest.mark.parametrize(
    ("command", "filename"),
    [
        ("bag segment drive --input-size 96 128 --out out/video.mp4", "video.mp4"),
        ("bag segment drive --input-size 96 128 --out out/bag", "bag"),
        ("predict data/val/rgb --input-size 96 128 --out out", "out"),
        ("train finetune data=data out=out steps=1 batch_size=2 model.input_size=[64,64]", "out"),
    ],
)
def test_full_disk_fails_with_one_line_error(command, filename, cwd):
    write_bag(cwd / "drive", generate_records(10))
    completed = subprocess.run(
        [*SPIDERMESH, *command.split()],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000)),
        capture_output=True,
        text=True,
    )
    assert (completed.returncode, len(completed.stderr.splitlines())) == (1, 1), completed.stderr
    assert filename in completed.stderr.partition(": ")[2].partition(": ")[0]
    assert not [*cwd.glob("out/*.mp4"), *cwd.glob("out/bag"), *cwd.glob("out/*.safetensors")]


@pytest.mark.parametrize("suffix", [".avi", ".mkv"])
def test_truncated_video_is_reported(suffix, cli_error, tmp_path):
    complete, truncated = tmp_path / f"whole{suffix}", tmp_path / f"cut{suffix}"
    with closing(VideoWriter(complete, 10)) as video:
        for index in range(30):
            video.write(render_frame(index, SMALL).rgb[:, :, [1, 1, 1]])
    assert len(list(VideoReader(complete))) == 30
    truncated.write_bytes(complete.read_bytes()[: complete.stat().st_size * 2 // 3])
    for inputs in ([truncated], [complete, truncated]):
        line = cli_error("predict", *inputs, "--outputs=labels", "--out", tmp_path / "out")
        assert f"{truncated} is cut short" in line
    assert not (tmp_path / "out").exists()
