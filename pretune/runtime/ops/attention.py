"""Attention on arrays."""

from typing import Any

from pretune.runtime.binding import Arrays, Binding, bind, dtype_of, refuse_other_options, strided
from pretune.schema.attention import BACKWARD, FORWARD
from pretune.schema.attention_call import attention_call
from pretune.schema.errors import BadInput


def held_mask(mask: Any) -> Any:
    """With four axes, of which those that repeat have one element, and bytes for booleans."""
    if not hasattr(mask, "strides") or mask.ndim > 4:
        return mask
    once = mask[(None,) * (4 - mask.ndim)]
    once = once[tuple(slice(None if step else 1) for step in once.strides[:3])]
    return once.view("u1") if once.dtype == bool else once


def bind_attention(arrays: Arrays, **fields: Any) -> Binding:
    refuse_other_options("attention", fields, "causal", "dropout", "scale", "training")
    mask = arrays.get("mask")
    if fields.get("dropout") and "seed" not in arrays:
        raise BadInput("dropout needs a seed: an int64 array of one element, the same for both passes")
    problem = attention_call(
        *(strided(arrays[name]) for name in ("q", "k", "v", "mask") if name in arrays),
        dtype=dtype_of("q", arrays["q"]),
        mask="none" if mask is None else "bool" if mask.dtype == "u1" else "additive",
        **fields,
    )
    if not problem.training:
        return bind(problem, arrays)
    number = BACKWARD if "dy" in arrays else FORWARD
    taken = {operand.name: operand for operand in problem.passes()[number]}
    operands = [taken.get(each.name, each._replace(role="out")) for each in problem.operands()]
    unwanted = [each.name for each in operands if each.name not in taken]
    return bind(problem, arrays, operands, unwanted)._replace(only_pass=(number,))
