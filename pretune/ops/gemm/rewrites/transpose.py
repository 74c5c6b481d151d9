"""Transpose GEMM operands so that k is contiguous: the only form of the fastest TF32 kernels, and of FP8's."""

from typing import Any

from msgspec.structs import replace

from pretune.backends.staging import Variants, staged
from pretune.backends.steps import Recipe
from pretune.schema.dtypes import FP8
from pretune.schema.gemm import Gemm


def is_valid(problem: Gemm, a: int, b: int) -> bool:
    return {a, b} <= {0, 1}


def variants(problem: Gemm) -> Variants:
    a = int(problem.trans_a and problem.k > 1)
    b = int(not problem.trans_b and problem.k > 1 and problem.n > 1)
    if a or b:
        yield {"a": a, "b": b}
    if a and b:
        yield from ({"a": 1, "b": 0}, {"a": 0, "b": 1})
    if problem.dtype == "f32" and not problem.trans_a and problem.trans_b and min(problem.n, problem.k) > 1:
        yield {"a": 0, "b": 1}  # kernels without tensor cores like it the other way round


def rescues(problem: Gemm) -> Variants:
    if problem.dtype in FP8:
        yield from list(variants(problem))[:1]


def recipe(problem: Gemm, a: int, b: int) -> Recipe:
    fields: dict[str, Any] = {}
    for name in "a" * a + "b" * b:
        fields[f"trans_{name}"] = not getattr(problem, f"trans_{name}")
        fields[f"ld{name}"] = None
        fields[f"stride_{name}"] = 0 if getattr(problem, f"stride_{name}") == 0 else None
    return staged(problem, replace(problem, **fields))
