"""The pydantic base class of all typed files and option sets, and their YAML parser."""

import difflib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from spidermesh_ros.errors import UserError, describe_error
from spidermesh_ros.utils.files import write_atomically

S = TypeVar("S", bound="Schema")


class Schema(BaseModel):
    """An immutable model that rejects non-finite numbers, and unknown keys with a suggestion."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key '{key}'; {cls._suggest_key(str(key))}")
        return values

    @classmethod
    def _suggest_key(cls, key: str) -> str:
        paths = cls._get_key_paths()
        if nearest := difflib.get_close_matches(key, paths, n=1):
            return f"did you mean '{paths[nearest[0]]}'?"
        return f"the keys are {', '.join(cls.model_fields)}"

    @classmethod
    def _get_key_paths(cls) -> dict[str, str]:
        """Map each key to its dotted path, including nested keys, which users often misplace."""
        paths: dict[str, str] = {}
        for name, field in cls.model_fields.items():
            if isinstance(field.default, Schema):
                nested = field.default._get_key_paths()
                paths |= {key: f"{name}.{path}" for key, path in nested.items()}
        return paths | {name: name for name in cls.model_fields}

    @classmethod
    def validate_values(cls: type[S], values: Any, source: object) -> S:
        """Build an instance from `values`, or raise a UserError that is prefixed with `source`."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise UserError(f"{source}: {describe_error(error)}") from None

    def write_yaml(self, path: Path) -> None:
        """Write the fields that are not None to `path` atomically, as editable YAML."""
        values = self.model_dump(mode="json", exclude_none=True)
        with write_atomically(path) as temporary:
            temporary.write_text(yaml.safe_dump(values, sort_keys=False, default_flow_style=None))


class _TextLoader(yaml.SafeLoader):
    """A loader that rejects duplicate keys and leaves scalars as strings for the schema to convert.

    A class name such as `no` or `007` must not become a boolean or a number.
    """

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats '{key.value}'")
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


for _tag in ("bool", "int", "float", "timestamp"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def parse_yaml(text: str | bytes, source: object) -> Any:
    """Parse `text`, keeping scalars as strings, or raise a UserError that names `source`."""
    try:
        return yaml.load(text, _TextLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{source} is not valid YAML: {describe_error(error)}") from None


def read_yaml(path: Path) -> dict[str, Any]:
    """Read a YAML mapping with `parse_yaml`, or raise a UserError if the file is not one."""
    values = parse_yaml(path.read_bytes(), path)
    if not isinstance(values, dict):
        raise UserError(f"{path} must be a YAML mapping of 'key: value' lines")
    return values


def convert_scalars(values: Any) -> Any:
    """Convert the numbers and booleans that `parse_yaml` left as strings, if no schema does."""
    if isinstance(values, dict):
        return {key: convert_scalars(value) for key, value in values.items()}
    if isinstance(values, list):
        return [convert_scalars(value) for value in values]
    if isinstance(values, str):
        with suppress(ValueError):
            scalar = json.loads(values.lower())
            return scalar if isinstance(scalar, int | float) else values
    return values
