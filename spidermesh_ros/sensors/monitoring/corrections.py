"""Corrections of the inconsistencies whose exact cause the consistency monitor can measure."""

from dataclasses import replace
from functools import partial

import cv2
import numpy as np

from spidermesh_ros.media.pixels import convert_to_rgb
from spidermesh_ros.sensors.frames import Pair
from spidermesh_ros.sensors.monitoring.alignment import FLIPS, AlignmentMatch
from spidermesh_ros.sensors.valid_pixels import (
    invalidate_border,
    invert_polarity,
    resample_thermal,
)


def invert_thermal(pair: Pair) -> Pair:
    """Return `pair` with the polarity of its thermal image inverted."""
    rgb, thermal = pair
    if not thermal:
        return pair
    return Pair(rgb, replace(thermal, image=invert_polarity(invalidate_border(thermal.image))))


def align_thermal(match: AlignmentMatch, pair: Pair) -> Pair:
    """Return `pair` with the flip and shift of `match` undone. Uncovered pixels are invalid."""
    rgb, thermal = pair
    if not thermal:
        return pair
    (row_step, column_step), (height, width) = FLIPS[match.flip], thermal.image.shape
    matrix = np.eye(2, 3)
    matrix[:, 2] = -round(match.shift[0] * width), -round(match.shift[1] * height)
    shift = partial(cv2.warpAffine, M=matrix, dsize=(width, height), flags=cv2.INTER_NEAREST)
    image = resample_thermal(thermal.image[::row_step, ::column_step], shift)
    return Pair(rgb, replace(thermal, image=image))


def swap_cameras(pair: Pair) -> Pair:
    """Return `pair` with the roles of a monochrome camera and an 8-bit thermal one exchanged."""
    rgb, thermal = pair
    if not thermal or thermal.image.dtype != np.uint8:
        return pair
    visible = replace(thermal, image=convert_to_rgb(thermal.image))
    return Pair(visible, rgb and replace(rgb, image=cv2.extractChannel(rgb.image, 1)))
