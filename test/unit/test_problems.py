"""Diagnostic codes, their documentation, and the rendering of suggested parameter values."""

import pickle
import re
from pathlib import Path

import pytest

from spidermesh_ros.errors import Problem, ProblemCode, Suggestion, UserError, prefix_errors
from spidermesh_ros.sensors.registration import Registration

TROUBLESHOOTING = Path(__file__).parents[2] / "docs/troubleshooting.md"
SOURCES = {
    ProblemCode.SENSOR_STAMPS: ("lidar", "depth"),
    ProblemCode.SENSOR_MISSING: ("lidar", "depth", "tf"),
    ProblemCode.SENSOR_TYPE: ("lidar", "depth"),
    ProblemCode.UNREGISTERED: ("thermal",),
}


def list_keys(code):
    return {code.format_key(source) for source in SOURCES.get(code, ("rgb", "thermal"))}


def test_troubleshooting_table_has_every_code_with_its_keys():
    rows = re.findall(r"^\| `([A-Z_]+)` \|(.*)\|$", TROUBLESHOOTING.read_text(), re.MULTILINE)
    assert sorted(name for name, _ in rows) == sorted(ProblemCode.__members__)
    for name, row in rows:
        keys, symptom, cause, fix = (cell.strip() for cell in row.split("|"))
        assert set(re.findall(r"`problem_(\w+)`", keys)) == list_keys(ProblemCode[name])
        assert all((symptom, cause, fix))


def test_keys_are_unique():
    keys = [key for name in ProblemCode.__members__ for key in list_keys(ProblemCode[name])]
    assert len(keys) == len(set(keys))


def test_suggestion_is_rendered_as_parameter_or_option():
    problem = Problem(ProblemCode.STAMP_OFFSET, "set", Suggestion("thermal_offset", "-0.4"))
    assert problem.format_text() == "set thermal_offset:=-0.4"
    assert problem.format_text(as_option=True) == "set --thermal-offset -0.4"


def test_message_text_is_never_rewritten():
    message = "cannot open {drive} slop:=1.mcap"
    assert UserError(message).format_text(as_option=True) == message


def test_suggestion_survives_prefix_and_pickling():
    with pytest.raises(UserError) as raised, prefix_errors("frame.png"):
        raise Registration().find_size_error((60, 80), (96, 128))
    error = pickle.loads(pickle.dumps(raised.value))
    assert error.suggestion == Suggestion("registration", "aligned")
    assert re.fullmatch("frame.png: thermal is 80x60 .* set registration:=aligned", str(error))
    assert error.format_text(as_option=True).endswith("set --registration aligned")
