"""Single-frame detection: the instances, classes, scores and 3-D boxes of people and vehicles."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from spidermesh_ros.geometry.components import Box, Component
from spidermesh_ros.geometry.instances import split_by_shape
from spidermesh_ros.geometry.label_source import LabelSource
from spidermesh_ros.geometry.projection import GroundView
from spidermesh_ros.geometry.ranging import (
    RangeSamples,
    find_range_steps,
    find_samples_in_component,
    split_by_range,
)

GROUND = "ground"  # the source of a range that no sensor has measured
_NEAR_QUANTILE = 0.2  # of the point distances; nearer points are mirrors, feet or outliers
_MIN_SIZE = 0.3  # metres
_MAX_DEPTH = 0.5  # metres; the limit of a box's depth, which the camera cannot observe


class BoundingBox3D(NamedTuple):
    """An upright box around an object's camera-facing surface, in metres in the base frame."""

    position: tuple[float, float, float]  # its centre
    size: tuple[float, float, float]  # along the line of sight, across it, and up
    yaw: float  # of the line of sight
    range: float  # from the camera, along the ground
    source: str  # "lidar", "depth" or "ground"

    @property
    def is_fragment(self) -> bool:
        """Whether the box is too small for its ground position, as for mislabelled pixels.

        An isolated shoe is another example. A box with a measured range is never a fragment.
        """
        return self.source == GROUND and max(self.size) < _MIN_SIZE


class SceneObject(NamedTuple):
    """A tracked object that is detected in this frame. Vectors are along the base frame's axes."""

    id: int
    category: str  # "person", "bike" or "car", regardless of the model's class name
    label: int  # the model's class
    box: Box
    score: float  # the mean confidence, from 0 to 1
    box_3d: BoundingBox3D | None  # None if no source provides a range
    # In m/s: over the ground if the robot's pose is known, else relative to the robot.
    velocity: tuple[float, float] | None = None
    covariance: np.ndarray | None = None  # 3x3, of the position of `box_3d`, in m²


class Detection(NamedTuple):
    """One object in a single frame, before tracking."""

    component: Component
    label: int  # the most frequent class id
    score: float  # the mean confidence, from 0 to 1
    is_split: bool  # whether it is only a part of a connected component
    samples: RangeSamples | None  # None if no sensor has measured the object
    source: str


def detect_objects(
    result: LabelSource,
    components: list[Component],
    min_area: float,
    sensors: dict[str, RangeSamples] | None = None,
    focal: float = 0.0,
) -> list[Detection]:
    """Split the connected `components` of one frame into objects, by range and by shape.

    Args:
        result: The frame's labels, confidence and thermal image.
        components: The connected components of `result.labels`.
        min_area: The minimum area of a part of a component, in pixels.
        sensors: The range samples by source name, in order of priority.
        focal: The focal length in pixels, which only `sensors` need.

    Returns:
        The detections, whatever their score.
    """
    detections = []
    for component in components:
        for group in _split_at_range_steps(component, sensors, focal) if sensors else [component]:
            parts = split_by_shape(group, result, min_area)
            for part in parts:
                for instance, samples, source in _measure_ranges(part, sensors or {}, focal):
                    label, score = _compute_label_and_score(instance, result)
                    is_split = instance is not component
                    detections.append(Detection(instance, label, score, is_split, samples, source))
    return detections


def _split_at_range_steps(
    component: Component, sensors: dict[str, RangeSamples], focal: float
) -> list[Component]:
    for samples in sensors.values():
        inside = find_samples_in_component(component, samples)
        if cuts := find_range_steps(component, samples, inside, focal):
            return component.split_columns(cuts)
    return [component]


def _measure_ranges(
    component: Component, sensors: dict[str, RangeSamples], focal: float
) -> list[tuple[Component, RangeSamples | None, str]]:
    """Split `component` by the first sensor with enough points; return parts, samples, sources."""
    for source, samples in sensors.items():
        indices = find_samples_in_component(component, samples)
        clusters = split_by_range(component, samples, indices, focal)
        if clusters and clusters[0].is_measured:
            if len(clusters) == 1:
                return [(component, samples.select_points(clusters[0].members), source)]
            return [
                (component.crop_columns(start, end), samples.select_points(own), source)
                for start, end, own in clusters
            ]
    return [(component, None, GROUND)]


def _compute_label_and_score(component: Component, result: LabelSource) -> tuple[int, float]:
    """Return the most frequent class id of `component` and its mean confidence from 0 to 1."""
    left, top, width, height = component.box
    step = height // 32 + 1  # 32 rows suffice
    window = slice(top, top + height, step), slice(left, left + width)
    mask, label = component.mask[::step], component.labels[0]
    if len(component.labels) > 1:
        label = int(np.bincount(result.labels[window][mask > 0]).argmax())
    return label, cv2.mean(result.confidence[window], mask)[0] / 255


def estimate_boxes_3d(detections: list[Detection], view: GroundView) -> list[BoundingBox3D | None]:
    """Return a 3-D box for each detection, or None where its range is unknown.

    The range comes from the detection's samples, or else from the ground plane of `view`.
    """
    if not detections:
        return []
    hulls = [detection.component.hull for detection in detections]
    counts = np.array([len(hull) for hull in hulls])
    starts = counts.cumsum() - counts
    headings, slopes = view.compute_ray_directions(np.concatenate(hulls))
    # Angles are relative to each object's first vertex, to avoid wraparound behind the robot.
    angles = np.angle(headings * np.repeat(headings[starts].conj(), counts))
    right, left = np.fmin.reduceat(angles, starts), np.fmax.reduceat(angles, starts)
    min_slope, max_slope = np.fmin.reduceat(slopes, starts), np.fmax.reduceat(slopes, starts)
    yaws = np.angle(headings[starts] * np.exp(0.5j * (left + right)))
    distances = view.compute_ground_distances(min_slope)
    for index, detection in enumerate(detections):
        if detection.samples is not None:
            distances[index] = _compute_near_distance(detection.samples, view)

    widths = 2 * distances * np.tan(np.minimum((left - right) / 2, 1.0))
    x, y, z = view.pose.translation.tolist()
    x, y = x + distances * np.cos(yaws), y + distances * np.sin(yaws)
    z, heights = z + distances * (max_slope + min_slope) / 2, distances * (max_slope - min_slope)
    rows = np.array([x, y, z, widths, heights, yaws, distances]).T.tolist()
    return [
        BoundingBox3D((x, y, z), (min(width, _MAX_DEPTH), width, height), yaw, distance, source)
        if math.isfinite(distance + yaw)
        else None
        for (x, y, z, width, height, yaw, distance), (*_, source) in zip(
            rows, detections, strict=True
        )
    ]


def _compute_near_distance(samples: RangeSamples, view: GroundView) -> float:
    _, slopes = view.compute_ray_directions(np.stack([samples.columns, samples.rows], 1))
    distances = np.sort(samples.ranges / np.hypot(1, slopes))
    return float(distances[int(_NEAR_QUANTILE * len(distances))])
