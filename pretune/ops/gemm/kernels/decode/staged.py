"""Tokens times a weight matrix on Hopper, through stages of shared memory."""

from itertools import product
from math import log
from typing import NamedTuple

from pretune.backends.kernels.library import OwnKernel
from pretune.backends.kernels.wgmma import wgmma
from pretune.backends.program import ProgramSource
from pretune.ops.gemm.kernels.decode.program import inbox_bytes, is_decode, program
from pretune.schema.dtypes import FP8
from pretune.schema.gemm import DECODE_TOKENS, Gemm
from pretune.schema.tensor import ceil_div

_STAGINGS = ((64, 5, 2), (64, 3, 2), (64, 8, 1), (64, 4, 1), (128, 4, 1))  # columns, stages and depth; the best first
_SPLITS = (1, 2, 3, 4, 6, 8)
_MOST_SHARED_BYTES = 224 << 10
_GOOD_BLOCKS = 110  # a little under one to an SM


class Config(NamedTuple):
    tokens: int
    columns: int
    stages: int
    depth: int  # lines of 128 bytes along k in a stage
    split: int  # blocks of a cluster that share k


def configs(problem: Gemm) -> list[Config]:
    """Each runs any number of tokens. The first have a tile that fits them, and about fill the GPU."""
    most = DECODE_TOKENS.get(problem.dtype, 0)
    if problem.m > most or problem.sources[1].strides[1] != 1 or not is_decode(problem):
        return []
    fitting, costs = min(64, max(8, 1 << (problem.m - 1).bit_length())), {}
    for tokens, (rank, (columns, stages, depth)), split in product((8, 16, 32, 64, 128), enumerate(_STAGINGS), _SPLITS):
        shared_bytes = _staged_bytes(tokens, columns, stages, depth) + inbox_bytes(columns * tokens // 128, split, 1)
        if tokens <= most and shared_bytes <= _MOST_SHARED_BYTES:
            blocks = ceil_div(problem.m, tokens) * ceil_div(problem.n, columns) * split
            cost = tokens != fitting, abs(log(blocks / _GOOD_BLOCKS)) + 0.3 * rank + (columns > 64)
            costs[Config(tokens, columns, stages, depth, split)] = cost
    return sorted(costs, key=costs.__getitem__)


def source(problem: Gemm, config: Config) -> ProgramSource:
    tokens, columns, stages, depth, split = config
    tile = {"TOKENS": tokens, "COLUMNS": columns, "SPLIT": split, "SHARES": 1, "THREADS": 2 * columns}
    tile["FRAGMENTS"] = columns * tokens // 128
    more = wgmma(problem.sources[1].dtype, problem.sources[0].dtype, tokens)
    more |= {"STAGES": stages, "DEPTH": depth, "PROMOTED": problem.dtype in FP8 and not problem.fast_accum}
    return program(problem, "wgmma decode_staged", tile, more, _staged_bytes(tokens, columns, stages, depth))


def _staged_bytes(tokens: int, columns: int, stages: int, depth: int) -> int:
    return stages * depth * (columns + tokens) * 128


KERNEL = OwnKernel("decode_staged", configs, source)
