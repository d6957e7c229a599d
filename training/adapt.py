"""The `adapt` command: fine-tuning a model on pseudo-labels of unlabelled recordings."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spidermesh_ros.bags.files import is_bag
from spidermesh_ros.classes import ClassFile, find_class_file, get_class_names
from spidermesh_ros.errors import UserError
from spidermesh_ros.models.model_file import ModelFile
from spidermesh_ros.sensors.camera_setup import open_camera_setup
from spidermesh_ros.sensors.thermal import enable_8_bit_scaling
from spidermesh_ros.settings import Settings
from spidermesh_ros.utils.output_directory import replace_outputs
from spidermesh_ros.utils.sampling import sample_evenly
from spidermesh_training.data.class_map import append_new_classes, select_relevant_pairs
from spidermesh_training.data.dataset import Sample
from spidermesh_training.data.layouts import open_pseudo_labelled_dataset
from spidermesh_training.engine.loop import train_model
from spidermesh_training.engine.pretrained import Runtime
from spidermesh_training.evaluation.comparison import compare_models
from spidermesh_training.evaluation.evaluate import METRICS_FILENAME, REPORT_FILENAME
from spidermesh_training.labelling.job_identity import (
    combine_checksums,
    compute_bag_checksum,
    compute_option_checksums,
    compute_sample_checksums,
    get_model_identity,
)
from spidermesh_training.labelling.pseudo_labels import FrameSource, lock_job_directory, open_source
from spidermesh_training.labelling.teach import (
    PseudoLabelConfig,
    label_frames,
    open_dense_teacher,
    validate_name_pairs,
    validate_teachers,
)
from spidermesh_training.labelling.teachers.dino import TeacherSpec
from spidermesh_training.labelling.teachers.objects import DETECTOR_CLASSES
from spidermesh_training.recipe import load_recipe

MODEL_FILENAME = "model.safetensors"
_JOB_FILENAME = "adapting.json"
_VAL_FRACTION = 0.2
_MIN_FRAME_COUNT = 5


@dataclass(frozen=True)
class AdaptationConfig:
    """The inputs of an `adapt` job.

    Attributes:
        sources: Bags and image directories.
        rgb_topic: The bags' RGB topic, or None to detect it.
        thermal_topic: The bags' thermal topic, or None to detect it.
        settings: The node's settings, whose `model` is the model to start from.
        teaching: The teachers and classes for pseudo-labelling.
        frames: Approximate maximum number of frames to label.
        changes: Recipe overrides, each as KEY=VALUE.
    """

    sources: Sequence[Path]
    rgb_topic: str | None
    thermal_topic: str | None
    settings: Settings
    pseudo_labels: PseudoLabelConfig
    max_frame_count: int
    overrides: Sequence[str]


def adapt_model(job: AdaptationConfig, runtime: Runtime, out: Path) -> dict[str, Any]:
    """Extract and pseudo-label frames, fine-tune the start model, and compare the two models.

    Each stage resumes from the results of an earlier run in `out`. The better model, the metrics
    and a report are written to `out`.

    Returns:
        The metrics of `compare_models`.

    Raises:
        UserError: An input is invalid, there are too few frames, or `out` belongs to another job.
    """
    settings, config = job.settings, job.pseudo_labels
    start = ModelFile.open(settings.model)
    # A run with recipe overrides reuses the pseudo-labels, in its own run directory.
    run_name = (
        f"run-{zlib.crc32(repr(list(job.overrides)).encode()):08x}" if job.overrides else "run"
    )
    defaults = [f"data={out / 'taught'}", f"out={out / run_name}", f"model.start_from={start.path}"]
    recipe = load_recipe("adapt", [*defaults, *job.overrides])
    scaling = recipe.model.thermal | enable_8_bit_scaling(settings.thermal_changes)
    model_section = recipe.model.model_copy(update={"thermal": scaling})
    recipe = recipe.model_copy(update={"model": model_section})
    sources = [open_source(path) for path in job.sources if not is_bag(path)]
    target = _choose_classes(start, config, sources)
    validate_teachers(target, sources, config)
    with lock_job_directory(out, _get_job_identity(job, start, sources), _JOB_FILENAME):
        camera_setup = open_camera_setup(settings.registration, **settings.camera_arguments)
        parts = [_split_source(source._replace(camera_setup=camera_setup)) for source in sources]
        if bags := [path for path in job.sources if is_bag(path)]:
            parts.append(_extract_and_split_frames(bags, job, out / "frames"))
        splits = _sample_splits(parts, job.max_frame_count)
        dense = open_dense_teacher(config, runtime)
        label_frames(splits, target, dense, config, runtime, out / "taught")

        trained = train_model(recipe)
        dataset = open_pseudo_labelled_dataset(out / "taught")
        metrics, page = compare_models(start, ModelFile.open(trained), dataset, scaling)
        best = ModelFile.open(trained) if metrics["improved"] else start
        filenames = [MODEL_FILENAME, METRICS_FILENAME, REPORT_FILENAME]
        with replace_outputs(out, "adapt", filenames) as temporary:
            best.save_copy(temporary / MODEL_FILENAME)
            (temporary / METRICS_FILENAME).write_text(json.dumps(metrics, indent=1), "utf-8")
            (temporary / REPORT_FILENAME).write_text(page, encoding="utf-8")
    return metrics


def _get_job_identity(
    job: AdaptationConfig, start: ModelFile, directories: list[FrameSource]
) -> dict[str, Any]:
    checksums = compute_option_checksums(
        registration=job.settings.registration,
        body_mask=job.settings.body_mask,
        classes=job.pseudo_labels.classes,
    )
    by_path = {
        source.directory: combine_checksums(
            compute_sample_checksums(source.samples, source.dataset).values()
        )
        for source in directories
    }
    for number, path in enumerate(job.sources, start=1):
        checksums[f"source {number}"] = by_path.get(path) or compute_bag_checksum(path)
    checksums["the number of sources"] = str(len(job.sources))
    settings = job.settings.model_dump(exclude={"model", "device"}, exclude_defaults=True)
    return {
        "sources": [path.resolve() for path in job.sources],
        "topics": [job.rgb_topic, job.thermal_topic],
        "start": get_model_identity(start.path, start.weights_sha256),
        "settings": settings,
        "teaching": job.pseudo_labels.get_identity(),
        "frames": job.max_frame_count,
        "checksums": checksums,
    }


def _choose_classes(
    start: ModelFile, config: PseudoLabelConfig, sources: list[FrameSource]
) -> ClassFile:
    """Return the start model's classes plus the requested ones, or those of data and teacher."""
    class_lists = [source.dataset.classes for source in sources if source.dataset]
    if config.teacher:
        class_lists.append(TeacherSpec.from_file(config.teacher).classes)
    target = ClassFile(classes=start.spec.classes)
    for classes in [find_class_file(config.classes).classes] if config.classes else class_lists:
        new, target_names = ClassFile(classes=classes), get_class_names(target.classes)
        pairs = select_relevant_pairs(config.given_map, target_names, get_class_names(classes))
        target = ClassFile(classes=append_new_classes(target.classes, new, pairs))
    name_lists = [*map(get_class_names, class_lists), DETECTOR_CLASSES]
    validate_name_pairs(config.given_map, name_lists, target)
    return target


