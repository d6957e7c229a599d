"""Import of a plain ONNX segmentation model, by giving it the inputs and output of an export."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, compose, helper, numpy_helper

from spidermesh_ros.classes import Classes
from spidermesh_ros.errors import UserError, describe_error, prefix_errors
from spidermesh_ros.models.model_file import (
    EXPORT_KEY,
    IMPORT_TERMS,
    METADATA_KEY,
    ExportMetadata,
    ModelSpec,
    Normalization,
)
from spidermesh_ros.sensors.thermal import ThermalHandling
from spidermesh_ros.utils.files import compute_file_checksum, write_atomically
from spidermesh_ros.utils.openvino_runtime import core

_PREFIX = "imported/"
_LABEL_LOGIT = 20  # gives a label map's class a probability of 1
_MIN_PROBABILITY = 1e-12
_TO_NCHW = (0, 3, 1, 2)


class _GraphEditor:
    """Appends nodes to a graph. It uses only operators that are alike in every opset from 9."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph = graph

    def add_node(self, operator: str, *inputs: Any, output: str = "", **attributes: Any) -> str:
        """Append a node and return its output's name. An array input becomes a constant."""
        prefix, names = f"spidermesh/{len(self.graph.node)}", []
        for index, value in enumerate(inputs):
            names.append(value if isinstance(value, str) else f"{prefix}/{index}")
            if not isinstance(value, str):
                self.graph.initializer.append(numpy_helper.from_array(np.asarray(value), names[-1]))
        self.graph.node.append(helper.make_node(operator, names, [output or prefix], **attributes))
        return output or prefix


def import_onnx(
    source: Path,
    classes: Classes,
    output: Path,
    normalization: Normalization,
    input_size: tuple[int, int] | None = None,
    bgr: bool = False,
) -> ModelSpec:
    """Convert a plain ONNX model to an export that `Segmenter.load` opens, and return its spec.

    Args:
        source: The model. It takes RGB, RGB with thermal as a fourth channel, or both as two
            inputs. Its first output holds logits, probabilities or class ids.
        classes: The model's classes, in id order.
        output: The .onnx file to write.
        normalization: The mean and standard deviation that the model was trained with.
        input_size: Height and width in pixels, required if the model's size is dynamic.
        bgr: Whether the model takes its colour channels as blue, green, red.

    Raises:
        UserError: The model is unreadable, or its inputs or output do not fit the arguments.
    """
    model = _read_model(source)
    with prefix_errors(source):
        size, uses_thermal = _replace_inputs(model.graph, normalization, input_size, bgr)
        values = {
            "architecture": "onnx",
            "classes": classes,
            "input_size": size,
            "normalization": normalization,
            "thermal": ThermalHandling(trained_range=(0, 255)) if uses_thermal else None,
            "terms": IMPORT_TERMS,
            "training": {"imported_from": source.name},
        }
        spec = ModelSpec.validate_values(values, "model")
        _replace_outputs(model.graph, _compute_example_output(model), len(classes))
    checksum = compute_file_checksum(source)
    export = ExportMetadata(precision="float32", align_corners=False, source_sha256=checksum)
    metadata = {METADATA_KEY: spec.to_json(), EXPORT_KEY: export.model_dump_json()}
    helper.set_model_props(model, metadata)
    with write_atomically(output) as path:
        onnx.save(model, path)
    return spec


