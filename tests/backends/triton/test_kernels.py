"""Our Triton kernels against PyTorch in float64: in Triton's interpreter, and compiled on a GPU."""

import random
from importlib import import_module
from itertools import product

import numpy as np
import pytest
from msgspec.structs import replace

from pretune import CrossEntropy, Norm, Pool, Resize
from pretune.backends.triton import compiler, source, strips
from pretune.schema.errors import PlanError
from pretune.schema.operation import PASSES
from pretune.schema.problem import describe_problem
from pretune.schema.tensor import LAYOUTS
from tests.support import arrays, memory_bound, oracle
from tests.support.interpreter import interpreted
from tests.support.programs import need_module
from tests.support.tuning import profiler_on

WAYS = ["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)]
on_both = pytest.mark.parametrize("way", WAYS)
IMAGES = {"dtype": "f32", "input": (3, 8, 20, 20)}
NORMS = [
    *(Norm(kind="batch", layout=layout, **IMAGES) for layout in LAYOUTS),
    *(Norm(kind="group", groups=2, layout=layout, **IMAGES) for layout in LAYOUTS),
    Norm(kind="instance", **IMAGES),
    Norm(kind="layer", dtype="f32", input=(9, 300)),
    Norm(kind="rms", dtype="f32", input=(3, 20_000)),
    Norm(kind="layer", dtype="f32", input=(3, 20_000)),
]


@pytest.fixture(autouse=True)
def needs():
    need_module("triton")
    need_module("torch")


@pytest.fixture(autouse=True)
def few_programs(monkeypatch):
    """Or problems this small would get strips of one row."""
    monkeypatch.setattr(strips, "HOPPER_SMS", 1)


def choices(problem):
    kernels = (
        each
        for each in import_module(f"pretune.ops.{problem.op}.gpu").KERNELS
        if "windows" not in each.source.__module__
    )
    return [(kernel, config) for kernel in kernels for config in kernel.configs(problem)]


def of_each_structure(problem):
    """One choice for each number of launches."""
    return list(
        {
            len(kernel.source(problem, config).kernels): (kernel, config) for kernel, config in choices(problem)[::-1]
        }.values()
    )


def run(way, problem, choice, inputs):
    kernel, config = choice
    print(problem, config)
    if way == "interpreter":
        return interpreted(problem, kernel.source(problem, config), inputs)
    built = profiler_on(0).backend.compiler.build("key", lambda: kernel.source(problem, config), {})
    first, second = (arrays.launch(0, problem, built, inputs) for _ in range(2))
    assert all(first[name].tobytes() == second[name].tobytes() for name in first)
    return first


@on_both
@pytest.mark.parametrize("op", memory_bound.OPS)
@pytest.mark.parametrize("first", range(0, 40, 10))
def test_any_configuration_of_any_problem(way, op, first):
    for seed in range(first, first + 10):
        problem = memory_bound.random_problem(op, 1000 + seed)
        inputs = memory_bound.random_inputs(problem)
        memory_bound.check(problem, inputs, run(way, problem, random.Random(seed).choice(choices(problem)), inputs))


@on_both
@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.parametrize("problem", NORMS, ids=describe_problem)
def test_a_norm_far_from_zero_keeps_its_variance_and_a_nan_stays_in_its_statistics(way, problem, direction):
    problem = replace(problem, direction=direction)
    x = np.random.default_rng(0).standard_normal(problem.input) + 1000
    x.flat[0], x.flat[-1] = 1040, np.nan
    inputs = memory_bound.random_inputs(problem, x=x)
    for choice in of_each_structure(problem):
        outputs = run(way, problem, choice, inputs)
        memory_bound.check(problem, inputs, outputs, slack=30)  # a mean near 1000 has 14 bits after the point
        if direction == "forward":
            right = memory_bound.random_inputs(replace(problem, direction="backward"), x=x)["rstd"]
            np.testing.assert_allclose(outputs["rstd"], right, rtol=2e-5)


@on_both
@pytest.mark.parametrize(
    "problem",
    [
        Norm(kind="batch", dtype="f16", weight_dtype="f32", input=(40, 3, 30, 30), direction="backward"),
        Norm(kind="batch", dtype="f16", input=(9, 40, 30, 30), layout="channels_last"),
        Norm(kind="group", groups=1, dtype="f32", input=(2, 300, 5), direction="backward"),
        Norm(kind="group", groups=4, dtype="f32", input=(2, 4, 1)),
        Resize(dtype="f32", mode="linear", input=(1, 2, 4, 3), scale=(8, 4), direction="backward"),
        Resize(dtype="f32", mode="linear", input=(2, 3, 1, 9), size=(6, 1), align_corners=True, direction="backward"),
        Resize(dtype="f32", mode="nearest", input=(1, 2, 333), size=1000, direction="backward"),
    ],
    ids=describe_problem,
)
def test_sums_in_many_parts_and_sizes_of_one(way, problem):
    inputs = memory_bound.random_inputs(problem)
    for choice in of_each_structure(problem):
        memory_bound.check(problem, inputs, run(way, problem, choice, inputs), slack=4)


@on_both
@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.parametrize(("kind", "size"), [("layer", 1152), ("rms", 700)])
def test_rows_in_pieces(way, kind, size, direction):
    problem = Norm(kind=kind, dtype="f16", input=(5, size), direction=direction)
    inputs, choice = memory_bound.random_inputs(problem), next(it for it in choices(problem) if it[1].pieces > 1)
    memory_bound.check(problem, inputs, run(way, problem, choice, inputs))


@on_both
@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.parametrize(
    "problem",
    [
        Resize(dtype="bf16", mode="linear", input=(2, 3, 7, 12), scale=2),
        Resize(dtype="f32", mode="linear", input=(2, 8, 5, 6), size=(14, 9), layout="channels_last"),
        Resize(dtype="f32", mode="linear", input=(1, 3, 4, 5), size=(9, 31), align_corners=True),
        Resize(dtype="f16", mode="linear", input=(1, 3, 3, 4), scale=(2, 16)),
        Resize(dtype="f32", mode="linear", input=(1, 3, 3, 4, 4), scale=2),
        Resize(dtype="f16", mode="nearest_exact", input=(1, 3, 9, 5), scale=(1.2, 3)),
        Pool(dtype="bf16", mode="average", input=(1, 3, 20, 64), size=6),
        Pool(dtype="f32", mode="average", input=(1, 4, 5, 7, 9), size=(2, 6, 4), layout="channels_last"),
    ],
    ids=describe_problem,
)
def test_long_and_short_strips_keep_nan_and_infinity_in_place(way, problem, direction):
    problem = replace(problem, direction=direction)
    inputs = memory_bound.random_inputs(problem)
    values = inputs[problem.sources[0].name]
    middle = tuple(size // 2 for size in values.shape[2:])
    values[0, 0][middle], values[0, 1][middle], values[0, 2].flat[-1] = np.nan, np.inf, -np.inf
    ways = {config.lanes: config for config in strips.configs(problem)[::-1]}
    for config, programs in product(ways.values(), (1, 4)):
        choice = (strips.KERNEL, config._replace(programs_per_sm=programs))
        memory_bound.check(problem, inputs, run(way, problem, choice, inputs))
    assert ways


@on_both
@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "fields",
    [
        {"mode": "max", "window": (12, 16)},
        {"mode": "average", "window": (12, 16), "dtype": "f64"},
        {"mode": "max", "window": 7, "stride": (2, 3), "padding": 3, "ceil": True},
        {"mode": "average", "window": 7, "stride": (4, 3), "padding": 2, "ceil": True, "count_padding": True},
    ],
    ids=str,
)
def test_large_windows_with_ties_and_nan(way, fields, layout, direction):
    problem = Pool(**{"dtype": "f16", "input": (2, 8, 12, 16), "layout": layout, "direction": direction} | fields)
    inputs = oracle.random_inputs(problem)
    if direction == "forward" and problem.mode == "max":
        x = inputs["x"] = inputs["x"].round()
        x[0, 0], x[1, 1, 3, 4], x[1, 1, 5, 2] = -np.inf, np.nan, np.nan
    for choice in choices(problem)[::4]:
        oracle.check(problem, inputs, run(way, problem, choice, inputs))


@on_both
@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.parametrize("case", ["all ignored", "masked classes", "far from zero", "nan"])
def test_cross_entropy_at_its_edges(way, case, direction):
    reduction = "none" if case == "nan" else "mean"
    problem = CrossEntropy(
        dtype="f32", rows=5, classes=301, direction=direction, reduction=reduction, smoothing=case != "masked classes"
    )
    logits, target = np.random.default_rng(0).standard_normal((5, 301, 1)), np.array([[0], [300], [-100], [7], [0]])
    if case == "masked classes":
        logits[:, 100:200], logits[:, 200:300] = -np.inf, np.finfo(np.float32).min
    logits += 1e4 * (case == "far from zero")
    logits[1, 4] += np.nan if case == "nan" else 0
    inputs = memory_bound.random_inputs(
        problem, logits=logits, target=target * 0 - 100 if case == "all ignored" else target
    )
    memory_bound.check(problem, inputs, run(way, problem, choices(problem)[0], inputs))


@on_both
@pytest.mark.parametrize("op", memory_bound.OPS)
def test_with_offsets_of_64_bits(way, op, monkeypatch):
    monkeypatch.setattr(source, "_MOST_IN_32_BITS", 0)
    for problem in (memory_bound.random_problem(op, seed) for seed in range(2000, 2008)):
        inputs = memory_bound.random_inputs(problem)
        memory_bound.check(problem, inputs, run(way, problem, choices(problem)[0], inputs))


@pytest.mark.slow
@pytest.mark.parametrize("op", memory_bound.OPS)
@pytest.mark.parametrize(("seed", "capability"), [(0, (9, 0)), (1, (8, 0))])
def test_they_compile_with_no_gpu(op, seed, capability):
    problem = memory_bound.random_problem(op, seed)
    kernel, config = choices(problem)[0]
    for each in kernel.source(problem, config).kernels:
        assert compiler.compile_triton(each.source, capability).startswith(b"\x7fELF")


def test_listing_and_describing_them_imports_no_triton(python):
    code = """
import sys
from pretune import Norm
from pretune.ops.norm.kernels.rows import configs, source
problem = Norm(kind="layer", dtype="f32", input=(9, 300))
print(len(source(problem, configs(problem)[0]).kernels), "triton" in sys.modules)
"""
    assert python("-c", code).stdout.split() == ["1", "False"]


def test_with_no_triton_that_is_said_once(monkeypatch, capsys):
    monkeypatch.setattr(compiler, "find_spec", lambda name: None)
    monkeypatch.setattr(compiler, "_is_installed", compiler.cache(compiler._is_installed.__wrapped__))
    for _ in range(2):
        with pytest.raises(PlanError, match="Triton is not installed"):
            compiler.compile_triton("{}", (9, 0))
    assert capsys.readouterr().err.count("Triton is not installed") == 1
