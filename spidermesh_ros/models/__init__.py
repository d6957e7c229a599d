"""Network architectures and their `registry`, the `model_file` format, and `checkpoint_import`.

`model_file` does not import torch, so that a converted model starts without it.
"""
