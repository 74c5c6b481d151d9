"""An f32 GEMM as six bf16 products: only on request, and within its stated error for every kind of value."""

import itertools

import numpy as np
import pytest
from msgspec.structs import replace

from pretune.backends.composite import scratch_bytes
from pretune.backends.staging import MOST_SCRATCH
from pretune.ops import planner, rewrites
from pretune.schema.errors import ProblemError
from pretune.schema.gemm import Gemm
from pretune.schema.plan import options
from tests.ops.test_rewrites import around_defaults, backend_on, offered
from tests.support import arrays, oracle

ASKED = Gemm(dtype="f32", m=40, n=48, k=200, bf16_products=True)


def run(device, problem, inputs, size=4096):
    backend = backend_on(device)
    backend.activate()
    built = planner.build(backend, problem, around_defaults(backend, problem, "bf16_products", options(size=size)))
    return arrays.launch(device, problem, built, inputs)


@pytest.mark.parametrize("device", arrays.DEVICES)
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"m": 1, "n": 1},
        {"k": 1},
        {"m": 7, "n": 35, "k": 139, "epilogue": "relu_bias", "alignment": 4},
        {"batch": 2, "stride_b": 0, "lda": 203, "ldb": 208, "ldd": 52, "accumulate": True},
    ],
    ids=str,
)
def test_every_layout_in_parts(device, fields):
    for trans_a, trans_b in itertools.product((False, True), repeat=2):
        problem = replace(ASKED, trans_a=trans_a, trans_b=trans_b, **fields)
        inputs = oracle.random_inputs(problem)
        oracle.check(problem, inputs, run(device, problem, inputs, 64))


@pytest.mark.parametrize("device", arrays.DEVICES)
@pytest.mark.parametrize("k", [1, 8192])
@pytest.mark.parametrize("scales", [(1, 1), (8e37, 1e-30), (1e-32, 1e10), (1e-40, 1e30)], ids=str)
def test_the_stated_bound(device, k, scales):
    """Positive values are the worst case: the tensor cores' errors then all have one sign."""
    problem, rng = replace(ASKED, k=k), np.random.default_rng(0)
    a, b = (
        (rng.uniform(0.5, 4.25, each.shape) * scale).astype("f4")
        for each, scale in zip(problem.sources, scales, strict=True)
    )
    exact = a.astype(float) @ b.astype(float)
    bound = 2.0**-14 * exact + 2.0**-133 * (a.sum(2, float, keepdims=True) + b.sum(1, float, keepdims=True))
    error = np.abs(run(device, problem, {"a": a, "b": b})["d"] - exact)
    assert np.all(error <= bound)
    assert k > 1 or scales[0] < 1e-33 or np.all(error <= 2.0**-21 * exact)


@pytest.mark.parametrize("device", arrays.DEVICES)
def test_infinities_and_nans_reach_what_they_would_in_f32(device):
    inputs = oracle.random_inputs(ASKED)
    a, b = inputs["a"][0], inputs["b"][0]
    a[0, 0], a[1, 1], b[2, 2], b[0, 5], b[1, 6] = np.inf, -np.inf, np.inf, 0, 1
    a.view("u4")[3, 3] = 0x7F800001  # a NaN whose upper half is an infinity
    with np.errstate(invalid="ignore"):
        exact = (a[:, :, None].astype(float) * b).sum(1)
    np.testing.assert_allclose(run(device, ASKED, inputs)["d"][0], exact, atol=1e-4)


def test_it_is_off_unless_asked_for():
    plain = replace(ASKED, bf16_products=False)
    assert "bf16_products" in dict(offered(ASKED)) and not rewrites.is_valid("bf16_products", options(size=64), plain)
    with pytest.raises(ProblemError, match="applies to f32 only"):
        replace(ASKED, dtype="tf32")


@pytest.mark.parametrize("size", [2048, 4096, 16384])
def test_large_products_fit_the_default_limit(size):
    problem = replace(ASKED, m=size, n=size, k=size)
    recipe = rewrites.recipe("bf16_products", dict(offered(problem))["bf16_products"], problem)
    assert scratch_bytes(recipe) <= MOST_SCRATCH
