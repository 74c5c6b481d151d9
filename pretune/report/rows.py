"""A workload's problems as the rows of a table, or as lines of JSON."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec

from pretune.report.results import Result
from pretune.schema.problem import ALTERNATIVE, describe_problem, moved_bytes, problem_fields, problem_key
from pretune.workloads import Item

_FIGURES = (
    *("heuristic_us", "best_us", "speedup", "tflops", "heuristic_flushed_us"),
    *("baseline", "baseline_us", "served_us", "served_plan_id", "rate", "rate_unit", "held_back"),
)


class Row(msgspec.Struct, kw_only=True):
    key: str
    name: str
    label: str  # the name, made unique
    count: int
    per_step: float | None  # calls; None unless the steps of the whole workload are known
    calls: float  # its weight in every sum: `per_step`, or else `count`, or 0 for a fused alternative
    problem: dict[str, Any]
    description: str
    flops: int
    moved_bytes: int
    results: list[Result] = []  # one for each target


def rows_of(items: Sequence[Item]) -> list[Row]:
    steps_known = all(item.per_step is not None for item in items)
    descriptions = [describe_problem(item.problem) for item in items]
    labels = _labels([item.name for item in items], descriptions)
    return [
        Row(
            key=problem_key(item.problem),
            name=item.name,
            label=label,
            count=item.count,
            per_step=item.per_step if steps_known else None,
            calls=0 if item.name == ALTERNATIVE else (item.per_step or 0) if steps_known else item.count,
            problem=problem_fields(item.problem),
            description=description,
            flops=item.problem.flops,
            moved_bytes=moved_bytes(item.problem),
        )
        for item, description, label in zip(items, descriptions, labels, strict=True)
    ]


def item_json(item: Item, target_id: str | None) -> dict[str, Any]:
    named = {"problem": problem_fields(item.problem), "key": problem_key(item.problem), "name": item.name}
    return named | {"count": item.count, "per_step": item.per_step, "target": target_id}


def figures_json(result: Result) -> dict[str, Any]:
    """What is served, and the plan that ranks first."""
    best = next(iter(result.plans), None)
    line = {name: getattr(result, name) for name in _FIGURES}
    line |= {"best_flushed_us": best and best.flushed_us, "plan": best and best.plan, "plan_id": best and best.id}
    return line | {"workspace_bytes": best and best.workspace_bytes}


def _labels(names: Sequence[str], descriptions: Sequence[str]) -> list[str]:
    """Each row's name. Rows that share a name also get the words in which their descriptions differ."""
    by_name = defaultdict(list)
    for name, description in zip(names, descriptions, strict=True):
        by_name[name].append(set(description.split()))
    shared = {name: set.intersection(*words) if name else set() for name, words in by_name.items()}

    def titled(name: str, text: str) -> str:
        return ": ".join(filter(None, (name, text)))

    short = [
        titled(name, " ".join(word for word in description.split() if word not in shared[name]))
        for name, description in zip(names, descriptions, strict=True)
    ]
    uses = Counter(short)
    return [
        label if uses[label] == 1 else titled(name, description)
        for label, name, description in zip(short, names, descriptions, strict=True)
    ]
