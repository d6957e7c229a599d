"""The only module that imports ONNX Runtime, which sends telemetry to Microsoft by default."""

import os

# Read once, when the library initializes. It also prevents the persistent device identifier.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime as ort

ort.disable_telemetry_events()  # in case the program has imported it earlier

__all__ = ["ort"]