def _read_model(source: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(source)
        onnx.checker.check_model(model)
    except OSError:
        raise
    except Exception as error:  # noqa: BLE001 - protobuf's and ONNX's errors share no base class
        cause = describe_error(error)[:150]
        raise UserError(f"{source} is damaged or not an ONNX model: {cause}") from None
    if any(entry.key == METADATA_KEY for entry in model.metadata_props):
        raise UserError(f"{source} is already a spidermesh export; pass it as the model")
    model = compose.add_prefix(model, _PREFIX, rename_functions=False)
    model.ir_version = max(model.ir_version, 4)  # before that, each constant had to be an input
    return model


def _replace_inputs(
    graph: onnx.GraphProto, normalization: Normalization, size: tuple[int, int] | None, bgr: bool
) -> tuple[tuple[int, int], bool]:
    """Feed the model from uint8 inputs; return their size and whether one is thermal."""
    constants = {tensor.name for tensor in graph.initializer}
    ports = [port for port in graph.input if port.name not in constants]
    shapes = [[max(0, d.dim_value) for d in port.type.tensor_type.shape.dim] for port in ports]
    description = ", ".join(
        f"{p.name.removeprefix(_PREFIX)} {s}" for p, s in zip(ports, shapes, strict=True)
    )
    if not 1 <= len(ports) <= 2 or any(len(shape) != 4 or shape[0] > 1 for shape in shapes):
        raise UserError(f"expected one or two image inputs with a batch of 1, not {description}")
    is_nhwc = shapes[0][1] not in (1, 3, 4) and shapes[0][3] in (1, 3, 4)
    counts = [shape[3 if is_nhwc else 1] or 3 for shape in shapes]
    colors = [2, 1, 0] if bgr else [0, 1, 2]
    if counts in ([3], [4]):
        channels = [[*colors, 3][: counts[0]]]
    elif sorted(counts) in ([1, 3], [3, 3]):
        is_swapped = counts[0] == 1 or (counts[1] == 3 and "rgb" in ports[1].name.lower())
        channels = [colors, [3] * min(counts)][:: -1 if is_swapped else 1]
    else:
        raise UserError(f"expected RGB, with or without thermal, as the input, not {description}")
    height, width = shapes[0][1:3] if is_nhwc else shapes[0][2:]
    if height and width and size not in (None, (height, width)):
        raise UserError(f"its input is fixed at {height} by {width}; omit --input-size")
    if not (size or (height and width)):
        raise UserError("its input size is dynamic; set --input-size HEIGHT WIDTH")
    size = size or (height, width)

    editor, original_nodes = _GraphEditor(graph), list(graph.node)
    for field in ("node", "input", "value_info"):
        graph.ClearField(field)  # type: ignore[arg-type]
    uses_thermal = any(3 in indices for indices in channels)
    graph.input.append(helper.make_tensor_value_info("rgb", TensorProto.UINT8, [1, *size, 3]))
    pixels = editor.add_node("Cast", "rgb", to=TensorProto.FLOAT)
    if uses_thermal:
        graph.input.append(helper.make_tensor_value_info("thermal", TensorProto.UINT8, [1, *size]))
        thermal = editor.add_node("Cast", "thermal", to=TensorProto.FLOAT)
        thermal = editor.add_node("Reshape", thermal, np.array([1, *size, 1], np.int64))
        pixels = editor.add_node("Concat", pixels, thermal, axis=3)
    mean, std = 255 * np.array([normalization.mean, normalization.std], np.float32)
    for port, indices in zip(ports, channels, strict=True):
        image = editor.add_node("Gather", pixels, np.array(indices, np.int64), axis=3)
        element_type = port.type.tensor_type.elem_type
        if element_type != TensorProto.UINT8:  # such a model normalizes its input itself
            image = editor.add_node(
                "Div", editor.add_node("Sub", image, mean[indices]), std[indices]
            )
        image = image if is_nhwc else editor.add_node("Transpose", image, perm=_TO_NCHW)
        editor.add_node("Cast", image, to=element_type, output=port.name)
    graph.node.extend(original_nodes)
    return size, uses_thermal


def _compute_example_output(model: onnx.ModelProto) -> np.ndarray:
    """Return the model's first output for random pixels."""
    random, settings = np.random.default_rng(0), {"INFERENCE_PRECISION_HINT": "f32"}
    try:
        compiled = core.compile_model(core.read_model(model.SerializeToString()), "CPU", settings)
        images = [random.integers(0, 256, list(port.shape), np.uint8) for port in compiled.inputs]
        return np.array(compiled(images)[0])
    except RuntimeError as error:
        raise UserError(f"it does not run: {describe_error(error)[-200:]}") from None


def _replace_outputs(graph: onnx.GraphProto, example: np.ndarray, class_count: int) -> None:
    """Convert the first output, whose values are like `example`, to float32 1xCxHxW logits."""
    editor, is_label_map = _GraphEditor(graph), example.dtype.kind != "f"
    sides = [side for side in example.shape if side != 1]
    maps = editor.add_node("Cast", graph.output[0].name, to=TensorProto.FLOAT)
    if len(sides) == 2 and (example.max() < class_count if is_label_map else class_count == 2):
        size = sides
        maps = editor.add_node("Reshape", maps, np.array([1, 1, *size], np.int64))
        if is_label_map:
            ids = np.arange(class_count, dtype=np.float32).reshape(1, -1, 1, 1)
            distance = editor.add_node("Abs", editor.add_node("Sub", maps, ids))
            maps = editor.add_node(
                "Mul", editor.add_node("Sign", distance), np.float32(-_LABEL_LOGIT)
            )
        elif is_probability := bool(example.min() >= 0 and example.max() <= 1):
            maps = editor.add_node(
                "Concat", editor.add_node("Sub", np.float32(1), maps), maps, axis=1
            )
        else:
            maps = editor.add_node("Mul", maps, np.array([0, 1], np.float32).reshape(1, 2, 1, 1))
    elif len(sides) == 3 and class_count in (sides[0], sides[2]) and not is_label_map:
        axis = 0 if sides[0] == class_count else 2
        size = sides[:2] if axis else sides[1:]
        maps = editor.add_node("Reshape", maps, np.array([1, *sides], np.int64))
        maps = editor.add_node("Transpose", maps, perm=_TO_NCHW) if axis else maps
        sums = example.reshape(sides).sum(axis)
        is_probability = bool(example.min() >= 0 and np.allclose(sums, 1, atol=0.01))
    else:
        raise UserError(
            f"its first output, {example.dtype} {example.shape}, is not a map of the "
            f"{class_count} classes that --classes names"
        )
    if not is_label_map and is_probability:
        maps = editor.add_node("Log", editor.add_node("Add", maps, np.float32(_MIN_PROBABILITY)))
    editor.add_node("Identity", maps, output="logits")
    graph.ClearField("output")
    shape = [1, class_count, *size]
    graph.output.append(helper.make_tensor_value_info("logits", TensorProto.FLOAT, shape))
