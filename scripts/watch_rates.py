"""Measures the consistency monitor's false alarm rate and detection delay.

python scripts/watch_rates.py DIRECTORY...    each with one rig's aligned rgb/ and thermal/
"""

import sys
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np

from spidermesh_ros.media.images import pair_directories, read_cameras
from spidermesh_ros.sensors.camera_setup import CameraSetup
from spidermesh_ros.sensors.rig import Rig
from spidermesh_ros.sensors.synchronization import Pairer

RATE = 10
TRIAL_COUNT = 4
VALID_SECONDS, CORRUPTED_SECONDS = 2, 5


def blur_image(image):
    return cv2.GaussianBlur(image, (0, 0), image.shape[1] / 80)


# By name: the expected inconsistency, and the frames for the RGB and the thermal topic.
CORRUPTIONS = {
    "black-hot": ("palette", lambda r, t: ([r], [255 - t])),
    "mirrored": ("misaligned", lambda r, t: ([r], [t[:, ::-1]])),
    "upside down": ("misaligned", lambda r, t: ([r], [t[::-1, ::-1]])),
    "knocked": ("misaligned", lambda r, t: ([r], [np.roll(t, t.shape[1] // 16, 1)])),
    "RGB smeared": ("rgb_smeared", lambda r, t: ([blur_image(r)], [t])),
    "thermal smeared": ("thermal_smeared", lambda r, t: ([r], [blur_image(t)])),
    "two publishers": ("thermal_mixed", lambda r, t: ([r], [t, t[::-1]])),
    "swapped": ("swapped", lambda r, t: ([t], [r[:, :, 1]])),
}


def create_message(image, seconds):
    stamp = SimpleNamespace(sec=1, nanosec=round(seconds * 1e9))
    return SimpleNamespace(
        header=SimpleNamespace(stamp=stamp, frame_id="camera"),
        height=image.shape[0],
        width=image.shape[1],
        encoding="rgb8" if image.ndim == 3 else "mono8",
        is_bigendian=0,
        step=image[0].nbytes,
        data=image.tobytes(),
    )


def send_images(rig, rgbs, thermals, seconds):
    pairs = []
    for camera, images in (("thermal", thermals), ("rgb", rgbs)):
        for image in images:
            pairs += rig.receive_image(camera, create_message(image, seconds), seconds)
            rig.sample_latest_pair()
    return pairs


def create_rig():
    return Rig(Pairer(), CameraSetup(), uses_thermal=True)


def count_rejected_pairs(files, period):
    """Return how many pairs are flagged or not fused when they arrive `period` seconds apart."""
    # A camera's frames have one size. Changing sizes would be reported as two cameras on a topic.
    rig, count, size = create_rig(), 0, read_cameras(*files[0])[0].shape[1::-1]
    for index, paths in enumerate(files):
        rgb, thermal = (cv2.resize(image, size) for image in read_cameras(*paths))
        send_images(rig, [rgb], [thermal], index * period)
        count += bool(rig.inconsistencies) or rig.get_mode(("rgb", "thermal")) != "fused"
    return count


def measure_detection_delay(frames, cause, corrupt):
    rig = create_rig()
    for index, (rgb, thermal) in enumerate(frames):
        elapsed = index / RATE - VALID_SECONDS
        send_images(
            rig, *(corrupt(rgb, thermal) if elapsed >= 0 else ([rgb], [thermal])), index / RATE
        )
        if cause in rig.inconsistencies:
            return f"{elapsed:.1f}"
    return "never"


def main():
    for directory in map(Path, sys.argv[1:]):
        files = list(pair_directories(directory / "rgb", directory / "thermal").values())
        counts = [count_rejected_pairs(files, period) for period in (1 / RATE, 1.01)]
        print(
            f"{directory}: of {len(files)} pairs, {counts[0]} stopped at 10 Hz, {counts[1]} at 1 Hz"
        )
        day_files = [paths for paths in files if not paths[0].stem.endswith("N")]
        times = {name: [] for name in CORRUPTIONS}
        for start in range(0, len(day_files), -(-len(day_files) // TRIAL_COUNT)):
            length = RATE * (VALID_SECONDS + CORRUPTED_SECONDS)
            frames = [read_cameras(*day_files[(start + n) % len(day_files)]) for n in range(length)]
            frames = [[cv2.resize(image, (640, 480)) for image in pair] for pair in frames]
            for name, corruption in CORRUPTIONS.items():
                times[name].append(measure_detection_delay(frames, *corruption))
        for name, seconds in times.items():
            print(f"  {name}: detected after {', '.join(seconds)} s")


if __name__ == "__main__":
    main()
