"""The segmentation result as the geometry takes it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import cv2
import numpy as np


class LabelSource(Protocol):
    """The interface of a `Result`, whose images are computed only when an output reads them."""

    @property
    def labels(self) -> np.ndarray:
        """The HxW uint8 class ids."""

    @property
    def confidence(self) -> np.ndarray:
        """The HxW uint8 probability of each label; 255 is 1.0."""

    @property
    def rgb(self) -> np.ndarray | None:
        """The HxWx3 RGB image, or None."""

    @property
    def thermal(self) -> np.ndarray | None:
        """The HxW registered thermal image in the camera's units, or None."""

    @property
    def unseen(self) -> np.ndarray | None:
        """The HxW bool mask of the robot's body and of pixels outside every view, or None."""

    def compute_class_probability(self, class_ids: Sequence[int]) -> np.ndarray:
        """Return the HxW uint8 summed probability of `class_ids`; 255 is 1.0."""


class Labels(NamedTuple):
    """Labels and confidence from another source than a `Segmenter`. Both are HxW uint8."""

    labels: np.ndarray
    confidence: np.ndarray
    thermal: np.ndarray | None = None
    rgb: np.ndarray | None = None
    unseen: np.ndarray | None = None

    def compute_class_probability(self, class_ids: Sequence[int]) -> np.ndarray:
        """Return a lower bound: the confidence where the label is among `class_ids`, else 0."""
        table = np.zeros(256, np.uint8)
        table[list(class_ids)] = 255
        return cv2.LUT(self.labels, table) & self.confidence