def _split_source(source: FrameSource) -> tuple[FrameSource, FrameSource]:
    """Hold out the last fifth for val; a random split would put neighbouring frames in train."""
    index = round(len(source.samples) * (1 - _VAL_FRACTION))
    train, val = source.samples[:index], source.samples[index:]
    return source._replace(samples=train), source._replace(samples=val)


def _extract_and_split_frames(
    bags: list[Path], job: AdaptationConfig, out: Path
) -> tuple[FrameSource, FrameSource]:
    """Extract `bags` into the data set at `out`, and return their train and val frames."""
    from spidermesh_ros.bags.topics import CameraTopics
    from spidermesh_training.labelling.extract import extract_bags
    from spidermesh_training.labelling.manifest import ExtractedDataset

    # Once labelling has begun, the extraction is complete and is not repeated.
    ids_path = out / ".sources.json"
    if not (ids_path.exists() and any(out.parent.glob("taught/*/labels/*.png"))):
        topics = CameraTopics(job.rgb_topic, job.thermal_topic)
        extractions = extract_bags(bags, topics, job.settings, None, False, out)[1]
        ids_path.write_text(json.dumps([result.source for result in extractions]))
    data, sources = ExtractedDataset(out), json.loads(ids_path.read_text())
    samples: dict[str | None, list[Sample]] = {"train": [], "val": []}
    for name in data.names:
        if data.manifest.frames[name].source in sources and data.get_split_name(name) in samples:
            samples[data.get_split_name(name)].append(data.get_sample(name))
    return FrameSource(out, samples["train"]), FrameSource(out, samples["val"])


def _sample_splits(
    parts: list[tuple[FrameSource, FrameSource]], limit: int
) -> dict[str, FrameSource]:
    """Sample about `limit` frames at most, evenly from each (train, val) pair of `parts`."""
    total = sum(len(source.samples) for part in parts for source in part)
    if total < _MIN_FRAME_COUNT or not any(val.samples for _, val in parts):
        raise UserError(f"{total} distinct frames are too few for a train and a val split")
    splits = {}
    for number, part in enumerate(parts, start=1):
        for split, source in zip((f"train-{number}", f"val-{number}"), part, strict=True):
            if source.samples:
                count = max(1, round(len(source.samples) * limit / total))
                splits[split] = source._replace(samples=sample_evenly(source.samples, count))
    return splits
