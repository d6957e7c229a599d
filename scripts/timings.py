"""Times every interface against `Segmenter` alone: `python scripts/timings.py DATA [PART...]`.

DATA is a labelled RGB-thermal set with MFNet's classes. Run it on an idle machine.
"""

import contextlib
import io
import os
import re
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))

import cv2
import numpy as np

from devtools.bags import RGB, START, THERMAL, convert_to_counts, write_bag
from devtools.samples import write_classes, write_frame
from spidermesh_ros import Segmenter
from spidermesh_ros.cli.main import run_command
from spidermesh_ros.sensors.frames import get_stamp_nanoseconds
from spidermesh_ros.utils.sampling import sample_evenly
from spidermesh_training.data.layouts import open_dataset

SIZES = [(480, 640), (240, 320), (720, 1280), (1080, 1920)]
SHORT_LENGTH, LONG_LENGTH = 8, 88


def measure_milliseconds(function, *arguments):
    started = time.perf_counter()
    function(*arguments)
    return 1000 * (time.perf_counter() - started)


def read_resized_frames(dataset, size):
    interpolations = cv2.INTER_LINEAR, cv2.INTER_LINEAR, cv2.INTER_NEAREST
    return [
        [
            cv2.resize(i, size[::-1], interpolation=interpolation)
            for i, interpolation in zip(frame, interpolations, strict=True)
        ]
        for frame in map(dataset.read_frame, sample_evenly(dataset.get_samples(), 20))
    ]


def time_segmenter(frames):
    segmenter = Segmenter.load()
    return np.median(
        [measure_milliseconds(lambda f=f: segmenter(*f[:2]).labels) for f in frames * 2]
    )


def record_bag(path, frames, count):
    def generate_messages():
        height, width = frames[0][1].shape
        matrix = [0.9 * width, 0, width / 2, 0, 0.9 * width, height / 2, 0, 0, 1]
        lens = {"height": height, "width": width, "distortion_model": "plumb_bob"}
        yield "/camera/camera_info", START, lens | {"k": matrix, "d": [0] * 5}
        for index, (rgb, thermal, _) in enumerate(islice(cycle(frames), count)):
            yield RGB, START + index / 30, rgb
            yield THERMAL, START + index / 30, convert_to_counts(thermal)

    return write_bag(path, generate_messages())


def write_split(root, split, frames, count):
    write_classes(root, Segmenter.load().classes)
    for index, frame in enumerate(islice(cycle(frames), count)):
        write_frame(root / split, str(index), frame)


def run_command_silently(*arguments):
    with contextlib.redirect_stdout(io.StringIO()):
        assert run_command(list(map(str, arguments))) == 0


def time_commands(dataset, work_directory):
    """Print milliseconds per frame; the difference of two input lengths excludes start-up."""
    for size in SIZES:
        frames = read_resized_frames(dataset, size)
        with tempfile.TemporaryDirectory(dir=work_directory) as directory:
            os.chdir(directory)
            for count in (SHORT_LENGTH, LONG_LENGTH):
                write_split(Path(f"data{count}"), "val", frames, count)
                record_bag(Path(f"bag{count}"), frames, count)
            for command in (
                "predict data{0}/val/rgb data{0}/val/thermal --outputs=labels",
                "predict data{0}/val/rgb data{0}/val/thermal",
                "predict data{0}/val/rgb data{0}/val/thermal --jpeg",
                "eval data{0} --no-signal-loss",
                "bag segment bag{0} --outputs=labels",
                "bag segment bag{0}",
                "bag segment bag{0} --outputs=scan,markers --camera-pose=0,0,1.3,0,0,0",
                "bag extract bag{0} --all",
            ):
                before = time_segmenter(
                    frames[:8]
                )  # and after, since a shared machine's speed drifts
                _, short_ms, long_ms = (
                    measure_milliseconds(
                        run_command_silently,
                        *command.format(n).split(),
                        "--out",
                        tempfile.mktemp(dir="."),
                    )
                    for n in (SHORT_LENGTH, SHORT_LENGTH, LONG_LENGTH)
                )
                frame_ms, baseline = (
                    (long_ms - short_ms) / (LONG_LENGTH - SHORT_LENGTH),
                    (before + time_segmenter(frames[:8])) / 2,
                )
                summary = f"{frame_ms:5.1f} ms, {baseline / frame_ms:.2f}x of {baseline:.1f}"
                print(f"{size} {command.format(''):68} {summary}")
            os.chdir("/")


def get_age_milliseconds(message):
    return (time.time_ns() - get_stamp_nanoseconds(message.header)) / 1e6


