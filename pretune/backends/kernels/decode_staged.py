"""Tokens times a weight matrix on Hopper, through stages of shared memory."""

from itertools import product
from math import log

from pretune.backends.kernels.decode import inbox_bytes, is_decode, program
from pretune.backends.kernels.source import blocks_for
from pretune.backends.program import ProgramSource
from pretune.schema.dtypes import FP8, itemsize
from pretune.schema.gemm import DECODE_TOKENS, Gemm

_STAGINGS = ((64, 5, 2), (64, 3, 2), (64, 8, 1), (64, 4, 1), (128, 4, 1))  # columns, stages and depth; the best first
_SPLITS = (1, 2, 3, 4, 6, 8)
_MOST_SHARED_BYTES = 224 << 10
_GOOD_BLOCKS = 110  # a little under one to an SM


def variants(problem: Gemm) -> list[dict[str, int]]:
    """Each runs any number of tokens. The first have a tile that fits them, and about fill the GPU."""
    most = DECODE_TOKENS.get(problem.dtype, 0)
    if problem.m > most or problem.sources[1].strides[1] != 1 or not is_decode(problem):
        return []
    fitting, costs = min(64, max(8, 1 << (problem.m - 1).bit_length())), {}
    for tokens, (rank, (columns, stages, depth)), split in product((8, 16, 32, 64, 128), enumerate(_STAGINGS), _SPLITS):
        shared_bytes = _staged_bytes(tokens, columns, stages, depth) + inbox_bytes(columns * tokens // 128, split, 1)
        if tokens <= most and shared_bytes <= _MOST_SHARED_BYTES:
            blocks = blocks_for(problem.m, tokens) * blocks_for(problem.n, columns) * split
            cost = tokens != fitting, abs(log(blocks / _GOOD_BLOCKS)) + 0.3 * rank + (columns > 64)
            costs[tokens, columns, stages, depth, split] = cost
    names = ("tokens", "columns", "stages", "depth", "split")
    return [dict(zip(names, each, strict=True)) for each in sorted(costs, key=costs.__getitem__)]


def source(problem: Gemm, tokens: int, columns: int, stages: int, depth: int, split: int) -> ProgramSource:
    tile = {"TOKENS": tokens, "COLUMNS": columns, "SPLIT": split, "SHARES": 1, "THREADS": 2 * columns}
    tile["FRAGMENTS"] = columns * tokens // 128
    more = {
        "STAGES": stages,
        "DEPTH": depth,
        "PROMOTED": problem.dtype in FP8 and not problem.fast_accum,
        "WGMMA": _instruction(problem, tokens),
        "ACCUMULATORS": ", ".join(f'"+f"(sums[{place}])' for place in range(tokens // 2)),
    }
    return program(problem, "decode_staged", tile, more, _staged_bytes(tokens, columns, stages, depth))


def _staged_bytes(tokens: int, columns: int, stages: int, depth: int) -> int:
    return stages * depth * (columns + tokens) * 128


def _instruction(problem: Gemm, tokens: int) -> str:
    """Its operands are the sums, the two descriptors, and whether to add to the sums."""
    (a, b), count = (each.dtype for each in problem.sources), tokens // 2
    name = f"wgmma.mma_async.sync.aligned.m64n{tokens}k{32 // itemsize(a)}.f32.{b}.{a}"
    sums, as_they_are = ", ".join(f"%{place}" for place in range(count)), "1, 1" if a in FP8 else "1, 1, 0, 0"
    adds = f".reg .pred adds; setp.ne.u32 adds, %{count + 2}, 0;"
    return f'"{{ {adds} {name} {{{sums}}}, %{count}, %{count + 1}, adds, {as_they_are}; }}"'
