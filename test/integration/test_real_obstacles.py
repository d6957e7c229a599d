"""Object detection with the default model on real data: KITTI's lidar and boxes, and a clip."""

import cv2
import numpy as np
import pytest
from world import (
    FRAME_PERIOD_NS,
    create_lens,
    create_point_cloud,
    create_surroundings,
    read_added_field,
)

from spidermesh_ros.classes import get_superclass_name


def read_rgb(path):
    return cv2.cvtColor(cv2.imread(str(path)), cv2.COLOR_BGR2RGB)


def compute_box_distances(box, points):
    """Return each point's distance to a KITTI `box`: height, width, length, base centre, yaw."""
    height, width, length, x, y, z, heading = box
    local = (points - (x, y - height / 2, z)) @ cv2.Rodrigues(np.array([0, heading, 0]))[0]
    outside = np.abs(local) - (length / 2, height / 2, width / 2)
    return np.linalg.norm(np.maximum(outside, 0), axis=1)


def test_lidar_range_and_labels_match_kitti_boxes(shared, segmenter):
    def read_lines(directory):
        text = (shared / "data/kitti" / directory / "000134.txt").read_text()
        return [line.split() for line in text.splitlines() if line]

    matrices = {name: np.array(rest, float).reshape(3, -1) for name, *rest in read_lines("calib")}
    boxes = [
        (get_superclass_name(line[0]), np.array(line[8:15], float))
        for line in read_lines("label_2")
    ]
    sweep = np.fromfile(shared / "data/kitti/velodyne/000134.bin", "<f4").reshape(-1, 4)
    sweep[:, 3] = 1
    points = sweep @ (matrices["R0_rect:"] @ matrices["Tr_velo_to_cam:"]).T
    matrix = matrices["P2:"][:, :3]
    cloud = create_point_cloud(points + np.linalg.solve(matrix, matrices["P2:"][:, 3]), "camera")
    result = segmenter(read_rgb(shared / "data/kitti/image_2/000134.jpg"))
    lens = create_lens(matrix, result.labels.shape)
    surroundings = create_surroundings(camera_pose=(0, 0, 1.65, 0, 0, 0))
    frame = surroundings.frame(result, segmenter.classes, FRAME_PERIOD_NS, "camera", lens)

    cars = [detection for detection in frame.objects(cloud).objects if detection.category == "car"]
    car = max(cars, key=lambda detection: detection.box.width * detection.box.height)
    assert car.box_3d.source == "lidar"
    assert car.box_3d.range == pytest.approx(
        compute_box_distances(boxes[0][1], np.zeros((1, 3)))[0], abs=0.5
    )

    labels, near = read_added_field(frame.label_cloud(cloud)), np.linalg.norm(points, axis=1) < 25
    distances = []
    for category in ("car", "person"):
        ids = [
            index
            for index, name in enumerate(segmenter.classes)
            if get_superclass_name(name) == category
        ]
        labelled = points[near & np.isin(labels, ids)]
        distances.append(
            np.min([compute_box_distances(b, labelled) for name, b in boxes if name == category], 0)
        )
    assert (np.concatenate(distances) <= 0.5).mean() >= 0.85


def test_nearest_person_in_clip_keeps_track_id(shared, segmenter):
    surroundings, ids = create_surroundings(), []
    for index, path in enumerate(sorted((shared / "data/clips/crossing/rgb").iterdir())):
        thermal = cv2.imread(str(path.parents[1] / "thermal" / path.name), cv2.IMREAD_GRAYSCALE)
        result = segmenter(read_rgb(path), thermal)
        frame = surroundings.frame(
            result, segmenter.classes, index * FRAME_PERIOD_NS, "camera", None
        )
        people = [
            detection for detection in frame.objects().objects if detection.category == "person"
        ]
        ids.append(
            [
                detection.id
                for detection in sorted(people, key=lambda detection: -detection.box.height)
            ]
        )
    # The first frames have two overlapping people as one object, which splits when they part.
    assert [ids[0][0] in frame_ids[:2] for frame_ids in ids] == [True] * 20
