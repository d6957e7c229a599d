"""The model file format: safetensors weights, with the model's specification in the metadata."""

import hashlib
import json
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, PositiveFloat
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save

from spidermesh_ros.classes import MFNET, Classes
from spidermesh_ros.errors import UserError, describe_error
from spidermesh_ros.sensors.thermal import ThermalHandling
from spidermesh_ros.utils.files import expand_user_path
from spidermesh_ros.utils.onnx_metadata import read_onnx_metadata
from spidermesh_ros.utils.schema import Schema

FORMAT = 2
# Keys of `ModelSpec.options`.
ADDED_CLASSES = "added_classes"  # the number of classes that each side branch adds
FOLDED_CLASSES = "folded_classes"  # the number of extra classifier rows that merge into class 0
# Keys of a file's metadata.
METADATA_KEY = "spidermesh"
EXPORT_KEY = "spidermesh_export"
ACTIVATIONS_KEY = "spidermesh_activations"
IMPORT_TERMS = "The terms of the imported checkpoint and of its training data apply."
WEIGHTS_DIRECTORY = Path(__file__).parents[1] / "weights"
# The default model with its scenery classes folded into class 0. It has no file of its own.
FOLDED_MODEL = "spidermesh-lite-mfnet"
_FOLDED_MODEL_PATH = WEIGHTS_DIRECTORY / f"{FOLDED_MODEL}.safetensors"

SideLength = Annotated[int, Field(ge=32, le=4096)]
InputSize = tuple[SideLength, SideLength]  # height, width


class Normalization(Schema):
    """Mean and standard deviation of red, green, blue and thermal, for pixel values in [0, 1]."""

    mean: tuple[float, float, float, float]
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat, PositiveFloat]


UNIT_RANGE = Normalization(mean=(0, 0, 0, 0), std=(1, 1, 1, 1))
# Thermal images have about half the contrast of the photographs that ImageNet encoders expect.
IMAGENET = Normalization(mean=(0.485, 0.456, 0.406, 0.27), std=(0.229, 0.224, 0.225, 0.125))


class ModelSpec(Schema):
    """The architecture, classes, preprocessing and provenance of a model."""

    format: int = FORMAT
    architecture: str
    options: dict[str, Any] = Field(default_factory=dict)
    classes: Classes
    input_size: InputSize
    normalization: Normalization
    thermal: ThermalHandling | None  # None for an RGB-only network
    terms: str = ""
    training: dict[str, Any] = Field(default_factory=dict)
    scores: dict[str, Any] = Field(default_factory=dict)

    @property
    def is_custom(self) -> bool:
        """Whether `architecture` names a user's factory, as `package.module:factory`."""
        return ":" in self.architecture

    @property
    def heads(self) -> tuple[str, ...]:
        """The names of the output heads. The auxiliary head decodes the thermal branch."""
        return ("main", "auxiliary") if self.thermal and not self.is_custom else ("main",)

    def to_json(self) -> str:
        """Serialize the specification in the current `FORMAT`, whichever it was read from."""
        return self.replace_fields(format=FORMAT).model_dump_json()

    def replace_fields(self, **fields: Any) -> "ModelSpec":
        """Return a copy with `fields` replaced. Raises UserError if a value is invalid."""
        return ModelSpec.validate_values(dict(self) | fields, "model")

    def replace_thermal(self, changes: Mapping[str, Any]) -> "ModelSpec":
        """Return a copy with `changes` applied to `thermal`; an RGB-only spec is unchanged."""
        return (
            self.replace_fields(thermal={**dict(self.thermal), **changes}) if self.thermal else self
        )


class ExportMetadata(Schema):
    """The metadata that an ONNX export stores in addition to its source's `ModelSpec`."""

    precision: Literal["float32", "float16", "int8"]
    align_corners: bool  # for the bilinear upsampling of its outputs
    source_sha256: str


