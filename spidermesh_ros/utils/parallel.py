"""Threaded maps that overlap file I/O with inference, and the process-wide thread limit."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import cv2

Item = TypeVar("Item")
Output = TypeVar("Output")

CORE_COUNT = len(os.sched_getaffinity(0))
_thread_limit = 0


def limit_threads(threads: int) -> None:
    """Limit OpenCV's process-wide pool and `parallel_map` to `threads`; 0 removes the limit."""
    global _thread_limit
    if threads != _thread_limit:
        cv2.setNumThreads(min(threads, CORE_COUNT) or -1)
    _thread_limit = threads


def get_parallel_frame_count() -> int:
    """Return the number of frames to process concurrently, from 1 to 4.

    Concurrent frames use the cores more efficiently than one frame that is split among them.
    """
    return min(4, CORE_COUNT, _thread_limit or CORE_COUNT)


def prefetch_map(
    function: Callable[[Item], Output], items: Iterable[Item], threads: int = 2
) -> Generator[Output, None, None]:
    """Yield `function(item)` in order, computed on `threads` threads at most that many ahead."""
    pending: deque[Future[Output]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def parallel_map(
    function: Callable[[Item], Output], items: Iterable[Item]
) -> Generator[Output, None, None]:
    """Run `prefetch_map` with enough threads for a `Segmenter` loaded with `throughput=True`."""
    threads = min(get_parallel_frame_count() + 1, _thread_limit or CORE_COUNT + 1)
    return prefetch_map(function, items, threads)
