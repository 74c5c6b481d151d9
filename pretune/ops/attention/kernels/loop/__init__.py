"""Attention by plain loops, for the types and sizes that cuDNN refuses."""

import struct
from collections.abc import Iterable
from functools import lru_cache

from pretune.backends.cuda.compiler import Compiler
from pretune.backends.interface import Code, Compiling, Executable, Library
from pretune.backends.kernels.source import assemble
from pretune.backends.passes import Passes
from pretune.backends.program import Kernel, Pointer, ProgramSource, Scalar, program_key
from pretune.schema.attention import MASKS, Attention
from pretune.schema.plan import AttentionLoopPlan, Plan
from pretune.schema.record import Policy
from pretune.schema.tensor import ceil_div

_TENSORS = ("q", "k", "v", "mask", "dy", "y", "dq", "dk", "dv")  # as the kernel orders them
_THREADS = 64
_MOST_LISTED_FLOPS = 5e9  # a larger problem takes it too long for it to be tried beside cuDNN


class AttentionLoop(Library[Attention]):
    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler

    def heuristics(self, problem: Attention, policy: Policy) -> Iterable[Plan]:
        return [AttentionLoopPlan()]

    def listed(self, problem: Attention, workspace_limit: int) -> Iterable[Plan]:
        return [AttentionLoopPlan()] if problem.flops < _MOST_LISTED_FLOPS else []

    def precompile(self, problem: Attention, plan: AttentionLoopPlan) -> Compiling:
        return self._compiler.precompile(sources(problem)[0])

    def build(self, problem: Attention, plan: AttentionLoopPlan, code: Code) -> Executable:
        def built(number: int, source: ProgramSource) -> Executable:
            return self._compiler.build(program_key(problem, plan, number), lambda: source, code)

        return Passes(problem, [built(*each) for each in enumerate(sources(problem))])


def sources(problem: Attention) -> list[ProgramSource]:
    """For each pass."""
    operands, dropout = {operand.name: operand for operand in problem.operands()}, problem.dropout or 0.0
    sizes = [problem.batch, problem.heads, problem.key_heads, problem.q_len, problem.keys, problem.causal]
    sizes += [MASKS.index(problem.mask), problem.training]
    for operand in (operands.get(name, operands["q"]) for name in _TENSORS):
        sizes += [stride * (extent > 1) for extent, stride in zip(operand.shape[:3], operand.strides, strict=False)]
    scalar = Scalar(struct.pack(f"2d{len(sizes)}q", problem.factor, dropout, *sizes))
    text = _source(problem.dtype, problem.head_dim, problem.value_dim or problem.head_dim)
    rows, keys = problem.batch * problem.heads * problem.q_len, problem.batch * problem.key_heads * problem.keys
    programs = []
    for taken, entries in zip(problem.passes(), ({"y": rows}, {"dq": rows, "dkv": keys}), strict=False):
        places = {operand.name: place for place, operand in enumerate(taken)}
        pointers = [Pointer(places.get(name)) for name in (*_TENSORS, "stats", "seed")]
        kernels = (
            Kernel(text, f"pretune_attention_{entry}", (*pointers, scalar), ceil_div(threads, _THREADS), _THREADS)
            for entry, threads in entries.items()
        )
        programs.append(ProgramSource(tuple(kernels)))
    return programs


@lru_cache(maxsize=64)
def _source(dtype: str, head_dim: int, value_dim: int) -> str:
    real = "double" if dtype == "f64" else "float"
    definitions = {"ELEMENT": dtype, "REAL": real, "SIZE": head_dim, "VALUE_SIZE": value_dim, "BLOCK": _THREADS}
    return assemble(__package__, "attention_loop", definitions, largest=0)
