"""The kernel that folds evaluation-mode batch norms into convolutions' filters and biases. Sizes are arguments."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pretune.backends.kernels.source import assemble, blocks_for, widest
from pretune.backends.numpy.steps import flat_view
from pretune.backends.program import Argument, Kernel, Pointer, Scalar
from pretune.schema.dtypes import itemsize

MOST_LAYERS = 40  # whose arguments fit the 4 KiB of one launch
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
        arguments, calls, blocks = list[Argument](), [], 0
        for number, layer in enumerate(self.layers):
            width = widest(16 // itemsize(layer.dtype), layer.filter_size) if layer.filter_size else 0
            per_filter = layer.filter_size // width if width else 1
            first, blocks = blocks, blocks + blocks_for(threads := layer.filters * per_filter)
            arguments.append(Scalar(struct.pack("4If", first, blocks, threads, per_filter, layer.eps)))
            arguments += (Pointer(number * len(_BUFFERS) + place) for place in range(len(_BUFFERS)))
            calls.append(f"FOLD({number}, {layer.dtype}, {width}, {', '.join(it or 'Absent' for it in layer.vectors)})")
        parameters = ", ".join(f"OF({number})" for number in range(len(calls)))
        source = assemble(__package__, "fold_norm", {"PARAMETERS": parameters, "LAYERS": " ".join(calls)}, largest=0)
        return Kernel(source, "pretune_fold_norm", tuple(arguments), blocks)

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
