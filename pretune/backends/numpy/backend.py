"""The cpu target: it lets the queue, the cache, verification and rewrites run with no GPU, and is not for speed."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from pretune.backends.interface import Backend, Code, Executable, Library
from pretune.backends.numpy import steps as numpy_steps
from pretune.backends.numpy.algorithms import ALGORITHMS
from pretune.backends.steps import Copy, Finish, KernelStep
from pretune.schema.errors import PlanError
from pretune.schema.plan import NumpyPlan, Plan
from pretune.schema.problem import Problem
from pretune.schema.record import Policy
from pretune.schema.target import CPU


class _HostFunction(Executable):
    def __init__(self, function: Callable[[Sequence[int]], None]) -> None:
        self._function = function

    def launch(self, pointers: Sequence[int], workspace: int, stream: int) -> None:
        with np.errstate(all="ignore"):  # like a GPU, pass infinities and NaNs on in silence
            self._function(pointers)


class NumpyLibrary(Library):
    """Plain products only. Epilogues, scales and accumulation are left to rewrites."""

    def heuristics(self, problem: Problem, policy: Policy) -> Iterable[Plan]:
        return [NumpyPlan(name) for name in ALGORITHMS[problem.op]] if _is_plain(problem) else []

    def build(self, problem: Problem, plan: NumpyPlan, code: Code) -> Executable:
        algorithm = ALGORITHMS[problem.op].get(plan.algorithm)
        if algorithm is None or plan.options or not _is_plain(problem):
            raise PlanError(f"NumPy has no algorithm {plan.algorithm!r} for this problem")
        *factors, result = problem.operands()

        def run(pointers: Sequence[int]) -> None:
            first, second = map(numpy_steps.working_copy, pointers, factors)
            numpy_steps.view(pointers[2], result)[...] = algorithm(problem, first, second)

        return _HostFunction(run)


class NumpyBackend(Backend):
    def __init__(self) -> None:
        self.target = CPU
        self.driver = f"numpy {np.__version__}"
        self.libraries = {NumpyPlan: NumpyLibrary()}

    def kernel(self, step: KernelStep, code: Code) -> Executable:
        if isinstance(step, Copy):
            return _HostFunction(partial(numpy_steps.copy, step))
        if isinstance(step, Finish):
            return _HostFunction(partial(numpy_steps.finish, step))
        return _HostFunction(partial(numpy_steps.sum_rows, step))


def _is_plain(problem: Problem) -> bool:
    tail = problem.epilogue if hasattr(problem, "epilogue") else problem.activation
    return len(problem.operands()) == 3 and not problem.accumulate and tail in ("none", "identity")
