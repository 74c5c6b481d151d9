"""Run a large unaligned GEMM some rows or columns at a time, so that its padded copies fit a runtime's workspace."""

from functools import cache, partial
from typing import Any

from msgspec.structs import replace

from pretune.backends.staging import MOST_SCRATCH, Nesting, Variants
from pretune.backends.steps import Call, Recipe
from pretune.ops.gemm.rewrites import pad
from pretune.schema.dtypes import itemsize
from pretune.schema.gemm import EPILOGUES, Gemm
from pretune.schema.tensor import round_up

NESTING = Nesting(makes_room_for="pad")
_MULTIPLE = 128  # whole tiles, and each part's pointers as aligned as the problem's
_MOST_PARTS = 256
_AXES = ({"a": 1, "d": 1}, {"b": 2, "d": 2, "bias": 0})  # of the operands that m and n run through


def is_valid(problem: Gemm, columns: int, size: int) -> bool:
    epilogue, whole = EPILOGUES[problem.epilogue], problem.n if columns else problem.m
    in_parts = columns in (0, 1) and size % _MULTIPLE == 0 and size * _MOST_PARTS >= whole
    return in_parts and not (epilogue.aux or epilogue.gradient_of)


def variants(problem: Gemm) -> Variants:
    if _fits(problem):
        return
    for columns, whole in enumerate((problem.m, problem.n)):
        for size in dict.fromkeys(round_up(-(-whole // parts), _MULTIPLE) for parts in range(2, _MOST_PARTS + 1)):
            if size < whole and all(_fits(_part(problem, columns, each)) for each in (size, whole % size or size)):
                yield {"columns": columns, "size": size}
                break


def recipe(problem: Gemm, columns: int, size: int) -> Recipe:
    operands, axes, whole = problem.operands(), _AXES[columns], problem.n if columns else problem.m
    if problem.row_scales:
        axes = axes | {f"scale_{'ab'[columns]}": 0}
    steps = [each.strides[axes[each.name]] * itemsize(each.dtype) if each.name in axes else 0 for each in operands]
    names = tuple(operand.name for operand in operands)
    part = cache(partial(_part, problem, columns))
    return Recipe(
        tuple(
            Call(part(min(size, whole - start)), names, tuple(start * step for step in steps))
            for start in range(0, whole, size)
        )
    )


def _part(problem: Gemm, columns: int, size: int) -> Gemm:
    fields: dict[str, Any] = {"mn"[columns]: size}
    for matrix, transposed in zip(problem.operands(), (problem.trans_a, problem.trans_b, False), strict=False):
        fields[f"stride_{matrix.name}"], fields[f"ld{matrix.name}"] = matrix.strides[0], matrix.strides[1 + transposed]
    return replace(problem, **fields)


def _fits(problem: Gemm) -> bool:
    padded = (pad.recipe(problem, **chosen) for chosen in pad.variants(problem))
    return all(sum(tensor.nbytes for tensor in each.scratch) <= MOST_SCRATCH for each in padded)
