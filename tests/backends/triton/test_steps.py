"""The kernels of rewrites' steps, in Triton's interpreter. tests/ops/test_rewrites.py runs them on a GPU."""

from functools import partial
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from pretune.backends.composite import CompositeExecutable
from pretune.backends.triton.source import is_triton
from pretune.backends.triton.steps import program_for
from pretune.ops import planner, rewrites
from pretune.ops.table import open_backend
from pretune.schema.plan import options
from pretune.schema.problem import describe_problem
from pretune.schema.record import Policy
from tests.support import oracle
from tests.support.cases import EVERY_KIND, MATRICES, PLAIN, random_problem
from tests.support.interpreter import Interpreted, interpreted_as
from tests.support.programs import need_module


def built(problem, variant, for_range):
    def kernel(step, code):
        source = program_for(step).for_range() if for_range else program_for(step)
        return Interpreted(source) if is_triton(source.kernels[0].source) else backend.kernel(step, code)

    recipe, backend = rewrites.recipe(*variant, problem), open_backend("cpu")
    inner = {each: next(planner.defaults(backend, each, Policy())).executable for each in recipe.inner_problems}
    return CompositeExecutable(SimpleNamespace(kernel=kernel), problem, recipe, inner, {})


def check(problem, variants, for_range):
    need_module("triton")
    inputs = oracle.random_inputs(problem)
    for variant in variants:
        print(problem, variant)
        oracle.check(problem, inputs, interpreted_as(partial(built, problem, variant, for_range), problem, inputs))


def one_of_each_name(problem):
    return dict((*rewrites.variants(problem), *rewrites.rescues(problem))).items()


@pytest.mark.parametrize("problem", [each for each in EVERY_KIND if one_of_each_name(each)], ids=describe_problem)
def test_every_kind_of_problem(problem):
    check(problem, one_of_each_name(problem), for_range=False)


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_random_problems_with_their_sizes_as_arguments(first):
    for problem in map(random_problem, range(first, first + 10)):
        check(problem, one_of_each_name(problem), for_range=True)


@pytest.mark.parametrize("shape", [(2, 80, 9, 11), (1, 16, 40, 16), (3, 130, 3, 3)])
@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
def test_transpositions_of_several_tiles(shape, layout):
    problem = replace(PLAIN, input=shape, weight=(24, shape[1], 3, 3), layout=layout)
    check(problem, [("layout", ())], for_range=False)


@pytest.mark.parametrize("epilogue", ["relu_aux_bias", "gelu_aux_bias", "drelu_bgrad", "dgelu_bgrad", "bgrada"])
def test_epilogues_of_several_tiles(epilogue):
    check(replace(MATRICES, m=300, n=168, k=16, epilogue=epilogue), [("unfuse", options(widen=0))], for_range=False)
