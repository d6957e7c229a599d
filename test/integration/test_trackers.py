"""Logging to Weights & Biases and MLflow, offline and to local files."""

import importlib.util
import subprocess

import pytest

from devtools.samples import SPIDERMESH, write_classes


@pytest.mark.slow
def test_run_logs_recipe_losses_and_scores_to_both_trackers(dataset, tmp_path, monkeypatch):
    store = tmp_path / "mlruns"
    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    variables |= {f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CACHE", "CONFIG", "DATA")}
    variables |= {"MLFLOW_TRACKING_URI": store.as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    for name, value in (variables | {"MLFLOW_DISABLE_TELEMETRY": "true"}).items():
        monkeypatch.setenv(name, value)
    write_classes(dataset, ["background", "car (parked)", *"abcdefg"])
    command = ["train", "finetune", f"data={dataset}", f"out={tmp_path / 'run'}", "steps=3"]
    command += ["validations=1", "batch_size=2", "model.input_size=[64,96]"]
    subprocess.run([*SPIDERMESH, *command, "trackers=wandb,mlflow"], check=True, cwd=tmp_path)

    (run,) = (path.parents[1] for path in store.glob("*/*/metrics/rate"))
    lines = (run / "metrics/loss/main").read_text().splitlines()
    assert [line.split()[2] for line in lines] == ["1", "2", "3"]
    assert (run / "params/optimizer.rate").read_text() == "0.001"
    assert (run / "metrics/iou/car _parked_").exists()
    (records,) = (tmp_path / "run/wandb").glob("offline-run-*/*.wandb")
    for key in (b"optimizer.rate", b"loss/main", b"validation/miou"):
        assert key in records.read_bytes()


def test_missing_tracker_package_is_an_error(cli_error, dataset, tmp_path, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util,
        "find_spec",
        lambda name, *rest: None if name == "wandb" else find_spec(name, *rest),
    )
    command = ["train", "finetune", f"data={dataset}", f"out={tmp_path / 'run'}", "trackers=wandb"]
    assert "pip install wandb" in cli_error(*command)
