"""Conversion between torch networks and model files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.numpy import save
from safetensors.torch import load_file
from torch import Tensor

from spidermesh_ros.classes import Classes
from spidermesh_ros.errors import UserError
from spidermesh_ros.models.custom import CustomNetwork
from spidermesh_ros.models.dinov2 import (
    STATE_PREFIX,
    remove_published_weights,
    restore_published_weights,
)
from spidermesh_ros.models.factories import allow_factory, list_installed_factories
from spidermesh_ros.models.model_file import (
    ACTIVATIONS_KEY,
    IMAGENET,
    METADATA_KEY,
    ModelFile,
    ModelSpec,
    compute_weights_checksum,
)
from spidermesh_ros.models.network import Network, validate_state_dict
from spidermesh_ros.models.registry import ARCHITECTURES, create_network, find_architecture
from spidermesh_ros.sensors.thermal import ThermalHandling
from spidermesh_ros.utils.files import write_atomically
from spidermesh_ros.utils.schema import convert_scalars


def create_spec(name: str, classes: Classes, options: Mapping[str, Any] | None = None) -> ModelSpec:
    """Return the default spec of the architecture `name`, with a value for every option.

    `name` must come from the user and never from a model file: if it is a factory, or the name of
    an entry point, this allows its import. Raises UserError if `name` or `options` is invalid.
    """
    if name not in ARCHITECTURES and ":" in (factory := list_installed_factories().get(name, name)):
        return _create_custom_spec(factory, classes, options or {})
    architecture = find_architecture(name)
    return ModelSpec(
        architecture=name,
        options=architecture.validate_options(options).model_dump(mode="json"),
        classes=classes,
        input_size=architecture.input_size,
        normalization=architecture.normalization,
        thermal=ThermalHandling() if architecture.uses_thermal else None,
    )


def _create_custom_spec(factory: str, classes: Classes, options: Mapping[str, Any]) -> ModelSpec:
    allow_factory(factory)
    options = convert_scalars(dict(options))
    network = CustomNetwork(factory, len(classes), options, pretrained=False)
    values = {
        "architecture": factory,
        "options": options,
        "classes": classes,
        "input_size": getattr(network.module, "input_size", (480, 640)),
        "normalization": getattr(network.module, "normalization", IMAGENET),
        "thermal": ThermalHandling() if network.uses_thermal else None,
    }
    return ModelSpec.validate_values(values, factory)


def convert_to_float16(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Convert the floating-point tensors of `state` to float16, except those that overflow it."""
    return {
        key: t.half() if t.is_floating_point() and t.half().isfinite().all() else t
        for key, t in state.items()
    }


def save_model(
    path: Path, spec: ModelSpec, state: Mapping[str, Tensor], activations: str | None = None
) -> None:
    """Write a model file atomically.

    Args:
        path: The .safetensors file to write.
        spec: The specification to store in the metadata.
        state: The network's `state_dict`. Unmodified DINOv2 weights are omitted.
        activations: The INT8 calibration, as JSON.

    Raises:
        UserError: A tensor contains NaN or infinity.
    """
    weights = {}
    for key, tensor in remove_published_weights(state).items():
        if not tensor.isfinite().all():
            raise UserError(f"the weights hold NaN or infinity in '{key}'")
        # safetensors ignores strides, so convert any training memory format to C order.
        weights[key] = tensor.detach().cpu().numpy().copy(order="C")
    checksum = compute_weights_checksum(weights[key] for key in sorted(weights))
    metadata = {METADATA_KEY: spec.to_json(), "weights_sha256": checksum}
    if activations:
        metadata[ACTIVATIONS_KEY] = activations
    with write_atomically(path) as partial_path:
        partial_path.write_bytes(save(weights, metadata))


def load_network(model: ModelFile) -> Network:
    """Return the float32 network of `model`, on the CPU and in eval mode.

    Raises UserError if `model` is an ONNX export or its weights do not match its architecture.
    """
    if model.export:
        raise UserError(f"{model.path} is an export; use the model file that it came from")
    return create_network_from_state(model.spec, load_file(model.weights_path), model.path)


def create_network_from_state(
    spec: ModelSpec, state: Mapping[str, Tensor], source: object
) -> Network:
    """Return a float32 network with a copy of `state`, on the CPU and in eval mode.

    Raises UserError, naming `source`, if `state` does not match the architecture of `spec`.
    """
    # The meta device skips the random initialization, but a user's network may compute constants.
    with torch.device("cpu" if spec.is_custom else "meta"):
        network = create_network(spec.architecture, len(spec.classes), spec.options)
    expected = network.state_dict()
    if any(key.startswith(STATE_PREFIX) for key in expected):
        state = restore_published_weights(state)
    validate_state_dict(state, expected, source)
    copies = {key: state[key].to("cpu", expected[key].dtype, copy=True) for key in expected}
    network.load_state_dict(copies, assign=True)
    return network.eval()
