"""The kernel that folds evaluation-mode batch norms into convolutions' filters and biases. Sizes are arguments."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pretune.backends.kernels.source import widest
from pretune.backends.numpy.steps import flat_view
from pretune.backends.program import THREADS, Kernel, Pointer
from pretune.backends.triton.source import Buffer, triton_kernel
from pretune.schema.dtypes import itemsize
from pretune.schema.tensor import ceil_div

MOST_LAYERS = 40  # whose arguments fit the 4 KiB of one launch
_LANES = 4 * THREADS  # of a program, which looks for its layer among all
_DEFAULTS = {"bias": 0, "mean": 0, "variance": 1, "gamma": 1, "beta": 0}
_BUFFERS = ("w", *_DEFAULTS, "folded_w", "folded_bias")


class Layer(NamedTuple):
    """With scale = gamma / sqrt(variance + eps): folded_w = w scale, and folded_bias = (bias - mean) scale + beta.

    With no `filter_size` there is no norm, and it only gives the bias the result's dtype.
    """

    dtype: str
    filters: int
    filter_size: int  # all of them have under 2^31 weights
    vectors: tuple[str | None, ...]  # the dtypes of bias, mean, variance, gamma and beta, or None for one it lacks
    eps: float


class FoldNorms(NamedTuple):
    layers: tuple[Layer, ...]

    @property
    def buffers(self) -> tuple[str, ...]:
        return _BUFFERS * len(self.layers)

    def kernel(self) -> Kernel:
        starts, sizes, widths, dtypes = [0], [], [], list[str | None]()
        for dtype, filters, filter_size, vectors, eps in self.layers:
            weights, size = dtype if filter_size else None, filter_size or 1
            widths.append(widest(16 // itemsize(dtype), size))
            starts.append(starts[-1] + ceil_div(filters * size, widths[-1] * _LANES))
            sizes.append((filters, size, float(eps)))
            dtypes += weights, *vectors, weights, dtype
        buffers = tuple(dtype and Buffer(Pointer(place), dtype, 1) for place, dtype in enumerate(dtypes))
        given = {"starts": tuple(starts), "sizes": tuple(sizes), "buffers": buffers, "WIDTHS": widths, "WIDE": False}
        return triton_kernel(__package__, "fold_norms", starts[-1], THREADS // 32, given | {"LANES": _LANES})

    def on_host(self, pointers: Sequence[int]) -> None:
        for number, (dtype, filters, filter_size, dtypes, eps) in enumerate(self.layers):
            w, *vectors, folded_w, folded_bias = pointers[number * len(_BUFFERS) :][: len(_BUFFERS)]
            bias, mean, variance, gamma, beta = (
                flat_view(at, own, filters).astype(np.float32) if own else np.full(filters, default)
                for at, own, default in zip(vectors, dtypes, _DEFAULTS.values(), strict=True)
            )
            scale = gamma / np.sqrt(variance + eps)
            flat_view(folded_bias, dtype, filters)[...] = (bias - mean) * scale + beta
            if filter_size:
                given, folded = (flat_view(at, dtype, filters * filter_size) for at in (w, folded_w))
                folded[...] = given.astype(np.float32) * scale.repeat(filter_size)
