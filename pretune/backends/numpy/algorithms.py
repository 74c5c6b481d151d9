"""The cpu target's algorithms. Each takes a plain problem and its sources, and gives its output or a tuple of them."""

from collections.abc import Callable
from typing import Any

from pretune.backends.numpy import conv, gemm, pool

ALGORITHMS: dict[str, dict[str, Callable[..., Any]]] = {
    "conv": conv.ALGORITHMS,
    "gemm": gemm.ALGORITHMS,
    "pool": pool.ALGORITHMS,
}
