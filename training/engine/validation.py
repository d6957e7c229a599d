"""Validation during training, through the deployed inference path and across all processes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor

from spidermesh_ros.errors import UserError
from spidermesh_ros.inference.backends.by_size import BackendsBySize
from spidermesh_ros.inference.backends.torch_backend import TorchBackend
from spidermesh_ros.inference.letterbox import Size
from spidermesh_ros.inference.segmenter import Segmenter
from spidermesh_ros.models.model_file import ModelSpec
from spidermesh_ros.models.network_io import create_network_from_state
from spidermesh_ros.utils.sampling import sample_evenly
from spidermesh_training.data.selection import Selection
from spidermesh_training.evaluation.scoring import score_frames, summarize_scores
from spidermesh_training.evaluation.visualization import render_frame_mosaic

_VISUALIZATION_COUNT = 3


def validate_weights(
    weights: Mapping[str, Tensor], spec: ModelSpec, frames: Selection, accelerator: Accelerator
) -> tuple[dict[str, Any], list[np.ndarray]]:
    """Score `weights`, a state dict for `spec`, on `frames.validation`.

    Returns:
        The scores over all processes' frames, and visualizations of up to three frames.

    Raises:
        UserError: Every validation pixel has the ignore label.
    """

    def create_backend(size: Size) -> TorchBackend:
        network = create_network_from_state(spec, weights, "the trained weights")
        sized = spec.replace_fields(input_size=size)
        return TorchBackend(network, sized, "main", accelerator.device, "float32")

    backends = BackendsBySize(spec.input_size, create_backend(spec.input_size), create_backend)
    segmenter = Segmenter(spec, backends)
    # Shards may differ in length. Padding them, as samplers do, would count a frame twice.
    dataset, class_map = frames.sources[0].dataset, frames.sources[0].class_map
    shard = frames.validation[accelerator.process_index :: accelerator.num_processes]
    scored = gather_object(score_frames({"": segmenter}, class_map, dataset, shard)[""])
    scores = summarize_scores(scored, class_map)
    if scores["miou"] is None:
        raise UserError("every pixel of the validation frames is marked as ignored")
    samples = sample_evenly(shard, _VISUALIZATION_COUNT)
    return scores, [render_frame_mosaic(segmenter, dataset, sample) for sample in samples]
