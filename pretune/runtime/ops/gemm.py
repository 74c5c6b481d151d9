"""Matrix products on arrays."""

from typing import Any

from pretune.runtime.binding import Arrays, Binding, bind, dtype_name, dtype_of, strided
from pretune.schema.calls import gemm_call
from pretune.schema.dtypes import FP8
from pretune.schema.tensor import Operand

_SCALES = {"scale_a": 0, "scale_b": 1}  # the axis of the product that each runs along


def bind_gemm(arrays: Arrays, tf32: bool, out_dtype: Any, **fields: Any) -> Binding:
    a, b, out = arrays["a"], arrays["b"], arrays.get("d")
    dtype = dtype_of("a", a, tf32)
    out_dtype = dtype_of("out", out) if out_dtype is None and out is not None else dtype_name(out_dtype)
    fields |= {"dtype": dtype, "out_dtype": out_dtype, "b_dtype": dtype_of("b", b) if dtype in FP8 else None}
    fields["row_scales"] = dtype in FP8 and any(arrays[name].size > 1 for name in _SCALES if name in arrays)
    fits = out is not None and out.shape[-2:] == (*a.shape[-2:-1], *b.shape[-1:])
    problem = gemm_call(strided(a), strided(b), strided(out) if fits else None, **fields)
    unbatched = a.ndim == b.ndim == 2
    return bind(problem, arrays, (_as_held(each, arrays.get(each.name), unbatched) for each in problem.operands()))


def _as_held(operand: Operand, array: Any, unbatched: bool) -> Operand:
    """An array may lack the batch axis, or have it once where the batch shares it. Scales may be a column and a row."""
    if operand.name in _SCALES and array is not None and array.ndim == 2:
        return operand._replace(shape=(operand.size, 1)[:: -1 if _SCALES[operand.name] else 1], strides=(1, 1))
    shared = operand.shape[0] == 1 or operand.strides[0] == 0
    if unbatched if array is None else shared and array.ndim == len(operand.shape) - 1:
        return operand._replace(shape=operand.shape[1:], strides=operand.strides[1:])
    if shared and array is not None and array.shape[:1] == (1,):
        return operand._replace(shape=(1, *operand.shape[1:]))
    return operand
