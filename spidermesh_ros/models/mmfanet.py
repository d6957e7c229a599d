"""MMFANet (Liao and Liu, Sensors 21(9):3270): a small RGB-only network."""

from collections.abc import Sequence
from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from spidermesh_ros.models.encoders import Encoder, Pretrained, create_resnet
from spidermesh_ros.models.layers import (
    append_bn_relu,
    create_conv,
    create_conv_bn_relu,
    resize_like,
)
from spidermesh_ros.models.mesh import Mesh, MeshInputs
from spidermesh_ros.models.network import Network, Prediction
from spidermesh_ros.utils.schema import Schema

_WIDTH = 256
_BRANCH_WIDTH = 64
_DETAIL_WIDTH = 48


class CDCM(nn.Module):
    """Cascaded dilated convolution: each narrow branch refines its predecessor's output."""

    def __init__(self, in_channels: int, dilations: Sequence[int], stride: int = 1) -> None:
        super().__init__()
        self.splits = [3 * _BRANCH_WIDTH] + [_BRANCH_WIDTH] * len(dilations)
        self.expand = create_conv_bn_relu(in_channels, sum(self.splits))
        self.branches = nn.ModuleList(
            create_conv_bn_relu(width, width, 3, stride, dilation)
            for width, dilation in zip(self.splits, (1, *dilations), strict=True)
        )
        self.project = nn.Sequential(create_conv(sum(self.splits), _WIDTH), nn.BatchNorm2d(_WIDTH))
        self.shortcut: nn.Module = nn.Identity()
        if stride != 1 or in_channels != _WIDTH:
            self.shortcut = nn.Sequential(
                create_conv(in_channels, _WIDTH, 1, stride), nn.BatchNorm2d(_WIDTH)
            )

    def forward(self, x: Tensor) -> Tensor:
        """Return the residual block's output for the NxCxHxW features `x`."""
        wide, *narrow = self.expand(x).split(self.splits, dim=1)
        outputs = [self.branches[0](wide)]
        first, second, third = outputs[0].split(_BRANCH_WIDTH, dim=1)
        carry = first + second + third
        for index, part in enumerate(narrow, start=1):
            carry = self.branches[index](resize_like(carry, part, align_corners=False) + part)
            outputs.append(carry)
        return torch.relu(self.project(torch.cat(outputs, dim=1)) + self.shortcut(x))


class MMFANetOptions(Schema):
    """The paper's ablations: the CAM and SDM modules, and the dilations of each CDCM."""

    cam: bool = True
    sdm: Literal["off", "add", "concatenate"] = "add"
    dilations: tuple[PositiveInt, PositiveInt, PositiveInt] = (2, 5, 9)


class CAM(nn.Module):
    """The context aggregation module."""

    def __init__(self, in_channels: int, dilations: Sequence[int]) -> None:
        super().__init__()
        self.merge = append_bn_relu(nn.Conv2d(in_channels, _WIDTH, 1), _WIDTH)
        self.cdcm = CDCM(_WIDTH, dilations)
        self.attention = nn.Conv2d(_WIDTH, _WIDTH, 1)

    def forward(self, at_16: Tensor, at_32: Tensor) -> Tensor:
        """Aggregate the features at strides 16 and 32 into context features at stride 16."""
        merged = torch.cat([at_16, resize_like(at_32, at_16, align_corners=False)], dim=1)
        x = self.cdcm(self.merge(merged))
        return x * torch.sigmoid(self.attention(x.mean((2, 3), keepdim=True)))


class SDM(nn.Module):
    """The spatial detail module."""

    def __init__(self, concatenate: bool) -> None:
        super().__init__()
        self.concatenate = concatenate
        merged = 256 if concatenate else 128
        self.down = nn.Sequential(nn.BatchNorm2d(64), nn.ReLU(), create_conv(64, 128, 1, stride=2))
        self.blend = nn.Sequential(nn.BatchNorm2d(merged), nn.ReLU(), create_conv(merged, 64, 3))
        self.narrow = create_conv_bn_relu(64, _DETAIL_WIDTH)

    def forward(self, at_4: Tensor, at_8: Tensor) -> Tensor:
        """Merge the features at strides 4 and 8 into the decoder's detail features at stride 8."""
        down = self.down(at_4)
        merged = torch.cat([down, at_8], dim=1) if self.concatenate else down + at_8
        return self.narrow(self.blend(merged))


class MMFANet(Network):
    """MMFANet, or without CAM and SDM the paper's baseline: a classifier on the backbone."""

    align_corners = False

    def __init__(
        self, class_count: int, options: MMFANetOptions, pretrained: Pretrained, plain_resnet: bool
    ) -> None:
        super().__init__()
        self.encoder = create_resnet(18, 3, pretrained)
        if not plain_resnet:
            self.encoder = _create_multi_scale_encoder(self.encoder, options.dilations)
        *_, at_16, at_32 = self.encoder.channels
        self.cam = CAM(at_16 + at_32, options.dilations) if options.cam else None
        self.sdm = SDM(options.sdm == "concatenate") if options.sdm != "off" else None
        widths = [_WIDTH if self.cam else at_32]
        if self.sdm:
            widths.append(_DETAIL_WIDTH)
        self.decoder = _create_decoder(widths) if self.cam or self.sdm else None
        self.classifier = nn.Conv2d(_WIDTH if self.decoder else at_32, class_count, 1)
        self.feature_widths = (at_32, self.classifier.in_channels, self.encoder.channels[-3], at_16)

    def predict(self, rgb: Tensor, thermal: Tensor | None) -> Prediction:
        """Return the logits at stride 8, or 32 without a decoder. `thermal` is ignored."""
        features = [rgb]
        for stage in self.encoder.stages:
            features.append(stage(features[-1]))
        at_4, at_8, at_16, at_32 = features[-4:]
        x = self.cam(at_16, at_32) if self.cam else at_32
        if self.decoder:
            x = self.decoder(MeshInputs([x, self.sdm(at_4, at_8)] if self.sdm else [x], at_8))
        return Prediction(self.classifier(x), features=[at_32, x, at_8, at_16])


def _create_multi_scale_encoder(resnet18: Encoder, dilations: Sequence[int]) -> Encoder:
    """Create MSResNet-18 by replacing the last two stages of `resnet18` with CDCM blocks."""
    deep_stages = [
        nn.Sequential(CDCM(in_channels, dilations, stride=2), CDCM(_WIDTH, dilations))
        for in_channels in (resnet18.channels[2], _WIDTH)
    ]
    return Encoder(
        [*list(resnet18.stages)[:3], *deep_stages], (*resnet18.channels[:3], _WIDTH, _WIDTH)
    )


def _create_decoder(widths: Sequence[int]) -> nn.Sequential:
    return nn.Sequential(
        append_bn_relu(Mesh(widths, _WIDTH, align_corners=True), _WIDTH),
        nn.Dropout(0.5),
        create_conv(_WIDTH, _WIDTH, 3),
        nn.ReLU(inplace=True),
        nn.Dropout(0.1),
    )
