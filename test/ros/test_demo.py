"""Tests of `spidermesh demo` and the launch files."""

import json
import re
import shutil
import signal
import subprocess
import time

import psutil
import pytest
from visualization_msgs.msg import MarkerArray

from devtools.samples import SPIDERMESH
from spidermesh_ros.media.images import read_image
from spidermesh_ros.media.video import VideoReader
from spidermesh_ros.ros.dds import get_large_image_variables, get_localhost_variables


def run_demo(tmp_path, *arguments):
    command = [*SPIDERMESH, "demo", *arguments]
    completed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert completed.returncode == 0, completed.stderr
    assert "Traceback" not in completed.stderr
    assert not re.search("camera_pose|camera_info|drivable_classes", completed.stderr)
    return completed.stdout


def test_demo_on_synthetic_street_writes_mosaic_and_video(tmp_path):
    stdout = run_demo(tmp_path, "--seconds=5")
    assert "fused" in stdout
    assert "rgb_only" in stdout
    assert "mIoU" not in stdout
    assert read_image(tmp_path / "demo_out/mosaic.png").shape == (576, 1632, 3)
    assert VideoReader(tmp_path / "demo_out/demo.mp4").frame_count == int(stdout.split()[0])


@pytest.mark.slow
def test_demo_miou_matches_eval_on_real_frames(shared, tmp_path, cli):
    data = shared / "data/mfnet_subset"
    miou, frames = re.search(r"mIoU (\S+) on (\d+)", run_demo(tmp_path, "--data", data)).groups()
    cli("eval", data, "--no-signal-loss", "--out", tmp_path)
    assert frames == "40"
    assert float(miou) >= 52
    expected = json.loads((tmp_path / "metrics.json").read_text())["miou"]
    assert float(miou) == pytest.approx(expected, abs=0.2)


@pytest.mark.slow
def test_demo_accepts_rgb_only_data_and_special_characters(dataset, tmp_path, rgb_model):
    shutil.rmtree(dataset / "val/thermal")
    directory = dataset.rename(tmp_path / "a b: 'c' #1")
    assert "on 3 of 3 frames" in run_demo(tmp_path, "--data", directory)
    model = shutil.copy(rgb_model, directory / "é.safetensors")
    assert "rgb_only" in run_demo(tmp_path, "--model", model, "--seconds=1")


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_demo_leaves_no_orphan_processes(signal_number, tmp_path):
    with psutil.Popen([*SPIDERMESH, "demo", "--seconds=100"], cwd=tmp_path) as process:
        while not any(tmp_path.glob("demo_out/.partial*/demo.mp4")):
            assert process.poll() is None
            time.sleep(0.1)
        children = process.children()
        process.send_signal(signal_number)
    assert len(children) == 2
    assert process.returncode == (0 if signal_number == signal.SIGINT else -signal_number)
    alive = psutil.wait_procs(children, timeout=5)[1]
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []


def test_dds_variables_respect_user_profile_and_restrict_to_localhost():
    assert get_large_image_variables({"FASTDDS_DEFAULT_PROFILES_FILE": "mine.xml"}) == {}
    (path,) = get_large_image_variables({}).values()
    assert path.endswith("large_images.xml")
    local = get_localhost_variables({"ROS_STATIC_PEERS": "robot", "ROS_DISTRO": "humble"})
    assert (local["ROS_STATIC_PEERS"], local["ROS_LOCALHOST_ONLY"]) == ("", "1")
    assert any(path.endswith("large_images_localhost.xml") for path in local.values())


@pytest.fixture
def launch(harness):
    if (
        not shutil.which("ros2")
        or subprocess.run(["ros2", "pkg", "prefix", "spidermesh_ros"]).returncode
    ):
        pytest.skip("needs `ros2 launch` and a sourced colcon workspace with this package")
    return lambda *arguments: harness.spawn_process(
        ["ros2", "launch", "spidermesh_ros", *arguments]
    )


def test_launch_applies_topics_namespace_and_parameters(launch, harness):
    labels = harness.subscribe_topic("/front/spidermesh/labels")
    harness.create_camera("rgb", "/colour")
    harness.create_camera("thermal", "/heat")
    launch(
        "spidermesh.launch.py",
        "rgb:=/colour",
        "thermal:=/heat",
        "namespace:=front",
        "thermal_offset:=9",
        "lidar:=/velodyne",
        "base_frame:=chassis",
        "camera_pose:=[0, 0, 1.3, 0, 0, 0]",
    )
    harness.play_frames(
        until=lambda: labels and harness.report.get("message") == "fused", thermal_lag=9
    )
    markers = harness.subscribe_topic("/front/spidermesh/markers", MarkerArray)
    harness.play_frames(
        until=lambda: markers and harness.node.count_subscribers("/velodyne"), thermal_lag=9
    )
    assert markers[0].markers[0].header.frame_id == "chassis"


def test_demo_launch_file_publishes_overlays_and_markers(launch, harness):
    overlays = harness.subscribe_topic("/demo/spidermesh/overlay")
    objects = harness.subscribe_topic(
        "/demo/spidermesh/markers", MarkerArray, keep=lambda m: m.markers[1:]
    )
    launch("demo.launch.py", "backend:=torch")
    harness.wait_until(
        lambda: overlays and any(objects) and harness.report.get("backend") == "torch", 120
    )


def test_repeated_sigterm_does_not_hang_player(harness):
    frames = harness.subscribe_topic("rgb/image")
    harness.spawn_process([*SPIDERMESH, "play"])
    harness.wait_until(lambda: frames)
    deadline = time.monotonic() + 20
    while harness.process.poll() is None:
        assert time.monotonic() < deadline
        harness.process.send_signal(signal.SIGTERM)
