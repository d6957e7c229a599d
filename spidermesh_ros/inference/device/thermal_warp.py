"""The constants with which a device registers a calibrated thermal camera's images."""

import math

import cv2
import numpy as np

from spidermesh_ros.inference.device.resize_taps import AxisTaps, blend_taps, compute_axis_taps
from spidermesh_ros.inference.letterbox import Letterbox
from spidermesh_ros.sensors.camera_setup import BodyMask
from spidermesh_ros.sensors.registration import Registration, remap_image
from spidermesh_ros.sensors.valid_pixels import (
    compute_border_threshold,
    compute_sample_step,
    find_inner_pixels,
    invalidate_pixels,
    resample_thermal,
    subsample_image,
)

_OUTSIDE = -10  # a coordinate at which both `cv2.remap` and the device sample 0


class ThermalWarp:
    """The mapping from thermal images of `dtype`, without invalid pixels, to a letterbox's content.

    Attributes:
        pixels: The HxWx2 thermal (x, y) of each RGB pixel; outside the image for the robot's body.
        valid: The bool mask of valid content pixels; None if all are, as always with 8 bits.
        inner: The `find_inner_pixels` of `valid`, or None.
        rounds_each_step: Whether each resize rounds to integers, as in `resample_thermal`.
    """

    def __init__(
        self,
        registration: Registration,
        body_mask: BodyMask | None,
        letterbox: Letterbox,
        dtype: np.dtype,
    ) -> None:
        maps, hidden = registration.get_remap_maps(dtype), registration.get_outside_view()
        assert maps is not None and hidden is not None, "the registration must be calibrated"
        if body_mask:
            hidden = hidden | body_mask.resize_mask(letterbox.source)
        coordinates, fractions = maps[0].copy(), maps[1]
        coordinates[hidden] = _OUTSIDE
        self.pixels = coordinates
        if fractions is not None:
            self.pixels = cv2.convertMaps(coordinates, fractions, cv2.CV_32FC2)[0]
        self.valid = self.inner = None
        if dtype != np.uint8 and hidden.any():
            marked = np.where(hidden, np.float32(np.nan), np.float32(1))
            self.valid = np.isfinite(resample_thermal(marked, letterbox.resize_image))
            self.inner = find_inner_pixels(self.valid)
        self.rounds_each_step = dtype.kind == "u" and self.valid is None

        # Trace the pixels of the sample back through each resize.
        stride = compute_sample_step(math.prod(letterbox.content))
        rows, columns = (np.arange(0, length, stride) for length in letterbox.content)
        sizes = [letterbox.source, *letterbox.compute_resize_steps(letterbox.source)]
        self._steps: list[tuple[AxisTaps, AxisTaps] | None] = []  # None for an exact halving
        for before, after in zip(sizes[-2::-1], sizes[:0:-1], strict=True):
            row_taps = compute_axis_taps(before[0], after[0], rows, dtype == np.uint8)
            column_taps = compute_axis_taps(before[1], after[1], columns, dtype == np.uint8)
            is_halving = before == (2 * after[0], 2 * after[1])
            self._steps.insert(0, None if is_halving else (row_taps, column_taps))
            rows, columns = row_taps.indices, column_taps.indices
        taps = np.ix_(rows, columns)
        self._sample_maps = coordinates[taps], None if fractions is None else fractions[taps]

    def sample_content(self, thermal: np.ndarray) -> tuple[np.ndarray, float]:
        """Warp and resize `thermal` only at the pixels that `subsample_image` selects.

        Returns:
            That sample after `invalidate_border`, and the threshold for the border's pixels.
        """
        sample = remap_image(thermal, self._sample_maps)
        if self._steps and not self.rounds_each_step:
            sample = sample.astype(np.float32)
        for taps in self._steps:
            if taps is None:
                sample = cv2.resize(sample, None, fx=0.5, fy=0.5)
            else:
                weights = taps[0].weights, taps[1].weights
                sample = _cast_values(
                    blend_taps(sample, *weights, sample.dtype == np.uint8), sample
                )
        sample = _cast_values(sample, thermal)
        if self.valid is None or self.inner is None:
            return sample, -np.inf
        valid, inner = subsample_image(self.valid), subsample_image(self.inner)
        threshold = compute_border_threshold(sample[inner])
        return invalidate_pixels(sample, ~(inner | valid & (sample >= threshold))), threshold


def _cast_values(values: np.ndarray, like: np.ndarray) -> np.ndarray:
    needs_rounding = values.dtype.kind == "f" and like.dtype.kind != "f"
    return (np.rint(values) if needs_rounding else values).astype(like.dtype, copy=False)
