"""The pixels that are free ground: visible, and drivable with a high probability."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from spidermesh_ros.errors import UserError
from spidermesh_ros.geometry.components import create_class_table
from spidermesh_ros.geometry.label_source import LabelSource
from spidermesh_ros.geometry.settings import GeometrySettings
from spidermesh_ros.sensors.monitoring.validity import compute_visibility_mask

_BAND_GRID_SIDE = 160  # cells along the side of a square image
_BORDER_ROWS = 2  # of that grid, at the bottom of the image
_BAND_KERNEL = np.ones((5, 5), np.uint8)


class FreeSpace(NamedTuple):
    """HxW uint8 masks of 0 and 1. Both are 0 where no camera has usable content."""

    free: np.ndarray  # free on the camera's evidence alone
    likely: np.ndarray  # more likely drivable than not; free where a range sensor finds it flat

    @property
    def is_uncertain(self) -> bool:
        """Whether a tenth of the image is likely ground, and under a quarter of that is free."""
        likely_count = cv2.countNonZero(self.likely)
        return likely_count > max(self.likely.size / 10, 4 * cv2.countNonZero(self.free))


def find_drivable_ids(names: Sequence[str], settings: GeometrySettings) -> list[int]:
    """Return the indices of the class `names` that match `drivable_classes`."""
    table = create_class_table(tuple(names), tuple(settings.drivable_classes))
    return np.flatnonzero(table).tolist()


def compute_free_space(
    result: LabelSource, names: Sequence[str], settings: GeometrySettings
) -> FreeSpace:
    """Return the pixels that the scan takes as free ground.

    Args:
        result: The segmentation of one frame.
        names: The model's class names, in id order.
        settings: Provides `drivable_classes` and `free_threshold`.

    Raises:
        UserError: The model has none of the drivable classes.
    """
    if not (class_ids := find_drivable_ids(names, settings)):
        listed = ", ".join(settings.drivable_classes) or "none is listed"
        raise UserError(
            f"the model has no drivable class ({listed}); "
            f"use another model, or set drivable_classes from {', '.join(names)}"
        )
    probability = result.compute_class_probability(class_ids)
    free = _threshold_probability(probability, settings.free_threshold)
    likely = _threshold_probability(probability, min(settings.free_threshold, 0.5))
    top = int(likely.view(bool).any(1).argmax())  # the masks are 0 above this row
    free[top:] |= _upsample_mask(_find_transition_band(likely), likely.shape, top)
    visible = _compute_visibility(result, top / len(likely))
    if not visible.all():
        likely[top:] &= _upsample_mask(visible, likely.shape, top)
    free &= likely
    return FreeSpace(free, likely)


def _threshold_probability(probability: np.ndarray, threshold: float) -> np.ndarray:
    return cv2.threshold(probability, 255 * threshold, 1, cv2.THRESH_BINARY)[1]


def _compute_visibility(result: LabelSource, top: float) -> np.ndarray:
    """Return the coarse mask of usable content below `top`, a fraction of the image's height.

    The rows above it count as visible, as does everything in a result without any image.
    """
    visible = compute_visibility_mask(result.rgb, None, result.unseen)
    visible[: int(top * len(visible))] = 1
    # A GPU's result registers thermal on first access, so that is read only where RGB is unusable.
    if visible.all() or (result.rgb is None and result.thermal is None):
        return np.ones_like(visible)
    return visible | compute_visibility_mask(None, result.thermal, result.unseen)


def _upsample_mask(mask: np.ndarray, shape: tuple[int, ...], top: int) -> np.ndarray:
    """Return the rows from `top` of `mask` at `shape`, by nearest-neighbour sampling."""
    rows, columns = (
        (2 * np.arange(length) + 1) * cells // (2 * length)
        for cells, length in zip(mask.shape, shape, strict=True)
    )
    return mask[rows[top] :].take(columns, 1).take(rows[top:] - rows[top], 0)


def _find_transition_band(likely: np.ndarray) -> np.ndarray:
    """Return a coarse mask of the large non-drivable regions, widened by about 1% of the image.

    The probability falls gradually towards such a region, and at the image's bottom edge. That is
    no evidence of another obstacle, so the most probable side decides there.
    """
    scale = _BAND_GRID_SIDE / math.sqrt(likely.size)
    size = [math.ceil(length * scale) for length in likely.shape[::-1]]
    blocked = 1 - cv2.resize(likely, size, interpolation=cv2.INTER_NEAREST_EXACT)
    band = cv2.dilate(cv2.erode(blocked, _BAND_KERNEL), _BAND_KERNEL, iterations=2)
    band[-_BORDER_ROWS:] = 1
    return band
