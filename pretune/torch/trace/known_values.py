"""Compute the integers and booleans that no weight has a say in. Positions and masks decide which attention runs."""

from contextlib import suppress
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

NEEDS_VALUES = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    GuardOnDataDependentSymNode,
)
_MOST_ELEMENTS = 1 << 24


class KnownValues(TorchDispatchMode):  # type: ignore[misc]
    """It stands above the mode that makes tensors with no data, which gets every other call."""

    def __init__(self) -> None:
        super().__init__()
        self._known: WeakSet[Any] = WeakSet()  # storages, all of them our own
        self._stale: WeakSet[Any] = WeakSet()  # known, until values that are not were written to them

    def copy_of(self, tensor: Tensor) -> Tensor | None:
        """On the CPU, if its values are to be kept."""
        if tensor.is_meta or not _is_worth_computing(tensor) or self.is_stale(tensor):
            return None
        with _disable_current_modes():
            copy = tensor.to("cpu", copy=True)
        self._known.add(copy.untyped_storage())
        return copy

    def is_stale(self, tensor: Tensor) -> bool:
        return _storage(tensor) in self._stale

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.ops.aten.lift_fresh.default and (copy := self.copy_of(args[0])) is not None:
            return copy  # of torch.tensor()
        is_known = all(_storage(each) in self._known for each in _tensors((args, kwargs)))
        if not is_known or torch.Tag.nondeterministic_seeded in function.tags or "empty" in function.name():
            self._forget_written(function, args, kwargs)
            return function(*args, **kwargs)
        if not function._schema.is_mutable:
            with suppress(*NEEDS_VALUES):
                on_meta = function(*args, **kwargs)
                if not all(map(_is_worth_computing, _tensors(on_meta))):
                    return on_meta
        with _disable_current_modes():
            result = function(*args, **kwargs)
        self._known.update(map(_storage, _tensors(result)))
        return result

    def _forget_written(self, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        declared = function._schema.arguments
        given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
        written = [given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write]
        for storage in map(_storage, _tensors(written)):
            if storage in self._known:
                self._known.remove(storage)
                self._stale.add(storage)


def _is_worth_computing(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex()) and tensor.numel() <= _MOST_ELEMENTS


def _storage(tensor: Tensor) -> Any:
    return tensor.untyped_storage() if tensor.layout == torch.strided else None


def _tensors(tree: Any) -> list[Tensor]:
    return [each for each in pytree.tree_leaves(tree) if isinstance(each, Tensor)]
