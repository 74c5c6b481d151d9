"""The frontend prints a long leak report if a graph outlives the interpreter."""

import atexit
import weakref
from typing import Any

_holders: weakref.WeakSet[Any] = weakref.WeakSet()


def release_at_exit(holder: Any) -> None:
    """It has a graph as `_graph`, and nothing else has."""
    _holders.add(holder)


class _Released:
    def __getattr__(self, name: str) -> Any:
        raise RuntimeError("the process is exiting")


@atexit.register
def _release_graphs() -> None:
    for holder in list(_holders):
        holder._graph = _Released()
