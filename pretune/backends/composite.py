"""A recipe, built: its kernels and inner plans in order, over scratch carved from the workspace."""

from collections.abc import Mapping, Sequence

from pretune.backends.interface import Backend, Code, Executable, Traits
from pretune.backends.steps import Call, Recipe
from pretune.schema.problem import Problem
from pretune.schema.tensor import round_up

_SCRATCH_ALIGNMENT = 256


def scratch_bytes(recipe: Recipe) -> int:
    return sum(round_up(tensor.nbytes, _SCRATCH_ALIGNMENT) for tensor in recipe.scratch)


class CompositeExecutable(Executable):
    def __init__(
        self, backend: Backend, problem: Problem, recipe: Recipe, inner: Mapping[Problem, Executable], code: Code
    ) -> None:
        # A place is an index into (*pointers, workspace) and a byte offset.
        places = {operand.name: (index, 0) for index, operand in enumerate(problem.operands())}
        workspace_index, self._scratch_bytes = len(places), 0
        for tensor in recipe.scratch:
            places[tensor.name] = (workspace_index, self._scratch_bytes)
            self._scratch_bytes += round_up(tensor.nbytes, _SCRATCH_ALIGNMENT)
        self._steps: list[tuple[Executable, list[tuple[int, int]]]] = []
        for step in recipe.steps:
            arguments = [places[name] for name in step.buffers]
            if isinstance(step, Call):
                moved = [(index, start + more) for (index, start), more in zip(arguments, step.offsets, strict=True)]
                self._steps.append((inner[step.problem], moved))
            else:
                self._steps.append((backend.kernel(step, code), arguments))
        self._full_precision = recipe.full_precision
        self.workspace_bytes = self._scratch_bytes + max(part.workspace_bytes for part, _ in self._steps)
        self.compiled = any(part.compiled for part, _ in self._steps)
        self.library_compiled = any(part.library_compiled for part, _ in self._steps)

    def launch(self, pointers: Sequence[int], workspace: int, stream: int) -> None:
        bases = (*pointers, workspace)
        rest = workspace + self._scratch_bytes
        for part, arguments in self._steps:
            part.launch([bases[index] + offset for index, offset in arguments], rest, stream)

    def traits(self) -> Traits:
        parts = [part.traits() for part, _ in self._steps]
        return Traits(
            deterministic=all(part.deterministic for part in parts),
            full_precision=self._full_precision and all(part.full_precision for part in parts),
        )

    def code(self) -> Code:
        return {digest: compiled for part, _ in self._steps for digest, compiled in part.code().items()}
