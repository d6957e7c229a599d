"""`call_in_subprocess`: errors, and the lifetime of the subprocess."""

import os
import subprocess
import sys
from functools import partial

import pytest

from spidermesh_ros.errors import UserError
from spidermesh_ros.utils.processes import call_in_subprocess
from spidermesh_ros.utils.schema import read_yaml

PARENT_SCRIPT = """
import contextlib, functools, sys, threading
from spidermesh_ros.utils.processes import call_in_subprocess
def call_slow_function():
    with contextlib.suppress(RuntimeError):
        program = "import os, time; print(os.getpid(), flush=True); time.sleep(600)"
        call_in_subprocess(functools.partial(exec, program))
threading.Thread(target=call_slow_function).start()
sys.stdin.read()
"""


def test_function_runs_although_the_working_directory_shadows_a_module(tmp_path, monkeypatch):
    (tmp_path / "pickle.py").write_text("raise SystemExit(3)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    # The ROS wheels then execute the interpreter a second time.
    monkeypatch.delenv("_ROS_WHEELS_BOOTSTRAP_COMPLETE", raising=False)
    call_in_subprocess(partial(os.mkdir, "created"))
    assert (tmp_path / "created").is_dir()


def test_errors_reach_the_parent(tmp_path):
    (path := tmp_path / "invalid.yaml").write_text("[")
    with pytest.raises(UserError, match=r"invalid\.yaml"):
        call_in_subprocess(partial(read_yaml, path))
    with pytest.raises(FileExistsError):
        call_in_subprocess(partial(os.mkdir, tmp_path))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        call_in_subprocess(partial(divmod, 1, 0))
    with pytest.raises(RuntimeError, match="status 9"):
        call_in_subprocess(partial(os._exit, 9))


@pytest.mark.parametrize("is_killed", [False, True])
def test_subprocess_ends_with_its_parent(is_killed):
    command = [sys.executable, "-c", PARENT_SCRIPT]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert int(parent.stdout.readline()) != parent.pid
        if is_killed:
            parent.kill()
        # The output pipe closes only when both processes have exited.
        parent.communicate(timeout=60)
    assert parent.returncode == (-9 if is_killed else 0)
