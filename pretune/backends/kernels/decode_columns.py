"""A few tokens times a weight matrix that is stored [k, n], in f32 arithmetic."""

from itertools import product

from pretune.backends.kernels.decode import is_decode, program
from pretune.backends.program import ProgramSource
from pretune.schema.gemm import Gemm

_MOST_TOKENS = 16
_SHARINGS = ((4, 2), (4, 8), (8, 4), (8, 2), (4, 4), (8, 8))  # of k, among warps and blocks; the best first


def variants(problem: Gemm) -> list[dict[str, int]]:
    weights = problem.sources[1]
    in_fours = weights.dtype == "f32" and weights.strides[2] == 1 and problem.n % 4 == 0
    if problem.m > _MOST_TOKENS or not in_fours or not is_decode(problem):
        return []
    tiles = sorted((1, 2, 4, 8), key=lambda tokens: (tokens < problem.m, abs(tokens - problem.m)))
    return [{"tokens": tokens, "warps": warps, "split": split} for tokens, (warps, split) in product(tiles, _SHARINGS)]


def source(problem: Gemm, tokens: int, warps: int, split: int) -> ProgramSource:
    tile = {"TOKENS": tokens, "COLUMNS": 128, "FRAGMENTS": tokens, "SPLIT": split, "SHARES": warps}
    return program(problem, "decode_columns", tile | {"THREADS": 32 * warps}, {"DEPTH": 8, "ELEMENT": "f32"}, 0)
