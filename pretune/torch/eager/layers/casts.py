"""Autocast's casts, for calls that never reach it. Its cache of cast weights is closed to Python, so we keep one."""

import threading
from typing import Any

import torch
from torch import Tensor

from pretune.torch.internals import C


class _Cache(threading.local):
    def __init__(self) -> None:
        self.casts: dict[int, tuple[Tensor, tuple[Any, ...], Tensor]] = {}  # by the identity of the weight


_cache = _Cache()


def clear_autocast_cache() -> None:
    """It stands in for PyTorch's, which is called as the outermost autocast region ends."""
    if not torch.compiler.is_dynamo_compiling():
        _cache.casts.clear()
    C.clear_autocast_cache()


def forget() -> None:
    """The casts of every thread."""
    global _cache
    _cache = _Cache()


def is_cast(tensor: Tensor, dtype: torch.dtype) -> bool:
    return tensor.is_floating_point() and tensor.dtype not in (dtype, torch.float64)


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A weight is cast once in a region, however many calls save it, and again if it has changed."""
    is_weight = tensor.requires_grad and tensor.is_leaf and tensor.dtype is torch.float32 and not tensor._is_view()
    may_cache = C.is_autocast_cache_enabled() and torch.clear_autocast_cache is clear_autocast_cache
    if not (is_weight and may_cache) or tensor.is_inference():
        return tensor.to(dtype)
    state = dtype, tensor._version, C._data_address(tensor), tensor.shape, tensor.stride(), C.is_grad_enabled()
    known = _cache.casts.get(id(tensor))
    if known is None or known[1] != state:
        known = _cache.casts[id(tensor)] = tensor, state, tensor.to(dtype)
    return known[2]
