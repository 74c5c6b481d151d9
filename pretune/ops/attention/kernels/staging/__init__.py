"""What cuDNN's attention reads from the workspace, where that lies, and the kernels that put it there.

A plan with a capacity is compiled once, so nothing that it is told may follow the lengths. Sequences are found through
tables of offsets. Where heads lie outside tokens, their stride does follow, and each counts as a sequence of its own.
"""

from typing import Any

from pretune.backends.kernels.source import blocks_for
from pretune.backends.program import THREADS, Pointer, ProgramSource
from pretune.backends.triton.source import Buffer, triton_kernel
from pretune.schema.attention import Attention
from pretune.schema.errors import PlanError
from pretune.schema.tensor import Operand, Shape, packed_strides, round_up

RAGGED = ("q", "k", "v", "y", "dq", "dk", "dv")  # as the kernel orders them; dy lies as y does
_TABLES = ("q_lengths", "kv_lengths", *(f"{name}_offsets" for name in RAGGED))
_PACK = 8  # elements of the mask that a thread writes


class Staging:
    def __init__(self, problem: Attention, capacity: tuple[int, int, int] | None) -> None:
        self.problem, self.ragged = problem, capacity is not None
        self.operands = {operand.name: operand for operand in problem.operands()}
        sizes, first = (problem.batch, problem.q_len, problem.keys), problem.heads_first
        batch, self.q_len, self.keys = capacity or sizes
        self.fold = 1 if not capacity or first == "none" else problem.heads if "q" in first else problem.key_heads
        self.sequences, self.heads = batch * self.fold, problem.heads // self.fold
        if capacity and any(map(int.__gt__, sizes, capacity)):
            raise PlanError("the problem is larger than the plan's capacity")
        if capacity and max(each.span + each.strides[0] * (batch > 1) for each in self.operands.values()) >= 2**31:
            raise PlanError("a tensor is too large for offsets of 32 bits")
        if problem.training and self.fold > problem.key_heads:
            raise PlanError("sequences that share keys would overwrite each other's gradients")
        self.staged = {each.name: each for each in self._staged()}
        self.starts, self.nbytes = {}, 0
        for name, each in self.staged.items():
            self.starts[name], self.nbytes = self.nbytes, self.nbytes + round_up(each.nbytes, 256)

    def as_described(self, name: str) -> Operand:
        """One of q, k, v, y and their gradients, as cuDNN is told of it."""
        operand = self.operands[name]
        if not self.ragged:
            return operand
        (_, heads, length, size), (_, head_stride, token_stride, _) = operand.shape, operand.strides
        heads, most = max(1, heads // self.fold), self.q_len if name[-1] in "qy" else self.keys
        head_stride = head_stride if heads > 1 else size
        token_stride = token_stride if length > 1 else heads * head_stride
        shape, strides = (self.sequences, heads, most, size), (most * token_stride, head_stride, token_stride, 1)
        return operand._replace(shape=shape, strides=strides)

    def before(self, operands: tuple[Operand, ...]) -> ProgramSource | None:
        """What precedes the pass that has these operands."""
        backward = any(each.name == "dy" for each in operands)
        mask, stats = (self.staged.get(name) for name in ("mask", "stats"))
        threads = max(self.sequences + 1, mask.size // _PACK if mask else 0, stats.size if stats and backward else 0)
        return self._program("attention_stage", operands, threads, backward) if self.staged else None

    def after(self, operands: tuple[Operand, ...]) -> ProgramSource | None:
        if "stats" not in self.staged or any(each.name == "dy" for each in operands):
            return None
        return self._program("attention_unstage", operands, self.operands["stats"].size, True)

    def _staged(self) -> list[Operand]:
        problem, axes, staged = self.problem, self.problem.mask_axes, []

        def add(name: str, dtype: str, *shape: int) -> None:
            staged.append(Operand(name, dtype, shape, packed_strides(shape)))

        for name in _TABLES if self.ragged else ():
            add(name, "f32", self.sequences + 1)  # as wide as its integers
        if problem.mask == "bool" or (problem.mask == "additive" and (self.ragged or self.keys % _PACK)):
            sequences = self.sequences if "b" in axes or ("h" in axes and self.fold > 1) else 1
            inner = (self.heads if "h" in axes else 1, self.q_len if "q" in axes else 1, round_up(self.keys, _PACK))
            add("mask", problem.dtype, sequences, *inner)
        if self.ragged and problem.training:
            add("stats", "f32", self.sequences, self.heads, self.q_len, 1)
        return staged

    def _program(self, entry: str, operands: tuple[Operand, ...], threads: int, with_stats: bool) -> ProgramSource:
        if threads >= 2**31:
            raise PlanError("the mask is too large to be staged")
        problem, mask, staged = self.problem, self.operands.get("mask"), self.staged
        users = {it.name: Buffer(Pointer(place), it.dtype, 1) for place, it in enumerate(operands) if it.name in staged}
        ours = {name: Buffer(Pointer(None, self.starts[name]), it.dtype) for name, it in staged.items()}
        tensors = (self.operands.get(name, self.operands["q"]) for name in RAGGED)
        given: dict[str, Any] = {name: getattr(problem, name) for name in ("batch", "q_len", "keys")} | {
            "fold": self.fold,
            "sequences": self.sequences,
            "heads": self.heads,
            "q_capacity": self.q_len,
            "stats": users.get("stats") if with_stats else None,
            "padded": ours.get("stats"),
            "LANES": THREADS,
            "PACK": _PACK,
            "WIDE": True,
        }
        if self.ragged:
            given["tables"] = ours["q_lengths"]._replace(dtype="i32")
            given["table_pitch"] = self.starts["kv_lengths"] // 4
            given["tensors"] = tuple((each.shape[1], *each.strides[:2]) for each in tensors)
        if mask and "mask" in staged:
            *outer, keys = staged["mask"].shape
            given |= {"mask": users["mask"], "bias": ours["mask"], "mask_strides": broadcast_strides(mask)}
            given["bias_shape"] = *outer, keys // _PACK
        return ProgramSource((triton_kernel(__package__, entry, blocks_for(threads), THREADS // 32, given),))


def broadcast_strides(operand: Operand) -> Shape:
    """Of batch, head and token."""
    return tuple(stride * (extent > 1) for extent, stride in zip(operand.shape[:3], operand.strides, strict=False))
