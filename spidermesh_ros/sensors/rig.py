"""The camera rig: from image messages to decoded, checked and synchronized RGB-thermal pairs."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from spidermesh_ros.errors import Problem, ProblemCode, UserError
from spidermesh_ros.media.pixels import convert_to_rgb, count_used_bits
from spidermesh_ros.sensors.camera_setup import CameraSetup
from spidermesh_ros.sensors.decoding import decode_image, decode_thermal
from spidermesh_ros.sensors.frames import (
    CAMERA_DISPLAY_NAMES,
    CAMERAS,
    Camera,
    CameraFrame,
    Pair,
    get_other_camera,
    get_stamp_nanoseconds,
)
from spidermesh_ros.sensors.monitoring.consistency import ConsistencyMonitor, Inconsistency
from spidermesh_ros.sensors.monitoring.health import HealthMonitor, InterleavingDetector
from spidermesh_ros.sensors.monitoring.visibility import VisibilityMonitor
from spidermesh_ros.sensors.synchronization import FrameRateEstimator, Pairer

_DROP_MESSAGES = {
    ProblemCode.UNDECODABLE: "cannot be used: ",
    ProblemCode.FLAT: "are flat: a closed shutter, a lens cap or no light at all",
    ProblemCode.FROZEN: "are frozen: they repeat one image or a short loop; restart the driver",
    ProblemCode.UNREGISTERED: "are not fused: ",
}
_INTERLEAVED = "two cameras alternate on the {} topic; give each publisher its own topic"


class FrameError(NamedTuple):
    """The reason that a frame was dropped, and its arrival time in seconds."""

    problem: Problem
    time: float


class CameraGeometry(NamedTuple):
    """The RGB camera's image size and frame id, which results keep after that camera is lost."""

    size: tuple[int, int]
    frame_id: str


class OutputMetadata(NamedTuple):
    """The pixel grid, frame id and stamp of a pair's result."""

    rgb_size: tuple[int, int] | None  # None selects the grid of the pair's reference frame
    frame_id: str
    stamp: int  # nanoseconds


