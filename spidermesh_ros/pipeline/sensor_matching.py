"""Matching of depth images and lidar clouds to frames by stamp. All times are nanoseconds."""

from collections import deque
from collections.abc import Iterator
from itertools import pairwise
from statistics import median
from typing import Generic, TypeVar

Item = TypeVar("Item")
Partner = TypeVar("Partner")

_MIN_TOLERANCE = 5 * 10**6


class StampedBuffer(Generic[Item]):
    """The last `capacity` items of a stream, in order of arrival."""

    def __init__(self, capacity: int) -> None:
        self._items: deque[tuple[int, Item]] = deque(maxlen=capacity)

    def add_item(self, stamp: int, item: Item) -> None:
        """Append an item, evicting the oldest if the buffer is full."""
        self._items.append((stamp, item))

    def clear(self) -> None:
        """Discard all buffered items."""
        self._items.clear()

    def find_nearest(self, stamp: int, tolerance: float) -> Item | None:
        """Return the item nearest to `stamp` within `tolerance`; the newest one wins a tie."""
        near = [entry for entry in reversed(self._items) if abs(entry[0] - stamp) <= tolerance]
        return min(near, key=lambda entry: abs(entry[0] - stamp))[1] if near else None

    def has_reached(self, stamp: int) -> bool:
        """Return whether the latest item is stamped at or after `stamp`."""
        return bool(self._items) and self._items[-1][0] >= stamp

    @property
    def half_period(self) -> float:
        """Half the stream's period. No later item can be nearer than one within this distance."""
        steps = [abs(new[0] - old[0]) for old, new in pairwise(self._items)]
        return max(median(steps) / 2 if steps else 0, _MIN_TOLERANCE)


class DepthMatcher(Generic[Item, Partner]):
    """Hold each frame until its own depth image arrives; never match a neighbouring frame's."""

    def __init__(self) -> None:
        # Large enough to still hold the depth image of a frame that a slow model delayed.
        self.depths: StampedBuffer[Partner] = StampedBuffer(30)
        self._queue: deque[tuple[int, float, Item]] = deque(maxlen=30)
        self._last_stamp: int | None = None

    def add_frame(self, stamp: int, frame: Item, slop: float) -> None:
        """Queue a frame, with `slop` limited to half the interval since the previous one."""
        last, self._last_stamp = self._last_stamp, stamp
        if last is not None:
            slop = min(slop, max(abs(stamp - last) / 2, _MIN_TOLERANCE))
        self._queue.append((stamp, slop, frame))

    def pop_matches(self) -> Iterator[tuple[Item, Partner]]:
        """Yield and dequeue each frame that has a depth image, with that image."""
        half_period = self.depths.half_period
        for entry in list(self._queue):
            stamp, slop, frame = entry
            depth = self.depths.find_nearest(stamp, min(slop, half_period))
            if depth is not None:
                _discard_entries(self._queue, entry)
                yield frame, depth

    def clear(self) -> None:
        """Discard all buffered items."""
        self.depths.clear()
        self._queue.clear()


class CloudMatcher(Generic[Item, Partner]):
    """Hold each cloud until no nearer frame can arrive, and match it within `slop`."""

    def __init__(self, slop: float) -> None:
        self.frames: StampedBuffer[Item] = StampedBuffer(16)
        self._slop = slop
        self._queue: deque[tuple[int, Partner]] = deque(maxlen=10)

    def add_cloud(self, stamp: int, cloud: Partner) -> None:
        """Queue a cloud."""
        self._queue.append((stamp, cloud))

    def pop_matches(self, is_last: bool = False) -> Iterator[tuple[Item, Partner]]:
        """Yield and dequeue each matched (frame, cloud). `is_last` means that no frame follows."""
        half_period = self.frames.half_period
        for entry in list(self._queue):
            stamp, cloud = entry
            is_final = is_last or self.frames.has_reached(stamp)
            tolerance = self._slop if is_final else min(self._slop, half_period)
            frame = self.frames.find_nearest(stamp, tolerance)
            if frame is not None:
                _discard_entries(self._queue, entry)
                yield frame, cloud

    def clear(self) -> None:
        """Discard all buffered items."""
        self.frames.clear()
        self._queue.clear()


def _discard_entries(queue: deque, entry: object) -> None:
    """Dequeue `entry` and the unmatched entries before it, so that outputs stay in order."""
    while queue.popleft() is not entry:
        pass
