"""Generated CUDA: what can be shown with no GPU, and our own convolution kernel on one."""

import hashlib

import pytest
from msgspec.structs import replace

from pretune.backends.kernels.source import assemble
from pretune.backends.knobs import in_turn, nearest_first
from pretune.backends.steps import Call, Copy
from pretune.backends.triton.copy import copy_kernel
from pretune.backends.triton.copy.loop_nest import Nest
from pretune.backends.triton.steps import program_for
from pretune.ops import planner, rewrites
from pretune.ops.conv.kernels.depthwise import filter_gradient as depthwise_filter
from pretune.ops.conv.kernels.depthwise import forward as depthwise
from pretune.ops.conv.kernels.repair import repair_kernel
from pretune.ops.conv.reference import contraction_of
from pretune.ops.pool.kernels import windows as pool
from pretune.ops.pool.kernels.any_window import LOOP, NoChoice
from pretune.schema.conv import DIRECTIONS, Conv
from pretune.schema.gemm import Gemm
from pretune.schema.plan import options
from pretune.schema.problem import describe_problem
from pretune.search.measure.contraction import contraction_source
from tests.support.cases import DEPTHWISE, MATRICES, PLAIN, POOLS, STEM
from tests.support.kernels import OwnKernel
from tests.support.programs import need_module
from tests.support.tuning import profiler_on

DEPTHWISE_KINDS = [
    replace(DEPTHWISE, bias=True, activation="swish", residual="after_activation"),
    replace(DEPTHWISE, dtype="bf16", weight=(16, 1, 7, 7), padding=3, bias=True, alignment=4),
    replace(DEPTHWISE, dtype="f32", stride=(2, 3), dilation=(2, 1), padding=((0, 1), 2), residual="before_activation"),
    replace(DEPTHWISE, layout="channels_first", activation="leaky_relu", negative_slope=-0.5),
    Conv(dtype="bf16", input=(2, 6, 50), weight=(6, 1, 4), groups=6, padding=((3, 0),), layout="channels_last"),
    replace(DEPTHWISE, direction="backward_filter", input=(3, 80, 12, 14), weight=(80, 1, 7, 7), groups=80, padding=3),
    replace(DEPTHWISE, direction="backward_filter", dtype="f32", stride=(2, 3), dilation=(2, 1), padding=((0, 1), 2)),
]


def copies(problem, name, **chosen):
    return [step for step in rewrites.recipe(name, options(**chosen), problem).steps if isinstance(step, Copy)]


def test_a_patch_gather_moves_whole_vectors():
    embedding = Conv(dtype="bf16", input=(64, 3, 224, 224), weight=(768, 3, 16, 16), stride=16, layout="channels_last")
    nest = Nest.of(*copies(embedding, "patches", per_sample=0))
    assert (nest.extents, nest.element_bytes, nest.source.bounds) == ((64 * 14, 14, 16, 6), 16, ())


def test_a_crop_visits_only_what_it_keeps():
    nest = Nest.of(copies(Gemm(dtype="bf16", m=100, n=35, k=64), "pad", row_bytes=128)[-1])
    assert (nest.extents, nest.target.bounds) == ((100, 35), ())


def test_a_change_of_layout_is_a_transposition():
    wide = replace(PLAIN, input=(3, 64, 12, 16), weight=(64, 64, 3, 3))
    assert {copy_kernel(step).name for step in copies(wide, "layout")[::2]} == {"transpose"}


def test_knobs_are_tried_nearest_first_and_in_turn():
    assert nearest_first(range(6), 4) == [3, 5, 2, 1, 0]
    assert len(nearest_first(range(1, 1 << 20), 1)) <= 48
    assert list(in_turn(["abc", "d", "ef"])) == list("adebfc")


def sources_of_plans():
    unfused = [replace(MATRICES, dtype="e4m3", epilogue=name) for name in ("relu_aux_bias", "dgelu_bgrad")]
    recipes = [rewrites.recipe("unfuse", options(widen=1), problem) for problem in unfused]
    recipes += [rewrites.recipe("layout", (), STEM)]
    sources = {
        program_for(step).kernels[0].source for recipe in recipes for step in recipe.steps if not isinstance(step, Call)
    }
    return sources | {depthwise_source()}


def depthwise_source():
    return depthwise.source(DEPTHWISE_KINDS[0], depthwise.Config(2, 2, 2)).kernels[0].source


@pytest.mark.slow
@pytest.mark.parametrize("capability", [(7, 5), (9, 0), (12, 0)])
def test_every_template_compiles(capability):
    need_module("cuda.bindings")
    from pretune.backends.cuda.compiler import compile_source

    sources = {
        contraction_source(contraction_of(STEM)),
        assemble("pretune.search.measure", "gpu_profiler", {}, largest=0),
        depthwise_filter.source(DEPTHWISE_KINDS[-1], depthwise_filter.Config(256, 2, 2, 2)).kernels[0].source,
        *(repair_kernel(replace(STEM, direction=direction)).source for direction in DIRECTIONS),
    }
    for problem in POOLS[:4]:
        programs = pool.source(problem, pool.Config(2, 1, 2)), LOOP.source(problem, NoChoice())
        sources |= {each.kernels[0].source for each in programs}
    assert all(compile_source(source, capability).startswith(b"\x7fELF") for source in sources | sources_of_plans())


def test_format_1s_machine_code_is_still_found():
    """It has no description, and is found by a digest of its source. After an edit to these templates, runtimes compile
    the kernels of such records until `tune` completes them: so change this digest knowingly."""
    assert hashlib.sha256(depthwise_source().encode()).hexdigest()[:16] == "6f7446fb23b2a006"


@pytest.mark.gpu
@pytest.mark.parametrize("problem", DEPTHWISE_KINDS, ids=describe_problem)
def test_the_depthwise_kernel(problem):
    kernel = OwnKernel("depthwise", "depthwise_filter")
    configs = kernel.configs(problem)
    kernel.check(problem, *configs[:: len(configs) // 3])


@pytest.mark.parametrize(("taps", "one_lane"), [(3, False), (7, True)])
def test_a_large_depthwise_filter_is_first_tried_with_one_channel_to_a_thread(taps, one_lane):
    shapes = {"input": (26, 96, 73, 83), "weight": (96, 1, taps, taps), "groups": 96}
    first, *_ = depthwise.configs(Conv(dtype="bf16", layout="channels_last", padding=taps // 2, **shapes))
    assert (first.lanes == 1) == one_lane


@pytest.mark.gpu
def test_cudnns_heuristics_can_be_listed_with_no_device():
    from pretune.ops.conv import deviceless
    from pretune.schema.record import Policy
    from pretune.schema.target import TargetInfo

    profiler = profiler_on(0)
    listed = deviceless.heuristics(PLAIN, TargetInfo(profiler.backend.target, None, profiler.device_properties()))
    assert listed[0] == next(planner.defaults(profiler.backend, PLAIN, Policy())).plan
