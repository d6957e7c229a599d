"""Upsampling of a network's coarse maps to the camera's size, without full-size logits."""

from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import cv2
import numpy as np

from spidermesh_ros.inference.letterbox import Letterbox

# The approximate number of values per chunk, which fits the CPU cache and bounds memory use.
_CHUNK_SIZE = 150_000
_MAX_CACHED_PIXELS = 400_000  # up to this image area, border logits are cached for the confidence
MIN_ODDS = 1e-30  # keeps a logarithm finite
_STEPS_PER_LOGIT = 20  # 256 steps then cover every log-odds whose probability is not 0 or 255
_SIGMOID_TABLE = np.rint(255 / (1 + np.exp((128 - np.arange(256)) / _STEPS_PER_LOGIT))).astype("u1")


class _AxisSampling(NamedTuple):
    """Bilinear sampling along one axis. A span is a run of pixels between the same two cells."""

    before: np.ndarray  # the index of each span's first cell
    after: np.ndarray  # the index of each span's second cell
    span: np.ndarray  # the span index of each pixel
    weight: np.ndarray  # each pixel's interpolation weight for the second cell
    pixels: np.ndarray  # indices, longest span x spans; a shorter span repeats its last pixel
    start: float  # the first pixel's position, in cells
    step: float  # cells per pixel


def compute_cell_positions(
    letterbox: Letterbox, axis: int, cells: int, align_corners: bool
) -> np.ndarray:
    """Return each source pixel's coordinate along `axis` in a map of `cells` over the canvas."""
    pixels, content = letterbox.source[axis], letterbox.content[axis]
    on_content = np.clip((np.arange(pixels) + 0.5) * content / pixels - 0.5, 0, content - 1)
    on_canvas, canvas = on_content + letterbox.window[axis].start, letterbox.canvas[axis]
    if align_corners:
        return on_canvas * (cells - 1) / (canvas - 1)
    return (on_canvas + 0.5) * cells / canvas - 0.5


@lru_cache(maxsize=32)
def _compute_sampling(
    letterbox: Letterbox, axis: int, cells: int, align_corners: bool
) -> _AxisSampling:
    position = compute_cell_positions(letterbox, axis, cells, align_corners)
    cell = np.floor(position).astype(np.intp)
    before, first, span, length = np.unique(cell, True, True, True)
    return _AxisSampling(
        before.clip(0, cells - 1),
        (before + 1).clip(0, cells - 1),
        span,
        (position - cell).astype(np.float32),
        first + np.minimum(np.arange(length.max())[:, None], length - 1),
        position[0],
        (position[-1] - position[0]) / max(1, len(position) - 1),
    )


def _interpolate_linearly(before: np.ndarray, after: np.ndarray, weight: np.ndarray) -> np.ndarray:
    result = (after - before) * weight
    result += before
    return result


def _find_top_class(shifted: np.ndarray) -> np.ndarray:
    """Return `argmax(0)` of logits that are `shifted` to a maximum of 0, several times as fast."""
    ranks = np.arange(len(shifted), dtype=np.uint8)[::-1].reshape(-1, *[1] * (shifted.ndim - 1))
    return len(shifted) - 1 - ((shifted == 0).view(np.uint8) * ranks).max(0)


