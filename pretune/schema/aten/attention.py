"""ATen's scaled_dot_product_attention, where a fused kernel can run it."""

from collections.abc import Callable

from pretune.schema.aten.call import CallBinding, NotServed, TensorMeta, float_dtype
from pretune.schema.attention import MAX_HEAD_DIM
from pretune.schema.attention_call import attention_call
from pretune.schema.errors import BadInput

NAME = "scaled_dot_product_attention"
_PLACES = {"q": 0, "k": 1, "v": 2, "mask": 3}


def attention(
    tf32: bool,
    q: TensorMeta,
    k: TensorMeta,
    v: TensorMeta,
    mask: TensorMeta | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    training: bool = False,
    extra_axes: bool = False,
) -> list[CallBinding]:
    """The last two are no arguments of the operator. They tell whether autograd records the call, and whether its
    tensors have been joined from more axes."""
    dtype = float_dtype(False, q, k, v)
    if any(len(each.shape) != 4 for each in (q, k, v)) or q.shape[0] != k.shape[0] or k.shape[:2] != v.shape[:2]:
        raise NotServed("attention calls whose tensors are broadcast, or not of four axes")
    if q.shape[1] != k.shape[1] and not (enable_gqa or (extra_axes and k.shape[1] == 1)):
        raise NotServed("attention calls whose tensors are broadcast, or not of four axes")
    if max(q.shape[3], v.shape[3]) > MAX_HEAD_DIM or not 0 <= dropout_p < 1:
        raise NotServed("attention calls with very large heads, or that drop every weight")
    if mask and (is_causal or mask.dtype not in ("bool", dtype) or mask.shape[-1:] != k.shape[2:3]):
        raise NotServed("attention calls whose mask is of another dtype, broadcast over keys, or also causal")
    if mask and len(mask.shape) < 2:
        raise BadInput("a mask has at least two axes")
    problem = attention_call(
        *(each.strided for each in (q, k, v, *[mask] * bool(mask)) if each),
        dtype=dtype,
        mask="none" if mask is None else "bool" if mask.dtype == "bool" else "additive",
        causal=is_causal,
        training=training,
        scale=scale,
        dropout=dropout_p,
        extra_axes=extra_axes,
    )
    operands = {operand.name: operand for operand in problem.operands()}
    if not all(operands[name].laid_out_as(each.strides) for name, each in zip("qkv", (q, k, v), strict=True)):
        raise NotServed("attention calls whose tensors are broadcast, or strided along a head")
    reads = {name: (place, operands[name].strides) for name, place in _PLACES.items() if name in operands}
    return [CallBinding(problem, reads, {"y": TensorMeta(operands["y"].shape, operands["y"].strides, dtype)})]


OPERATORS: dict[str, Callable[..., list[CallBinding]]] = {NAME: attention}
