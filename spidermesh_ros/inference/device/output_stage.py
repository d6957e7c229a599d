"""The device's equivalent of `inference/postprocess.py`: coarse maps to full-size uint8 images."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from spidermesh_ros.inference.device.sampling import create_sampling_grid, sample_maps
from spidermesh_ros.inference.letterbox import Letterbox
from spidermesh_ros.inference.postprocess import MIN_ODDS, compute_cell_positions

# The planes of the output. The two demand maps follow, if the network has them.
LABELS, CONFIDENCE, CLASS_PROBABILITY = range(3)


class OutputStage(nn.Module):
    """Computes all images of a `Result` for one `letterbox`, with `Upsampler`'s approximations."""

    label_grid: Tensor
    logit_grid: Tensor
    demand_grid: Tensor
    tile_indices: Tensor

    def __init__(
        self, letterbox: Letterbox, shapes: Sequence[Sequence[int]], align_corners: bool
    ) -> None:
        """`shapes` are those of the 1xCxHxW logits and of any demand maps."""
        super().__init__()
        content_box, logit_size = letterbox.without_upsampling, tuple(shapes[0][2:])
        self._source, self._is_resized = letterbox.source, content_box != letterbox

        def compute_positions(box: Letterbox, size: tuple[int, ...]) -> list[np.ndarray]:
            return [compute_cell_positions(box, axis, size[axis], align_corners) for axis in (0, 1)]

        for name, box, size in (
            ("label_grid", letterbox, logit_size),
            ("logit_grid", content_box, logit_size),
            ("demand_grid", content_box, tuple(shapes[-1][2:])),
        ):
            pixels = np.dstack(np.meshgrid(*compute_positions(box, size)[::-1]))
            self.register_buffer(name, create_sampling_grid(pixels, size))
        # Tile (0, 0) lies before the first cell, so each axis has one more tile than cells.
        rows, columns = (np.floor(each) + 1 for each in compute_positions(content_box, logit_size))
        tiles = rows[:, None] * (logit_size[1] + 1) + columns
        self.register_buffer("tile_indices", torch.tensor(tiles).long())

    def forward(self, outputs: Sequence[Tensor], class_groups: Tensor) -> Tensor:
        """Return the flattened uint8 planes, followed by a byte that is 1 if the logits are finite.

        Args:
            outputs: The float32 logits and any demand maps.
            class_groups: 2xCx1x1 weights: 1 for the classes of `CLASS_PROBABILITY`, then the rest.
        """
        logits, *demands = outputs
        fine_logits = sample_maps(logits, self.label_grid)
        fine_top, labels = fine_logits.max(1, keepdim=True)
        if self._is_resized:
            fine_logits = sample_maps(logits, self.logit_grid)
            fine_top = fine_logits.amax(1, keepdim=True)
        exact_confidence = (fine_logits - fine_top).exp().sum(1, keepdim=True).reciprocal()

        top, cell_labels = logits.max(1, keepdim=True)
        odds = (logits - top).exp()
        selected, others = ((odds * class_groups).sum(1, keepdim=True) + MIN_ODDS).log().split(1)
        runners_up = odds.scatter(1, cell_labels, MIN_ODDS).sum(1, keepdim=True).log()
        log_odds = torch.cat([-runners_up, selected - others], dim=1)
        confidence, probability = sample_maps(log_odds, self.logit_grid).sigmoid().split(1, dim=1)
        is_border = _find_border_tiles(cell_labels).take(self.tile_indices)
        maps = [exact_confidence.where(is_border, confidence), probability]
        if demands:
            maps.append(sample_maps(torch.cat(demands, dim=1), self.demand_grid))
        levels = torch.cat(maps, dim=1) * 255 + 0.5
        if self._is_resized:
            levels = F.interpolate(levels, self._source, mode="bilinear")
        is_finite = (logits.abs() < math.inf).all()
        return torch.cat([each.byte().flatten() for each in (labels, levels, is_finite)])


def _find_border_tiles(cell_labels: Tensor) -> Tensor:
    """Return whether the labels at the four corners of each tile differ."""
    labels = cell_labels.float()
    highest, negated_lowest = (F.max_pool2d(each, 2, 1, padding=1) for each in (labels, -labels))
    return highest + negated_lowest > 0
