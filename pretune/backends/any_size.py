"""A GPU as ranges build on it: with kernels that take their sizes as arguments."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from pretune.backends.cuda.compiler import Compiler
from pretune.backends.interface import Backend, Code, Compiling, Executable, Library
from pretune.backends.kernels.any_size import for_any_size
from pretune.backends.kernels.steps import program_for
from pretune.backends.program import ProgramSource
from pretune.backends.steps import KernelStep
from pretune.schema.errors import PlanError
from pretune.schema.plan import KernelPlan
from pretune.schema.problem import Problem

_MOST_STEPS = 16  # those on the weights are the same at every size


class _AnySizeCompiler:
    def __init__(self, exact: Compiler, code: Code | None) -> None:
        self.exact, self._code = exact, code

    def precompile(self, source: ProgramSource) -> Compiling:
        return self.exact.precompile(_for_any_size(source))

    def build(self, key: str, generate: Callable[[], ProgramSource], code: Code) -> Executable:
        source = _for_any_size(generate())
        if self._code is not None and any(self.exact.digest(each.source) not in self._code for each in source.kernels):
            raise PlanError("the range has no compiled form of its kernel for this size")
        return self.exact.build("", lambda: source, self._code or {})


class AnySizeBackend(Backend):
    def __init__(self, backend: Backend, compiler: Compiler, code: Code | None) -> None:
        super().__init__(backend.libraries_of)
        self.target, self.driver, self.memory_bytes = backend.target, backend.driver, backend.memory_bytes
        self._backend, self.compiler = backend, _AnySizeCompiler(compiler, code)
        self._step = lru_cache(_MOST_STEPS)(lambda step: self.compiler.build("", lambda: program_for(step), {}))

    def library(self, problem: Problem, kind: type) -> Library[Any]:
        return super().library(problem, kind) if kind is KernelPlan else self._backend.library(problem, kind)

    def kernel(self, step: KernelStep, code: Code) -> Executable:
        return self._step(step)

    def precompile_kernel(self, step: KernelStep) -> Compiling:
        return self.compiler.precompile(program_for(step))

    def for_any_size(self, code: Code | None = None) -> Backend:
        return self._backend.for_any_size(code)

    def machine_code(self, sources: Iterable[ProgramSource]) -> Code:
        texts: set[str] = set()
        for source in sources:
            with suppress(PlanError):
                texts |= {kernel.source for kernel in _for_any_size(source).kernels}
        return self.compiler.exact.compile_all(texts)


def _for_any_size(exact: ProgramSource) -> ProgramSource:
    return exact._replace(kernels=tuple(map(for_any_size, exact.kernels)))
