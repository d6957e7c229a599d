"""Scores the scan on a KITTI raw drive, with its lidar as the ground truth.

`python scripts/score_scan.py DRIVE CALIBRATION`

DRIVE has image_02/data and velodyne_points/data. CALIBRATION is a file in KITTI's object format.
The truth is independent of the scan's own ground segmentation: it uses one plane per frame.
"""

import sys
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np

from spidermesh_ros import Segmenter
from spidermesh_ros.geometry.point_cloud import Field
from spidermesh_ros.geometry.settings import GeometrySettings
from spidermesh_ros.geometry.surroundings import Surroundings
from spidermesh_ros.sensors.lens import Lens

CAMERA_HEIGHT, TOLERANCE = 1.65, 1.0  # metres
OBSTACLE_HEIGHTS = 0.3, 2.0  # above the plane


def read_calibration(path):
    """Return the camera matrix, and the 3x4 transform from the lidar to the ground below it."""
    rows = [line.split() for line in path.read_text().splitlines() if line]
    matrices = {name: np.array(values, float).reshape(3, -1) for name, *values in rows}
    matrix, offset = matrices["P2:"][:, :3], matrices["P2:"][:, 3]
    optical = matrices["R0_rect:"] @ matrices["Tr_velo_to_cam:"]
    optical[:, 3] += np.linalg.solve(matrix, offset)
    transform = np.array([[0, 0, 1], [-1, 0, 0], [0, -1, 0]]) @ optical
    transform[2, 3] += CAMERA_HEIGHT
    return matrix, transform


def read_points(path, transform):
    sweep = np.fromfile(path, "<f4").reshape(-1, 4)
    return (sweep[:, :3] @ transform[:, :3].T + transform[:, 3]).astype("<f4")


def create_cloud(points, stamp):
    time = SimpleNamespace(sec=stamp // 10**9, nanosec=stamp % 10**9)
    return SimpleNamespace(
        header=SimpleNamespace(frame_id="base_link", stamp=time), height=1, width=len(points),
        fields=[Field(name, 4 * index, 7) for index, name in enumerate("xyz")],
        is_bigendian=False, point_step=12, row_step=points.nbytes, data=points.tobytes(),
    )  # fmt: skip


def compute_true_ranges(points, angles):
    """Return each bearing's range to its third point above the road's plane, or +inf."""
    points = points[(points[:, 0] > 2) & (points[:, 0] < 20) & (abs(points[:, 1]) < 12)]
    design, heights = np.c_[points[:, :2], np.ones(len(points))], points[:, 2]
    for limit in (0.3, 0.15, 0.1, 0.05):
        inliers = abs(heights) < limit
        heights = points[:, 2] - design @ np.linalg.lstsq(design[inliers], points[inliers, 2])[0]
    x, y, _ = points[(heights > OBSTACLE_HEIGHTS[0]) & (heights < OBSTACLE_HEIGHTS[1])].T
    ranges = np.where(abs(np.arctan2(y, x) - angles[:, None]) < 0.004, np.hypot(x, y), np.inf)
    return np.partition(ranges, 2)[:, 2]


def count_errors(scan, truth, blind_range):
    """Return the numbers of known, wrongly free and wrongly blocked bearings."""
    known = ~np.isnan(scan.ranges)
    ranges = np.where(np.isneginf(scan.ranges), blind_range / np.cos(scan.angles), scan.ranges)
    errors = (np.minimum(ranges, scan.range_max) - np.minimum(truth, scan.range_max))[known]
    is_free = (errors > TOLERANCE) & ~np.isneginf(scan.ranges[known])
    return np.array([len(errors), is_free.sum(), (errors < -TOLERANCE).sum()])


def main(drive, calibration):
    matrix, transform = read_calibration(calibration)
    segmenter = Segmenter.load(precision="float32")
    settings = GeometrySettings(camera_pose=(0, 0, CAMERA_HEIGHT, 0, 0, 0))
    estimators = {name: Surroundings(settings) for name in ("camera", "camera and lidar")}
    counts = dict.fromkeys(estimators, 0)
    for index, path in enumerate(sorted((drive / "image_02/data").iterdir())):
        result, stamp = segmenter(cv2.imread(str(path))[..., ::-1].copy()), (index + 1) * 10**8
        points = read_points(drive / f"velodyne_points/data/{path.stem}.bin", transform)
        lens = Lens(*result.labels.shape[::-1], matrix, (), "plumb_bob")
        blind_range = CAMERA_HEIGHT * matrix[1, 1] / (lens.height - matrix[1, 2])
        for name, estimator in estimators.items():
            frame = estimator.frame(result, segmenter.classes, stamp, "camera", lens)
            scan = frame.scan(create_cloud(points, stamp) if "lidar" in name else None)
            counts[name] += count_errors(
                scan, compute_true_ranges(points, scan.angles), blind_range
            )
    for name, (total, free, blocked) in counts.items():
        print(f"{name}: of {total} bearings, {free / total:.1%} are wrongly free", end="")
        print(f" and {blocked / total:.1%} wrongly blocked")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]))
