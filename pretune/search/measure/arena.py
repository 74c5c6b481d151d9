"""A problem's tensors on the device: random inputs between poisoned guard bands, and a workspace."""

from collections.abc import Callable
from contextlib import ExitStack
from itertools import cycle, repeat
from typing import Any, NamedTuple

import numpy as np

from pretune.backends.interface import Executable
from pretune.backends.profiler import Array, Launch, Profiler
from pretune.ops import table
from pretune.ops.reference import Reference
from pretune.schema.dtypes import itemsize, numpy_dtype
from pretune.schema.operation import scalar_words
from pretune.schema.problem import Problem
from pretune.schema.tensor import Operand, ceil_div, round_up
from pretune.search.contract import Untunable

GUARD_BYTES = 64 << 10
_SPARES = 3  # copies of the outputs: the one being judged, and two witnesses
_CACHES_STREAMED = 3  # between two reads of a streamed operand's copy, this many caches' worth of others go by


class Block(NamedTuple):
    """An allocation, guard bands included."""

    start: int
    nbytes: int


class Arena(ExitStack):
    """Leaving it frees its memory."""

    def __init__(self, profiler: Profiler, problem: Problem) -> None:
        super().__init__()
        self.profiler, self.problem = profiler, problem
        self.operands = {operand.name: operand for operand in problem.operands()}
        self.outputs = [operand for operand in self.operands.values() if operand.role != "in"]
        need = sum(operand.nbytes for operand in (*self.operands.values(), *self.outputs * _SPARES))
        streamed = self.operands.get(problem.streamed or "")
        copies = ceil_div(_CACHES_STREAMED * profiler.cache_bytes, streamed.nbytes) if streamed else 0
        need += copies * streamed.nbytes if streamed else 0
        profiler.require_memory(need)
        self.reference = table.reference(problem.op)(profiler, problem)
        drawn = (
            (each.name, _random_values(self.reference, each, seed)) for seed, each in enumerate(problem.operands())
        )
        self._values = {name: values for name, values in drawn if values is not None}
        self.pointers: dict[str, int] = {}
        self._scalars = scalar_words(problem.scalars.values())
        self._workspace = Block(0, 0)
        self.callback(self._drop_workspace)
        try:
            self.blocks = {name: self._block(operand.nbytes) for name, operand in self.operands.items()}
            self.spares = [
                {output.name: self._block(output.nbytes).start for output in self.outputs} for _ in range(_SPARES)
            ]
            self.lay_out(strict=False)
            self.streams = self._stream(streamed, copies) if streamed and copies else []
        except MemoryError:
            self.close()
            raise Untunable(f"does not fit in memory: tuning needs {need >> 20} MiB") from None
        self._turns = cycle(self.streams)

    def lay_out(self, *, strict: bool) -> None:
        """Fill the tensors afresh. Strict pointers have the promised alignment and no more; the others are as an
        allocator gives them where the problem allows, since that is what real calls will see."""
        shift = self.problem.alignment if strict or self.problem.alignment < 16 else 0
        for name, block in self.blocks.items():
            self.pointers[name] = block.start + GUARD_BYTES + round_up(shift, itemsize(self.operands[name].dtype))
            self.profiler.poison(*block)
        self.reference.derive_inputs(self.pointers)
        for name, values in self._values.items():
            self.profiler.fill(self.pointers[name], self.operands[name], values)

    def reset_outputs(self) -> None:
        """Put every output element back as `lay_out` left it, and nothing around it."""
        for output in self.outputs:
            self.profiler.fill(self.pointers[output.name], output, self._values[output.name])

    def digests(self) -> dict[str, int]:
        return {name: self.profiler.digest(*block) for name, block in self.blocks.items()}

    def launcher(self, executable: Executable) -> Launch:
        """Raises MemoryError if the workspace cannot be had."""
        self._reserve_workspace(executable.workspace_bytes)
        pointers, stream = [*self.pointers.values(), *self._scalars], self.profiler.stream
        return lambda: executable.launch(pointers, self._workspace.start + GUARD_BYTES, stream)

    def timed_launcher(self, executable: Executable) -> Launch:
        """The same, but as a program's call runs it, and each launch takes the next copy of a streamed operand."""
        self._reserve_workspace(executable.workspace_bytes)
        turns = self._turns if self.streams else repeat((*self.pointers.values(), *self._scalars))
        stream = self.profiler.stream
        return lambda: executable.launch_as_served(next(turns), self._workspace.start + GUARD_BYTES, stream)

    def guard_workspace(self, executable: Executable) -> Callable[[], bool]:
        """Poison the workspace. The function returned tells whether the bands round the plan's share are intact."""
        start, end = (
            self._workspace.start,
            self._workspace.start + GUARD_BYTES + round_up(executable.workspace_bytes, 256),
        )
        self.profiler.poison(start, end - start + GUARD_BYTES)
        intact = self.profiler.digest(start, GUARD_BYTES)
        return lambda: all(self.profiler.digest(band, GUARD_BYTES) == intact for band in (start, end))

    def _stream(self, operand: Operand, copies: int) -> list[tuple[int, ...]]:
        """The problem's pointers, once with each copy."""
        own, step = self.pointers[operand.name], round_up(operand.nbytes, 256)
        first = self._block(copies * step).start + GUARD_BYTES + own % 256
        for copy in range(copies):
            self.profiler.copy(first + copy * step, own, operand.nbytes)
        return [tuple((self.pointers | {operand.name: first + copy * step}).values()) for copy in range(copies)]

    def _block(self, nbytes: int) -> Block:
        size = round_up(nbytes + 16, 256) + 2 * GUARD_BYTES
        block = Block(self.profiler.allocate(size), size)
        self.callback(self.profiler.free, block.start)
        return block

    def _reserve_workspace(self, nbytes: int) -> None:
        need = round_up(nbytes, 256) + 2 * GUARD_BYTES
        if need > self._workspace.nbytes:
            self._drop_workspace()
            size = round_up(need, 32 << 20) if nbytes else need
            self._workspace = Block(self.profiler.allocate(size), size)

    def _drop_workspace(self) -> None:
        start, self._workspace = self._workspace.start, Block(0, 0)
        if start:
            self.profiler.free(start)


def _random_values(reference: Reference[Any], operand: Operand, seed: int) -> Array | None:
    dtype = numpy_dtype(operand.dtype)
    if operand.role == "out":
        return np.frombuffer(b"\xff" * dtype.itemsize, dtype)
    values = reference.random_values(operand, np.random.default_rng(seed))
    return None if values is None else values.astype(dtype)
