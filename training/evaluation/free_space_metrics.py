"""Scores of the pixel mask that the scan takes as free ground."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from spidermesh_ros.geometry.components import create_class_table

OBSTACLE_CLASS = "obstacle"
_MIN_OBSTACLE_HEIGHT = 0.02  # fraction of the image height


class FreeSpaceCounts(NamedTuple):
    """The counts of one frame."""

    obstacles: int
    detected_obstacles: int  # of which at least a third is not free
    ground_pixels: int
    blocked_pixels: int


def score_free_space(
    free_mask: np.ndarray, truth: np.ndarray, names: Sequence[str], drivable: Sequence[str]
) -> FreeSpaceCounts:
    """Compare the HxW `free_mask` with the ground-truth labels of one frame.

    Args:
        free_mask: 1 where the ground is taken as free.
        truth: The true class ids.
        names: The data set's class names, in id order.
        drivable: The names of the drivable classes.
    """
    obstacle, ground = (
        cv2.LUT(truth, create_class_table(tuple(names), tuple(classes)))
        for classes in ([OBSTACLE_CLASS], drivable)
    )
    is_blocked = free_mask == 0
    obstacle_counts = _count_obstacles(obstacle, is_blocked) if obstacle.any() else (0, 0)
    ground_counts = (int(np.count_nonzero(mask)) for mask in (ground, ground & is_blocked))
    return FreeSpaceCounts(*obstacle_counts, *ground_counts)


def _count_obstacles(obstacle: np.ndarray, is_blocked: np.ndarray) -> tuple[int, int]:
    """Return the numbers of counted and of detected components in the mask `obstacle`."""
    count, components, stats, _ = cv2.connectedComponentsWithStats(obstacle)
    blocked_areas = np.bincount(components[is_blocked & (obstacle > 0)], minlength=count)[1:]
    is_counted = stats[1:, cv2.CC_STAT_HEIGHT] >= _MIN_OBSTACLE_HEIGHT * len(obstacle)
    is_detected = is_counted & (3 * blocked_areas >= stats[1:, cv2.CC_STAT_AREA])
    return int(is_counted.sum()), int(is_detected.sum())


def summarize_free_space(frames: Sequence[FreeSpaceCounts]) -> dict[str, float | None]:
    """Return "obstacles_detected" and "ground_blocked" in percent; None without such labels."""
    obstacles, detected, ground, blocked = np.sum(frames, 0).tolist()
    return {
        "obstacles_detected": 100 * detected / obstacles if obstacles else None,
        "obstacle_count": obstacles,
        "ground_blocked": 100 * blocked / ground if ground else None,
    }
