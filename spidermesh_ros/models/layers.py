"""Layers that the networks have in common, and SpiderMesh's channel and spatial attention."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def resize_like(x: Tensor, reference: Tensor, align_corners: bool) -> Tensor:
    """Resize the NxCxHxW tensor `x` bilinearly to the height and width of `reference`."""
    if x.shape[-2:] == reference.shape[-2:]:
        return x
    return F.interpolate(x, reference.shape[-2:], mode="bilinear", align_corners=align_corners)


def create_conv(
    in_width: int,
    out_width: int,
    kernel: int = 1,
    stride: int = 1,
    dilation: int = 1,
    groups: int = 1,
) -> nn.Conv2d:
    """Create a convolution without bias, padded to preserve the size at stride 1."""
    padding = dilation * (kernel // 2)
    return nn.Conv2d(in_width, out_width, kernel, stride, padding, dilation, groups, bias=False)


def create_conv3x3(
    in_width: int, out_width: int, dilation: int = 1, separable: bool = False
) -> nn.Module:
    """Create a 3x3 convolution; if `separable`, a pointwise and then a depthwise one."""
    if not separable:
        return create_conv(in_width, out_width, 3, dilation=dilation)
    # The pointwise convolution is first, so that the depthwise one has the smaller channel count.
    return nn.Sequential(
        create_conv(in_width, out_width),
        create_conv(out_width, out_width, 3, dilation=dilation, groups=out_width),
    )


def append_bn_relu(layer: nn.Module, channels: int) -> nn.Sequential:
    """Return `layer`, which outputs `channels` channels, followed by BatchNorm and ReLU."""
    return nn.Sequential(layer, nn.BatchNorm2d(channels), nn.ReLU(inplace=True))


def create_conv_bn_relu(
    in_width: int, out_width: int, kernel: int = 1, stride: int = 1, dilation: int = 1
) -> nn.Sequential:
    """Create a convolution without bias, followed by BatchNorm and ReLU."""
    return append_bn_relu(create_conv(in_width, out_width, kernel, stride, dilation), out_width)


class ChannelGate(nn.Module):
    """Channel attention from globally average-pooled and max-pooled features."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        # The minimum of 4 prevents a narrow encoder's gate from depending on one or two ReLUs.
        hidden_width = max(channels // 16, 4)
        scores = nn.Linear(hidden_width, channels)
        # Initialize to uniform weights: random ones would corrupt a pretrained encoder's features.
        nn.init.zeros_(scores.weight)
        nn.init.zeros_(scores.bias)
        self.mlp = nn.Sequential(nn.Linear(channels, hidden_width), nn.ReLU(inplace=True), scores)

    def forward(self, x: Tensor) -> Tensor:
        """Return NxCx1x1 weights in (0, 1) for the NxCxHxW features `x`."""
        scores = self.mlp(x.mean((2, 3))) + self.mlp(x.amax((2, 3)))
        return torch.sigmoid(scores)[:, :, None, None]


class SpatialGate(nn.Module):
    """Spatial attention from the maximum and the mean over channels."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = create_conv(2, 1, 7)
        # Without BatchNorm the gate saturates in training, and the demand map becomes constant.
        self.bn = nn.BatchNorm2d(1)
        nn.init.constant_(self.bn.bias, -1)  # small initial gates preserve pretrained features

    def forward(self, x: Tensor) -> Tensor:
        """Return Nx1xHxW weights in (0, 1) for the NxCxHxW features `x`."""
        return torch.sigmoid(self.bn(self.conv(pool_channels(x))))


def pool_channels(x: Tensor) -> Tensor:
    """Return the maximum and the mean over the channels of `x`, as Nx2xHxW."""
    return torch.cat([x.amax(1, keepdim=True), x.mean(1, keepdim=True)], dim=1)
