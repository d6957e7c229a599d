"""Prints a model's robustness to thermal transforms, road agreement and demand map statistics.

`python scripts/model_card.py DATA [MODEL]`
"""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))

from devtools.model_metrics import (
    THERMAL_TRANSFORMS,
    compute_road_agreement,
    measure_demand,
    read_val_frames,
    score_thermal_transform,
)
from spidermesh_ros import DEFAULT_MODEL, Segmenter
from spidermesh_training.data.layouts import open_dataset


def format_metrics(metrics):
    if "boxes" not in metrics:
        return f"mIoU {metrics['miou']:.1f}"
    found = {name: boxes["found"] for name, boxes in metrics["boxes"].items() if boxes["count"]}
    return ", ".join(f"{name} found {recall:.1f}" for name, recall in found.items())


if __name__ == "__main__":
    model = Segmenter.load(sys.argv[2] if len(sys.argv) > 2 else DEFAULT_MODEL, precision="float32")
    data = open_dataset(Path(sys.argv[1]))
    val = read_val_frames(data)
    for name, transform in THERMAL_TRANSFORMS.items():
        metrics = score_thermal_transform(model, data, transform)
        print(f"thermal {name}: {format_metrics(metrics)}")
    if "road" in model.classes:
        print(f"road from thermal alone agrees at {compute_road_agreement(model, val):.1f} IoU")
    for name, value in measure_demand(model, val).items():
        print(f"demand, {name}: {value:.3f}")
