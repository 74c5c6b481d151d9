"""One step of a model, whether it is traced or really run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree


@contextmanager
def in_mode(model: torch.nn.Module, training: bool) -> Iterator[None]:
    """Afterwards each module has its attributes and buffers again, whatever it cached in them."""
    before = [(held, dict(held)) for module in model.modules() for held in (vars(module), module._buffers)]
    try:
        model.train(training)
        with torch.inference_mode(False), torch.set_grad_enabled(training):
            yield
    finally:
        for held, entries in before:
            held.clear()
            held.update(entries)


def roots_of(output: Any) -> list[Tensor]:
    loss = getattr(output, "loss", None)
    return [each for each in pytree.tree_leaves(output if loss is None else loss) if getattr(each, "requires_grad", 0)]
