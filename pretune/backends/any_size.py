"""A GPU as ranges build on it: with kernels that take their sizes as arguments."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from pretune.backends import rewrites
from pretune.backends.cuda.compiler import Compiler
from pretune.backends.interface import Backend, Code, Compiling, Executable, Library
from pretune.backends.kernels.any_size import for_any_size
from pretune.backends.kernels.library import OwnKernels, kernel_source
from pretune.backends.kernels.steps import kernel_for
from pretune.backends.program import ProgramSource
from pretune.backends.steps import Call, KernelStep
from pretune.schema.errors import PlanError
from pretune.schema.plan import Composite, KernelPlan, Plan
from pretune.schema.problem import Problem

_MOST_STEPS = 16  # those on the weights are the same at every size


class _AnySizeKernels(OwnKernels):
    def __init__(self, compiler: Compiler, code: Code | None) -> None:
        super().__init__(compiler)
        self._code = code

    def precompile(self, problem: Problem, plan: KernelPlan) -> Compiling:
        return self._compiler.precompile(_loosened(kernel_source(problem, plan)))

    def build(self, problem: Problem, plan: KernelPlan, code: Code) -> Executable:
        return self.built(kernel_source(problem, plan))

    def step(self, step: KernelStep) -> Executable:
        return self.built(ProgramSource((kernel_for(step),)))

    def built(self, exact: ProgramSource) -> Executable:
        source = _loosened(exact)
        if self._code is not None and any(self._compiler.digest(k.source) not in self._code for k in source.kernels):
            raise PlanError("the range has no compiled form of its kernel for this size")
        return self._compiler.build("", lambda: source, self._code or {})


class AnySizeBackend(Backend):
    def __init__(self, backend: Backend, compiler: Compiler, code: Code | None) -> None:
        self.target, self.driver, self.memory_bytes = backend.target, backend.driver, backend.memory_bytes
        self._backend, self._compiler, self._kernels = backend, compiler, _AnySizeKernels(compiler, code)
        self._step = lru_cache(_MOST_STEPS)(self._kernels.step)

    def kinds_of_plan(self, problem: Problem) -> Sequence[type]:
        return self._backend.kinds_of_plan(problem)

    def library(self, kind: type) -> Library:
        return self._kernels if kind is KernelPlan else self._backend.library(kind)

    def kernel(self, step: KernelStep, code: Code) -> Executable:
        return self._step(step)

    def precompile_kernel(self, step: KernelStep) -> Compiling:
        return self._compiler.precompile(_loosened(ProgramSource((kernel_for(step),))))

    def for_any_size(self, code: Code | None = None) -> Backend:
        return self._backend.for_any_size(code)

    def machine_code(self, uses: Iterable[tuple[Problem, Plan]]) -> Code:
        texts: set[str] = set()
        for problem, plan in uses:
            try:
                texts |= {kernel.source for exact in _sources(problem, plan) for kernel in _loosened(exact).kernels}
            except PlanError:
                continue
        return self._compiler.compile_all(texts)


def _loosened(exact: ProgramSource) -> ProgramSource:
    return exact._replace(kernels=tuple(map(for_any_size, exact.kernels)))


def _sources(problem: Problem, plan: Plan) -> Iterator[ProgramSource]:
    if isinstance(plan, KernelPlan):
        yield kernel_source(problem, plan)
    elif isinstance(plan, Composite):
        steps = rewrites.recipe(plan.rewrite, plan.options, problem).steps
        yield from (ProgramSource((kernel_for(step),)) for step in steps if not isinstance(step, Call))
        for part in plan.inner:
            yield from _sources(part.problem, part.plan)
