"""Scene geometry estimation: the scan, the objects and the labelled lidar cloud of each result."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from spidermesh_ros.classes import NO_LABEL
from spidermesh_ros.errors import UserError
from spidermesh_ros.geometry.components import create_class_table
from spidermesh_ros.geometry.detection import SceneObject
from spidermesh_ros.geometry.elevation import measure_elevation
from spidermesh_ros.geometry.frame_inputs import FrameInputs
from spidermesh_ros.geometry.free_space import compute_free_space
from spidermesh_ros.geometry.label_source import Labels, LabelSource
from spidermesh_ros.geometry.lidar import compute_point_labels
from spidermesh_ros.geometry.objects import ObjectEstimator
from spidermesh_ros.geometry.point_cloud import Cloud, append_label_fields
from spidermesh_ros.geometry.polar_grid import PolarGrid
from spidermesh_ros.geometry.projection import GroundView
from spidermesh_ros.geometry.scan import Scan, Scanner, Scans
from spidermesh_ros.geometry.settings import GeometrySettings
from spidermesh_ros.geometry.tracking import Tracks
from spidermesh_ros.geometry.transforms import Pose, TransformTree
from spidermesh_ros.sensors.lens import Lens

_DEPTH_NOISE = 0.08  # metres of height; added to `obstacle_min_height` for a depth image


class Objects(NamedTuple):
    """The objects of one frame."""

    objects: list[SceneObject]
    errors: list[str]  # why they have no 3D box, or why the lidar or depth input was not used


class Surroundings:
    """The scene geometry estimator of one camera, with its TF, tracking and temporal filter state.

    `settings` may be replaced at any time.
    """

    def __init__(self, settings: GeometrySettings | None = None) -> None:
        self.settings = settings or GeometrySettings()
        self.transforms = TransformTree()
        self.object_estimator = ObjectEstimator()
        self.scanner = Scanner()
        self._grid: tuple[GeometrySettings, PolarGrid] | None = None

    def frame(
        self,
        result: LabelSource,
        names: Sequence[str],
        stamp: int,
        frame_id: str,
        lens: Lens | UserError | None,
    ) -> "FrameGeometry":
        """Create the geometry of one result. Each output is computed when it is requested.

        Args:
            result: A `Segmenter`'s result, or any object with `labels` and `confidence`.
            names: The model's class names, in id order.
            stamp: The image's stamp in nanoseconds.
            frame_id: The camera's optical frame.
            lens: The intrinsics, or the error that explains why there are none, or None.
        """
        if not hasattr(result, "compute_class_probability"):
            result = Labels(result.labels, result.confidence)
        state = self.settings, self.transforms
        return FrameGeometry(self, FrameInputs(result, tuple(names), stamp, frame_id, lens, *state))

    def get_grid(self, view: GroundView, settings: GeometrySettings) -> PolarGrid:
        """Return a cached grid for `view`; raise a UserError if the camera sees no ground."""
        cached = self._grid
        if not (cached and cached[0] == settings and cached[1].view.is_close_to(view)):
            cached = settings, PolarGrid(view, settings.scan_min_range, settings.scan_max_range)
            self._grid = cached
        return cached[1]


class FrameGeometry:
    """The lazily computed geometry of one result. `Surroundings.frame` creates it.

    Call `scan` and `objects` in frame order, on one thread. `label_cloud` has no state between
    frames, so it may be called for any frame from any thread.
    """

    def __init__(self, owner: Surroundings, inputs: FrameInputs) -> None:
        self.inputs, self.stamp, self.frame_id = inputs, inputs.stamp, inputs.frame_id
        self.scan_errors: list[UserError] = []  # why the scan is degraded, such as an unused sensor
        self.object_errors: list[UserError] = []  # `Objects.errors` as exceptions
        self._owner = owner
        self._scans: Scans | None = None
        self._objects: Objects | None = None

    def scan(self, cloud: Any = None, depth: np.ndarray | None = None) -> Scan:
        """Return the range in metres at which free ground ends, for each bearing in `base_frame`.

        The first call of `scan` or `collision_scan` determines the sensors of both.

        Args:
            cloud: A PointCloud2, whose points above the local ground are obstacles.
            depth: A depth image registered to RGB, which is used in the same way.

        Raises:
            UserError: The intrinsics, the camera's pose or a drivable class is missing.
        """
        return self._compute_scans(cloud, depth).costmap

    def collision_scan(self, cloud: Any = None, depth: np.ndarray | None = None) -> Scan:
        """Return `scan` with `range_min` 0, and a conservative finite range for every obstacle."""
        return self._compute_scans(cloud, depth).collision

    def objects(self, cloud: Any = None, depth: np.ndarray | None = None) -> Objects:
        """Return the tracked objects. A second call returns the result of the first.

        2D boxes and ids need no calibration, so errors are returned in `errors`, not raised.

        Args:
            cloud: A PointCloud2, which is the preferred source of ranges.
            depth: A depth image registered to RGB. Without either, the ground plane gives ranges.
        """
        if self._objects is None:
            frame, owner = self.inputs, self._owner
            objects, errors = owner.object_estimator.find_objects(frame, cloud, depth)
            errors += _find_class_errors(frame, "object_classes")
            if not errors and cloud is None and depth is None:
                try:
                    owner.get_grid(frame.view, frame.settings)  # raises if no ground is in view
                except UserError as error:
                    errors.append(error)
            self.object_errors, self._objects = errors, Objects(objects, list(map(str, errors)))
        return self._objects

    def tracks(self, cloud: Any = None, depth: np.ndarray | None = None) -> Tracks:
        """Return the filtered positions and velocities. Call it before the next frame's `objects`.

        The arguments are those of `objects`.
        """
        self.objects(cloud, depth)
        return self._owner.object_estimator.get_tracks()

    def label_cloud(self, cloud: Any) -> Cloud:
        """Return a PointCloud2's points with the fields `label` and `confidence` appended.

        Raises:
            UserError: The intrinsics or the lidar's pose is missing, or the cloud is invalid.
        """
        frame, result = self.inputs, self.inputs.result
        indices, samples = frame.project_cloud(cloud)
        visible_labels = compute_point_labels(
            samples, result.labels, frame.object_table, frame.components, frame.lens.focal_length
        )
        labels = np.full(cloud.height * cloud.width, NO_LABEL, np.uint8)
        confidence = np.zeros_like(labels)
        labels[indices] = visible_labels
        confidence[indices] = samples.sample_image(result.confidence) * (visible_labels != NO_LABEL)
        return append_label_fields(cloud, labels, confidence)

    def _compute_scans(self, cloud: Any, depth: np.ndarray | None) -> Scans:
        if self._scans is None:
            frame, elevations = self.inputs, []
            grid = self._owner.get_grid(frame.view, frame.settings)
            free_space = compute_free_space(frame.result, frame.names, frame.settings)
            self.scan_errors = _find_class_errors(frame, "drivable_classes")
            if free_space.is_uncertain:
                message = "the model doubts most of the ground, so it is not free; adapt the model"
                self.scan_errors.append(UserError(f"{message}, or lower free_threshold"))
            sensors = (cloud, self._read_cloud, 0.0), (depth, self._read_depth, _DEPTH_NOISE)
            for data, read_points, noise in sensors:
                try:
                    if data is not None:
                        points, pose = read_points(data)
                        elevations.append(
                            measure_elevation(points, pose, grid, frame.settings, noise)
                        )
                except UserError as error:
                    self.scan_errors.append(error)
            self._scans = self._owner.scanner.compute_scans(
                frame, grid, free_space, [*filter(None, elevations)]
            )
        return self._scans

    def _read_cloud(self, cloud: Any) -> tuple[np.ndarray, Pose]:
        positions, pose = self.inputs.read_cloud(cloud)
        return positions, self.inputs.camera_pose @ pose

    def _read_depth(self, depth: np.ndarray) -> tuple[np.ndarray, Pose]:
        frame = self.inputs
        positions, samples = frame.sample_depth(depth)
        is_scene = samples.sample_image(frame.result.labels) != NO_LABEL  # not the robot's body
        return positions.compress(is_scene, 1), frame.camera_pose


def _find_class_errors(frame: FrameInputs, setting: str) -> list[UserError]:
    """Return an error if `setting` lists a class that the model lacks; one default may suffice."""
    listed = tuple(getattr(frame.settings, setting))
    missing = [name for name in listed if not create_class_table(frame.names, (name,)).any()]
    is_default = listed == GeometrySettings._field_defaults[setting]
    if not missing or (is_default and len(missing) < len(listed)):
        return []
    cause = f"the model has no class {', '.join(missing)}"
    return [UserError(f"{cause}; set {setting} from {', '.join(frame.names)}")]
