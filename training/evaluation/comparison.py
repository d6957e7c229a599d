"""Comparison of two models on the same held-out, model-labelled frames."""

from typing import Any

import numpy as np

from spidermesh_ros.inference.segmenter import Segmenter
from spidermesh_ros.models.model_file import ModelFile
from spidermesh_ros.render.colors import render_result_overlay
from spidermesh_ros.render.mosaic import render_titled_tile
from spidermesh_ros.utils.sampling import sample_evenly
from spidermesh_training.data.dataset import Dataset, Sample
from spidermesh_training.evaluation.report import render_page
from spidermesh_training.evaluation.scoring import score_labeller
from spidermesh_training.evaluation.visualization import encode_data_url, render_labels

FORMAT = 1
_GALLERY_SIZE = 8


def compare_models(
    before: ModelFile, after: ModelFile, dataset: Dataset, scaling: dict[str, Any]
) -> tuple[dict[str, Any], str]:
    """Score the models `before` and `after` adaptation on the held-out splits of `dataset`.

    `scaling` overrides the thermal scaling of both models.

    Returns:
        The metrics, whose key "improved" tells whether `after` is better, and an HTML report.
    """
    samples = [sample for split in dataset.held_out_splits.values() for sample in split.samples]
    # With precision "auto", only a bundled model would run in INT8.
    models = {
        name: Segmenter.load(file, thermal=scaling, throughput=True, precision="float32")
        for name, file in (("before", before), ("after", after))
    }
    metrics: dict[str, Any] = {"format": FORMAT, "frames": len(samples)}
    metrics["model_labelled_by"] = dataset.file.model_labelled_by
    for name, model in models.items():
        class_map = dataset.create_class_map(model.classes)
        metrics[name] = score_labeller(model, class_map, dataset, samples, in_parallel=True)
    metrics["improved"] = _is_better(metrics["after"], metrics["before"], dataset, models["before"])

    def render_row(sample: Sample) -> dict[str, str]:
        frame, tiles = dataset.read_frame(sample), []
        for name, model in models.items():
            overlay = render_result_overlay(model(frame.rgb, frame.thermal), model.spec.classes)
            tiles.append(render_titled_tile(overlay, name.capitalize()))
        tiles.append(render_titled_tile(render_labels(frame, dataset), "Model-labelled"))
        return {"name": sample.name, "image": encode_data_url(np.hstack(tiles))}

    rows = [render_row(sample) for sample in sample_evenly(samples, _GALLERY_SIZE)]
    return metrics, render_page("comparison.html.j2", metrics=metrics, frames=rows)


def _is_better(
    after: dict[str, Any], before: dict[str, Any], dataset: Dataset, start_model: Segmenter
) -> bool:
    """Return whether mIoU rose without a net IoU loss on the classes of `start_model`.

    The second condition keeps gains on new classes from masking a regression on the existing ones.
    """
    class_map = dataset.create_class_map(start_model.classes)
    names = [class_map.data[index] for index in class_map.matched]
    gains = [after["iou"][n] - before["iou"][n] for n in names if before["iou"][n] is not None]
    return bool(before["miou"] is not None and after["miou"] > before["miou"] and sum(gains) >= 0)
