"""PyTorch's own call on an arena's tensors, made so that it can be timed beside the plans."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from pretune.backends.interface import Executable
from pretune.backends.tensors import tensor_at
from pretune.ops import table
from pretune.schema.errors import PlanError
from pretune.search.measure.arena import Arena


class PyTorchCall(Executable):
    """It runs on the pointers that the arena had when it was made, and takes its memory from PyTorch's allocator."""

    def __init__(
        self, call: Callable[[], Any], result: Tensor, streams: Mapping[tuple[int, ...], Callable[[], Any]]
    ) -> None:
        """`streams` has the same call for each of the arena's other sets of pointers."""
        self._call, self._result, self._streams = call, result, streams
        self.first_us = 0.0  # of the host's time

    def launch(self, pointers: Sequence[int], workspace: int, stream: int) -> None:
        began = time.perf_counter()
        self._run(self._streams.get(tuple(pointers)))
        self.first_us = self.first_us or (time.perf_counter() - began) * 1e6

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

    def _run(self, call: Callable[[], Any] | None = None) -> tuple[Tensor, ...]:
        try:
            outputs = (call or self._call)()
        except (RuntimeError, ValueError) as error:
            raise PlanError(f"PyTorch: {str(error)[:300]}") from None
        return outputs if isinstance(outputs, tuple) else (outputs,)


@contextmanager
def pytorch_calls(arena: Arena, at_new_sizes: bool = False) -> Iterator[list[PyTorchCall]]:
    """With PyTorch's default settings but for TF32, which is the problem's, and on the profiler's stream.

    At sizes that keep changing cuDNN's attention is off, since its build for each would outweigh any kernel's time.
    """
    problem, device = arena.problem, torch.device(arena.profiler.pytorch_device)
    with ExitStack() as stack:
        for switch in (torch.backends.cudnn.conv, torch.backends.cuda.matmul):
            stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
            switch.fp32_precision = "tf32" if problem.dtype == "tf32" else "ieee"
        stack.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
        torch.backends.cuda.enable_cudnn_sdp(not at_new_sizes)
        if device.type == "cuda":
            stack.callback(torch.cuda.empty_cache)
            stack.enter_context(torch.cuda.stream(torch.cuda.ExternalStream(arena.profiler.stream, device)))

        def calls_on(pointers: Iterable[int]) -> list[Callable[[], Any]]:
            placed = zip(arena.operands.values(), pointers, strict=True)
            return table.baseline(problem.op)(problem, {each.name: tensor_at(at, each, device) for each, at in placed})

        calls = [] if problem.sm_count else calls_on(arena.pointers.values())
        streams = {pointers: calls_on(pointers) for pointers in arena.streams}
        result = tensor_at(arena.pointers[problem.result.name], problem.result, device)
        yield [
            PyTorchCall(call, result, {at: ways[way] for at, ways in streams.items()}) for way, call in enumerate(calls)
        ]
