"""Kernels whose sizes are arguments."""

import hashlib
import random
from collections import defaultdict

import msgspec
import pytest
from msgspec.structs import replace

from pretune.backends.kernels.sizes import division
from pretune.backends.steps import Call
from pretune.backends.triton.steps import program_for
from pretune.ops import planner, rewrites, table
from pretune.ops.moving import moved
from pretune.ops.table import open_backend
from pretune.schema.box import Box
from pretune.schema.family import families
from pretune.schema.plan import KernelPlan, options
from pretune.search.ranges.sizes import Cell
from pretune.search.ranges.tuning import _KINDS_OF_SIZE
from pretune.search.space import Space
from tests.support import arrays, oracle
from tests.support.cases import AVERAGE, DEPTHWISE, MATRICES, MAXIMUM, PLAIN, STEM
from tests.support.kernels import kernel_named
from tests.support.programs import need_module
from tests.support.tuning import profiler_on

TILE = {"lanes": 2, "tile_h": 2, "tile_w": 2}
FUSED = replace(PLAIN, layout="channels_first", bias=True, activation="swish", residual="after_activation")
PLANES = replace(DEPTHWISE, layout="channels_first")
WIDE = replace(PLAIN, input=(2, 64, 12, 16), weight=(64, 64, 3, 3))
OWN = [
    (replace(DEPTHWISE, bias=True, residual="before_activation"), "depthwise", TILE),
    (replace(DEPTHWISE, layout="channels_first", stride=2), "depthwise", TILE | {"lanes": 1}),
    (replace(DEPTHWISE, direction="backward_filter"), "depthwise_filter", TILE | {"blocks": 256}),
    (
        replace(DEPTHWISE, direction="backward_filter", dtype="bf16", weight=(16, 1, 7, 7), padding=3),
        "depthwise_tall_filter",
        {"blocks": 264, "across": 8, "lanes": 2, "tile_w": 7},
    ),
    (replace(PLANES, bias=True), "depthwise_rows", {"tile_h": 1, "tile_w": 8, "shifted": 1}),
    (replace(PLANES, direction="backward_data", stride=2), "depthwise_rows", {"tile_h": 4, "tile_w": 4, "shifted": 0}),
    (
        replace(PLANES, direction="backward_filter"),
        "depthwise_rows_filter",
        {"tile_h": 2, "tile_w": 8, "shifted": 1, "warps": 16384},
    ),
    (WIDE, "halo", {"tile_h": 8, "tile_w": 14}),
    (replace(WIDE, direction="backward_filter"), "halo_filter", {"tile_h": 14, "tile_w": 8}),
    (MAXIMUM, "pool", TILE),
    (replace(MAXIMUM, direction="backward", layout="channels_first"), "pool", TILE | {"lanes": 1}),
    (replace(AVERAGE, direction="backward", count_padding=False), "pool", TILE),
    (AVERAGE, "pool_loop", {}),
]
REWRITTEN = [
    (STEM, "layout", {}),
    (WIDE, "layout", {}),
    (replace(STEM, layout="channels_last"), "space_to_depth", {"fold": 2, "unroll": 1, "vectors": 1}),
    (replace(STEM, direction="backward_data"), "space_to_depth", {"fold": 1, "unroll": 0, "vectors": 1}),
    (FUSED, "unfuse", {}),
    (replace(MATRICES, epilogue="dgelu_bgrad"), "unfuse", {"widen": 0}),
    (replace(MATRICES, dtype="e4m3", row_scales=True), "unfuse", {"widen": 1}),
    (replace(MATRICES, dtype="f32", bf16_products=True), "bf16_products", {"size": 64}),
    (replace(MATRICES, n=301, trans_b=True), "ragged", {}),
    (replace(MATRICES, n=35, k=99), "pad", {"row_bytes": 128}),
]
RELEASED = {
    "depthwise": "4b15689f",
    "depthwise_rows": "9484e13e",
    "halo": "f8dc67f4",
    "halo_filter": "9ec8858c",
}


def resized(problem, rng, least=9):
    family = next(families(problem))
    sizes = [rng.randint(2, 5), *(rng.randint(least, 4 * least) for _ in family.places[1:])]
    return family.at(
        tuple(1 if name in ("batch", "lda") else n for (name, _), n in zip(family.places, sizes, strict=True))
    )


def is_own(problem, maker):
    return maker not in table.rewrites(problem.op)