def time_node(dataset, work_directory):
    """Print the latency from the cameras' publish calls to a subscriber, at 10 Hz."""
    from devtools.node_harness import NodeHarness
    from spidermesh_ros.render.colors import OUTPUTS
    from spidermesh_ros.ros.dds import get_localhost_variables

    os.environ.update({"ROS_DOMAIN_ID": "18", **get_localhost_variables(os.environ)})
    for topics in (["labels"], OUTPUTS):
        with NodeHarness() as harness:
            ages = {
                topic: harness.subscribe_topic(f"spidermesh/{topic}", keep=get_age_milliseconds)
                for topic in topics
            }
            harness.connect_cameras()
            harness.start_node(base={})
            for size in SIZES:
                frames = read_resized_frames(dataset, size)
                baseline = time_segmenter(frames)  # also fills the cache for this shape
                for index, (rgb, thermal, _) in enumerate(frames * 3):
                    for received in ages.values() if index == 20 else ():
                        received.clear()
                    harness.send_images({"rgb": rgb, "thermal": thermal})
                    harness.spin_for(0.1)
                harness.spin_for(0.5)
                first, last = (np.median(ages[list(topics)[end]]) for end in (0, -1))
                print(
                    f"{size} node, {len(topics)} outputs: labels after {first:.1f} ms, "
                    f"{first / baseline:.2f}x of {baseline:.1f}; the last after {last:.1f} ms"
                )


def measure_cpu_load(dataset, work_directory):
    """Print the node's CPU utilization with the outputs that Nav2 subscribes to."""
    import psutil
    from sensor_msgs.msg import LaserScan

    from devtools.node_harness import POSED, NodeHarness
    from spidermesh_ros.ros.dds import get_localhost_variables

    os.environ.update({"ROS_DOMAIN_ID": "19", **get_localhost_variables(os.environ)})
    frames = cycle(read_resized_frames(dataset, SIZES[0]))
    for threads, precision in ((1, "auto"), (1, "float32"), (0, "auto")):
        with NodeHarness() as harness:
            ages = harness.subscribe_topic("spidermesh/labels", keep=get_age_milliseconds)
            harness.subscribe_topic("spidermesh/confidence", keep=lambda _: None)
            scans = harness.subscribe_topic("spidermesh/scan", LaserScan, keep=get_age_milliseconds)
            harness.connect_cameras()
            harness.publish_camera_info()
            harness.start_node(base=POSED, threads=threads, precision=precision)

            def send_pair(harness=harness):
                harness.send_images(dict(zip(("rgb", "thermal"), next(frames), strict=False)))

            harness.repeat_until(send_pair, lambda scans=scans: len(scans) > 10, period=0.1)
            process = psutil.Process(harness.process.pid)
            for rate in (10, 15, 30):
                ages.clear()
                scans.clear()
                started, before = time.monotonic(), sum(process.cpu_times()[:2])
                for index in range(1, 1 + 4 * rate):
                    send_pair()
                    harness.spin_for(max(0.001, started + index / rate - time.monotonic()))
                used, seconds = sum(process.cpu_times()[:2]) - before, time.monotonic() - started
                print(
                    f"threads {threads}, {precision}, {rate} Hz: {len(ages) / seconds:.1f} results "
                    f"a second after {np.median(ages):.1f} ms, the scan after "
                    f"{np.median(scans):.1f} ms; {1000 * used / len(ages):.1f} ms of "
                    f"CPU each, {used / seconds:.0%} of a core"
                )


def time_startup(dataset, work_directory):
    program = (
        "import numpy, spidermesh_ros as s; s.Segmenter.load()(numpy.ones((9, 9, 3), 'u1')).labels"
    )
    os.environ["XDG_CACHE_HOME"] = str(work_directory / "cache")
    times = [
        measure_milliseconds(subprocess.check_call, [sys.executable, "-c", program])
        for _ in range(2)
    ]
    print("from a new process to the first labels: {:.0f} ms, then {:.0f} ms".format(*times))


def measure_memory(dataset, work_directory):
    program = (
        "import sys; from spidermesh_ros.cli.main import run_command; run_command(sys.argv[1:]); "
    )
    program += "print(open('/proc/self/status').read())"
    for count in (90, 900):
        bag = record_bag(
            work_directory / f"bag{count}", read_resized_frames(dataset, SIZES[0]), count
        )
        command = [
            sys.executable,
            "-c",
            program,
            "bag",
            "extract",
            bag,
            "--all",
            "--out",
            f"{bag}.out",
        ]
        started = time.perf_counter()
        peak = int(re.search(r"VmHWM:\s*(\d+)", subprocess.check_output(command, text=True))[1])
        seconds = time.perf_counter() - started
        print(f"extracting {count / 30:.0f} s takes {seconds:.1f} s and {peak * 1024 / 1e6:.0f} MB")


if __name__ == "__main__":
    parts = {
        "commands": time_commands,
        "node": time_node,
        "cpu": measure_cpu_load,
        "memory": measure_memory,
        "start": time_startup,
    }
    dataset = open_dataset(Path(sys.argv[1]).resolve())
    for name in sys.argv[2:] or parts:
        with tempfile.TemporaryDirectory() as work_directory:
            parts[name](dataset, Path(work_directory))
