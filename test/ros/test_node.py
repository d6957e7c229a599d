"""The node in its own process, over real DDS."""

import json
import time
from array import array
from functools import partial

import numpy as np
import pytest
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus
from node_helpers import require_package, subscribe_modes
from rclpy.qos import QoSProfile
from sensor_msgs.msg import CompressedImage, Image
from std_msgs.msg import String

from devtools.node_harness import BEST_EFFORT, RELIABLE, create_header
from devtools.samples import SMALL, render_frame, write_registration
from spidermesh_ros.classes import STREET
from spidermesh_ros.media.images import encode_image
from spidermesh_ros.render.colors import OUTPUTS
from spidermesh_ros.ros.messages import create_latched_qos, get_status_values
from spidermesh_ros.sensors.decoding import decode_raw
from spidermesh_ros.sensors.frames import get_stamp_nanoseconds


def test_image_outputs_match_segmenter_and_carry_rgb_header(harness, segmenter):
    received = {name: harness.subscribe_topic(f"spidermesh/{name}") for name in OUTPUTS}
    status = harness.subscribe_topic("spidermesh/status", DiagnosticArray)
    harness.connect_cameras()
    harness.start_node(base={"device": "cpu"})
    rgb, thermal, _ = render_frame(0, (720, 1280))
    counts = thermal.astype(np.uint16) * 50

    def find_complete_stamps():
        stamps = [get_stamp_nanoseconds(m.header) for m in status if m.status[0].message == "fused"]
        for messages in received.values():
            stamps = [s for s in stamps if s in {get_stamp_nanoseconds(m.header) for m in messages}]
        return stamps

    sent = []

    def send_frame():
        sent.append(time.time())
        harness.send_images({"rgb": rgb, "thermal": counts}, sent[-1], thermal_lag=0.01)

    def has_expected_labels():
        labels = received["labels"]
        return labels and np.array_equal(decode_raw(labels[-1]), expected.labels)

    # The model's own input size serves this 16:9 camera until its size has been prepared.
    expected = segmenter(rgb, counts)
    harness.repeat_until(send_frame, until=has_expected_labels, period=0.3)
    status.clear()
    del received["labels"][:-1]
    harness.repeat_until(send_frame, until=find_complete_stamps, period=0.3)
    stamp = find_complete_stamps()[0]
    for name, messages in received.items():
        (message,) = [m for m in messages if get_stamp_nanoseconds(m.header) == stamp]
        assert message.header in [create_header(sent_time, "rgb_optical") for sent_time in sent]
        np.testing.assert_array_equal(decode_raw(message), OUTPUTS[name](expected, STREET))
    assert float(get_status_values(status[0].status[0])["latency_ms"]) > 0

    classes = harness.subscribe_topic("spidermesh/classes", String, create_latched_qos())
    harness.wait_until(lambda: classes)
    assert json.loads(classes[0].data)[2] == {"id": 2, "name": "person", "color": [64, 64, 0]}


@pytest.mark.parametrize("rgb", [RELIABLE, BEST_EFFORT])
@pytest.mark.parametrize("thermal", [RELIABLE, BEST_EFFORT])
def test_subscriptions_match_reliability_and_survive_camera_loss(harness, rgb, thermal):
    modes = subscribe_modes(harness)
    labels = harness.subscribe_topic(
        "spidermesh/labels", qos=QoSProfile(depth=5, reliability=thermal)
    )
    harness.start_node()
    harness.create_camera("rgb", reliability=rgb)
    harness.create_camera("thermal", reliability=thermal)
    harness.play_frames(until=lambda: labels and modes[-1:] == ["fused"])
    for topic, reliability in (("/rgb/image", rgb), ("/thermal/image", thermal)):
        (subscriber,) = harness.node.get_subscriptions_info_by_topic(topic)
        assert subscriber.qos_profile.reliability == reliability

    def is_reported(mode):
        return modes[-1] == mode == harness.report["mode"]

    for lost, mode in (("thermal", "rgb_only"), ("rgb", "thermal_only")):
        harness.play_frames(partial(is_reported, mode), **{lost: None})
        assert harness.report["level"] == DiagnosticStatus.WARN
        harness.play_frames(until=lambda: modes[-1] == "fused")

    harness.wait_until(lambda: harness.report["level"] == DiagnosticStatus.ERROR)
    count = len(modes)
    harness.spin_for(0.5)
    assert len(modes) == count


def test_restarted_camera_may_change_reliability(harness):
    modes = subscribe_modes(harness)
    harness.connect_cameras()
    harness.start_node()
    harness.play_frames(until=lambda: "fused" in modes)
    harness.node.destroy_publisher(harness.cameras.pop("thermal"))
    harness.play_frames(until=lambda: modes[-1] == "rgb_only")
    harness.create_camera("thermal", reliability=BEST_EFFORT)
    harness.play_frames(until=lambda: modes[-1] == "fused")


def test_frozen_flat_and_undecodable_frames_are_reported(harness):
    modes = subscribe_modes(harness)
    harness.connect_cameras()
    harness.start_node()

    def is_reported(cause):
        return modes[-1] == "rgb_only" and f"problem_thermal_{cause}" in harness.report

    for cause, image in (
        ("frozen", render_frame(0, SMALL).thermal),
        ("flat", np.full(SMALL, 9, np.uint8)),
    ):
        harness.play_frames(until=lambda: modes[-1:] == ["fused"])
        harness.play_frames(partial(is_reported, cause), thermal=image)
    harness.cameras["rgb"].publish(Image(height=9, width=9, step=27, encoding="rgb8"))
    harness.play_frames(
        until=lambda: modes[-1] == "fused" and harness.report.get("dropped_rgb_broken") == "1"
    )
    assert "bytes are too few" in harness.log


