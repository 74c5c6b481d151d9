"""A kernel's source, and how it is launched."""

from typing import NamedTuple

THREADS = 256


class Kernel(NamedTuple):
    source: str
    name: str
    arguments: int
    blocks: int
    threads: int = THREADS
