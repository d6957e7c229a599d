"""Targetless registration: a homography fitted to the edges of ordinary image pairs."""

from typing import NamedTuple

import cv2
import numpy as np

from spidermesh_ros.calibration.edge_matching import (
    InitialEstimate,
    Pairs,
    compute_mean_distance,
    convert_pair_to_grey,
    refine_homography,
    search_initial_estimate,
)
from spidermesh_ros.calibration.lenses import Lenses, undistort_images
from spidermesh_ros.errors import UserError
from spidermesh_ros.utils.sampling import sample_evenly

FRAME_COUNT = 32  # More frames take longer and add little accuracy.
_MIN_FRAME_COUNT = 4
_SEARCH_FRAME_COUNT = 12
# Unrelated image pairs reach a match strength of about 6.
_MIN_STRENGTH = 8.0
# Streets are nearly symmetric, so a mirror image may match weakly. Below this strength, the other
# orientations are searched too.
_UNAMBIGUOUS_STRENGTH = 14.0
# The 2x2 matrices that flip or rotate the thermal image about its centre.
_ORIENTATIONS = {
    "mirrored left to right": ((-1, 0), (0, 1)),
    "mirrored top to bottom": ((1, 0), (0, -1)),
    "upside down": ((-1, 0), (0, -1)),
    "turned a quarter to the left": ((0, -1), (1, 0)),
    "turned a quarter to the right": ((0, 1), (-1, 0)),
}
# Both are fractions of the RGB image width.
_MAX_DISCREPANCY = 0.015
_ALIGNMENT_TOLERANCE = 0.015


class HomographyFit(NamedTuple):
    """A thermal-to-RGB homography and a human-readable description of the fit quality."""

    homography: np.ndarray
    quality: str


def fit_frames(pairs: Pairs, lenses: Lenses | None = None) -> HomographyFit:
    """Fit a thermal-to-RGB homography to the edges of `pairs`, allowing for flips and rotations.

    Args:
        pairs: At least four unregistered (RGB, thermal) pairs.
        lenses: Known intrinsics. The homography then maps between the undistorted images.

    Raises:
        UserError: If there are too few pairs, the edges do not match, or the fits to the even and
            the odd frames disagree.
    """
    if len(pairs) < _MIN_FRAME_COUNT:
        raise UserError(f"too few pairs to calibrate: got {len(pairs)}, need {_MIN_FRAME_COUNT}")
    rgbs, thermals = zip(*(convert_pair_to_grey(*pair) for pair in pairs), strict=True)
    lenses = lenses or {}
    undistorted = undistort_images(rgbs, lenses.get("rgb"))
    greys = list(zip(undistorted, undistort_images(thermals, lenses.get("thermal")), strict=True))
    orientation, initial = _find_orientation(greys)
    hint = "record a lit scene with buildings, cars or people, or click points for --points"
    if initial.strength < _MIN_STRENGTH:
        raise UserError(
            f"the two cameras' edges do not match (strength {initial.strength:.1f}, minimum "
            f"{_MIN_STRENGTH:.0f}); check the topics and their stamps, {hint}"
        )
    homography = refine_homography(greys, initial.homography)
    size = greys[0][0].shape
    first, second = (refine_homography(greys[start::2], homography) for start in (0, 1))
    discrepancy = compute_mean_distance(first, second, size)
    quality = f"two halves of the frames agree within {discrepancy:.1f} pixels"
    if discrepancy > _MAX_DISCREPANCY * size[1]:
        raise UserError(f"the fit is poor: {quality.replace('agree', 'agree only')}; {hint}")
    quality = f"the match has strength {initial.strength:.0f}, and {quality}"
    return HomographyFit(
        homography, f"thermal is {orientation}, {quality}" if orientation else quality
    )


def _find_orientation(greys: Pairs) -> tuple[str, InitialEstimate]:
    """Return the best orientation's key in `_ORIENTATIONS` ("" if upright) and its estimate."""
    samples = sample_evenly(greys, _SEARCH_FRAME_COUNT)
    upright = search_initial_estimate(samples)
    if upright.strength >= _UNAMBIGUOUS_STRENGTH:
        return "", upright
    subset = sample_evenly(greys, _MIN_FRAME_COUNT)
    orientation = max(
        _ORIENTATIONS, key=lambda o: _search_orientation(subset, o, coarse=True).strength
    )
    rotated = _search_orientation(samples, orientation)
    return (orientation, rotated) if rotated.strength > upright.strength else ("", upright)


def _search_orientation(greys: Pairs, orientation: str, coarse: bool = False) -> InitialEstimate:
    linear, size = np.array(_ORIENTATIONS[orientation], float), np.array(greys[0][1].shape[::-1])
    matrix = np.eye(3)
    matrix[:2] = np.column_stack([linear, np.maximum(-linear, 0) @ (size - 1)])
    new_size = (np.abs(linear) @ size).astype(int).tolist()
    rotated = [(rgb, cv2.warpAffine(thermal, matrix[:2], new_size)) for rgb, thermal in greys]
    initial = search_initial_estimate(rotated, coarse)
    return initial._replace(homography=initial.homography @ matrix)


def measure_misalignment(registered: Pairs) -> float | None:
    """Measure the residual misalignment of registered (RGB, thermal) pairs.

    Returns:
        The mean offset in RGB pixels, 0.0 if it is within tolerance, or None if the edges match too
        weakly for a measurement.
    """
    greys = [convert_pair_to_grey(*pair) for pair in registered]
    initial = search_initial_estimate(greys)
    if initial.strength < _MIN_STRENGTH:
        return None
    size = greys[0][0].shape
    distance = compute_mean_distance(np.eye(3), refine_homography(greys, initial.homography), size)
    return distance if distance > _ALIGNMENT_TOLERANCE * size[1] else 0.0
