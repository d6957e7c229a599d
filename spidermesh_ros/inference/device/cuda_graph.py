"""Capture and replay of CUDA graphs."""

import threading
from collections.abc import Callable

import torch

# Older torch cannot replay a graph while another is being captured. That happens when a new model
# loads beside the active one, which then blocks for the duration of one capture.
_CAPTURE_OR_REPLAY = threading.Lock()


class GraphedFunction:
    """Calls `function`, through a CUDA graph if `device` is a GPU.

    `function` must read and write only tensors that it keeps alive, since a graph holds addresses.
    The first call runs it directly, so a function that is called once is never captured.
    """

    def __init__(self, function: Callable[[], None], device: torch.device) -> None:
        self._function = function
        self._is_cuda = device.type == "cuda"
        self._has_run = False
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> None:
        """Enqueue the function on the current stream of the current device."""
        if self._graph is None and self._has_run:
            self.capture_graph(warm_up_count=0)
        if self._graph is None:
            self._function()
            self._has_run = True
        else:
            with _CAPTURE_OR_REPLAY:
                self._graph.replay()

    def capture_graph(self, warm_up_count: int) -> None:
        """Capture the function after `warm_up_count` calls. On a CPU, this does nothing."""
        if not self._is_cuda:
            return
        # torch reuses the streams of each priority in turn. Separate pools keep the frequent
        # captures without warm-up off the streams whose cuBLAS workspaces a network's graph uses.
        stream = torch.cuda.Stream(priority=0 if warm_up_count else -1)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(warm_up_count):
                self._function()
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        # Thread-local, since other threads copy results to the host concurrently.
        capture = torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")
        with _CAPTURE_OR_REPLAY, capture:
            self._function()
        self._graph = graph
