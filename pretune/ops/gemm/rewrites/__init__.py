"""The rewrites of a GEMM."""

from types import ModuleType

from pretune.ops.gemm.rewrites import bf16_products, fold_batch, pad, ragged, split_matrix, transpose, unfuse

REWRITES: list[ModuleType] = [fold_batch, bf16_products, split_matrix, transpose, pad, unfuse, ragged]
