"""The lazily computed outputs that a `Segmenter` returns for one frame."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import cv2
import numpy as np

from spidermesh_ros.classes import NO_LABEL
from spidermesh_ros.inference.letterbox import Letterbox
from spidermesh_ros.inference.postprocess import Upsampler
from spidermesh_ros.inference.preprocess import RawFrame


class Result:
    """HxW uint8 images at the camera's size. In all except `labels`, 255 represents 1.0.

    Each image is computed on first access, and remains valid after later frames.
    """

    frame: RawFrame | None = None  # the input images
    unseen: np.ndarray | None = None  # HxW bool: outside every live camera's view, or the robot

    def __init__(self, outputs: Sequence[Any], letterbox: Letterbox, align_corners: bool) -> None:
        """Wrap the 1xCxHxW `outputs`: the logits, then any demand maps, each at any stride."""
        self._outputs = outputs
        self._letterbox = letterbox
        # Continuous maps have no detail beyond the network's input size, so they are computed at
        # that size and resized last.
        self._content_box = letterbox.without_upsampling
        self._align_corners = align_corners
        self.has_demand_maps = len(outputs) > 1

    @cached_property
    def rgb(self) -> np.ndarray | None:
        """The RGB input image, or None."""
        return self.frame.rgb if self.frame else None

    @cached_property
    def thermal(self) -> np.ndarray | None:
        """The registered thermal image in the camera's units, or None."""
        return self.frame.registered_thermal if self.frame else None

    @cached_property
    def labels(self) -> np.ndarray:
        """The class id of each pixel, or `NO_LABEL` where `unseen` is True."""
        return self._mask_out_of_view_pixels(self._compute_labels(), NO_LABEL)

    @cached_property
    def confidence(self) -> np.ndarray:
        """The highest softmax probability, or 0 where `unseen` is True."""
        return self._mask_out_of_view_pixels(self._compute_confidence(), 0)

    @cached_property
    def demand_rgb(self) -> np.ndarray | None:
        """The weight of thermal features in the RGB branch. None for a network without DTM."""
        return self._compute_demand_map(1) if self.has_demand_maps else None

    @cached_property
    def demand_thermal(self) -> np.ndarray | None:
        """The weight of RGB features in the thermal branch. None for a network without DTM."""
        return self._compute_demand_map(2) if self.has_demand_maps else None

    def compute_class_probability(self, class_ids: Sequence[int]) -> np.ndarray:
        """Return the summed softmax probability of `class_ids`, or 0 where `unseen` is True."""
        return self._mask_out_of_view_pixels(self._compute_class_probability(class_ids), 0)

    def get_network_logits(self) -> np.ndarray:
        """Return the CxHxW logits of the padded network input, at the back end's stride."""
        return self._get_output_array(0)

    def _get_output_array(self, index: int) -> np.ndarray:
        return self._outputs[index][0]

    def _compute_labels(self) -> np.ndarray:
        return self._logits.argmax()

    def _compute_confidence(self) -> np.ndarray:
        return self._resize_to_source(self._content_logits.compute_top_probability())

    def _compute_class_probability(self, class_ids: Sequence[int]) -> np.ndarray:
        return self._resize_to_source(self._content_logits.compute_summed_probability(class_ids))

    @cached_property
    def _content_logits(self) -> Upsampler:
        return self._logits if self._content_box == self._letterbox else self._create_upsampler(0)

    @cached_property
    def _logits(self) -> Upsampler:
        return Upsampler(self._get_output_array(0), self._letterbox, self._align_corners)

    def _create_upsampler(self, index: int) -> Upsampler:
        return Upsampler(self._get_output_array(index), self._content_box, self._align_corners)

    def _compute_demand_map(self, index: int) -> np.ndarray:
        return self._resize_to_source(self._create_upsampler(index).upsample_unit_map())

    def _resize_to_source(self, image: np.ndarray) -> np.ndarray:
        if image.shape == self._letterbox.source:
            return image
        return cv2.resize(image, self._letterbox.source[::-1], interpolation=cv2.INTER_LINEAR)

    def _mask_out_of_view_pixels(self, image: np.ndarray, fill_value: int) -> np.ndarray:
        if self.unseen is not None:
            np.copyto(image, np.uint8(fill_value), where=self.unseen)
        return image
