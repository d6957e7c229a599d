"""Ctrl-C during the start of a command."""

import subprocess
import sys


def test_interrupt_while_importing_prints_no_traceback():
    code = """
import os, signal, sys
from spidermesh_ros.cli.main import main
signal.signal(signal.SIGINT, signal.default_int_handler)
assert not {"cv2", "numpy", "pydantic", "typer"} & sys.modules.keys()
sys.addaudithook(lambda event, _: event == "import" and os.kill(os.getpid(), signal.SIGINT))
main()
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (130, "")
