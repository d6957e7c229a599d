"""Inference: the `segmenter`, its `preprocess` and `postprocess` stages, and its `backends`."""
