"""SpiderMesh with a second decoder on frozen DINOv2 features, which generalize across cameras."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from spidermesh_ros.models.dinov2 import Dinov2
from spidermesh_ros.models.encoders import Pretrained, create_mobilenet
from spidermesh_ros.models.layers import create_conv, create_conv_bn_relu, resize_like
from spidermesh_ros.models.model_file import IMAGENET
from spidermesh_ros.models.network import Prediction
from spidermesh_ros.models.spidermesh import SpiderMesh, SpiderMeshOptions
from spidermesh_ros.models.srm import SRMShape

_WIDTH_16, _WIDTH_8, _WIDTH_4 = 192, 128, 64  # channels at strides 16, 8 and 4


class ContextDecoder(nn.Module):
    """Decodes stride-16 features to stride 4, with skip connections from the CNN encoders."""

    def __init__(self, channel_count: int, skip_channels: tuple[int, ...]) -> None:
        super().__init__()
        self.projection = create_conv_bn_relu(channel_count, _WIDTH_16)
        self.blocks = nn.ModuleList(
            create_conv_bn_relu(_WIDTH_16, _WIDTH_16, 3, dilation=dilation) for dilation in (1, 2)
        )
        # A token encodes the layout within its patch, so the first upsampling is learned.
        self.expansion = create_conv_bn_relu(_WIDTH_16, 4 * _WIDTH_8)
        self.skip_4 = create_conv_bn_relu(skip_channels[0], _WIDTH_4, 3)
        self.skip_8 = create_conv_bn_relu(skip_channels[1], _WIDTH_8)
        self.refine_8 = nn.Sequential(
            create_conv_bn_relu(_WIDTH_8, _WIDTH_8, 3), create_conv_bn_relu(_WIDTH_8, _WIDTH_4, 3)
        )
        self.refine_4 = nn.Sequential(
            *(create_conv_bn_relu(_WIDTH_4, _WIDTH_4, 3) for _ in range(2))
        )

    def forward(self, features: Tensor, skip_4: Tensor, skip_8: Tensor) -> Tensor:
        """Return features at stride 4, from `features` at 16 and skip features at 4 and 8."""
        x = self.projection(features)
        for block in self.blocks:
            x = x + block(x)
        x = resize_like(F.pixel_shuffle(self.expansion(x), 2), skip_8, align_corners=False)
        x = self.refine_8(x + self.skip_8(skip_8))
        return self.refine_4(resize_like(x, skip_4, align_corners=False) + self.skip_4(skip_4))


class SpiderMeshLarge(SpiderMesh):
    """The main head's logits are the sum of SpiderMesh's and those of a context branch.

    The context branch decodes DINOv2's features of both images. The demand maps and the auxiliary
    head are SpiderMesh's alone.
    """

    def __init__(
        self, class_count: int, options: SpiderMeshOptions, pretrained: Pretrained, srm: SRMShape
    ) -> None:
        encoders = create_mobilenet(3, pretrained), create_mobilenet(1, pretrained)
        super().__init__(*encoders, class_count, options, srm, single_srm=True)
        self.dinov2 = Dinov2(bool(pretrained))
        skip_channels = self.rgb_encoder.channels
        self.context_decoder = ContextDecoder(2 * self.dinov2.channel_count, skip_channels)
        self.context_classifier = create_conv(_WIDTH_4, class_count)

    def predict(self, rgb: Tensor, thermal: Tensor | None) -> Prediction:
        """Return SpiderMesh's prediction, with the context branch's logits added."""
        assert thermal is not None, "a missing thermal image must be passed as zeros"
        prediction = super().predict(rgb, thermal)
        skip_4, skip_8 = prediction.features[2:4]
        decoded = self.context_decoder(self.extract_context(rgb, thermal), skip_4, skip_8)
        return replace(prediction, logits=prediction.logits + self.context_classifier(decoded))

    def extract_context(self, rgb: Tensor, thermal: Tensor) -> Tensor:
        """Return DINOv2's features of `rgb` and of `thermal` as a gray image, concatenated."""
        pixels = thermal * IMAGENET.std[3] + IMAGENET.mean[3]
        gray = [(pixels - IMAGENET.mean[index]) / IMAGENET.std[index] for index in range(3)]
        features = self.dinov2(torch.cat([rgb, torch.cat(gray, dim=1)]))
        return torch.cat(features.chunk(2), dim=1)
