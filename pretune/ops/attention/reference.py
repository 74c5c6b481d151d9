"""The reference of attention: whole rows of y and dq, and of dk and dv, in a few groups of heads, on the host."""

from collections.abc import Iterator
from functools import cached_property
from math import sqrt
from typing import Any

import numpy as np

from pretune.backends.profiler import Array, Launch, Profiler
from pretune.ops.attention.reference_math import HeadGroup, Pairs, along_keys, along_rows
from pretune.ops.reference import Expected, Finding, Pointers, Reference, centred
from pretune.schema.attention import Attention
from pretune.schema.dtypes import itemsize, numpy_dtype
from pretune.schema.tensor import Operand, Shape

Picks = dict[int, tuple[Array, Array]]  # rows and keys, by group of heads

_PAIRS = 1 << 20  # of a row and a key, along rows and again along keys
_LEAST_GROUPS, _MOST_GROUPS, _LEAST_PICKS, _MOST_DISPUTED = 3, 32, 24, 8
_BAND = 4  # the first tokens have larger values under a causal mask, so each band of tokens is this much longer
_BY_KEY = ("k", "v", "dk", "dv")


class AttentionReference(Reference[Attention]):
    def __init__(self, profiler: Profiler, problem: Attention) -> None:
        super().__init__(profiler, problem)
        self.unbounded = ("stats",) if "mask" in self.operands else ()
        self._heads = problem.heads // problem.key_heads
        self._rows, self._keys = np.arange(self._heads * problem.q_len), np.arange(problem.keys)
        self._inputs: dict[int, HeadGroup] = {}
        self._kept: dict[int, tuple[Array, Array]] = {}  # by dropout, in the picked rows and in the picked keys

    @property
    def cost(self) -> int:
        return self.problem.keys

    def random_values(self, operand: Operand, rng: np.random.Generator) -> Array | None:
        if operand.name in ("mask", "seed"):
            return rng.integers(2**62, size=1) if operand.name == "seed" else None
        spread = abs(self.problem.factor) * sqrt(self.problem.head_dim) / 1.5  # then scores are neither flat nor peaked
        return centred(rng) / (min(max(spread, 1e-2), 1e2) if operand.name == "q" else 1)

    def derive_inputs(self, pointers: Pointers) -> None:
        """A quarter of the keys are masked, and all those of the middle row, or else of the last sequence."""
        if mask := self.operands.get("mask"):
            shown, hidden = (np.ones(48), 0) if mask.dtype == "u8" else (centred(np.random.default_rng(0), 48), -np.inf)
            self._fill(pointers, mask, [*shown, *[hidden] * 16])
            if (axis := 2 if mask.shape[2] > 1 else 0 if mask.shape[0] > 1 else None) is not None:
                at = mask.shape[2] // 2 if axis else mask.shape[0] - 1
                self._fill(pointers, _cut(mask, axis, 1), [hidden], at * mask.strides[axis])

    def points(self) -> Array:
        """For judging a baseline. PyTorch's kernels do not agree on a row that is all masked, so none is among them."""
        group, (rows, _) = next(iter(self._picks.items()))
        index = np.broadcast_arrays(*self._index("y", group, rows[:_LEAST_PICKS]))
        return np.ravel_multi_index(tuple(each.ravel() for each in index), self.problem.result.shape)

    def expected(self, pointers: Pointers, points: Array) -> dict[str, Expected]:
        group, (rows, _) = next(iter(self._picks.items()))
        rows = rows[:_LEAST_PICKS]
        pairs = Pairs(self._bias(pointers, group, rows, self._keys), 1.0)
        values, tolerance = along_rows(self.problem, self._group(pointers, group), rows, pairs)["y"]
        unknown = np.isneginf(pairs.bias).all(axis=1, keepdims=True) | bool(self.problem.dropout)
        return {"y": Expected(values.ravel(), np.where(unknown, np.inf, tolerance).ravel())}

    @property
    def factors(self) -> tuple[Operand, ...]:
        return self.problem.sources[:3]

    def depends_on(self, name: str, element: Shape, index: tuple[Array, ...]) -> Array:
        """A masked key counts: its weight of zero is multiplied."""
        heads = index[1] if name == "q" else index[1] // self._heads
        depends: Array = (index[0] == element[0]) & (heads == element[1]) & ((name != "q") | (index[2] == element[2]))
        return depends

    def study(self, pointers: Pointers, launch: Launch) -> bool:
        """See which weights the plan drops: with equal scores and a diagonal for v, y holds some keys' weights."""
        if not self.problem.dropout:
            return False
        v, width = self.operands["v"], self.operands["v"].shape[3]
        self._fill(pointers, self.operands["q"], [0])
        if mask := self.operands.get("mask"):
            self._fill(pointers, mask, [mask.dtype == "u8"])
        seen: dict[int, tuple[list[Array], list[Array]]] = {group: ([], []) for group in self._picks}
        for start in range(0, len(self._keys), width):
            count = min(width, len(self._keys) - start)
            self._fill(pointers, v, [0])
            for group in seen:
                first = int(np.dot(divmod(group, self.problem.key_heads), v.strides[:2])) + start * v.strides[2]
                self._fill(pointers, v._replace(shape=(count,), strides=(v.strides[2] + 1,)), [64], first)
            launch()
            for group, (rows, keys) in self._picks.items():
                here = keys[(keys >= start) & (keys < start + count)] - start
                seen[group][0].append(self._take(pointers, "y", group, rows, np.arange(count)) != 0)
                seen[group][1].append(self._take(pointers, "y", group, self._rows, here) != 0)
        self._kept = {group: (np.hstack(by_row), np.hstack(by_key)) for group, (by_row, by_key) in seen.items()}
        return True

    def examine(self, pointers: Pointers, witness: Pointers | None) -> Iterator[Finding]:
        tolerances: dict[str, list[tuple[Array, Array]]] = {}
        for name, picked, expected, found in self._judged(pointers, self._picks):
            tolerances.setdefault(name, []).append((picked % self.operands[name].shape[2], expected.tolerance))
            yield name, Expected(*(part.ravel() for part in expected)), found.ravel()
        if self.problem.dropout:
            yield self._share_kept(self.problem.dropout)
        elif witness:
            tolerances = {name: each for name, each in tolerances.items() if name not in self.unbounded}
            for name, _, expected, found in self._judged(pointers, self._disputed(pointers, witness, tolerances)):
                yield name, Expected(*(part.ravel() for part in expected)), found.ravel()

    @cached_property
    def _picks(self) -> Picks:
        """Everything if the problem is small. Else the first and last of each kind, and some in each band of tokens."""
        rng, rows, keys = np.random.default_rng(0), len(self._rows), len(self._keys)

        def some(total: int, count: int, length: int) -> Array:
            if count >= total:
                return np.arange(total)
            early = np.unique(np.geomspace(1, length, _LEAST_PICKS // 2).astype(int)) - 1
            return np.unique([*early, length // 2, total - 1, *rng.integers(total, size=count)])

        total = self.problem.batch * self.problem.key_heads
        count = min(total, _MOST_GROUPS, max(_LEAST_GROUPS, _PAIRS // (rows * keys + (rows + keys) * 256)))
        groups = np.linspace(0, total - 1, count).astype(int).tolist()
        of_rows, of_keys = (max(_LEAST_PICKS, _PAIRS // count // other) for other in (keys, rows))
        return {group: (some(rows, of_rows, self.problem.q_len), some(keys, of_keys, keys)) for group in groups}

    def _judged(self, pointers: Pointers, picks: Picks) -> Iterator[tuple[str, Array, Expected, Array]]:
        for group, (rows, keys) in picks.items():
            inputs, kept = self._group(pointers, group), self._kept.get(group)
            by_row, by_key = (each / (1 - (self.problem.dropout or 0)) for each in kept) if kept else (1.0, 1.0)
            pairs = Pairs(self._bias(pointers, group, rows, self._keys), by_row)
            for name, expected in along_rows(self.problem, inputs, rows, pairs).items():
                found, wanted = self._take(pointers, name, group, rows), ~np.isnan(expected.values[:, 0])
                yield name, rows[wanted], Expected(*(part[wanted] for part in expected)), found[wanted]
            if self.problem.training:
                pairs = Pairs(self._bias(pointers, group, self._rows, keys), by_key)
                sums = (self._take(pointers, name, group, self._rows) for name in ("y", "stats"))
                for name, expected in along_keys(self.problem, inputs, keys, pairs, *sums).items():
                    yield name, keys, expected, self._take(pointers, name, group, keys)

    def _share_kept(self, dropout: float) -> Finding:
        tokens, seen = self._rows % self.problem.q_len, []
        for group, (by_row, _) in self._kept.items():
            seen.append(by_row[(self._keys <= tokens[self._picks[group][0], None]) | (not self.problem.causal)])
        kept = np.concatenate(seen)
        slack = 2.0**-8 + (6 * sqrt(dropout * (1 - dropout) * len(kept)) + 3) / len(kept)  # flash draws single bytes
        return "the share that dropout keeps", Expected(np.array([1 - dropout]), np.array([slack])), kept.mean()[None]

    def _disputed(self, pointers: Pointers, witness: Pointers, tolerances: dict[str, Any]) -> Picks:
        """Where the whole outputs are further from the witness's than rounding moved the picked ones of that band."""
        disputes: dict[int, tuple[set[int], set[int]]] = {}
        for name, judged in tolerances.items():
            output, (tokens, slack) = self.operands[name], (np.concatenate(part) for part in zip(*judged, strict=True))
            start = 0
            while start < output.shape[2]:
                end = min(output.shape[2], max(_BAND, start * _BAND))
                most = float(slack[(tokens >= start // _BAND) & (tokens < end)].max(initial=0))
                shift = start * output.strides[2]
                ours, theirs = (each[name] + shift * itemsize(output.dtype) for each in (pointers, witness))
                offsets = shift + self.profiler.suspects(ours, theirs, _cut(output, 2, end - start), most, 0)
                for offset in offsets[:: 1 + len(offsets) // _MOST_DISPUTED].tolist():
                    b, head, token = (offset // output.strides[axis] % output.shape[axis] for axis in range(3))
                    shared, own = (head, 0) if name in _BY_KEY else divmod(head, self._heads)
                    picked = disputes.setdefault(b * self.problem.key_heads + shared, ({0}, {0}))
                    picked[name in _BY_KEY].add(own * self.problem.q_len + token)
                start = end
        worst = sorted(disputes.items(), key=lambda item: -sum(map(len, item[1])))[:_MOST_DISPUTED]
        return {group: (np.array(sorted(rows)), np.array(sorted(keys))) for group, (rows, keys) in worst}

    def _group(self, pointers: Pointers, group: int) -> HeadGroup:
        if group not in self._inputs:
            q, k, v = (self._take(pointers, name, group, self._rows if name == "q" else self._keys) for name in "qkv")
            dy = self._take(pointers, "dy", group, self._rows) if self.problem.training else None
            self._inputs[group] = HeadGroup(q, k, v, dy)
        return self._inputs[group]

    def _bias(self, pointers: Pointers, group: int, rows: Array, keys: Array) -> Array:
        if "mask" not in self.operands:
            return np.where((keys > rows[:, None] % self.problem.q_len) & self.problem.causal, -np.inf, 0)
        values = self._take(pointers, "mask", group, rows, keys)
        return np.where(values, 0, -np.inf) if self.problem.mask == "bool" else values

    def _index(self, name: str, group: int, picked: Array, columns: Array | None = None) -> tuple[Any, ...]:
        (b, shared), shape = divmod(group, self.problem.key_heads), self.operands[name].shape
        own, token = np.divmod(picked[:, None], self.problem.q_len)
        place = (shared, picked[:, None]) if name in _BY_KEY else (shared * self._heads + own, token)
        return (b, *place, np.arange(shape[-1]) if columns is None else columns)[: len(shape)]

    def _take(self, pointers: Pointers, name: str, group: int, picked: Array, columns: Array | None = None) -> Array:
        """A row for each of the picked rows or keys."""
        operand = self.operands[name]
        axes = zip(self._index(name, group, picked, columns), operand.shape, operand.strides, strict=True)
        offsets: Any = sum(at * stride * (extent > 1) for at, extent, stride in axes)
        if not offsets.size:
            return np.zeros(offsets.shape)
        return self.profiler.gather(pointers[name], operand.dtype, offsets.ravel()).reshape(offsets.shape)

    def _fill(self, pointers: Pointers, operand: Operand, values: list[Any], first: int = 0) -> None:
        pointer = pointers[operand.name] + first * itemsize(operand.dtype)
        self.profiler.fill(pointer, operand, np.array(values).astype(numpy_dtype(operand.dtype)))


def _cut(operand: Operand, axis: int, extent: int) -> Operand:
    return operand._replace(shape=(*operand.shape[:axis], extent, *operand.shape[axis + 1 :]))


REFERENCE = AttentionReference
