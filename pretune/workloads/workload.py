"""A workload, and the options with which it is read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pretune.schema.problem import Problem, problem_fields

Sizes = tuple[int | range, ...]


@dataclass(frozen=True)
class ReadOptions:
    """What a source leaves open. None stands for the source's own default."""

    batch: int | Sizes | None = None
    seq_len: int | Sizes | None = None
    dtype: str | None = None
    training: bool = False
    layout: str | None = None
    tf32: bool | None = None
    steps: int | None = None  # how many steps a trace or log covers
    dim: Mapping[str, int] = field(default_factory=dict)  # an ONNX model's symbolic sizes
    assume: Mapping[str, Any] = field(default_factory=dict)  # problem fields that a format does not record
    skip_bad: bool = False
    tokens: Sizes | None = None  # one pass of a language model for each
    engine: str | None = None
    tensor_parallel: int | None = None


@dataclass(slots=True)
class Item:
    problem: Problem
    name: str = ""
    count: int = 1  # calls, over as long a time as the source covers; for a model or a trace with steps, one step
    per_step: float | None = None  # calls in one step of one process, or None where the steps are unknown

    def line(self) -> dict[str, Any]:
        """The fields that read back as this item."""
        line = problem_fields(self.problem) | ({"name": self.name} if self.name else {}) | {"count": self.count}
        if self.per_step is not None:
            line["per_step"] = int(self.per_step) if self.per_step % 1 == 0 else self.per_step
        return line


@dataclass
class Workload:
    items: list[Item]  # distinct, in order of first appearance
    notes: list[str] = field(default_factory=list)  # what was assumed or skipped
    sources: tuple[str, ...] = ()
    recorded: frozenset[Problem] = frozenset()  # seen in a run, which may well pose other sizes next time

    @property
    def problems(self) -> list[Problem]:
        return [item.problem for item in self.items]

    @property
    def calls(self) -> dict[Problem, float]:
        """In one step, if every item's steps are known."""
        steps_known = all(item.per_step is not None for item in self.items)
        return {item.problem: (item.per_step or 0) if steps_known else item.count for item in self.items}
