"""Long checks of the node, outside `make test`: `python scripts/soak.py [MINUTES]`.

First a minute at 15 Hz that must lose no frame, then the soak itself. Run it on an idle machine,
with Jazzy or newer.
"""

import importlib.util
import os
import random
import re
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))

import numpy as np
from diagnostic_msgs.msg import DiagnosticArray
from lifecycle_msgs.msg import Transition
from lifecycle_msgs.srv import ChangeState
from sensor_msgs.msg import Image

from devtools.node_harness import POSED, NodeHarness
from spidermesh_ros.pipeline.geometry_stage import TOPICS
from spidermesh_ros.render.colors import OUTPUTS
from spidermesh_ros.ros.dds import get_localhost_variables
from spidermesh_ros.ros.messages import get_status_values, import_message_type
from spidermesh_ros.sensors.frames import get_stamp_nanoseconds

SIZE, RATE = (480, 640), 15
MEMORY_NOISE = 1  # percent; the allocator's resident size fluctuates
CYCLES = 100
CYCLE = [
    Transition.TRANSITION_DEACTIVATE,
    Transition.TRANSITION_CLEANUP,
    Transition.TRANSITION_CONFIGURE,
    Transition.TRANSITION_ACTIVATE,
]


def generate_ticks(harness, rate, seconds):
    started = time.monotonic()
    while (elapsed := time.monotonic() - started) < seconds:
        assert harness.process.poll() is None, f"the node died\n{harness.log}"
        yield elapsed
        harness.spin_for(-(time.monotonic() - started) % (1 / rate))


def read_memory_megabytes(status):
    """Return the peak and the current resident size in MB from the /proc file `status`."""
    return [
        int(size) * 1024 / 1e6 for size in re.findall(r"Vm(?:HWM|RSS):\s*(\d+)", status.read_text())
    ]


def start_harness(harness):
    for name in list(OUTPUTS)[1:]:
        harness.subscribe_topic(f"spidermesh/{name}", keep=lambda _: None)
    for name, message_type in TOPICS.items():
        if importlib.util.find_spec(message_type.partition("/")[0]):
            harness.subscribe_topic(
                f"spidermesh/{name}", import_message_type(message_type), keep=lambda _: None
            )
    results = []

    # Use the DDS reception time: this thread also publishes both cameras, so callbacks lag.
    def record_arrival(message, info):
        results.append((get_stamp_nanoseconds(message.header), info["received_timestamp"] / 1e9))

    harness.node.create_subscription(Image, "spidermesh/labels", record_arrival, 100)
    status = harness.subscribe_topic(
        "spidermesh/status", DiagnosticArray, keep=lambda m: get_status_values(m.status[0])
    )
    harness.connect_cameras()
    harness.publish_camera_info()
    harness.start_node(base=POSED)
    harness.repeat_until(
        lambda: harness.send_images(harness.create_frames(SIZE)),
        lambda: len(results) > 20,
        period=0.1,
    )
    harness.spin_for(0.2)
    results.clear()
    return results, status


def check_no_frame_loss():
    """Return whether no frame was lost, and the model's rate in Hz.

    A superseded pair is lost, unless an inference took longer than the frame period.
    """
    with NodeHarness() as harness:
        results, status = start_harness(harness)
        harness.spin_for(2)  # for a report that includes the warm-up's last frame
        superseded_before = int(harness.report["dropped_superseded"])
        results.clear()
        status.clear()
        sent = 0
        for _ in generate_ticks(harness, RATE, 60):
            harness.send_images(harness.create_frames(SIZE))
            sent += 1
        harness.spin_for(2)
        superseded = int(harness.report["dropped_superseded"]) - superseded_before
    durations = [float(entry["inference_ms"]) for entry in status]
    print(
        f"{RATE} Hz with default DDS settings: {len(results)} results and {superseded} superseded "
        f"of {sent} pairs; inference {np.median(durations):.0f} ms, at most {max(durations):.0f}"
    )
    allowed = superseded if max(durations) > 1000 / RATE else 0
    return len(results) + allowed == sent, 1000 / np.median(durations)


def run_soak_test(minutes, rate):
    generator, seconds = random.Random(0), 60 * minutes
    with NodeHarness() as harness:
        results, status = start_harness(harness)
        process, memory, sent_at = Path(f"/proc/{harness.process.pid}/status"), [], {}
        transitions, pending_call, lost_camera, lost_until, clock_jump = (
            CYCLE * CYCLES,
            None,
            None,
            0,
            0,
        )
        for elapsed in generate_ticks(harness, rate, seconds):
            if generator.random() < 1 / (15 * rate):
                lost_camera, lost_until = (
                    generator.choice(["rgb", "thermal"]),
                    elapsed + generator.uniform(0.5, 3),
                )
            if generator.random() < 1 / (20 * rate):
                clock_jump = generator.choice([0, -30, 3600])
            frames = harness.create_frames(SIZE) | (
                {lost_camera: None} if elapsed < lost_until else {}
            )
            for name in frames:
                if frames[name] is not None and generator.random() < 0.05:
                    frames[name] = None
                    harness.cameras[name].publish(Image(height=480, width=640, encoding="rgb8"))
            now = time.time()
            sent_at[round((now + clock_jump) * 1e9)] = now
            harness.send_images(frames, now + clock_jump)

            if pending_call is None or pending_call.done():
                assert pending_call is None or pending_call.result().success, harness.log
                cycles_done, step = divmod(CYCLES * len(CYCLE) - len(transitions), len(CYCLE))
                if transitions and (step or elapsed > (cycles_done + 0.5) * seconds / (CYCLES + 1)):
                    if step == 2:  # cleaned up, so no frame is waiting and growth is a leak
                        memory.append(read_memory_megabytes(process))
                    change = Transition(id=transitions.pop(0))
                    pending_call = harness.call_service_async(
                        ChangeState, "change_state", transition=change
                    )
            del harness.reports[:-1]

    inference = np.median([float(entry["inference_ms"]) for entry in status])
    ages = [at - sent_at[stamp] for stamp, at in results if stamp in sent_at]  # not the warm-up's
    age = 1000 * np.percentile(ages, 99)
    second_half = np.array(memory[len(memory) // 2 :])
    growth = 100 * (second_half.max(0) / second_half[0] - 1)
    print(
        f"{minutes:g} min at {rate:.0f} Hz: {len(results)} results, {len(memory)} lifecycle cycles"
    )
    for name, sizes, increase in zip(("peak", "cleaned-up"), second_half.T, growth, strict=True):
        print(
            f"{name} memory at half time {sizes[0]:.0f} MB, then at most {increase:+.1f}%:", end=" "
        )
        print(*sizes[::10].round().astype(int))
    print(f"p99 result age {age:.0f} ms, {age / inference:.2f} inferences of {inference:.0f} ms")
    return not transitions and growth[0] <= MEMORY_NOISE and age < 4 * inference


if __name__ == "__main__":
    os.environ.setdefault("ROS_DOMAIN_ID", "17")
    local = get_localhost_variables(os.environ)
    os.environ.update({name: value for name, value in local.items() if "PROFILES" not in name})
    is_lossless, model_rate = check_no_frame_loss()
    has_passed = run_soak_test(float(sys.argv[1]) if len(sys.argv) > 1 else 15, 2 * model_rate)
    sys.exit(0 if is_lossless and has_passed else 1)
