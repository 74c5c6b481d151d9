"""A plan's passes on PyTorch's tensors."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from pretune.backends.pytorch.calls import once
from pretune.runtime.choice import Choice
from pretune.schema.attention import BACKWARD, FORWARD
from pretune.schema.errors import PlanError
from pretune.torch.binding import BoundProblem
from pretune.torch.internals import TORCH_DTYPES, C

_storage_address = C._data_address  # data_ptr() would make a copy-on-write tensor copy itself


class PlannedAttention:
    """It keeps its choice, since the backward pass must drop the weights that the forward pass did."""

    def __init__(self, bound: BoundProblem, choice: Choice) -> None:
        self._bound, self.choice = bound, choice
        self._operands = {operand.name: operand for operand in bound.problem.operands()}
        self._layouts = {name: (it.shape, it.strides, TORCH_DTYPES[it.dtype]) for name, it in self._operands.items()}
        self._training = "dy" in self._operands

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *_: Any) -> tuple[Tensor | None, None]:
        """No y if PyTorch has to make the call."""
        if mask is not None and not mask.is_contiguous():
            mask = once(mask).contiguous()
        y = self._new("y")
        tensors = {"q": q, "k": k, "v": v, "mask": mask, "y": y}
        if self._training:
            tensors["stats"] = self._new("stats")
            if "seed" in self._operands:  # from PyTorch's generator, which checkpointing and graphs know how to replay
                tensors["seed"] = self._new("seed").random_()
        try:
            if not self._launch(tensors, FORWARD):
                return None, None
        except PlanError:
            self._bound.give_up(self.choice)
            return None, None
        return _Recorded.apply(self, tensors, q, k, v) if self._training else y, None

    def gradients(self, given: dict[str, Tensor]) -> list[Tensor]:
        """Hooks on saved tensors may give them back in another layout."""
        gradients = {name: self._new(name) for name in ("dq", "dk", "dv")}
        if not self._launch({name: self._laid_out(name, each) for name, each in given.items()} | gradients, BACKWARD):
            raise RuntimeError("pretune: attention's backward pass cannot run where its forward pass did not")
        return list(gradients.values())

    def _new(self, name: str) -> Tensor:
        return self._bound.empty(*self._layouts[name])

    def _laid_out(self, name: str, tensor: Tensor) -> Tensor:
        if name == "mask":
            return tensor.contiguous()
        fits = tensor.stride() == self._layouts[name][1] or self._operands[name].laid_out_as(tensor.stride())
        return tensor if fits and not _address(tensor) & 15 else self._new(name).copy_(tensor)

    def _launch(self, tensors: dict[str, Any], number: int) -> bool:
        pointers = [_address(tensors[name]) if name in tensors else 0 for name in self._operands]
        if any(pointer & 15 for pointer in pointers):
            return False
        return self._bound.launch(self.choice, [*pointers, number])


def _address(tensor: Tensor) -> int:
    address: int = _storage_address(tensor) + tensor.storage_offset() * tensor.element_size()
    return address


class _Recorded(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, planned: PlannedAttention, tensors: dict[str, Any], *inputs: Tensor) -> Any:
        context.planned, context.names = planned, [name for name, each in tensors.items() if each is not None]
        context.save_for_backward(*(tensors[name] for name in context.names))
        return tensors["y"]

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(context: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        saved = dict(zip(context.names, context.saved_tensors, strict=True))
        return None, None, *context.planned.gradients(saved | {"dy": dy})
