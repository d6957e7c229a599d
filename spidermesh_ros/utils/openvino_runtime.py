"""The only module that imports OpenVINO, whose import sends telemetry to Intel by default."""

import sys

# With its telemetry package unimportable, OpenVINO falls back on a stub that sends nothing.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]

import openvino as ov  # noqa: E402

# One Core for the lifetime of the process. A Core installs a signal stack in the first thread that
# compiles with it; if another thread destroys that Core, the first thread crashes on its next
# signal.
core = ov.Core()

__all__ = ["core", "ov"]
