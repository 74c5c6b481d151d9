"""Fold batch norms into filters and biases. Each layer has a run of programs."""

import triton
import triton.language as tl

from pretune.backends.triton.tiles import load, load_or


@triton.jit(noinline=True)
def _fold(
    number: int, filters: int, filter_size: int, eps: float, w: tl.tensor, bias: tl.tensor, mean: tl.tensor,
    variance: tl.tensor, gamma: tl.tensor, beta: tl.tensor, folded_w: tl.tensor, folded_bias: tl.tensor,
    LANES: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """A lane scales WIDTH neighbouring weights, and a filter's first writes its bias. With no `w` there is no norm."""
    first = (number * LANES + tl.arange(0, LANES)[:, None]) * WIDTH
    which = first // filter_size
    real = which < filters
    scale = load_or(gamma, which, real, 1) * tl.rsqrt(load_or(variance, which, real, 1) + eps)
    if w is not None:
        at = first + tl.arange(0, WIDTH)[None, :]
        alignment: tl.constexpr = WIDTH * w.dtype.element_ty.primitive_bitwidth // 8
        values = load(tl.multiple_of(w + at, (1, alignment)), real)
        tl.store(tl.multiple_of(folded_w + at, (1, alignment)), values * scale, real)
    centred = load_or(bias, which, real, 0) - load_or(mean, which, real, 0)
    tl.store(
        folded_bias + which, centred * scale + load_or(beta, which, real, 0), real & (first == which * filter_size)
    )


@triton.jit
def fold_norms(starts: tl.tuple, sizes: tl.tuple, buffers: tl.tuple, LANES: tl.constexpr, WIDTHS: tl.constexpr) -> None:
    """For each layer there is its first program, and what `_fold` takes: three sizes and eight buffers."""
    number = tl.program_id(0)
    for at in tl.static_range(len(WIDTHS)):
        if (starts[at] <= number) & (number < starts[at + 1]):
            _fold(number - starts[at], *sizes[at], *buffers[8 * at : 8 * at + 8], LANES, WIDTHS[at])
