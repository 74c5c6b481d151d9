"""Our own kernels, by their names."""

import pytest

from pretune.backends import planner
from pretune.backends.kernels.library import KERNELS
from pretune.schema.plan import KernelPlan, options
from tests.support import oracle
from tests.support.arrays import launch
from tests.support.programs import need_module
from tests.support.tuning import profiler_on


class OwnKernel:
    """A name for filter gradients and one for the rest, or one for both."""

    def __init__(self, name, for_filters=None, needs_hopper=False):
        self._names, self._needs_hopper = (name, for_filters or name), needs_hopper

    def name(self, problem):
        return self._names[problem.op == "conv" and problem.direction == "backward_filter"]

    def variants(self, problem):
        return KERNELS[problem.op][self.name(problem)].variants(problem)

    def source(self, problem, chosen):
        return KERNELS[problem.op][self.name(problem)].source(problem, **chosen).kernels[0].source

    def compiles(self, problem, capability=(9, 0)):
        need_module("cuda.bindings")
        from pretune.backends.cuda.compiler import compile_source

        return compile_source(self.source(problem, self.variants(problem)[0]), capability).startswith(b"\x7fELF")

    def check(self, problem, *variants):
        """Each is right, and repeats bit for bit."""
        backend, inputs, result = profiler_on(0).backend, oracle.random_inputs(problem), problem.result.name
        if self._needs_hopper and backend.target.compute_capability != (9, 0):
            pytest.skip("it needs Hopper")
        for chosen in variants:
            executable = planner.build(backend, problem, KernelPlan(self.name(problem), options(**chosen)))
            first, second = (launch(0, problem, executable, inputs) for _ in range(2))
            oracle.check(problem, inputs, first)
            assert first[result].tobytes() == second[result].tobytes()
