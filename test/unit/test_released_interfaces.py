"""The command lines and Python names that a release documented remain valid."""

import inspect
import shlex
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import typer
import yaml
from world import create_point_cloud

from devtools.samples import render_frame
from spidermesh_ros import Segmenter
from spidermesh_ros.cli.app import app
from spidermesh_ros.errors import UserError
from spidermesh_ros.geometry.settings import GeometrySettings
from spidermesh_ros.geometry.surroundings import Surroundings
from spidermesh_ros.sensors.lens import Lens
from spidermesh_ros.settings import Settings
from spidermesh_ros.synthetic.canvas import CAMERA_MATRIX, CAMERA_POSE
from spidermesh_training.recipe import load_recipe

RELEASED = yaml.safe_load(
    (Path(__file__).parents[1] / "released/e56de17-interfaces.yaml").read_text()
)
ROOT_COMMAND = typer.main.get_command(app)


def find_command(words):
    """Return the subcommand that `words` select, and its arguments."""
    command, arguments = ROOT_COMMAND, list(words)
    while hasattr(command, "commands"):
        command = command.commands[arguments.pop(0)]
    return command, arguments


@pytest.mark.parametrize("line", RELEASED["command_lines"])
def test_documented_command_line_parses_and_its_recipe_loads(line):
    command, arguments = find_command(shlex.split(line))
    values = command.make_context(command.name, arguments).params
    assert values.keys() == {parameter.name for parameter in command.params}
    if command.name == "train":
        recipe = load_recipe(values["recipe"], values["changes"])
        assert f"out={recipe.out.relative_to(Path.cwd())}" in values["changes"]


@pytest.mark.parametrize(("name", "options"), RELEASED["options"].items(), ids=RELEASED["options"])
def test_command_keeps_its_options(name, options):
    parameters = find_command(name.split())[0].params
    flags = {flag for each in parameters for flag in each.opts + each.secondary_opts}
    assert set(options.split()) <= flags


def test_node_parameters_and_load_arguments_keep_their_names():
    assert set(RELEASED["node_parameters"].split()) <= Settings.model_fields.keys()
    expected = RELEASED["load_arguments"].split()
    assert list(inspect.signature(Segmenter.load).parameters)[: len(expected)] == expected


def test_documented_python_names_produce_scan_objects_and_labelled_cloud(segmenter):
    segmenter.warm_up((480, 640))
    result = segmenter(*render_frame()[:2])
    for image in (result.labels, result.confidence, result.demand_rgb, result.demand_thermal):
        assert (image.shape, image.dtype) == ((480, 640), np.uint8)
    assert segmenter.backend.precision in ("float32", "bfloat16", "float16", "int8")
    assert issubclass(UserError, ValueError)

    camera_info = SimpleNamespace(
        height=480, width=640, distortion_model="plumb_bob", d=[0.0] * 5, k=CAMERA_MATRIX
    )
    surroundings = Surroundings(GeometrySettings(camera_pose=CAMERA_POSE))
    lens = Lens.from_camera_info(camera_info)
    frame = surroundings.frame(result, segmenter.classes, 10**8, "camera", lens)
    assert np.isfinite(frame.scan().ranges).any()
    objects, errors = frame.objects(cloud=None, depth=None)
    assert objects
    assert not errors
    labelled = frame.label_cloud(create_point_cloud(np.array([[8.0, 0.0, 0.0]])))
    assert [field.name for field in labelled.fields][-2:] == ["label", "confidence"]
