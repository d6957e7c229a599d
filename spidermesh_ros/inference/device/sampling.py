"""Bilinear sampling at fixed pixel coordinates: the torch equivalent of `cv2.remap`."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F


def create_sampling_grid(pixels: np.ndarray, size: tuple[int, ...]) -> Tensor:
    """Convert HxWx2 (x, y) coordinates in maps of `size` (height, width) for `sample_maps`."""
    extent = np.array(size[::-1])
    return torch.from_numpy(((2 * pixels + 1) / extent - 1).astype(np.float32))[None]


def sample_maps(maps: Tensor, grid: Tensor, padding: str = "border") -> Tensor:
    """Sample the float32 1xCxHxW `maps` at `grid`, with "border" or "zeros" as `padding`."""
    return F.grid_sample(maps, grid, padding_mode=padding, align_corners=False)
