"""Rigid transforms and a TF buffer without tf2_ros, which the bag tools and the ROS wheels lack."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from threading import Lock
from typing import Any

import cv2
import numpy as np

from spidermesh_ros.errors import UserError
from spidermesh_ros.sensors.frames import get_stamp_nanoseconds

# The optical frame's axes (right, down, forward) as columns, in body axes (forward, left, up).
_OPTICAL_AXES = np.array([[0.0, 0, 1], [-1, 0, 0], [0, -1, 0]])
_HISTORY_NS = 10 * 10**9  # as in tf2
# An image is often slightly newer than the latest transform, which then still applies.
_TOLERANCE_NS = 2 * 10**8
_MAX_PERIOD_NS = 10**9  # a link that is further behind a stamp has stopped
_MAX_CAMERA_OFFSET = 30.0  # metres
_MAX_SAMPLES, _MAX_FRAMES = 2000, 1000


@dataclass(frozen=True, eq=False)
class Pose:
    """The pose of a source frame in a target frame; it maps source points to target points."""

    rotation: np.ndarray  # 3x3
    translation: np.ndarray  # metres

    @classmethod
    def from_quaternion(cls, translation: Sequence[float], xyzw: Sequence[float]) -> "Pose":
        """Create a pose from a translation in metres and a quaternion, which is normalized.

        Raises:
            UserError: A value is not finite, or the quaternion is zero.
        """
        length = math.hypot(*xyzw)
        if not (length > 1e-6 and math.isfinite(length + math.hypot(*translation))):
            raise UserError("a transform must be finite, with a quaternion of length 1")
        x, y, z, w = (part / length for part in xyzw)
        cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
        return cls(np.eye(3) + 2 * w * cross + 2 * cross @ cross, np.array(translation, float))

    @classmethod
    def from_camera_pose(cls, camera_pose: Sequence[float]) -> "Pose":
        """Create the optical frame's pose from the `camera_pose` parameter.

        Args:
            camera_pose: x, y, z in metres and roll, pitch, yaw in radians; positive pitch is down.

        Raises:
            UserError: `camera_pose` is not six finite numbers, or seems to be in other units.
        """
        if len(camera_pose) != 6 or not np.isfinite(camera_pose).all():
            raise UserError(
                "camera_pose must be six numbers: x, y, z in metres and roll, pitch, yaw in radians"
            )
        if (np.abs(camera_pose[3:]) > np.array([2, 0.5, 2]) * math.pi + 0.05).any():
            angles = ", ".join(f"{angle:g}" for angle in camera_pose[3:])
            raise UserError(f"camera_pose has the angles {angles}; give radians, not degrees")
        if (distance := math.hypot(*camera_pose[:3])) > _MAX_CAMERA_OFFSET:
            raise UserError(f"camera_pose is {distance:g} m from base_frame; give metres")
        roll, pitch, yaw = map(_create_rotation, np.diag(np.array(camera_pose[3:], float)))
        return cls(yaw @ pitch @ roll @ _OPTICAL_AXES, np.array(camera_pose[:3], float))

    def __matmul__(self, inner: "Pose") -> "Pose":
        shift = self.rotation @ inner.translation + self.translation
        return Pose(self.rotation @ inner.rotation, shift)

    def invert(self) -> "Pose":
        """Return the pose of the target frame in the source frame."""
        return Pose(self.rotation.T, -self.rotation.T @ self.translation)

    def transform_points(self, points: np.ndarray) -> np.ndarray:
        """Transform 3xN points into the target frame, keeping their dtype."""
        with np.errstate(invalid="ignore", over="ignore"):
            # BLAS computes three matrix-vector products faster than one product with so few rows.
            moved = (self.rotation.astype(points.dtype)[:, None] @ points)[:, 0]
            moved += self.translation.astype(points.dtype)[:, None]
        return moved

    def interpolate_pose(self, other: "Pose", fraction: float) -> "Pose":
        """Interpolate from this pose (`fraction` 0) to `other` (1), by the shortest rotation."""
        delta = cv2.Rodrigues(self.rotation.T @ other.rotation)[0]
        shift = other.translation - self.translation
        rotation = self.rotation @ _create_rotation(fraction * delta)
        return Pose(rotation, self.translation + fraction * shift)

    def is_close_to(self, other: "Pose", metres: float, radians: float) -> bool:
        """Return whether the translations and rotations agree within these tolerances."""
        return bool(
            np.abs(self.translation - other.translation).max() <= metres
            and np.abs(self.rotation - other.rotation).max() <= radians
        )


IDENTITY = Pose(np.eye(3), np.zeros(3))


def _create_rotation(vector: np.ndarray) -> np.ndarray:
    return cv2.Rodrigues(vector)[0]


class _Link:
    """The history of a frame's pose in its parent frame."""

    def __init__(self, parent: str, static: bool) -> None:
        self.parent, self.static = parent, static
        self._stamps: list[int] = []
        self._poses: list[Pose] = []
        self._previous: tuple[list[int], list[Pose]] | None = None  # before a backward jump

    def add_pose(self, stamp: int, pose: Pose) -> None:
        """Insert a pose. A backward jump starts a new history, as the clock has been reset.

        If the next stamp continues the old history, the jump was only a late message.
        """
        if not self.static and stamp == 0 and any(self._stamps):
            return  # unstamped
        previous, self._previous = self._previous, None
        if previous and stamp >= previous[0][-1]:
            self._stamps, self._poses = previous
        elif self.static or (self._stamps and stamp < self._stamps[-1] - _TOLERANCE_NS):
            self._previous = None if self.static else (self._stamps, self._poses)
            self._stamps, self._poses = [], []
        index = bisect_left(self._stamps, stamp)
        end = index + (self._stamps[index : index + 1] == [stamp])
        self._stamps[index:end], self._poses[index:end] = [stamp], [pose]
        expired = bisect_left(self._stamps, self._stamps[-1] - _HISTORY_NS)
        surplus = max(expired, len(self._stamps) - _MAX_SAMPLES)
        del self._stamps[:surplus], self._poses[:surplus]

    def is_pending(self, stamp: int) -> bool:
        """Return whether the link is live, and has not yet reached `stamp`."""
        return not self.static and 0 < stamp - self._stamps[-1] < _MAX_PERIOD_NS

    def get_pose(self, stamp: int) -> Pose | None:
        """Return the interpolated pose at `stamp`, or None if that is outside the history."""
        stamps, poses = self._stamps, self._poses
        if self._previous and abs(stamp - self._previous[0][-1]) < abs(stamp - stamps[-1]):
            stamps, poses = self._previous
        if self.static or stamp == 0:  # as in tf2, a stamp of 0 asks for the newest
            return poses[-1]
        if not stamps[0] - _TOLERANCE_NS <= stamp <= stamps[-1] + _TOLERANCE_NS:
            return None
        after = bisect_left(stamps, stamp)
        if after in (0, len(stamps)):
            return poses[0] if after == 0 else poses[-1]
        fraction = (stamp - stamps[after - 1]) / (stamps[after] - stamps[after - 1])
        return poses[after - 1].interpolate_pose(poses[after], fraction)


