import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from devtools.samples import make_dataset
from spidermesh_ros.cli.main import run_command

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

_domains = itertools.count(os.getpid())
_HUB_CACHE = os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))
_ONLINE = {"HF_HUB_OFFLINE": "0", "HF_HOME": _HUB_CACHE, "HF_HUB_ETAG_TIMEOUT": "600"}


@pytest.fixture(scope="session", autouse=True)
def _isolated_environment(tmp_path_factory):
    """Keep the tests and their subprocesses off the network and out of the user's directories."""
    worker_directory = tmp_path_factory.getbasetemp()
    # Workers share one cache, so that each model is converted once.
    session_directory = (
        worker_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else worker_directory
    )
    with pytest.MonkeyPatch.context() as patch:
        cache = os.environ.get("SPIDERMESH_TEST_CACHE") or str(session_directory / "cache")
        patch.setenv("XDG_CACHE_HOME", cache)
        patch.setenv("ROS_LOG_DIR", str(tmp_path_factory.mktemp("ros_log")))
        patch.setenv("ROS_AUTOMATIC_DISCOVERY_RANGE", "LOCALHOST")
        patch.setenv("HF_HUB_OFFLINE", "1")
        # FFmpeg reads this once, and here a test may open a video before any command has run.
        patch.setenv("OPENCV_FFMPEG_LOGLEVEL", "-8")
        if os.environ.get("ROS_DISTRO") == "humble":
            patch.setenv("ROS_LOCALHOST_ONLY", "1")
        yield


@pytest.fixture(autouse=True)
def _unique_domain_id(monkeypatch):
    """Give each xdist worker its own range of ROS domain ids, to isolate concurrent tests."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    monkeypatch.setenv("ROS_DOMAIN_ID", str(20 + worker % 4 * 20 + next(_domains) % 20))


@pytest.fixture(scope="session")
def shared():
    directory = os.environ.get("SPIDERMESH_TEST_DATA")
    if not directory:
        pytest.skip("needs real data: set SPIDERMESH_TEST_DATA")
    assert Path(directory, "data").is_dir(), (
        f"SPIDERMESH_TEST_DATA={directory} has no data directory"
    )
    return Path(directory).resolve()


@pytest.fixture
def teacher_downloads(shared):
    """The environment for a command that may download teachers, as only tests on real data do."""
    return os.environ | _ONLINE


@pytest.fixture(scope="session")
def _downloaded_dinov2_path(shared):
    """In a subprocess, since the hub client reads its environment once, on import."""
    code = "from spidermesh_ros.models.dinov2 import find_weights_file; print(find_weights_file())"
    environment = os.environ | _ONLINE
    return subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).strip()


@pytest.fixture
def dinov2_weights(_downloaded_dinov2_path, monkeypatch):
    """Lets the test and its subprocesses load a `spidermesh-large` model."""
    monkeypatch.setenv("SPIDERMESH_DINOV2_WEIGHTS", _downloaded_dinov2_path)


@pytest.fixture
def cli(capfd):
    """A function that runs a command in this process and returns its standard output."""

    def invoke_command(*arguments):
        status = run_command([str(argument) for argument in arguments])
        out, err = capfd.readouterr()
        assert status == 0, err
        return out

    return invoke_command


@pytest.fixture
def cli_error(capfd):
    """A function that runs a command that must fail, and returns its one-line error message."""

    def invoke_command(*arguments, lines=1):
        capfd.readouterr()
        assert run_command([str(argument) for argument in arguments]) != 0
        err = capfd.readouterr().err
        assert len(err.splitlines()) == lines, err
        return err

    return invoke_command


@pytest.fixture
def dataset(tmp_path):
    return make_dataset(tmp_path / "data")


@pytest.fixture(scope="session")
def segmenter():
    from spidermesh_ros import Segmenter

    return Segmenter.load(device="cpu")


@pytest.fixture(scope="session")
def rgb_model(tmp_path_factory):
    """The model file of an untrained MMFANet, for tests of RGB-only models."""
    import torch

    from spidermesh_ros.classes import CAMVID
    from spidermesh_ros.models.network_io import create_spec, save_model
    from spidermesh_ros.models.registry import create_network

    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("models") / "rgb.safetensors"
    spec = create_spec("mmfanet", CAMVID).replace_fields(input_size=(96, 128))
    save_model(path, spec, create_network("mmfanet", len(CAMVID)).state_dict())
    return path


@pytest.fixture
def harness():
    from devtools.node_harness import NodeHarness

    with NodeHarness() as node_harness:
        yield node_harness
