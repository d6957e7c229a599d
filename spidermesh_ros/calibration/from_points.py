"""CameraSetup from point correspondences that a user has marked in both images."""

import csv
import math
import re
from itertools import dropwhile
from pathlib import Path

import cv2
import numpy as np

from spidermesh_ros.calibration.from_frames import HomographyFit
from spidermesh_ros.calibration.lenses import Lenses, undistort_points
from spidermesh_ros.errors import UserError, prefix_errors
from spidermesh_ros.utils.files import read_lines

COLUMNS = ("thermal_x", "thermal_y", "rgb_x", "rgb_y")
# An affine map has 6 unknowns and a homography 8. The redundant points expose an outlier.
_MIN_POINTS, _MIN_PERSPECTIVE_POINTS = 4, 8
# Both are fractions of the image width.
_MAX_ERROR = 0.008
_MIN_SPREAD = 0.03


def fit_points(
    path: Path, rgb_size: tuple[int, ...], thermal_size: tuple[int, ...], lenses: Lenses
) -> HomographyFit:
    """Fit a thermal-to-RGB transform: affine for 4 to 7 points, a homography for more.

    Args:
        path: A CSV file with the columns `COLUMNS`, in pixels.
        rgb_size: The shape of the RGB image.
        thermal_size: The shape of the thermal image.
        lenses: Known intrinsics, with which the points are undistorted first.

    Raises:
        UserError: If the file is malformed, the points are too few, out of bounds or collinear, or
            a reprojection error is too large.
    """
    lines = read_lines(path)
    with prefix_errors(path):
        points = _parse_points(lines)
        limits = np.array([*thermal_size[1::-1], *rgb_size[1::-1]])
        for row, column in np.argwhere((points < -0.5) | (points > limits))[:1]:
            raise UserError(
                f"point {row + 1} has {COLUMNS[column]} {points[row, column]:g}, outside an image "
                f"whose size on that axis is {limits[column]}"
            )
        thermal = undistort_points(points[:, :2], lenses.get("thermal"))
        rgb = undistort_points(points[:, 2:], lenses.get("rgb"))
        if not np.isfinite([thermal, rgb]).all():
            raise UserError("a point is outside its lens model's valid range; use central points")
        for pixels, width in ((thermal, limits[0]), (rgb, limits[2])):
            if np.linalg.eigvalsh(np.cov(pixels.T))[0] < (_MIN_SPREAD * width) ** 2:
                raise UserError("the points lie along one line; spread them over the whole image")
        homography = _fit_transform(thermal, rgb)
        projected = cv2.perspectiveTransform(thermal[None], homography)[0]
        errors = np.linalg.norm(projected - rgb, axis=1)
        if errors.max() > _MAX_ERROR * limits[2]:
            raise UserError(
                f"the fit is poor: point {errors.argmax() + 1} is {errors.max():.1f} pixels off; "
                "click it again, and prefer distant objects"
            )
    return HomographyFit(homography, f"{len(points)} points fit within {errors.max():.1f} pixels")


def _fit_transform(thermal: np.ndarray, rgb: np.ndarray) -> np.ndarray:
    if len(rgb) >= _MIN_PERSPECTIVE_POINTS:
        homography = cv2.findHomography(thermal, rgb)[0]
        if homography is not None:
            return homography
    affine = np.linalg.lstsq(np.column_stack([thermal, np.ones(len(rgb))]), rgb, rcond=None)[0]
    return np.vstack([affine.T, (0, 0, 1)])


def _parse_points(lines: list[str]) -> np.ndarray:
    """Parse CSV lines into an Nx4 array in the order of `COLUMNS`, matching columns by name.

    Title lines above the header are skipped. The separator may also be `;` or a tab, as in
    spreadsheets that write decimal commas.
    """
    lines = list(dropwhile(lambda line: not re.search("(?i)rgb[_ ]x", line), lines))
    separator = max(",;\t", key=lines[0].count) if lines else ","
    header, *rows = list(csv.reader(lines, delimiter=separator, skipinitialspace=True)) or [[]]
    names = [name.strip().lower().replace(" ", "_") for name in header]
    if any(names.count(column) != 1 for column in COLUMNS):
        raise UserError(f"the header must name the columns {','.join(COLUMNS)}, once each")
    points = []
    for number, row in enumerate((row for row in rows if any(map(str.strip, row))), start=1):
        try:
            point = [float(row[names.index(column)].replace(",", ".")) for column in COLUMNS]
        except (ValueError, IndexError):
            point = [math.nan]
        if not all(map(math.isfinite, point)) or any(map(str.strip, row[len(names) :])):
            raise UserError(f"point {number} is not four numbers: {separator.join(row)[:60]}")
        points.append(point)
    if len(points) < _MIN_POINTS:
        raise UserError(f"too few points: got {len(points)}, need at least {_MIN_POINTS}")
    return np.array(points)
