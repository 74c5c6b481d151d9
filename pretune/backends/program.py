"""Compiled kernels that describe themselves: whoever launches one needs neither its source nor its compiler."""

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

THREADS = 256
_SHARED = b"pretune shared bytes"


class Pointer(msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag="pointer"):
    operand: int | None  # its place among the plan's pointers and scalars, or None for the workspace
    offset: int = 0  # in bytes


class Scalar(msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag="scalar"):
    data: bytes  # as the kernel takes it


Argument = Pointer | Scalar


class KernelLaunch(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    code: str  # the key of its machine code in the attachment
    entry: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int  # dynamic shared memory
    arguments: tuple[Argument, ...]


class Program(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    launches: tuple[KernelLaunch, ...]
    workspace_bytes: int = 0


class Kernel(NamedTuple):
    """CUDA source or a `TritonSource`, and how it is to be launched."""

    source: str
    name: str
    arguments: tuple[Argument, ...]
    blocks: int
    threads: int = THREADS
    shared_bytes: int = 0
    range_form: Callable[["Kernel"], "Kernel"] | None = None  # if the source holds sizes

    def for_range(self) -> "Kernel":
        """The same launch, of a kernel that takes its sizes as arguments."""
        return self.range_form(self) if self.range_form else self


class ProgramSource(NamedTuple):
    """A program before it is compiled."""

    kernels: tuple[Kernel, ...]
    workspace_bytes: int = 0

    def for_range(self) -> "ProgramSource":
        return self._replace(kernels=tuple(kernel.for_range() for kernel in self.kernels))


def with_shared_bytes(cubin: bytes, shared_bytes: int) -> bytes:
    """Machine code whose compiler chose how much dynamic shared memory it takes. The driver ignores the trailer."""
    return cubin + shared_bytes.to_bytes(4, "little") + _SHARED


def shared_bytes_of(cubin: bytes) -> int:
    return int.from_bytes(cubin.removesuffix(_SHARED)[-4:], "little") if cubin.endswith(_SHARED) else 0


def pointers(count: int) -> tuple[Pointer, ...]:
    """The plan's first pointers, in their order."""
    return tuple(map(Pointer, range(count)))


def program_key(*task: Any) -> str:
    """Where an attachment keeps the program for a step, or for a problem and its plan. No source has a part in it, so
    a template can be edited, and the code that was verified still runs."""
    return "program:" + hashlib.sha256(msgspec.msgpack.encode(task, order="sorted")).hexdigest()[:32]
