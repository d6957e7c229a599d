"""Post-training INT8 quantization of convolutions, from per-channel activation ranges.

The ranges of a MobileNet's channels differ a hundredfold, so each input channel gets its own scale,
whose inverse is folded into the weights. No data is needed once the activations are measured.
"""

import json
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from spidermesh_ros.models.mesh import MeshInputs
from spidermesh_ros.models.network import Network

_MIN_RANGE_FRACTION = 1 / 64  # of the largest; an inactive channel may be active on other frames
# With all 8 bits in the weights, the sum of two products overflows on a CPU without VNNI.
_WEIGHT_LEVELS, _DEPTHWISE_LEVELS = 63, 127


@torch.no_grad()
def measure_activations(network: Network, inputs: Iterable[tuple[Tensor, Tensor | None]]) -> str:
    """Return, as JSON, the minimum, maximum and mean of each convolution's input channels."""
    history: dict[str, list[Tensor]] = defaultdict(list)

    def record_activations(name: str, _: nn.Module, arguments: tuple[Any, ...]) -> None:
        parts = arguments[0].features if isinstance(arguments[0], MeshInputs) else arguments[:1]
        values = [part.transpose(0, 1).flatten(1) for part in parts]
        if values[0].shape[1] > 1:  # not a mean over the image
            statistics = [torch.stack([v.amin(1), v.amax(1), v.mean(1)]) for v in values]
            history[name].append(torch.cat(statistics, dim=1))

    hooks = [
        conv.register_forward_pre_hook(partial(record_activations, name))
        for name, conv in network.named_modules()
        # A gate, with its one output, would gain no speed, and its errors propagate widely.
        if isinstance(conv, nn.Conv2d) and conv.out_channels > 1
    ]
    for images in inputs:
        network.predict_coarse(*images)
    for hook in hooks:
        hook.remove()
    activations = {}
    for name, frames in history.items():
        low, high, mean = torch.stack(frames, dim=2)
        rows = low.amin(1), high.amax(1), mean.mean(1)
        activations[name] = [[float(f"{value:.3g}") for value in row.tolist()] for row in rows]
    return json.dumps(activations, separators=(",", ":"))


def attach_activations(network: Network, activations: str) -> None:
    """Store the JSON `activations` as buffers of their convolutions, which rewrites preserve."""
    for name, rows in json.loads(activations).items():
        network.get_submodule(name).register_buffer("activations", torch.tensor(rows))


def quantize_network(network: Network) -> None:
    """Replace each convolution that has attached activations with an `Int8Conv`, in place."""
    for name, conv in list(network.named_modules()):
        if isinstance(conv, nn.Conv2d) and hasattr(conv, "activations"):
            network.set_submodule(name, Int8Conv(conv, conv.get_buffer("activations")))


class Int8Conv(nn.Module):
    """A fake-quantized convolution, which OpenVINO and ONNX runtimes compute in integers."""

    gain: Tensor
    step: Tensor
    zero: Tensor

    @torch.no_grad()
    def __init__(self, conv: nn.Conv2d, activations: Tensor) -> None:
        super().__init__()
        low, high, mean = activations
        self.levels = (-128, 127) if low.min() < 0 else (0, 255)
        peak = torch.maximum(-low, high)
        peak = peak.clamp(min=max(_MIN_RANGE_FRACTION * float(peak.max()), 1e-6))
        is_depthwise = conv.groups > 1
        if not is_depthwise:  # the weights share a step, so they take half of the imbalance
            peak = (peak * peak.max()).sqrt()
        gain = self.levels[1] / peak
        by_input = (-1, 1, 1, 1) if is_depthwise else (1, -1, 1, 1)
        weight = conv.weight / gain.view(by_input)
        levels = _DEPTHWISE_LEVELS if is_depthwise else _WEIGHT_LEVELS
        step = (weight.abs().amax((1, 2, 3), keepdim=True) / levels).clamp(min=1e-12)
        rounded = (weight / step).round() * step
        # The mean error from rounding the weights is added to the bias.
        bias_correction = ((weight - rounded) * (mean * gain).view(by_input)).sum((1, 2, 3))
        conv.weight = nn.Parameter(rounded)
        conv.bias = nn.Parameter(
            bias_correction if conv.bias is None else conv.bias + bias_correction
        )
        self.conv = conv
        self.register_buffer("gain", gain.view(1, -1, 1, 1))
        self.register_buffer("step", step.flatten())
        self.register_buffer("zero", torch.zeros(len(step), dtype=torch.int32))

    @torch.no_grad()
    def use_signed_inputs(self) -> None:
        """Quantize to INT8 instead of UINT8, which costs a non-negative input one bit."""
        ratio, self.levels = self.levels[1] / 127, (-128, 127)
        self.gain /= ratio
        self.step *= ratio
        self.conv.weight.mul_(ratio)

    def forward(self, x: Tensor) -> Tensor:
        conv = self.conv
        x = torch.fake_quantize_per_tensor_affine(x * self.gain, 1.0, 0, *self.levels)
        weight = torch.fake_quantize_per_channel_affine(
            conv.weight, self.step, self.zero, 0, -128, 127
        )
        return conv._conv_forward(x, weight, conv.bias)
