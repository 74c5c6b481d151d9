"""A few tokens times a weight matrix that is loaded straight into registers."""

from pretune.backends.kernels.decode import factor_types, is_decode, program
from pretune.backends.kernels.source import blocks_for
from pretune.backends.program import ProgramSource
from pretune.schema.dtypes import itemsize
from pretune.schema.gemm import Gemm


def variants(problem: Gemm) -> list[dict[str, int]]:
    return [{"tokens": 16, "columns": 16, "warps": 8, "depth": 2, "split": 1}] if is_decode(problem) else []


def source(
    problem: Gemm, tokens: int, columns: int, warps: int, depth: int, split: int, prefetch: int = 0
) -> ProgramSource:
    a, b = factor_types(problem)
    tile = {"TOKENS": tokens, "COLUMNS": columns, "SPLIT": split, "SHARES": warps, "THREADS": 32 * warps}
    tile["FRAGMENTS"] = blocks_for(tokens, 16) * columns // 8
    mma = f'"mma.sync.aligned.m16n8k{32 // itemsize(a)}.row.col.f32.{a}.{b}.f32"'
    more = {"DEPTH": depth, "MMA": mma, "AHEAD": prefetch == 2, "PREFETCH": '".L2::256B"' if prefetch == 1 else '""'}
    return program(problem, "decode_direct", tile, more, 0)
