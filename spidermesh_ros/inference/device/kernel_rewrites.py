"""Rewrites of a `DeployedGraph` for a GPU, where a small network's time is set by its kernel count.

They preserve the results. The OpenVINO and ONNX conversions do not get them.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import TypeGuard

import torch
from timm.layers import ConvNormAct
from timm.models._efficientnet_blocks import ConvBnAct, UniversalInvertedResidual
from torch import Tensor, nn
from torch.nn import functional as F

from spidermesh_ros.inference.optimization.graph import DeployedGraph
from spidermesh_ros.inference.optimization.rewrites import _ConvolvingGate
from spidermesh_ros.models.fusion import FusedFeatures, GatedFusion
from spidermesh_ros.models.spidermesh import SpiderMesh

Rewrite = Callable[[DeployedGraph], None]


class _PointwiseLinear(nn.Module):
    """A 1x1 convolution as one matrix product, to which cuBLAS fuses the bias and the ReLU."""

    def __init__(self, conv: nn.Conv2d, has_relu: bool) -> None:
        super().__init__()
        assert conv.bias is not None
        self.weight, self.bias = nn.Parameter(conv.weight.flatten(1)), conv.bias
        self._multiply = torch._addmm_activation if has_relu else torch.addmm

    def forward(self, x: Tensor) -> Tensor:
        pixels = x.permute(0, 2, 3, 1)  # contiguous, since `x` is channels-last
        mixed = self._multiply(self.bias, pixels.reshape(-1, x.shape[1]), self.weight.T)
        return mixed.view(*pixels.shape[:3], -1).permute(0, 3, 1, 2)


class _StackedGate(nn.Module):
    """A channel gate that applies its MLP to the mean and the maximum at once."""

    def __init__(self, gate: _ConvolvingGate) -> None:
        super().__init__()
        self.hidden = gate.hidden
        # The sum of both results of a linear layer is one layer on both inputs.
        self.weight = nn.Parameter(gate.scores.weight.repeat(1, 2))
        self.bias = nn.Parameter(2 * gate.scores.bias)

    def forward(self, x: Tensor) -> Tensor:
        pooled = torch.cat([x.mean((2, 3)), x.amax((2, 3))])
        hidden = torch._addmm_activation(self.hidden.bias, pooled, self.hidden.weight.T)
        return F.linear(hidden.view(1, -1), self.weight, self.bias).sigmoid()[:, :, None, None]


@torch.no_grad()
def fuse_kernels(graph: DeployedGraph) -> None:
    """Merge the bias, ReLU and gate operators of `graph` into its matrix products, in place."""
    for module in graph.modules():
        if isinstance(module, UniversalInvertedResidual):
            _move_depthwise_bias(module)
    for name, module in list(graph.named_modules()):
        if isinstance(module, _ConvolvingGate):
            graph.set_submodule(name, _StackedGate(module))
        elif isinstance(module, nn.Sequential | ConvNormAct | ConvBnAct):
            # These containers call their children in order.
            layers = [(k, m) for k, m in module.named_children() if not isinstance(m, nn.Identity)]
            for (key, layer), (next_key, successor) in pairwise(layers):
                if _is_biased_pointwise(layer) and isinstance(successor, nn.ReLU):
                    setattr(module, key, _PointwiseLinear(layer, has_relu=True))
                    setattr(module, next_key, nn.Identity())
    for name, module in list(graph.named_modules()):
        if _is_biased_pointwise(module):
            graph.set_submodule(name, _PointwiseLinear(module, has_relu=False))


def _is_biased_pointwise(layer: nn.Module) -> TypeGuard[nn.Conv2d]:
    return (
        type(layer) is nn.Conv2d
        and (layer.kernel_size, layer.stride, layer.padding) == ((1, 1), (1, 1), (0, 0))
        and layer.groups == 1
        and layer.bias is not None
    )


def _move_depthwise_bias(block: UniversalInvertedResidual) -> None:
    """Fold the bias of the block's first convolution, which has no activation, into the second."""
    if isinstance(block.dw_start, ConvNormAct):
        depthwise, pointwise = block.dw_start.conv, block.pw_exp.conv
        pointwise.bias += pointwise.weight.flatten(1) @ depthwise.bias
        depthwise.bias = None


class _SideStream(nn.Module):
    """Runs `module` on `stream`, after the work on the current stream."""

    def __init__(self, module: nn.Module, stream: torch.Stream) -> None:
        super().__init__()
        self.module, self._stream = module, stream

    def forward(self, x: Tensor) -> Tensor:
        streams = torch.get_device_module(x.device)
        self._stream.wait_stream(streams.current_stream())
        with streams.stream(self._stream):
            return self.module(x)


class _JoiningStream(_SideStream):
    """Runs `module` on the current stream, which then waits for `stream`."""

    def forward(self, x: Tensor) -> Tensor:
        result = self.module(x)
        torch.get_device_module(x.device).current_stream().wait_stream(self._stream)
        return result


class _Gating(nn.Module):
    """One camera's half of a `GatedFusion`: its gated features and its spatial map."""

    def __init__(self, channels: nn.Module, spatial: nn.Module) -> None:
        super().__init__()
        self.channels, self.spatial = channels, spatial

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        gated = self.channels(x) * x
        return gated, self.spatial(gated)


class _TwoStreamFusion(nn.Module):
    def __init__(self, fusion: GatedFusion, stream: torch.Stream) -> None:
        super().__init__()
        self.rgb = _SideStream(_Gating(fusion.rgb_channels, fusion.rgb_spatial), stream)
        thermal_gating = _Gating(fusion.thermal_channels, fusion.thermal_spatial)
        self.thermal = _JoiningStream(thermal_gating, stream)
        self._exchange_features = fusion.exchange_features

    def forward(self, rgb: Tensor, thermal: Tensor) -> FusedFeatures:
        (rgb_gated, rgb_map), (thermal_gated, thermal_map) = self.rgb(rgb), self.thermal(thermal)
        return self._exchange_features(rgb_gated, thermal_gated, rgb_map, thermal_map)


def use_two_streams(graph: DeployedGraph) -> None:
    """Run SpiderMesh's RGB stages and gates beside the thermal ones, on the device of `graph`.

    No tensor needs `record_stream`: a side stream's input is referenced until the streams have
    joined, and its allocations are reused only after it has waited for the main stream again.
    """
    network = graph.network
    if not isinstance(network, SpiderMesh):
        return
    stream = torch.get_device_module(graph.normalize.gain.device).Stream()
    rgb_stages, thermal_stages = network.rgb_encoder.stages, network.thermal_encoder.stages
    for index, fusion in enumerate(network.fusions):
        rgb_stages[index] = _SideStream(rgb_stages[index], stream)
        thermal_stages[index] = _JoiningStream(thermal_stages[index], stream)
        if isinstance(fusion, GatedFusion):
            network.fusions[index] = _TwoStreamFusion(fusion, stream)


# In the order of application. `scripts/check_device.py` times the network with and without each.
DEFAULT_REWRITES: tuple[Rewrite, ...] = (fuse_kernels, use_two_streams)
