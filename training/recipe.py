"""Training recipes: a self-contained YAML file, with `key=value` command-line overrides.

docs/training.md describes every key.
"""

import logging
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from spidermesh_ros.errors import UserError
from spidermesh_ros.utils.files import expand_user_path
from spidermesh_ros.utils.schema import Schema, parse_yaml, read_yaml
from spidermesh_training.recipe_sections import (
    Augment,
    Distill,
    Fraction,
    Loss,
    MixedSet,
    Model,
    Optimizer,
    ResolvedPath,
    Semi,
    Weight,
)

_LOGGER = logging.getLogger(__name__)
RECIPES_DIRECTORY = Path(__file__).parent / "recipes"
# These keys affect the location or speed of a run, not its result.
MACHINE_KEYS = {
    "out",
    "workers",
    "cache_gigabytes",
    "gpu_cache_gigabytes",
    "compile",
    "cuda_graph",
    "checkpoint_seconds",
    "trackers",
}
_LENGTH_KEYS = ("epochs", "steps", "minutes")
_REMOVED_AUGMENT_KEYS = ("thermal_agc", "thermal_counts", "thermal_blur")
# The recipe and overrides that replace a removed recipe whose name was in documented commands.
_REPLACED_RECIPES = {
    "spidermesh-lite-mfnet": ("spidermesh-street", "mix=null", "model.classes=null")
}

# YAML parses an empty section as null.
_null_as_empty = BeforeValidator(lambda values: {} if values is None else values)
_text_as_list = BeforeValidator(
    lambda value: re.findall(r"[^\s,]+", value) if isinstance(value, str) else value or []
)


class Recipe(Schema):
    """The complete, validated configuration of a training run."""

    data: ResolvedPath
    out: ResolvedPath
    model_labelled: bool = False
    map: Annotated[dict[str, str], _null_as_empty] = Field(default_factory=dict)
    mix: Annotated[dict[str, MixedSet], _null_as_empty] = Field(default_factory=dict)
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    epochs: PositiveInt | None = None
    steps: PositiveInt | None = None
    minutes: PositiveFloat | None = None
    batch_size: Annotated[int, Field(ge=2)] = 8
    holdout: Fraction = 0
    validations: PositiveInt = 5
    mixed_precision: Literal["auto", "no", "fp16", "bf16"] = "auto"
    workers: Annotated[int, Field(ge=0)] | None = None
    cache_gigabytes: Weight = 2
    gpu_cache_gigabytes: Weight | None = None
    compile: bool = False
    cuda_graph: bool = True
    checkpoint_seconds: Weight = 60
    trackers: Annotated[list[Literal["wandb", "mlflow"]], _text_as_list] = Field(
        default_factory=list
    )
    model: Annotated[Model, _null_as_empty] = Model.model_construct()
    optimizer: Annotated[Optimizer, _null_as_empty] = Optimizer()
    loss: Annotated[Loss, _null_as_empty] = Loss()
    augment: Annotated[Augment, _null_as_empty] = Augment()
    semi: Annotated[Semi, _null_as_empty] = Semi()
    distill: Annotated[Distill, _null_as_empty] = Distill()

    @field_validator("data", "out", mode="before")
    @classmethod
    def _require_directory(cls, directory: Any, field: ValidationInfo) -> Any:
        if not directory:
            raise ValueError(f"no directory is set; add {field.field_name}=DIR to the command")
        return directory

    @model_validator(mode="after")
    def _validate_length(self) -> "Recipe":
        if sum(getattr(self, key) is not None for key in _LENGTH_KEYS) != 1:
            raise ValueError("set exactly one of epochs, steps and minutes")
        if self.minutes and self.optimizer.decay == "exponential":
            raise ValueError("minutes requires optimizer.decay=polynomial")
        return self

    @model_validator(mode="after")
    def _validate_sections(self) -> "Recipe":
        distill_share = self.distill.share if self.distill.data else 0
        if self.mix and distill_share + sum(each.share for each in self.mix.values()) >= 1:
            raise ValueError("the sum of mix.NAME.share and distill.share must be less than 1")
        if self.loss.remember and not self.model.start_from:
            raise ValueError("loss.remember needs model.start_from")
        if self.distill.features and self.model.trains_branch_only:
            raise ValueError("a frozen model cannot learn features; set distill.features=0")
        return self

    @property
    def uses_ema_teacher(self) -> bool:
        """Whether the EMA network pseudo-labels unlabelled frames, rather than the two heads."""
        return self.semi.teacher == "auto" and self.optimizer.average > 0

    def to_portable_dict(self) -> dict[str, Any]:
        """Return the recipe for a model file: no `MACHINE_KEYS`, and paths as base names."""

        def strip_paths(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: strip_paths(item) for key, item in value.items()}
            return value.name if isinstance(value, Path) else value

        values = self.model_dump(exclude=MACHINE_KEYS)
        for section, key in (("model", "start_from"), ("model", "classes"), ("distill", "model")):
            if values[section][key]:
                values[section][key] = Path(values[section][key])
        return strip_paths(values)


