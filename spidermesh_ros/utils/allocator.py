"""Tuning of glibc's malloc, for long-running nodes and for large CPU tensors.

ROS on Linux always runs on glibc.
"""

import ctypes
import gc
import sys

_LIBC = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -3, -4, -8


def limit_malloc_arenas() -> None:
    """Limit malloc to one arena, so that memory use stays constant over many model reloads.

    Otherwise each new worker thread gets its own arena, which retains its freed frames.
    """
    _LIBC.mallopt(_M_ARENA_MAX, 1)


def reuse_frame_buffers() -> None:
    """Make malloc keep up to 128 MB of freed images, whose page faults cost more than a copy."""
    if sys.platform == "linux":  # the file commands need no ROS
        _LIBC.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # glibc's maximum
        _LIBC.mallopt(_M_TRIM_THRESHOLD, 128 * 2**20)


def release_memory() -> None:
    """Collect garbage, such as an unloaded model, and return free pages to the system."""
    gc.collect()
    _LIBC.malloc_trim(0)
    if torch := sys.modules.get("torch"):  # torch caches freed GPU memory.
        torch.cuda.empty_cache()


def keep_freed_memory() -> None:
    """Make malloc reuse freed memory instead of returning it to the system.

    By default glibc unmaps each large tensor, and the page faults on the next allocation cost a
    sixth of a training step.
    """
    _LIBC.mallopt(_M_MMAP_MAX, 0)
    _LIBC.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
