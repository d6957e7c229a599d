"""timm classifiers, split into stages so that features can be fused between the stages."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import timm
from timm.models import adapt_input_conv
from timm.models.pvt_v2 import PyramidVisionTransformerV2, checkpoint_filter_fn
from torch import Tensor, nn

from spidermesh_ros.errors import UserError, report_download_errors
from spidermesh_ros.models.checkpoints import read_checkpoint, select_submodule
from spidermesh_ros.models.network import validate_state_dict

# True downloads the ImageNet weights; a path loads them from that file.
Pretrained = bool | Path


class Encoder(nn.Module):
    """A sequence of stages and their output `channels`.

    The last four stages have the strides 4, 8, 16, and 16 or 32.
    """

    def __init__(self, stages: Sequence[nn.Module], channels: Sequence[int]) -> None:
        super().__init__()
        self.stages = nn.ModuleList(stages)
        self.channels = tuple(channels)


class _Scale(nn.Module):
    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, x: Tensor) -> Tensor:
        return x * self.factor


def create_mobilenet(in_channels: int, pretrained: Pretrained, deep_blocks: int = 6) -> Encoder:
    """Create a MobileNetV4-small encoder with `deep_blocks` blocks in each of its last two stages.

    Those stages have six blocks. All but the first are residual, so trailing ones can be dropped.
    """
    net = _create_classifier("mobilenetv4_conv_small.e2400_r224_in1k", in_channels, pretrained)
    # The fifth block, a 960-channel convolution, is used only for classification.
    first = nn.Sequential(net.conv_stem, net.bn1, net.blocks[0])
    # The deep features have magnitudes in the hundreds, which would saturate the channel gates.
    deep = [nn.Sequential(stage[:deep_blocks], _Scale(1 / 16)) for stage in net.blocks[2:4]]
    return Encoder([first, net.blocks[1], *deep], (32, 64, 96, 128))


def create_resnet(
    depth: int, in_channels: int, pretrained: Pretrained, dilations: Sequence[int] = ()
) -> Encoder:
    """Create a ResNet encoder of `depth` layers.

    With `dilations`, one for each block of the last stage, that stage keeps stride 16.
    """
    net = _create_classifier(f"resnet{depth}.a1_in1k", in_channels, pretrained)
    for block, dilation in zip(net.layer4, dilations, strict=False):
        for layer in block.modules():
            if isinstance(layer, nn.Conv2d):
                layer.stride = (1, 1)
                if layer.kernel_size == (3, 3):
                    layer.dilation = layer.padding = (dilation, dilation)
    stem = nn.Sequential(net.conv1, net.bn1, net.act1)
    stages = [stem, nn.Sequential(net.maxpool, net.layer1), net.layer2, net.layer3, net.layer4]
    return Encoder(stages, [stage["num_chs"] for stage in net.feature_info])


def create_mit_b4(in_channels: int, pretrained: Pretrained) -> Encoder:
    """Create SegFormer's MiT-B4 encoder, which is PVTv2-B4 with narrower MLPs.

    Raises UserError if `pretrained` is True: its non-commercial weights are never downloaded.
    """
    if pretrained is True:
        raise UserError(
            "MiT's weights are for non-commercial use and are never downloaded; "
            "name your copy with model.encoder_weights=FILE"
        )
    widths = (64, 128, 320, 512)
    net: Any = PyramidVisionTransformerV2(
        in_chans=in_channels,
        num_classes=0,
        embed_dims=widths,
        depths=(3, 8, 27, 3),
        num_heads=(1, 2, 5, 8),
        sr_ratios=(8, 4, 2, 1),
        mlp_ratios=(4, 4, 4, 4),
    )
    if isinstance(pretrained, Path):
        _load_weights(net, pretrained, "patch_embed.proj", lambda s: checkpoint_filter_fn(s, net))
    first, *others = net.stages
    return Encoder([nn.Sequential(net.patch_embed, first), *others], widths)


def _create_classifier(name: str, in_channels: int, pretrained: Pretrained) -> Any:
    remedy = "name a copy with model.encoder_weights=FILE, or set model.pretrained=false"
    download = pretrained is True
    with report_download_errors(f"the encoder timm/{name}", remedy) if download else nullcontext():
        net: Any = timm.create_model(name, download, in_chans=in_channels, num_classes=0)
    first_conv = net.pretrained_cfg["first_conv"]
    if isinstance(pretrained, Path):
        _load_weights(net, pretrained, first_conv, dict)
    return net


def _load_weights(
    net: nn.Module, path: Path, first_conv: str, rename_keys: Callable[[Any], dict[str, Tensor]]
) -> None:
    """Load an RGB classifier's weights from `path`, without its classification layer."""
    state = select_submodule(rename_keys(read_checkpoint(path)), net.state_dict())
    state = {k: v for k, v in state.items() if not k.startswith(("head.", "fc.", "classifier."))}
    expected, key = net.state_dict(), f"{first_conv}.weight"
    if key in state:
        state[key] = adapt_input_conv(expected[key].shape[1], state[key])
    validate_state_dict(state, expected, path)
    net.load_state_dict(state, strict=False)
