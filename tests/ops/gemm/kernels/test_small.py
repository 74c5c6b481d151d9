"""The Triton kernel for batches of small products: in Triton's interpreter, and compiled on a GPU."""

import random

import pytest
from msgspec.structs import replace

from pretune.backends.triton import compiler, source
from pretune.ops.gemm.kernels.small import KERNEL
from pretune.schema.dtypes import FLOATS
from pretune.schema.gemm import Gemm
from tests.support.kernels import WAYS, check_triton
from tests.support.programs import need_module

ROTATIONS = Gemm(dtype="f32", batch=1000, m=3, n=1, k=3)
SIZES = [(3, 1, 3), (4, 4, 4), (1, 1, 37), (1, 40, 24), (33, 1, 64), (5, 7, 1), (16, 16, 16), (9, 20, 18), (2, 3, 70)]
on_both = pytest.mark.parametrize("way", WAYS)


def random_problem(way, seed):
    """The interpreter is slow, and has no `dot` for bf16."""
    rng, (m, n, k) = random.Random(seed), SIZES[seed % len(SIZES)]
    fields = {"dtype": rng.choice(FLOATS), "trans_a": rng.random() < 0.5, "trans_b": rng.random() < 0.5}
    for name, rows, columns in (("a", m, k), ("b", k, n), ("d", m, n)):
        lines, length = (columns, rows) if fields.get(f"trans_{name}") else (rows, columns)
        fields[f"ld{name}"] = ld = length + rng.choice((0, 0, 1, 8))
        fields[f"stride_{name}"] = rng.choice((None, None, lines * ld + 3, None if name == "d" else 0))
    fields |= {"accumulate": rng.random() < 0.3, "alignment": rng.choice((16, 16, 8))}
    fields["out_dtype"] = "f32" if fields["dtype"] != "f64" and rng.random() < 0.2 else None
    problem = Gemm(batch=67, m=m, n=n, k=k, **fields)
    configs = [each for each in KERNEL.configs(problem) if way == "gpu" or each.rows == 1 or problem.dtype != "bf16"]
    return problem if way == "gpu" else replace(problem, batch=3), rng.choice(configs[:6])


@on_both
@pytest.mark.parametrize("seed", range(27))
def test_any_tile_of_any_problem(way, seed):
    check_triton(way, KERNEL, *random_problem(way, seed))


@on_both
@pytest.mark.parametrize("seed", [0, 3, 7])
def test_with_offsets_of_64_bits(way, seed, monkeypatch):
    monkeypatch.setattr(source, "_MOST_IN_32_BITS", 0)
    check_triton(way, KERNEL, *random_problem(way, seed))


@on_both
@pytest.mark.parametrize(("m", "n"), [(6001, 3), (3, 6001)])
def test_many_points_times_one_matrix(way, m, n):
    problem = Gemm(dtype="f32", m=m, n=n, k=3)
    check_triton(way, KERNEL, problem, KERNEL.configs(problem)[0])


@pytest.mark.slow
def test_every_batch_has_the_same_code_and_it_compiles():
    need_module("triton")
    config = KERNEL.configs(ROTATIONS)[0]
    (few,), (many,) = (KERNEL.source(replace(ROTATIONS, batch=batch), config).kernels for batch in (64, 1_800_001))
    assert few.source == many.source and compiler.compile_triton(few.source, (8, 0)).startswith(b"\x7fELF")


@pytest.mark.parametrize(
    "fields",
    [{"batch": 8}, {"m": 128, "n": 128, "k": 64}, {"epilogue": "relu"}, {"dtype": "e4m3"}, {"sm_count": 32}],
    ids=str,
)
def test_what_it_declines(fields):
    assert KERNEL.configs(ROTATIONS) and not KERNEL.configs(replace(ROTATIONS, **fields))
