"""Graph rewrites and INT8 quantization, which the back ends and the export share."""
