"""The lines that describe a run before its first step."""

from collections import Counter
from collections.abc import Iterator

import torch

from spidermesh_ros.classes import get_class_names
from spidermesh_ros.models.model_file import ModelSpec
from spidermesh_training.data.selection import Selection
from spidermesh_training.engine.initialization import ModelInitializer
from spidermesh_training.recipe import Recipe


def format_run_summary(frames: Selection, spec: ModelSpec, step: int, device: torch.device) -> str:
    """Return one line with the architecture, device and frame counts of a run that is at `step`."""
    counts = Counter[str]()
    for source in frames.sources:
        teacher = source.dataset.file.model_labelled_by
        counts["model-labelled" if teacher else "labelled"] += len(source.samples)
    parts = [f"{counts['labelled']} labelled frames", f"{len(frames.unlabelled)} unlabelled"]
    if counts["model-labelled"]:
        parts.append(f"{counts['model-labelled']} model-labelled")
    validation = f"{len(frames.validation)} to choose the best weights"
    fallback = "no val split (the last weights are kept)"
    parts.append(validation if frames.validation else fallback)
    action = f"Resuming at step {step}" if step else "Training"
    return f"{action}: {spec.architecture} on {device}, {', '.join(parts)}"


def describe_classes_and_cameras(
    frames: Selection, spec: ModelSpec, start: ModelInitializer, recipe: Recipe
) -> Iterator[str]:
    """Yield lines on the class mappings, and on the cameras and classes that the data lacks."""
    if start.inheritance:
        yield from start.inheritance.describe_mapping("the start model", "the new one")
    for source in frames.sources:
        yield from source.class_map.describe_mapping(data=source.name)
        for camera in ("rgb", "thermal") if spec.thermal else ():
            if not any(getattr(sample, camera) for sample in source.samples):
                yield f"{source.name} has no {camera} images"
    pixels = zip(get_class_names(spec.classes), frames.class_pixels, strict=True)
    kept = (
        get_class_names(start.file.spec.classes) if start.file and recipe.model.keep_classes else []
    )
    if absent := [name for name, count in pixels if not count and name not in kept]:
        yield f"No label has a pixel of: {', '.join(absent)}"
