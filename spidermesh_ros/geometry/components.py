"""Connected components of the pixels of each object category."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import cv2
import numpy as np

from spidermesh_ros.classes import find_class_ids, get_canonical_name, get_superclass_name

_MAX_COMPONENTS = 400  # more are noise, and the cost of matching is quadratic in the count


class Box(NamedTuple):
    """An axis-aligned bounding box, in pixels."""

    left: int
    top: int
    width: int
    height: int

    @property
    def window(self) -> tuple[slice, slice]:
        """The row and column slices of the box."""
        return slice(self.top, self.top + self.height), slice(self.left, self.left + self.width)


class Component(NamedTuple):
    """A connected region of the pixels of one object category."""

    category: str  # "person", "bike" or "car", or another of `object_classes`
    labels: list[int]  # the model's class ids in that category
    box: Box
    mask: np.ndarray  # uint8, of the box's size
    hull: np.ndarray  # the convex hull, as Nx2 (column, row) in the image

    def crop_columns(self, start: int, end: int) -> "Component":
        """Return the largest connected part in the box's columns `start` to `end` (exclusive).

        The other parts belong to adjacent objects, as does a foot that reaches across a cut.
        """
        pixels = self.mask[:, start:end]
        contours, _ = cv2.findContours(pixels, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        contour = max(contours, key=cv2.contourArea)
        inner = Box(*cv2.boundingRect(contour))
        left, top = self.box.left + start, self.box.top
        box = Box(left + inner.left, top + inner.top, inner.width, inner.height)
        hull = cv2.convexHull(contour)[:, 0] + np.array([left, top], np.int32)
        return Component(
            self.category, self.labels, box, _fill_contour(contour, inner, pixels), hull
        )

    def split_columns(self, cuts: list[int]) -> list["Component"]:
        """Return the parts between the ascending columns `cuts`, which are relative to the box."""
        return [self.crop_columns(*span) for span in pairwise([0, *cuts, self.box.width])]


@lru_cache(maxsize=32)
def create_class_table(names: tuple[str, ...], requested: tuple[str, ...]) -> np.ndarray:
    """Return a cached uint8 lookup table of 256 labels that is 1 for the `requested` classes.

    `names` are the model's class names. Synonyms and superclasses match, so "car" selects trucks.
    """
    table = np.zeros(256, np.uint8)
    table[find_class_ids(names, requested)] = 1
    return table


def find_components(
    labels: np.ndarray, names: tuple[str, ...], categories: tuple[str, ...], min_area: float
) -> list[Component]:
    """Find the connected components of each category, keeping the 400 with the largest boxes.

    Args:
        labels: An HxW image of class ids.
        names: The model's class names, indexed by id.
        categories: The object categories to find.
        min_area: The minimum area of a component, in pixels.
    """
    components = []
    for category, ids in _group_class_ids(names, categories).items():
        mask = labels == ids[0]
        for index in ids[1:]:
            mask |= labels == index
        pixels = mask.view(np.uint8)
        if mask.any():
            top, bottom = np.flatnonzero(mask.any(1))[[0, -1]].tolist()
            contours, _ = cv2.findContours(
                pixels[top : bottom + 1],
                cv2.RETR_EXTERNAL,
                cv2.CHAIN_APPROX_SIMPLE,
                offset=(0, top),
            )
            components += _create_components(category, ids, contours, pixels, min_area)
    if len(components) > _MAX_COMPONENTS:
        return sorted(components, key=lambda component: -component.mask.size)[:_MAX_COMPONENTS]
    return components


@lru_cache(maxsize=8)
def _group_class_ids(names: tuple[str, ...], categories: tuple[str, ...]) -> dict[str, list[int]]:
    requested = set(map(get_canonical_name, categories))
    ids: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        # A truck belongs to the category "car" unless "truck" is requested too.
        canonical = get_canonical_name(name)
        category = canonical if canonical in requested else get_superclass_name(name)
        if category in requested:
            ids.setdefault(category, []).append(index)
    return ids


def remove_small_components(mask: np.ndarray, min_area: float) -> None:
    """Set the components of the uint8 `mask` below `min_area` pixels to 0, in place."""
    contours = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]
    # The contour of a hole has the opposite orientation, so the signed area excludes it.
    small = [c for c in contours if _is_small(c, min_area) and cv2.contourArea(c, True) <= 0]
    cv2.fillPoly(mask, small, (0,))


def _is_small(contour: np.ndarray, min_area: float) -> bool:
    # A contour passes through pixel centres, so its area omits half of each boundary pixel.
    inner = cv2.contourArea(contour)
    return inner < min_area and inner + cv2.arcLength(contour, True) / 2 + 1 < min_area


def _create_components(
    category: str,
    ids: list[int],
    contours: Sequence[np.ndarray],
    pixels: np.ndarray,
    min_area: float,
) -> list[Component]:
    """Return a component for each outer contour of `pixels` that has at least `min_area`."""
    boxes = [Box(*cv2.boundingRect(contour)) for contour in contours]
    kept = [index for index, contour in enumerate(contours) if not _is_small(contour, min_area)]
    is_shared = [True] * len(kept)
    if len(boxes) <= _MAX_COMPONENTS:
        left, top, width, height = np.array(boxes, np.int32).T
        right, bottom, rows = left + width, top + height, np.array(kept, int)[:, None]
        overlaps = (left < right[rows]) & (right > left[rows])
        is_shared = ((overlaps & (top < bottom[rows]) & (bottom > top[rows])).sum(1) > 1).tolist()
    components = []
    for index, has_neighbour in zip(kept, is_shared, strict=True):
        contour, box = contours[index], boxes[index]
        # Rasterizing the contour is the costliest step, and a box without neighbours needs none.
        mask = _fill_contour(contour, box, pixels) if has_neighbour else pixels[box.window].copy()
        components.append(Component(category, ids, box, mask, cv2.convexHull(contour)[:, 0]))
    return components


def _fill_contour(contour: np.ndarray, box: Box, pixels: np.ndarray) -> np.ndarray:
    mask = np.zeros((box.height, box.width), np.uint8)
    cv2.fillPoly(mask, [contour], (1,), offset=(-box.left, -box.top))
    mask &= pixels[box.window]
    return mask
