"""Measures the speed of `spidermesh train`: `python scripts/benchmark_training.py [KEY=VALUE...]`.

It trains a `spidermesh-small` from random weights on generated frames, with the batch, the crop,
the augmentation and the losses of the recipe `spidermesh-street-distill`. The arguments override
recipe keys. `--recipe finetune` measures that recipe instead, unchanged.
"""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from devtools.samples import make_dataset
from spidermesh_ros import DEFAULT_MODEL
from spidermesh_ros.models.model_file import ModelFile
from spidermesh_ros.models.network_io import save_model
from spidermesh_ros.models.registry import create_network
from spidermesh_training.engine.loop import train_model
from spidermesh_training.recipe import load_recipe

STREET_RECIPE = "spidermesh-street-distill"
STREET_OVERRIDES = [
    "model={architecture: spidermesh-small, classes: street}",
    "model.thermal={equalize: true, trained_range: [8, 250]}",
    "mix=null",
    "augment.generated=0",
    "optimizer.average=0.9",
]


def write_large_teacher(path):
    """Write a `spidermesh-large` with random weights, which needs no download."""
    spec = ModelFile.open(DEFAULT_MODEL).spec.replace_fields(architecture="spidermesh-large")
    save_model(path, spec, create_network(spec.architecture, len(spec.classes)).state_dict())
    return path


def print_results(recipe):
    events = EventAccumulator(str(recipe.out / "tensorboard"), {"scalars": 0}).Reload()
    steps = events.Scalars("loss/main")
    losses, count = [step.value for step in steps], max(1, len(steps) // 10)
    print(
        f"main loss: {np.mean(losses[:count]):.3f} at first, {np.mean(losses[-count:]):.3f} at last"
    )
    # The last half excludes the start-up. A GPU's losses are logged in groups of 50 steps.
    first, last = steps[len(steps) // 2 - 1], steps[-1]
    seconds = (last.wall_time - first.wall_time) / (last.step - first.step)
    print(f"{recipe.batch_size / seconds:.1f} crops a second, {1000 * seconds:.1f} ms a step")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--recipe", default=STREET_RECIPE)
    parser.add_argument(
        "--large-teacher", action="store_true", help=f"instead of {DEFAULT_MODEL}; random weights"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        data = make_dataset(directory / "data", train=24, val=2, size=(480, 640))
        overrides = [f"data={data}", f"out={directory / 'run'}", "steps=300", "validations=1"]
        overrides += ["checkpoint_seconds=1e6"]
        if arguments.recipe == STREET_RECIPE:
            teacher = DEFAULT_MODEL
            if arguments.large_teacher:
                teacher = write_large_teacher(directory / "teacher.safetensors")
            overrides += [*STREET_OVERRIDES, f"distill.model={teacher}"]
        recipe = load_recipe(arguments.recipe, [*overrides, *arguments.overrides])
        train_model(recipe)
        print_results(recipe)


if __name__ == "__main__":
    main()
