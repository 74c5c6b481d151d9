"""A workload, and the options with which it is read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pretune.schema.problem import Problem


@dataclass(frozen=True)
class ReadOptions:
    """What a source leaves open. None stands for the source's own default."""

    batch: int | None = None
    seq_len: int | None = None
    dtype: str | None = None
    training: bool = False
    layout: str | None = None
    tf32: bool | None = None
    steps: int | None = None  # how many steps a trace or log covers
    dim: Mapping[str, int] = field(default_factory=dict)  # an ONNX model's symbolic sizes
    assume: Mapping[str, Any] = field(default_factory=dict)  # problem fields that a format does not record
    skip_bad: bool = False


@dataclass(slots=True)
class Item:
    problem: Problem
    name: str = ""
    count: int = 1  # calls per step


@dataclass
class Workload:
    items: list[Item]  # distinct, in order of first appearance
    notes: list[str] = field(default_factory=list)  # what was assumed or skipped
    sources: tuple[str, ...] = ()

    @property
    def problems(self) -> list[Problem]:
        return [item.problem for item in self.items]
