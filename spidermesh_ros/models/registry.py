"""The registry of architectures by public name, network construction, and cost estimation."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode

from spidermesh_ros.errors import create_choice_error
from spidermesh_ros.models.added_classes import AddedClasses
from spidermesh_ros.models.custom import CustomNetwork
from spidermesh_ros.models.encoders import (
    Encoder,
    Pretrained,
    create_mit_b4,
    create_mobilenet,
    create_resnet,
)
from spidermesh_ros.models.factories import list_installed_factories
from spidermesh_ros.models.mmfanet import MMFANet, MMFANetOptions
from spidermesh_ros.models.model_file import (
    ADDED_CLASSES,
    FOLDED_CLASSES,
    IMAGENET,
    UNIT_RANGE,
    Normalization,
)
from spidermesh_ros.models.network import Network
from spidermesh_ros.models.spidermesh import SpiderMesh, SpiderMeshOptions
from spidermesh_ros.models.spidermesh_large import SpiderMeshLarge
from spidermesh_ros.models.srm import SRMShape
from spidermesh_ros.utils.schema import Schema

_EncoderFactory = Callable[[int, Pretrained], Encoder]

_PAPER_SRM = SRMShape()
_LITE_SRM = SRMShape(64, (16, 32, 48), 48, light=True, align_corners=False)
_SMALL_SRM = SRMShape(96, (24, 48, 96), 48, True, align_corners=False, refined_widths=(96, 64))


@dataclass(frozen=True)
class Architecture:
    """A network's constructor and options schema, with its default preprocessing."""

    build: Callable[[int, Any, Pretrained], Network]
    options: type[Schema]
    normalization: Normalization
    input_size: tuple[int, int]
    uses_thermal: bool = True
    published_scores: str = ""

    def validate_options(self, options: Mapping[str, Any] | None) -> Schema:
        """Return `options` with the defaults filled in. Raises UserError if one is invalid."""
        return self.options.validate_values(dict(options or {}), "model options")


def _define_spidermesh(
    rgb_encoder: _EncoderFactory,
    thermal_encoder: _EncoderFactory | None = None,
    normalization: Normalization = UNIT_RANGE,
    srm: SRMShape = _PAPER_SRM,
    single_srm: bool = False,
    scores: str = "",
) -> Architecture:
    def build_model(
        class_count: int, options: SpiderMeshOptions, pretrained: Pretrained
    ) -> Network:
        rgb, thermal = rgb_encoder(3, pretrained), (thermal_encoder or rgb_encoder)(1, pretrained)
        return SpiderMesh(rgb, thermal, class_count, options, srm, single_srm)

    return Architecture(build_model, SpiderMeshOptions, normalization, (480, 640), True, scores)


def _bind_resnet(depth: int, dilations: tuple[int, ...] = (2, 4, 8)) -> _EncoderFactory:
    return partial(create_resnet, depth, dilations=dilations)


def _define_published(depth: int, scores: str) -> Architecture:
    # In the published checkpoints, the RGB encoder's dilations are 8 times the thermal encoder's.
    return _define_spidermesh(_bind_resnet(depth, (16, 32, 64)), _bind_resnet(depth), scores=scores)


def _define_mmfanet(plain_resnet: bool, scores: str = "") -> Architecture:
    build = partial(MMFANet, plain_resnet=plain_resnet)
    return Architecture(build, MMFANetOptions, IMAGENET, (360, 480), False, scores)


ARCHITECTURES = {
    "spidermesh-lite": _define_spidermesh(
        create_mobilenet,
        partial(create_mobilenet, deep_blocks=3),
        IMAGENET,
        _LITE_SRM,
        single_srm=True,
    ),
    "spidermesh-small": _define_spidermesh(
        create_mobilenet, create_mobilenet, IMAGENET, _SMALL_SRM, single_srm=True
    ),
    "spidermesh-large": Architecture(
        partial(SpiderMeshLarge, srm=_SMALL_SRM), SpiderMeshOptions, IMAGENET, (480, 640)
    ),
    "spidermesh-18": _define_spidermesh(_bind_resnet(18)),
    "spidermesh-34": _define_spidermesh(_bind_resnet(34)),
    "spidermesh-50": _define_published(50, "54.4 MFNet"),
    "spidermesh-101": _define_published(101, "56.1 MFNet"),
    "spidermesh-152": _define_published(152, "57.9 MFNet, 82.3 PST900"),
    "spidermesh-b4": _define_spidermesh(create_mit_b4, scores="58.4 MFNet"),
    "mmfanet": _define_mmfanet(plain_resnet=False, scores="79.3 Cityscapes, 68.1 CamVid"),
    "mmfanet-resnet18": _define_mmfanet(plain_resnet=True),
}


def find_architecture(name: str) -> Architecture:
    """Return the architecture `name`. Raises UserError, listing the valid names, if unknown."""
    if name not in ARCHITECTURES:
        raise create_choice_error(
            "architecture", name, [*ARCHITECTURES, *list_installed_factories()]
        )
    return ARCHITECTURES[name]


def create_network(
    name: str,
    class_count: int,
    options: Mapping[str, Any] | None = None,
    pretrained: Pretrained = False,
) -> Network:
    """Create a network with initial weights.

    Args:
        name: A key of `ARCHITECTURES`, or an allowed `package.module:factory`.
        class_count: The number of output classes, including added and excluding folded ones.
        options: The architecture's options, and optionally `added_classes` and `folded_classes`.
        pretrained: True to download ImageNet encoder weights, or a file of encoder weights.

    Raises:
        UserError: `name` or `options` is invalid, or the encoder weights are unavailable.
    """
    options = dict(options or {})
    added, folded = options.pop(ADDED_CLASSES, []), options.pop(FOLDED_CLASSES, 0)
    count = class_count - sum(added)
    network: Network
    if ":" in name:
        network = CustomNetwork(name, count + folded, options, pretrained)
    else:
        entry = find_architecture(name)
        network = entry.build(count + folded, entry.validate_options(options), pretrained)
    network.folded_classes = folded
    for added_count in added:
        network.added.append(
            AddedClasses(network.feature_widths, count, added_count, network.align_corners)
        )
        count += added_count
    return network


class NetworkCost(NamedTuple):
    """The parameter count and the computational cost of a network."""

    parameters: int
    gmac: float  # 1e9 multiply-accumulates in convolutions and matrix products, for all heads


def compute_network_cost(
    name: str, class_count: int, size: tuple[int, int], options: Mapping[str, Any] | None = None
) -> NetworkCost:
    """Count the cost of architecture `name` at `size` (height, width), on the meta device."""
    with torch.device("meta"):
        network = create_network(name, class_count, options).eval()
        with FlopCounterMode(display=False) as counter:
            network(torch.empty(1, 3, *size), torch.empty(1, 1, *size))
    return NetworkCost(
        sum(p.numel() for p in network.parameters()), counter.get_total_flops() / 2e9
    )
