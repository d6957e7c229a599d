"""ONNX export of a model in float32, float16 or INT8, and validation of the exported file."""
