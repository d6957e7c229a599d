"""Tests of `spidermesh bench`. None asserts an absolute duration."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from devtools.samples import SMALL


def run_bench(cli, tmp_path, *options):
    cli("bench", *options, "--input-size", *SMALL, "--rounds=1", "--out", tmp_path / "bench.json")
    return json.loads((tmp_path / "bench.json").read_text())


@pytest.mark.slow
def test_bench_reports_times_stages_memory_and_agreement(cli, cli_error, tmp_path):
    report = run_bench(cli, tmp_path, "--backends=eager,float32,int8", "--device=cpu")
    eager, float32, int8 = report["contenders"]
    assert float32["speedup"] == pytest.approx(eager["p50_ms"] / float32["p50_ms"])
    assert float32["p99_ms"] >= float32["p50_ms"] >= float32["stages_ms"]["network"] > 0
    assert float32["same_labels"] >= 0.999
    assert (float32["precision"], int8["precision"]) == ("float32", "int8")
    assert float32["cpu_ms"] > 0
    assert 0 < float32["peak_mb"] < eager["peak_mb"]
    assert "int8" in cli_error("bench", "--backends=tensorrt")


@pytest.mark.slow
def test_check_device_script_runs_on_cpu():
    script = Path(__file__).parents[2] / "scripts/check_device.py"
    command = [sys.executable, script, "cpu", "spidermesh-lite", "absent"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.stderr.endswith("Failed: absent\n"), process.stderr
    assert "spidermesh-lite: eager" in process.stdout
