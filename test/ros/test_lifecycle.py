"""The node's lifecycle, parameters, failure handling and log."""

import importlib.util
import json
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import yaml
from diagnostic_msgs.msg import DiagnosticStatus
from rcl_interfaces.msg import Log
from rcl_interfaces.srv import DescribeParameters
from sensor_msgs.msg import LaserScan
from std_msgs.msg import String

from devtools.node_harness import POSED, QUICK
from devtools.samples import SPIDERMESH, write_registration
from spidermesh_ros import DEFAULT_MODEL
from spidermesh_ros.models.model_file import ModelFile
from spidermesh_ros.models.network_io import load_network, save_model
from spidermesh_ros.ros.messages import create_latched_qos
from spidermesh_ros.ros.worker import Worker
from spidermesh_ros.sensors.frames import get_stamp_nanoseconds
from spidermesh_ros.settings import Settings

PARAMETER_FILE = Path(__file__).parents[2] / "config/spidermesh.yaml"


def test_lifecycle_manager_can_cycle_node_twice(harness):
    labels = harness.subscribe_topic("spidermesh/labels")
    harness.connect_cameras()
    harness.start_node(state="unconfigured", autostart=False, device="gpu")
    assert not harness.change_state("configure")
    assert "unknown device 'gpu'" in harness.log
    assert harness.set_parameter("device", "cpu").successful
    assert not harness.change_state("deactivate")  # invalid while unconfigured
    for _ in range(2):
        assert harness.change_state("configure")
        assert harness.change_state("activate")
        labels.clear()
        harness.play_frames(until=lambda: labels)
        assert "deactivate" in harness.set_parameter("rgb_compressed", True).reason
        assert harness.change_state("deactivate")
        harness.wait_until(lambda: not harness.cameras["rgb"].get_subscription_count())
        assert harness.change_state("cleanup")
        harness.wait_until(
            lambda: harness.report["state"] == "unconfigured" and "model" not in harness.report
        )


@pytest.mark.slow
def test_model_swap_keeps_previous_model_on_failure(harness, rgb_model, tmp_path):
    labels = harness.subscribe_topic("spidermesh/labels")
    classes = harness.subscribe_topic("spidermesh/classes", String, create_latched_qos())
    harness.connect_cameras()
    harness.start_node()
    (tmp_path / "cut.safetensors").write_bytes(rgb_model.read_bytes()[:5000])
    assert "damaged" in harness.set_parameter("model", str(tmp_path / "cut.safetensors")).reason

    # Weights are checked off the cameras' thread, so this is accepted and then reverted.
    (tmp_path / "flipped.safetensors").write_bytes(rgb_model.read_bytes()[:-4] + b"oops")
    assert harness.set_parameter("model", str(tmp_path / "flipped.safetensors")).successful
    harness.play_frames(until=lambda: "checksum" in harness.report["message"])

    # This file is intact, and fails only when its weights are loaded into the network.
    file = ModelFile.open(rgb_model)
    state = load_network(file).state_dict()
    del state["classifier.bias"]
    save_model(tmp_path / "unfit.safetensors", file.spec, state)
    assert harness.set_parameter("model", str(tmp_path / "unfit.safetensors")).successful
    harness.play_frames(until=lambda: "classifier.bias" in harness.report["message"])
    assert harness.get_parameter("model").string_value == harness.report["model"] == DEFAULT_MODEL
    labels.clear()
    harness.play_frames(until=lambda: labels)

    assert harness.set_parameter("model", str(rgb_model)).successful
    harness.play_frames(until=lambda: harness.report["message"] == "rgb_only" and len(classes) == 2)
    assert json.loads(classes[1].data)[0]["name"] == "sky"
    harness.wait_until(lambda: not harness.cameras["thermal"].get_subscription_count())
    harness.process.send_signal(signal.SIGINT)
    assert harness.process.wait(30) == 0


