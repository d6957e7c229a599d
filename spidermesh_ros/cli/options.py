"""Option types that several commands share."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from spidermesh_ros.errors import UserError

if TYPE_CHECKING:
    from spidermesh_ros.models.model_file import Normalization

Model = Annotated[str, typer.Option(help="A bundled model's name, or a model file.")]
Backend = Annotated[str, typer.Option(help="auto, torch, openvino or eager.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
InputSize = Annotated[
    tuple[int, int] | None,
    typer.Option(metavar="HEIGHT WIDTH", help="The network's input size; overrides the model's."),
]
Out = Annotated[Path, typer.Option(help="The output directory.")]
Data = Annotated[Path | None, typer.Option(help="A data set, instead of the synthetic street.")]
Split = Annotated[str | None, typer.Option(help="By default val, or test where there is no val.")]
Rate = Annotated[float, typer.Option(min=1, max=120, help="Frames per second.")]
Outputs = Annotated[str, typer.Option(help="Comma-separated outputs to write.")]
DEFAULT_OUTPUTS = "labels,confidence,overlay,demand_rgb,demand_thermal"
RgbTopic = Annotated[str | None, typer.Option(help="The RGB topic; detected by default.")]
ThermalTopic = Annotated[str | None, typer.Option(help="The thermal topic, or 'none'.")]
Map = Annotated[
    list[str] | None,
    typer.Option("--map", metavar="MODEL=DATA", help="Map differently named classes; repeatable."),
]
Bfloat16 = Annotated[
    bool, typer.Option(help="Run teachers in bfloat16: faster on a GPU or with AVX-512 BF16.")
]
Teacher = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A teacher model saved by `teach`.")
]
Classes = Annotated[str | None, typer.Option(help="A data set's name or a class file.")]


def parse_normalization(mean: str | None, std: str | None) -> "Normalization | None":
    """Parse `--mean` and `--std`: one value, or red, green, blue and optionally thermal.

    Thermal defaults to the mean of the colours. If a value exceeds 1, all are grey levels from 0
    to 255, and otherwise fractions of 255. Returns None if neither option is given.

    Raises:
        UserError: Only one is given, or a value is invalid.
    """
    from spidermesh_ros.models.model_file import Normalization

    if mean is None and std is None:
        return None
    values = {}
    for name, text in {"mean": mean, "std": std}.items():
        try:
            numbers = [float(part) for part in (text or "").strip("[]()").replace(",", " ").split()]
        except ValueError:
            numbers = []
        if len(numbers) not in (1, 3, 4):
            raise UserError(f"--{name} takes 1, 3 or 4 comma-separated numbers, not '{text or ''}'")
        values[name] = numbers + [sum(numbers) / len(numbers)] * (4 - len(numbers))
    scale = 255 if max(*values["std"], *values["mean"]) > 1 else 1
    values = {name: [number / scale for number in numbers] for name, numbers in values.items()}
    return Normalization.validate_values(values, "--mean and --std")


def get_ros_arguments(context: typer.Context) -> list[str]:
    """Return `sys.argv` from `--ros-args` on, since the option parser would drop ROS's `--`.

    Raises:
        UserError: If an unknown argument precedes `--ros-args`.
    """
    if context.args and context.args[0] != "--ros-args":
        raise UserError(
            f"unknown argument '{context.args[0]}'; ROS parameters go after --ros-args, "
            "as in --ros-args -p model:=FILE"
        )
    return sys.argv[sys.argv.index("--ros-args") :] if context.args else []
