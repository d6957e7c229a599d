"""Instance separation: splits a connected component at the valleys of its column profile.

The profile is the sum of each column's pixel weights. An upright object is a peak in it, because
its outline is tallest and the model is most confident at its centre. For people, the weight also
follows the thermal image, in which the gap between two bodies has the background's temperature.
"""

from itertools import pairwise
from typing import NamedTuple

import cv2
import numpy as np

from spidermesh_ros.classes import CAR, PERSON
from spidermesh_ros.geometry.components import Component
from spidermesh_ros.geometry.label_source import LabelSource


class _ShapePrior(NamedTuple):
    """The split criteria of a category. Widths are fractions of a segment's height."""

    min_width: float  # a narrower segment is one object
    group_width: float
    # A valley's depth is a fraction of the lower adjacent peak. The required depth falls from twice
    # this at `min_width` to this at `group_width`.
    min_depth: float
    margin: float  # the minimum width of a part
    max_tail_width: float  # a wider run of short columns at a side is a more distant object
    min_height: float  # of the component's; a shorter segment is a crowd's occluded background
    thermal_gain: float  # the change of a pixel's weight per standard deviation of thermal


# Selected on RoadScene's train and val splits.
_PRIORS = {
    PERSON: _ShapePrior(0.5, 0.85, 0.1, 0.15, 0.25, 0.55, 0.4),
    CAR: _ShapePrior(1.2, 3.0, 0.15, 0.3, np.inf, 0.0, 0.0),
}
_TAIL_LEVELS = 0.1, 0.45  # of the highest peak: the minimum mean and the maximum of a tail
_MIN_PEAK = 0.3  # of the highest peak; a lower one is a limb, a bag or a mirror
_CUT_MARGIN = 0.25  # of a part's width
_SMOOTHING = 0.05  # of the component's height
_ROW_DECAY = 0.8  # the bottom row has this much less weight than the top row
_PROFILE_ROWS = 48  # a component is subsampled to at most this many rows
_CONFIDENCE_WEIGHTS = np.linspace(0, 1, 256, dtype=np.float32) ** 4


def split_by_shape(component: Component, result: LabelSource, min_area: float) -> list[Component]:
    """Split a component of people or cars into its objects, from left to right.

    Args:
        component: A connected component of `result.labels`.
        result: The frame's confidence, and its thermal image if it has one.
        min_area: The minimum area of a part, in pixels. Smaller parts are omitted.

    Returns:
        The parts, or `component` alone if it has no valley or is of another category.
    """
    prior, (_, top, width, height) = _PRIORS.get(component.category), component.box
    # Below the upper image border, the height is unknown, and two legs resemble two people.
    if (
        prior is None
        or width < prior.min_width * height
        or (top == 0 and component.category == PERSON)
    ):
        return [component]
    profile = _compute_profile(component, result, prior)
    cuts = _find_cuts(component.mask, profile, prior)
    if not cuts:
        return [component]
    mask = component.mask.copy()
    for start, end in pairwise([0, *cuts, width]):
        mask[_find_base_row(component.mask, start, end) :, start:end] = 0
    parts = component._replace(mask=mask).split_columns(cuts)
    return [part for part in parts if cv2.countNonZero(part.mask) >= min_area] or [component]


def _compute_profile(component: Component, result: LabelSource, prior: _ShapePrior) -> np.ndarray:
    window, step = component.box.window, component.box.height // _PROFILE_ROWS + 1
    mask = component.mask[::step]
    weights = cv2.LUT(result.confidence[window][::step] * mask, _CONFIDENCE_WEIGHTS)
    if prior.thermal_gain and result.thermal is not None:
        thermal = result.thermal[window][::step].astype(np.float32)
        mean, deviation = (value.item() for value in cv2.meanStdDev(thermal, mask=mask))
        background = cv2.mean(thermal)[0]
        if deviation > 0 and np.isfinite(background):
            # People are darker than their background in a black-hot image, or on hot ground.
            gain = prior.thermal_gain / deviation * (1 if mean >= background else -1)
            weights *= np.clip((thermal - mean) * gain + 1, 0, 2)
    window_size = int(_SMOOTHING * component.box.height) | 1
    # The lower rows count less, so that the gap between legs or wheels is not a valley.
    row_weights = 1 - np.arange(len(mask), dtype=np.float32) * (_ROW_DECAY / len(mask))
    return cv2.blur((row_weights @ weights)[None], (window_size, 1))[0]


def _find_base_row(mask: np.ndarray, start: int, end: int) -> int:
    """Return the row below the ground contact of the object in the columns `start` to `end`.

    The columns next to a cut are ignored, because they may contain a nearer object's foot.
    """
    margin = int(_CUT_MARGIN * (end - start))
    _, top, _, height = cv2.boundingRect(
        mask[:, start + margin * (start > 0) : end - margin * (end < mask.shape[1])]
    )
    return top + height


def _find_cuts(mask: np.ndarray, profile: np.ndarray, prior: _ShapePrior) -> list[int]:
    """Return the sorted columns at which to split, by recursive bisection at the deepest valley."""
    cuts, segments = [], [(0, len(profile))]
    while segments:
        start, end = segments.pop()
        width = end - start
        height = len(mask)
        if width < len(profile):
            height = _find_base_row(mask, start, end) - cv2.boundingRect(mask[:, start:end])[1]
        margin = max(int(prior.margin * height), 2)
        if height < prior.min_height * len(mask):
            continue
        if width <= 2 * margin or width < prior.min_width * height:
            continue
        values = profile[start:end]
        column = _find_valley(values, height, margin, prior) or _find_tail(values, height, prior)
        if column:
            cuts.append(start + column)
            segments += [(start, start + column), (start + column, end)]
    return sorted(cuts)


def _find_valley(profile: np.ndarray, height: int, margin: int, prior: _ShapePrior) -> int | None:
    left_peaks = np.maximum.accumulate(profile)
    peaks = np.minimum(left_peaks, np.maximum.accumulate(profile[::-1])[::-1])
    depths = (peaks - profile) / (peaks + 1e-6) * (peaks > _MIN_PEAK * left_peaks[-1])
    column = margin + int(depths[margin:-margin].argmax())
    excess = (len(profile) / height - prior.min_width) / (prior.group_width - prior.min_width)
    return column if depths[column] > prior.min_depth * (2 - min(excess, 1)) else None


def _find_tail(profile: np.ndarray, height: int, prior: _ShapePrior) -> int | None:
    if len(profile) <= prior.max_tail_width * height:
        return None
    peak = profile.max()
    min_mean, max_level = _TAIL_LEVELS
    first, last = np.flatnonzero(profile >= max_level * peak)[[0, -1]].tolist()
    for column, tail in (first, profile[:first]), (last + 1, profile[last + 1 :]):
        if len(tail) > prior.max_tail_width * height and tail.mean() > min_mean * peak:
            return column
    return None
