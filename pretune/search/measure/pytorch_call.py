"""PyTorch's own call on an arena's tensors, made so that it can be timed beside the plans."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from pretune.backends.interface import Executable
from pretune.schema.dtypes import INTEGERS, LONG_NAMES, itemsize
from pretune.schema.errors import PlanError
from pretune.schema.tensor import Operand
from pretune.search.measure.arena import Arena
from pretune.search.measure.pytorch import CALLS


class PyTorchCall(Executable):
    """It runs on the pointers that the arena had when it was made, and takes its memory from PyTorch's allocator."""

    def __init__(self, call: Callable[[], Any], result: Tensor) -> None:
        self._call, self._result = call, result

    def launch(self, pointers: Sequence[int], workspace: int, stream: int) -> None:
        self._run()

    def launch_into_arena(self) -> None:
        self._result.copy_(self._run()[0].reshape(self._result.shape))

    def memory_bytes(self) -> int:
        """The most that a call takes beyond its operands. Only a GPU's allocator tells."""
        if not self._result.is_cuda:
            return 0
        torch.cuda.reset_peak_memory_stats()
        outputs = self._run()
        taken: int = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        del outputs
        return taken

    def _run(self) -> tuple[Tensor, ...]:
        try:
            outputs = self._call()
        except (RuntimeError, ValueError) as error:
            raise PlanError(f"PyTorch: {str(error)[:300]}") from None
        return outputs if isinstance(outputs, tuple) else (outputs,)


@contextmanager
def pytorch_calls(arena: Arena) -> Iterator[list[PyTorchCall]]:
    """With PyTorch's default settings but for TF32, which is the problem's, and on the profiler's stream."""
    problem, device = arena.problem, torch.device(arena.profiler.pytorch_device)
    with ExitStack() as stack:
        for switch in (torch.backends.cudnn.conv, torch.backends.cuda.matmul):
            stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
            switch.fp32_precision = "tf32" if problem.dtype == "tf32" else "ieee"
        if device.type == "cuda":
            stack.callback(torch.cuda.empty_cache)
            stack.enter_context(torch.cuda.stream(torch.cuda.ExternalStream(arena.profiler.stream, device)))
        tensors = {name: _tensor(arena.pointers[name], operand, device) for name, operand in arena.operands.items()}
        calls = [] if problem.sm_count else CALLS[problem.op](problem, tensors)
        yield [PyTorchCall(call, tensors[problem.result.name]) for call in calls]


def _tensor(pointer: int, operand: Operand, device: torch.device) -> Tensor:
    dtype = getattr(torch, (LONG_NAMES | INTEGERS)[operand.dtype])
    storage = torch._C._construct_storage_from_data_pointer(pointer, device, operand.span * itemsize(operand.dtype))
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, operand.shape, operand.strides)
