"""Label images that another program predicted, in place of a model's results."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from spidermesh_ros.classes import ClassFile, find_class_file
from spidermesh_ros.errors import UserError
from spidermesh_ros.geometry.label_source import Labels
from spidermesh_ros.inference.result import Result
from spidermesh_ros.media.images import list_images_by_stem
from spidermesh_ros.media.pixels import format_size
from spidermesh_ros.models.model_file import ModelFile, list_bundled_models
from spidermesh_training.data.dataset import DatasetFrame, Sample
from spidermesh_training.data.labels import LabelReader


def find_prediction_classes(name: str) -> ClassFile:
    """Return the classes of a model, a benchmark or a class file, or raise a UserError."""
    if name in list_bundled_models() or name.endswith((".safetensors", ".onnx")):
        return ClassFile(classes=ModelFile.open(name).spec.classes)
    return find_class_file(name)


class _StoredResult(Result):
    """A result that consists of labels, each of which counts as certain."""

    has_demand_maps = False

    def __init__(self, labels: np.ndarray, frame: DatasetFrame) -> None:
        self.labels, self.confidence = labels, np.full_like(labels, 255)
        self.rgb, self.thermal = frame.rgb, frame.thermal

    def compute_class_probability(self, class_ids: Sequence[int]) -> np.ndarray:
        return Labels(self.labels, self.confidence).compute_class_probability(class_ids)


class PredictedMasks:
    """The label images in `directory`, or in its `labels` subdirectory, for `samples`.

    Args:
        directory: Holds one image of class ids or class colours per sample.
        class_file: The classes of those images.
        samples: A file matches the name of a sample, of its image or of its true labels.

    Raises:
        UserError: The directory or the image of a sample is missing.
    """

    def __init__(self, directory: Path, class_file: ClassFile, samples: Sequence[Sample]) -> None:
        if not directory.is_dir():
            raise UserError(f"{directory} is not a directory of predicted label images")
        subdirectory = directory / "labels"
        files = list_images_by_stem(subdirectory if subdirectory.is_dir() else directory)
        self._paths: dict[str, Path] = {}
        for sample in samples:
            stems = [
                sample.name,
                sample.image.stem,
                *([sample.labels.stem] if sample.labels else []),
            ]
            matches = [
                files[stem] for stem in stems[: 1 if sample.mirror else None] if stem in files
            ]
            if matches:
                self._paths[sample.name] = matches[0]
        if missing := [sample.name for sample in samples if sample.name not in self._paths]:
            raise UserError(
                f"{directory} has no prediction for {len(missing)} of {len(samples)} frames, such "
                f"as {missing[0]}.png; name each label image like its frame, or check --split"
            )
        self.classes = class_file.classes
        self._reader = LabelReader.from_class_file(class_file, list(self._paths.values()))

    def read_result(self, sample: Sample, frame: DatasetFrame) -> Result:
        """Return the prediction for `sample`; raise a UserError unless it has `frame`'s size."""
        path = self._paths[sample.name]
        labels = self._reader.read_labels(path)
        if labels.shape != frame.size:
            actual, expected = format_size(labels.shape), format_size(frame.size)
            raise UserError(f"{path} is {actual}, and its frame {expected}; predict at that size")
        return _StoredResult(labels, frame)
