"""The operators that are served."""

from typing import Any

import torch

from pretune.schema.errors import BadInput
from pretune.torch import convolutions, matmuls
from pretune.torch.binding import Adapter, BoundProblem

ADAPTERS: dict[str, Adapter] = convolutions.ADAPTERS | matmuls.ADAPTERS


def overload(name: str) -> Any:
    operator, _, form = name.partition(".")
    return getattr(getattr(torch.ops.aten, operator), form or "default")


def sites_of(adapter: Adapter, arguments: Any, named: dict[str, Any]) -> list[BoundProblem]:
    """None for a call that is no problem of ours. If it is also wrong, PyTorch says so in its own words."""
    try:
        return adapter.sites(*arguments, **named)
    except (BadInput, IndexError):
        return []
