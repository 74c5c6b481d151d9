"""One problem as a call poses it, and its launch on that call's tensors."""

import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pretune.runtime.choice import Choice
from pretune.runtime.executor import Executor
from pretune.schema.aten import CallBinding
from pretune.schema.dtypes import itemsize
from pretune.schema.errors import PlanError
from pretune.schema.record import Policy, Ranked
from pretune.torch.internals import TORCH_DTYPES, C, allocator, scratch_allocator

OUT_OF_MEMORY = (torch.OutOfMemoryError, MemoryError)
SHORT_OF_MEMORY_S = 10.0  # failing to allocate empties PyTorch's cache and waits for the GPU, so it is not tried often

_storage_address = C._data_address  # data_ptr() would make a copy-on-write tensor copy itself


def address_of(tensor: Tensor) -> int:
    address: int = _storage_address(tensor) + tensor.storage_offset() * tensor.itemsize
    return address


class BoundProblem:
    def __init__(self, posed: CallBinding, arguments: Sequence[Any], policy: Policy) -> None:
        """`arguments` are the call's, described. Any that are added at a launch must lie as the problem needs."""
        self.problem, self.policy, self.unfused = posed.problem, policy, posed.unfused
        self.results = [(each.shape, each.strides, TORCH_DTYPES[each.dtype]) for each in posed.returns.values()]
        self.relaid: dict[int, tuple[int, ...]] = {}  # arguments to copy first, as PyTorch would, and to what strides
        self._places: list[tuple[int | None, int]] = []  # for each operand its argument, if it is read, and itemsize
        self._updated: list[int] = []  # arguments that are written in place
        for operand in self.problem.operands():
            place, strides = posed.reads.get(operand.name, (None, ()))
            self._places.append((place, itemsize(operand.dtype)))
            self._updated += [place] if place is not None and operand.role == "inout" else []
            given = None if place is None or place >= len(arguments) else arguments[place]
            if place is not None and given and max(given.shape, default=1) > 1:
                strides = strides[len(strides) - len(given.shape) :]
                if not operand._replace(shape=given.shape, strides=strides).laid_out_as(given.strides):
                    self.relaid[place] = strides
        self.choice: Choice | None = None
        self.missed = self.in_range = False
        self.saved_us = self.baseline_us = 0.0
        self.must_stay = policy.deterministic  # PyTorch's own call would be wrong, or not repeat our results
        self._acceptable: list[Ranked] = []
        self._short_until = 0.0

    def serve_with(self, executor: Executor, acceptable: list[Ranked], device: str, index: int) -> None:
        """Build the first plan that the policy allows and that works, if it is one of those."""
        self._executor, self._acceptable, self._index, self._on_gpu = executor, acceptable, index, device == "cuda"
        self.empty, (self._borrow, self._return) = allocator(device), scratch_allocator(device)
        self._choose()

    def run(self, arguments: Sequence[Any], out: Tensor | None = None, scalars: Sequence[int] = ()) -> Any:
        """The result, a tuple if there are several, or None, with nothing written, if PyTorch has to make the call.
        `scalars` are the problem's, as words."""
        choice = self.choice
        if choice is None or self.is_short_of_memory:
            return None
        try:
            if self.relaid:
                arguments = [self.laid_out(place, each) for place, each in enumerate(arguments)]
            for updated in self._updated:
                arguments[updated].data_ptr()  # a copy-on-write tensor gets memory of its own
            made: list[Tensor] = []
            pointers, bits = [], 0
            for place, size in self._places:
                if place is None:
                    made.append(tensor := self.empty(*self.results[len(made)]) if out is None else out)
                    address = tensor.data_ptr()
                else:
                    tensor = arguments[place]
                    if out is not None and out.untyped_storage() is tensor.untyped_storage():
                        return None  # they may overlap, and each kernel has its own result then
                    address = _storage_address(tensor) + tensor.storage_offset() * size
                pointers.append(address)
                bits |= address
            pointers += scalars
            if not bits & 15 and self.launch(choice, pointers):
                return made[0] if len(made) == 1 else tuple(made)
        except OUT_OF_MEMORY:
            self.note_short_of_memory()
        except PlanError as error:
            self.give_up(choice, error)
        return None

    def launch(self, choice: Choice, pointers: Sequence[int], workspace: int = 0) -> bool:
        """Returns False, having done nothing, if the plan may not run here. With no `workspace` it borrows one."""
        backend, borrowed = self._executor.backend, 0
        stream = C._cuda_getCurrentRawStream(self._index) if self._on_gpu else 0
        capturing = stream != 0 and C._cuda_isCurrentStreamCapturing()  # the default stream never is
        if not backend.has_whole_device(0 if capturing else stream):
            return False
        before = backend.relax()  # or taking memory that PyTorch would not take could spoil another thread's capture
        try:
            if choice.workspace_bytes and not workspace:
                workspace = borrowed = self._borrow(choice.workspace_bytes, stream)
            return self._executor.launch(choice, pointers, workspace, stream, capturing=capturing)
        finally:
            if borrowed:
                self._return(borrowed)
            backend.restore(before)

    @property
    def is_short_of_memory(self) -> bool:
        return self._short_until > 0 and time.monotonic() < self._short_until

    def note_short_of_memory(self) -> None:
        self._short_until = time.monotonic() + SHORT_OF_MEMORY_S

    def give_up(self, choice: Choice, error: PlanError) -> None:
        self._executor.give_up(choice, str(error))
        self._choose()

    def laid_out(self, place: int, tensor: Any) -> Any:
        """The argument at this place, or a copy with the strides that the problem has."""
        strides = self.relaid.get(place)
        if strides is None or tensor.stride() == strides:
            return tensor
        once = tensor[tuple(slice(None if stride else 1) for stride in strides)] if 0 in strides else tensor
        backend = self._executor.backend
        before = backend.relax()
        try:
            return once.new_empty_strided(once.shape, strides).copy_(once)
        finally:
            backend.restore(before)

    def _choose(self) -> None:
        self.choice = None
        choice = self._executor.choose_cached(self.problem, self.policy)
        if choice and any(ranked.plan == choice.plan for ranked in self._acceptable):
            self.choice = choice
