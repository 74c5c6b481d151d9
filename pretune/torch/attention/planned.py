"""A plan's passes on PyTorch's tensors."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from pretune.backends.pytorch.calls import once
from pretune.runtime.choice import Choice
from pretune.schema.attention import BACKWARD, FORWARD
from pretune.schema.dtypes import itemsize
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
        self._places = {name: (place, itemsize(it.dtype)) for place, (name, it) in enumerate(self._operands.items())}

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *_: Any) -> tuple[Tensor | None, None]:
        """No y if PyTorch has to make the call."""
        y = self._new("y")
        tensors = {"q": q, "k": k, "v": v, "y": y}
        if mask is not None:
            tensors["mask"] = mask if mask.is_contiguous() else once(mask).contiguous()
        if self._training:
            tensors["stats"] = self._new("stats")
            if "seed" in self._operands:  # from PyTorch's generator, which checkpointing and graphs know how to replay
                tensors["seed"] = self._new("seed").random_()
        try:
            pointers, is_aligned = self._pointers(tensors, FORWARD)
            if not (is_aligned and self._bound.launch(self.choice, pointers)):
                return None, None
        except PlanError as error:
            self._bound.give_up(self.choice, error)
            return None, None
        return _record(self, tensors, q, k, v) if self._training else y, None

    def gradients(self, given: dict[str, Tensor]) -> tuple[Tensor, ...]:
        """Hooks on saved tensors may give them back in another layout, or unaligned."""
        for name, tensor in given.items():
            if tensor.stride() != self._layouts[name][1]:
                given[name] = self._laid_out(name, tensor)
        gradients = {"dq": self._new("dq"), "dk": self._new("dk"), "dv": self._new("dv")}
        pointers, is_aligned = self._pointers(given | gradients, BACKWARD)
        if not is_aligned:
            given = {
                name: each.new_empty_strided(each.shape, each.stride()).copy_(each) for name, each in given.items()
            }
            pointers, _ = self._pointers(given | gradients, BACKWARD)
        if not self._bound.launch(self.choice, pointers):
            raise RuntimeError("pretune: attention's backward pass cannot run where its forward pass did not")
        return tuple(gradients.values())

    def _new(self, name: str) -> Tensor:
        return self._bound.empty(*self._layouts[name])

    def _laid_out(self, name: str, tensor: Tensor) -> Tensor:
        if name == "mask":
            return tensor.contiguous()
        return tensor if self._operands[name].laid_out_as(tensor.stride()) else self._new(name).copy_(tensor)

    def _pointers(self, tensors: dict[str, Tensor], number: int) -> tuple[list[int], bool]:
        """Those of that pass, and whether all are aligned."""
        pointers, bits = [0] * len(self._places) + [number], 0
        for name, tensor in tensors.items():
            place, size = self._places[name]
            pointers[place] = address = _storage_address(tensor) + tensor.storage_offset() * size
            bits |= address
        return pointers, not bits & 15


class _Recorded(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, planned: PlannedAttention, tensors: dict[str, Tensor], *inputs: Tensor) -> Any:
        context.planned, context.names = planned, tuple(tensors)
        context.save_for_backward(*tensors.values())
        return tensors["y"]

    @staticmethod
    def backward(context: Any, dy: Tensor) -> Any:
        return (_only_once if C.is_grad_enabled() else _backward)(context, dy)


def _backward(context: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    return None, None, *context.planned.gradients(dict(zip(context.names, context.saved_tensors, strict=True), dy=dy))


_only_once = once_differentiable(_backward)
_record = super(torch.autograd.Function, _Recorded).apply  # past the checks for transforms, under which no plan runs
