"""A few tokens times a weight matrix that is stored [k, n], in f32 arithmetic."""

from pretune.backends.kernels.decode import program
from pretune.backends.program import ProgramSource
from pretune.schema.gemm import Gemm


def source(problem: Gemm, tokens: int, warps: int, depth: int, split: int) -> ProgramSource:
    tile = {
        "TOKENS": tokens,
        "COLUMNS": 128,
        "FRAGMENTS": tokens,
        "SPLIT": split,
        "SHARES": warps,
        "THREADS": 32 * warps,
    }
    return program(problem, "decode_columns", tile, {"DEPTH": depth, "ELEMENT": problem.sources[0].dtype}, 0)
