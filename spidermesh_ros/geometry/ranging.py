"""Clustering by range, which assigns the measured points in a component to objects."""

from typing import NamedTuple

import cv2
import numpy as np

from spidermesh_ros.geometry.components import Component

# The range gap that separates two objects: metres, plus a fraction of the range.
_GAP, _GAP_FRACTION = 0.5, 0.02
_MIN_WIDTH = 0.2  # metres; a narrower strip is background along a component's edge
_MIN_POINTS = 3
_BIN_ANGLE = 0.008  # radians; the width of a column in the range profile


class RangeSamples(NamedTuple):
    """The lidar or depth image points that are visible to the camera."""

    columns: np.ndarray
    rows: np.ndarray
    ranges: np.ndarray  # from the camera, in metres

    def select_points(self, indices: np.ndarray) -> "RangeSamples":
        """Return the samples at `indices`."""
        return RangeSamples(*(values.take(indices) for values in self))

    def sample_image(self, image: np.ndarray) -> np.ndarray:
        """Return the value of the HxW `image` at each sample's pixel."""
        return image.take(self.rows * image.shape[1] + self.columns)


class RangeCluster(NamedTuple):
    """The samples of one object within a component."""

    start: int  # its column range within the component's box; `end` is exclusive
    end: int
    members: np.ndarray  # indices of its samples

    @property
    def is_measured(self) -> bool:
        """Whether the cluster has enough points to provide a range."""
        return len(self.members) >= _MIN_POINTS


def find_samples_in_component(component: Component, samples: RangeSamples) -> np.ndarray:
    """Return the indices of the `samples` whose pixels are in the mask of `component`."""
    left, top, width, height = component.box
    in_box = np.flatnonzero((samples.columns >= left) & (samples.columns < left + width))
    in_box = in_box[(samples.rows[in_box] >= top) & (samples.rows[in_box] < top + height)]
    return in_box[component.mask[samples.rows[in_box] - top, samples.columns[in_box] - left] > 0]


def split_by_range(
    component: Component, samples: RangeSamples, inside: np.ndarray, focal: float
) -> list[RangeCluster]:
    """Split a component into one cluster per object.

    Each column is assigned to the range group of most of its points, and a wide enough run of
    columns is an object. This separates two adjacent people, and excludes the wall that is visible
    around and between their legs.

    Args:
        component: The connected component.
        samples: The range samples.
        inside: The indices of the samples in the component. If empty, so is the result.
        focal: The focal length, in pixels.
    """
    if not len(inside):
        return []
    width = component.box.width
    ranges = samples.ranges[inside]
    groups = _group_ranges(ranges)
    if groups.min() == groups.max():
        return [RangeCluster(0, width, inside)]
    min_width = _MIN_WIDTH * focal / float(np.sort(ranges)[len(ranges) // 2])
    columns = samples.columns[inside] - component.box.left
    assigned = _assign_columns(columns, groups, width, min_width)
    main = int(np.bincount(assigned).argmax())
    starts = np.flatnonzero(np.diff(assigned, prepend=-1))
    spans: dict[int, tuple[int, int]] = {}
    for start, end in zip(starts.tolist(), [*starts[1:].tolist(), width], strict=True):
        group = int(assigned[start])
        if group == main or end - start >= min_width:
            spans[group] = (spans.get(group, (start, end))[0], end)
    clusters = [RangeCluster(*span, inside[groups == group]) for group, span in spans.items()]
    clusters = [cluster for cluster in clusters if cluster.is_measured]
    return clusters if len(clusters) > 1 else [RangeCluster(0, width, inside[groups == main])]


def find_range_steps(
    component: Component, samples: RangeSamples, inside: np.ndarray, focal: float
) -> list[int]:
    """Return the columns, relative to the box, at which the median range is discontinuous.

    This separates objects whose ranges overlap, such as a car and the long truck beside it. The
    arguments are those of `split_by_range`.
    """
    ranges = samples.ranges[inside]
    if len(ranges) < 2 * _MIN_POINTS or np.ptp(ranges) < _GAP:
        return []
    bin_width = max(round(_BIN_ANGLE * focal), 1)
    bins = (samples.columns[inside] - component.box.left) // bin_width
    counts = np.bincount(bins)
    occupied = np.flatnonzero(counts)
    offsets = bins * (float(ranges.max()) + 1)  # one sort then orders by bin and by range
    medians = ranges[(ranges + offsets).argsort()[(counts.cumsum() - (counts + 1) // 2)[occupied]]]
    medians = cv2.medianBlur(medians.astype(np.float32)[None], 3)[0]
    nearer = np.minimum(medians[:-1], medians[1:])
    steps = np.flatnonzero(np.abs(np.diff(medians)) > 2 * (_GAP + _GAP_FRACTION * nearer))
    columns = ((occupied[steps] + occupied[steps + 1] + 1) * bin_width // 2).tolist()
    cuts = [0]
    for column, distance in zip(columns, nearer[steps].tolist(), strict=True):
        if min(column - cuts[-1], component.box.width - column) * distance >= _MIN_WIDTH * focal:
            cuts.append(column)
    return cuts[1:]


def _group_ranges(ranges: np.ndarray) -> np.ndarray:
    # Use only about 50 quantiles, so that sparse outliers cannot bridge a gap.
    quantiles = np.sort(ranges)[:: len(ranges) // 50 + 1]
    gaps = _GAP + _GAP_FRACTION * quantiles
    breaks = np.diff(quantiles) > gaps[:-1]
    lows = (quantiles - gaps / 2)[np.append(True, breaks)]
    highs = (quantiles + gaps / 2)[np.append(breaks, True)]
    edges = np.maximum.accumulate(np.stack([lows, highs], 1).ravel())
    return np.searchsorted(edges, ranges)  # the points in a gap form a separate group


def _assign_columns(
    columns: np.ndarray, groups: np.ndarray, width: int, min_width: float
) -> np.ndarray:
    count = int(groups.max()) + 1
    votes = np.bincount(groups * width + columns, minlength=count * width).reshape(count, width)
    window = (min(int(min_width / 2), width) | 1, 1)
    nearby = cv2.boxFilter(votes.astype(np.float32), -1, window, normalize=False)
    voted = np.flatnonzero(nearby.any(0))
    nearest = np.searchsorted((voted[:-1] + voted[1:]) / 2, np.arange(width))
    return nearby.argmax(0)[voted[nearest]]
