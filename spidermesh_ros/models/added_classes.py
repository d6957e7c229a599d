"""A side branch that adds classes to a trained network without changing its decoder."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from spidermesh_ros.models.layers import append_bn_relu, create_conv3x3
from spidermesh_ros.models.mesh import LightMesh, MeshInputs

_WIDTH = 32
_MASK_PENALTY = 1e4


class AddedClasses(nn.Module):
    """Predicts new classes, only at pixels of `replaceable` old classes such as the background.

    Every other class keeps its pixels, even in scenes that differ from the branch's training data.
    """

    replaceable: Tensor

    def __init__(
        self, widths: Sequence[int], old_count: int, new_count: int, align_corners: bool
    ) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            append_bn_relu(LightMesh(widths, _WIDTH, align_corners), _WIDTH),
            append_bn_relu(create_conv3x3(_WIDTH, _WIDTH, dilation=2, separable=True), _WIDTH),
            nn.Conv2d(_WIDTH, new_count, 1),
        )
        self.register_buffer("replaceable", torch.ones(old_count, 1, 1))

    def forward(self, features: list[Tensor], heads: list[Tensor]) -> list[Tensor]:
        """Return the logits of each of `heads`, with those of the new classes appended."""
        gain = self.branch(MeshInputs(features, heads[0]))
        # The maximum logit of the new and the replaceable classes equals the previous maximum of
        # the replaceable ones, so its ranking against every other class is unchanged.
        max_gain = gain.amax(1, keepdim=True).relu()
        extended_heads = []
        for old in heads:
            best = (old + (self.replaceable - 1) * _MASK_PENALTY).amax(1, keepdim=True)
            extended_heads.append(
                torch.cat([old - max_gain * self.replaceable, best + gain - max_gain], dim=1)
            )
        return extended_heads
