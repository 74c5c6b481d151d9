"""PyTorch's flash and memory-efficient attention on a tuner's pointers, so that they are verified like any plan."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from importlib import import_module
from typing import Any

from pretune.backends.cuda import driver
from pretune.backends.interface import Code, Executable, Library, Traits
from pretune.schema.attention import Attention
from pretune.schema.errors import PlanError
from pretune.schema.plan import Plan, PyTorchPlan
from pretune.schema.record import Policy
from pretune.schema.tensor import MOST_IN_32_BITS


class PyTorchAttention(Library[Attention]):
    def __init__(self, index: int) -> None:
        self._index = index

    def heuristics(self, problem: Attention, policy: Policy) -> Iterable[Plan]:
        return ()

    def listed(self, problem: Attention, workspace_limit: int) -> Iterable[Plan]:
        if "torch" not in sys.modules or not sys.modules["torch"].cuda.is_available():
            return []
        return [PyTorchPlan(name) for name in _fitting(problem)]

    def build(self, problem: Attention, plan: PyTorchPlan, code: Code) -> Executable:
        if plan.name not in _fitting(problem):
            raise PlanError(f"PyTorch has no {plan.name!r} attention for this problem")
        try:
            import_module("torch")
        except ImportError as error:
            raise PlanError(f"this plan needs PyTorch: {error}") from None
        return _PyTorchExecutable(problem, plan.name, self._index)


class _PyTorchExecutable(Executable):
    def __init__(self, problem: Attention, name: str, index: int) -> None:
        self._problem, self._name, self._index = problem, name, index

    def launch(self, pointers: Sequence[int], workspace: int, stream: int) -> None:
        self._run(pointers, stream, into_pointers=True)

    def launch_as_served(self, pointers: Sequence[int], workspace: int, stream: int) -> None:
        self._run(pointers, stream, into_pointers=False)

    def traits(self) -> Traits:
        return Traits(deterministic=not self._problem.training)

    def _run(self, pointers: Sequence[int], stream: int, *, into_pointers: bool) -> None:
        import torch

        from pretune.backends.tensors import tensor_at
        from pretune.ops.attention.pytorch.calls import CALLS

        if driver.is_capturing(stream):
            raise PlanError("only PyTorch itself can capture its calls")
        problem, device = self._problem, torch.device("cuda", self._index)
        with ExitStack() as stack:
            stack.enter_context(torch.cuda.stream(torch.cuda.ExternalStream(stream, device) if stream else None))
            given = {
                each.name: tensor_at(at, each, device) for at, each in zip(pointers, problem.operands(), strict=True)
            }
            if into_pointers and problem.dropout:
                stack.enter_context(torch.random.fork_rng([device]))
                torch.cuda.default_generators[self._index].manual_seed(int(given["seed"]))
            inputs = [given[name].requires_grad_(problem.training) for name in "qkv"]
            mask: Any = given["mask"].view(torch.bool) if problem.mask == "bool" else given.get("mask")
            try:
                y, stats = CALLS[self._name](*inputs, mask, problem.dropout or 0.0, problem.causal, problem.scale)
                gradients = torch.autograd.grad(y, inputs, given["dy"]) if problem.training else ()
            except RuntimeError as error:
                raise PlanError(f"PyTorch: {str(error)[:300]}") from None
            outputs = (y, stats[:, :, : problem.q_len], *gradients) if gradients else (y,)
            for name, values in zip(("y", "stats", "dq", "dk", "dv"), outputs if into_pointers else (), strict=False):
                given[name].copy_(values.detach())


def _fitting(problem: Attention) -> list[str]:
    """Unaligned tensors would fault in their kernels, which also count scores and offsets in 32 bits."""
    if problem.dtype == "f64" or problem.alignment < 16 or problem.factor <= 0:
        return []
    steps = (problem.head_dim, problem.value_dim or 8, *problem.q_strides, *problem.k_strides, *problem.v_strides)
    if any(step % 8 for step in steps):
        return []
    plain = problem.mask == "none" and not problem.value_dim and not (problem.causal and problem.kv_len)
    if (
        max(problem.batch * problem.heads * problem.q_len * problem.keys, *(each.span for each in problem.operands()))
        > MOST_IN_32_BITS
    ):
        return []
    # In training, the memory-efficient kernel would keep copies of these for the backward pass. Spelled out in
    # products, PyTorch's own call keeps more.
    _, heads, length, size = problem.result.shape
    in_usual_order = problem.result.laid_out_as((length * heads * size, size, heads * size, 1))
    is_spelled_out = problem.extra_axes or (problem.dtype == "f32" and problem.kv_heads)
    copies = (problem.mask == "additive" or problem.kv_heads or not in_usual_order) and not is_spelled_out
    return ["flash"] * (plain and problem.dtype != "f32" and problem.head_dim <= 256) + ["efficient"] * (
        not (problem.training and copies)
    )
