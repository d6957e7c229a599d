"""`spidermesh doctor` on a running node."""

import subprocess

import numpy as np
import pytest
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus
from lifecycle_msgs.msg import TransitionEvent
from sensor_msgs.msg import CompressedImage
from std_msgs.msg import String

from devtools.node_harness import BEST_EFFORT
from devtools.samples import SMALL, SPIDERMESH, render_frame, write_registration
from spidermesh_ros import DEFAULT_MODEL
from spidermesh_ros.ros.messages import get_status_values


def run_doctor(harness, playing=False, **replacements):
    with subprocess.Popen([*SPIDERMESH, "doctor", "--seconds=2.5"], stdout=subprocess.PIPE) as run:
        if playing:
            harness.play_frames(until=lambda: run.poll() is not None, **replacements)
        return run.stdout.read().decode(), run.wait()


@pytest.mark.slow
def test_doctor_suggests_parameter_for_silent_camera(harness):
    harness.create_camera("rgb", "rgb/image/compressed", message_type=CompressedImage)
    harness.create_camera("thermal", "/boson/image_raw")
    output, status = run_doctor(harness)
    assert status == 1
    assert "No spidermesh node" in output
    harness.start_node()
    output, status = run_doctor(harness)
    assert status == 1
    assert "set rgb_compressed:=true" in output
    assert "thermal:=TOPIC" in output
    assert "/boson/image_raw" in output


@pytest.mark.slow
def test_doctor_lists_node_that_sends_no_diagnostics(harness):
    harness.node.create_publisher(String, "/rear/spidermesh/classes", 1)
    harness.node.create_publisher(TransitionEvent, "/rear/spidermesh/transition_event", 1)
    output, status = run_doctor(harness)
    assert (status, "/rear/spidermesh: no diagnostics received" in output) == (1, True)


@pytest.mark.slow
def test_doctor_accepts_healthy_node_and_reports_qos_mismatch(harness):
    harness.connect_cameras()
    harness.start_node(
        timeout=2, **{"qos_overrides./thermal/image.subscription.reliability": "reliable"}
    )
    harness.play_frames(until=lambda: harness.report["message"] == "fused")
    output, status = run_doctor(harness, playing=True)
    assert status == 0, output
    harness.node.destroy_publisher(harness.cameras["thermal"])
    harness.create_camera("thermal", reliability=BEST_EFFORT)
    harness.play_frames(until=lambda: harness.report["thermal_rate_hz"] == "0.000")
    assert "remove qos_overrides./thermal/image" in run_doctor(harness, playing=True)[0]


@pytest.mark.slow
def test_misalignment_is_reported_on_status_diagnostics_and_doctor(harness, tmp_path):
    status = harness.subscribe_topic(
        "spidermesh/status", DiagnosticArray, keep=lambda m: m.status[0]
    )
    rgb, thermal, _ = render_frame(0, SMALL)
    images = {"rgb": rgb, "thermal": np.roll(thermal, -8, axis=1)}
    harness.start_node(timeout=2)
    harness.connect_cameras(BEST_EFFORT)
    harness.play_frames(
        until=lambda: status and "problem_misaligned" in get_status_values(status[-1]), **images
    )
    assert (status[-1].message, status[-1].level) == ("fused", DiagnosticStatus.WARN)
    assert get_status_values(status[-1])["model"] == DEFAULT_MODEL
    output, code = run_doctor(harness, playing=True, **images)
    assert ("thermal is shifted 8 pixels to the left" in output, code) == (True, 1)
    assert harness.report["level"] == DiagnosticStatus.WARN

    shift = write_registration(tmp_path / "r.yaml", [[1, 0, 8], [0, 1, 0], [0, 0, 1]])
    assert harness.set_parameter("registration", str(shift)).successful
    harness.play_frames(until=lambda: status[-1].level == DiagnosticStatus.OK, **images)
    output, code = run_doctor(harness, playing=True, **images)
    assert ("unchecked" in output, code) == (False, 0)
    assert "No messages will be received" not in harness.log

    harness.create_camera("second", "thermal/image")
    harness.play_frames(
        until=lambda: "2 publishers share /thermal/image" in harness.report["message"]
    )
