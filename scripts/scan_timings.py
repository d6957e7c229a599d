"""Prints the CPU time per frame from logits and labels to both scans, with each range sensor.

`python scripts/scan_timings.py DATA SWEEP CALIBRATION`

DATA is an RGB-thermal set at 640x480. SWEEP and CALIBRATION are files in KITTI's object format.
"""

import sys
import time
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
from score_scan import create_cloud, read_calibration, read_points

from spidermesh_ros import Segmenter
from spidermesh_ros.geometry.settings import GeometrySettings
from spidermesh_ros.geometry.surroundings import Surroundings
from spidermesh_ros.sensors.lens import Lens
from spidermesh_ros.synthetic.canvas import CAMERA_MATRIX, CAMERA_POSE, CLASS_NAMES, HEIGHT, WIDTH
from spidermesh_ros.utils.sampling import sample_evenly
from spidermesh_training.data.layouts import open_dataset

FRAME_COUNT, REPEAT_COUNT, POINT_COUNT = 30, 5, 130_000
STEP = 0.3  # metres that the robot moves per frame


def create_odometry(header, x):
    transform = SimpleNamespace(
        translation=SimpleNamespace(x=x, y=0, z=0), rotation=SimpleNamespace(x=0, y=0, z=0, w=1)
    )
    header = SimpleNamespace(frame_id="odom", stamp=header.stamp)
    return SimpleNamespace(header=header, child_frame_id="base_link", transform=transform)


def create_road_depth():
    """Return the depth image of flat ground in metres, with 0 above the horizon."""
    slopes = (np.arange(HEIGHT) - CAMERA_MATRIX[5]) / CAMERA_MATRIX[4]
    depths = np.where(slopes > 0.02, CAMERA_POSE[2] / np.maximum(slopes, 0.02), 0)
    return np.repeat(depths[:, None], WIDTH, 1).astype(np.float32)


def measure_scans(results, points, sensor):
    """Return each frame's CPU time in ms; `sensor` is "camera", "cloud" or "depth"."""
    surroundings = Surroundings(GeometrySettings(camera_pose=CAMERA_POSE))
    lens = Lens(WIDTH, HEIGHT, np.reshape(CAMERA_MATRIX, (3, 3)), (), "plumb_bob")
    depth, durations = create_road_depth(), []
    for index, result in enumerate(results * REPEAT_COUNT, 1):
        cloud = create_cloud(points, stamp := index * 10**8)
        surroundings.transforms.add_transforms([create_odometry(cloud.header, STEP * index)])
        inputs = {"camera": {}, "cloud": {"cloud": cloud}, "depth": {"depth": depth}}
        start = time.thread_time()
        surroundings.frame(result, CLASS_NAMES, stamp, "camera", lens).scan(**inputs[sensor])
        durations.append(1000 * (time.thread_time() - start))
    return durations


def main(data, sweep, calibration):
    dataset, segmenter = open_dataset(data), Segmenter.load(threads=1)
    frames = map(dataset.read_frame, sample_evenly(dataset.get_samples(), FRAME_COUNT))
    results = [segmenter(*frame[:2]) for frame in frames]
    assert all(result.labels.shape == (HEIGHT, WIDTH) for result in results)
    points = np.resize(read_points(sweep, read_calibration(calibration)[1]), (POINT_COUNT, 3))
    cv2.setNumThreads(1)
    for sensor in ("camera", "cloud", "depth"):
        low, median, high = np.percentile(measure_scans(results, points, sensor), (10, 50, 90))
        print(f"{sensor}: median {median:.1f} ms, 80% within {low:.1f} to {high:.1f}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