class Rig:
    """Decode, check and pair two cameras' frames. All times are seconds on the caller's clock.

    Args:
        pairer: The synchronizer.
        camera_setup: Decides which image sizes may be fused.
        uses_thermal: False passes RGB frames on without waiting for thermal ones.
        watch_mode: The consistency monitor's effect: "act" corrects or excludes a camera, "warn"
            only reports it, and "none" disables the monitor.
    """

    def __init__(
        self,
        pairer: Pairer,
        camera_setup: CameraSetup,
        uses_thermal: bool,
        watch_mode: str = "act",
    ) -> None:
        self.pairer, self.camera_setup = pairer, camera_setup
        self.uses_thermal, self.watch_mode = uses_thermal, watch_mode
        self.input_rates = {camera: FrameRateEstimator() for camera in CAMERAS}  # usable or not
        self.last_errors: dict[Camera, FrameError] = {}  # the latest of each camera
        self.geometry: CameraGeometry | None = None
        self.consistency_monitor = ConsistencyMonitor()
        self.visibility_monitor = VisibilityMonitor()
        self.freeze_timeout = 1.0  # see `HealthMonitor.check_frame`
        self.streams = {camera: InterleavingDetector() for camera in CAMERAS}
        self._health = {camera: HealthMonitor() for camera in CAMERAS}
        self._interleaved: dict[str, Inconsistency] = {}
        self._unsampled_pair: Pair | None = None
        self._rgb_bits = 0

    @property
    def cameras(self) -> tuple[Camera, ...]:
        """The cameras that are used."""
        return CAMERAS if self.uses_thermal else CAMERAS[:1]

    @property
    def drops(self) -> Counter[str]:
        """The number of dropped frames by cause: a problem's key, or "out_of_order"."""
        return self.pairer.drops

    @property
    def inconsistencies(self) -> dict[str, Inconsistency]:
        """The current inconsistencies by key. An interleaved topic hides all others."""
        return self._interleaved or self.consistency_monitor.inconsistencies

    def receive_image(self, camera: Camera, message: Any, now: float) -> list[Pair]:
        """Add an Image or CompressedImage, and return the pairs that are ready for inference.

        An invalid frame raises nothing: it is counted in `drops` and recorded in `last_errors`.
        """
        pairs = self._pair_frame(camera, message, now)
        if pairs:
            self._unsampled_pair = pairs[-1]
        return [pair for pair in map(self._apply_remedies, pairs) if pair.frames]

    def receive_unreadable_message(self, camera: Camera, now: float) -> None:
        """Count a message that could not be deserialized."""
        self.input_rates[camera].add_frame(0.0, now)
        error = UserError("the message cannot be parsed")
        self._drop_frame(camera, ProblemCode.UNDECODABLE, now, error)

    def sample_latest_pair(self) -> None:
        """Offer the latest pair to the consistency monitor. Call it after submitting that pair."""
        pair, self._unsampled_pair = self._unsampled_pair, None
        if self.watch_mode == "none":
            self.consistency_monitor, self._interleaved = ConsistencyMonitor(), {}
        elif pair:
            self._interleaved = {}
            for camera in self.cameras:
                other = self.streams[get_other_camera(camera)]
                if self.streams[camera].is_interleaved(other, pair.reference_frame.arrival):
                    message = _INTERLEAVED.format(CAMERA_DISPLAY_NAMES[camera])
                    problem = Problem(ProblemCode.INTERLEAVED, message, source=camera)
                    self._interleaved[problem.key] = Inconsistency(problem, camera, True)
            if not self._interleaved:
                self.consistency_monitor.sample_pair(pair, self.camera_setup)

    def get_mode(self, cameras: Sequence[Camera]) -> str | None:
        """Return the mode of a result from frames of `cameras`, or None if none is usable."""
        active = self._acted_inconsistencies
        if ProblemCode.SWAPPED in active:
            return "fused" if len(cameras) == 2 else "rgb_only" if "thermal" in cameras else None
        unusable = {i.camera for i in active.values() if i.is_excluded and i.is_unusable_alone}
        usable = [camera for camera in cameras if camera not in unusable]
        excluded = self._find_exclusions()
        used = [camera for camera in usable if camera not in excluded] or usable
        return None if not used else "fused" if len(used) == 2 else f"{used[0]}_only"

    def get_output_metadata(self, pair: Pair) -> OutputMetadata:
        """Return the metadata of a pair's result.

        A thermal-only result is stamped on the RGB clock, and keeps the RGB geometry if the thermal
        frame is registered to it.
        """
        header = pair.reference_frame.header
        if pair.rgb:
            return OutputMetadata(None, header.frame_id, get_stamp_nanoseconds(header))
        stamp = get_stamp_nanoseconds(header, self.pairer.thermal_offset)
        if self.geometry is None or self._find_size_error(pair.reference_frame):
            return OutputMetadata(None, header.frame_id, stamp)
        return OutputMetadata(*self.geometry, stamp)

    @property
    def _acted_inconsistencies(self) -> dict[str, Inconsistency]:
        return self.inconsistencies if self.watch_mode == "act" else {}

    def _find_exclusions(self) -> dict[Camera, str]:
        """Return the cameras that would make fusion worse, each with its problem's key."""
        blank = filter(self.visibility_monitor.is_featureless, CAMERAS)
        exclusions = {camera: ProblemCode.OBSCURED.format_key(camera) for camera in blank}
        for key, item in self.inconsistencies.items():
            if item.camera and item.is_excluded:
                exclusions[item.camera] = key
        return exclusions if self.watch_mode == "act" else {}

    def _apply_remedies(self, pair: Pair) -> Pair:
        """Correct `pair`, and remove the frames of excluded cameras."""
        cameras = [camera for camera, frame in zip(CAMERAS, pair, strict=True) if frame]
        mode, active = self.get_mode(cameras), self._acted_inconsistencies
        for item in active.values():
            pair = item.correct_pair(pair) if item.correct_pair else pair
        if mode == pair.mode:
            return pair
        self.drops[next(iter(self._find_exclusions().values() or active))] += 1
        uses_rgb, uses_thermal = mode == "rgb_only", mode == "thermal_only"
        return Pair(pair.rgb if uses_rgb else None, pair.thermal if uses_thermal else None)

    def _pair_frame(self, camera: Camera, message: Any, now: float) -> list[Pair]:
        header = message.header
        stamp = header.stamp.sec + header.stamp.nanosec * 1e-9
        self.input_rates[camera].add_frame(stamp, now)
        try:
            image = self._decode_rgb(message) if camera == "rgb" else self._decode_thermal(message)
        except UserError as error:
            return self._drop_frame(camera, ProblemCode.UNDECODABLE, now, error)
        if camera == "rgb":
            self.geometry = CameraGeometry((image.shape[0], image.shape[1]), header.frame_id)
        health, previous_stats = self._health[camera], self._health[camera].stats
        if code := self._check_frame_health(camera, image, now):
            if code is ProblemCode.FROZEN:  # the timeout has already elapsed
                self.pairer.stop_waiting_for_camera(camera)
            return self._drop_frame(camera, code, now)

        # A loop of frames is a freeze, although it alternates as two cameras do.
        if health.stats and health.stats is not previous_stats and health.repeat_count < 2:
            signature = image.shape, image.dtype, header.frame_id
            self.streams[camera].add_frame(health.stats.thumbnail, stamp, signature, now)

        frame = CameraFrame(image, stamp, now, header)
        if not self.uses_thermal:
            return self.pairer.add_rgb_only(frame) if camera == "rgb" else []
        size_error = self._find_size_error(frame) if camera == "thermal" else None
        if size_error and self.pairer.rate_estimators["rgb"].is_live(now):
            self.pairer.stop_waiting_for_camera("thermal")
            return self._drop_frame(camera, ProblemCode.UNREGISTERED, now, size_error)
        return [
            self._drop_unregistered_frame(pair) for pair in self.pairer.add_frame(camera, frame)
        ]

    def _decode_rgb(self, message: Any) -> np.ndarray:
        image = decode_image(message)
        if self.camera_setup.body_mask:
            self.camera_setup.body_mask.validate_size(image.shape)
        # A running maximum, so that a dark frame is not mistaken for one of a lower bit depth.
        self._rgb_bits = max(self._rgb_bits, count_used_bits(image))
        return convert_to_rgb(image, self._rgb_bits)

    def _decode_thermal(self, message: Any) -> np.ndarray:
        rgb_size = self.geometry and self.geometry.size
        return self.camera_setup.remove_telemetry(decode_thermal(message), rgb_size)

    def _check_frame_health(
        self, camera: Camera, image: np.ndarray, now: float
    ) -> ProblemCode | None:
        timeout = self.pairer.rate_estimators[camera].timeout
        body = None
        if mask := self.camera_setup.body_mask:
            resize = (
                mask.resize_mask if camera == "rgb" else self.camera_setup.get_thermal_body_mask
            )
            body = resize(image.shape[:2])
        other = self._health[get_other_camera(camera)]
        health = self._health[camera]
        code = health.check_frame(image, now, other, timeout, self.freeze_timeout, body)
        if not code:
            self.visibility_monitor.add_frame(camera, image, now, body)
        return code

    def _find_size_error(self, thermal: CameraFrame) -> UserError | None:
        rgb_size = self.geometry and self.geometry.size
        return self.camera_setup.registration.find_size_error(thermal.image.shape, rgb_size)

    def _drop_unregistered_frame(self, pair: Pair) -> Pair:
        """Check the size of a thermal frame that may have arrived before any RGB frame."""
        rgb, thermal = pair
        if rgb and thermal:
            error = self.camera_setup.registration.find_size_error(
                thermal.image.shape, rgb.image.shape[:2]
            )
            if error:
                self._drop_frame("thermal", ProblemCode.UNREGISTERED, rgb.arrival, error)
                return Pair(rgb, None)
        return pair

    def _drop_frame(
        self, camera: Camera, code: ProblemCode, now: float, error: UserError | None = None
    ) -> list[Pair]:
        detail, suggestion = (error.message, error.suggestion) if error else ("", None)
        message = f"{CAMERA_DISPLAY_NAMES[camera]} frames {_DROP_MESSAGES[code]}{detail}"
        self.last_errors[camera] = FrameError(Problem(code, message, suggestion, camera), now)
        self.drops[code.format_key(camera)] += 1
        return []
