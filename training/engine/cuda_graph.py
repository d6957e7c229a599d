"""Replay of a training step as a CUDA graph, which removes the cost of its kernel launches."""

from collections.abc import Callable
from typing import Generic, TypeVar

import torch

from spidermesh_training.data.batches import Batch

Result = TypeVar("Result")
_WARMUP_CALLS = 3  # compilation and cuDNN's search cannot run during a capture


class GraphedFunction(Generic[Result]):
    """Runs the first calls of `function` directly, and replays a CUDA graph for the others.

    `function` must not synchronize the host, and its batches must have constant shapes. Every
    replay returns the same tensors, with new values.
    """

    def __init__(self, function: Callable[[Batch], Result]) -> None:
        self._function = function
        self._stream, self._graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        self._call_count = 0
        self._inputs: Batch = {}
        self._result: Result

    def __call__(self, batch: Batch) -> Result:
        """Return the result of the function for `batch`."""
        self._call_count += 1
        if self._call_count <= _WARMUP_CALLS:
            # Autograd associates each parameter with a stream, which must be that of the capture.
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                result = self._function(batch)
            torch.cuda.current_stream().wait_stream(self._stream)
            return result
        if not self._inputs:
            self._inputs = {key: tensor.clone() for key, tensor in batch.items()}
            with torch.cuda.graph(self._graph, stream=self._stream):
                self._result = self._function(self._inputs)
        for key, tensor in batch.items():
            self._inputs[key].copy_(tensor)
        self._graph.replay()
        return self._result
