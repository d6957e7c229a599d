"""Calibration of a model's INT8 activation ranges on camera frames."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from spidermesh_ros.inference.optimization.graph import Normalize
from spidermesh_ros.inference.optimization.quantization import measure_activations
from spidermesh_ros.inference.preprocess import preprocess_images
from spidermesh_ros.inference.segmenter import ImagePair
from spidermesh_ros.models.model_file import ModelFile, ModelSpec
from spidermesh_ros.models.network_io import load_network

CALIBRATION_FRAME_COUNT = 48


def calibrate_activations(frames: Iterable[ImagePair], file: ModelFile, spec: ModelSpec) -> str:
    """Return the activation statistics of `file` on `frames`, preprocessed per `spec`, as JSON.

    The ranges must also hold during a camera failure, so each camera is dropped in one frame of 8.
    """
    normalize = Normalize(spec.normalization)

    def generate_inputs() -> Iterator[tuple[Tensor, Tensor | None]]:
        for index, (rgb, thermal) in enumerate(frames):
            if spec.thermal and rgb is not None and thermal is not None:
                rgb = None if index % 8 == 3 else rgb
                thermal = None if index % 8 == 7 else thermal
            images = preprocess_images(
                rgb, thermal, spec.input_size, spec.thermal
            ).create_network_inputs()
            yield normalize(*(torch.from_numpy(image)[None] for image in images))

    return measure_activations(load_network(file), generate_inputs())
