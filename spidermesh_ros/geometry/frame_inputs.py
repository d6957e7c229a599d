"""One result with its calibration and poses, from which the scan and the objects are computed."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np

from spidermesh_ros.errors import UserError
from spidermesh_ros.geometry.camera_info import validate_lens
from spidermesh_ros.geometry.components import Component, create_class_table, find_components
from spidermesh_ros.geometry.label_source import LabelSource
from spidermesh_ros.geometry.lidar import VisiblePoints, find_visible_points
from spidermesh_ros.geometry.point_cloud import check_depth, convert_depth_to_metres, read_positions
from spidermesh_ros.geometry.projection import GroundView, Projection, get_projection
from spidermesh_ros.geometry.ranging import RangeSamples
from spidermesh_ros.geometry.settings import GeometrySettings
from spidermesh_ros.geometry.transforms import IDENTITY, Pose, TransformTree
from spidermesh_ros.sensors.frames import get_stamp_nanoseconds
from spidermesh_ros.sensors.lens import Lens

_REFERENCE_AREA = 640 * 480
_DEPTH_ROWS = 120  # a depth image is subsampled to about this many rows
_MAX_AXIS_ELEVATION = 0.85  # the sine of the angle at which the optical axis points up
_Value = TypeVar("_Value")
_get_mounted_pose = lru_cache(maxsize=4)(Pose.from_camera_pose)


class DepthPoints(NamedTuple):
    """The sampled pixels of a depth image."""

    positions: np.ndarray  # 3xN float32, in the optical frame
    samples: RangeSamples


@dataclass(eq=False)
class FrameInputs:
    """The values that several outputs share. Each is computed once, on first access.

    A property or method raises `UserError` if the calibration or pose that it needs is missing.
    """

    result: LabelSource
    names: tuple[str, ...]  # the model's class names, in id order
    stamp: int  # nanoseconds
    frame_id: str  # the camera's optical frame
    unvalidated_lens: Lens | UserError | None
    settings: GeometrySettings
    transforms: TransformTree
    _sensor_values: dict[str, tuple[Any, Any]] = field(default_factory=dict)

    @cached_property
    def lens(self) -> Projection:
        """The camera's projection."""
        return get_projection(validate_lens(self.unvalidated_lens, self.result.labels.shape))

    @cached_property
    def camera_pose(self) -> Pose:
        """The pose of the camera's optical centre and axes in `base_frame`."""
        settings, offset = self.settings, self._camera_offset
        if settings.camera_pose:
            pose = _get_mounted_pose(tuple(settings.camera_pose))
            return Pose(pose.rotation @ offset.rotation, pose.translation)
        try:
            pose = self.transforms.lookup_transform(settings.base_frame, self.frame_id, self.stamp)
        except UserError as error:
            raise UserError(
                f"the camera has no pose: {error}; publish that transform, or set camera_pose"
            ) from None
        if pose.rotation[2, 2] > _MAX_AXIS_ELEVATION:
            raise UserError(
                f"the z axis of '{self.frame_id}' points up, so it is not an optical frame; "
                "stamp the images with one (z forward, y down), or set camera_pose"
            )
        return pose @ offset

    @cached_property
    def _camera_offset(self) -> Pose:
        """The camera's pose in `frame_id`, from the R and P of its CameraInfo."""
        lens = self.unvalidated_lens
        return Pose(lens.rotation, lens.origin) if isinstance(lens, Lens) else IDENTITY

    @cached_property
    def base_pose(self) -> Pose | None:
        """The pose of `base_frame` in `fixed_frame`, or None if TF does not provide it."""
        fixed_frame, base_frame = self.settings.fixed_frame, self.settings.base_frame
        try:
            return self.transforms.lookup_transform(fixed_frame, base_frame, self.stamp)
        except UserError:
            return None

    @cached_property
    def view(self) -> GroundView:
        """The camera above the ground plane."""
        return GroundView(self.lens, self.camera_pose, self._find_ground_z())

    def _find_ground_z(self) -> float:
        """Return `ground_z` if it is set, else the height of REP 120's base_footprint, else 0."""
        base_frame = self.settings.base_frame
        prefix, separator, name = base_frame.rpartition("/")
        footprints = (
            f"{prefix}{separator}base_footprint",
            f"{prefix}{separator}{name.replace('base_link', 'base_footprint')}",
        )
        for footprint in () if self.settings.ground_z else footprints:
            with suppress(UserError):
                pose = self.transforms.lookup_transform(base_frame, footprint, 0)
                return float(pose.translation[2])
        return self.settings.ground_z

    @cached_property
    def object_table(self) -> np.ndarray:
        """The `create_class_table` result for `object_classes`."""
        return create_class_table(self.names, tuple(self.settings.object_classes))

    @cached_property
    def min_area(self) -> float:
        """The setting `min_area`, scaled to this image's size."""
        return self.settings.min_area * max(self.result.labels.size / _REFERENCE_AREA, 1)

    @cached_property
    def components(self) -> list[Component]:
        """The connected components of `object_classes`."""
        classes = tuple(self.settings.object_classes)
        return find_components(self.result.labels, self.names, classes, self.min_area)

    def read_cloud(self, cloud: Any) -> tuple[np.ndarray, Pose]:
        """Return the 3xN positions of a PointCloud2, and their pose in the optical frame."""
        return self._get_or_compute(
            "cloud", cloud, lambda: (read_positions(cloud), self._get_cloud_pose(cloud.header))
        )

    def project_cloud(self, cloud: Any) -> VisiblePoints:
        """Return the points of a PointCloud2 that the camera sees."""
        lens = self.lens
        return self._get_or_compute(
            "visible", cloud, lambda: find_visible_points(*self.read_cloud(cloud), lens)
        )

    def sample_depth(self, depth: np.ndarray) -> DepthPoints:
        """Return about 120 rows of the valid pixels of a depth image that is registered to RGB."""
        return self._get_or_compute("depth", depth, lambda: self._unproject_depth(depth))

    def _get_or_compute(self, name: str, data: Any, compute: Callable[[], _Value]) -> _Value:
        """Return the result of `compute`, which is cached under `name` for the latest `data`."""
        cached = self._sensor_values.get(name)
        if cached is None or cached[0] is not data:
            cached = self._sensor_values[name] = data, compute()
        return cached[1]

    def _unproject_depth(self, depth: np.ndarray) -> DepthPoints:
        check_depth(depth, self.result.labels.shape)
        step = max(len(depth) // _DEPTH_ROWS, 1)
        z = convert_depth_to_metres(depth[::step, ::step])
        rows, columns = np.nonzero(z > 0)
        rays = self.lens.unproject_pixels(np.stack([columns, rows], 1) * step)
        ranges = z[rows, columns] / np.maximum(rays[2], 1e-6)
        ahead = np.flatnonzero(rays[2] > 0)
        samples = RangeSamples(columns * step, rows * step, ranges).select_points(ahead)
        return DepthPoints(rays.take(ahead, 1) * samples.ranges.astype(np.float32), samples)

    def _get_cloud_pose(self, header: Any) -> Pose:
        """Return a cloud's pose in the optical frame, compensated for motion between the stamps."""
        tree, settings = self.transforms, self.settings
        stamp = get_stamp_nanoseconds(header)
        through_base = bool(settings.camera_pose) and header.frame_id != self.frame_id
        target = settings.base_frame if through_base else self.frame_id
        try:
            pose = tree.lookup_transform(target, header.frame_id, stamp)
        except UserError as error:
            raise UserError(
                f"the lidar has no pose: {error}; publish that transform, or set camera_pose "
                "and give the cloud in base_frame"
            ) from None
        # Without odometry, only the camera's motion on the robot is known.
        for fixed_frame in (settings.fixed_frame, settings.base_frame):
            with suppress(UserError):
                pose = tree.compute_motion(target, stamp, self.stamp, fixed_frame) @ pose
                break
        return (self.camera_pose if through_base else self._camera_offset).invert() @ pose
