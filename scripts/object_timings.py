"""Prints the CPU time per frame from labels to tracked objects, for 30 and for 300 objects.

`python scripts/object_timings.py`
"""

import sys
import time
from pathlib import Path

import cv2
import numpy as np

sys.path.append(str(Path(__file__).resolve().parents[1]))

from spidermesh_ros.geometry.label_source import Labels
from spidermesh_ros.geometry.settings import GeometrySettings
from spidermesh_ros.geometry.surroundings import Surroundings
from spidermesh_ros.sensors.lens import Lens
from spidermesh_ros.synthetic.canvas import CAMERA_MATRIX, CLASS_NAMES, HEIGHT, LABEL_IDS, WIDTH

FRAME_COUNT = 100
PITCHED_CAMERA = (0.0, 0.0, 10.0, 0.0, 0.7, 0.0)  # every pixel sees the ground


def draw_objects(row_count, column_count, shift):
    """Return a grid of ellipses, of which every fifth is a car and the others are people."""
    labels = np.full((HEIGHT, WIDTH), LABEL_IDS["road"], np.uint8)
    height, width = HEIGHT // row_count, (WIDTH - 10) // column_count
    for index in range(row_count * column_count):
        row, column = divmod(index, column_count)
        centre = column * width + width // 2 + shift, row * height + height // 2
        if index % 5:
            axes, name = (width // 5, height // 3), "person"
        else:
            axes, name = (width * 2 // 5, width // 4), "car"
        cv2.ellipse(labels, centre, axes, 0, 0, 360, LABEL_IDS[name], cv2.FILLED)
    return Labels(labels, np.full_like(labels, 230), labels * 20)


def measure_frames(row_count, column_count):
    """Return the object count, and each frame's CPU time in ms: of the components, and in total."""
    surroundings = Surroundings(GeometrySettings(camera_pose=PITCHED_CAMERA))
    lens = Lens(WIDTH, HEIGHT, np.reshape(CAMERA_MATRIX, (3, 3)), (), "plumb_bob")
    durations = []
    for index in range(FRAME_COUNT):
        result = draw_objects(row_count, column_count, abs(index % 20 - 10))
        start = time.thread_time()
        frame = surroundings.frame(result, CLASS_NAMES, index * 10**8, "camera", lens)
        components = frame.inputs.components
        middle = time.thread_time()
        objects = frame.objects().objects
        durations.append((middle - start, time.thread_time() - start))
    assert len(objects) == len(components)
    return len(objects), 1000 * np.array(durations)


if __name__ == "__main__":
    cv2.setNumThreads(1)
    for grid in (3, 10), (12, 25):
        count, durations = measure_frames(*grid)
        shared, total = np.median(durations, 0)
        print(
            f"{count} objects: median {total:.2f} ms (minimum {durations[:, 1].min():.2f}), "
            f"of which {shared:.2f} ms for the connected components, which the scan shares"
        )
