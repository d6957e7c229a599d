"""The `teach` command: selecting the teachers for image directories and pseudo-labelling them."""

import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from spidermesh_ros import DEFAULT_MODEL
from spidermesh_ros.classes import ClassFile, find_class_file, get_class_names
from spidermesh_ros.errors import UserError
from spidermesh_ros.inference.segmenter import Segmenter
from spidermesh_ros.models.model_file import ModelFile, find_model, get_weights_path
from spidermesh_ros.utils.files import compute_file_checksum
from spidermesh_training.data.class_map import ClassMap, NamePairs
from spidermesh_training.data.dataset import Dataset
from spidermesh_training.data.labels import LabelSets
from spidermesh_training.data.layouts import find_dataset
from spidermesh_training.engine.dino_features import Backbone
from spidermesh_training.engine.pretrained import Runtime
from spidermesh_training.evaluation.scoring import score_labeller
from spidermesh_training.labelling.ensemble import DenseTeacher, Ensemble
from spidermesh_training.labelling.job_identity import (
    combine_checksums,
    compute_option_checksums,
    compute_sample_checksums,
    get_model_identity,
)
from spidermesh_training.labelling.pseudo_labels import (
    FrameSource,
    lock_job_directory,
    open_source,
    read_label_sets,
    write_pseudo_labels,
)
from spidermesh_training.labelling.teachers.dino import DinoTeacher, TeacherSpec
from spidermesh_training.labelling.teachers.dino_fitting import fit_teacher
from spidermesh_training.labelling.teachers.objects import (
    DETECTOR,
    DETECTOR_CLASSES,
    SAM,
    ObjectTeacher,
)

TEACHER_FILENAME = "teacher.safetensors"


@dataclass(frozen=True)
class PseudoLabelConfig:
    """The teachers and classes of a pseudo-labelling job. The fields are keys of the job file.

    Attributes:
        model: Name or path of a segmentation model to use as the dense teacher.
        teacher: Path of a saved DINOv2 teacher to use as the dense teacher.
        detect: Whether to run the object detector; None runs it if there is no dense teacher.
        classes: Name or path of the output class list; None derives it from the inputs.
        given_map: Explicit pairs of class names, from `--map`.
        backbone: Size of the DINOv2 backbone of a newly fitted teacher.
        steps: Number of optimizer steps for fitting that teacher.
    """

    model: str | None = None
    teacher: Path | None = None
    detect: bool | None = None
    classes: str | None = None
    given_map: NamePairs = ()
    backbone: str = "small"
    steps: int = 1000

    def get_identity(self) -> dict[str, object]:
        """Return the values that identify the job, with model files replaced by their identity.

        Files are compared by content, because a training run may overwrite them with better
        weights.
        """
        files = {"model": self.model and find_model(self.model), "teacher": self.teacher}
        paths = {key: Path(file) for key, file in files.items() if file}
        return asdict(self) | {
            key: get_model_identity(path, compute_file_checksum(get_weights_path(path)))
            for key, path in paths.items()
        }


def create_pseudo_labels(
    directories: Sequence[Path], config: PseudoLabelConfig, runtime: Runtime, out: Path
) -> int:
    """Pseudo-label the frames in `directories` into `out`, and return their number.

    If the first directory is a data set with masks and `config` names no teacher, it is not
    labelled; a DINOv2 teacher is fitted on it instead. An interrupted job resumes.

    Raises:
        UserError: The options conflict, an input is invalid, or `out` belongs to another job.
    """
    if config.model and config.teacher:
        raise UserError("give --model or --teacher, not both")
    has_teacher = bool(config.model or config.teacher)
    # With `--model` and several directories, a first one with masks sets the classes and scores it.
    uses_reference = not has_teacher or (config.model and len(directories) > 1)
    reference = _find_masked_dataset(directories[0]) if uses_reference else None
    sources = [open_source(directory) for directory in directories[1 if reference else 0 :]]
    if config.detect is None:
        config = replace(config, detect=not (reference or has_teacher))
    datasets = [dataset for dataset in (reference, *(s.dataset for s in sources)) if dataset]
    target = _choose_classes(config, datasets)
    _validate_class_map(config, datasets, target)
    if sources:
        validate_teachers(target, sources, config, reference)
    splits = {f"{n}-{s.directory.resolve().name}": s for n, s in enumerate(sources, start=1)}
    job = {"folders": [directory.resolve() for directory in directories], **config.get_identity()}
    job["checksums"] = _compute_input_checksums(splits, reference, config)
    with lock_job_directory(out, job):
        dense = open_dense_teacher(config, runtime)
        if reference and not dense:
            dense = _load_or_fit_teacher(reference, config, runtime, out)
        if reference and dense and "val" in reference.splits:
            class_map = reference.create_class_map(dense.classes)
            miou = score_labeller(dense, class_map, reference, reference.get_samples("val"))["miou"]
            if miou is not None:
                print(f"The teacher's mIoU on val is {miou:.2f}", flush=True)
        if splits:
            label_frames(splits, target, dense, config, runtime, out)
    return sum(len(source.samples) for source in sources)


def _compute_input_checksums(
    splits: dict[str, FrameSource], reference: Dataset | None, config: PseudoLabelConfig
) -> dict[str, str]:
    """Return one checksum per frame to label, so that a later run may add frames."""
    checksums = compute_option_checksums(classes=config.classes)
    if reference:
        frames = compute_sample_checksums(reference.get_samples("train"), reference)
        checksums["the first data set"] = combine_checksums(frames.values())
    for split, source in splits.items():
        frames = compute_sample_checksums(source.samples, source.dataset)
        checksums |= {f"the frame {split}/{name}": value for name, value in frames.items()}
    return checksums


