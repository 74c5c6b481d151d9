"""One problem as a call poses it, and its launch on that call's tensors."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pretune.runtime.executor import Choice, Executor
from pretune.schema.calls import Strided
from pretune.schema.errors import PlanError
from pretune.schema.problem import Problem
from pretune.schema.record import Policy
from pretune.torch.internals import TORCH_DTYPES, C, allocator, scratch_allocator


def strided(tensor: Tensor) -> Strided:
    return Strided(tuple(tensor.shape), tensor.stride())


class BoundProblem:
    """`inputs` are the call's tensors for the operands that are read, and `result` describes the tensor to return."""

    def __init__(self, problem: Problem, policy: Policy, inputs: Sequence[Tensor], result: Strided) -> None:
        self.problem, self.policy = problem, policy
        operands = problem.operands()
        self.result = (tuple(result.shape), tuple(result.strides), TORCH_DTYPES[operands[2].dtype])
        self.relaid = {}  # inputs that must be copied first, as PyTorch would copy them, with the strides wanted
        for place, (operand, tensor) in enumerate(zip((*operands[:2], *operands[3:]), inputs, strict=True)):
            shape, strides = (values[len(values) - tensor.dim() :] for values in (operand.shape, operand.strides))
            if tensor.numel() > 1 and not operand._replace(shape=shape, strides=strides).laid_out_as(tensor.stride()):
                self.relaid[place] = strides
        self.choice: Choice | None = None
        self.missed = False
        self.saved_us = 0.0
        self.saves_compiling = False

    def serve_with(self, executor: Executor, choice: Choice, device: str, index: int) -> None:
        self._executor, self._index, self._on_gpu, self.empty = executor, index, device == "cuda", allocator(device)
        self._borrow, self._return = scratch_allocator(device)
        self.choice = choice

    def run(self, inputs: list[Tensor], out: Tensor | None = None) -> Tensor | None:
        """The result, or None, with `out` untouched, if PyTorch has to make this call after all."""
        choice = self.choice
        if choice is None:
            return None
        if self.relaid:
            inputs = [self.laid_out(place, tensor) for place, tensor in enumerate(inputs)]
        if out is None:
            out = self.empty(*self.result)
        a, b, d = inputs[0].data_ptr(), inputs[1].data_ptr(), out.data_ptr()
        pointers, bits = [a, b, d], a | b | d
        if len(inputs) > 2:
            for tensor in inputs[2:]:
                pointers.append(address := tensor.data_ptr())
                bits |= address
        if bits & 15:
            return None
        workspace, stream = 0, C._cuda_getCurrentRawStream(self._index) if self._on_gpu else 0
        capturing = stream != 0 and C._cuda_isCurrentStreamCapturing()  # the default stream never is
        try:
            if choice.workspace_bytes:
                workspace = self._borrow(choice.workspace_bytes, stream)
            return out if self._executor.launch(choice, pointers, workspace, stream, capturing=capturing) else None
        except torch.OutOfMemoryError:
            return None
        except PlanError:
            self._executor.give_up(choice)
            self.choice = None
            if following := self._executor.choose_cached(self.problem, self.policy):
                self.serve_with(self._executor, following, "cuda" if self._on_gpu else "cpu", self._index)
            return None
        finally:
            if workspace:
                self._return(workspace)

    def laid_out(self, place: int, tensor: Tensor) -> Tensor:
        """The input at this place, or a copy with the strides that the problem has."""
        strides = self.relaid.get(place)
        if strides is None or tensor.stride() == strides:
            return tensor
        once = tensor[tuple(slice(None if stride else 1) for stride in strides)] if 0 in strides else tensor
        return once.new_empty_strided(once.shape, strides).copy_(once)


class Adapter(NamedTuple):
    """How one aten operator is served. Each function takes the operator's arguments."""

    signature: Callable[..., Any]  # all that decides the sites; it runs at every call
    sites: Callable[..., list[BoundProblem]]  # from shapes alone; none, or BadInput, for a call that is not ours
    serve: Callable[
        ..., Any
    ]  # after (sites, PyTorch's kernel, the dispatch keys); None if PyTorch has to make the call
    matches_pytorch: Callable[..., bool] = lambda *arguments, **named: True  # a last check, on real tensors
