"""Label images (ids, palette indices or class colours) and partial labels."""

import io
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from spidermesh_ros.classes import NO_LABEL, Classes, ClassFile
from spidermesh_ros.errors import UserError, prefix_errors
from spidermesh_ros.media.images import decode_file, read_image
from spidermesh_ros.utils.sampling import sample_evenly

# The stored ids, from 0 to 33, of the 19 classes that Cityscapes evaluates.
CITYSCAPES_IDS = (7, 8, 11, 12, 13, 17, *range(19, 29), 31, 32, 33)
# Annotation tools write ids with this palette, regardless of the class colours.
_VOC_PALETTE = (0, 0, 0, 128, 0, 0, 0, 128, 0, 128, 128, 0)
_MASK_SAMPLE_COUNT = 200


class LabelSets:
    """Allocates partial labels: ids that mean "one of these classes".

    A single class keeps its class id. Sets of classes get ids from 254 downwards.
    """

    def __init__(
        self, class_count: int, known: Mapping[int, Collection[int]] | None = None
    ) -> None:
        self.class_count = class_count
        self.sets = {label: frozenset(classes) for label, classes in (known or {}).items()}

    def get_label(self, classes: Collection[int]) -> int:
        """Return the label for a set of class ids, allocating one if necessary.

        The empty set and the set of all classes carry no information, and give `NO_LABEL`.

        Raises:
            UserError: No id is free for a new partial label.
        """
        members = frozenset(classes)
        if len(members) in (0, self.class_count):
            return NO_LABEL
        if len(members) == 1:
            return min(members)
        label = next((label for label, known in self.sets.items() if known == members), None)
        if label is None:
            label = min(self.sets, default=NO_LABEL) - 1
            if label < self.class_count:
                raise UserError(f"{self.class_count} classes leave no id for a partial label")
            self.sets[label] = members
        return label


class LabelReader:
    """Decodes label images. `ids` maps each valid stored value to a class id or `NO_LABEL`."""

    def __init__(self, classes: Classes, ids: Mapping[int, int]) -> None:
        self.classes = classes
        self._ids = {NO_LABEL: NO_LABEL, **ids}
        self._table = np.array([self._ids.get(value, 0) for value in range(256)], np.uint8)
        self._is_known = np.array([value in self._ids for value in range(256)], np.uint8)

    @classmethod
    def from_classes(cls, classes: Classes) -> "LabelReader":
        """Create a reader for images whose stored values are the class ids."""
        return cls(classes, {index: index for index in range(len(classes))})

    @classmethod
    def from_class_file(cls, file: ClassFile, masks: Sequence[Path]) -> "LabelReader":
        """Create a reader for a dataset with the class list `file` and the label files `masks`.

        With two classes and no `ignore` key, masks that hold only 0 and 255 are binary masks: 255
        is class 1, not the ignore label.
        """
        may_be_binary = len(file.classes) == 2 and "ignore" not in file.model_fields_set
        if may_be_binary and _are_binary_masks(masks):
            return cls(file.classes, {0: 0, 255: 1})
        values = (*range(len(file.classes)), *(file.partial or ()))
        return cls(file.classes, {value: value for value in values} | {file.ignore: NO_LABEL})

    def read_labels(self, path: Path) -> np.ndarray:
        """Read a label file as HxW uint8 ids. A `UserError` for invalid content names `path`."""
        with prefix_errors(path):
            return self.decode_labels(path.read_bytes())

    def decode_labels(self, data: bytes) -> np.ndarray:
        """Decode the bytes of a label file to HxW uint8 ids, or raise `UserError` if invalid."""
        image = decode_file(data, palette_indices=True)
        if image.ndim == 2 and image.dtype == np.uint8:
            with Image.open(io.BytesIO(data)) as opened:
                palette = opened.getpalette() if opened.mode == "P" else None
            if palette and (by_color := self._convert_palette(image, palette)) is not None:
                return by_color
        return self.convert_image(image)

    def _convert_palette(self, indices: np.ndarray, palette: list[int]) -> np.ndarray | None:
        """Map palette indices to class ids by colour, or return None if they are ids already.

        An image editor may reorder the palette.
        """
        if tuple(palette[: len(_VOC_PALETTE)]) == _VOC_PALETTE:
            return None
        by_color: dict[tuple[int, ...], int] = {
            entry.color: index for index, entry in enumerate(self.classes)
        }
        used = np.flatnonzero(np.bincount(indices.ravel())).tolist()
        class_ids = {
            index: by_color.get(tuple(palette[3 * index : 3 * index + 3])) for index in used
        }
        reordered = [
            index for index, class_id in class_ids.items() if class_id not in (None, index)
        ]
        if not reordered or len(by_color) < len(self.classes):
            return None
        if None not in class_ids.values():
            return cv2.LUT(indices, np.array([class_ids.get(i) or 0 for i in range(256)], np.uint8))
        if len(reordered) > 1:
            raise UserError(
                "its palette has class colours in another order, and other colours too; "
                "paint with the class colours only, or save the ids as grey"
            )
        return None

    def convert_image(self, image: np.ndarray) -> np.ndarray:
        """Convert an image of stored ids or class colours to HxW uint8 ids.

        Raises:
            UserError: The dtype is not unsigned, or an id or colour is unknown or ambiguous.
        """
        if image.dtype.kind != "u":
            raise UserError(f"labels must be unsigned integers, not {image.dtype}")
        if image.ndim == 2:
            return self._convert_ids(image)
        return self._convert_colors(image[:, :, :3])

    def _convert_ids(self, image: np.ndarray) -> np.ndarray:
        if image.dtype == np.uint8 and cv2.LUT(image, self._is_known).all():
            return cv2.LUT(image, self._table)
        unknown = [value for value in np.unique(image).tolist() if value not in self._ids]
        if unknown:
            raise UserError(
                f"unknown label id {_format_values(unknown)}; there are {len(self.classes)} classes"
            )
        return cv2.LUT(image.astype(np.uint8, copy=False), self._table)

    def _convert_colors(self, image: np.ndarray) -> np.ndarray:
        image = np.ascontiguousarray(image)
        labels = np.full(image.shape[:2], NO_LABEL, np.uint8)
        for index, entry in enumerate(self.classes):
            mask = cv2.inRange(image, np.array(entry.color), np.array(entry.color)) > 0
            if (labels[mask] != NO_LABEL).any():
                raise UserError(f"two classes share the colour {entry.color}")
            labels[mask] = index
        unmatched = image[labels == NO_LABEL]
        if not len(unmatched):
            return labels
        if (image == image[:, :, :1]).all():  # ids, saved as grey in three channels
            return self._convert_ids(np.ascontiguousarray(image[:, :, 0]))
        colors = [tuple(color) for color in np.unique(unmatched, axis=0).tolist()]
        raise UserError(f"unknown label colour {_format_values(colors)}")


def _are_binary_masks(masks: Sequence[Path]) -> bool:
    values: set[int] = set()
    for path in sample_evenly(masks, _MASK_SAMPLE_COUNT):
        with suppress(UserError):  # reported later, by `read_labels`
            values |= set(np.unique(read_image(path, palette_indices=True)).tolist())
        if not values <= {0, 255}:
            return False
    return 255 in values


def _format_values(values: list) -> str:
    more = f" and {len(values) - 5} more" if len(values) > 5 else ""
    return ", ".join(map(str, values[:5])) + more