def kernels(problem, maker, chosen):
    if is_own(problem, maker):
        kernel = kernel_named(problem, maker)
        return kernel.source(problem, type(kernel.configs(problem)[0])(**chosen)).kernels
    steps = rewrites.recipe(maker, options(**chosen), problem).steps
    return [program_for(step).kernels[0] for step in steps if not isinstance(step, Call)]


def name_of(value):
    return getattr(value, "op", value if isinstance(value, str) else "")


@pytest.mark.parametrize(("problem", "maker", "chosen"), OWN + REWRITTEN, ids=name_of)
def test_a_few_compilations_serve_all_sizes(problem, maker, chosen):
    need_module("cuda.bindings")
    from pretune.backends.cuda.compiler import compile_source

    rng = random.Random(0)
    sources = [
        [kernel.for_range().source for kernel in kernels(resized(problem, rng, 100), maker, chosen)] for _ in range(150)
    ]
    assert len(set().union(*sources)) <= 24
    assert all(compile_source(source, (9, 0)).startswith(b"\x7fELF") for source in sources[0])


@pytest.mark.parametrize(("problem", "maker", "chosen"), OWN + REWRITTEN, ids=name_of)
def test_a_worker_foresees_the_forms_that_a_range_needs(problem, maker, chosen):
    family, rng = next(families(problem)), random.Random(0)
    box = Box.around([resized(problem, rng, 100).sizes(family.places) for _ in range(20)])

    def forms(sizes):
        return {kernel.for_range().source for each in sizes for kernel in kernels(family.at(each), maker, chosen)}

    foreseen = forms(Cell(box, (1,) * len(box.low)).variety(_KINDS_OF_SIZE))
    assert forms(tuple(map(rng.randint, *box)) for _ in range(100)) <= foreseen


def digests_of_range_forms():
    digests, rng = defaultdict(hashlib.sha256), random.Random(0)
    for problem, maker, chosen in (OWN + REWRITTEN) * 4:
        for kernel in kernels(resized(problem, rng), maker, chosen):
            digests[kernel.name].update(msgspec.msgpack.encode(kernel.for_range()[:6]))
    return {name.removeprefix("pretune_"): digest.hexdigest()[:8] for name, digest in digests.items()}


def test_stored_ranges_still_find_their_machine_code_and_launch_it_as_before():
    """These are of the sources and launches that 9c07b97 generated. A range finds its code by a digest of the source,
    so after any edit to one of these kernels runtimes compile it: change a digest knowingly."""
    assert digests_of_range_forms().items() >= RELEASED.items()


def test_division_by_multiplying_is_exact():
    rng = random.Random(0)
    for divisor in [
        1,
        2,
        3,
        7,
        50257,
        2**30,
        2**31 - 1,
        *(rng.randrange(1, 2 ** rng.randint(2, 31)) for _ in range(500)),
    ]:
        multiplier, shift = division(divisor)
        last = (2**31 - 1) // divisor * divisor
        for number in (0, divisor - 1, divisor, last - 1, last, 2**31 - 1, rng.randrange(2**31)):
            assert multiplier < 2**32 and ((number * multiplier >> 32) + number) % 2**32 >> shift == number // divisor


@pytest.mark.gpu
@pytest.mark.parametrize(("problem", "maker", "chosen"), OWN + REWRITTEN, ids=name_of)
def test_they_are_right_and_a_runtime_compiles_only_what_a_range_lacks(problem, maker, chosen, monkeypatch):
    from pretune.backends.cuda import compiler

    backend, rng = profiler_on(0).backend.for_any_size(), random.Random(1)
    if not is_own(problem, maker):
        plan = next(Space(backend, 1 << 30)._around(problem, maker, options(**chosen), ()))
    else:
        plan = KernelPlan(maker, options(**chosen))
    uses = [(each, moved(plan, each)) for each in (resized(problem, rng) for _ in range(3))]
    code = planner.machine_code(backend, uses)

    def check(code, problem, plan):
        inputs, built = oracle.random_inputs(problem), planner.build(open_backend(0).for_any_size(code), problem, plan)
        oracle.check(problem, inputs, arrays.launch(0, problem, built, inputs))

    check({f"of another release's {name}": cubin for name, cubin in code.items()}, *uses[0])
    monkeypatch.setattr(compiler, "compile_source", None)
    for use in uses:
        check(code, *use)
