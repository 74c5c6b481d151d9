"""Pooling on arrays."""

from typing import Any

from pretune.runtime.binding import Arrays, Binding, bind, dtype_of, layout_of, refuse_array_facts
from pretune.schema.calls import with_axes
from pretune.schema.errors import BadInput
from pretune.schema.problem import parse_problem
from pretune.schema.tensor import layout_strides


def bind_pool(arrays: Arrays, return_indices: bool = False, **fields: Any) -> Binding:
    name, first = next(iter(arrays.items()))
    refuse_array_facts(fields)
    if return_indices and fields.get("mode") == "average":
        raise BadInput("return_indices: an average has no indices")
    layout = layout_of(first)
    problem = parse_problem(
        {"input": first.shape} | fields | {"op": "pool", "dtype": dtype_of(name, first), "layout": layout}
    )
    operands = (
        operand._replace(shape=(shape := with_axes(operand.shape, first.ndim)), strides=layout_strides(shape, layout))
        for operand in problem.operands()
    )
    return bind(problem, arrays, operands, ["indices"] if name == "x" and not return_indices else [])