class Upsampler:
    """Samples CxHxW `maps` bilinearly at each source pixel, which also inverts the `letterbox`.

    A tile is the area between four adjacent cells. If one class has the highest logit at all four,
    it has throughout the tile, so only tiles on a class border are interpolated for every class.
    """

    def __init__(self, maps: np.ndarray, letterbox: Letterbox, align_corners: bool) -> None:
        self._maps = maps
        self._cached_borders: list[tuple[np.ndarray, np.ndarray]] | None = None
        self._rows = _compute_sampling(letterbox, 0, maps.shape[1], align_corners)
        self._columns = _compute_sampling(letterbox, 1, maps.shape[2], align_corners)

    def argmax(self) -> np.ndarray:
        """Return the index of the highest logit at each source pixel, as HxW uint8."""
        labels = self._corner_labels[0].take(self._columns.span, 1).take(self._rows.span, 0)
        tiles = self._border_tiles
        if labels.size <= _MAX_CACHED_PIXELS:
            self._cached_borders = list(self._compute_borders(tiles))
        else:
            tiles = self._label_two_class_tiles(labels, tiles)
        for pixels, logits in self._cached_borders or self._compute_borders(tiles):
            labels.ravel()[pixels] = _find_top_class(logits)
        return labels

    def compute_top_probability(self) -> np.ndarray:
        """Return the highest softmax probability at each source pixel, as HxW uint8 (255 is 1.0).

        Outside border tiles, the top class's log-odds are interpolated.
        This is exact for 2 classes.
        """
        odds, cells = np.exp(self._shifted_logits), self._cell_labels.size
        top_indices = self._cell_labels.ravel().astype(np.intp) * cells + np.arange(cells)
        odds.ravel()[top_indices] = MIN_ODDS
        total = self._resize_map(np.log(odds.sum(0)))
        np.exp(total, out=total)
        total += 1
        for pixels, logits in self._cached_borders or self._compute_borders(self._border_tiles):
            total.ravel()[pixels] = np.exp(logits).sum(0)
        return cv2.convertScaleAbs(np.reciprocal(total, out=total), alpha=255)

    def compute_summed_probability(self, class_ids: Sequence[int]) -> np.ndarray:
        """Return the summed softmax probability of `class_ids`, as HxW uint8 (255 is 1.0).

        The log-odds of these classes against the others are interpolated, and then quantized,
        which changes the result by at most 2 levels.
        """
        is_selected = [index in class_ids for index in range(len(self._maps))]
        weights = np.array([is_selected, np.logical_not(is_selected)], np.float32)
        odds = np.exp(self._shifted_logits).reshape(len(self._maps), -1)
        selected, others = np.log(weights @ odds + MIN_ODDS).reshape(2, *self._maps.shape[1:])
        steps = self._resize_map((selected - others) * _STEPS_PER_LOGIT)
        return cv2.LUT(cv2.addWeighted(steps, 1, steps, 0, 128, dtype=cv2.CV_8U), _SIGMOID_TABLE)

    def upsample_unit_map(self) -> np.ndarray:
        """Upsample the first map, whose values are in [0, 1], to HxW uint8 (255 is 1.0)."""
        return cv2.convertScaleAbs(self._resize_map(self._maps[0]), alpha=255)

    @cached_property
    def _shifted_logits(self) -> np.ndarray:
        return np.subtract(self._maps, self._maps.max(0), order="C")

    @cached_property
    def _cell_labels(self) -> np.ndarray:
        return _find_top_class(self._shifted_logits)

    @cached_property
    def _corner_labels(self) -> np.ndarray:
        rows = [self._cell_labels.take(cells, 0) for cells in self._rows[:2]]
        return np.stack([row.take(cells, 1) for row in rows for cells in self._columns[:2]])

    def _resize_map(self, cells: np.ndarray) -> np.ndarray:
        rows, columns = self._rows, self._columns
        matrix = np.array([[columns.step, 0, columns.start], [0, rows.step, rows.start]])
        size, flags = (len(columns.span), len(rows.span)), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(cells, matrix, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)

    @cached_property
    def _border_tiles(self) -> np.ndarray:
        return np.flatnonzero((self._corner_labels[1:] != self._corner_labels[0]).any(0))

    def _label_two_class_tiles(self, labels: np.ndarray, tiles: np.ndarray) -> np.ndarray:
        """Write the `labels` of the `tiles` in which only two classes can win; return the rest."""
        corners, winners = self._get_corners(tiles), self._corner_labels.reshape(4, -1)[:, tiles]
        pair = np.stack([winners.min(0), winners.max(0)])
        first, second = (corners[:, ids, np.arange(len(tiles))][:, None] for ids in pair)
        # A class that is below either logit or their mean at all corners is so within the tile.
        bounds = first, second, (first + second) / 2
        is_beaten = np.logical_or.reduce([(corners < bound).all(0) for bound in bounds])
        is_pair = np.count_nonzero(~is_beaten, 0) == 2
        margins = (second - first)[:, :, is_pair]
        low, high = pair[:, is_pair]
        for chunk, pixels, margin in self._interpolate_tiles(tiles[is_pair], margins):
            labels.ravel()[pixels] = low[chunk] + (margin[0] > 0) * (high - low)[chunk]
        return tiles[~is_pair]

    def _compute_borders(self, tiles: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield chunks of `tiles` as flat pixel indices and logits minus their maximum."""
        for _, pixels, logits in self._interpolate_tiles(tiles, self._get_corners(tiles)):
            logits -= logits.max(0)
            yield pixels, logits

    def _get_corners(self, tiles: np.ndarray) -> np.ndarray:
        """Return the maps at the corners of `tiles`, as 4 x maps x tiles."""
        row, column = np.divmod(tiles, len(self._columns.before))
        cells, width = self._maps.reshape(len(self._maps), -1), self._maps.shape[2]
        indices = (y[row] * width + x[column] for y in self._rows[:2] for x in self._columns[:2])
        return np.stack([cells.take(index, 1) for index in indices])

    def _interpolate_tiles(
        self, tiles: np.ndarray, corners: np.ndarray
    ) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Yield each chunk of `tiles`, its flat pixel indices, and `corners` interpolated there.

        The indices have the shape rows x columns x tiles; the values have a leading axis of maps.
        """
        rows, columns = self._rows, self._columns
        step = max(1, _CHUNK_SIZE // (corners.shape[1] * len(rows.pixels) * len(columns.pixels)))
        for start in range(0, len(tiles), step):
            chunk = slice(start, start + step)
            row, column = np.divmod(tiles[chunk], len(columns.before))
            y, x = rows.pixels.take(row, 1)[:, None], columns.pixels.take(column, 1)
            left, right = (corners[side::2, :, None, None, chunk] for side in (0, 1))
            top, bottom = _interpolate_linearly(left, right, columns.weight[x])
            yield (
                chunk,
                y * len(columns.span) + x,
                _interpolate_linearly(top, bottom, rows.weight[y]),
            )
