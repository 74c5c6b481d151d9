"""Norms on arrays."""

import sys
from math import prod
from typing import Any

from pretune.runtime.binding import Arrays, Binding, bind, dtype_of, layout_of, packed_as, refuse_other_options
from pretune.schema.errors import BadInput
from pretune.schema.fields import real
from pretune.schema.norm import Norm

_RUNNING = ("running_mean", "running_var")
_VECTORS = ("weight", "bias", *_RUNNING)


def take_vectors(options: dict[str, Any]) -> Arrays:
    return {name: options.pop(name, None) for name in _VECTORS}


def norm_scalars(options: dict[str, Any]) -> list[float]:
    """Take them out of the options."""
    most = {"eps": sys.float_info.max, "momentum": 1}
    return [real(name, options.pop(name, usual), 0, most[name]) for name, usual in Norm.scalars.items()]


def bind_norm(arrays: Arrays, kind: str, **fields: Any) -> Binding:
    """The backward pass takes all that the forward pass took and gave, and passes over what it does not read."""
    backward, x = "dy" in arrays, arrays["x"]
    refuse_other_options("norm", fields, "groups", "training", *["frozen"] * backward)
    vectors = [name for name in _VECTORS if name in arrays]
    if backward and kind == "group" and "rstd" in arrays:  # its statistics have the weight's type
        vectors.append("rstd")
    if kind != "batch" and arrays.keys() & _RUNNING:
        raise BadInput("only a batch norm has running statistics")
    by_rows = kind in ("layer", "rms") and x.ndim > 0
    problem = Norm(
        dtype=dtype_of("x", x),
        kind=kind,
        input=(prod(x.shape[:-1]), x.shape[-1]) if by_rows else x.shape,
        direction="backward" if backward else "forward",
        layout=layout_of(x),
        weight="weight" in arrays,
        bias="bias" in arrays,
        weight_dtype=dtype_of(vectors[0], arrays[vectors[0]]) if vectors else None,
        running=bool(arrays.keys() & _RUNNING),
        **fields,
    )
    shapes = dict.fromkeys(("x", "y", "dx", "dy"), x.shape) | dict.fromkeys(("mean", "rstd"), x.shape[:-1])
    unread = ("bias", *(_RUNNING if problem.training else ("mean", "rstd"))) if backward else ()
    read = {name: array for name, array in arrays.items() if name not in unread}
    return bind(problem, read, packed_as(problem, shapes if by_rows else {}))
