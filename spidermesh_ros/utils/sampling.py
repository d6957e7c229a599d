"""Evenly spaced sampling from a sequence or a stream."""

from collections.abc import Iterable
from typing import TypeVar

import numpy as np

Item = TypeVar("Item")


def sample_evenly(items: Iterable[Item], count: int) -> list[Item]:
    """Return up to `count` evenly spaced `items`, holding at most `2 * count` in memory."""
    kept: list[Item] = []
    stride = 1
    for index, item in enumerate(items):
        if index % stride == 0:
            kept.append(item)
        if len(kept) == 2 * count:
            kept, stride = kept[::2], 2 * stride
    indices = np.linspace(0, len(kept) - 1, min(count, len(kept)), dtype=int)
    return [kept[index] for index in indices]
