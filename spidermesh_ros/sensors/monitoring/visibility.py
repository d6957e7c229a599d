"""The visibility monitor, which names the cameras whose view is blank or largely obscured."""

from collections import deque
from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from spidermesh_ros.errors import Problem, ProblemCode
from spidermesh_ros.sensors.frames import CAMERA_DISPLAY_NAMES, CAMERAS, Camera
from spidermesh_ros.sensors.monitoring.validity import Visibility, measure_visibility

_SAMPLE_PERIOD = 0.15  # seconds
_SAMPLE_COUNT = 3  # consecutive samples that must agree
_MAX_HIDDEN_FRACTION = 1 / 3  # of the lower half of the view, which shows the ground
_MAX_FEATURELESS_FRACTION = 0.005  # a value of `Visibility.edge_fraction`


class VisibilityMonitor:
    """Sample each camera's visibility mask. The scan applies the mask to every frame itself."""

    def __init__(self) -> None:
        self._samples = {camera: deque[Visibility](maxlen=_SAMPLE_COUNT) for camera in CAMERAS}
        self._next_sample_times = dict.fromkeys(CAMERAS, float("-inf"))

    def add_frame(
        self, camera: Camera, image: np.ndarray, now: float, body: np.ndarray | None
    ) -> None:
        """Sample `image` if that is due at `now` (seconds). `body` masks the pixels to ignore."""
        if now < self._next_sample_times[camera]:
            return
        self._next_sample_times[camera] = now + _SAMPLE_PERIOD
        mask, edge_fraction = measure_visibility(image, body)
        if body is not None and mask.any():  # the robot is no obstruction
            mask |= cv2.resize(body.view(np.uint8), mask.shape[::-1])
        self._samples[camera].append(Visibility(mask, edge_fraction))

    def is_blank(self, camera: Camera) -> bool:
        """Return whether the camera's recent frames show no scene content at all."""
        samples = self._samples[camera]
        return len(samples) == _SAMPLE_COUNT and not any(sample.mask.any() for sample in samples)

    def is_featureless(self, camera: Camera) -> bool:
        """Return whether the camera is blank by a wide margin, so that fusion cannot gain by it."""
        fractions = (sample.edge_fraction for sample in self._samples[camera])
        return self.is_blank(camera) and max(fractions) < _MAX_FEATURELESS_FRACTION

    def find_problems(self, cameras: Sequence[Camera]) -> Iterator[Problem]:
        """Yield a problem for each blank one of the live `cameras`, or all if all are obscured."""
        fractions = {camera: self._measure_hidden_fraction(camera) for camera in cameras}
        for camera, fraction in fractions.items():
            if self.is_blank(camera):
                extent = "anywhere"
            elif min(fractions.values()) > _MAX_HIDDEN_FRACTION:
                extent = f"in {fraction:.0%} of its lower half"
            else:
                continue
            message = (
                f"the {CAMERA_DISPLAY_NAMES[camera]} image has no scene content {extent}; check "
                "for a cover, a close wall, darkness, glare or fog"
            )
            yield Problem(ProblemCode.OBSCURED, message, source=camera)

    def _measure_hidden_fraction(self, camera: Camera) -> float:
        masks = [sample.mask for sample in self._samples[camera]]
        if len(masks) < _SAMPLE_COUNT:
            return 0.0
        lower_halves = [mask[len(mask) // 2 :] for mask in masks]
        return min(1 - int(np.count_nonzero(half)) / half.size for half in lower_halves)
