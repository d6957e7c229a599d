"""Class names and colours: synonyms, the benchmarks' class lists and users' class files."""

import colorsys
import json
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from spidermesh_ros.errors import UserError
from spidermesh_ros.utils.files import expand_user_path, read_lines
from spidermesh_ros.utils.schema import Schema, read_yaml

BACKGROUND = "background"
PERSON, CAR, BIKE = "person", "car", "bike"
SKY = "sky"
DRIVABLE = ("road", "pavement")
# Amorphous ("stuff") classes, which form the background of objects.
SCENERY = (*DRIVABLE, "building", "vegetation", SKY, "terrain", "wall")

_SYNONYMS = {
    BACKGROUND: "unlabeled unlabelled bg",
    PERSON: "people pedestrian human survivor victim casualty",
    CAR: "automobile vehicle",
    BIKE: "bicycle cycle",
    "rider": "bicyclist cyclist motorcyclist",
    "motorcycle": "motorbike",
    "truck": "lorry",
    "bus": "buses",
    "road": "street roadway",
    "pavement": "sidewalk footpath footway",
    "vegetation": "tree",
    "curve": "curb kerb",
    "colorcone": "cone trafficcone",
    "carstop": "wheelstop",
    "bump": "speedbump",
    "trafficsign": "sign",
    "building": "",
    "guardrail": "",
}
_CANONICAL_NAMES = {word: key for key, words in _SYNONYMS.items() for word in (key, *words.split())}
# If a class list lacks a key of this mapping, that class counts as the key's superclass.
_SUPERCLASSES = {"rider": PERSON, "motorcycle": BIKE, "truck": CAR, "bus": CAR, "van": CAR}
# The label of a pixel that has no ground truth, or that no camera covers.
NO_LABEL = 255
NO_BACKGROUND = "none"

Byte = Annotated[int, Field(ge=0, le=255)]


def get_canonical_name(name: str) -> str:
    """Normalize synonyms, case, punctuation and plurals: `Pedestrians` becomes `person`."""
    word = re.sub(r"[\W_]", "", name.casefold()) or name
    singular = word.removesuffix("s")
    if word not in _CANONICAL_NAMES and (singular in _CANONICAL_NAMES or singular in _SUPERCLASSES):
        word = singular
    return _CANONICAL_NAMES.get(word, word)


def get_superclass_name(name: str) -> str:
    """Return the canonical name of the superclass: `truck` becomes `car`, `cyclist` `person`.

    A class without a superclass gives its own canonical name.
    """
    return _SUPERCLASSES.get(get_canonical_name(name), get_canonical_name(name))


def find_class_ids(names: Iterable[str], requested: Iterable[str]) -> list[int]:
    """Return the indices of the `names` that are `requested` by a synonym or by a superclass."""
    targets = set(map(get_canonical_name, requested))
    return [
        index
        for index, name in enumerate(names)
        if {get_canonical_name(name), get_superclass_name(name)} & targets
    ]


class SegmentClass(Schema):
    """A class's name and RGB colour. Its id is its index in the class list."""

    name: str = Field(min_length=1)
    color: tuple[Byte, Byte, Byte]


def _generate_color(index: int) -> tuple[int, ...]:
    hue = index * 0.618034 % 1  # Golden-ratio steps give consecutive ids distinct hues.
    brightness = 0.95 if index else 0  # Class 0 is black, the conventional background colour.
    return tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(hue, 0.85, brightness))


def _fill_colors(entries: Any) -> Any:
    """Expand plain names to class entries, and add a colour to each entry that has none."""
    if not isinstance(entries, list):
        return entries
    if len(entries) < 2:
        raise ValueError(f"list at least 2 classes, not {len(entries)}")
    if None in entries:
        raise ValueError(f"entry {entries.index(None) + 1} is empty; quote a name that has a #")
    named = [{"name": entry} if isinstance(entry, str) else entry for entry in entries]
    return [
        {"color": _generate_color(index)} | entry if isinstance(entry, dict) else entry
        for index, entry in enumerate(named)
    ]


def _reject_duplicates(classes: tuple[SegmentClass, ...]) -> tuple[SegmentClass, ...]:
    name, count = Counter(entry.name for entry in classes).most_common(1)[0]
    if count > 1:
        raise ValueError(f"'{name}' is listed {count} times")
    return classes


Classes = Annotated[
    tuple[SegmentClass, ...],
    Field(min_length=2, max_length=NO_LABEL),
    BeforeValidator(_fill_colors),
    AfterValidator(_reject_duplicates),
]


