"""Small convolutions of one or two axes, as products that gather their patches."""

from math import prod

from pretune.backends.kernels.library import OwnKernel
from pretune.backends.triton.product import DTYPES, Config, Product
from pretune.ops.conv.kernels.depthwise.forward import planar
from pretune.schema.conv import Conv


def _product(problem: Conv) -> Product:
    """A data gradient is a convolution with the filter turned round."""
    (source, weight), result, forward = problem.sources, problem.result, problem.direction == "forward"
    taps, stride, dilation = (planar(each, 1) for each in (problem.weight[2:], problem.stride, problem.dilation))
    pad, (filters, channels, *_, tap) = planar(tuple(before for before, _ in problem.padding), 0), weight.strides
    tap *= prod(taps) > 1
    b_steps, b_start = ((tap, channels, filters), 0) if forward else ((-tap, filters, channels), tap * (prod(taps) - 1))
    if not forward:
        pad = tuple(gap * (count - 1) - before for gap, count, before in zip(dilation, taps, pad, strict=True))
    window = {"TAPS": taps, "STRIDE": stride, "DILATION": dilation, "PAD": pad}
    places, a_steps = planar(result.shape[2:], 1), planar(source.strides[2:], 0)
    if any(map(any, problem.padding)) or (not forward and prod(taps) > 1):
        window |= zip(("source_height", "source_width"), planar(source.shape[2:], 1), strict=True)
    elif prod(taps + stride) == 1:
        places, a_steps = (1, prod(places)), (0, a_steps[1])
    ending = {"ACTIVATION": problem.activation, "NEGATIVE_SLOPE": problem.negative_slope}
    return Product(
        problem,
        (result.shape[0], *places),
        result.shape[1],
        source.shape[1],
        (source.strides[0], *a_steps, source.strides[1]),
        b_steps,
        (result.strides[0], result.strides[-1], result.strides[1]),
        ending | {"ADDS_FIRST": problem.residual == "before_activation"},
        window,
        b_start,
    )


def configs(problem: Conv) -> list[Config]:
    if problem.dtype not in DTYPES or problem.groups > 1 or len(problem.stride) > 2 or problem.accumulate:
        return []
    is_gathered = problem.direction == "forward" or (problem.direction == "backward_data" and prod(problem.stride) == 1)
    return _product(problem).configs() if is_gathered and not problem.sm_count else []


KERNEL = OwnKernel("product", configs, lambda problem, config: _product(problem).source(config))
