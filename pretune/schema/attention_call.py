"""From the shapes and strides of a call of attention to its problem."""

from typing import Any

from pretune.schema.attention import Attention
from pretune.schema.calls import Strided
from pretune.schema.errors import BadInput


def attention_call(q: Strided, k: Strided, v: Strided, mask: Strided | None = None, /, **fields: Any) -> Attention:
    """`fields` are the other fields of Attention. A tensor whose strides no problem has counts as packed, and the
    caller must copy it: `Operand.laid_out_as` tells."""
    shapes = [list(each.shape) for each in (q, k, v)]
    if any(len(shape) != 4 for shape in shapes):
        raise BadInput("q, k and v must be [batch, heads, length, size], and are {}, {} and {}".format(*shapes))
    (batch, heads, q_len, head_dim), (_, kv_heads, kv_len, _), (*_, value_dim) = shapes
    if shapes[1:] != [[batch, kv_heads, kv_len, size] for size in (head_dim, value_dim)]:
        reason = "k must have q's batch and size, and v must have k's batch, heads and length"
        raise BadInput("q is {}, k {} and v {}: ".format(*shapes) + reason)
    first = ""
    for name, tensor in zip("qkv", (q, k, v), strict=True):
        if _is_expressible(tensor):
            fields[f"{name}_strides"] = tuple(max(0, step) for step in tensor.strides[:3])
            first += name * (tensor.strides[1] > tensor.strides[2])
    if mask is not None:
        fields["mask_axes"] = _mask_axes(mask, [batch, heads, q_len, kv_len])
    fields |= {"kv_heads": kv_heads, "kv_len": kv_len, "value_dim": value_dim, "heads_first": first or "none"}
    return Attention(batch=batch, heads=heads, q_len=q_len, head_dim=head_dim, **fields)


def _is_expressible(tensor: Strided) -> bool:
    *outer, (size, step) = zip(*tensor, strict=True)
    return (size == 1 or step == 1) and all(extent == 1 or stride >= size for extent, stride in outer)


def _mask_axes(mask: Strided, scores: list[int]) -> str:
    """Those along which it varies. Axes that it lacks are the leading ones."""
    shape, strides = ([0] * (4 - len(mask.shape)) + list(values) for values in mask)
    if len(shape) > 4 or any(size not in (0, 1, whole) for size, whole in zip(shape, scores, strict=True)):
        raise BadInput(f"a mask of {list(mask.shape)} does not broadcast to the scores, which are {scores}")
    return "".join(axis for axis, size, step in zip("bhq", shape, strides, strict=False) if size > 1 and step) + "k"
