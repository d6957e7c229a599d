"""The result of a frame whose images a device has computed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from spidermesh_ros.inference.device.output_stage import CLASS_PROBABILITY, CONFIDENCE, LABELS
from spidermesh_ros.inference.letterbox import Letterbox
from spidermesh_ros.inference.result import Result


@dataclass
class ClassRequest:
    """The ids last passed to `compute_class_probability`, which later frames precompute."""

    class_ids: frozenset[int]


class DeviceResult(Result):
    """Holds `OutputStage`'s planes in pinned memory, and the logits on the device.

    Each image is copied on first access, so that the images a caller retains pin no memory.
    """

    def __init__(
        self,
        planes: np.ndarray,
        logits: Tensor,
        letterbox: Letterbox,
        align_corners: bool,
        class_ids: frozenset[int],
        request: ClassRequest,
    ) -> None:
        """`class_ids` are those of the plane `CLASS_PROBABILITY`."""
        super().__init__([logits], letterbox, align_corners)
        self.has_demand_maps = len(planes) > CLASS_PROBABILITY + 1
        self._planes, self._class_ids, self._request = planes, class_ids, request

    def _get_output_array(self, index: int) -> np.ndarray:
        return self._outputs[index][0].cpu().numpy()

    def _compute_labels(self) -> np.ndarray:
        return self._planes[LABELS].copy()

    def _compute_confidence(self) -> np.ndarray:
        return self._planes[CONFIDENCE].copy()

    def _compute_demand_map(self, index: int) -> np.ndarray:
        return self._planes[CLASS_PROBABILITY + index].copy()

    def _compute_class_probability(self, class_ids: Sequence[int]) -> np.ndarray:
        self._request.class_ids = requested = frozenset(map(int, class_ids))
        if requested == self._class_ids:
            return self._planes[CLASS_PROBABILITY].copy()
        return super()._compute_class_probability(class_ids)
