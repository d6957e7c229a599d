"""Feature fusion between the two encoders after each stage: DTM, and the paper's ablations."""

from typing import Literal, NamedTuple

from torch import Tensor, nn

from spidermesh_ros.models.layers import ChannelGate, SpatialGate

FusionType = Literal["none", "sum", "weighted", "dtm"]


class FusedFeatures(NamedTuple):
    """Both encoders' features after fusion and, for DTM, the RGB and thermal demand maps."""

    rgb: Tensor
    thermal: Tensor
    demands: tuple[Tensor, Tensor] | None = None


class NoFusion(nn.Module):
    """Passes each modality's features through unchanged."""

    def forward(self, rgb: Tensor, thermal: Tensor) -> FusedFeatures:
        """Return `rgb` and `thermal` unchanged."""
        return FusedFeatures(rgb, thermal)


class SumFusion(nn.Module):
    """Replaces each modality's features with the sum of both."""

    def forward(self, rgb: Tensor, thermal: Tensor) -> FusedFeatures:
        """Return `rgb + thermal` for both modalities."""
        total = rgb + thermal
        return FusedFeatures(total, total)


class GatedFusion(nn.Module):
    """The base of fusions that apply channel attention and then exchange features."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.rgb_channels = ChannelGate(channels)
        self.thermal_channels = ChannelGate(channels)
        self.rgb_spatial = SpatialGate()
        self.thermal_spatial = SpatialGate()

    def forward(self, rgb: Tensor, thermal: Tensor) -> FusedFeatures:
        """Fuse the NxCxHxW features `rgb` and `thermal`."""
        rgb = self.rgb_channels(rgb) * rgb
        thermal = self.thermal_channels(thermal) * thermal
        return self.exchange_features(
            rgb, thermal, self.rgb_spatial(rgb), self.thermal_spatial(thermal)
        )

    def exchange_features(
        self, rgb: Tensor, thermal: Tensor, rgb_map: Tensor, thermal_map: Tensor
    ) -> FusedFeatures:
        """Combine both modalities' features, weighted by their Nx1xHxW spatial attention maps."""
        raise NotImplementedError


class WeightedFusion(GatedFusion):
    """A fusion in which each modality's attention map weights the features that it sends."""

    def exchange_features(
        self, rgb: Tensor, thermal: Tensor, rgb_map: Tensor, thermal_map: Tensor
    ) -> FusedFeatures:
        """Add to each modality the other's features, weighted by the other's map."""
        return FusedFeatures(rgb + thermal_map * thermal, thermal + rgb_map * rgb)


class DTM(GatedFusion):
    """Demand-guided target masking: each modality's map weights the features that it receives."""

    def exchange_features(
        self, rgb: Tensor, thermal: Tensor, rgb_map: Tensor, thermal_map: Tensor
    ) -> FusedFeatures:
        """Add to each modality the other's features, weighted by its own demand map."""
        return FusedFeatures(
            rgb + rgb_map * thermal, thermal + thermal_map * rgb, (rgb_map, thermal_map)
        )


def create_fusion(fusion_type: FusionType, channels: int) -> nn.Module:
    """Create the module of `fusion_type` for features with `channels` channels."""
    if fusion_type == "none":
        return NoFusion()
    if fusion_type == "sum":
        return SumFusion()
    return WeightedFusion(channels) if fusion_type == "weighted" else DTM(channels)
