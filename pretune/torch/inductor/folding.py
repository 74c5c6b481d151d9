"""Fold batch norms into scratch copies of the weights, which last for one call.

Kept any longer they could go stale, since nothing tells of a write through `.data` or from a CUDA graph.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from torch import Tensor

from pretune.runtime import fold_norm
from pretune.runtime.choice import Choice
from pretune.runtime.executor import Executor
from pretune.schema.bounded import Recent
from pretune.schema.errors import PlanError
from pretune.torch.binding import OUT_OF_MEMORY, BoundProblem, address_of
from pretune.torch.internals import hidden_from_dynamo

_MOST_KERNELS = 64

Sources = Sequence[Tensor | None]  # w, bias, mean, variance, gamma and beta
Folded = tuple[Tensor, Tensor]  # w and bias


class Fold(NamedTuple):
    """A layer's, with a problem of that layer through which to launch it."""

    layer: fold_norm.Layer
    executor: Executor
    bound: BoundProblem
    new_w: Callable[[], Tensor] | None  # None if only the bias is converted
    new_bias: Callable[[], Tensor]


class Folder:
    """As a site it folds several lines' norms in one launch, which spares the host one for each. Those are the lines
    that were served when it was last called."""

    def __init__(self) -> None:
        self._kernels = Recent[tuple[fold_norm.Layer, ...], Choice](_MOST_KERNELS)
        self._served: dict[int, Fold] = {}

    @hidden_from_dynamo
    def __call__(self, *lines: Sources) -> tuple[dict[int, Folded], dict[int, Fold]]:
        """By each line's place: its weights, and where it says that it was served."""
        served, self._served = self._served.copy(), {}
        folded: list[Folded] = []
        with suppress(PlanError, *OUT_OF_MEMORY):  # each line then meets the error for itself
            folded = self.fold([*served.values()], [lines[place] for place in served]) if served else []
        return dict(zip(served, folded, strict=False)), self._served

    def fold(self, folds: Sequence[Fold], sources: Sequence[Sources]) -> list[Folded]:
        """Gives nothing if it cannot run here."""
        (_, executor, bound, *_), layers = folds[0], tuple([each.layer for each in folds])
        kernel = self._kernels.get(layers)
        kernel = kernel or self._kernels.add(layers, fold_norm.built(executor, bound.problem, layers))
        folded, pointers = [], []
        for fold, given in zip(folds, sources, strict=True):
            folded.append(made := (fold.new_w() if fold.new_w else given[0], fold.new_bias()))
            pointers += [0 if each is None else address_of(each) for each in (*given, *made)]
        is_aligned = not any(address % 16 for address in pointers[:: len(pointers) // len(layers)])
        return folded if is_aligned and bound.launch(kernel, pointers) else []
