"""The cpu target's algorithms. Each takes a plain problem and its sources, and gives its output or a tuple of them.

One for an op that has several passes is a function for each.
"""

from collections.abc import Callable, Mapping
from typing import Any

from pretune.backends.numpy import attention, conv, gemm, pool

ALGORITHMS: dict[str, Mapping[str, Callable[..., Any] | tuple[Callable[..., Any], ...]]] = {
    "conv": conv.ALGORITHMS,
    "gemm": gemm.ALGORITHMS,
    "pool": pool.ALGORITHMS,
    "attention": attention.ALGORITHMS,
}
