"""Our own kernels, by their names."""

import random
from contextlib import suppress
from functools import partial
from importlib import import_module

import pytest
from msgspec.structs import replace

from pretune.backends.triton.compiler import compile_triton
from pretune.ops import planner
from pretune.schema.errors import ProblemError
from pretune.schema.plan import KernelPlan, options
from tests.support import oracle
from tests.support.arrays import launch
from tests.support.interpreter import interpreted
from tests.support.programs import need_module
from tests.support.tuning import profiler_on


def kernel_named(problem, name):
    return next(each for each in import_module(f"pretune.ops.{problem.op}.gpu").KERNELS if each.name == name)


def plan_of(name, config):
    return KernelPlan(name, options(**config._asdict()))


class OwnKernel:
    """A name for filter gradients and one for the rest, or one for both."""

    def __init__(self, name, for_filters=None, needs_hopper=False):
        self._names, self._needs_hopper = (name, for_filters or name), needs_hopper

    def name(self, problem):
        return self._names[problem.op == "conv" and problem.direction == "backward_filter"]

    def configs(self, problem):
        return kernel_named(problem, self.name(problem)).configs(problem)

    def source(self, problem, config):
        return kernel_named(problem, self.name(problem)).source(problem, config).kernels[0].source

    def compiles(self, problem, capability=(9, 0)):
        need_module("cuda.bindings")
        from pretune.backends.cuda.compiler import compile_source

        return compile_source(self.source(problem, self.configs(problem)[0]), capability).startswith(b"\x7fELF")

    def has_one_code(self, problem, larger_input, config):
        """For both sizes, but for the tile of a sum after it, which follows the number of parts. All compile."""
        need_module("triton")
        kernel, larger = kernel_named(problem, self.name(problem)), replace(problem, input=larger_input)
        small, large = ([it.source for it in kernel.source(each, config).kernels] for each in (problem, larger))
        compiled = (compile_triton(source, (8, 0)) for source in {*small, *large})
        fixed = -1 if problem.direction == "backward_filter" else None
        return small[:fixed] == large[:fixed] and all(each.startswith(b"\x7fELF") for each in compiled)

    def check(self, problem, *configs):
        """Each is right, repeats bit for bit, and keeps NaN and infinity to the results that depend on them."""
        backend, inputs, result = profiler_on(0).backend, oracle.random_inputs(problem), problem.result.name
        if self._needs_hopper and backend.target.compute_capability != (9, 0):
            pytest.skip("it needs Hopper")
        for config in configs:
            executable = planner.build(backend, problem, plan_of(self.name(problem), config))
            first, second = (launch(0, problem, executable, inputs) for _ in range(2))
            oracle.check(problem, inputs, first)
            assert first[result].tobytes() == second[result].tobytes()
            oracle.check_contained(problem, inputs, lambda given, built=executable: launch(0, problem, built, given))


def redrawn(draw):
    """Makes a function of a seed. It calls `draw(rng, seed)` until that has a valid problem, and gives something."""

    def of_seed(seed):
        rng = random.Random(seed)
        while True:
            with suppress(ProblemError):
                if found := draw(rng, seed):
                    return found

    return of_seed


def random_options(rng, axes, direction):
    """A convolution's fields other than its tensors'."""
    return {
        "stride": rng.choices((1, 1, 2, 3), k=axes),
        "dilation": rng.choices((1, 1, 2), k=axes),
        "padding": rng.choices((0, 1, 1, 4, (2, 0), (0, 1)), k=axes),
        "alignment": rng.choice((16, 16, 4)),
        "bias": direction != "backward_filter" and rng.random() < 0.5,
    }


WAYS = ["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)]


def check_triton(way, kernel, problem, config):
    """As `OwnKernel.check`, on a GPU or in Triton's interpreter."""
    need_module("triton")
    print(problem, config)
    if way == "gpu":
        return OwnKernel(kernel.name).check(problem, config)
    inputs, run = oracle.random_inputs(problem), partial(interpreted, problem, kernel.source(problem, config))
    oracle.check(problem, inputs, run(inputs))
    return oracle.check_contained(problem, inputs, run)
