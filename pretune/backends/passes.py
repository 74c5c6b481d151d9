"""A plan whose passes may be launched together or one at a time."""

from collections.abc import Sequence

from pretune.backends.interface import Code, Executable, Traits
from pretune.schema.operation import Operation


class Passes(Executable):
    """A launch runs every pass, unless the pointers are followed by the number of one. Those that it does not take may
    then be null. Each part takes the pointers of its own pass, and has the whole workspace."""

    def __init__(self, problem: Operation, parts: Sequence[Executable]) -> None:
        names = [operand.name for operand in problem.operands()]
        self._count, self._parts = len(names), parts
        places = ([names.index(operand.name) for operand in operands] for operands in problem.passes())
        self._steps = list(zip(parts, places, strict=True))
        self.workspace_bytes = max(part.workspace_bytes for part in parts)
        self.compiled = any(part.compiled for part in parts)
        self.library_compiled = any(part.library_compiled for part in parts)

    def launch(self, pointers: Sequence[int], workspace: int, stream: int) -> None:
        for part, places in self._steps if len(pointers) == self._count else (self._steps[pointers[-1]],):
            part.launch([pointers[place] for place in places], workspace, stream)

    def traits(self) -> Traits:
        return Traits(*map(all, zip(*(part.traits() for part in self._parts), strict=True)))

    def code(self) -> Code:
        return {digest: compiled for part in self._parts for digest, compiled in part.code().items()}
