"""List, build and launch cuDNN's attention plans. All are compiled, so their compiled form is stored with them."""

import ctypes
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from pretune.backends.cuda.compiler import Compiler
from pretune.backends.cuda.cudnn import CompiledGraph, CudnnHandle
from pretune.backends.interface import Code, Executable, Library, Traits
from pretune.backends.passes import Passes
from pretune.backends.program import ProgramSource, program_key
from pretune.ops.attention.cudnn.graph import PassGraph, attention_graph, pass_graph
from pretune.ops.attention.kernels.staging import Staging
from pretune.schema.attention import BACKWARD, Attention
from pretune.schema.errors import PlanError
from pretune.schema.plan import CudnnAttentionPlan, Plan
from pretune.schema.record import Policy
from pretune.schema.tensor import Operand, round_up

_LISTED, _PROPOSALS = 2, 4  # engines for each pass
_TILE = 128  # tokens


class CudnnAttention(Library[Attention]):
    def __init__(self, device: CudnnHandle, compiler: Compiler) -> None:
        self._cudnn, self._compiler = device, compiler

    def heuristics(self, problem: Attention, policy: Policy) -> Iterable[Plan]:
        if not _accepts(problem):
            return []
        return [CudnnAttentionPlan(deterministic=policy.deterministic and problem.training)]

    def listed(self, problem: Attention, workspace_limit: int) -> Iterable[Plan]:
        if not _accepts(problem):
            return []
        first = CudnnAttentionPlan()
        return [first, *_others(problem, first, _LISTED), *[replace(first, deterministic=True)] * problem.training]

    def reaching(self, largest: Attention) -> Iterable[Plan]:
        if not _accepts(largest):
            return []
        q_len, keys = (round_up(length, _TILE) if length > 1 else 1 for length in (largest.q_len, largest.keys))
        return [CudnnAttentionPlan(capacity=(largest.batch, q_len, keys))]

    def neighbours(self, problem: Attention, plan: CudnnAttentionPlan) -> Iterable[Plan]:
        return _others(problem, plan, _PROPOSALS) if _accepts(problem) else []

    def compiles(self, problem: Attention, plan: CudnnAttentionPlan) -> bool:
        return plan.capacity is None

    def build(self, problem: Attention, plan: CudnnAttentionPlan, code: Code) -> Executable:
        if not _accepts(problem):
            raise PlanError("cuDNN attends in f16 or bf16, to more than one key, on aligned heads of up to 256")
        staging, parts = Staging(problem, plan.capacity), []
        for number, operands in enumerate(problem.passes()):
            place, deterministic = (plan.backward, plan.deterministic) if number == BACKWARD else (plan.forward, False)
            described = pass_graph(staging, operands, deterministic)
            before, after = (
                self._kernel(program_key(problem, plan, number, when), source, code)
                for when, source in enumerate((staging.before(operands), staging.after(operands)))
            )
            part = _Pass(
                self._cudnn,
                self._cudnn.compiled(described, partial(attention_graph, described), place, code),
                before,
                after,
            )
            part.bind(staging, described, operands)
            part.library_compiled, part.repeats = plan.capacity is None, number != BACKWARD or deterministic
            parts.append(part)
        return Passes(problem, parts)

    def _kernel(self, key: str, source: ProgramSource | None, code: Code) -> Executable | None:
        """Sizes are its arguments, so at another size its machine code is found by its source."""
        return self._compiler.build(key, lambda: source, code) if source else None


class _Pass(Executable):
    compiled = repeats = True

    def __init__(
        self, owner: CudnnHandle, compiled: CompiledGraph, before: Executable | None, after: Executable | None
    ) -> None:
        self._cudnn, self._compiled, self._before, self._after = owner, compiled, before, after

    def bind(self, staging: Staging, described: PassGraph, operands: tuple[Operand, ...]) -> None:
        """A place is an index into (*pointers, workspace) and a byte offset. The seed is its own offset."""
        places = {operand.name: (index, 0) for index, operand in enumerate(operands)}
        places |= {name: (len(operands), start) for name, start in staging.starts.items()}
        self._places = [places[tensor.name.replace("seed_offset", "seed")] for tensor in described.tensors]
        self._pointers: Any = (ctypes.c_uint64 * len(self._places))()
        self._staged_bytes, self.workspace_bytes = staging.nbytes, staging.nbytes + self._compiled.workspace_bytes

    def launch(self, pointers: Sequence[int], workspace: int, stream: int) -> None:
        if self._before:
            self._before.launch(pointers, workspace, stream)
        bases = (*pointers, workspace)
        self._pointers[:] = [bases[index] + offset for index, offset in self._places]
        self._cudnn.execute(self._compiled, self._pointers, workspace + self._staged_bytes, stream)
        if self._after:
            self._after.launch(pointers, workspace, stream)

    def traits(self) -> Traits:
        return Traits(deterministic=self.repeats)

    def code(self) -> Code:
        before, after = (each.code() if each else {} for each in (self._before, self._after))
        return {**self._compiled.code, **before, **after}


def _others(problem: Attention, plan: CudnnAttentionPlan, count: int) -> list[Plan]:
    passes = ("forward", "backward")[: 1 + problem.training]
    return [replace(plan, **{name: place}) for place in range(count) for name in passes if getattr(plan, name) != place]


def _accepts(problem: Attention) -> bool:
    if problem.dtype not in ("f16", "bf16") or problem.alignment < 16:
        return False
    sizes = (problem.head_dim, problem.value_dim or 8)
    steps = (*sizes, *problem.q_strides, *problem.k_strides, *problem.v_strides)
    usual = problem.keys > 1 and problem.factor > 0 and not (problem.dropout and problem.q_len == 1)
    return usual and max(sizes) <= 256 and not any(step % 8 for step in steps)
