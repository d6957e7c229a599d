"""Multi-object tracking: the life cycle of tracks, from detections to ids and velocities.

Each track has a Kalman filter in the image (`association`), which needs no calibration, and one in
the horizontal plane (`motion`) while it has a range. All tracks are rows of one structured array.
"""

from typing import NamedTuple

import numpy as np

from spidermesh_ros.geometry import association, kalman
from spidermesh_ros.geometry.detection import BoundingBox3D, Detection, SceneObject
from spidermesh_ros.geometry.frame_inputs import FrameInputs
from spidermesh_ros.geometry.motion import (
    MOTION,
    NO_RANGE,
    Measurements,
    create_measurements,
    update_motion,
)
from spidermesh_ros.geometry.projection import GroundView
from spidermesh_ros.geometry.temporal_filter import MAX_FRAME_GAP
from spidermesh_ros.geometry.transforms import Pose

# A confirmed track without a detection lasts for this time, and for at least one frame.
_TRACK_TIMEOUT = 1.0  # seconds
_MAX_MISSES = 30  # applies when the stamps do not advance
# A track is confirmed at an evidence of 1. A detection adds `_EVIDENCE`, which is halved if it is
# split from a component, and again if its score is within the margin above `min_score`.
_EVIDENCE, _SCORE_MARGIN = 0.5, 0.08
# Added to the assignment cost, so that confirmed tracks and confident detections match first.
_TENTATIVE_COST, _LOW_SCORE_COST = 4.0, 4.0

_TRACK = np.dtype(
    [
        ("id", int),  # 0 until the track is confirmed
        ("category", int),
        ("label", int),
        ("score", float),
        ("evidence", float),
        ("miss_count", int),
        ("start_time", float),  # of the first detection, in seconds on the tracker's clock
        ("detection_time", float),  # of the last detection that reached `min_score`
        ("box", association.IMAGE_BOX),
        ("motion", MOTION),
    ]
)
TRACK_POINT = np.dtype(
    [(name, "f4") for name in ("x", "y", "z", "vx", "vy")]
    + [("id", "u4"), ("label", "u4"), ("score", "f4")]
)


class Tracks(NamedTuple):
    """The filtered states of the confirmed tracks that have a range, including coasting ones."""

    frame_id: str  # the frame of the positions, and to which the velocities are relative
    points: np.ndarray  # of `TRACK_POINT`, in metres and m/s


