"""Attention by plain loops, for the types and sizes that cuDNN refuses."""

from collections.abc import Iterable
from typing import Any

from pretune.backends.cuda.compiler import Compiler
from pretune.backends.interface import Code, Compiling, Executable, Library
from pretune.backends.passes import Passes
from pretune.backends.program import Pointer, ProgramSource, program_key
from pretune.backends.triton.source import Buffer, power_of_two, triton_kernel
from pretune.ops.attention.kernels.staging import broadcast_strides
from pretune.schema.attention import Attention
from pretune.schema.plan import AttentionLoopPlan, Plan
from pretune.schema.record import Policy
from pretune.schema.tensor import Operand, ceil_div

_ROLES = {"given": ("q", "k", "v", "mask", "seed"), "made": ("y", "stats", "dy")}
_WARPS = 8
_MOST_LISTED_FLOPS = 5e9  # a larger problem takes it too long for it to be tried beside cuDNN


class AttentionLoop(Library[Attention]):
    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler

    def heuristics(self, problem: Attention, policy: Policy) -> Iterable[Plan]:
        return [AttentionLoopPlan()]

    def listed(self, problem: Attention, workspace_limit: int) -> Iterable[Plan]:
        return [AttentionLoopPlan()] if problem.flops < _MOST_LISTED_FLOPS else []

    def precompile(self, problem: Attention, plan: AttentionLoopPlan) -> Compiling:
        return [future for source in sources(problem) for future in self._compiler.precompile(source)]

    def build(self, problem: Attention, plan: AttentionLoopPlan, code: Code) -> Executable:
        def built(number: int, source: ProgramSource) -> Executable:
            return self._compiler.build(program_key(problem, plan, number), lambda: source, code)

        return Passes(problem, [built(*each) for each in enumerate(sources(problem))])


def sources(problem: Attention) -> list[ProgramSource]:
    """For each pass."""
    sizes = problem.head_dim, problem.value_dim or problem.head_dim
    tile = 16 if problem.dtype == "f64" else 32
    chunk = max(16, min(2 * tile, power_of_two(max(sizes))))
    shared = {
        "sizes": (problem.heads, problem.key_heads, problem.q_len, problem.keys),
        "FORM": [*sizes, problem.factor, problem.dropout or 0.0, problem.causal],
        "TILE": tile,
        "CHUNK": chunk,
        "WIDE": True,
    }
    queries, keys = problem.heads * ceil_div(problem.q_len, tile), problem.key_heads * ceil_div(problem.keys, tile)
    launches = ([("", queries, sizes[1])], [("_dq", queries, sizes[0]), ("_dkv", keys, max(sizes))])
    programs = []
    for operands, entries in zip(problem.passes(), launches, strict=False):
        named = {each.name: _passed(place, each) for place, each in enumerate(operands)}
        given = shared | named | {role: tuple(map(named.get, names)) for role, names in _ROLES.items()}
        kernels = []
        for suffix, tiles, size in entries:
            given["CHUNKS"] = chunks = ceil_div(size, chunk)
            count = problem.batch * tiles * chunks
            kernels.append(triton_kernel(__package__, f"attention_loop{suffix}", count, _WARPS, given))
        programs.append(ProgramSource(tuple(kernels)))
    return programs


def _passed(place: int, operand: Operand) -> Any:
    buffer = Buffer(Pointer(place), operand.dtype, 1)
    return buffer if operand.name in ("stats", "seed") else (buffer, *broadcast_strides(operand))
