"""`pretune explain`."""

from collections.abc import Iterator
from datetime import UTC, datetime

import msgspec

from pretune import settings
from pretune.cache.library import open_library
from pretune.cli.common import JsonOption, TargetOption, UrlOption, choose_target, note, print_json, printable
from pretune.cli.workload_options import takes_workload
from pretune.report.results import PlanResult, Result, add_job_states, result_of, target_info
from pretune.report.units import duration, size
from pretune.schema.conv import Conv
from pretune.schema.errors import PlanError
from pretune.schema.fusion import Fusion, can_fuse
from pretune.schema.plan import Plan, describe_plan
from pretune.schema.problem import Problem, describe_problem, problem_fields, problem_key
from pretune.schema.record import Evidence, Record
from pretune.schema.target import TargetInfo
from pretune.workloads import Item, Workload

_HEURISTICS_SHOWN = 3
_ROUTES = {"cudnn": "cuDNN", "epilogue_kernel": "epilogue kernel", "cutlass": "CUTLASS", "cublaslt": "cuBLASLt"}


@takes_workload
def explain(
    workload: Workload, target: TargetOption = None, url: UrlOption = None, as_json: JsonOption = False
) -> None:
    """Show each problem's ranked plans, rejections, fusion routes and distance to the roofline."""
    config, problems = settings.load(url), workload.problems
    with open_library(config) as library:
        info = target_info(library, choose_target(target, [known.id for known in library.targets()]))
        stored = library.get_many(info.target.id, problems)
    results = [result_of(problem, found, info.ceilings) for problem, found in zip(problems, stored, strict=True)]
    add_job_states(config.url, info.target.id, problems, results)
    if not as_json:
        print(f"target {info.target.id}" + (" (NumPy on the CPU, not a GPU)" if info.target.id == "cpu" else ""))
    heuristics = _Heuristics(info)
    for item, found, result in zip(workload.items, stored, results, strict=True):
        record = found if isinstance(found, Record) else None
        fusion = can_fuse(item.problem, info.target, record) if item.problem.fused else None
        instant = heuristics.of(item.problem)
        if as_json:
            about = {"problem": problem_fields(item.problem), "key": problem_key(item.problem), "name": item.name}
            where = {"count": item.count, "target": info.target.id, "hit": record is not None}
            listed = None if instant is None else [describe_plan(plan) for plan in instant]
            print_json(
                about | where | msgspec.structs.asdict(result) | {"fusion": fusion, "instant_heuristics": listed}
            )
        else:
            print("", *map(printable, _lines(item, result, fusion, instant)), sep="\n")


class _Heuristics:
    """cuDNN's instant choices for a target, where this machine has cuDNN. It says once why it has none."""

    def __init__(self, info: TargetInfo) -> None:
        self._info = info
        self._possible = info.device_properties is not None

    def of(self, problem: Problem) -> list[Plan] | None:
        if not (self._possible and isinstance(problem, Conv)):
            return None
        from pretune.backends.cudnn.deviceless import heuristics
        from pretune.backends.devices import NoGpu

        try:
            return heuristics(problem, self._info)
        except NoGpu as error:
            self._possible = False
            note(f"instant heuristics are not listed: {error}")
            return None
        except PlanError:
            return []


def _lines(item: Item, result: Result, fusion: Fusion | None, instant: list[Plan] | None) -> Iterator[str]:
    calls = f", {item.count:,} calls a step" if item.count > 1 else ""
    yield f"{item.name + ': ' if item.name else ''}{describe_problem(item.problem)}{calls}"
    sections = {
        "key": [problem_key(item.problem)],
        "result": _outcome(result),
        "roofline": _roofline(result),
        "plans": [line for rank, plan in enumerate(result.plans, 1) for line in _plan(rank, plan)],
        "heuristic": [result.heuristic] if result.heuristic else [],
        "search": _search(result.evidence) if result.evidence else [],
        "fusion": _fusion(fusion) if fusion else [],
        "instant": _instant(instant) if instant is not None else [],
    }
    for label, lines in sections.items():
        yield from (f"  {'' if place else label:<10} {line}" for place, line in enumerate(lines))


def _outcome(result: Result) -> list[str]:
    if result.best_us is None or result.heuristic_us is None:
        return ["not tuned" if result.status == "untuned" else result.status, *result.detail.splitlines()]
    against = f"{result.speedup:.2f}x the heuristic's {duration(result.heuristic_us)}"
    return [f"{duration(result.best_us)}, {against}, {result.tflops:.3g} TFLOP/s"]


def _roofline(result: Result) -> list[str]:
    if result.roofline is None:
        return ["no worker has measured this target's ceilings"] if result.plans else []
    floor = f"the floor is {duration(result.roofline.floor_us)}, bound by {result.roofline.bound}"
    if not (fraction := result.roofline.fraction):
        return [floor]
    cached = fraction > 1 and result.roofline.bound == "memory"
    return [f"at {fraction:.0%}: {floor}" + ("; data that stays in cache can pass it" if cached else "")]


def _plan(rank: int, plan: PlanResult) -> list[str]:
    facts = [duration(plan.time_us), f"{duration(plan.flushed_us)} with L2 flushed"]
    facts += [f"workspace {size(plan.workspace_bytes)}", *(trait.replace("_", " ") for trait in plan.traits)]
    return [f"{rank}. {plan.id}  {plan.plan}", f"   {', '.join(facts)}"]


def _search(evidence: Evidence) -> list[str]:
    day = datetime.fromtimestamp(evidence.tuned_at, UTC).date()
    rejected = sorted(evidence.rejected.items(), key=lambda reason: -reason[1])
    return [
        f"{evidence.tried:,} candidates in {evidence.seconds:.1f} s at {evidence.effort} effort "
        f"({day}, driver {evidence.driver}, pretune {evidence.tuner})",
        "rejected: " + (", ".join(f"{count:,} {reason}" for reason, count in rejected) or "none"),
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