def validate_teachers(
    target: ClassFile,
    sources: Sequence[FrameSource],
    config: PseudoLabelConfig,
    reference: Dataset | None = None,
) -> None:
    """Raise UserError unless a teacher or an annotation has a class of `target`.

    It loads no model. `reference` is the data set to fit a teacher on, if `config` names none.
    """
    files = [_read_dense_classes(config) or (reference and reference.file)]
    files += [s.dataset.file for s in sources if s.dataset and s.samples[0].boxes]
    name_lists: list[Sequence[str]] = [get_class_names(file.classes) for file in files if file]
    name_lists += [DETECTOR_CLASSES] if config.detect else []
    ensemble = Ensemble(target, LabelSets(0), None, None, False, config.given_map)
    if not any(ensemble.create_class_map(names).matched for names in name_lists):
        known = dict.fromkeys(name for names in name_lists for name in names)
        raise UserError(
            f"no teacher knows any of {', '.join(get_class_names(target.classes))}; give boxes, a "
            f"teacher fitted on masks, or --map for the teachers' classes ({', '.join(known)})"
        )


def open_dense_teacher(config: PseudoLabelConfig, runtime: Runtime) -> DenseTeacher | None:
    """Load `config.teacher` or `config.model`, or return None if neither is set."""
    if config.teacher:
        return DinoTeacher.load(config.teacher, runtime)
    return Segmenter.load(config.model, device=str(runtime.device)) if config.model else None


def label_frames(
    splits: dict[str, FrameSource],
    target: ClassFile,
    dense: DenseTeacher | None,
    config: PseudoLabelConfig,
    runtime: Runtime,
    out: Path,
) -> None:
    """Build the teacher ensemble, print its class mappings, and label `splits` into `out`.

    Args:
        splits: The frames to label, by output subdirectory name.
        target: The classes of the output labels.
        dense: The teacher that predicts a class for every pixel, if any.
    """
    sets, target_names = read_label_sets(out, target), get_class_names(target.classes)
    ensemble = Ensemble(target, sets, dense, None, bool(config.detect), config.given_map)
    class_lists = {
        s.directory.name: get_class_names(s.dataset.classes) for s in splits.values() if s.dataset
    }
    teachers = []
    if dense:
        class_lists["the teacher"] = dense.classes
        teachers.append(_describe_teacher(dense, config))
    ensemble.uses_detector &= bool(ensemble.create_class_map(DETECTOR_CLASSES).matched)
    if ensemble.uses_detector:
        class_lists["the detector"] = list(DETECTOR_CLASSES)
        teachers.append(DETECTOR)
    if ensemble.uses_detector or any(source.samples[0].boxes for source in splits.values()):
        ensemble.objects = ObjectTeacher(runtime, target_names)
        teachers.append(SAM)
    for owner, names in class_lists.items():
        for line in ensemble.create_class_map(names).describe_mapping(owner, "the labels"):
            print(line, flush=True)
    ensemble.target = target.model_copy(update={"model_labelled_by": " and ".join(teachers)})
    write_pseudo_labels(ensemble, splits, out)


def validate_name_pairs(
    pairs: NamePairs, class_lists: Sequence[Sequence[str]], target: ClassFile
) -> None:
    """Raise UserError unless each pair maps a class of `class_lists` to one of `target`."""
    all_names = list(dict.fromkeys(name for names in class_lists for name in names))
    ClassMap(all_names, get_class_names(target.classes), target.background_id, pairs)


def _find_masked_dataset(directory: Path) -> Dataset | None:
    dataset = find_dataset(directory)
    train = dataset.splits.get("train") if dataset else None
    if dataset and dataset.file.model_labelled_by:
        raise UserError(f"{directory} is already model-labelled; give its source directory")
    return dataset if train and any(sample.labels for sample in train.samples) else None


def _read_dense_classes(config: PseudoLabelConfig) -> ClassFile | None:
    if config.teacher:
        return ClassFile(classes=TeacherSpec.from_file(config.teacher).classes)
    return ClassFile(classes=ModelFile.open(config.model).spec.classes) if config.model else None


def _choose_classes(config: PseudoLabelConfig, datasets: list[Dataset]) -> ClassFile:
    """Return `config.classes`, else those of the first data set, teacher or default model."""
    if config.classes:
        file = find_class_file(config.classes)
    elif datasets:
        file = datasets[0].file
    else:
        default = ClassFile(classes=ModelFile.open(DEFAULT_MODEL).spec.classes)
        file = _read_dense_classes(config) or default
    return ClassFile(classes=file.classes, background=file.background)


def _validate_class_map(
    config: PseudoLabelConfig, datasets: list[Dataset], target: ClassFile
) -> None:
    files = [_read_dense_classes(config), *(dataset.file for dataset in datasets)]
    class_lists = [get_class_names(file.classes) for file in files if file]
    validate_name_pairs(config.given_map, [*class_lists, DETECTOR_CLASSES], target)


def _load_or_fit_teacher(
    dataset: Dataset, config: PseudoLabelConfig, runtime: Runtime, out: Path
) -> DinoTeacher:
    if (path := out / TEACHER_FILENAME).exists():
        return DinoTeacher.load(path, runtime)
    backbone, cache_directory = Backbone(config.backbone, runtime), out / ".features"
    teacher = fit_teacher(dataset, backbone, config.steps, cache_directory)
    teacher.save(path)
    shutil.rmtree(cache_directory)
    print(f"Saved the teacher as {path}", flush=True)
    return teacher


def _describe_teacher(dense: DenseTeacher, config: PseudoLabelConfig) -> str:
    if isinstance(dense, DinoTeacher):
        return f"DINOv2-{dense.spec.backbone} fitted on {dense.spec.fitted_on}"
    return Path(config.model or "").name