def test_parameters_are_described_validated_and_in_parameter_file(harness):
    defaults = yaml.safe_load(PARAMETER_FILE.read_text())["/**/spidermesh"]["ros__parameters"]
    assert (defaults.keys(), Settings(**defaults)) == (Settings.model_fields.keys(), Settings())
    harness.start_node("--params-file", PARAMETER_FILE, base={}, timeout=1, slopp=0.1)
    assert "did you mean 'slop'" in harness.log
    described = harness.call_service(
        DescribeParameters, "describe_parameters", names=list(defaults)
    )
    for descriptor, value in zip(described.descriptors, defaults.values(), strict=True):
        assert descriptor.description
        is_number = type(value) in (int, float)
        assert bool(descriptor.floating_point_range or descriptor.integer_range) == is_number
    assert not harness.set_parameter("slop", -1.0).successful
    for name in ("model", "registration"):
        for path in ("~nobody-has-this-name/x", "x" * 5000):
            assert not harness.set_parameter(name, path).successful
    assert "at least" in harness.set_parameter("max_rate", 1e-300).reason
    assert harness.set_parameter("input_height", 96).successful
    assert harness.set_parameter("input_width", 128).successful
    assert "thermal_low" in harness.set_parameter("thermal_scaling", "fixed").reason


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signal_stops_streaming_node_cleanly(harness, number):
    labels = harness.subscribe_topic("spidermesh/labels")
    harness.connect_cameras()
    harness.start_node()
    harness.play_frames(until=lambda: labels)
    harness.send_images(harness.create_frames())
    deadline = time.monotonic() + 30
    while harness.process.poll() is None and time.monotonic() < deadline:  # repeated signals
        harness.process.send_signal(number)
        time.sleep(0.005)
    assert harness.process.returncode == 0
    assert "Traceback" not in harness.log


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("model:=missing.safetensors", "missing.safetensors"),
        ("backend:=tensorrt", "'openvino'"),
        ("slop:=-1.0", "slop"),
        ("registration:=alinged", "'aligned'"),
        pytest.param(
            "sync_policy:=exact",
            "message_filters, which is not installed",
            marks=pytest.mark.skipif(
                importlib.util.find_spec("message_filters") is not None, reason="it is installed"
            ),
        ),
    ],
)
def test_invalid_parameter_exits_with_one_line(setting, cause):
    command = [*SPIDERMESH, "node", "--ros-args", "-p", setting]
    process = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert process.returncode == 1
    assert len(process.stderr.splitlines()) == 1, process.stderr
    assert cause in process.stderr


def test_worker_counts_failure_and_processes_next_job():
    started, delivered = threading.Semaphore(0), []

    def compute_reciprocal(divisor):
        started.release()
        return 1 / divisor

    worker = Worker(compute_reciprocal, delivered.append)
    for job in (0, 1):
        worker.submit_job(job)
        assert started.acquire(timeout=30)
    worker.close()
    assert (worker.failure_count, worker.last_failure.message) == (1, "division by zero")
    assert delivered == [1]


DYING_WORKER = """
from spidermesh_ros.cli.main import main
from spidermesh_ros.ros import live_pipeline
live_pipeline.run_inference = lambda job: exit()
main()
"""


def test_dead_worker_reports_error_level(harness):
    harness.connect_cameras()
    harness.spawn_process([sys.executable, "-c", DYING_WORKER, "node"])
    harness.play_frames(
        until=lambda: "problem_worker" in harness.report and harness.report["mode"] == "fused"
    )
    assert harness.report["level"] == DiagnosticStatus.ERROR


# Blocks one stage while a file exists.
BLOCKING_STAGE = """
import os, sys, time
from spidermesh_ros.cli.main import main
from spidermesh_ros.pipeline import geometry_messages
from spidermesh_ros.ros import live_pipeline

name, path = sys.argv.pop(1), sys.argv.pop(1)
module = live_pipeline if name == "run_inference" else geometry_messages
run_stage = getattr(module, name)

def block_and_run(*arguments):
    while os.path.exists(path):
        time.sleep(0.05)
    return run_stage(*arguments)

setattr(module, name, block_and_run)
main()
"""


