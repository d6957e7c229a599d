"""Occlusion testing and labelling of the lidar points in the camera's field of view."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from spidermesh_ros.classes import NO_LABEL
from spidermesh_ros.geometry.components import Component
from spidermesh_ros.geometry.projection import Projection, compute_norms
from spidermesh_ros.geometry.ranging import RangeSamples, find_samples_in_component, split_by_range
from spidermesh_ros.geometry.transforms import Pose

_CELL_ANGLE = math.radians(0.25)
# The gap that a surface may have between points, in cells. A 16-beam lidar's are 2° apart.
_KERNEL = np.ones((13, 7), np.uint8)
# A point is occluded beyond this factor times a surface's range, plus this margin in metres.
_OCCLUSION_FACTOR, _OCCLUSION_MARGIN = 1.1, 0.3


class VisiblePoints(NamedTuple):
    """The points of a cloud that are in the image and not occluded."""

    indices: np.ndarray  # in the cloud
    samples: RangeSamples


def find_visible_points(xyz: np.ndarray, pose: Pose, lens: Projection) -> VisiblePoints:
    """Project a cloud into the image and drop its occluded and invalid points.

    Args:
        xyz: The 3xN positions, in metres.
        pose: The pose of the cloud's frame in the camera's optical frame.
        lens: The camera's projection.
    """
    points = pose.transform_points(xyz)
    indices, columns, rows = lens.project_points(points)
    ranges = compute_norms(points.take(indices, 1))
    # Drivers write a missing return as NaN, which is never in view, or as (0, 0, 0).
    ranges[~xyz.any(0).take(indices)] = np.inf
    visible = np.flatnonzero(_is_unoccluded(columns, rows, ranges, lens))
    samples = RangeSamples(columns, rows, ranges).select_points(visible)
    return VisiblePoints(indices.take(visible), samples)


def _is_unoccluded(
    columns: np.ndarray, rows: np.ndarray, ranges: np.ndarray, lens: Projection
) -> np.ndarray:
    size = max(1, round(_CELL_ANGLE * lens.focal_length))
    # Without a margin, closing would treat the image border as the other end of every gap.
    margin = max(_KERNEL.shape) // 2
    inverse_range = np.zeros(
        (lens.height // size + 1 + 2 * margin, lens.width // size + 1 + 2 * margin), np.float32
    )
    cells = (rows // size + margin) * inverse_range.shape[1] + columns // size + margin
    np.maximum.at(inverse_range.ravel(), cells, 1 / np.maximum(ranges, np.float32(0.01)))
    # Closing fills the gaps between an object's points, but preserves a slope such as the road.
    surface = cv2.morphologyEx(inverse_range, cv2.MORPH_CLOSE, _KERNEL).take(cells)
    return ranges < _OCCLUSION_MARGIN + _OCCLUSION_FACTOR / np.maximum(surface, np.float32(1e-9))


def compute_point_labels(
    samples: RangeSamples,
    labels: np.ndarray,
    object_table: np.ndarray,
    components: list[Component],
    focal: float,
) -> np.ndarray:
    """Return each sample's class id, or `NO_LABEL` for an outlier within an object's mask.

    Args:
        samples: The visible points.
        labels: The HxW image of class ids.
        object_table: The `create_class_table` result for the categories of `components`.
        components: The frame's connected components.
        focal: The focal length, in pixels.
    """
    point_labels = samples.sample_image(labels)
    # Masks are inexact: a point in a mask but at another range does not belong to the object.
    selected = np.flatnonzero(object_table.take(point_labels))
    candidates = samples.select_points(selected)
    outliers = np.zeros(len(selected), bool)
    for component in components:
        inside = find_samples_in_component(component, candidates)
        outliers[inside] = True
        for cluster in split_by_range(component, candidates, inside, focal):
            outliers[cluster.members] = False
    point_labels[selected[outliers]] = NO_LABEL
    return point_labels
