"""The reference of cross entropy: sums over the classes in float64 on the device, and the rest on the host."""

from math import prod

import numpy as np
from msgspec.structs import replace

from pretune.backends.profiler import Array, Contraction
from pretune.backends.steps import at, counters
from pretune.ops import planner
from pretune.ops.reference import ROUNDOFF, Expected, Pointers, Reference, centred, rounded_to
from pretune.schema.cross_entropy import CrossEntropy
from pretune.schema.dtypes import numpy_dtype
from pretune.schema.operation import scalar_words
from pretune.schema.record import Policy
from pretune.schema.tensor import Operand, Shape

_SUMS = 64 * ROUNDOFF["f32"]
_IGNORED = CrossEntropy.scalars["ignore_index"]
_MANY = 64  # indices, so that not all are ignored


class CrossEntropyReference(Reference[CrossEntropy]):
    cost = 1 << 16  # a point takes several gathers

    def random_values(self, operand: Operand, rng: np.random.Generator) -> Array | None:
        return None

    def derive_inputs(self, pointers: Pointers) -> None:
        """PyTorch's backward pass works the statistics out for itself, so these must be the logits' own."""
        problem, rng = self.problem, np.random.default_rng(0)
        indices = problem.rows * problem.positions
        target = rng.integers(problem.classes, size=4096)
        target[:32], target[32:64] = 0, problem.classes - 1
        target[64 : 64 + 400 * (indices >= _MANY)] = _IGNORED
        self._fill(pointers, logits=2 * centred(rng) + 1, target=target, weight=rng.uniform(0.5, 1.5, 256))
        if problem.direction == "backward":
            forward = next(planner.defaults(self.profiler.backend, replace(problem, direction="forward"), Policy()))
            given = [*list(pointers.values())[:-1], *scalar_words(problem.scalars.values())]
            workspace = self.profiler.allocate(forward.executable.workspace_bytes + 1)
            try:
                forward.executable.launch(given, workspace, self.profiler.stream)
                self.profiler.synchronize()
            finally:
                self.profiler.free(workspace)
            self._fill(pointers, dloss=rng.uniform(0.5, 1.5, 256) * (min(indices, 4096) if "total" in pointers else 1))

    def _fill(self, pointers: Pointers, **values: Array) -> None:
        for operand in (self.operands[name] for name in values if name in self.operands):
            self.profiler.fill(pointers[operand.name], operand, values[operand.name].astype(numpy_dtype(operand.dtype)))

    @property
    def factors(self) -> tuple[Operand, ...]:
        return self.problem.sources[:1]

    def depends_on(self, name: str, element: Shape, index: tuple[Array, ...]) -> Array:
        is_reduced = self.problem.direction == "forward" and self.problem.reduction != "none"
        depends: Array = is_reduced | ((index[0] == element[0]) & (index[-1] == element[-1]))
        return depends

    def expected(self, pointers: Pointers, points: Array) -> dict[str, Expected]:
        problem, dtype = self.problem, self.problem.result.dtype
        target, own, others, total = self._shares(pointers)
        log_sum, counts = np.log(self._sums(pointers, exponential=True)), target != _IGNORED
        if problem.direction == "backward":
            row, klass, position = index = np.unravel_index(points, problem.result.shape)
            place = row * problem.positions + position
            dloss = self.read_whole(pointers, "dloss")[place if problem.reduction == "none" else 0]
            slope = dloss * counts[place] / (total if problem.reduction == "mean" else 1)
            gained = np.exp(self.read(pointers, "logits", index) - log_sum[place]) * (own[place] + others.sum())
            lost = own[place] * (klass == target[place]) + others[klass]
            return {
                "dlogits": rounded_to(
                    dtype, slope * (gained - lost), (_SUMS + ROUNDOFF[dtype]) * slope * (gained + lost)
                )
            }
        rows, positions = np.unravel_index(np.arange(len(target)), (problem.rows, problem.positions))
        loss = own * (log_sum - self.read(pointers, "logits", (rows, np.where(counts, target, 0), positions)))
        if problem.smoothing:
            loss += others.sum() * log_sum - problem.scalars["label_smoothing"] / problem.classes * self._sums(pointers)
        share = _SUMS + ROUNDOFF[problem.dtype] / 16  # a baseline with 16-bit log-probabilities is roughly right
        loss, error = loss * counts, share * (8 + np.abs(log_sum))
        if problem.reduction != "none":
            loss, error = (
                each.sum(keepdims=True) / (total if problem.reduction == "mean" else 1) for each in (loss, error)
            )
        return {"loss": rounded_to(dtype, loss[points], error[points])}

    def expected_whole(self, pointers: Pointers) -> dict[str, Expected]:
        """The maximum only keeps exponentials in range, so any will do that the next statistic agrees with."""
        if self.problem.direction == "backward":
            return {}
        _, own, others, total = self._shares(pointers)
        highest = self.read_whole(pointers, "stats")[: len(own)]
        stats = np.concatenate([highest, np.log(self._sums(pointers, exponential=True)) - highest, own + others.sum()])
        found = {"stats": stats, "total": np.array([total])}
        return {name: Expected(it, _SUMS * (8 + np.abs(it))) for name, it in found.items() if name in self.operands}

    def _shares(self, pointers: Pointers) -> tuple[Array, Array, Array, float]:
        """The indices, the weight that each gives to its own class, those that all give to each class, and a mean's
        divisor. An ignored index counts as class 0."""
        problem, target = self.problem, self.read_whole(pointers, "target").astype(int)
        weight = self.read_whole(pointers, "weight") if problem.weight else np.ones(problem.classes)
        own, smoothing = weight[np.maximum(target, 0)], problem.scalars["label_smoothing"] * problem.smoothing
        return target, (1 - smoothing) * own, smoothing / problem.classes * weight, own[target != _IGNORED].sum()

    def _sums(self, pointers: Pointers, *, exponential: bool = False) -> Array:
        """Over the classes: of the logits' exponentials, or else of the weighted logits."""
        problem, (row, position, klass) = self.problem, counters(range(3))
        factors = [at(self.operands["logits"], row, klass, position)]
        factors += [at(self.operands["weight"], klass)] if problem.weight and not exponential else []
        kept = (problem.rows, problem.positions)
        sums = Contraction(kept, (problem.classes,), tuple(factors), exponential)
        return self.profiler.contract(sums, pointers, np.arange(prod(kept)))[0]


REFERENCE = CrossEntropyReference
