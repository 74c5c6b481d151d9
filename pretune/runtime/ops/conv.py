"""Convolutions on arrays."""

from typing import Any

from pretune.runtime.binding import Arrays, Binding, bind, dtype_of, layout_of, refuse_array_facts
from pretune.schema.problem import parse_problem


def bind_conv(arrays: Arrays, tf32: bool = False, residual_at: str = "before_activation", **fields: Any) -> Binding:
    (name, first), (_, second), *_ = arrays.items()
    refuse_array_facts(fields)
    fields = {field: arrays[name].shape for field, name in (("input", "x"), ("weight", "w")) if name in arrays} | fields
    fields |= {"op": "conv", "dtype": dtype_of(name, first, tf32), "layout": layout_of(first, second)}
    fields |= {"bias": "bias" in arrays, "residual": residual_at if "residual" in arrays else None}
    return bind(parse_problem(fields), arrays)
