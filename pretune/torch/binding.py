"""One problem as a call poses it, and its launch on that call's tensors."""

import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count, starmap
from math import gcd, prod
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from pretune.runtime.choice import Choice
from pretune.runtime.executor import Executor
from pretune.schema.aten import CallBinding
from pretune.schema.errors import PlanError
from pretune.schema.record import Policy, Ranked
from pretune.schema.tensor import round_up
from pretune.torch.internals import TORCH_DTYPES, C, allocator, scratch_allocator

OUT_OF_MEMORY = (torch.OutOfMemoryError, MemoryError)
SHORT_OF_MEMORY_S = 10.0  # failing to allocate empties PyTorch's cache and waits for the GPU, so it is not tried often

_SMALL_BYTES = 32 << 10
# Work on the default stream is in order and in no graph, so its calls can share one small workspace.
_SHARED_BYTES = 2 << 20
_shared_workspaces = weakref.WeakKeyDictionary[Executor, Tensor]()
_storage_address = C._data_address
_written_address = Tensor.data_ptr  # which gives a copy-on-write tensor memory of its own
address_of = getattr(Tensor, "const_data_ptr", _written_address)


class BoundProblem:
    def __init__(self, posed: CallBinding, arguments: Sequence[Any], policy: Policy) -> None:
        """`arguments` are the call's, described. Any that are added at a launch must lie as the problem needs."""
        self.problem, self.policy, self.rival = posed.problem, policy, posed.rival
        self.results = [(each.shape, each.strides, TORCH_DTYPES[each.dtype]) for each in posed.returns.values()]
        self.relaid: dict[int, tuple[int, ...]] = {}  # arguments to copy first, as PyTorch would, and to what strides
        operands = self.problem.operands()
        self._read = [posed.reads[each.name][0] for each in operands if each.name in posed.reads]
        self._others, made = self.results[1 : len(operands) - len(self._read)], count(len(self._read) - len(operands))
        self._are_others_small = sum(prod(shape) * dtype.itemsize for shape, _, dtype in self._others) <= _SMALL_BYTES
        self._unused: tuple[Tensor, ...] = ()
        # It picks the operands from the arguments, followed by the results.
        self._pick = itemgetter(*(posed.reads[it.name][0] if it.name in posed.reads else next(made) for it in operands))
        updates = any(each.role == "inout" and each.name in posed.reads for each in operands)
        self._address_of = _written_address if updates else address_of
        for operand in operands:
            place, strides = posed.reads.get(operand.name, (None, ()))
            given = None if place is None or place >= len(arguments) else arguments[place]
            if place is not None and given and max(given.shape, default=1) > 1:
                strides = strides[len(strides) - len(given.shape) :]
                if not operand._replace(shape=given.shape, strides=strides).laid_out_as(given.strides):
                    self.relaid[place] = strides
        self.choice: Choice | None = None
        self._plain: Choice | None = None  # one that has run, and needs neither replays nor a workspace of its own
        self._workspace = 0  # that one's
        self.missed = self.in_range = False
        self.saved_us = self.baseline_us = 0.0
        self.must_stay = policy.deterministic  # PyTorch's own call would be wrong, or not repeat our results
        self._acceptable: list[Ranked] = []
        self._short_until = 0.0

    def serve_with(self, executor: Executor, acceptable: list[Ranked], device: str, index: int) -> None:
        """Build the first plan that the policy allows and that works, if it is one of those."""
        self._executor, self._acceptable = executor, acceptable
        self._stream: Callable[[], int] = partial(C._cuda_getCurrentRawStream, index) if device == "cuda" else int
        self.empty, (self._borrow, self._return) = allocator(device), scratch_allocator(device)
        self._new = partial(self.empty, *self.results[0])
        self._choose()

    def run(
        self, arguments: Sequence[Any], out: Tensor | None = None, scalars: Sequence[int] = (), whole: bool = True
    ) -> Any:
        """The result, a tuple if there are several, or None, with nothing written, if PyTorch has to make the call.
        `scalars` are the problem's, as words. Unless `whole`, only the first of several results may be used."""
        choice = self.choice
        if choice is None or (self._short_until and self.is_short_of_memory):
            return None
        try:
            stream = self._stream()
            if self.relaid:
                arguments = tuple(starmap(self.laid_out, enumerate(arguments)))
            if out is not None:
                _written_address(made := out)
                if _storage_address(out) in [_storage_address(arguments[place]) for place in self._read]:
                    return None  # they may overlap, and each kernel has its own result then
            elif not self._others:
                made = self._new()
            elif whole or stream or not self._are_others_small:
                made = self._new(), *starmap(self.empty, self._others)
            else:  # as with the workspace, all calls can write the same tensors
                self._unused = self._unused or tuple(starmap(self.empty, self._others))
                made = self._new(), *self._unused
            tensors = self._pick((*arguments, *made) if type(made) is tuple else (*arguments, made))
            pointers = [*map(self._address_of, tensors)]
            if gcd(16, *pointers) != 16:
                return None
            pointers += scalars
            if choice is self._plain and not stream and self._executor.backend.has_whole_device(0):
                with self._executor.launching:  # all that `launch` would come to
                    choice._executable.launch(pointers, self._workspace, 0)
                return made
            return made if self.launch(choice, pointers) else None
        except OUT_OF_MEMORY:
            self.note_short_of_memory()
        except PlanError as error:
            self.give_up(choice, error)
        return None

    def launch(self, choice: Choice, pointers: Sequence[int], workspace: int = 0) -> bool:
        """Returns False, having done nothing, if the plan may not run here. With no `workspace` it borrows one."""
        executor, stream, borrowed = self._executor, self._stream(), 0
        backend, capturing = executor.backend, stream != 0 and C._cuda_isCurrentStreamCapturing()
        if not backend.has_whole_device(0 if capturing else stream):
            return False
        before = backend.relax()  # or loading code and taking memory could spoil another thread's capture
        try:
            is_plain = not (stream or workspace) and choice.workspace_bytes <= _SHARED_BYTES
            if choice.workspace_bytes and is_plain:
                workspace = self._workspace = self._shared_workspace()
            elif choice.workspace_bytes and not workspace:
                workspace = borrowed = self._borrow(choice.workspace_bytes, stream)
            launched = executor.launch(choice, pointers, workspace, stream, capturing=capturing)
            if launched and is_plain and choice is self.choice and executor.replays is None:
                self._plain = choice
            return launched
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

    def _shared_workspace(self) -> int:
        if self._executor not in _shared_workspaces:
            _shared_workspaces.setdefault(self._executor, self.empty((_SHARED_BYTES + 256,), (1,), torch.uint8))
        return round_up(_written_address(_shared_workspaces[self._executor]), 256)

    def _choose(self) -> None:
        self.choice = None
        choice = self._executor.choose_cached(self.problem, self.policy)
        if choice and any(ranked.plan == choice.plan for ranked in self._acceptable):
            self.choice = choice
