"""Graph rewrites that preserve the results of a network and reduce its inference cost."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.fusion import fuse_conv_bn_weights

from spidermesh_ros.models.custom import CustomNetwork
from spidermesh_ros.models.layers import ChannelGate, resize_like
from spidermesh_ros.models.mesh import Mesh, MeshInputs
from spidermesh_ros.models.network import Network


def create_resize_matrix(cells: int, pixels: int, align_corners: bool) -> Tensor:
    """Return the `cells` x `pixels` matrix of linear interpolation weights."""
    cell_by_cell = torch.eye(cells)[None]
    return F.interpolate(cell_by_cell, pixels, mode="linear", align_corners=align_corners)[0]


class MeanOfGates(nn.Module):
    """Computes one camera's demand map, resizing by matrix products, which is faster."""

    def __init__(self, sizes: Sequence[torch.Size], align_corners: bool) -> None:
        super().__init__()
        height, width = sizes[0]
        self.columns = nn.ParameterList(
            create_resize_matrix(s[1], width, align_corners) for s in sizes[1:]
        )
        rows = [create_resize_matrix(size[0], height, align_corners).T for size in sizes[1:]]
        self.rows = nn.Parameter(torch.cat(rows, dim=1))

    def forward(self, gates: Sequence[Tensor]) -> Tensor:
        wide = [gate @ columns for gate, columns in zip(gates[1:], self.columns, strict=True)]
        return (gates[0] + self.rows @ torch.cat(wide, dim=2)) / len(gates)


# The products and their copies are less efficient than a convolution, so they must save this much.
_MAX_COST_RATIO = 0.7


class CoarseMesh(nn.Module):
    """A `Mesh` that mixes channels before it resizes.

    Resizing, and shifting by one tap, are both linear and act on each channel separately. So each
    of the nine taps can mix channels on the coarse grid, which has 4 to 16 times fewer pixels, and
    two matrix products then resize, shift and sum the nine results.
    """

    def __init__(self, mesh: Mesh, sizes: Sequence[torch.Size]) -> None:
        """`sizes` are those of the parts, and last that of the output."""
        super().__init__()
        *part_sizes, size = sizes
        channels = torch.arange(mesh.in_channels).split(mesh.widths)
        self.align_corners = mesh.align_corners
        self.groups: list[list[int]] = []
        self.taps = nn.ModuleList()
        self.direct_parts: list[int] = []
        for coarse in dict.fromkeys(part_sizes):
            group = [index for index, part in enumerate(part_sizes) if part == coarse]
            inputs = torch.cat([channels[index] for index in group])
            if _compute_cost_ratio(len(inputs), coarse, size) < _MAX_COST_RATIO:
                self.groups.append(group)
                self.taps.append(
                    _Taps(_slice_input_channels(mesh, inputs), coarse, size, mesh.align_corners)
                )
            else:
                self.direct_parts += group
        direct = [channels[index] for index in self.direct_parts]
        self.direct = _slice_input_channels(mesh, torch.cat(direct)) if direct else None
        zeros = nn.Parameter(mesh.weight.new_zeros(len(mesh.weight)))
        self.bias = zeros if mesh.bias is None else mesh.bias
        if self.direct:
            self.direct.bias = self.bias

    def forward(self, parts: MeshInputs) -> Tensor:
        terms = [
            taps(_concatenate_channels([parts.features[index] for index in group]))
            for group, taps in zip(self.groups, self.taps, strict=True)
        ]
        if self.direct is None:
            return sum(terms, self.bias[:, None, None])
        resized = [
            resize_like(parts.features[i], parts.like, self.align_corners)
            for i in self.direct_parts
        ]
        return sum(terms, self.direct(_concatenate_channels(resized)))


def _slice_input_channels(mesh: Mesh, channels: Tensor) -> nn.Conv2d:
    """Return the convolution of only the input `channels` of `mesh`, without the bias."""
    part = nn.Conv2d(len(channels), mesh.out_channels, 3, padding=1, bias=False, device="meta")
    part.weight = nn.Parameter(mesh.weight.data[:, channels])
    if hasattr(mesh, "activations"):
        part.register_buffer("activations", mesh.get_buffer("activations")[:, channels])
    return part