@dataclass(frozen=True)
class ModelFile:
    """The metadata of a model file or an ONNX export.

    `path` identifies the model, and `ModelFile.open(path)` opens it again. Read tensors from
    `weights_path`: the derived model `spidermesh-lite-mfnet` has no file at its `path`.
    """

    path: Path
    spec: ModelSpec
    weights_sha256: str
    export: ExportMetadata | None = None
    activations: str | None = field(default=None, repr=False)  # INT8 calibration, as JSON

    @property
    def heads(self) -> tuple[str, ...]:
        """The names of the output heads. An export contains only the main head."""
        return ("main",) if self.export else self.spec.heads

    @property
    def weights_path(self) -> Path:
        """The file that stores the tensors."""
        return get_weights_path(self.path)

    @classmethod
    def open(cls, model: "str | Path | ModelFile", check_weights: bool = True) -> "ModelFile":
        """Read a model's metadata, without importing torch.

        Args:
            model: The name of a bundled model, or the path of a model file or an ONNX export.
                A `ModelFile` is returned unchanged.
            check_weights: Whether to verify the checksum of a model file, which reads every tensor.

        Raises:
            UserError: The model is missing or damaged, or its format is newer than `FORMAT`.
        """
        if isinstance(model, ModelFile):
            return model
        path = find_model(model)
        weights_path, is_export = get_weights_path(path), _is_export(path)
        try:
            read_metadata = read_onnx_metadata if is_export else _read_safetensors_metadata
            metadata = read_metadata(weights_path)
            values = json.loads(metadata[METADATA_KEY])
            version = values["format"]
            identity = json.loads(metadata[EXPORT_KEY]) if is_export else metadata["weights_sha256"]
        except (SafetensorError, ValueError, TypeError) as error:
            cause = describe_error(error)[-120:]
            raise UserError(f"{weights_path} is damaged or not a model file: {cause}") from None
        except KeyError:
            raise UserError(
                f"{path} holds weights but no spidermesh metadata; see `spidermesh import`"
            ) from None
        if version not in range(1, FORMAT + 1):
            raise UserError(f"{path} has format {version}; it needs a newer spidermesh_ros")
        spec = ModelSpec.validate_values(values, path)
        if is_export:
            export = ExportMetadata.validate_values(identity, path)
            return cls(path, spec, export.source_sha256, export)
        if check_weights and _compute_stored_checksum(weights_path) != identity:
            raise UserError(f"{weights_path} is damaged: its weights do not match their checksum")
        if weights_path != path:
            spec = _fold_scenery_classes(spec)
        return cls(path, spec, identity, activations=metadata.get(ACTIVATIONS_KEY))

    def save_copy(self, destination: Path) -> None:
        """Write a self-contained copy of the model to the file `destination`."""
        if self.weights_path == self.path:
            shutil.copyfile(self.path, destination)
            return
        metadata = _read_safetensors_metadata(self.weights_path)
        metadata[METADATA_KEY] = self.spec.to_json()
        destination.write_bytes(save(load_file(self.weights_path), metadata))


def get_weights_path(path: Path) -> Path:
    """Return the file that stores the tensors of the model at `path`.

    That is the default model's file for `FOLDED_MODEL`, and `path` itself for any other model.
    """
    is_folded = path.stem == FOLDED_MODEL and path.resolve() == _FOLDED_MODEL_PATH.resolve()
    return WEIGHTS_DIRECTORY / "spidermesh-street.safetensors" if is_folded else path


def _fold_scenery_classes(spec: ModelSpec) -> ModelSpec:
    """Derive the spec of `FOLDED_MODEL` from the default model's, whose scores do not apply."""
    options = spec.options | {FOLDED_CLASSES: len(spec.classes) - len(MFNET)}
    return spec.replace_fields(classes=MFNET, options=options, scores={})


def find_model(model: str | Path) -> Path:
    """Return the `ModelFile.path` of `model`, which is a bundled model's name or a path.

    Raises:
        UserError: The model does not exist, or is a torch checkpoint that needs importing.
    """
    bundled = list_bundled_models()
    path = bundled.get(str(model), expand_user_path(model))
    if not get_weights_path(path).is_file():
        raise UserError(f"model '{model}' is neither a file nor one of {', '.join(bundled)}")
    if path.suffix in (".pth", ".pt", ".tar", ".ckpt"):
        raise UserError(f"{path} is a torch checkpoint; convert it with `spidermesh import`")
    return path


def validate_model_header(model: str) -> None:
    """Raise UserError for the errors in `model` that are detectable without reading its weights."""
    if not _is_export(find_model(model)):
        ModelFile.open(model, check_weights=False)


def _is_export(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def _compute_stored_checksum(path: Path) -> str:
    # Tensors are read one at a time: reading a large file in one call would block other threads.
    with safe_open(path, "numpy") as file:
        return compute_weights_checksum(file.get_tensor(key) for key in sorted(file.keys()))


def _read_safetensors_metadata(path: Path) -> dict[str, str]:
    with safe_open(path, "numpy") as file:
        return file.metadata() or {}


def compute_weights_checksum(weights: Iterable[np.ndarray]) -> str:
    """Return the hexadecimal SHA-256 digest of `weights`, which must be sorted by key.

    safetensors detects a truncated file, but not modified bytes.
    """
    digest = hashlib.sha256()
    for tensor in weights:
        digest.update(tensor.tobytes())
    return digest.hexdigest()


def list_bundled_models() -> dict[str, Path]:
    """Return the `ModelFile.path` of each bundled model by name, in alphabetical order."""
    paths = [*WEIGHTS_DIRECTORY.glob("*.safetensors"), _FOLDED_MODEL_PATH]
    return {path.stem: path for path in sorted(paths)}
