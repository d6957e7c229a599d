"""ONNX exports in float32, float16 and INT8, each validated against its source model."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from spidermesh_ros.errors import UserError
from spidermesh_ros.inference.backends.onnx_conversion import write_onnx
from spidermesh_ros.inference.int8_calibration import calibrate_activations
from spidermesh_ros.inference.optimization.graph import DeployedGraph
from spidermesh_ros.inference.segmenter import ImagePair, Segmenter
from spidermesh_ros.models.layers import resize_like
from spidermesh_ros.models.model_file import ModelFile, ModelSpec
from spidermesh_ros.models.network_io import load_network
from spidermesh_ros.synthetic.scene import Street

_MIN_LABEL_AGREEMENT = {"float32": 0.999, "float16": 0.995}
_MAX_PROBABILITY_ERROR = {"float32": 2, "float16": 16}  # in 1/255, for any class at any pixel
_MAX_FLOAT16_ACTIVATION = torch.finfo(torch.float16).max / 2  # a margin for other frames
_CLASS_LOSS_FACTOR = 3  # the IoU loss allowed for one class, as a multiple of `max_loss`


def export_float(file: ModelFile, spec: ModelSpec, path: Path, precision: str) -> str:
    """Write a float export, and return a summary of its difference from the `eager` back end.

    Args:
        file: The source model.
        spec: The input size, preprocessing and metadata of the export.
        path: The ONNX file to write.
        precision: "float32" or "float16".

    Raises:
        UserError: The export's results differ from the source's, or the model overflows float16.
    """
    views = (Street().render_view(2 + daylight, daylight)[:2] for daylight in (1, 0))
    frames = [[cv2.resize(image, spec.input_size[::-1]) for image in view] for view in views]
    if precision == "float16":
        _validate_float16_range(file, spec, frames)
    write_onnx(file, spec, path, precision)
    return _compare_with_source(path, file, spec, frames)


def _validate_float16_range(
    file: ModelFile, spec: ModelSpec, frames: Iterable[list[np.ndarray]]
) -> None:
    """Raise UserError for an overflow, which CPU runtimes hide since they compute in float32."""

    def validate_output(_module: nn.Module, _inputs: object, output: object) -> None:
        peak = float(output.abs().max()) if isinstance(output, Tensor) else 0
        if peak > _MAX_FLOAT16_ACTIVATION:
            raise UserError(
                f"an activation of {file.path.name} reaches {peak:.3g}, which is too large for "
                "float16; export it in float32"
            )

    graph = DeployedGraph(load_network(file), spec, "main")
    for module in graph.modules():
        module.register_forward_hook(validate_output)
    with torch.no_grad():
        for images in frames:
            graph(*(torch.from_numpy(image)[None] for image in images[: 2 if spec.thermal else 1]))


def _compare_with_source(
    path: Path, file: ModelFile, spec: ModelSpec, frames: Iterable[list[np.ndarray]]
) -> str:
    exported = Segmenter.load(path, device="cpu")
    export = ModelFile.open(path).export
    assert export
    source = Segmenter.load(file, "eager", "cpu", spec.input_size)
    agreement, error = 1.0, 0.0
    for rgb, thermal in frames:
        result, expected = exported(rgb, thermal), source(rgb, thermal)
        agreement = min(agreement, float(np.mean(result.labels == expected.labels)))
        coarse, reference = (
            torch.tensor(each.get_network_logits())[None] for each in (result, expected)
        )
        resized = resize_like(coarse, reference, export.align_corners)
        error = max(error, 255 * float((resized.softmax(1) - reference.softmax(1)).abs().max()))
    summary = f"{agreement:.3%} of labels equal the source's; max probability error {error:.1f}/255"
    precision = export.precision
    if agreement < _MIN_LABEL_AGREEMENT[precision] or error > _MAX_PROBABILITY_ERROR[precision]:
        raise UserError(f"the export differs from its source, so nothing was written: {summary}")
    return summary


def export_int8(
    file: ModelFile,
    spec: ModelSpec,
    path: Path,
    calibration: Iterable[ImagePair],
    score: Callable[[Segmenter], dict[str, Any]],
    max_loss: float,
) -> str:
    """Write an INT8 export, and return a summary of its accuracy loss.

    Args:
        file: The source model.
        spec: The input size, preprocessing and metadata of the export.
        path: The ONNX file to write.
        calibration: The frames on which activation ranges are measured.
        score: Returns a model's `miou` and `iou` on frames that are not in `calibration`.
        max_loss: The maximum mIoU loss, in percentage points. One class may lose 3 times that.

    Raises:
        UserError: The loss exceeds `max_loss`, or the scored frames have no labelled pixel.
    """

    def score_model(model: ModelFile | Path, precision: str) -> dict[str, Any]:
        arguments = model, "auto", "cpu", spec.input_size, None, dict(spec.thermal or {})
        return score(Segmenter.load(*arguments, throughput=True, precision=precision))

    before = score_model(file, "float32")
    if before["miou"] is None:
        raise UserError("the val split has no labelled pixel to check the export on")
    calibrated = replace(file, activations=calibrate_activations(calibration, file, spec))
    write_onnx(calibrated, spec.replace_fields(scores={}), path, "int8")
    after = score_model(path, "int8")
    losses = {n: iou - after["iou"][n] for n, iou in before["iou"].items() if iou is not None}
    worst = max(losses, key=lambda name: losses[name])
    summary = (
        f"val mIoU {before['miou']:.2f} becomes {after['miou']:.2f} in INT8; "
        f"the class with the largest IoU loss is {worst}, at {-losses[worst]:+.2f}"
    )
    if before["miou"] - after["miou"] > max_loss or losses[worst] > _CLASS_LOSS_FACTOR * max_loss:
        raise UserError(f"{summary}. Nothing was written; --max-loss sets what is acceptable")
    return summary