class _Taps(nn.Module):
    rows: Tensor
    columns: Tensor

    def __init__(
        self, conv: nn.Conv2d, coarse: torch.Size, size: torch.Size, align_corners: bool
    ) -> None:
        super().__init__()
        # Output channels in the order (tap across, tap down, channel).
        by_tap = conv.weight.data.permute(3, 2, 0, 1).flatten(0, 2)
        self.channels, self.mix = conv.out_channels, conv
        conv.weight = nn.Parameter(by_tap[:, :, None, None].contiguous())
        conv.out_channels, conv.kernel_size, conv.padding = len(by_tap), (1, 1), (0, 0)
        for axis, name in enumerate(("rows", "columns")):
            matrix = _create_tap_resize_matrix(coarse[axis], size[axis], align_corners)
            self.register_buffer(name, matrix.to(by_tap.device))

    def forward(self, x: Tensor) -> Tensor:
        (height, down), (width, across) = self.rows.shape, self.columns.shape
        channels = self.channels
        mixed = self.mix(x).permute(0, 2, 3, 1).reshape(down // 3, across, -1)
        wide = (self.columns @ mixed).reshape(down // 3, width, 3, channels)
        full = self.rows @ wide.transpose(1, 2).reshape(down, -1)
        return full.reshape(1, height, width, channels).permute(0, 3, 1, 2)


def _create_tap_resize_matrix(cells: int, pixels: int, align_corners: bool) -> Tensor:
    """Return the pixels x (cell, tap) interpolation weights of three taps, with zero padding."""
    weights = create_resize_matrix(cells, pixels, align_corners)
    return F.pad(weights, (1, 1)).unfold(1, 3, 1).transpose(0, 1).flatten(1).contiguous()


def _compute_cost_ratio(channels: int, coarse: torch.Size, size: torch.Size) -> float:
    (rows, columns), (height, width) = coarse, size
    by_taps = 9 * rows * columns * (channels + width) + 3 * rows * height * width
    return by_taps / (9 * channels * height * width)


def _concatenate_channels(tensors: list[Tensor]) -> Tensor:
    return torch.cat(tensors, dim=1) if len(tensors) > 1 else tensors[0]


@torch.no_grad()
def optimize_network(network: Network, size: tuple[int, int], head: str) -> list[torch.Size]:
    """Rewrite `network` in place for one `head` and input `size`; it is no longer trainable.

    Returns:
        The (height, width) of each demand gate.
    """
    if isinstance(network, CustomNetwork):  # it may reuse a convolution or its output
        return []
    if head == "main":
        network.drop_auxiliary_head()
    sizes, producers, gates = _trace_network(network, size)
    for name, module in list(network.named_modules()):
        if isinstance(module, nn.BatchNorm2d) and module in producers:
            network.set_submodule(name, _fold_batch_norm(module, conv=producers[module]))
    for name, module in list(network.named_modules()):
        if isinstance(module, Mesh):
            network.set_submodule(name, CoarseMesh(module, sizes[module]))
        elif isinstance(module, nn.Conv2d):
            _drop_padding_only_taps(module, sizes[module][0])
        elif isinstance(module, ChannelGate):
            network.set_submodule(name, _ConvolvingGate(module))
    return gates


class _ConvolvingGate(nn.Module):
    """OpenVINO's linear layers in 16 bits vary with the number of threads; convolutions do not."""

    def __init__(self, gate: ChannelGate) -> None:
        super().__init__()
        self.hidden, self.scores = (layer for layer in gate.mlp if isinstance(layer, nn.Linear))

    def forward(self, x: Tensor) -> Tensor:
        mean, top = x.mean((2, 3), keepdim=True), x.amax((2, 3), keepdim=True)
        return torch.sigmoid(self._apply_mlp(mean) + self._apply_mlp(top))

    def _apply_mlp(self, x: Tensor) -> Tensor:
        x = F.conv2d(x, self.hidden.weight[:, :, None, None], self.hidden.bias).relu()
        return F.conv2d(x, self.scores.weight[:, :, None, None], self.scores.bias)


def _trace_network(
    network: Network, size: tuple[int, int]
) -> tuple[dict[nn.Module, list[torch.Size]], dict[nn.Module, nn.Conv2d], list[torch.Size]]:
    """Return each convolution's input sizes, each BatchNorm's convolution and the gate sizes."""
    sizes: dict[nn.Module, list[torch.Size]] = {}
    producers: dict[nn.Module, nn.Conv2d] = {}
    latest: list[tuple[nn.Conv2d, weakref.ref[Tensor]]] = []

    def record_module(module: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> None:
        if isinstance(module, nn.Conv2d):
            x = inputs[0]
            tensors = [*x.features, x.like] if isinstance(x, MeshInputs) else [x]
            sizes[module] = [tensor.shape[-2:] for tensor in tensors]
            latest[:] = [(module, weakref.ref(output))]
        elif isinstance(module, nn.BatchNorm2d) and latest and latest[0][1]() is inputs[0]:
            producers[module] = latest[0][0]

    hooks = [module.register_forward_hook(record_module) for module in network.modules()]
    device = next(network.parameters()).device
    prediction = network.predict_coarse(*torch.zeros(1, 4, *size, device=device).split(3, dim=1))
    for hook in hooks:
        hook.remove()
    return sizes, producers, [gate.shape[-2:] for gate in prediction.demand_rgb]


def _fold_batch_norm(norm: nn.BatchNorm2d, conv: nn.Conv2d) -> nn.Module:
    """Fold `norm` into `conv`, and return the activation that timm's BatchNorm includes."""
    assert norm.running_mean is not None
    assert norm.running_var is not None
    parameters = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
    conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *parameters)
    return norm.act if isinstance(norm, BatchNormAct2d) else nn.Identity()


def _drop_padding_only_taps(conv: nn.Conv2d, size: torch.Size) -> None:
    """Remove the outer taps of a 3x3 kernel along each axis where they only read padding."""
    # OpenVINO moves a 1x1's stride upstream, and fails if it meets a split there.
    if conv.kernel_size != (3, 3) or conv.padding != conv.dilation or conv.stride != (1, 1):
        return
    weight, dilation = conv.weight.data, list(conv.dilation)
    for axis in (0, 1):
        if dilation[axis] >= size[axis]:
            weight, dilation[axis] = weight.narrow(2 + axis, 1, 1), 1
    conv.weight = nn.Parameter(weight.contiguous())
    conv.kernel_size, conv.dilation = tuple(weight.shape[2:]), tuple(dilation)
    conv.padding = tuple(d * (k // 2) for d, k in zip(dilation, conv.kernel_size, strict=True))
