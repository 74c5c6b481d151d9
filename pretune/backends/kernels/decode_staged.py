"""Tokens times a weight matrix on Hopper, through stages of shared memory."""

from pretune.backends.kernels.decode import factor_types, is_decode, program
from pretune.backends.program import ProgramSource
from pretune.schema.dtypes import FP8, itemsize
from pretune.schema.gemm import Gemm


def variants(problem: Gemm) -> list[dict[str, int]]:
    return (
        [{"tokens": 16, "columns": 64, "stages": 4, "depth": 1, "split": s} for s in (1, 2)]
        if is_decode(problem)
        else []
    )


def source(
    problem: Gemm, tokens: int, columns: int, stages: int, depth: int, split: int, prefetch: int = 0, fence: int = 1
) -> ProgramSource:
    tile = {"TOKENS": tokens, "COLUMNS": columns, "SPLIT": split, "SHARES": 1, "THREADS": 2 * columns}
    tile["FRAGMENTS"] = columns // 16 * tokens // 8
    more = {
        "STAGES": stages,
        "DEPTH": depth,
        "PROMOTED": problem.dtype in FP8 and not problem.fast_accum,
        "WGMMA": _instruction(problem, tokens),
        "ACCUMULATORS": ", ".join(f'"+f"(sums[{place}])' for place in range(tokens // 2)),
        "AHEAD": prefetch == 2,
        "PREFETCH": '".L2::256B"' if prefetch == 1 else '""',
        "FENCE": fence,
    }
    return program(problem, "decode_staged", tile, more, stages * depth * (columns + tokens) * 128)


def _instruction(problem: Gemm, tokens: int) -> str:
    """Its operands are the sums, the two descriptors, and whether to add to the sums."""
    (a, b), count = factor_types(problem), tokens // 2
    name = f"wgmma.mma_async.sync.aligned.m64n{tokens}k{32 // itemsize(a)}.f32.{b}.{a}"
    sums, as_they_are = ", ".join(f"%{place}" for place in range(count)), "1, 1" if a in FP8 else "1, 1, 0, 0"
    adds = f".reg .pred adds; setp.ne.u32 adds, %{count + 2}, 0;"
    return f'"{{ {adds} {name} {{{sums}}}, %{count}, %{count + 1}, adds, {as_they_are}; }}"'
