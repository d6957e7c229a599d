"""One frame's evidence along each bearing: where free ground begins, and where it ends."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from spidermesh_ros.classes import BIKE, CAR, NO_LABEL, PERSON
from spidermesh_ros.geometry.components import Component, create_class_table
from spidermesh_ros.geometry.elevation import Elevation
from spidermesh_ros.geometry.frame_inputs import FrameInputs
from spidermesh_ros.geometry.free_space import FreeSpace
from spidermesh_ros.geometry.polar_grid import BEARING_STEP, RANGE_RATIO, PolarGrid, sample_pixels

# Ground between legs or wheels is not free. The maximum distance between them, in metres:
_MAX_CONTACT_GAP = {PERSON: 1.0, BIKE: 1.5, CAR: 3.5}
_MAX_START_RATIO = 2  # a bearing that enters the view further out than this ratio is unknown
_EDGE_RATIO = 1.03  # an obstacle within this ratio of the nearest visible ground may be nearer
# A measured range replaces one from the image that is shorter by up to this ratio and margin.
_MATCH_RATIO, _MATCH_MARGIN = 1.05, 0.15
_OBJECT_MARGIN = 0.3  # metres around an object within which an obstacle belongs to it
_OCCLUSION_RATIO = 1.1  # of a ray's range
_OCCLUSION_DISTANCE = 0.3  # metres from a ray's end towards the camera


class Rays(NamedTuple):
    """One value per bearing of a `PolarGrid`. Lengths are metres."""

    starts: np.ndarray  # the range of the nearest visible ground, or +inf
    ends: np.ndarray  # the range of the first obstacle, or +inf
    is_complete: np.ndarray  # whether the ground is in view from `starts` to the grid's end
    is_too_close: np.ndarray  # whether the obstacle is at `starts` or at an unknown nearer range
    is_uncertain: np.ndarray  # whether it is too close although the ground there is likely drivable
    is_occluded: np.ndarray  # whether a nearer obstacle hides the ground at `ends` from the camera
    is_measured: np.ndarray  # whether a range sensor provides `ends`
    start_labels: np.ndarray  # the class id at `starts`
    is_verified: np.ndarray  # per grid cell: the camera and a range sensor both find it free
    heights: np.ndarray  # of an obstacle that is known to be upright, else 0


def cast_rays(
    frame: FrameInputs, grid: PolarGrid, free_space: FreeSpace, elevations: list[Elevation]
) -> Rays:
    """Find the first obstacle on each bearing, in the image and in the sensors' `elevations`.

    The first of `elevations` provides the height of the ground.
    """
    pixels = grid.compute_pixels(elevations[0].ground) if elevations else grid.pixels
    cell_labels, components = sample_pixels(frame.result.labels, pixels, NO_LABEL), frame.components
    is_seen = cell_labels != NO_LABEL
    bearings, first = np.arange(len(is_seen)), is_seen.argmax(1)
    is_verified = np.zeros_like(is_seen)
    if elevations:
        # No vehicle stands on a cell that is measured as flat. One in the blind zone may hide it.
        is_vehicle = cv2.LUT(cell_labels, create_class_table(frame.names, (CAR,)))
        is_vehicle[bearings, first] = 0
        is_flat = np.bitwise_or.reduce([elevation.is_flat for elevation in elevations])
        is_verified = ((sample_pixels(free_space.likely, pixels, 0) | is_vehicle) & is_flat) > 0
    is_blocked = is_seen & ~is_verified & (sample_pixels(free_space.free, pixels, 0) == 0)
    end = is_blocked.argmax(1)
    starts = np.where(is_seen[bearings, first], grid.ranges[first], np.inf)
    ends = np.where(is_blocked[bearings, end], grid.ranges[end] / math.sqrt(RANGE_RATIO), np.inf)
    is_complete = np.count_nonzero(is_seen, 1) == len(grid.ranges) - first
    is_complete &= starts <= _MAX_START_RATIO * starts.min()

    measured, heights = np.full(len(ends), np.inf), np.zeros(len(ends))
    for elevation in elevations:
        heights = np.where(elevation.ranges < measured, elevation.heights, heights)
        measured = np.minimum(measured, elevation.ranges)
    # Contact points assume flat ground, so they apply only where no sensor has measured one.
    contacts = _compute_contact_ranges(grid, components)
    is_missed = measured > 2 * contacts
    ends = np.where(is_missed, np.minimum(ends, contacts), ends)
    is_measured = np.isfinite(measured) & (measured <= _MATCH_RATIO * ends + _MATCH_MARGIN)
    is_too_close = np.isfinite(ends) & (ends <= _EDGE_RATIO * starts) & ~is_measured
    ends = np.where(is_measured, measured, ends)
    heights = np.where(is_measured, heights, _estimate_heights(grid, ends, components))
    is_likely = sample_pixels(free_space.likely, pixels[None, bearings, first], 0)[0] > 0
    is_uncertain = is_too_close & is_likely & np.isinf(contacts)
    is_candidate = np.isfinite(ends) & ~is_measured & ~is_too_close
    if elevations:  # the test assumes flat ground, so on measured ground it needs an object
        is_candidate &= heights > 0
    start_labels = cell_labels[bearings, first]
    return Rays(
        starts,
        ends,
        is_complete,
        is_too_close,
        is_uncertain,
        _find_occluded_ends(grid, ends, is_candidate, free_space.likely),
        is_measured,
        start_labels,
        is_verified,
        heights,
    )


def _find_occluded_ends(
    grid: PolarGrid, ranges: np.ndarray, is_candidate: np.ndarray, ground_mask: np.ndarray
) -> np.ndarray:
    """Return whether each candidate ray ends on ground that a nearer obstacle hides.

    If the camera is not above the origin, a ray can pass beside an obstacle and enter that area.
    """
    ends, nadir = np.where(is_candidate, ranges, 0) * grid.directions, grid.view.nadir
    # Such a ray grazes the outline, so the camera's heading is taken a little behind its end.
    headings = np.exp(1j * np.angle(_OCCLUSION_RATIO * ends - nadir))
    probes = nadir + headings * (np.abs(ends - nadir) - _OCCLUSION_DISTANCE)
    pixels = grid.view.project_positions(probes[None])
    return is_candidate & (sample_pixels(ground_mask, pixels, 1)[0] == 0)


def _compute_contact_ranges(grid: PolarGrid, components: list[Component]) -> np.ndarray:
    """Return each bearing's range to the line segments between an object's contact points."""
    ranges, view = np.full(len(grid.angles), np.inf), grid.view
    if not components:
        return ranges
    hulls = [_extend_hull(component, view.lens.width) for component in components]
    counts = np.array([len(hull) for hull in hulls])
    headings, slopes = view.compute_ray_directions(np.concatenate(hulls))
    corners = view.nadir + headings * view.compute_ground_distances(slopes)
    successors = np.arange(1, len(corners) + 1)
    successors[counts.cumsum() - 1] -= counts
    lengths = np.abs(corners[successors] - corners)
    max_gaps = np.repeat([_MAX_CONTACT_GAP.get(c.category, 0) for c in components], counts)
    edges = np.flatnonzero((lengths > BEARING_STEP * np.abs(corners)) & (lengths <= max_gaps))
    start, end = corners[edges], corners[successors[edges]]
    # An edge crosses a bearing if its ends have opposite signs along the bearing's normal.
    normals = np.stack([-grid.directions.imag, grid.directions.real])
    first, second = (ends.view(float).reshape(-1, 2) @ normals for ends in (start, end))
    edge, bearing = np.divmod(np.flatnonzero((first > 0) != (second > 0)), len(ranges))
    rotation = grid.directions[bearing].conj()
    start, end = start[edge] * rotation, end[edge] * rotation
    crossing = start.real + (end.real - start.real) * start.imag / (start.imag - end.imag)
    within = (crossing >= grid.ranges[0]) & (crossing < grid.ranges[-1])
    np.minimum.at(ranges, bearing[within], crossing[within])
    return ranges


def _estimate_heights(grid: PolarGrid, ends: np.ndarray, components: list[Component]) -> np.ndarray:
    """Return the height of the tallest object that each bearing ends at or behind, or 0."""
    heights, hit = np.zeros(len(ends)), np.flatnonzero(np.isfinite(ends))
    if not (components and len(hit)):
        return heights
    view = grid.view
    left, top, width, height = np.array([component.box for component in components]).T
    right, bottom = left + width - 1, top + height - 1
    pixels = np.stack([np.r_[left, right, left + width // 2], np.r_[bottom, bottom, top]], 1)
    headings, slopes = (v.reshape(3, -1, 1) for v in view.compute_ray_directions(pixels))
    distances = view.compute_ground_distances(np.minimum(slopes[0], slopes[1]))
    offsets = ends[hit] * grid.directions[hit] - view.nadir
    belongs = np.abs(offsets) > distances - 2 * _OBJECT_MARGIN
    belongs &= (offsets * headings[0].conj()).imag < _OBJECT_MARGIN
    belongs &= (offsets * headings[1].conj()).imag > -_OBJECT_MARGIN
    heights[hit] = np.where(belongs, view.height + slopes[2] * distances, 0).max(0)
    return heights


def _extend_hull(component: Component, image_width: int) -> np.ndarray:
    """Return the convex hull, extended to the box's bottom where the image border clips it.

    A clipped object has its other wheel or foot outside the image.
    """
    left, top, width, height = component.box
    clipped = [column for column in (left, left + width - 1) if column in (0, image_width - 1)]
    if not clipped:
        return component.hull
    contacts = np.array([(column, top + height - 1) for column in clipped], np.int32)
    return cv2.convexHull(np.vstack([component.hull, contacts])).reshape(-1, 2)
