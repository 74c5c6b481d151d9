"""A plan's passes on PyTorch's tensors."""

import weakref
from typing import Any

import torch
from torch import Tensor

from pretune.ops.attention.pytorch.calls import once
from pretune.runtime.choice import Choice
from pretune.schema.attention import BACKWARD, FORWARD
from pretune.schema.errors import PlanError
from pretune.schema.tensor import round_up
from pretune.torch.binding import OUT_OF_MEMORY, BoundProblem, address_of
from pretune.torch.internals import TORCH_DTYPES, C, is_plain, is_transformed

HOST_US = (40.0, 180.0)  # that serving a call adds, in inference and in training
_SAVED = ("q", "k", "v", "y", "stats", "mask", "seed")

_by_id = weakref.WeakValueDictionary[int, "PlannedAttention"]()


class PlannedAttention:
    """It keeps its choice, since the backward pass must drop the weights that the forward pass did."""

    def __init__(self, bound: BoundProblem, choice: Choice) -> None:
        self._bound, self.choice = bound, choice
        self._operands = {operand.name: operand for operand in bound.problem.operands()}
        self._layouts = {name: (it.shape, it.strides, TORCH_DTYPES[it.dtype]) for name, it in self._operands.items()}
        self._training = "dy" in self._operands
        self._places = {name: place for place, name in enumerate(self._operands)}
        _by_id[id(self)] = self

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> dict[str, Tensor] | None:
        """The pass's tensors by their operands' names, or None if PyTorch has to make the call."""
        tensors = {"q": q, "k": k, "v": v, "y": self._new("y")}
        if mask is not None:
            tensors["mask"] = mask if mask.is_contiguous() else once(mask).contiguous()
        if self._training:
            tensors["stats"] = self._new("stats")
            if "seed" in self._operands:  # from PyTorch's generator, which checkpointing and graphs know how to replay
                tensors["seed"] = self._new("seed").random_()
        try:
            pointers, is_aligned = self._pointers(tensors, FORWARD)
            if not (is_aligned and self._launch(pointers, q)):
                return None
        except PlanError as error:
            self._bound.give_up(self.choice, error)
            return None
        except OUT_OF_MEMORY:
            return None
        return tensors

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *_: Any) -> Tensor | None:
        if (tensors := self.forward(q, k, v, mask)) is None:
            return None
        if not (self._training and C.is_grad_enabled()):
            return tensors["y"]
        if mask is not None:  # as in PyTorch, a boolean mask may be refilled, and layers share any other
            tensors["mask"] = mask if mask.dtype != torch.bool else tensors["mask"].clone()
        y: Tensor = _record(self, tensors, q, k, v)
        return y

    def gradients(self, dy: Tensor, *saved: Tensor | None) -> tuple[Tensor, ...]:
        """Hooks on saved tensors may give them back in another layout, or unaligned."""
        named = zip(("dy", *_SAVED), (dy, *saved), strict=True)
        given = {name: self._laid_out(name, tensor) for name, tensor in named if tensor is not None}
        gradients = {"dq": self._new("dq"), "dk": self._new("dk"), "dv": self._new("dv")}
        pointers, is_aligned = self._pointers(given | gradients, BACKWARD)
        if not is_aligned:
            given = {name: it.new_empty_strided(it.shape, it.stride()).copy_(it) for name, it in given.items()}
            pointers, _ = self._pointers(given | gradients, BACKWARD)
        if not self._launch(pointers, dy):
            raise RuntimeError("pretune: attention's backward pass cannot run where its forward pass did not")
        return tuple(gradients.values())

    def _launch(self, pointers: list[int], like: Tensor) -> bool:
        """In training PyTorch cannot take over, since it would save other tensors and drop other weights. So if the GPU
        has no room, this step's workspace lies in the host's memory, and later steps are PyTorch's."""
        try:
            return self._bound.launch(self.choice, pointers)
        except OUT_OF_MEMORY:
            self._bound.note_short_of_memory()
            if not self._training or (like.is_cuda and C._cuda_isCurrentStreamCapturing()):
                raise
        try:
            spare = torch.empty(
                self.choice.workspace_bytes + 256, dtype=torch.uint8, device="cpu", pin_memory=like.is_cuda
            )
        except RuntimeError as error:
            raise MemoryError(str(error)) from None
        launched = self._bound.launch(self.choice, pointers, round_up(spare.data_ptr(), 256))
        if like.is_cuda:
            torch.cuda.current_stream().synchronize()
        return launched

    def _new(self, name: str) -> Tensor:
        return self._bound.empty(*self._layouts[name])

    def _laid_out(self, name: str, tensor: Tensor) -> Tensor:
        if name == "mask":
            return tensor if tensor.is_contiguous() else once(tensor).contiguous()
        strides = tensor.stride()
        fits = strides == self._layouts[name][1] or self._operands[name].laid_out_as(strides)
        return tensor if fits else self._new(name).copy_(tensor)

    def _pointers(self, tensors: dict[str, Tensor], number: int) -> tuple[list[int], bool]:
        """Those of that pass, and whether all are aligned."""
        pointers, bits = [0] * len(self._places) + [number], 0
        for name, tensor in tensors.items():
            pointers[self._places[name]] = address = address_of(tensor)
            bits |= address
        return pointers, not bits & 15


class _Recorded(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, planned: PlannedAttention, tensors: dict[str, Tensor], *inputs: Tensor) -> Any:
        context.planned = planned
        context.set_materialize_grads(False)
        context.save_for_backward(*map(tensors.get, _SAVED))
        return tensors["y"]

    @staticmethod
    def backward(context: Any, dy: Tensor | None) -> Any:
        if dy is None:
            return (None,) * 5
        given = dy, *context.saved_tensors
        if C.is_grad_enabled() or is_transformed() or not all(each is None or is_plain(each) for each in given):
            return None, None, *_backward(id(context.planned), *given)
        return None, None, *context.planned.gradients(*given)


_record = super(torch.autograd.Function, _Recorded).apply  # past the checks for transforms, under which no plan runs


def _by_operator(planned: int, *given: Any) -> tuple[Tensor, ...]:
    return _by_id[planned].gradients(*given)


# As an operator, the backward pass gets from the dispatcher what PyTorch's own does: subclasses are unwrapped, batches
# are taken apart, and a second derivative is an error.
_library = torch.library.Library("pretune", "DEF")
_library.define(
    "attention_backward(int planned, Tensor dy, Tensor q, Tensor k, Tensor v, Tensor y, Tensor stats, Tensor? mask, "
    "Tensor? seed) -> (Tensor, Tensor, Tensor)"
)
_library.impl("attention_backward", _by_operator, "CompositeExplicitAutograd")
_backward = torch.ops.pretune.attention_backward.default


def _no_second_derivative(*_: Any) -> Any:
    raise RuntimeError("derivative for the backward pass of scaled_dot_product_attention is not implemented")


torch.library.register_autograd("pretune::attention_backward", _no_second_derivative, lib=_library)
