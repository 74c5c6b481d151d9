"""ATen's matrix products, and their out= forms."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

from pretune.schema.aten.call import CallBinding, NotServed, TensorMeta, float_dtype
from pretune.schema.calls import gemm_call
from pretune.schema.dtypes import FP8
from pretune.schema.errors import BadInput
from pretune.schema.tensor import packed_strides

OTHER_SCALES = "FP8 calls whose scales are neither per tensor nor per row"


def product(axes: int, tf32: bool, a: TensorMeta, b: TensorMeta, out: TensorMeta | None = None) -> list[CallBinding]:
    return _posed(axes, a, b, out, {"a": 0, "b": 1}, dtype=float_dtype(tf32, a, b))


def sum_of_product(
    axes: int,
    tf32: bool,
    c: TensorMeta,
    a: TensorMeta,
    b: TensorMeta,
    beta: Any = 1,
    alpha: Any = 1,
    out: TensorMeta | None = None,
    activation: str = "",
) -> list[CallBinding]:
    """A row is a bias. Any other addend is copied into the result, which the product is then added to."""
    if not beta == 1 == alpha:
        raise NotServed("GEMMs whose alpha or beta is not 1")
    dtype, shape = float_dtype(tf32, a, b, c), (*a.shape[:-1], *b.shape[-1:])
    if axes == 2 and tuple(c.shape) == shape[-1:] and 1 in (c.strides[0], c.shape[0]):
        return _posed(2, a, b, out, {"a": 1, "b": 2, "bias": 0}, dtype=dtype, epilogue=f"{activation}_bias".lstrip("_"))
    if len(c.shape) > axes or any(n not in (1, m) for n, m in zip(c.shape[::-1], shape[::-1], strict=False)):
        raise BadInput(f"cannot add {list(c.shape)} to a product of {list(shape)}")
    return _posed(axes, a, b, out, {"a": 1, "b": 2}, dtype=dtype, accumulate=True, epilogue=activation or "none")


def addmm_in_place(
    tf32: bool, c: TensorMeta, a: TensorMeta, b: TensorMeta, beta: Any = 1, alpha: Any = 1
) -> list[CallBinding]:
    return sum_of_product(2, tf32, c, a, b, beta, alpha, out=c)


def addmm_activation(
    tf32: bool,
    c: TensorMeta,
    a: TensorMeta,
    b: TensorMeta,
    beta: Any = 1,
    alpha: Any = 1,
    use_gelu: bool = False,
    out: TensorMeta | None = None,
) -> list[CallBinding]:
    return sum_of_product(2, tf32, c, a, b, beta, alpha, out, "gelu" if use_gelu else "relu")


def scaled_mm(
    tf32: bool,
    a: TensorMeta,
    b: TensorMeta,
    scale_a: TensorMeta,
    scale_b: TensorMeta,
    bias: TensorMeta | None = None,
    scale_result: TensorMeta | None = None,
    out_dtype: str | None = None,
    use_fast_accum: bool = False,
    out: TensorMeta | None = None,
) -> list[CallBinding]:
    by_rows = any(prod(scale.shape) != 1 for scale in (scale_a, scale_b))
    as_rows = (*scale_a.shape, *scale_b.shape) == (*a.shape[:1], 1, 1, *b.shape[1:]) and len(scale_a.shape) == 2
    if by_rows > as_rows or {scale_a.dtype, scale_b.dtype} != {"f32"}:
        raise NotServed(OTHER_SCALES)
    if by_rows and (out_dtype != "bf16" or b.dtype != "e4m3"):
        raise NotServed("FP8 calls with scales per row, other than of e4m3 weights and a bf16 result")
    if scale_result or out_dtype not in ("f16", "bf16", "f32") or not {a.dtype, b.dtype} <= set(FP8):
        raise NotServed("calls with an unsupported dtype")
    k_major = len(a.shape) == len(b.shape) == 2 and a.strides[1] == b.strides[0] == 1
    fitting_bias = bias is None or (bias.dtype == out_dtype != "f32" and tuple(bias.shape) == tuple(b.shape[1:]))
    if not k_major or b.shape[0] % 16 or b.shape[1] % 16 or "e4m3" not in (a.dtype, b.dtype) or not fitting_bias:
        raise NotServed("FP8 calls that PyTorch refuses")
    places = {"a": 0, "b": 1, "scale_a": 2, "scale_b": 3} | ({"bias": 4} if bias else {})
    types = {"dtype": a.dtype, "b_dtype": b.dtype, "out_dtype": out_dtype}
    modes = {"row_scales": by_rows, "fast_accum": bool(use_fast_accum)}
    (posed,) = _posed(2, a, b, out, places, epilogue="bias" if bias else "none", **types, **modes)
    return [posed._replace(reads=posed.reads | {"scale_a": (2, (1, 1)), "scale_b": (3, (1, 1))})]


def scaled_mm_v2(
    tf32: bool,
    a: TensorMeta,
    b: TensorMeta,
    scale_a: Any,
    recipe_a: Any,
    swizzle_a: Any,
    scale_b: Any,
    recipe_b: Any,
    swizzle_b: Any,
    bias: TensorMeta | None = None,
    out_dtype: str | None = None,
    contraction_dim: Any = (),
    use_fast_accum: bool = False,
    out: TensorMeta | None = None,
) -> list[CallBinding]:
    """F.scaled_mm. Its scales come in lists, and a list of one tensor is described as that tensor."""
    if not (isinstance(scale_a, TensorMeta) and isinstance(scale_b, TensorMeta)) or contraction_dim:
        raise NotServed(OTHER_SCALES)
    (posed,) = scaled_mm(tf32, a, b, scale_a, scale_b, bias, None, out_dtype, use_fast_accum, out)
    recipe = int(prod(scale_b.shape) > 1)  # PyTorch's ScalingType
    if [*recipe_a, *recipe_b] != [recipe, recipe] or any([*swizzle_a, *swizzle_b]):
        raise NotServed(OTHER_SCALES)
    moved = {"scale_b": 5, "bias": 8}
    reads = {name: (moved.get(name, place), strides) for name, (place, strides) in posed.reads.items()}
    return [posed._replace(reads=reads)]


def _posed(
    axes: int, a: TensorMeta, b: TensorMeta, out: TensorMeta | None, places: dict[str, int], **fields: Any
) -> list[CallBinding]:
    if not len(a.shape) == len(b.shape) == axes or a.shape[:-2] != b.shape[:-2]:
        raise BadInput(f"cannot multiply {list(a.shape)} by {list(b.shape)}")
    shape = (*a.shape[:-1], b.shape[-1])
    if out and tuple(out.shape) != shape:
        raise NotServed("calls that resize their out= tensor")
    problem = gemm_call(a.strided, b.strided, out.strided if out else None, **fields)
    operands = {operand.name: operand for operand in problem.operands()}
    result = operands["d"]
    if out and (out.dtype != result.dtype or not result.laid_out_as((0, *out.strides)[-3:])):
        raise NotServed("calls whose out= tensor is transposed or of another dtype")
    reads = {name: (place, operands[name].strides[-axes:]) for name, place in places.items()}
    return [CallBinding(problem, reads, {"d": out or TensorMeta(shape, packed_strides(shape), result.dtype)})]


_WITH_OUT_FORMS: dict[str, Callable[..., list[CallBinding]]] = {
    "mm": partial(product, 2),
    "bmm": partial(product, 3),
    "addmm": partial(sum_of_product, 2),
    "baddbmm": partial(sum_of_product, 3),
    "_addmm_activation": addmm_activation,
    "_scaled_mm": scaled_mm,
    "_scaled_mm_v2": scaled_mm_v2,
}
OPERATORS = {name + form: pose for name, pose in _WITH_OUT_FORMS.items() for form in ("", ".out")}
OPERATORS["addmm_"] = addmm_in_place
