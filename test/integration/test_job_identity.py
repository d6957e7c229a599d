"""`teach` and `adapt` validate their inputs before they label anything."""

import json
import shutil

import pytest

from devtools.bags import generate_records, write_bag
from devtools.samples import SMALL, render_frame, write_frame, write_registration
from spidermesh_ros.classes import PST900
from spidermesh_ros.errors import UserError
from spidermesh_ros.models.model_file import ModelFile
from spidermesh_ros.models.network_io import save_model
from spidermesh_training.data.class_map import ClassMap
from spidermesh_training.labelling.job_identity import JOB_FORMAT, validate_stored_job

IDENTITY = [[1, 0, 0], [0, 1, 0], [0, 0, 1]]


@pytest.mark.parametrize("changed", ["drive", "frames", "registration"])
def test_adapt_rejects_changed_contents_but_not_moved_inputs(changed, cli_error, tmp_path):
    def run_adapt(directory):
        # With so few frames, a run that passes the identity check stops before any download.
        sources = directory / "drive", directory / "frames"
        options = "--registration", directory / "registration.yaml", "--out", tmp_path / "out"
        return cli_error("adapt", *sources, "--watch=none", *options)

    (inputs := tmp_path / "inputs").mkdir()
    write_bag(inputs / "drive", generate_records(1))
    write_frame(inputs / "frames", "a", render_frame(0, SMALL)[:2])
    write_registration(inputs / "registration.yaml", IDENTITY)
    assert "too few" in run_adapt(inputs)
    (tmp_path / "out/model.safetensors").touch()
    inputs = inputs.rename(tmp_path / "moved")
    assert "too few" in run_adapt(inputs)
    if changed == "drive":
        shutil.rmtree(inputs / "drive")
        write_bag(inputs / "drive", generate_records(2))
    elif changed == "frames":
        write_frame(inputs / "frames", "a", render_frame(1, SMALL)[:2])
    else:
        write_registration(inputs / "registration.yaml", [[1, 0, 4], *IDENTITY[1:]])
    name = {"drive": "source 1", "frames": "source 2", "registration": "--registration"}[changed]
    assert f"{name} has changed" in run_adapt(inputs)


def test_job_may_gain_frames_and_an_older_format_compares_paths(tmp_path):
    path = tmp_path / "job.json"
    job = {"format": JOB_FORMAT, "folders": ["a"], "checksums": {"1": "x", "2": "y"}}
    for stored in (job | {"checksums": {"1": "x"}}, {"format": 2, "folders": ["a"]}):
        path.write_text(json.dumps(stored))
        validate_stored_job(path, job)
    with pytest.raises(UserError, match="other frames"):
        validate_stored_job(path, job | {"folders": ["b"]})


def test_adapt_without_a_known_class_fails_before_extraction(cli_error, tmp_path):
    spec = ModelFile.open("mmfanet-camvid").spec.replace_fields(classes=PST900[:-1])
    save_model(model := tmp_path / "model.safetensors", spec, {})
    bag = write_bag(tmp_path / "drive", generate_records(1))
    assert "no teacher knows" in cli_error("adapt", bag, "--model", model, "--out", tmp_path / "o")
    assert not (tmp_path / "o").exists()


def test_survivor_inherits_from_person():
    class_map = ClassMap(["unlabeled", "car", "person"], [entry.name for entry in PST900], 0)
    assert class_map.get_source_ids(4) == [2]
