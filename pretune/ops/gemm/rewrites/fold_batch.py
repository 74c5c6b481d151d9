"""Run a batch of GEMMs that share one factor as one GEMM, which reads that factor once."""

from typing import Any

from msgspec.structs import replace

from pretune.backends.staging import IndexMap, Nesting, Variants, by_name, staged
from pretune.backends.steps import Recipe, at, counters
from pretune.schema.gemm import EPILOGUES, Gemm
from pretune.schema.tensor import Operand

NESTING = Nesting(later=True)


def is_valid(problem: Gemm, columns: int) -> bool:
    """With a shared B the batch joins m. With a shared A it joins n, which is what `columns` says."""
    epilogue, shared_stride = EPILOGUES[problem.epilogue], problem.stride_a if columns else problem.stride_b
    return columns in (0, 1) and shared_stride == 0 and not (epilogue.aux or epilogue.gradient_of)


def variants(problem: Gemm) -> Variants:
    yield {"columns": int(problem.stride_b != 0)}


def recipe(problem: Gemm, columns: int) -> Recipe:
    outers, axis, factor = by_name(problem), 1 + columns, "ab"[columns]
    length = outers["d"].shape[axis]
    fields: dict[str, Any] = {"batch": 1, "mn"[columns]: problem.batch * length}
    fields[f"trans_{factor}"], fields[f"ld{factor}"] = _folded(outers[factor], axis)
    transposed, ldd = _folded(outers["d"], axis)
    inner = replace(problem, **fields, ldd=None if transposed else ldd, stride_a=None, stride_b=None, stride_d=None)
    inners, links = by_name(inner), {}
    for name in (factor, "d"):
        batch, *place = counters(outers[name].shape)
        joined = [index + batch * length if each == axis else index for each, index in enumerate(place, 1)]
        links[name] = IndexMap(
            outers[name].shape, at(outers[name], batch, *place), at(inners[name], batch * 0, *joined)
        )
    shared = outers["ba"[columns]]
    extents = (1, *shared.shape[1:])
    links[shared.name] = IndexMap(extents, at(shared, *counters(extents)), at(inners[shared.name], *counters(extents)))
    for name in ["bias"] * (columns and "bias" in outers) + [f"scale_{factor}"] * problem.row_scales:
        batch, index = counters(extents := (problem.batch, length))
        links[name] = IndexMap(extents, at(outers[name], index), at(inners[name], batch * length + index))
    return staged(problem, inner, links)


def _folded(matrices: Operand, axis: int) -> tuple[bool, int | None]:
    """Whether the joined matrix is transposed, and its leading dimension: as it lies if it can, else for a copy."""
    shape, strides = list(matrices.shape), list(matrices.strides)
    if shape[axis] == 1:
        strides[axis] = strides[0]
    if strides[0] == shape[axis] * strides[axis]:
        shape[axis] *= shape[0]
        for lines, along in ((1, 2), (2, 1)):
            if (strides[along] == 1 or shape[along] == 1) and strides[lines] >= shape[along]:
                return lines == 2, strides[lines]
    return matrices.strides[2] != 1, None
