"""The RGB-thermal consistency monitor (parameter `watch`), which also picks the remedy.

An inconsistency is reported after several consecutive samples indicate it. It persists until
samples contradict it, since a mirrored camera is still mirrored when it is too dark to measure.
"""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean
from typing import NamedTuple

from spidermesh_ros.errors import Problem, ProblemCode, Suggestion
from spidermesh_ros.sensors.camera_setup import CameraSetup
from spidermesh_ros.sensors.frames import (
    CAMERA_DISPLAY_NAMES,
    CAMERAS,
    Camera,
    Pair,
    get_other_camera,
)
from spidermesh_ros.sensors.monitoring import corrections
from spidermesh_ros.sensors.monitoring.alignment import (
    AlignmentMatch,
    find_best_match,
)
from spidermesh_ros.sensors.monitoring.pair_metrics import LOW_DETAIL, PairMetrics

_HIGH_DETAIL = 1.5  # a value of `Sharpness.detail`
_BLURRED_RATIO: dict[Camera, float] = {"rgb": 1.65, "thermal": 1.55}  # of `Sharpness.ratio`
_BLUR_HYSTERESIS = 0.1
# Fusion beats RGB alone down to this thermal sharpness ratio, and up to this fractional shift.
_MIN_FUSED_RATIO, _MAX_FUSED_SHIFT = 1.3, 0.045
_IDLE_PERIOD, _ALERT_PERIOD = 1.0, 0.4  # seconds between samples
_SAMPLE_COUNT, _MAX_UNMATCHED_COUNT = 3, 8
# Match strengths. Unrelated images reach about 6, and aligned daytime pairs 15.
_CERTAIN, _STRONG, _WEAK, _NO_MATCH = 12.0, 10.0, 6.5, 4.0
_BLACK_HOT_BY_DAY, _BLACK_HOT_BY_NIGHT = 1.8, 4.0
_SWAP_THRESHOLD = 2.5
# By key, the inconsistencies that invalidate another's metric. A swap invalidates all of them.
_SUPPRESSED_BY: dict[str, set[str]] = {
    ProblemCode.SWAPPED: set(),
    ProblemCode.PALETTE: {
        ProblemCode.SWAPPED,
        ProblemCode.MISALIGNED,
        ProblemCode.UNMATCHED,
        ProblemCode.BLURRED.format_key("thermal"),
    },
    ProblemCode.UNMATCHED: {ProblemCode.SWAPPED, ProblemCode.MISALIGNED},
}
_CALIBRATE = "record a bag, run `spidermesh calibrate BAG` and set"
_REGISTRATION_FILE = Suggestion("registration", "FILE")


class Inconsistency(NamedTuple):
    """A problem with the pair, and its remedy if `watch` is "act"."""

    problem: Problem
    camera: Camera | None = None  # the camera at fault, if that is known
    is_excluded: bool = False  # whether the other camera alone is better than fusion
    is_unusable_alone: bool = False  # if excluded, its labels would be wrong even on its own
    correct_pair: Callable[[Pair], Pair] | None = None


