"""The CUDA source of a float64 reference."""

from math import prod

from pretune.backends.kernels.sizes import counting
from pretune.backends.kernels.source import assemble
from pretune.backends.profiler import Contraction
from pretune.backends.steps import Access, Axis, Index


def contraction_source(contraction: Contraction) -> str:
    kept, summed, factors, exponential = contraction
    extents = (*kept, *summed)
    product = " * ".join(f"(double)widen(factor{n}[{_offset(factor)}])" for n, factor in enumerate(factors))
    definitions = {
        "FACTORS": ", ".join(f"const {factor.dtype}* factor{n}" for n, factor in enumerate(factors)),
        "KEPT_COUNTERS": counting(kept, "point"),
        "SUMMED_COUNTERS": counting(summed, "term", first=len(kept)),
        "TERMS": prod(summed),
        "INSIDE": " && ".join(_inside(axis) for factor in factors for axis in factor.bounds(extents)) or "true",
        "TERM": f"exp({product})" if exponential else product,
    }
    spans = (sum(axis.extent * axis.stride for axis in factor.axes) for factor in factors)
    return assemble(__package__, "contraction", definitions, largest=max(prod(kept), prod(summed), *spans))


def _offset(access: Access) -> str:
    return " + ".join(f"{_linear(axis.at)} / {axis.at.divisor} * {axis.stride}" for axis in access.axes)


def _linear(index: Index) -> str:
    terms = [f"i{loop} * {weight}" for loop, weight in enumerate(index.weights) if weight]
    return f"({' + '.join([*terms, str(index.shift)])})"


def _inside(axis: Axis) -> str:
    at, divisor = _linear(axis.at), axis.at.divisor
    return f"(position_t){at} < {axis.extent * divisor}u && {at} % {divisor} == 0"
