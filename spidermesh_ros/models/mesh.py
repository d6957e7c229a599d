"""3x3 convolutions over feature maps of several strides."""

from collections.abc import Sequence
from itertools import repeat, zip_longest
from typing import NamedTuple

import torch
from torch import Tensor, nn

from spidermesh_ros.models.layers import create_conv, create_conv_bn_relu, resize_like


class MeshInputs(NamedTuple):
    """The input of a mesh: NxCxHxW feature maps, and a tensor that defines the output size."""

    features: list[Tensor]
    like: Tensor  # any tensor with the output's height and width


class Mesh(nn.Conv2d):
    """The meshing of both papers, for feature maps with the channel counts `widths`."""

    def __init__(self, widths: Sequence[int], out_width: int, align_corners: bool) -> None:
        super().__init__(sum(widths), out_width, 3, padding=1, bias=False)
        self.widths = list(widths)
        self.align_corners = align_corners

    def forward(self, parts: MeshInputs) -> Tensor:  # type: ignore[override]
        """Resize every feature map to the output size, concatenate them, and convolve."""
        resized = [resize_like(part, parts.like, self.align_corners) for part in parts.features]
        return super().forward(torch.cat(resized, dim=1))


class LightMesh(nn.Module):
    """A cheaper `Mesh`: pointwise convolutions, a coarse-to-fine sum, and a depthwise filter.

    Each feature map is projected at its own stride. `refined_widths` are the channel counts of the
    coarsest partial sums, each of which is followed by a 3x3 convolution.
    """

    def __init__(
        self,
        widths: Sequence[int],
        out_width: int,
        align_corners: bool,
        refined_widths: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.align_corners = align_corners
        refined_widths = refined_widths[: len(widths) - 1]
        sum_widths = [*refined_widths, *[out_width] * len(widths)]  # from coarse to fine
        mixer_widths = [sum_widths[0], *reversed(sum_widths[: len(widths) - 1])]
        self.mixers = nn.ModuleList(map(create_conv, widths, mixer_widths))
        self.refiners = nn.ModuleList(
            map(create_conv_bn_relu, refined_widths, sum_widths[1:], repeat(3))
        )
        self.filter = create_conv(out_width, out_width, 3, groups=out_width)

    def forward(self, parts: MeshInputs) -> Tensor:
        """Merge `parts.features`: the coarsest map, followed by the others from fine to coarse."""
        total, *others = (mix(part) for mix, part in zip(self.mixers, parts.features, strict=True))
        for part, refine in zip_longest(reversed(others), self.refiners):
            total = resize_like(total, part, self.align_corners) + part
            total = refine(total) if refine else total
        return self.filter(resize_like(total, parts.like, self.align_corners))