class ConsistencyMonitor:
    """Detect blur, misalignment, a wrong palette and swapped topics in sampled pairs."""

    def __init__(self) -> None:
        self._has_agreed = False
        self._detected: dict[str, Inconsistency] = {}
        self._samples: deque[PairMetrics] = deque(maxlen=_SAMPLE_COUNT)
        self._next_sample_time = float("-inf")
        self._is_alert = False
        self._unmatched_count = 0

    @property
    def inconsistencies(self) -> dict[str, Inconsistency]:
        """The detected inconsistencies by problem key, without those that another invalidates."""
        return {
            key: item
            for key, item in self._detected.items()
            if not self._detected.keys() & _SUPPRESSED_BY.get(key, {ProblemCode.SWAPPED})
        }

    @property
    def alignment(self) -> str:
        """The state of the alignment check: "agreed", "wrong" or "unknown"."""
        if self._detected.keys() & {ProblemCode.MISALIGNED, ProblemCode.UNMATCHED}:
            return "wrong"
        return "agreed" if self._has_agreed else "unknown"

    def sample_pair(self, pair: Pair, camera_setup: CameraSetup) -> None:
        """Measure `pair` if a sample is due, and update the state. Call it with every pair."""
        if pair.reference_frame.arrival < self._next_sample_time:
            return
        sample = PairMetrics(pair, camera_setup)
        if self._samples and _get_signature(sample) != _get_signature(self._samples[-1]):
            self._samples.clear()
            self._unmatched_count, self._has_agreed = 0, False
        self._samples.append(sample)
        self._is_alert = len(self._samples) < _SAMPLE_COUNT
        for camera in sample.sharpness:
            self._check_blur(camera)
        if sample.correlation:
            self._check_alignment(camera_setup.registration.calibrated_size is None)
            self._check_scene_match(sample)
            self._check_palette(camera_setup.palette)
            self._check_swap()
        self._next_sample_time = sample.time + (_ALERT_PERIOD if self._is_alert else _IDLE_PERIOD)

    def _apply_thresholds(
        self, inconsistency: Inconsistency, scores: Sequence[float], limit: float, clear: float
    ) -> None:
        """Set `inconsistency` if the scores are above `limit`, and reset it below `clear`."""
        key = inconsistency.problem.key
        is_detected = key in self._detected
        self._is_alert |= scores[-1] < clear if is_detected else scores[-1] > (limit + clear) / 2
        if len(scores) < _SAMPLE_COUNT:
            return
        if fmean(scores) > limit and min(scores) > clear:
            self._detected[key] = inconsistency
        elif max(scores) < clear:
            self._detected.pop(key, None)

    def _check_blur(self, camera: Camera) -> None:
        samples, key = self._samples, ProblemCode.BLURRED.format_key(camera)
        # The other camera is preferred only if its own image is sharp and, for RGB, lit.
        prefer_other = samples[-1].is_sharp(get_other_camera(camera)) and (
            camera == "rgb" or samples[-1].is_lit
        )
        min_detail = LOW_DETAIL if prefer_other and samples[-1].is_lit else _HIGH_DETAIL
        blur = [_BLURRED_RATIO[camera] - sample.sharpness[camera].ratio for sample in samples]
        if samples[-1].sharpness[camera].detail < min_detail and blur[-1] > 0:
            self._detected.pop(key, None)  # a textureless scene, not blur
            return
        message = f"the {CAMERA_DISPLAY_NAMES[camera]} image is blurred; clean or focus the lens"
        problem = Problem(ProblemCode.BLURRED, message, source=camera)
        # Thermal alone is no better than its fusion with blurred RGB.
        is_severe = camera == "thermal" and _BLURRED_RATIO[camera] - fmean(blur) < _MIN_FUSED_RATIO
        inconsistency = Inconsistency(problem, camera, is_severe)
        inconsistency = inconsistency if prefer_other else Inconsistency(problem)
        self._apply_thresholds(inconsistency, blur, 0, -_BLUR_HYSTERESIS)

    def _check_alignment(self, can_correct: bool) -> None:
        """`can_correct` says whether a match, which is in RGB coordinates, fits the raw frame."""
        pairs = [sample.correlation for sample in self._samples if sample.correlation]
        is_detected = ProblemCode.MISALIGNED in self._detected
        if not is_detected and pairs[-1].aligned_score >= _STRONG:
            self._has_agreed = True
            return
        latest, match = find_best_match(pairs[-1:]), find_best_match(pairs)
        if is_detected:
            self._is_alert |= latest.aligned_score >= max(_WEAK, latest.misaligned_score)
        else:
            self._is_alert |= latest.misaligned_score >= max(_WEAK, 1.5 * latest.aligned_score)
        if len(pairs) < _SAMPLE_COUNT:
            return
        # Parallax shifts near objects in any rig, but never flips them.
        threshold = _STRONG if match.flip or self._has_agreed or is_detected else _CERTAIN
        if (
            match.misaligned_score >= max(threshold, 1.5 * match.aligned_score)
            and match.min_pair_score >= _WEAK
        ):
            message = _describe_misalignment(match, self._samples[-1].size)
            problem = Problem(ProblemCode.MISALIGNED, message, _REGISTRATION_FILE)
            is_severe = bool(match.flip) or max(map(abs, match.shift)) > _MAX_FUSED_SHIFT
            correct = partial(corrections.align_thermal, match) if can_correct else None
            self._detected[problem.key] = Inconsistency(
                problem, "thermal", is_severe and not can_correct, is_severe, correct
            )
        elif match.aligned_score >= max(_WEAK, match.misaligned_score):
            self._has_agreed |= match.aligned_score >= _CERTAIN
            self._detected.pop(ProblemCode.MISALIGNED, None)
        elif is_detected:  # an unconfirmed correction may have become wrong
            item = self._detected[ProblemCode.MISALIGNED]
            item = item._replace(is_excluded=item.is_unusable_alone, correct_pair=None)
            self._detected[ProblemCode.MISALIGNED] = item

    def _check_scene_match(self, sample: PairMetrics) -> None:
        """Detect a camera that is rotated too far for any match, only while the scene is lit."""
        assert sample.correlation
        is_measurable = sample.is_lit and all(map(sample.is_sharp, CAMERAS))
        if not is_measurable or sample.correlation.aligned_score >= _NO_MATCH:
            self._unmatched_count = 0
            self._detected.pop(ProblemCode.UNMATCHED, None)
            return
        self._unmatched_count += 1
        self._is_alert |= self._unmatched_count < _MAX_UNMATCHED_COUNT
        if self._unmatched_count == _MAX_UNMATCHED_COUNT:
            message = f"thermal's edges match none of RGB's; check the topics, or {_CALIBRATE}"
            problem = Problem(ProblemCode.UNMATCHED, message, _REGISTRATION_FILE)
            # If the cameras never matched, the scene itself may differ in the infrared.
            camera: Camera | None = "thermal" if self._has_agreed else None
            self._detected[problem.key] = Inconsistency(problem, camera, self._has_agreed)

    def _check_palette(self, palette: str) -> None:
        if palette == "white_hot":
            return
        limit = _BLACK_HOT_BY_DAY if self._samples[-1].is_lit else _BLACK_HOT_BY_NIGHT
        scores = [sample.black_hot_score for sample in self._samples]
        if palette == "black_hot":
            cause, fix, value = "thermal appears white-hot", "set", "auto"
        else:
            cause, value = "thermal appears black-hot", "black_hot"
            fix = "switch the camera to white-hot, or declare its palette (black_hot or white_hot):"
        if self._samples[-1].may_be_swapped:
            cause += " (or, with a grey camera, the two topics are swapped)"
        suggestion = Suggestion("thermal_palette", value)
        problem = Problem(ProblemCode.PALETTE, f"{cause}; {fix}", suggestion)
        inconsistency = Inconsistency(problem, "thermal", correct_pair=corrections.invert_thermal)
        self._apply_thresholds(inconsistency, scores, limit, 0)

    def _check_swap(self) -> None:
        message = "the RGB topic appears thermal and the thermal topic does not; they are swapped"
        problem = Problem(ProblemCode.SWAPPED, message)
        inconsistency = Inconsistency(problem, "rgb", correct_pair=corrections.swap_cameras)
        scores = [sample.swap_score for sample in self._samples]
        self._apply_thresholds(inconsistency, scores, _SWAP_THRESHOLD, 0)


def _get_signature(sample: PairMetrics) -> object:
    """Return what two samples must have in common to be comparable."""
    return sample.size, set(sample.sharpness), sample.correlation is None


def _describe_misalignment(match: AlignmentMatch, size: tuple[int, ...]) -> str:
    if match.flip:
        return f"thermal is {match.flip} against RGB; undo that in the driver, or {_CALIBRATE}"
    right, down = round(match.shift[0] * size[1]), round(match.shift[1] * size[0])
    horizontal = f"{abs(right)} pixels to the {'right' if right > 0 else 'left'}"
    vertical = f"{abs(down)} pixels {'down' if down > 0 else 'up'}"
    shift = " and ".join(text for text, pixels in ((horizontal, right), (vertical, down)) if pixels)
    return f"thermal is shifted {shift} against RGB; realign the cameras, or {_CALIBRATE}"