class Tracker:
    """Assigns each frame's detections to tracks. Call `update_tracks` in frame order."""

    def __init__(self) -> None:
        self._tracks = np.zeros(0, _TRACK)
        self._category_ids: dict[str, int] = {}
        self._last_id = 0
        self._stamp: int | None = None
        self._time = 0.0  # seconds; unlike the stamps, it never decreases
        self._frame_id = ""
        self._camera_pose: Pose | None = None  # in the frame `_frame_id`

    def update_tracks(
        self,
        frame: FrameInputs,
        view: GroundView | None,
        detections: list[Detection],
        boxes_3d: list[BoundingBox3D | None],
    ) -> list[SceneObject]:
        """Advance to `frame`, and return its confirmed detections that reach `min_score`.

        A detection with a lower score continues a track, but never starts or confirms one.

        Args:
            frame: The stamp, the settings and the robot's pose.
            view: The camera, or None without a calibration.
            detections: The frame's detections.
            boxes_3d: The 3-D box of each detection, or None.
        """
        is_first = self._stamp is None or abs(frame.stamp - self._stamp) > MAX_FRAME_GAP
        if is_first:
            self._tracks = self._tracks[:0]
        base_pose = frame.base_pose if view else None
        self._predict_tracks(frame, view, base_pose)

        corners = np.array([d.component.box for d in detections], float).reshape(-1, 4)
        corners[:, 2:] += corners[:, :2]
        observed = self._create_tracks(detections, corners)
        observed["evidence"][observed["score"] < frame.settings.min_score + _SCORE_MARGIN] /= 2
        if is_first or not frame.settings.steady:  # no earlier frame can confirm an object
            observed["evidence"] = 1
        is_confident = observed["score"] >= frame.settings.min_score
        measured = None
        if view:
            measured = create_measurements(detections, boxes_3d, corners, view, base_pose)
        rows, columns = self._match_tracks(observed, is_confident, measured)

        updated = observed.copy()
        updated[columns] = self._tracks[rows]
        is_matched = np.zeros(len(observed), bool)
        is_matched[columns] = True
        self._correct_tracks(updated, observed, is_matched, is_confident)
        if measured:
            update_motion(updated["motion"], measured)
        missed = np.delete(self._tracks, rows)
        missed["miss_count"] += 1
        missed["evidence"] /= 2
        tracks = np.concatenate([updated[is_matched | is_confident], missed], dtype=_TRACK)
        self._tracks = tracks[self._is_alive(tracks)]

        ids = (updated["id"] * is_confident).tolist()
        velocities = updated["motion"]["mean"][:, 2:]
        if base_pose is not None:
            velocities = velocities @ base_pose.rotation[:2, :2]
        objects = []
        for index, (vx, vy) in enumerate(velocities.tolist()):
            if ids[index]:
                (component, label, score, *_), box_3d = detections[index], boxes_3d[index]
                fields = ids[index], component.category, label, component.box, score, box_3d
                state = ((vx, vy), measured.base_covariances[index]) if box_3d and measured else ()
                objects.append(SceneObject(*fields, *state))
        return objects

    def get_tracks(self) -> Tracks:
        """Return the states after the last update.

        A track coasts for no longer than it was detected, since its velocity is uncertain at first.
        """
        tracks = self._tracks
        age = tracks["detection_time"] - tracks["start_time"]
        is_current = self._time - tracks["detection_time"] <= np.minimum(age, _TRACK_TIMEOUT)
        tracks = tracks[(tracks["id"] > 0) & (tracks["motion"]["source"] != NO_RANGE) & is_current]
        points = np.empty(len(tracks), TRACK_POINT)
        points["x"], points["y"], points["vx"], points["vy"] = tracks["motion"]["mean"].T
        points["z"] = tracks["motion"]["z"]
        for name in "id", "label", "score":
            points[name] = tracks[name]
        return Tracks(self._frame_id, points)

    def _predict_tracks(
        self, frame: FrameInputs, view: GroundView | None, base_pose: Pose | None
    ) -> None:
        interval = 0.0 if self._stamp is None else max(frame.stamp - self._stamp, 0) / 1e9
        self._stamp, self._time = frame.stamp, self._time + interval
        boxes, motion = self._tracks["box"], self._tracks["motion"]
        frame_id = frame.settings.fixed_frame if base_pose else frame.settings.base_frame
        camera_pose = None
        if view:
            camera_pose = base_pose @ view.pose if base_pose else view.pose
        if not (view and camera_pose and self._camera_pose and frame_id == self._frame_id):
            motion["source"] = NO_RANGE  # the states are in another frame; the ids remain
        elif len(boxes) and not camera_pose.is_close_to(self._camera_pose, 1e-6, 1e-6):
            camera_motion = camera_pose.invert() @ self._camera_pose
            association.compensate_camera_motion(
                boxes, self._compute_ranges(), camera_motion, view.lens
            )
        self._frame_id, self._camera_pose = frame_id, camera_pose
        association.predict_boxes(boxes, interval)
        means, covariances = motion["mean"], motion["covariance"]
        kalman.predict_states(means, covariances, interval, motion["noise_density"])

    def _compute_ranges(self) -> np.ndarray:
        """Return each track's horizontal distance from the camera in metres, or NaN."""
        motion = self._tracks["motion"]
        origin = self._camera_pose.translation[:2] if self._camera_pose else 0
        ranges = np.maximum(np.hypot(*(motion["mean"][:, :2] - origin).T), 1e-3)
        return np.where(motion["source"] == NO_RANGE, np.nan, ranges)

    def _create_tracks(self, detections: list[Detection], corners: np.ndarray) -> np.ndarray:
        tracks, ids = np.zeros(len(detections), _TRACK), self._category_ids
        tracks["category"] = [ids.setdefault(d.component.category, len(ids)) for d in detections]
        tracks["label"] = [detection.label for detection in detections]
        tracks["score"] = [detection.score for detection in detections]
        tracks["evidence"] = [_EVIDENCE / 2 if d.is_split else _EVIDENCE for d in detections]
        tracks["start_time"] = tracks["detection_time"] = self._time
        tracks["box"] = association.create_boxes(corners)
        return tracks

    def _match_tracks(
        self, observed: np.ndarray, is_confident: np.ndarray, measured: Measurements | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the matched tracks and those of their detections."""
        tracks = self._tracks
        ranges = measured.ranges if measured else np.full(len(observed), np.nan)
        costs = association.compute_costs(
            tracks["box"], self._compute_ranges(), observed["box"], ranges
        )
        costs += np.float32(_TENTATIVE_COST) * (tracks["id"] == 0)[:, None]
        costs += np.float32(_LOW_SCORE_COST) * ~is_confident
        costs[tracks["category"][:, None] != observed["category"]] = np.inf
        return association.assign_pairs(costs, association.MAX_COST)

    def _correct_tracks(
        self,
        tracks: np.ndarray,
        observed: np.ndarray,
        is_matched: np.ndarray,
        is_confident: np.ndarray,
    ) -> None:
        """Update `tracks`, which has the matched or new track of each row of `observed`."""
        association.update_boxes(tracks["box"], observed["box"])
        tracks["miss_count"] = 0
        tracks["evidence"] = (tracks["evidence"] * is_matched + observed["evidence"]) * is_confident
        for name in "label", "score", "detection_time":
            np.copyto(tracks[name], observed[name], where=is_confident)
        confirmed = np.flatnonzero((tracks["id"] == 0) & (tracks["evidence"] >= 1))
        tracks["id"][confirmed] = self._last_id + 1 + np.arange(len(confirmed))
        self._last_id += len(confirmed)

    def _is_alive(self, tracks: np.ndarray) -> np.ndarray:
        is_recent = self._time - tracks["detection_time"] <= _TRACK_TIMEOUT
        is_coasting = (tracks["id"] > 0) & is_recent & (tracks["miss_count"] <= _MAX_MISSES)
        return (tracks["miss_count"] <= 1) | is_coasting
