"""The CUDA source of a float64 reference."""

from math import prod

from pretune.backends.kernels.source import assemble, counting, inside, linear
from pretune.backends.profiler import Contraction
from pretune.backends.steps import Access


def contraction_source(contraction: Contraction) -> str:
    kept, summed, factors = contraction
    extents = (*kept, *summed)
    values = (
        f"(double)widen({name}[{_offset(factor)}])" for name, factor in zip(("first", "second"), factors, strict=False)
    )
    definitions = {
        "FIRST_TYPE": factors[0].dtype,
        "SECOND_TYPE": factors[-1].dtype,
        "KEPT_COUNTERS": counting(kept, "point"),
        "SUMMED_COUNTERS": counting(summed, "term", len(kept)),
        "TERMS": prod(summed),
        "INSIDE": inside([(axis.at, axis.extent) for factor in factors for axis in factor.bounds(extents)]),
        "PRODUCT": " * ".join(values),
    }
    spans = (sum(axis.extent * axis.stride for axis in factor.axes) for factor in factors)
    return assemble(__package__, "contraction", definitions, largest=max(prod(kept), prod(summed), *spans))


def _offset(access: Access) -> str:
    return " + ".join(f"{linear(axis.at)} / {axis.at.divisor} * {axis.stride}" for axis in access.axes)