@pytest.mark.parametrize("stage", ["run_inference", "create_scan_message"])
def test_stalled_output_is_error_and_its_stale_result_is_dropped(harness, stage, tmp_path):
    max_age, blocker = 3.0, tmp_path / "block"
    stamps = harness.subscribe_topic(
        "spidermesh/scan", LaserScan, keep=lambda m: get_stamp_nanoseconds(m.header) / 1e9
    )
    harness.connect_cameras()
    harness.publish_camera_info()
    parameters = POSED | QUICK | {"max_result_age": max_age, "timeout": 5.0}
    parameters["drivable_classes"] = (
        "[road,missing_class]"  # a problem that must not mask the stall
    )
    flags = [part for item in parameters.items() for part in ("-p", "{}:={}".format(*item))]
    command = [sys.executable, "-c", BLOCKING_STAGE, stage, blocker, "node", "--ros-args", *flags]
    harness.spawn_process(command)

    def play_until(condition):
        frames = partial(harness.create_frames, (480, 640))
        harness.repeat_until(lambda: harness.send_images(frames()), condition, 0.2, 180)

    play_until(lambda: stamps and "missing_class" in harness.report.get("problem_scan", ""))
    assert harness.report["level"] == DiagnosticStatus.WARN
    blocker.touch()
    play_until(lambda: "problem_stalled" in harness.report)
    assert harness.report["level"] == DiagnosticStatus.ERROR
    assert "max_result_age:=" in harness.report["problem_stalled"]
    stamps.clear()
    blocked_until = time.time()
    blocker.unlink()
    play_until(lambda: stamps and "problem_stale" in harness.report)
    assert min(stamps) > blocked_until - max_age
    assert int(harness.report["dropped_stale"]) > 0


LOGGING_INFERENCE = """
import itertools
import logging
from spidermesh_ros.cli.main import main
from spidermesh_ros.ros import live_pipeline

logging.basicConfig()  # a root handler, as some libraries install
logger = logging.getLogger("spidermesh_ros.inference")
run_inference, counter = live_pipeline.run_inference, itertools.count()

def log_and_run(job):
    index = next(counter)
    logger.warning("library warning %d.", index)
    logger.error("library error %d.", index)
    return run_inference(job)

live_pipeline.run_inference = log_and_run
main()
"""


def test_library_log_reaches_rosout_and_is_printed_once(harness):
    records = harness.subscribe_topic("/rosout", Log, keep=lambda m: (m.name, m.level, m.msg))
    harness.connect_cameras()
    size = ["--ros-args", "-p", "input_height:=96", "-p", "input_width:=128", "-p", "device:=cpu"]
    harness.spawn_process([sys.executable, "-c", LOGGING_INFERENCE, "node", *size])

    def get_library_records():
        return {(*origin, text.split()[1]) for *origin, text in records if "library" in text}

    harness.play_frames(until=lambda: len(get_library_records()) == 2)
    assert get_library_records() == {("spidermesh", 30, "warning"), ("spidermesh", 40, "error")}
    assert [harness.log.count(f"library {level} 0.") for level in ("warning", "error")] == [1, 1]


def test_inference_failure_is_reported_and_node_recovers(harness, tmp_path):
    labels = harness.subscribe_topic("spidermesh/labels")
    harness.connect_cameras()
    harness.start_node(registration=write_registration(tmp_path / "r.yaml", np.eye(3)))

    def send_wrong_size():  # without an RGB frame to compare with, it reaches the model
        harness.send_images({"thermal": harness.create_frames((60, 80))["thermal"]})

    harness.repeat_until(send_wrong_size, lambda: "inference failed" in harness.report["message"])
    assert int(harness.report["dropped_inference_failed"]) > 0
    assert not labels
    harness.play_frames(until=lambda: labels)
