"""The node and `bag segment` give the same `~/status` for one sequence of frames with errors."""

import re
import time
from itertools import groupby

from diagnostic_msgs.msg import DiagnosticArray

from devtools.bags import read_bag, write_bag
from devtools.samples import SMALL, create_raw_message
from spidermesh_ros.ros.messages import create_header, create_image_message, get_status_values

# Far above any scheduling delay. The monitor is off, since its sample times depend on arrival.
PARAMETERS = {"timeout": 2.0, "watch": "none"}
PERIOD = 0.1  # seconds
SETTLING_FRAMES = 4


def summarize_status(message):
    """Return a status's content, with measured durations masked."""
    (status,) = message.status
    level = ord(status.level) if isinstance(status.level, bytes) else status.level
    values = {
        key: re.sub(r"\d+\.\d+", "#", value) for key, value in get_status_values(status).items()
    }
    return level, status.message, status.name, status.hardware_id, list(values.items())


def get_problem_keys(summary):
    return [key for key, _ in summary[-1] if key.startswith("problem_")]


def list_transitions(summaries):
    """Return the distinct consecutive statuses, from the first that is OK."""
    start = [level for level, *_ in summaries].index(0)
    return [summary for summary, _ in groupby(summaries[start:])]


def test_node_and_bag_segment_give_same_status(harness, cli, tmp_path):
    live = harness.subscribe_topic("spidermesh/status", DiagnosticArray, keep=summarize_status)
    harness.connect_cameras()
    harness.start_node(**PARAMETERS)
    harness.wait_until(lambda: all(p.get_subscription_count() for p in harness.cameras.values()))
    records = []

    def send_frames(**replacements):
        stamp = time.time()
        images = harness.create_frames() | replacements
        harness.send_images(images, stamp)
        records.extend((f"/{c}/image", stamp, i) for c, i in images.items() if i is not None)

    def play_until(mode, problems, **replacements):
        """Send frames until the node reaches a state, which the bag then reaches as well."""
        harness.repeat_until(
            lambda: send_frames(**replacements),
            lambda: live and (live[-1][1], get_problem_keys(live[-1])) == (mode, problems),
            PERIOD,
        )
        for _ in range(SETTLING_FRAMES):
            send_frames(**replacements)
            harness.spin_for(PERIOD)

    play_until("fused", [])
    rgb, stamp = harness.create_frames()["rgb"], time.time()
    undecodable = create_image_message(rgb, create_header(round(stamp * 1e9), "rgb_optical"))
    undecodable.height = 500
    harness.cameras["rgb"].publish(undecodable)
    records.append(("/rgb/image", stamp, create_raw_message(rgb, height=500)))
    harness.spin_for(PERIOD)
    play_until("fused", ["problem_rgb_broken"])
    play_until("fused", [])
    play_until("rgb_only", ["problem_thermal_frozen"], thermal=harness.create_frames()["thermal"])
    play_until("rgb_only", ["problem_thermal_silent"], thermal=None)

    bag = write_bag(tmp_path / "drive", records)
    options = [f"--{name}={value}" for name, value in PARAMETERS.items()]
    options += ["--rgb=/rgb/image", "--thermal=/thermal/image", "--input-size", *SMALL]
    cli("bag", "segment", bag, *options, "--device=cpu", "--out", tmp_path / "out")
    offline = [summarize_status(m) for m in read_bag(tmp_path / "out")["/spidermesh/status"]]

    assert list_transitions(offline) == list_transitions(live)
    assert [(*s[:2], get_problem_keys(s)) for s in list_transitions(offline)] == [
        (0, "fused", []),
        (1, "fused", ["problem_rgb_broken"]),
        (0, "fused", []),
        (1, "rgb_only", ["problem_thermal_frozen"]),
        (1, "rgb_only", ["problem_thermal_silent"]),
    ]
