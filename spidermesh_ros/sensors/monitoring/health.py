"""Health checks on one camera's stream: flat frames, frozen frames, and interleaved publishers."""

from collections import deque
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np

from spidermesh_ros.errors import ProblemCode
from spidermesh_ros.sensors.thermal import estimate_noise_floor

_THUMBNAIL_SIZE = (32, 24)
_SAMPLED_ROWS = 120
_HISTORY_FRAMES = 8
_WINDOW_FRAMES, _WINDOW_SECONDS = 24, 3.0
_MIN_EVENT_COUNT = 6
_MIN_REPEAT_COUNT = 4  # a 9 Hz sensor repeats a frame up to three times at 30 Hz
# A loop, or an image that has never changed, gets this many times the `freeze_timeout`.
_LOOP_TIMEOUT_FACTOR = 5
_UNIFORM_RUN = np.ones((1, 9), np.uint8)
_MIN_UNIFORM_FRACTION = 0.1  # real RGB frames reach 0.04
_MIDTONES = (20, 245)  # 8-bit levels; outside them, a real sensor's noise may be clipped
_JUMP_DISTANCE = 0.15  # one minus the correlation of two thumbnails


class FrameStats:
    """Statistics of a subsampled grey copy of a frame, whose cost is independent of its size.

    Args:
        image: An RGB or thermal frame.
        body: A boolean mask of the pixels to ignore.
    """

    def __init__(self, image: np.ndarray, body: np.ndarray | None = None) -> None:
        step = max(1, len(image) // _SAMPLED_ROWS)
        sample = image[::step, ::step, 1] if image.ndim == 3 else image[::step, ::step]
        self._grey = sample.astype(np.float32)
        finite = np.isfinite(self._grey)
        if body is not None:
            finite &= ~body[::step, ::step]
        if not finite.all():
            self._grey[~finite] = np.median(self._grey[finite]) if finite.any() else 0
        self._finite, self._is_rgb = finite, image.ndim == 3
        self.thumbnail = cv2.resize(self._grey, _THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA)
        unmasked = self._grey.ravel() if body is None or not finite.any() else self._grey[finite]
        self._differences = np.abs(np.diff(unmasked, prepend=unmasked[0]))
        low, high = float(self.thumbnail.min()), float(self.thumbnail.max())
        self._contrast = high - low
        # The smallest difference that is scene content and not sensor noise.
        is_8_bit = image.dtype == np.uint8
        self._noise_threshold = 4.0 if is_8_bit else estimate_noise_floor(image, low, high) / 4

    @property
    def is_flat(self) -> bool:
        """Whether the contrast is low, and no higher than the noise would produce."""
        return self._contrast <= min(self._noise_threshold, 2 * float(self._differences.mean()))

    @cached_property
    def is_rendered(self) -> bool:
        """Whether a part of the frame is free of noise, as from a simulator."""
        if self.is_flat:
            return False
        if not self._is_rgb:
            return int(np.count_nonzero(self._differences)) < self._differences.size / 5
        low, high = _MIDTONES
        uniform = cv2.morphologyEx(self._grey, cv2.MORPH_GRADIENT, _UNIFORM_RUN) == 0
        uniform &= self._finite & (self._grey > low) & (self._grey < high)
        return bool(uniform.mean() > _MIN_UNIFORM_FRACTION)

    def differs_visibly(self, earlier: "FrameStats") -> bool:
        """Return whether any thumbnail pixel changed by more than the noise since `earlier`."""
        return float(np.abs(self.thumbnail - earlier.thumbnail).max()) > self._noise_threshold


class HealthMonitor:
    """Detect flat and frozen frames in one camera's stream."""

    def __init__(self) -> None:
        self.stats: FrameStats | None = None
        self.changed_at = 0.0
        self.has_moved = False  # a first frame, however late, shows no motion
        self._image: np.ndarray | None = None
        self._frozen = False
        self._recent_thumbnails: deque[bytes] = deque(maxlen=_HISTORY_FRAMES)
        self._new_frame_time = 0.0  # of the last frame that was not among the recent ones
        self.repeat_count = 0  # frames since then
        self._other_when_changed: FrameStats | None = None

    def check_frame(
        self,
        image: np.ndarray,
        now: float,
        other: "HealthMonitor",
        timeout: float,
        freeze_timeout: float,
        body: np.ndarray | None = None,
    ) -> ProblemCode | None:
        """Return FLAT or FROZEN for a frame that must not be used, and otherwise None.

        Args:
            image: The decoded frame.
            now: Its arrival time in seconds.
            other: The other camera's monitor.
            timeout: The seconds for which a frame may repeat while the other camera's change.
            freeze_timeout: The seconds for which a noisy frame may repeat; 0 is no limit.
            body: A boolean mask of the pixels to ignore.
        """
        self.repeat_count += 1
        if self._image is None or not has_identical_pixels(image, self._image, body):
            self.stats, self.changed_at, self._frozen = FrameStats(image, body), now, False
            self.has_moved = self._image is not None
            self._image, self._other_when_changed = image, other.stats
            if (thumbnail := self.stats.thumbnail.tobytes()) not in self._recent_thumbnails:
                self._recent_thumbnails.append(thumbnail)
                self._new_frame_time, self.repeat_count = now, 0
        assert self.stats is not None
        if self.stats.is_flat:
            return ProblemCode.FLAT
        self._frozen = self._frozen or self._is_frozen(other, timeout)
        is_frozen = self._frozen or self._is_repeating_noise(now, other, freeze_timeout)
        return ProblemCode.FROZEN if is_frozen else None

    def _is_repeating_noise(self, now: float, other: "HealthMonitor", timeout: float) -> bool:
        """Return whether a frame or a short loop repeats, although real noise never does."""
        if not timeout or self.repeat_count < _MIN_REPEAT_COUNT:
            return False
        has_stopped = self.has_moved and now - self.changed_at > timeout
        if not has_stopped and now - self._new_frame_time <= _LOOP_TIMEOUT_FACTOR * timeout:
            return False
        # One noise-free camera identifies a simulator, whose other camera may be fully textured.
        return not any(stats and stats.is_rendered for stats in (self.stats, other.stats))

    def _is_frozen(self, other: "HealthMonitor", timeout: float) -> bool:
        """Return whether only the other camera's images change."""
        if not (self.stats and other.stats and other.has_moved):
            return False
        if other.changed_at - self.changed_at <= timeout:
            return False
        # A real sensor never repeats a frame. A simulated one does, even if the other has noise.
        before = self._other_when_changed = self._other_when_changed or other.stats
        return not self.stats.is_rendered or other.stats.differs_visibly(before)


def has_identical_pixels(
    image: np.ndarray, earlier: np.ndarray, body: np.ndarray | None = None
) -> bool:
    """Return whether two frames are bitwise equal outside the boolean mask `body`."""
    if (image.shape, image.dtype) != (earlier.shape, earlier.dtype):
        return False
    # Compare bytes, so that NaN equals NaN. The middle row decides for nearly every live frame.
    middle = len(image) // 2
    parts: tuple = (middle, ...) if body is None else ((middle, ~body[middle]), ~body)
    return all(image[part].tobytes() == earlier[part].tobytes() for part in parts)


class _Frame(NamedTuple):
    pattern: np.ndarray
    stamp: float
    source: object


class _Transition(NamedTuple):
    time: float
    is_switch: bool  # certain evidence of another publisher
    is_jump: bool
    nearest: float  # the distance to the most similar earlier frame, over that to the last


class InterleavingDetector:
    """Detect that one topic carries the frames of two cameras."""

    def __init__(self) -> None:
        self.publishers: list[str] = []  # node names, if there is a live ROS graph
        self._frames: deque[_Frame] = deque(maxlen=_HISTORY_FRAMES)
        self._transitions: deque[_Transition] = deque(maxlen=_WINDOW_FRAMES)
        self._is_interleaved = False

    def add_frame(self, thumbnail: np.ndarray, stamp: float, source: object, now: float) -> None:
        """Record a new image. `source` is constant for one camera: size, dtype and frame id."""
        pattern = thumbnail.ravel() - thumbnail.mean()
        pattern /= np.linalg.norm(pattern) + 1e-9
        if self._frames:
            last = self._frames[-1]
            distances = [1 - float(pattern @ frame.pattern) for frame in self._frames]
            is_jump = distances[-1] > _JUMP_DISTANCE
            suspected = len(self.publishers) > 1 or 0 < stamp == last.stamp
            is_switch = source != last.source or (is_jump and suspected)
            nearest = min(distances) / max(distances[-1], 1e-6)
            self._transitions.append(_Transition(now, is_switch, is_jump, nearest))
        self._frames.append(_Frame(pattern, stamp, source))

    def is_interleaved(self, other: "InterleavingDetector", now: float) -> bool:
        """Return whether two streams alternate. Jumps that `other` shares come from the scene."""
        own, others = self._get_recent_transitions(now), other._get_recent_transitions(now)
        returns = sum(event.is_jump and event.nearest < 1 / 3 for event in own)
        if returns <= 3 * sum(event.is_jump and event.nearest < 1 / 2 for event in others):
            returns = 0
        count = max(returns, sum(event.is_switch for event in own))
        self._is_interleaved = count >= _MIN_EVENT_COUNT or (self._is_interleaved and count > 1)
        return self._is_interleaved

    def _get_recent_transitions(self, now: float) -> list[_Transition]:
        return [event for event in self._transitions if now - event.time < _WINDOW_SECONDS]