class ClassFile(Schema):
    """The contents of a `dataset.yaml`: the classes and the encoding of the label images."""

    format: int = 1
    ignore: Byte = NO_LABEL
    classes: Classes
    # The model that produced these labels. Pseudo-labels are for training, and are not ground
    # truth.
    model_labelled_by: str | None = None
    # The class of unannotated pixels, or "none" to ignore them.
    background: str | None = None
    # Partial labels: each id means that the pixel belongs to one of the listed classes.
    partial: dict[Byte, list[str]] | None = None

    @model_validator(mode="after")
    def _validate_fields(self) -> "ClassFile":
        if self.format != 1:
            raise ValueError(f"format {self.format} needs a newer spidermesh_ros; this reads 1")
        if self.ignore < len(self.classes):
            raise ValueError(f"ignore: {self.ignore} is the id of a class; use a larger number")
        names = get_class_names(self.classes)
        if self.background not in (None, *names) and str(self.background).lower() != NO_BACKGROUND:
            raise ValueError(f"background: '{self.background}' is neither a class nor 'none'")
        for value, members in (self.partial or {}).items():
            if value < len(names) or value in (self.ignore, NO_LABEL) or set(members) - set(names):
                raise ValueError(f"partial: {value} must be a free id, with a list of class names")
        return self

    @property
    def background_id(self) -> int | None:
        """The id of `background`, by default of a class named background or a synonym, or None."""
        names = get_class_names(self.classes)
        if self.background is None:
            canonical = [get_canonical_name(name) for name in names]
            return canonical.index(BACKGROUND) if BACKGROUND in canonical else None
        return names.index(self.background) if self.background in names else None

    @classmethod
    def from_file(cls, path: Path) -> "ClassFile":
        """Read a YAML class file, or a .txt file of names. Raise a UserError if it is invalid."""
        values = {"classes": read_lines(path)} if path.suffix.lower() == ".txt" else read_yaml(path)
        return cls.validate_values(values, path)


def _create_classes(**colors: tuple[int, int, int]) -> Classes:
    return tuple(SegmentClass(name=name, color=color) for name, color in colors.items())


MFNET = _create_classes(
    unlabeled=(0, 0, 0), car=(64, 0, 128), person=(64, 64, 0), bike=(0, 128, 192),
    curve=(0, 0, 192), car_stop=(128, 128, 0), guardrail=(64, 64, 128),
    color_cone=(192, 128, 128), bump=(192, 64, 0),
)  # fmt: skip
PST900 = _create_classes(
    background=(0, 0, 0), fire_extinguisher=(255, 0, 0), backpack=(0, 255, 0),
    hand_drill=(0, 0, 255), survivor=(255, 255, 255),
)  # fmt: skip
CAMVID = _create_classes(
    sky=(128, 128, 128), building=(128, 0, 0), pole=(192, 192, 128), road=(128, 64, 128),
    pavement=(60, 40, 222), tree=(128, 128, 0), sign=(192, 128, 128), fence=(64, 64, 128),
    car=(64, 0, 128), pedestrian=(64, 64, 0), bicyclist=(0, 128, 192),
)  # fmt: skip
CITYSCAPES = _create_classes(
    road=(128, 64, 128), sidewalk=(244, 35, 232), building=(70, 70, 70), wall=(102, 102, 156),
    fence=(190, 153, 153), pole=(153, 153, 153), traffic_light=(250, 170, 30),
    traffic_sign=(220, 220, 0), vegetation=(107, 142, 35), terrain=(152, 251, 152),
    sky=(70, 130, 180), person=(220, 20, 60), rider=(255, 0, 0), car=(0, 0, 142), truck=(0, 0, 70),
    bus=(0, 60, 100), train=(0, 80, 100), motorcycle=(0, 0, 230), bicycle=(119, 11, 32),
)  # fmt: skip
STREET = MFNET + _create_classes(
    road=(128, 64, 128), pavement=(244, 35, 232), building=(70, 70, 70),
    vegetation=(107, 142, 35), sky=(70, 130, 180),
)  # fmt: skip

BENCHMARK_CLASSES = {
    "mfnet": MFNET,
    "msrs": MFNET,
    "pst900": PST900,
    "camvid": CAMVID,
    "cityscapes": CITYSCAPES,
    "street": STREET,
}


def find_classes(name_or_path: str) -> Classes:
    """Return the classes of a benchmark or a class file; see `find_class_file`."""
    return find_class_file(name_or_path).classes


def find_class_file(name_or_path: str) -> ClassFile:
    """Load a class file by benchmark name, by path, or from a directory's `dataset.yaml`.

    Raises:
        UserError: If `name_or_path` is none of these, or the file is invalid.
    """
    if classes := BENCHMARK_CLASSES.get(name_or_path.lower()):
        lacks_background = ClassFile(classes=classes).background_id is None
        return ClassFile(classes=classes, background=NO_BACKGROUND if lacks_background else None)
    path = expand_user_path(name_or_path)
    if path.is_dir():
        path /= "dataset.yaml"
    if not path.is_file():
        names = ", ".join(BENCHMARK_CLASSES)
        raise UserError(f"classes '{name_or_path}' are neither a class file nor one of {names}")
    return ClassFile.from_file(path)


def serialize_classes(classes: Classes) -> str:
    """Return the JSON list of ids, names and colours that the `classes` topic carries."""
    return json.dumps([{"id": index, **entry.model_dump()} for index, entry in enumerate(classes)])


def get_class_names(classes: Classes) -> list[str]:
    """Return the class names in id order."""
    return [entry.name for entry in classes]
