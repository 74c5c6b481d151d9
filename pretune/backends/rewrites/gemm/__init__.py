"""The rewrites of a GEMM."""

from types import ModuleType

from pretune.backends.rewrites.gemm import pad, ragged, split_matrix, transpose, unfuse

REWRITES: list[ModuleType] = [split_matrix, transpose, pad, unfuse, ragged]
