"""The cpu target: it lets the queue, the cache, verification and rewrites run with no GPU, and is not for speed."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from pretune.backends.interface import Backend, Code, Executable, Library
from pretune.backends.numpy import steps as numpy_steps
from pretune.backends.passes import Passes
from pretune.backends.steps import Copy, Finish, KernelStep, Split, Sum
from pretune.schema.dtypes import FP8
from pretune.schema.errors import PlanError
from pretune.schema.operation import scalar_values
from pretune.schema.plan import NumpyPlan, Plan
from pretune.schema.problem import Problem
from pretune.schema.record import Policy
from pretune.schema.target import CPU
from pretune.schema.tensor import Operand

_STEPS: dict[type, Callable[..., None]] = {
    Copy: numpy_steps.copy,
    Finish: numpy_steps.finish,
    Sum: numpy_steps.sum_rows,
    Split: numpy_steps.pieces,
}


class _HostFunction(Executable):
    def __init__(self, function: Callable[[Sequence[int]], None]) -> None:
        self._function = function

    def launch(self, pointers: Sequence[int], workspace: int, stream: int) -> None:
        with np.errstate(all="ignore"):  # like a GPU, pass infinities and NaNs on in silence
            self._function(pointers)


class NumpyLibrary(Library[Problem]):
    """Plain problems only. Epilogues, scales and accumulation are left to rewrites.

    An algorithm takes a problem, the operands that it reads and, by name, its scalars. It gives its output or a tuple
    of them. For an op that has several passes it is a function for each.
    """

    def __init__(self, algorithms: Mapping[str, Any]) -> None:
        self._algorithms = algorithms

    def heuristics(self, problem: Problem, policy: Policy) -> Iterable[Plan]:
        return [NumpyPlan(name) for name in self._algorithms] if _is_plain(problem) else []

    def build(self, problem: Problem, plan: NumpyPlan, code: Code) -> Executable:
        algorithm = self._algorithms.get(plan.algorithm)
        if algorithm is None or plan.options or not _is_plain(problem):
            raise PlanError(f"NumPy has no algorithm {plan.algorithm!r} for this problem")
        if not isinstance(algorithm, tuple):
            return _HostFunction(partial(_run, problem, algorithm, problem.operands()))
        parts = zip(algorithm, problem.passes(), strict=False)
        return Passes(problem, [_HostFunction(partial(_run, problem, *part)) for part in parts])


def _run(problem: Problem, function: Callable[..., Any], operands: Sequence[Operand], pointers: Sequence[int]) -> None:
    placed = list(zip(pointers, operands, strict=False))
    scalars = dict(zip(problem.scalars, scalar_values(pointers[len(operands) :]), strict=True))
    found = function(problem, *(numpy_steps.working_copy(*each) for each in placed if each[1].role != "out"), **scalars)
    outputs = (each for each in placed if each[1].role != "in")
    for (pointer, output), values in zip(outputs, found if isinstance(found, tuple) else (found,), strict=True):
        if pointer:  # null for an optional output
            numpy_steps.view(pointer, output)[...] = np.reshape(values, output.shape)


class NumpyBackend(Backend):
    target, driver = CPU, f"numpy {np.__version__}"

    def library(self, problem: Problem, kind: type) -> Library[Any]:
        return self.libraries_of(problem.op)[kind](self)

    def kernel(self, step: KernelStep, code: Code) -> Executable:
        if isinstance(step, Copy | Finish | Sum | Split):
            return _HostFunction(partial(_STEPS[type(step)], step))
        return _HostFunction(step.on_host)


def _is_plain(problem: Problem) -> bool:
    return not (problem.fused or problem.accumulate or problem.dtype in FP8)
