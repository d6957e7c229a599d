"""The directory of an extracted data set: its manifest and the location of each frame's files."""

import json
from collections import Counter
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from spidermesh_ros.classes import ClassFile, get_class_names
from spidermesh_ros.errors import UserError, describe_error, prefix_errors
from spidermesh_ros.inference.segmenter import Segmenter
from spidermesh_ros.media.images import list_images_by_stem
from spidermesh_ros.settings import Settings
from spidermesh_ros.utils.files import write_atomically
from spidermesh_training.data.dataset import Sample
from spidermesh_training.data.layouts import MANIFEST_FILENAME
from spidermesh_training.evaluation.scoring import NamedLabeller

FORMAT = 1
# "spare" holds the frames that are close in time to val frames and must not be trained on.
SplitName = Literal["train", "val", "spare"]
SPLITS = ("train", "val", "unlabelled", "spare")
MODALITIES = ("rgb", "thermal", "labels")


class Entry(BaseModel):
    """The manifest record of one frame. `side` is the split that its time assigns it to."""

    source: str
    side: SplitName
    rgb_stamp: int  # nanoseconds
    thermal_stamp: int | None
    # CRC-32 of the decoded pixels before registration, to recognize a recording.
    rgb_checksum: int | None = None
    thermal_checksum: int | None = None
    # Checksums of the frame's model-labelled masks, to recognize them on import.
    model_labelled: list[str] = Field(default_factory=list)


class Manifest(BaseModel):
    """The contents of manifest.json: the source bags and frames of an extracted data set."""

    format: int = FORMAT
    thermal: dict[str, Any] = Field(default_factory=dict)  # the node's thermal scaling overrides
    sources: dict[str, dict[str, Any]] = Field(default_factory=dict)
    frames: dict[str, Entry] = Field(default_factory=dict)


class ExtractedDataset:
    """A data set written by `bag extract`, with files at `root`/SPLIT/MODALITY/NAME."""

    def __init__(self, root: Path) -> None:
        """Open the data set at `root`; raise UserError if its manifest is missing or invalid."""
        self.root = root
        if not (root / MANIFEST_FILENAME).is_file():
            raise UserError(f"{root} was not written by `spidermesh bag extract`")
        with prefix_errors(root / MANIFEST_FILENAME):
            try:
                values = json.loads((root / MANIFEST_FILENAME).read_bytes())
                if values["format"] != FORMAT:
                    raise ValueError(f"format {values['format']} needs a newer spidermesh_ros")
                self.manifest = Manifest.model_validate(values)
            except (ValueError, KeyError, TypeError) as error:
                raise UserError(describe_error(error)) from None
        self.file = ClassFile.from_file(root / "dataset.yaml")
        self.classes = self.file.classes
        self._files: dict[str, dict[str, Path]] = {}
        for split in SPLITS:
            for modality in MODALITIES:
                for name, path in list_images_by_stem(root / split / modality).items():
                    self._files.setdefault(name, {})[modality] = path

    @classmethod
    def create(cls, root: Path, file: ClassFile, require_classes: bool) -> "ExtractedDataset":
        """Open the data set at `root`, first creating it with the classes of `file` if necessary.

        Raises:
            UserError: `root` holds other files, or `require_classes` is set and the data set's
                classes differ from those of `file`.
        """
        if not (root / MANIFEST_FILENAME).exists():
            if root.exists() and any(path.name != "dataset.yaml" for path in root.iterdir()):
                raise UserError(f"{root} is not empty and not an extracted data set")
            if not (path := root / "dataset.yaml").exists():
                ClassFile(classes=file.classes, background=file.background).write_yaml(path)
            _write_manifest(root, Manifest())
        dataset = cls(root)
        if require_classes and get_class_names(dataset.classes) != get_class_names(file.classes):
            raise UserError(f"{root} already has other classes; see its dataset.yaml")
        return dataset

    def record_scaling(self, changes: dict[str, Any]) -> None:
        """Record the node's thermal scaling overrides, since the frames are stored unscaled.

        Raises:
            UserError: The manifest already has different overrides.
        """
        changes, stored = json.loads(json.dumps(changes)), self.manifest.thermal
        if changes and stored and changes != stored:
            raise UserError(f"{self.root} was extracted with another thermal scaling, {stored}")
        self.manifest.thermal = changes or stored

    def load_labeller(self, settings: Settings, teacher: Path | None) -> NamedLabeller:
        """Load the saved `teacher`, or else the model of `settings`, for the stored frames.

        The frames are already registered, so the model is loaded without a registration.
        """
        if teacher:
            from spidermesh_training.engine.pretrained import create_runtime
            from spidermesh_training.labelling.teachers.dino import DinoTeacher

            return DinoTeacher.load(teacher, create_runtime(settings.device, bfloat16=False))
        scaling = self.manifest.thermal
        arguments = settings.get_segmenter_arguments(registration=None, thermal=scaling)
        return Segmenter.load(**arguments, throughput=True)

    def format_summary(self) -> str:
        """Return the number of frames in each split as text."""
        counts = Counter(map(self.get_split_name, self.names))
        return ", ".join(f"{counts[split]} {split}" for split in SPLITS)

    def has_source_frames(self, source: str) -> bool:
        """Return whether any file of a frame from the bag with id `source` exists."""
        return any(name.startswith(f"{source}_") for name in self._files)

    def save_manifest(self) -> None:
        """Write manifest.json atomically."""
        _write_manifest(self.root, self.manifest)

    @property
    def names(self) -> list[str]:
        """The names of the manifest's frames whose RGB file exists; a user may delete frames."""
        return [name for name in self.manifest.frames if "rgb" in self._files.get(name, {})]

    def get_split_name(self, name: str) -> str | None:
        """Return the split directory that holds the frame `name`, or None without an RGB file."""
        files = self._files.get(name, {})
        return files["rgb"].parent.parent.name if "rgb" in files else None

    def is_labelled(self, name: str) -> bool:
        """Return whether the frame `name` has a label file."""
        return "labels" in self._files.get(name, {})

    def get_sample(self, name: str) -> Sample:
        """Return the file paths of the frame `name`."""
        files = self._files[name]
        return Sample(name, files["rgb"], files.get("thermal"), files.get("labels"))

    def get_output_path(self, name: str, split: str, modality: str, suffix: str = ".png") -> Path:
        """Register and return the path at which to write one `modality` of the frame `name`.

        An existing file of that modality at a different path is deleted.
        """
        path = self.root / split / modality / f"{name}{suffix}"
        files = self._files.setdefault(name, {})
        if files.get(modality, path) != path:
            files[modality].unlink()
        files[modality] = path
        return path

    def move_frame(self, name: str, split: str) -> None:
        """Move all files of the frame `name` to the directory of `split`."""
        files = self._files.get(name, {})
        for modality, path in files.items():
            files[modality] = self.root / split / modality / path.name
            if files[modality] != path:
                files[modality].parent.mkdir(parents=True, exist_ok=True)
                path.rename(files[modality])


def _write_manifest(root: Path, manifest: Manifest) -> None:
    with write_atomically(root / MANIFEST_FILENAME) as temporary:
        temporary.write_text(manifest.model_dump_json(indent=1), encoding="utf-8")
