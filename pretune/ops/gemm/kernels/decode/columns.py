"""A few tokens times a weight matrix that is stored [k, n], in f32 arithmetic."""

from itertools import product
from typing import NamedTuple

from pretune.backends.kernels.library import OwnKernel
from pretune.backends.program import ProgramSource
from pretune.ops.gemm.kernels.decode.program import is_decode, program
from pretune.schema.gemm import Gemm

_MOST_TOKENS = 16
# A block's columns, and the warps and blocks that share k; the best first. Narrow blocks are spared a cluster's sum.
_SHARINGS = ((32, 8, 1), (16, 8, 1), (16, 4, 1), (128, 4, 8), (128, 8, 4), (128, 8, 2), (128, 4, 4), (128, 4, 2))


class Config(NamedTuple):
    tokens: int
    columns: int
    warps: int
    split: int  # blocks of a cluster that share k


def configs(problem: Gemm) -> list[Config]:
    weights = problem.sources[1]
    in_fours = weights.dtype == "f32" and weights.strides[2] == 1 and problem.n % 4 == 0
    if problem.m > _MOST_TOKENS or not in_fours or not is_decode(problem):
        return []
    tiles = sorted((1, 2, 4, 8), key=lambda tokens: (tokens < problem.m, abs(tokens - problem.m)))
    return [Config(tokens, *sharing) for tokens, sharing in product(tiles, _SHARINGS)]


def source(problem: Gemm, config: Config) -> ProgramSource:
    tokens, columns, warps, split = config
    tile = {"TOKENS": tokens, "COLUMNS": columns, "FRAGMENTS": tokens, "SPLIT": split, "SHARES": warps}
    return program(problem, "decode_columns", tile | {"THREADS": 32 * warps}, {"DEPTH": 8, "ELEMENT": "f32"}, 0)


KERNEL = OwnKernel("decode_columns", configs, source)
