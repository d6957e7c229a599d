"""The conditions under which TensorRT's ONNX parser accepts a graph.

They follow onnx-tensorrt 11.5: docs/operators.md for the operators and their types, which 10.3
(JetPack 6) supports too; onnxOpCheckers.cpp for the attributes; ModelImporter.cpp for UINT8; and
onnxOpImporters.cpp for quantization. Only the operators that an export may need are listed.
"""

import onnx
from onnx import TensorProto, helper, numpy_helper

FLOATS = {TensorProto.FLOAT, TensorProto.FLOAT16}
NUMBERS = FLOATS | {TensorProto.INT32, TensorProto.INT64}
# The supported types of each operator's first input.
INPUT_TYPES = {
    **dict.fromkeys(("BatchNormalization", "Conv", "Erf", "Gemm", "LayerNormalization"), FLOATS),
    **dict.fromkeys(("LeakyRelu", "MatMul", "MaxPool", "QuantizeLinear", "Resize"), FLOATS),
    **dict.fromkeys(("Sigmoid", "Softmax"), FLOATS),
    **dict.fromkeys(("Add", "Concat", "Div", "Gather", "Mul", "ReduceMax", "ReduceMean"), NUMBERS),
    **dict.fromkeys(("Relu", "Reshape", "Slice", "Split", "Squeeze", "Transpose"), NUMBERS),
    "Unsqueeze": NUMBERS,
    "Cast": NUMBERS | {TensorProto.UINT8},
    "DequantizeLinear": {TensorProto.INT8},
}
ATTRIBUTE_VALUES = {
    ("Resize", "mode"): (b"nearest", b"linear"),
    ("Resize", "coordinate_transformation_mode"): (
        b"half_pixel",
        b"pytorch_half_pixel",
        b"asymmetric",
        b"align_corners",
    ),
    ("Resize", "antialias"): (0,),
    ("Resize", "exclude_outside"): (0,),
    ("Resize", "keep_aspect_ratio_policy"): (b"stretch",),
    ("MaxPool", "dilations"): ([1, 1],),
    ("BatchNormalization", "training_mode"): (0,),
}
OPERATORS_WITH_CONSTANT_AXES = ("ReduceMax", "ReduceMean", "Squeeze", "Unsqueeze")


def find_tensorrt_violations(model):
    """Return a set with a description of each rule that the ONNX `model` violates."""
    onnx.checker.check_model(model, full_check=True)
    graph = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    types = {name: tensor.data_type for name, tensor in constants.items()}
    for value in (*graph.input, *graph.value_info, *graph.output):
        types[value.name] = value.type.tensor_type.elem_type
    violations = {
        f"opset '{opset.domain}' {opset.version}"
        for opset in model.opset_import
        if opset.domain or not 9 <= opset.version <= 20
    }
    for node in graph.node:
        violations |= {f"{node.op_type}: {cause}" for cause in _check_node(node, types, constants)}
    return violations


def _check_node(node, types, constants):
    if node.op_type not in INPUT_TYPES:
        yield "unlisted operator"
        return
    if types[node.input[0]] not in INPUT_TYPES[node.op_type]:
        yield f"{TensorProto.DataType.Name(types[node.input[0]])} input"
    if types[node.output[0]] == TensorProto.UINT8:
        yield "UINT8 output"
    if node.op_type != "Split" and any(node.output[1:]):
        yield "optional output"
    for attribute in node.attribute:
        value = helper.get_attribute_value(attribute)
        if value not in ATTRIBUTE_VALUES.get((node.op_type, attribute.name), [value]):
            yield f"{attribute.name}={value}"
    if node.op_type in OPERATORS_WITH_CONSTANT_AXES and not {*node.input[1:]} <= constants.keys():
        yield "variable axes"
    if node.op_type.endswith("uantizeLinear"):
        scale, zero_point = (numpy_helper.to_array(constants[name]) for name in node.input[1:])
        if zero_point.any() or zero_point.size != scale.size or (scale <= 0).any():
            yield "invalid scale or zero point"
