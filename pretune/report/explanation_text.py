"""An explanation as lines of text."""

from collections.abc import Iterator
from datetime import UTC, datetime

from pretune.report.explanation import Explanation
from pretune.report.ranges import RangeResult
from pretune.report.reasons import baseline_name, rejections
from pretune.report.results import PlanResult, Result
from pretune.report.units import counted, duration, figure, size
from pretune.schema.fusion import Fusion
from pretune.schema.plan import Plan, describe_plan
from pretune.schema.problem import describe_problem, problem_key
from pretune.schema.record import Evidence
from pretune.workloads import Item

_HEURISTICS_SHOWN = 3
_ROUTES = {"cudnn": "cuDNN", "epilogue_kernel": "epilogue kernel", "cutlass": "CUTLASS", "cublaslt": "cuBLASLt"}


def explanation_lines(explanation: Explanation) -> Iterator[str]:
    item, _, result, fusion, instant = explanation
    yield f"{item.name + ': ' if item.name else ''}{describe_problem(item.problem)}{_calls(item)}"
    sections = {
        "key": [problem_key(item.problem)],
        "result": _outcome(result),
        "ranges": [_range(each) for each in result.ranges],
        "family": [each.family_key for each in result.ranges[:1] if each.family_key != problem_key(item.problem)],
        "baseline": [result.baseline_detail] if result.baseline else [],
        "roofline": _roofline(result),
        "plans": [line for rank, plan in enumerate(result.plans, 1) for line in _plan(rank, plan)],
        "heuristic": [result.heuristic] if result.heuristic else [],
        "search": _search(result.evidence) if result.evidence else [],
        "fusion": _fusion(fusion) if fusion else [],
        "instant": _instant(instant) if instant is not None else [],
    }
    for label, lines in sections.items():
        yield from (f"  {'' if place else label:<10} {line}" for place, line in enumerate(lines))


def _calls(item: Item) -> str:
    if item.per_step is None:
        return f", {item.count:,} calls" if item.count > 1 else ""
    return f", {figure(item.per_step)} calls per step" if item.per_step != 1 else ""


def _outcome(result: Result) -> list[str]:
    if result.baseline is None or result.served_us is None:
        return ["not tuned" if result.status == "untuned" else result.status, *result.detail.splitlines()]
    name, rate = baseline_name(result.baseline), f"{figure(result.rate or 0)} {result.rate_unit}"
    against = f"{result.speedup:.2f}x against {name} ({duration(result.baseline.time_us)})"
    lines = [f"{duration(result.served_us)}, {against if result.served else '1.00x: the baseline runs'}, {rate}"]
    if held := result.held_back:
        lines.append(f"with `{held.option}`: {duration(held.time_us)}, {held.speedup:.2f}x, by {held.plan}")
    return lines


def _range(found: RangeResult) -> str:
    plan = f"{found.speedup:.2f}x by {found.plan_id}  {found.plan}" if found.plan_id else "the baseline runs"
    return f"{found.sizes}: {plan}, timed at {counted(len(found.samples), 'size')}"


def _roofline(result: Result) -> list[str]:
    if result.roofline is None:
        return ["no worker has measured this target's ceilings"] if result.is_tuned else []
    floor = f"the floor is {duration(result.roofline.floor_us)}, bound by {result.roofline.bound}"
    if result.served_us is None:
        return [floor]
    fraction = result.roofline.floor_us / result.served_us
    cached = fraction > 1 and result.roofline.bound == "memory"
    return [f"at {fraction:.0%}: {floor}" + ("; data that stays in cache can pass it" if cached else "")]


def _plan(rank: int, plan: PlanResult) -> list[str]:
    facts = [duration(plan.time_us), f"{duration(plan.flushed_us)} with L2 flushed"]
    facts += [f"workspace {size(plan.workspace_bytes)}", *(trait.replace("_", " ") for trait in plan.traits)]
    return [f"{rank}. {plan.id}  {plan.plan}", f"   {', '.join(facts)}", f"   {plan.verdict}"]


def _search(evidence: Evidence) -> list[str]:
    day = datetime.fromtimestamp(evidence.tuned_at, UTC).date()
    return [
        f"{evidence.tried:,} candidates in {evidence.seconds:.1f} s at {evidence.effort} effort "
        f"({day}, driver {evidence.driver}, pretune {evidence.tuner})",
        f"rejected: {rejections(evidence.rejected)}",
    ]


def _fusion(fusion: Fusion) -> list[str]:
    verdicts = {route: getattr(fusion, route) for route in ("cudnn", "epilogue_kernel", "cutlass")}
    lines = [
        f"{_ROUTES[route]}: {'yes' if verdict else 'no'} ({'; '.join(verdict.reasons)})"
        for route, verdict in verdicts.items()
    ]
    return [*lines, f"won: {_ROUTES[fusion.winner]} ({fusion.how})"] if fusion.winner else lines


def _instant(plans: list[Plan]) -> list[str]:
    more = [f"and {len(plans) - _HEURISTICS_SHOWN} more"] if len(plans) > _HEURISTICS_SHOWN else []
    return [*map(describe_plan, plans[:_HEURISTICS_SHOWN]), *more] or ["cuDNN lists no plan for the problem as it is"]
