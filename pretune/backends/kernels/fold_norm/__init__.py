"""The kernel that folds an evaluation-mode batch norm into a convolution's filters and bias. Sizes are arguments."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pretune.backends.kernels.source import assemble, blocks_for, widest
from pretune.backends.numpy.steps import flat_view
from pretune.backends.program import Kernel, Scalar, pointers
from pretune.schema.dtypes import itemsize

_DEFAULTS = {"bias": 0, "mean": 0, "variance": 1, "gamma": 1, "beta": 0}


class FoldNorm(NamedTuple):
    """With scale = gamma / sqrt(variance + eps): folded_w = w scale, and folded_bias = (bias - mean) scale + beta.

    With no `filter_size` there is no norm, and it only gives the bias the result's dtype.
    """

    dtype: str
    filters: int
    filter_size: int
    vectors: tuple[str | None, ...]  # the dtypes of the last five buffers, or None for one that is absent
    eps: float

    @property
    def buffers(self) -> tuple[str, ...]:
        return "w", "folded_w", "folded_bias", *_DEFAULTS

    def kernel(self) -> Kernel:
        width = widest(16 // itemsize(self.dtype), self.filter_size)
        per_filter = self.filter_size // width or 1
        threads = self.filters * per_filter
        definitions = {"T": self.dtype, "WIDTH": width, "SCALES": self.filter_size > 0}
        definitions |= {name.upper(): dtype or "Absent" for name, dtype in zip(_DEFAULTS, self.vectors, strict=True)}
        shape = Scalar(struct.pack("2Qd", threads, per_filter, self.eps))
        source = assemble(__package__, "fold_norm", definitions, largest=threads)
        return Kernel(source, "pretune_fold_norm", (shape, *pointers(len(self.buffers))), blocks_for(threads))

    def on_host(self, pointers: Sequence[int]) -> None:
        bias, mean, variance, gamma, beta = (
            flat_view(at, dtype, self.filters).astype(np.float32) if dtype else np.full(self.filters, default)
            for at, dtype, default in zip(pointers[3:], self.vectors, _DEFAULTS.values(), strict=True)
        )
        scale = gamma / np.sqrt(variance + self.eps)
        flat_view(pointers[2], self.dtype, self.filters)[...] = (bias - mean) * scale + beta
        if self.filter_size:
            w, folded = (flat_view(at, self.dtype, self.filters * self.filter_size) for at in pointers[:2])
            folded[...] = w.astype(np.float32) * scale.repeat(self.filter_size)
