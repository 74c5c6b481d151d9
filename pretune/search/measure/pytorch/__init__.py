"""Each op as a PyTorch program calls it. Importing this imports PyTorch.

An entry takes a problem and its operands as tensors, and gives a function for each way in which a program may make the
call, or none if PyTorch has no such call. A function returns the result, or a tuple that starts with it.
"""

from collections.abc import Callable
from typing import Any

from pretune.search.measure.pytorch import attention, conv, gemm, pool

CALLS: dict[str, Callable[[Any, dict[str, Any]], list[Callable[[], Any]]]] = {
    "conv": conv.calls,
    "gemm": gemm.calls,
    "pool": pool.calls,
    "attention": attention.calls,
}