def test_different_sizes_need_registration_and_thermal_only_keeps_rgb_geometry(harness, tmp_path):
    modes, labels = subscribe_modes(harness), harness.subscribe_topic("spidermesh/labels")
    harness.connect_cameras()
    harness.start_node()

    def send_frame(rgb=True, stamp=None):
        frames = harness.create_frames()
        harness.send_images(
            {"rgb": frames["rgb"] if rgb else None, "thermal": frames["thermal"][:, :64]}, stamp
        )

    harness.repeat_until(send_frame, until=lambda: modes and "registration:=aligned" in harness.log)
    assert "fused" not in modes
    assert "registration:=aligned" in harness.report["message"]
    path = write_registration(tmp_path / "r.yaml", np.eye(3), thermal=(96, 64))
    assert harness.set_parameter("registration", str(path)).successful
    harness.repeat_until(send_frame, until=lambda: modes[-1] == "fused")
    harness.repeat_until(lambda: send_frame(rgb=False), until=lambda: modes[-1] == "thermal_only")
    last = create_header(time.time() + 1, "rgb_optical")
    send_frame(rgb=False, stamp=get_stamp_nanoseconds(last) / 1e9)
    harness.wait_until(
        lambda: abs(get_stamp_nanoseconds(labels[-1].header) - get_stamp_nanoseconds(last)) < 1000
    )
    image = decode_raw(labels[-1])
    assert (image.shape, labels[-1].header.frame_id) == (SMALL, "rgb_optical")
    assert image[:, :64].max() < len(STREET)
    assert image[:, 64:].min() == 255


def test_stamp_offset_is_reported_and_settable_at_runtime(harness):
    modes = subscribe_modes(harness)
    harness.connect_cameras()
    harness.start_node()
    harness.play_frames(
        until=lambda: len(modes) > 20 and "problem_offset" in harness.report, thermal_lag=3600
    )
    assert set(modes) <= {"rgb_only", "thermal_only"}
    assert float(harness.report["stamp_offset_s"]) == pytest.approx(3600, abs=0.05)
    assert harness.set_parameter("thermal_offset", 3600).successful
    harness.play_frames(
        until=lambda: harness.report["message"] == "fused" == modes[-1], thermal_lag=3600
    )
    assert {"rgb_rate_hz", "output_rate_hz", "latency_p99_ms"} <= harness.report.keys()


def test_max_rate_limits_output_and_keeps_newest_pair(harness):
    labels = harness.subscribe_topic("spidermesh/labels")
    harness.connect_cameras()
    harness.start_node(max_rate=2)
    harness.play_frames(until=lambda: len(labels) > 1)
    before, started, stamp = len(labels), time.monotonic(), time.time()
    for index in range(1, 31):
        harness.send_images(harness.create_frames(), stamp + index)
        harness.spin_for(0.02)
    harness.wait_until(lambda: labels[-1].header == create_header(stamp + 30, "rgb_optical"))
    assert len(labels) - before <= 2 * (time.monotonic() - started) + 2
    harness.wait_until(lambda: int(harness.report["dropped_superseded"]) > 20)


def test_compressed_topics_with_namespace_sim_time_and_qos_override(harness):
    labels = harness.subscribe_topic("/front/spidermesh/labels")
    harness.create_camera("rgb", "/colour/compressed", message_type=CompressedImage)
    harness.create_camera(
        "thermal", "/front/thermal/image/compressed", message_type=CompressedImage
    )
    override = {"qos_overrides./colour/compressed.subscription.reliability": "best_effort"}
    settings = {"rgb_compressed": True, "thermal_compressed": True, "use_sim_time": True}
    harness.start_node("-r", "__ns:=/front", "-r", "rgb/image:=/colour", **settings, **override)

    def send_frame():
        frames, header = harness.create_frames(), create_header(time.time(), "camera")
        files = {"rgb": encode_image(frames["rgb"], ".jpg")}
        files["thermal"] = encode_image(frames["thermal"].astype(np.uint16) * 40, ".png")
        for name, data in files.items():
            harness.cameras[name].publish(CompressedImage(header=header, data=array("B", data)))

    harness.repeat_until(send_frame, until=lambda: labels and harness.report["mode"] == "fused")
    (subscriber,) = harness.node.get_subscriptions_info_by_topic("/colour/compressed")
    assert subscriber.qos_profile.reliability == BEST_EFFORT


@require_package("message_filters")
@pytest.mark.parametrize(("policy", "lag"), [("approximate", 0.01), ("exact", 0)])
def test_message_filters_policies_pair_without_fallback(harness, policy, lag):
    modes = subscribe_modes(harness)
    harness.connect_cameras()
    harness.start_node(sync_policy=policy)
    harness.play_frames(until=lambda: len(modes) > 5, thermal_lag=lag)
    harness.play_frames(
        until=lambda: harness.report["level"] == DiagnosticStatus.ERROR, thermal=None
    )
    assert set(modes) == {"fused"}
