"""Selection of the network's input size from the camera's aspect ratio."""

import math
import shutil
import threading
import weakref
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from devtools.samples import compute_iou, render_frame
from spidermesh_ros import Segmenter
from spidermesh_ros.inference.backends.by_size import BackendsBySize
from spidermesh_ros.inference.letterbox import Letterbox, choose_input_size

sides = st.integers(32, 4096)


@pytest.mark.parametrize(
    ("camera_size", "size"),
    [
        ((480, 640), (480, 640)),
        ((512, 640), (480, 640)),
        ((1080, 1920), (416, 736)),
        ((1920, 1080), (736, 416)),
        ((375, 1242), (320, 960)),
    ],
)
def test_input_size_matches_common_camera_sizes(camera_size, size):
    assert choose_input_size((480, 640), camera_size) == size


@given(st.tuples(sides, sides), st.tuples(sides, sides))
def test_input_size_never_increases_area_or_reduces_content(model_size, camera_size):
    size = choose_input_size(model_size, camera_size)
    assert math.prod(size) <= 1.02 * math.prod(model_size)
    assert all(32 <= side <= 4096 for side in size)
    assert Letterbox(camera_size, size).content >= Letterbox(camera_size, model_size).content


def test_wide_camera_gets_an_input_without_padding(segmenter):
    rgb, thermal, ground_truth = (image[60:420] for image in render_frame())
    result = segmenter(rgb, thermal)
    assert result._letterbox.canvas == (416, 736)
    assert compute_iou(result.labels, ground_truth, segmenter.classes.index("car")) > 0.6


def test_new_aspect_ratio_is_padded_after_the_model_file_is_deleted(rgb_model, tmp_path, caplog):
    path = shutil.copy(rgb_model, tmp_path / "model.safetensors")
    segmenter, fixed = (Segmenter.load(path, "torch", "cpu", size) for size in (None, (96, 128)))
    path.unlink()
    wide = render_frame(0, (60, 200)).rgb
    np.testing.assert_array_equal(segmenter(wide).labels, fixed(wide).labels)
    assert "letterboxed" in caplog.text


def join_creation_threads():
    for thread in threading.enumerate():
        if thread.name == "input size":
            thread.join()


def test_non_blocking_segmenter_letterboxes_until_the_new_size_is_ready(rgb_model):
    def create_backend(size):
        assert may_finish.wait(60)
        return Segmenter.load(rgb_model, "torch", "cpu", size).backend

    may_finish, wide = threading.Event(), render_frame(0, (60, 200)).rgb
    fixed = Segmenter.load(rgb_model, "torch", "cpu", (96, 128))
    expected, default_backend = fixed(wide).labels, weakref.ref(fixed.backend)
    segmenter = Segmenter(
        fixed.spec, BackendsBySize((96, 128), fixed.backend, create_backend, blocking=False)
    )
    del fixed
    for _ in range(2):
        np.testing.assert_array_equal(segmenter(wide).labels, expected)
    may_finish.set()
    join_creation_threads()
    expected = Segmenter.load(rgb_model, "torch", "cpu")(wide).labels
    np.testing.assert_array_equal(segmenter(wide).labels, expected)
    assert default_backend() is None


def test_non_blocking_segmenter_keeps_running_if_preparation_fails(rgb_model, tmp_path, caplog):
    path = shutil.copy(rgb_model, tmp_path / "model.safetensors")
    segmenter = Segmenter.load(path, "torch", "cpu", blocking=False)
    path.unlink()
    for _ in range(3):
        assert segmenter(render_frame(0, (60, 200)).rgb)._letterbox.canvas == (96, 128)
        join_creation_threads()
    assert caplog.text.count("letterboxed") == 1


@pytest.mark.slow
def test_node_publishes_during_conversion_and_never_imports_torch(
    harness, rgb_model, tmp_path, monkeypatch
):
    def play_wide_frames(until):
        harness.repeat_until(
            lambda: harness.send_images(harness.create_frames((60, 200))), until, 0.2, 300
        )

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    labels = harness.subscribe_topic("spidermesh/labels")
    harness.connect_cameras()
    harness.start_node(base={"device": "cpu"}, model=rgb_model)
    node = psutil.Process(harness.process.pid)
    play_wide_frames(until=lambda: len(labels) >= 3)
    assert len(node.children()) == 1
    play_wide_frames(until=lambda: len(list(tmp_path.rglob("checksum"))) == 2)
    labels.clear()
    play_wide_frames(until=lambda: len(labels) >= 10)
    assert not node.children()
    assert "libtorch" not in Path(f"/proc/{node.pid}/maps").read_text()
    assert node.memory_info().rss < 400e6
