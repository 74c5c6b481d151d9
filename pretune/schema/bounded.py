"""Dictionaries that do not grow without end."""

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")

_tables: "weakref.WeakSet[Recent[Any, Any]]" = weakref.WeakSet()


class Recent(Generic[K, V]):
    """At most `most` entries, for any threads. One is dropped only after half as many others were used since it was.

    `hot` holds those used lately. A path that counts its nanoseconds may look there first, and must never change it.
    """

    def __init__(self, most: int, dropped: Callable[[V], None] = lambda value: None) -> None:
        self.hot: dict[K, V] = {}
        self._cold: OrderedDict[K, V] = OrderedDict()
        self._most, self._dropped = most, dropped
        self._lock = threading.RLock()
        _tables.add(self)

    def __len__(self) -> int:
        return len(self.hot) + len(self._cold)

    def get(self, key: K) -> V | None:
        value = self.hot.get(key)
        if value is None:
            with self._lock:
                value = self.hot.get(key, self._cold.get(key))
                return None if value is None else self.add(key, value)
        return value

    def add(self, key: K, value: V) -> V:
        """Returns the value that is kept, which is another thread's if that came first."""
        with self._lock:
            if key not in self.hot and 2 * len(self.hot) >= self._most:
                self._cold.update(self.hot)
                self.hot.clear()
            value = self.hot.setdefault(key, self._cold.pop(key, value))
            if len(self) > self._most:
                self._dropped(self._cold.popitem(last=False)[1])
            return value

    def discard(self, key: K) -> None:
        with self._lock:
            self.hot.pop(key, None)
            self._cold.pop(key, None)

    def items(self) -> list[tuple[K, V]]:
        with self._lock:
            return [*self._cold.items(), *self.hot.items()]

    def values(self) -> list[V]:
        return [value for _, value in self.items()]


def _after_fork() -> None:
    for table in _tables:  # another thread may have held it, and does not exist here
        table._lock = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)


def tally(counts: dict[K, int], key: K, more: int, most: int) -> None:
    """Add to a key's count. Past the limit, a new key is left out."""
    if key in counts or len(counts) < most:
        counts[key] = counts.get(key, 0) + more
