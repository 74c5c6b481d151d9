"""Resizing on arrays."""

from typing import Any

from pretune.runtime.binding import Arrays, Binding, bind, dtype_of, layout_of, refuse_array_facts
from pretune.schema.problem import parse_problem


def bind_resize(arrays: Arrays, **fields: Any) -> Binding:
    name, first = next(iter(arrays.items()))
    refuse_array_facts(fields)
    facts = {"op": "resize", "dtype": dtype_of(name, first), "layout": layout_of(first)}
    return bind(parse_problem({"input": first.shape} | fields | facts), arrays)
