"""Conversion of checkpoints to model files.

The key names of the papers' published checkpoints appear only in this module.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from spidermesh_ros.classes import CITYSCAPES, PST900, Classes, get_class_names
from spidermesh_ros.errors import UserError
from spidermesh_ros.models.checkpoints import read_checkpoint, select_submodule
from spidermesh_ros.models.model_file import IMPORT_TERMS, ModelSpec, Normalization
from spidermesh_ros.models.network import validate_state_dict
from spidermesh_ros.models.network_io import create_spec, save_model
from spidermesh_ros.models.registry import create_network
from spidermesh_ros.sensors.thermal import ThermalHandling

# (pattern, replacement) pairs, applied in order, that convert our keys to the published keys.
Rules = list[tuple[str, str]]

_RESNET: Rules = [
    (r"stages\.0\.0\.", "conv1."),
    (r"stages\.0\.1\.", "bn1."),
    (r"stages\.1\.1\.", "layer1."),
    (r"stages\.(\d)\.", r"layer\1."),
]
_SPIDERMESH: Rules = [
    *_RESNET,
    (r"^(rgb|thermal)_encoder\.", r"encoder_\1_"),
    (r"^fusions\.(\d)", r"ISF\1"),
    (r"(rgb|thermal)_channels\.mlp\.0", r"channel_\1.mlp.1"),
    (r"(rgb|thermal)_channels\.mlp\.2", r"channel_\1.mlp.3"),
    (r"(rgb|thermal)_spatial", r"spatial_\1.spatial"),
    (r"^(rgb|thermal)_srm", r"head_\1"),
    (r"aspp\.branches", "aspp.map_convs"),
    (r"aspp\.mix\.0", "aspp.map_bn"),
    (r"aspp\.mix\.2", "aspp.red_conv"),
    (r"aspp\.pooled\.0", "aspp.global_pooling_conv"),
    (r"aspp\.pooled\.1", "aspp.global_pooling_bn"),
    (r"aspp\.pooled\.3", "aspp.pool_red_conv"),
    (r"aspp\.finish\.0", "aspp.red_bn"),
    (r"reducers\.(\d)", r"reduce\1"),
    (r"gates\.(\d)", r"mmsa\1.spatial"),
    (r"output\.0\.", "last_conv."),
    (r"output\.1\.0", "last_conv.3"),
    (r"output\.1\.1", "last_conv.4"),
    (r"^classifier", "classifier_rgb"),
    (r"^auxiliary_classifier", "classifier_thermal"),
]
_MMFANET: Rules = [
    (r"^encoder\.stages\.([34])", r"psa\1"),
    *_RESNET,
    (r"^encoder\.", ""),
    (r"expand\.0", "conv1"),
    (r"expand\.1", "bn1"),
    (r"branches\.(\d)\.0", r"convs.\1"),
    (r"branches\.(\d)\.1", r"bns.\1"),
    (r"project\.0", "conv3"),
    (r"project\.1", "bn3"),
    (r"shortcut", "downsample"),
    (r"^cam\.merge\.0", "fusion.conv1"),
    (r"^cam\.merge\.1", "fusion.bn"),
    (r"^cam\.cdcm", "fusion.psa"),
    (r"^cam\.attention", "fusion.conv"),
    (r"^decoder\.0\.", "decoder.last_conv."),
    (r"^decoder\.2", "decoder.last_conv.4"),
    (r"^classifier", "decoder.last_conv.7"),
    (r"^sdm\.down\.0", "low_laver.bottleneck.norm"),
    (r"^sdm\.down\.2", "low_laver.bottleneck.conv"),
    (r"^sdm\.blend\.0", "low_laver.blend_conv.norm"),
    (r"^sdm\.blend\.2", "low_laver.blend_conv.conv"),
    (r"^sdm\.narrow\.0", "decoder.conv1"),
    (r"^sdm\.narrow\.1", "decoder.bn1"),
]
_KEY_RULES = {
    "spidermesh-50": _SPIDERMESH,
    "spidermesh-101": _SPIDERMESH,
    "spidermesh-152": _SPIDERMESH,
    "mmfanet": _MMFANET,
}


def translate_checkpoint(
    checkpoint: Mapping[str, Tensor], class_count: int, source: object
) -> tuple[str, dict[str, Tensor]]:
    """Identify the architecture of a published `checkpoint` and rename its keys.

    Returns:
        The architecture's name, and the weights under this package's `state_dict` keys.

    Raises:
        UserError: The keys or shapes match no published architecture with `class_count` classes.
            The message names `source`.
    """
    key_maps = {name: _create_key_map(name, class_count) for name in _KEY_RULES}
    # Select the closest key set, so that a damaged checkpoint is validated against its own network.
    states = {name: select_submodule(checkpoint, key_map) for name, key_map in key_maps.items()}
    name = min(key_maps, key=lambda name: len(key_maps[name].keys() ^ states[name].keys()))
    key_map, first_key, checkpoint = key_maps[name], next(iter(checkpoint), ""), states[name]
    if 2 * len(key_map.keys() & checkpoint.keys()) < len(key_map):
        raise UserError(
            f"{source} is not a published checkpoint of {', '.join(_KEY_RULES)} "
            f"(its first key is '{first_key}'); name its network with --architecture"
        )
    bias_key = _translate_key("classifier.bias", _KEY_RULES[name])
    if bias_key in checkpoint and checkpoint[bias_key].numel() != class_count:
        raise UserError(
            f"{source} has {checkpoint[bias_key].numel()} classes ('{bias_key}'), "
            f"but --classes names {class_count}"
        )
    validate_state_dict(
        checkpoint, {key: meta for key, (_, meta) in key_map.items()}, f"{source} ({name})"
    )
    return name, {own: checkpoint[key].to(meta.dtype) for key, (own, meta) in key_map.items()}


def _create_key_map(name: str, class_count: int) -> dict[str, tuple[str, Tensor]]:
    """Map each published key to this package's key and a meta tensor of the expected shape."""
    with torch.device("meta"):
        state = create_network(name, class_count).state_dict()
    return {_translate_key(key, _KEY_RULES[name]): (key, meta) for key, meta in state.items()}


