"""Synchronization of RGB and thermal frames by stamp, with a fallback to a single camera."""

from collections import Counter, deque
from dataclasses import replace
from itertools import pairwise
from statistics import median_low

import numpy as np

from spidermesh_ros.errors import Problem, ProblemCode, Suggestion
from spidermesh_ros.sensors.frames import CAMERAS, Camera, CameraFrame, Pair, get_other_camera

_MIN_TIMEOUT = 0.3  # seconds
_TIMEOUT_PERIODS = 4
_QUEUE_SIZE = 32  # lets one camera lag the other by half a second at 60 Hz
_MAX_ALTERNATIONS = 6
_STAMP_HISTORY = 128  # frames
_MIN_STAMP_JITTER = 1e-5  # seconds; above the rounding error of a stamp
_MAX_IDLE_JITTER = 0.03  # seconds of `delay_jitter` in both cameras, without overload
_EMPTY_IMAGE = np.empty((0, 0), np.uint8)


class FrameRateEstimator:
    """Estimate a stream's period from its last 16 frames, by medians that ignore an outlier.

    Args:
        timeout: The seconds without a frame until the stream is lost; 0 derives it from the period.
    """

    def __init__(self, timeout: float = 0.0) -> None:
        self.fixed_timeout = timeout
        self.stamps: deque[float] = deque(maxlen=16)
        self.arrivals: deque[float] = deque(maxlen=16)

    def add_frame(self, stamp: float, arrival: float) -> None:
        """Record a frame's stamp and arrival time, in seconds."""
        self.stamps.append(stamp)
        self.arrivals.append(arrival)

    @property
    def is_unstamped(self) -> bool:
        """Whether all recent stamps are zero."""
        return bool(self.stamps) and not any(self.stamps)

    @property
    def stamp_period(self) -> float:
        """The seconds between stamps, or 0 while unknown."""
        return _compute_period(self.stamps)

    @property
    def arrival_period(self) -> float:
        """The seconds between arrivals, or 0 while unknown."""
        return _compute_period(self.arrivals)

    @property
    def timeout(self) -> float:
        """The seconds without a frame until the stream counts as lost."""
        derived = max(_MIN_TIMEOUT, _TIMEOUT_PERIODS * self.arrival_period)
        return self.fixed_timeout or derived

    def is_live(self, now: float) -> bool:
        """Return whether a frame arrived within the timeout, or within two periods if longer."""
        limit = max(self.timeout, 2 * self.arrival_period)
        return bool(self.arrivals) and now - self.arrivals[-1] <= limit

    def get_rate(self, now: float) -> float:
        """Return the arrival rate in Hz, or 0 if the stream is not live."""
        span = self.arrivals[-1] - self.arrivals[0] if self.is_live(now) else 0
        return (len(self.arrivals) - 1) / span if span else 0.0

    @property
    def clock_offset(self) -> float:
        """The median of stamp minus arrival time, in seconds."""
        return median_low(s - a for s, a in zip(self.stamps, self.arrivals, strict=True))

    @property
    def delay_jitter(self) -> float:
        """The interquartile range of arrival time minus stamp, in seconds."""
        delays = sorted(a - s for s, a in zip(self.stamps, self.arrivals, strict=True))
        return delays[len(delays) * 3 // 4] - delays[len(delays) // 4]


class _CommonClockDetector:
    """Detect that both cameras' frames carry identical stamps, however late they arrive."""

    def __init__(self) -> None:
        self._stamps = {camera: deque[float](maxlen=_STAMP_HISTORY) for camera in CAMERAS}
        self._matches = deque[bool](maxlen=_STAMP_HISTORY)

    def add_stamp(self, camera: Camera, stamp: float) -> None:
        """Record the stamp of a frame, in seconds."""
        own = self._stamps[camera]
        # Strictly periodic stamps also coincide if the clocks differ by whole periods.
        has_jitter = len(own) > 1 and abs(stamp - 2 * own[-1] + own[-2]) > _MIN_STAMP_JITTER
        self._matches.append(has_jitter and stamp in self._stamps[get_other_camera(camera)])
        own.append(stamp)

    @property
    def is_detected(self) -> bool:
        """Whether several recent stamps occurred in both streams."""
        return sum(self._matches) >= 2


def _compute_period(times: deque[float]) -> float:
    # Iterate over a copy, since the delivery thread may append concurrently.
    gaps = [later - earlier for earlier, later in pairwise(times.copy()) if later > earlier]
    return median_low(gaps) if gaps else 0.0


class Pairer:
    """Pair each frame once with the other camera's nearest, so pairs come at the slower rate.

    All times come from the frames, so a bag gives the same pairs as the cameras that recorded it.

    Args:
        slop: The largest stamp difference within a pair, in seconds.
        thermal_offset: The seconds added to thermal stamps.
        timeout: The seconds until a camera counts as lost; 0 derives it from each camera's rate.
    """

    falls_back = True  # whether single frames are emitted when pairs stop

    def __init__(
        self, slop: float = 0.05, thermal_offset: float = 0.0, timeout: float = 0.0
    ) -> None:
        self.slop = slop
        self.thermal_offset = thermal_offset
        self.rate_estimators = {camera: FrameRateEstimator(timeout) for camera in CAMERAS}
        self.drops: Counter[str] = Counter()
        self._queues = {camera: deque[CameraFrame](maxlen=_QUEUE_SIZE) for camera in CAMERAS}
        self._unpaired_since: float | None = None
        self.is_unpaired = False  # whether pairs have stopped for longer than the timeout
        self._common_clock = _CommonClockDetector()
        self._order = _StampOrderFilter()
        self._latest_camera: Camera | None = None
        self._alternations = 0

    def add_frame(self, camera: Camera, frame: CameraFrame) -> list[Pair]:
        """Queue a frame, and return the pairs or single frames that are now ready."""
        now = frame.arrival
        # After a pause of both cameras, the first to resume must wait for the other again.
        if self._unpaired_since is None or self._are_both_paused(camera, now):
            self._unpaired_since = now
        elif camera == "rgb" and self.is_unpaired and self._is_only_thermal_live(now):
            # Otherwise an RGB-only result would come between the thermal-only and the fused ones.
            self._unpaired_since, self.is_unpaired = now, False
        if not self.rate_estimators[camera].is_live(now):
            self._alternations = 0
        self._alternations += camera != self._latest_camera
        self._latest_camera = camera
        self.rate_estimators[camera].add_frame(frame.stamp, now)
        self._common_clock.add_stamp(camera, frame.stamp)
        self._queues[camera].append(frame)

        if pair := self._find_match(camera):
            self._unpaired_since, self.is_unpaired, self._alternations = None, False, 0
            return self._emit_pair(pair)
        if now - self._unpaired_since > self.rate_estimators[get_other_camera(camera)].timeout:
            self.is_unpaired = True
        # With both cameras live and no pairs, RGB is emitted, since it defines the geometry.
        is_primary = camera == "rgb" or not self.rate_estimators["rgb"].is_live(now)
        if self.is_unpaired and self.falls_back and is_primary:
            self._release_images(camera)
            return self._emit_pair(Pair(frame, None) if camera == "rgb" else Pair(None, frame))
        return []

    def add_rgb_only(self, rgb: CameraFrame) -> list[Pair]:
        """Emit an RGB frame at once, for a model without a thermal input."""
        self.rate_estimators["rgb"].add_frame(rgb.stamp, rgb.arrival)
        return self._emit_pair(Pair(rgb, None))

    def stop_waiting_for_camera(self, camera: Camera) -> None:
        """Mark `camera` as lost, so that the other's frames are emitted without the timeout."""
        self.is_unpaired = True
        self._queues[camera].clear()

    @property
    def cannot_match(self) -> bool:
        """Whether the cameras keep alternating without a pair, unlike at a start or a stop."""
        return self._alternations >= _MAX_ALTERNATIONS

    def create_slop_problem(self) -> Problem:
        """Return the problem to report when the clocks agree and yet no stamps match."""
        suggestion = Suggestion("slop", f"{max(2 * self.slop, 0.05):g}")
        return Problem(ProblemCode.SLOP, "no stamps match; raise the limit, as with", suggestion)

    @property
    def by_arrival(self) -> bool:
        """Whether frames are paired by arrival time, because a camera's stamps are zero."""
        return any(rate.is_unstamped for rate in self.rate_estimators.values())

    @property
    def measured_offset(self) -> float | None:
        """The `thermal_offset` that would give frames that arrive together the same stamp."""
        rgb, thermal = self.rate_estimators.values()
        if not (rgb.stamps and thermal.stamps) or self.by_arrival:
            return None
        return rgb.clock_offset - thermal.clock_offset

    def is_transport_delay(self, residual: float) -> bool:
        """Return whether `residual` seconds of `measured_offset` are a delay, not a clock offset.

        A clock offset is constant, whereas the delay in an overloaded queue varies.
        """
        if self._common_clock.is_detected and not self.thermal_offset:
            return True
        jitter = sum(rate.delay_jitter for rate in self.rate_estimators.values())
        return jitter > max(_MAX_IDLE_JITTER, residual / 10)

    def _release_images(self, camera: Camera) -> None:
        """Keep only the times of queued frames, since none can be fused after a single frame."""
        queue = self._queues[camera]
        for index in range(len(queue)):
            frame = queue[index]
            if not frame.is_emitted:
                queue[index] = replace(frame, image=_EMPTY_IMAGE, header=None, is_emitted=True)

    def _are_both_paused(self, camera: Camera, now: float) -> bool:
        # One earlier frame gives no period: the camera may just be slow.
        has_period = len(self.rate_estimators[camera].arrivals) > 1
        return has_period and not any(rate.is_live(now) for rate in self.rate_estimators.values())

    def _is_only_thermal_live(self, now: float) -> bool:
        rgb, thermal = self.rate_estimators.values()
        return thermal.is_live(now) and not rgb.is_live(now)

    def _find_match(self, camera: Camera) -> Pair | None:
        """Match the newest frame, or its predecessor if that is now known to be nearest."""
        by_arrival = self.by_arrival

        def compute_lag(pair: tuple[CameraFrame, CameraFrame]) -> float:
            rgb, thermal = pair
            if by_arrival:
                return thermal.arrival - rgb.arrival
            return thermal.stamp + self.thermal_offset - rgb.stamp

        candidates = [
            (own, partner) if camera == "rgb" else (partner, own)
            for own in list(self._queues[camera])[-2:]
            for partner in reversed(self._queues[get_other_camera(camera)])
        ]
        if not candidates:
            return None
        best = min(candidates, key=lambda pair: abs(compute_lag(pair)))
        gap = abs(compute_lag(best))
        earlier = 0 if compute_lag(best) > 0 else 1
        rate = self.rate_estimators[CAMERAS[earlier]]
        period = rate.arrival_period if by_arrival else rate.stamp_period
        # The earlier frame's camera may yet deliver a nearer one; wait only while it can.
        is_last = best[earlier] is self._queues[CAMERAS[earlier]][-1]
        if gap > self.slop or (is_last and 0 < period < 2 * gap):
            return None
        for queue, used in zip(self._queues.values(), best, strict=True):
            while queue.popleft() is not used:
                pass
        return Pair(*best)

    def _emit_pair(self, pair: Pair) -> list[Pair]:
        # A frame that was emitted alone can still match, which shows that pairing has resumed.
        if any(frame.is_emitted for frame in pair.frames):
            return []
        for frame in pair.frames:
            frame.is_emitted = True
        if self.by_arrival:
            return [pair]
        stamp = pair.reference_frame.stamp + (0 if pair.rgb else self.thermal_offset)
        return self._order.filter_pair(pair, stamp, self.drops)


class _StampOrderFilter:
    """Drop a single stamp that goes back in time. Two rising ones mean that a bag has looped."""

    def __init__(self) -> None:
        self._latest = float("-inf")
        self._held: tuple[float, Pair] | None = None

    def filter_pair(self, pair: Pair, stamp: float, drops: Counter[str]) -> list[Pair]:
        """Return the pairs to emit, holding `pair` back if `stamp` precedes the latest."""
        held, self._held = self._held, None
        if held and held[0] < stamp < self._latest:
            self._latest = stamp
            return [held[1], pair]
        if held:
            drops["out_of_order"] += 1
        if stamp < self._latest:
            self._held = stamp, pair
            return []
        self._latest = stamp
        return [pair]