class TransformTree:
    """A thread-safe buffer of TF transforms. Stamps are nanoseconds."""

    def __init__(self) -> None:
        self._links: dict[str, _Link] = {}
        self._lock = Lock()
        self.missing_transform_hint = ""  # appended to the error for unconnected frames

    def add_transforms(self, transforms: Iterable[Any], static: bool = False) -> None:
        """Add a TFMessage's `transforms`. As in tf2, invalid ones are ignored."""
        for message in transforms:
            t, q = message.transform.translation, message.transform.rotation
            try:
                pose = Pose.from_quaternion((t.x, t.y, t.z), (q.x, q.y, q.z, q.w))
            except UserError:
                continue
            parent, child = map(_strip_slash, (message.header.frame_id, message.child_frame_id))
            if parent and child and parent != child:
                stamp = get_stamp_nanoseconds(message.header)
                with self._lock:
                    self._update_link(parent, child, static).add_pose(stamp, pose)

    def lookup_transform(self, target: str, source: str, stamp: int) -> Pose:
        """Return the pose of the frame `source` in the frame `target` at `stamp`.

        Raises:
            UserError: The frames are not connected, or a transform does not cover `stamp`.
        """
        with self._lock:
            up, down = self._list_ancestors(source), self._list_ancestors(target)
            common = next((frame for frame in up if frame in down), None)
            if common is None:
                hint = self.missing_transform_hint
                raise UserError(f"TF does not lead from '{source}' to '{target}'{hint}")
            inner = self._compose_links(up[: up.index(common)], stamp)
            return self._compose_links(down[: down.index(common)], stamp).invert() @ inner

    def compute_motion(self, frame: str, start: int, end: int, fixed_frame: str) -> Pose:
        """Return the pose of `frame` at `start` in itself at `end`, through `fixed_frame`.

        Raises:
            UserError: As for `lookup_transform`, at either stamp.
        """
        before, after = (self.lookup_transform(fixed_frame, frame, s) for s in (start, end))
        return after.invert() @ before

    def is_pending(self, frame: str, fixed_frame: str, stamp: int) -> bool:
        """Return whether a live link from `frame` up to `fixed_frame` is still behind `stamp`."""
        with self._lock:
            outer = self._list_ancestors(fixed_frame)
            children = [name for name in self._list_ancestors(frame)[:-1] if name not in outer]
            return any(self._links[child].is_pending(stamp) for child in children)

    def _update_link(self, parent: str, child: str, static: bool) -> _Link:
        link = self._links.pop(child, None)
        if link is None or (link.parent, link.static) != (parent, static):
            link = _Link(parent, static)
        if len(self._links) >= _MAX_FRAMES:
            # Evict the least recently updated frame; static ones last, since they are sent once.
            del self._links[min(self._links, key=lambda name: self._links[name].static)]
        self._links[child] = link
        return link

    def _list_ancestors(self, frame: str) -> list[str]:
        frames = [_strip_slash(frame)]
        while (link := self._links.get(frames[-1])) and link.parent not in frames:
            frames.append(link.parent)
        return frames

    def _compose_links(self, frames: list[str], stamp: int) -> Pose:
        pose = IDENTITY
        for frame in frames:
            link = self._links[frame]
            step = link.get_pose(stamp)
            if step is None:
                raise UserError(
                    f"TF from '{frame}' to '{link.parent}' is for another time than the data "
                    "(do they share a clock?)"
                )
            pose = step @ pose
        return pose


def _strip_slash(frame: str) -> str:
    return frame.removeprefix("/")  # ROS 1 bags have the slash
