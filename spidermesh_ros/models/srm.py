"""SpiderMesh's decoder: spatial-aware recursive meshing (SRM)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from spidermesh_ros.models.layers import (
    SpatialGate,
    append_bn_relu,
    create_conv,
    create_conv3x3,
    create_conv_bn_relu,
    pool_channels,
    resize_like,
)
from spidermesh_ros.models.mesh import LightMesh, Mesh, MeshInputs


@dataclass(frozen=True)
class SRMShape:
    """The channel counts and layer types of an SRM. The defaults are the paper's."""

    context_width: int = 256
    skip_widths: tuple[int, int, int] = (16, 32, 64)  # at strides 4, 8 and 16
    output_width: int = 256
    # Separable convolutions, and channels that are pooled or mixed before each resize.
    light: bool = False
    align_corners: bool = True
    refined_widths: tuple[int, ...] = ()  # of a light mesh, at strides 16 and 8


def _create_bn_leaky_relu(channels: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(channels), nn.LeakyReLU(inplace=True)]


class ASPP(nn.Module):
    """Atrous spatial pyramid pooling, with the dilations 2, 4 and 8 and global pooling."""

    def __init__(self, in_width: int, width: int, separable: bool) -> None:
        super().__init__()
        dilated = [create_conv3x3(in_width, width, dilation, separable) for dilation in (2, 4, 8)]
        self.branches = nn.ModuleList([create_conv(in_width, width), *dilated])
        self.mix = nn.Sequential(*_create_bn_leaky_relu(4 * width), create_conv(4 * width, width))
        self.pooled = nn.Sequential(
            create_conv(in_width, width), *_create_bn_leaky_relu(width), create_conv(width, width)
        )
        self.finish = nn.Sequential(*_create_bn_leaky_relu(width))

    def forward(self, x: Tensor) -> Tensor:
        """Return the sum of the local and the global context of the NxCxHxW features `x`."""
        local = self.mix(torch.cat([branch(x) for branch in self.branches], dim=1))
        return self.finish(local + self.pooled(x.mean((2, 3), keepdim=True)))


class SRM(nn.Module):
    """The decoder. With empty `skip_channels`, it consists of the ASPP and the output layers."""

    def __init__(self, in_width: int, skip_channels: Sequence[int], shape: SRMShape) -> None:
        super().__init__()
        self.align_corners = shape.align_corners
        self.light = shape.light
        widths = shape.skip_widths[: len(skip_channels)]
        self.aspp = ASPP(in_width, shape.context_width, shape.light)
        self.reducers = nn.ModuleList(map(create_conv_bn_relu, skip_channels, widths))
        self.gates = nn.ModuleList(SpatialGate() for _ in widths)
        mesh_widths, width = (shape.context_width, *widths), shape.output_width
        mesh = partial(LightMesh, refined_widths=shape.refined_widths) if shape.light else Mesh
        self.output = nn.Sequential(
            append_bn_relu(mesh(mesh_widths, width, shape.align_corners), width),
            append_bn_relu(create_conv3x3(width, width, separable=shape.light), width),
        )

    def forward(self, deepest: Tensor, skips: Sequence[Tensor]) -> Tensor:
        """Decode `deepest` to stride 4, with the features `skips` at strides 4, 8 and 16."""
        context = gate_input = self.aspp(deepest)
        gated: list[Tensor] = []
        for level in reversed(range(len(self.gates))):
            # The recursion feeds only the gates; the output reads each feature map at its stride.
            gate_input = torch.cat([gate_input, *gated[:1]], dim=1)
            gate_input = pool_channels(gate_input) if self.light else gate_input
            gate_input = resize_like(gate_input, skips[level], self.align_corners)
            gated.insert(0, self.reducers[level](skips[level]) * self.gates[level](gate_input))
        return self.output(MeshInputs([context, *gated], skips[0]))
