"""Conversion of a model file to ONNX, with a static shape and operators that TensorRT supports."""

import logging
import warnings
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn
from torch.torch_version import TorchVersion

from spidermesh_ros.errors import UserError
from spidermesh_ros.inference.optimization.graph import DeployedGraph
from spidermesh_ros.inference.optimization.quantization import Int8Conv
from spidermesh_ros.models.model_file import (
    EXPORT_KEY,
    METADATA_KEY,
    ExportMetadata,
    ModelFile,
    ModelSpec,
)
from spidermesh_ros.models.network_io import load_network

_OPSET = 18


def write_onnx(
    file: ModelFile, spec: ModelSpec, path: Path, precision: str = "float32", head: str = "main"
) -> None:
    """Write an ONNX file with uint8 inputs and float32 outputs.

    Args:
        file: The source model.
        spec: The input size and the metadata of the ONNX file.
        path: The file to write.
        precision: "float32", "float16", or "int8", which needs `file.activations`.
        head: "main" or "auxiliary".

    Raises:
        UserError: `file` is itself an export, or torch is older than 2.7.
    """
    if TorchVersion(torch.__version__) < "2.7.0a0":  # older exporters fail with recent onnxscript
        raise UserError(f"export needs torch 2.7 or newer, and this is {torch.__version__}")
    activations = file.activations if precision == "int8" else None
    graph = DeployedGraph(load_network(file), spec, head, activations)
    model = _convert_to_onnx(graph, torch.float16 if precision == "float16" else torch.float32)
    # Remove the stack traces, which contain local paths, that the exporter attaches to each node.
    proto = model.graph
    for part in (proto, *proto.node, *proto.value_info, *proto.input, *proto.output):
        part.ClearField("metadata_props")
    export = ExportMetadata(
        precision=precision,  # type: ignore[arg-type]
        align_corners=graph.network.align_corners,
        source_sha256=file.weights_sha256,
    )
    metadata = {METADATA_KEY: spec.to_json(), EXPORT_KEY: export.model_dump_json()}
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, path)


def _convert_to_onnx(graph: DeployedGraph, dtype: torch.dtype) -> onnx.ModelProto:
    example = graph.create_example_inputs()
    with torch.no_grad():
        output_count = len(graph(*example))
    for module in graph.modules():
        if isinstance(module, Int8Conv):
            module.use_signed_inputs()  # TensorRT has no unsigned quantization
    graph.to(dtype).register_forward_hook(_cast_outputs_to_float32)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's internal deprecation warnings
        program = torch.onnx.export(
            graph,
            example,
            input_names=["rgb", "thermal"][: len(example)],
            output_names=["logits", "demand_rgb", "demand_thermal"][:output_count],
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    return program.model_proto


def _cast_outputs_to_float32(
    _module: nn.Module, _inputs: object, outputs: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    return tuple(output.float() for output in outputs)
