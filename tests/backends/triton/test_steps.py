"""The kernels of rewrites' steps, in Triton's interpreter. tests/ops/test_rewrites.py runs them on a GPU."""

from functools import partial
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from pretune.backends.composite import CompositeExecutable
from pretune.backends.triton import source
from pretune.backends.triton.steps import program_for
from pretune.ops import planner, rewrites
from pretune.ops.table import open_backend
from pretune.schema.plan import options
from pretune.schema.problem import describe_problem
from pretune.schema.record import Policy
from pretune.search.space import Space
from tests.support import arrays, oracle
from tests.support.cases import EVERY_KIND, MATRICES, PLAIN, STEM, random_problem
from tests.support.interpreter import Interpreted, interpreted_as
from tests.support.programs import need_module


def built(problem, variant, for_range):
    def kernel(step, code):
        return Interpreted(program_for(step).for_range() if for_range else program_for(step))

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


@pytest.mark.parametrize("dtype", ["e4m3", "e5m2"])
def test_the_sum_of_an_fp8_factor(dtype):
    problem = replace(MATRICES, dtype=dtype, b_dtype="e4m3", epilogue="bgrada")
    check(problem, [("unfuse", options(widen=1))], for_range=False)


def test_the_last_lanes_of_a_crop_write_nothing_past_it():
    problem = replace(STEM, direction="backward_data", input=(3, 3, 27, 36))
    check(problem, [("space_to_depth", options(fold=1, unroll=0, vectors=1))], for_range=True)


def built_wide(device, problem, variant, for_range):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(source, "_MOST_IN_32_BITS", 0)
        program_for.cache_clear()
        try:
            if device == "cpu":
                return built(problem, variant, for_range)
            backend = open_backend(device).for_any_size() if for_range else open_backend(device)
            backend.activate()
            plan = next(Space(backend, 1 << 30)._around(problem, *variant, ()))
            return planner.build(backend, problem, plan)
        finally:
            program_for.cache_clear()


@pytest.mark.parametrize("device", arrays.DEVICES)
@pytest.mark.parametrize("for_range", [False, True])
@pytest.mark.parametrize(
    ("problem", "variant"),
    [
        (replace(PLAIN, input=(2, 32, 9, 11), weight=(24, 32, 3, 3)), ("layout", ())),
        (replace(MATRICES, n=35, k=99), ("pad", options(row_bytes=128))),
        (replace(MATRICES, m=2100, n=24, k=16, epilogue="dgelu_bgrad"), ("unfuse", options(widen=0))),
        (replace(MATRICES, dtype="f32", bf16_products=True), ("bf16_products", options(size=64))),
    ],
    ids=["transposing", "gathering", "finishing and summing", "splitting"],
)
def test_offsets_of_64_bits(device, for_range, problem, variant):
    need_module("triton")
    build, inputs = partial(built_wide, device, problem, variant, for_range), oracle.random_inputs(problem)
    found = interpreted_as(build, problem, inputs) if device == "cpu" else arrays.launch(0, problem, build(), inputs)
    oracle.check(problem, inputs, found)
