"""Random values for each example of a batch, and conditional effects on the examples."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F


class BatchRandom:
    """Draws from torch's generator on the device of `images`, shaped to broadcast over NCHW."""

    def __init__(self, images: Tensor) -> None:
        self._count, self._device = len(images), images.device
        self._size = images.shape[2], images.shape[3]

    def draw_uniform(self, low: float = 0, high: float = 1, shape: tuple = (1, 1, 1)) -> Tensor:
        """Return values between `low` and `high`, with `shape` for each example."""
        return low + (high - low) * torch.rand(self._count, *shape, device=self._device)

    def draw_normal(self, std: float, shape: tuple = (1, 1, 1)) -> Tensor:
        """Return values with mean 0 and standard deviation `std`, with `shape` for each example."""
        return std * torch.randn(self._count, *shape, device=self._device)

    def draw_log_uniform(self, low: float, high: float) -> Tensor:
        """Return Nx1x1x1 values between `low` and `high`, whose logarithms are uniform."""
        return self.draw_uniform(math.log(low), math.log(high)).exp()

    def draw_bernoulli(self, probability: float) -> Tensor:
        """Return Nx1x1x1 booleans that are True with `probability`."""
        return self.draw_uniform() < probability

    def draw_smooth_noise(self, cell_count: int) -> Tensor:
        """Return Nx1xHxW values from -1 to 1, interpolated from `cell_count` values per side."""
        cells = self.draw_uniform(-1, 1, (1, cell_count, cell_count))
        return F.interpolate(cells, self._size, mode="bilinear")

    def draw_rectangle(self, side: Tensor | float) -> Tensor:
        """Return an Nx1xHxW mask of a rectangle with the fraction `side` of each image side."""
        rows, columns = (
            (axis - self.draw_uniform(-0.5, 0.5) * (1 - side)).abs() < side / 2
            for axis in self.get_coordinates()
        )
        return rows & columns

    def get_coordinates(self) -> tuple[Tensor, Tensor]:
        """Return y (Hx1) and x (W) of the pixel centres, from -0.5 to 0.5."""
        y, x = ((torch.arange(n, device=self._device) + 0.5) / n - 0.5 for n in self._size)
        return y[:, None], x


def apply_where(
    selected: Tensor, effect: Callable[..., Tensor], images: Tensor, *extras: Tensor
) -> Tensor:
    """Return `images`, with `effect(images, *extras)` for the Nx1x1x1 `selected` examples.

    A CPU computes only the selected examples. A GPU or a compiler computes all of them, since a
    data-dependent shape would synchronize the host or break the graph.
    """
    if torch.compiler.is_compiling() or images.device.type != "cpu":
        return torch.where(selected, effect(images, *extras), images)
    indices = selected.flatten().nonzero()[:, 0]
    if not len(indices):
        return images
    return images.index_copy(0, indices, effect(*(each[indices] for each in (images, *extras))))


def apply_randomly(
    probability: float, effect: Callable[[Tensor], Tensor], images: Tensor
) -> Tensor:
    """Apply `effect` to each example of the NCHW `images` with `probability`."""
    if not probability:
        return images
    return apply_where(BatchRandom(images).draw_bernoulli(probability), effect, images)
