"""The node's parameters as options of a command."""

import functools
import inspect
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from spidermesh_ros.cli.options import InputSize
from spidermesh_ros.errors import UserError
from spidermesh_ros.geometry.settings import GeometrySettings
from spidermesh_ros.settings import Settings, read_params_file

_LOGGER = logging.getLogger(__name__)

NETWORK = ("model", "backend", "device", "precision", "compile", "threads", "input_size")
MODEL = (*NETWORK, "registration")
CAMERA = ("working_distance", "body_mask", "thermal_palette")
SCALING = ("thermal_scaling", "thermal_low", "thermal_high", "thermal_min_span")
PAIRING = ("slop", "thermal_offset", "timeout", "freeze_timeout")
GEOMETRY = (*GeometrySettings._fields, "rectification", "organised_points")

_ParamsFile = Annotated[
    Path | None, typer.Option(help="The node's parameter file; other options override it.")
]
Command = Callable[..., None]


def add_setting_options(*names: str) -> Callable[[Command], Command]:
    """Return a decorator that adds an option for each setting, and passes them as `settings`."""
    added = {name: _create_annotation(name) for name in names} | {"params_file": _ParamsFile}

    def decorate_command(command: Command) -> Command:
        @functools.wraps(command)
        def call_command(**arguments: Any) -> None:
            options = {name: arguments.pop(name) for name in added}
            command(settings=_create_settings(options), **arguments)

        own = [p for p in inspect.signature(command).parameters.values() if p.name != "settings"]
        extra = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=hint)
            for name, hint in added.items()
        ]
        call_command.__signature__ = inspect.Signature(own + extra)  # type: ignore[attr-defined]
        call_command.__annotations__ = {p.name: p.annotation for p in own + extra}
        return call_command

    return decorate_command


def _create_annotation(name: str) -> Any:
    if name == "input_size":
        return InputSize
    field = Settings.model_fields[name]
    if isinstance(field.default, tuple):
        return Annotated[str | None, typer.Option(metavar="A,B,...", help=f"{field.description}.")]
    value_type = type(field.default)
    return Annotated[value_type | None, typer.Option(help=f"{field.description}.")]


def _create_settings(options: dict[str, Any]) -> Settings:
    path = options.pop("params_file")
    values = read_params_file(path) if path else {}
    if values.get("sync_policy", "nearest") != "nearest":
        _LOGGER.warning(f"{path}: without ROS, frames are always paired by sync_policy 'nearest'")
    if size := options.pop("input_size", None):
        options["input_height"], options["input_width"] = size
    values |= {name: value for name, value in options.items() if value is not None}
    settings = Settings.validate_values(values, path or "option")
    if conflict := settings.thermal_conflict:
        raise UserError(conflict)
    return settings