def _translate_key(key: str, rules: Rules) -> str:
    for pattern, replacement in rules:
        key = re.sub(pattern, replacement, key)
    return key


def _select_network_state(
    checkpoint: Mapping[str, Tensor], spec: ModelSpec, source: object
) -> dict[str, Tensor]:
    """Return the weights in `checkpoint`, which has the key names of the network of `spec`."""
    prefix = "module." if spec.is_custom else ""
    network = create_network(spec.architecture, len(spec.classes), spec.options)
    expected = {key.removeprefix(prefix): tensor for key, tensor in network.state_dict().items()}
    state = select_submodule(checkpoint, expected)
    validate_state_dict(state, expected, source)
    return {prefix + key: state[key].to(tensor.dtype) for key, tensor in expected.items()}


def import_checkpoint(
    checkpoint: Path,
    classes: Classes,
    output: Path,
    input_size: tuple[int, int] | None = None,
    key: str | None = None,
    architecture: str | None = None,
    normalization: Normalization | None = None,
) -> ModelSpec:
    """Convert a checkpoint to a model file, and return the file's spec.

    Args:
        checkpoint: The torch checkpoint to read.
        classes: The classes that it was trained on, in id order.
        output: The model file to write.
        input_size: Height and width in pixels; by default, those of the training data set.
        key: The entry of the checkpoint that holds the weights; see `read_checkpoint`.
        architecture: The network, as in a recipe; by default, one of the published networks.
        normalization: Replaces the architecture's normalization.

    Raises:
        UserError: The checkpoint is unreadable or does not match the architecture.
    """
    state = read_checkpoint(checkpoint, key)
    if architecture:
        spec = create_spec(architecture, classes)
        state = _select_network_state(state, spec, checkpoint)
    else:
        architecture, state = translate_checkpoint(state, len(classes), checkpoint)
        spec = create_spec(architecture, classes)
    # A checkpoint does not store its preprocessing, but its classes identify the training data set.
    settings: dict[str, Any] = {}
    if get_class_names(classes) == get_class_names(PST900):
        thermal = ThermalHandling(trained_range=(0, 255), inpaint_holes=True)
        settings = {"input_size": (720, 1280), "thermal": spec.thermal and thermal}
    elif get_class_names(classes) == get_class_names(CITYSCAPES):
        settings = {"input_size": (768, 1536)}
    if input_size:
        settings["input_size"] = input_size
    spec = spec.replace_fields(
        **settings,
        normalization=normalization or spec.normalization,
        terms=IMPORT_TERMS,
        training={"imported_from": checkpoint.name},
    )
    save_model(output, spec, state)
    return spec
