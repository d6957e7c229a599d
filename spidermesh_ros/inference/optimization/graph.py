"""The deployed graph: input normalization, the optimized network and its demand maps."""

import torch
from torch import Tensor, nn

from spidermesh_ros.inference.optimization.quantization import attach_activations, quantize_network
from spidermesh_ros.inference.optimization.rewrites import MeanOfGates, optimize_network
from spidermesh_ros.models.model_file import ModelSpec, Normalization
from spidermesh_ros.models.network import Network, Prediction


class Normalize(nn.Module):
    """Converts uint8 NxHxWx3 RGB and NxHxW thermal to the network's normalized NCHW inputs."""

    gain: Tensor
    offset: Tensor

    def __init__(self, normalization: Normalization) -> None:
        super().__init__()
        mean, std = torch.tensor(normalization.mean), torch.tensor(normalization.std)
        self.register_buffer("gain", 1 / (255 * std))
        self.register_buffer("offset", -mean / std)

    def forward(self, rgb: Tensor, thermal: Tensor | None) -> tuple[Tensor, Tensor | None]:
        # The cast comes first, as TensorRT supports no other uint8 operation. The permute comes
        # last, where it is free, since the convolutions use the channels-last memory format.
        rgb = (rgb.to(self.gain.dtype) * self.gain[:3] + self.offset[:3]).permute(0, 3, 1, 2)
        if thermal is not None:
            thermal = thermal.to(self.gain.dtype) * self.gain[3:] + self.offset[3:]
            thermal = thermal[:, :, :, None].permute(0, 3, 1, 2)
        return rgb, thermal


def get_head_logits(prediction: Prediction, head: str) -> Tensor:
    """Return the logits of `head`, which is "main" or "auxiliary"."""
    logits = prediction.logits if head == "main" else prediction.auxiliary_logits
    assert logits is not None, "Segmenter checks that the head exists"
    return logits


class DeployedGraph(nn.Module):
    """Maps uint8 images to one head's low-resolution logits, followed by any demand maps.

    It modifies `network` in place for `spec.input_size`. With `activations`, the calibration from
    `measure_activations`, its convolutions are quantized to INT8.
    """

    def __init__(
        self, network: Network, spec: ModelSpec, head: str, activations: str | None = None
    ) -> None:
        super().__init__()
        if activations:
            attach_activations(network, activations)
        gates = optimize_network(network.eval(), spec.input_size, head)
        quantize_network(network)
        self.normalize = Normalize(spec.normalization)
        self.network = network
        self.mean_of_gates = MeanOfGates(gates, network.align_corners) if gates else None
        self.head = head
        self._shapes = [(1, *spec.input_size, 3), (1, *spec.input_size)][: 2 if spec.thermal else 1]
        self.eval()

    def create_example_inputs(self) -> tuple[Tensor, ...]:
        """Return zero tensors of the input shapes, for tracing."""
        return tuple(torch.zeros(shape, dtype=torch.uint8) for shape in self._shapes)

    def forward(self, rgb: Tensor, thermal: Tensor | None = None) -> tuple[Tensor, ...]:
        prediction = self.network.predict_coarse(*self.normalize(rgb, thermal))
        gates = prediction.demand_rgb, prediction.demand_thermal
        demands = map(self.mean_of_gates, gates) if self.mean_of_gates else ()
        return get_head_logits(prediction, self.head), *demands
