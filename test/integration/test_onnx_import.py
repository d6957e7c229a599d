"""`spidermesh import` of plain ONNX segmentation models."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from spidermesh_ros import Segmenter

RANDOM = np.random.default_rng(0)
SIZE = (32, 48)
RGB, THERMAL = (RANDOM.integers(0, 256, shape, np.uint8) for shape in ((*SIZE, 3), SIZE))
WEIGHTS = RANDOM.normal(size=(5, 4, 1, 1)).astype(np.float32)
MEAN, STD = np.array([120, 110, 100, 60]), np.array([60, 50, 70, 30])
NORMALIZATION = "--mean=120,110,100,60", "--std=60,50,70,30"
RGB_INPUT = {"rgb": [1, 3, *SIZE]}


@pytest.fixture
def create_command(tmp_path):
    """A function that saves a 1x1 convolution and returns the command that imports it."""

    def save_model(
        inputs, weights, before=("Identity", {}), after=("Identity", {}), classes="pst900"
    ):
        nodes = [
            helper.make_node("Concat", list(inputs), ["joined"], axis=1),
            helper.make_node(before[0], ["joined"], ["image"], **before[1]),
            helper.make_node("Conv", ["image", "weights"], ["scores"]),
            helper.make_node(after[0], ["scores"], ["logits"], **after[1]),
        ]
        output_type = TensorProto.INT64 if after[0] == "ArgMax" else TensorProto.FLOAT
        graph = helper.make_graph(
            nodes,
            "plain",
            [helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in inputs.items()],
            [helper.make_tensor_value_info("logits", output_type, [None] * 4)],
            [numpy_helper.from_array(weights, "weights")],
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
        onnx.save(model, tmp_path / "plain.onnx")
        return "import", tmp_path / "plain.onnx", "--classes", classes, "--out", tmp_path / "m.onnx"

    return save_model


def assert_matches_convolution(path, channels, backend="openvino", has_confidence=True):
    pixels = ((np.dstack([RGB, THERMAL]) - MEAN) / STD)[:, :, channels]
    logits = pixels @ WEIGHTS[:, : len(channels), 0, 0].T
    result = Segmenter.load(path, backend, "cpu", precision="float32", threads=1)(RGB, THERMAL)
    assert (result.labels == logits.argmax(2)).mean() > 0.999
    if has_confidence:
        expected = 255 * np.exp(logits).max(2) / np.exp(logits).sum(2)
        np.testing.assert_allclose(result.confidence, expected, atol=2)


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
@pytest.mark.parametrize(
    ("inputs", "options", "channels"),
    [
        (RGB_INPUT, [], [0, 1, 2]),
        ({"x": ["n", 3, "h", "w"]}, ["--bgr", "--input-size", *SIZE], [2, 1, 0]),
        ({"x": [1, 4, *SIZE]}, [], [0, 1, 2, 3]),
        ({"thermal": [1, 1, *SIZE], **RGB_INPUT}, [], [3, 0, 1, 2]),
    ],
)
def test_inputs_are_normalized_and_ordered(inputs, options, channels, backend, create_command, cli):
    command = create_command(inputs, WEIGHTS[:, : len(channels)])
    cli(*command, *NORMALIZATION, *options)
    assert_matches_convolution(command[-1], channels, backend)


@pytest.mark.parametrize(
    "after",
    [("Softmax", {"axis": 1}), ("ArgMax", {"axis": 1}), ("Transpose", {"perm": [0, 2, 3, 1]})],
)
def test_probabilities_ids_and_channels_last_become_logits(after, create_command, cli):
    before = "Transpose", {"perm": [0, 3, 1, 2]}
    command = create_command({"x": [1, *SIZE, 3]}, WEIGHTS[:, :3], before, after)
    cli(*command, *NORMALIZATION)
    assert_matches_convolution(command[-1], [0, 1, 2], has_confidence=after[0] != "ArgMax")


@pytest.mark.parametrize("activation", ["Identity", "Sigmoid"])
def test_single_channel_output_has_two_classes(activation, create_command, cli, tmp_path):
    (tmp_path / "classes.txt").write_text("background\nroad\n")
    command = create_command(
        RGB_INPUT, WEIGHTS[:1, :3], after=(activation, {}), classes=tmp_path / "classes.txt"
    )
    cli(*command, "--mean=0.5", "--std=0.5")
    labels = Segmenter.load(command[-1], precision="float32", threads=1)(RGB).labels
    assert (labels == ((RGB - 127.5) @ WEIGHTS[0, :3, 0, 0] > 0)).mean() > 0.999


def test_invalid_imports_name_the_cause(create_command, cli_error):
    command = create_command(RGB_INPUT, WEIGHTS[:4, :3])
    assert "needs --mean and --std" in cli_error(*command)
    assert "--std takes" in cli_error(*command, "--mean=0")
    assert "the 5 classes" in cli_error(*command, *NORMALIZATION)
    assert "fixed at 32 by 48" in cli_error(*command, *NORMALIZATION, "--input-size", 64, 64)
    command = create_command({"x": [1, 3, "h", "w"]}, WEIGHTS[:, :3])
    assert "--input-size" in cli_error(*command, *NORMALIZATION)
    command[1].write_text("not a model")
    assert "not an ONNX model" in cli_error(*command, *NORMALIZATION)
    assert not command[-1].exists()
