"""Scaling of a thermal camera's values to the 8-bit range that a model was trained on."""

from collections.abc import Mapping
from typing import Any

import cv2
import numpy as np
from pydantic import Field, field_validator

from spidermesh_ros.classes import Byte
from spidermesh_ros.errors import UserError
from spidermesh_ros.sensors.tone_table import (
    IDENTITY_TABLE,
    ToneTable,
    compute_equalization_table,
)
from spidermesh_ros.sensors.valid_pixels import (
    invalidate_border,
    is_valid_pixel,
    sort_values,
    subsample_image,
)
from spidermesh_ros.utils.schema import Schema

_INPAINT_RADIUS = 10
# An outlier, such as a fire, is this many spreads and noise floors beyond those two percentiles.
_OUTLIER_SPREADS, _OUTLIER_FLOORS = 5, 15
# In grey levels. Gain control yields a range above the first; a bright image needs the second.
_MIN_LEVELS, _MIN_BRIGHT_LEVELS, _BRIGHT_LEVEL = 32, 80, 100
_MIN_8_BIT_SPAN = 8.0


class ThermalHandling(Schema):
    """The settings that scale thermal images to a model's 8-bit input range."""

    # The output levels of a frame's 1st and 99th percentiles. The default is MFNet's average.
    trained_range: tuple[Byte, Byte] = (19, 120)
    # The smallest span, in camera units, that fills that range. None infers it from the units.
    min_span: float | None = Field(default=None, gt=0)
    # Camera values that replace the percentiles, identically for every frame.
    fixed_range: tuple[float, float] | None = None
    # PST900 marks pixels that the thermal camera missed with 0.
    inpaint_holes: bool = False
    # Whether all 8-bit frames are scaled, rather than only those with few grey levels.
    scale_8_bits: bool = False
    # Whether a tone curve over `trained_range` replaces the linear scaling, also for 8-bit frames.
    equalize: bool = False

    @field_validator("fixed_range")
    @classmethod
    def _check_range_order(cls, bounds: tuple[float, float] | None) -> tuple[float, float] | None:
        if bounds and bounds[0] >= bounds[1]:
            raise ValueError("the low end must be below the high end")
        return bounds

    def to_uint8(self, thermal: np.ndarray) -> np.ndarray:
        """Scale an HxW image in the camera's units to uint8.

        An 8-bit image that needs no scaling is returned without a copy.

        Raises:
            UserError: The image has 8 bits, and `check_8_bits` rejects `fixed_range`.
        """
        values = thermal
        if thermal.dtype == np.uint8:
            self.check_8_bits()
            if self.scale_8_bits or (not self.equalize and _has_few_levels(thermal)):
                values = thermal.astype(np.uint16)  # which makes black an invalid value
        values = invalidate_border(values)
        scaled = self._compute_table(values, thermal.dtype == np.uint8).apply_to_image(values)
        if self.inpaint_holes:
            holes = ((thermal == 0) | ~is_valid_pixel(thermal)).astype(np.uint8)
            return cv2.inpaint(scaled, holes, _INPAINT_RADIUS, cv2.INPAINT_TELEA)
        return scaled

    def compute_table_from_sample(self, sample: np.ndarray) -> ToneTable | None:
        """Return the table that `to_uint8` applies to an image, from its `subsample_image`.

        Returns None if the scaling needs the whole image.
        """
        is_8_bit = sample.dtype == np.uint8
        if self.inpaint_holes or (is_8_bit and self.scale_8_bits):
            return None
        if is_8_bit and not self.equalize:
            level_count, min_level_count = _count_levels(sample)
            if level_count < min_level_count:
                return None  # the brightest pixel decides, and it may be outside the sample
        return self._compute_table(sample, is_8_bit)

    def check_8_bits(self) -> None:
        """Raise `UserError` if `fixed_range` applies to 8-bit frames but exceeds 0 to 255."""
        low, high = self.fixed_range or (0, 0)
        if self.scale_8_bits and (low < 0 or high > 255):
            raise UserError(
                f"thermal has 8 bits, so the fixed range {low:g} to {high:g} cannot apply; "
                "give a range within 0 to 255, or use the camera's raw output"
            )

    def _compute_table(self, thermal: np.ndarray, is_8_bit_camera: bool) -> ToneTable:
        fixed_range, min_span = self.fixed_range, self.min_span
        if is_8_bit_camera and not self.scale_8_bits:
            fixed_range = min_span = None
        if self.equalize and not fixed_range:
            return compute_equalization_table(thermal, self.trained_range, min_span)
        if thermal.dtype == np.uint8:
            return IDENTITY_TABLE  # the camera's gain control has scaled it already
        if is_8_bit_camera:
            min_span = min_span or _MIN_8_BIT_SPAN
        low, high = fixed_range or compute_robust_range(thermal, min_span)
        span = high - low
        if not fixed_range:
            span = max(span, min_span or estimate_noise_floor(thermal, low, high))
        darkest, brightest = self.trained_range
        gain, offset = (brightest - darkest) / span, (darkest + brightest) / 2 + 0.5
        return ToneTable(IDENTITY_TABLE.greys, (low + high) / 2, gain, offset)


def enable_8_bit_scaling(changes: Mapping[str, Any]) -> dict[str, Any]:
    """Copy the `ThermalHandling` overrides `changes`, adding `scale_8_bits` if they set a range.

    A `fixed_range` or `min_span` that a user requests applies to 8-bit frames too, whereas one
    stored with a model applies to raw values only.
    """
    sets_range = changes.keys() & {"fixed_range", "min_span"}
    return {"scale_8_bits": True, **changes} if sets_range else dict(changes)


def _has_few_levels(thermal: np.ndarray) -> bool:
    """Detect the low contrast of a simulator or a camera's linear mode, ignoring black borders."""
    level_count, min_level_count = _count_levels(thermal)
    return 0 < level_count < min_level_count


def _count_levels(thermal: np.ndarray) -> tuple[int, int]:
    """Return the grey range of an 8-bit image, and the smallest range that gain control yields."""
    counts = np.bincount(subsample_image(thermal).ravel(), minlength=256)[1:].cumsum()
    low = int(np.searchsorted(counts, 0.05 * counts[-1])) + 1
    return int(thermal.max()) - low, _MIN_BRIGHT_LEVELS if low >= _BRIGHT_LEVEL else _MIN_LEVELS


def compute_robust_range(thermal: np.ndarray, floor: float | None = None) -> tuple[float, float]:
    """Return the 1st and 99th percentiles of the valid pixels, or (0, 0) if there are none.

    Outliers such as a fire or an exhaust are excluded. `floor` is the noise floor in the camera's
    units; None estimates it.
    """
    sample = subsample_image(thermal)
    sample = sort_values(sample[is_valid_pixel(sample)])
    if not sample.size:
        return 0.0, 0.0
    low, high = sample[sample.size // 5], sample[sample.size * 4 // 5]
    floor = floor or estimate_noise_floor(thermal, low, high)
    margin = max(_OUTLIER_SPREADS * (high - low), _OUTLIER_FLOORS * floor)
    low, high = np.percentile(sample[(sample >= low - margin) & (sample <= high + margin)], (1, 99))
    return float(low), float(high)


def estimate_noise_floor(thermal: np.ndarray, low: float, high: float) -> float:
    """Return about two kelvin in the units of `thermal`, whose values span `low` to `high`.

    Integers are taken as raw counts. The units of floats are inferred from their magnitude.
    """
    if thermal.dtype.kind != "f" or high >= 1000:
        return 200.0
    return 0.02 if low >= 0 and high <= 1 else 2.0