def list_bundled_recipes() -> dict[str, Path]:
    """Return the paths of the bundled recipe files, by recipe name."""
    return {path.stem: path for path in sorted(RECIPES_DIRECTORY.glob("*.yaml"))}


def load_recipe(name: str, changes: Sequence[str] = ()) -> Recipe:
    """Load and validate a recipe.

    Args:
        name: Name of a bundled recipe, or path of a YAML file.
        changes: Overrides of the form `key=value` or `section.key=value`, applied in order.

    Raises:
        UserError: The recipe does not exist, or a key or value is invalid.
    """
    if replacement := _REPLACED_RECIPES.get(name):
        _LOGGER.warning("recipe %s was removed; using `%s`", name, " ".join(replacement))
        name, *changes = *replacement, *changes
    bundled = list_bundled_recipes()
    path = bundled.get(name, expand_user_path(name))
    if not path.is_file():
        raise UserError(f"recipe '{name}' is neither a file nor one of {', '.join(bundled)}")
    values = {"data": None, "out": None, "model": None} | read_yaml(path)
    changed_keys = {change.partition("=")[0] for change in changes}
    if "model.architecture" in changed_keys and isinstance(values["model"], dict):
        values["model"].pop("start_from", None)
    if changed_keys & {*_LENGTH_KEYS}:
        values = {key: value for key, value in values.items() if key not in _LENGTH_KEYS}
    for change in changes:
        _apply_override(values, change)
    return Recipe.validate_values(migrate_recipe(values, path), f"recipe {name}")


def migrate_recipe(values: dict[str, Any], path: Path) -> dict[str, Any]:
    """Delete removed keys from the raw `values` of the recipe file `path`, and return `values`.

    Logs a warning for each deleted value other than 0, since the training examples then change.
    """
    augment = values.get("augment")
    for key in _REMOVED_AUGMENT_KEYS if isinstance(augment, dict) else ():
        value = values["augment"].pop(key, 0)
        if not re.fullmatch(r"[0.]+", str(value)):
            _warn_once(f"{path.resolve()}: ignoring augment.{key}={value}; the key was removed")
    return values


@cache
def _warn_once(message: str) -> None:
    """Log `message` once, since resuming a run may read its `recipe.yaml` twice."""
    _LOGGER.warning(message)


def _apply_override(values: dict[str, Any], change: str) -> None:
    key, equals, text = change.partition("=")
    if not equals:
        raise UserError(f"'{change}' is not of the form key=value")
    *sections, last = key.split(".")
    for section in sections:
        if not isinstance(values.get(section), dict):
            values[section] = {}
        values = values[section]
    # Other values stay strings, so that a path may contain any character.
    is_yaml = text in ("", "null") or text[0] + text[-1] in ("[]", "{}")
    values[last] = parse_yaml(text, key) if is_yaml else text
