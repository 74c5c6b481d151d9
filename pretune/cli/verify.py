"""`pretune verify`: check stored plans again on this GPU."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import typer

from pretune import settings
from pretune.cache.library import Miss, PlanReader, open_library
from pretune.cli.common import JsonOption, UrlOption, print_json, printable
from pretune.cli.fleet_options import DeviceOption, one_device
from pretune.cli.own_device import own_device
from pretune.cli.workload_options import takes_optional_workload
from pretune.jobs.fleet import open_fleet
from pretune.schema.errors import PretuneError
from pretune.schema.plan import describe_plan, plan_id
from pretune.schema.problem import Problem, describe_problem, problem_fields, problem_key
from pretune.schema.record import Tuned
from pretune.search.contract import Untunable
from pretune.worker.device.process import DeviceFault, SearchError
from pretune.worker.device.protocol import Recheck
from pretune.worker.device.supervisor import supervise
from pretune.worker.leased_device import LeasedDevice
from pretune.workloads import Workload


@takes_optional_workload
def verify(
    workload: Workload | None, device: DeviceOption = "0", url: UrlOption = None, as_json: JsonOption = False
) -> None:
    """Run this target's stored plans, or a workload's, against the reference. Nothing stored is changed."""
    config, name = settings.load(url), one_device(device)
    counts: Counter[str] = Counter()
    with ExitStack() as stack:
        fleet = stack.enter_context(open_fleet(config)) if config.url else None
        library = stack.enter_context(open_library(config))
        leased = stack.enter_context(own_device(name, fleet))
        for problem, row in verify_records(leased, library, workload.problems if workload else None):
            counts[row["state"]] += 1
            if as_json:
                print_json(row)
            elif row["state"] not in ("passed", "absent"):
                _print_faults(describe_problem(problem) if problem else row["key"], row)
    target_id = leased.facts.target.id
    if counts.total() == counts["absent"]:
        raise PretuneError(f"nothing to verify: {target_id} has no records" + (" for this workload" * bool(workload)))
    if not as_json:
        print(f"{target_id}: " + ", ".join(f"{n} {state}" for state, n in ({"passed": 0} | counts).items()))
        if counts["failed"]:
            print("Bar a failed plan with `pretune ban`, or drop its record with `pretune forget` and tune it again.")
    if counts.keys() - {"passed", "absent"}:
        raise typer.Exit(1)


def verify_records(
    leased: LeasedDevice, library: PlanReader, problems: list[Problem] | None
) -> Iterator[tuple[Problem | None, dict[str, Any]]]:
    """Each record's state is passed, failed, unchecked, or the reason why there is none."""
    target_id = leased.facts.target.id
    named = {problem_key(problem): problem for problem in problems or ()}
    for key, record in library.by_key(target_id, library.keys(target_id) if problems is None else named):
        problem = named.get(key) if isinstance(record, Miss) else record.problem
        row: dict[str, Any] = {
            "key": key,
            "target": target_id,
            "problem": problem and problem_fields(problem),
            "plans": [],
        }
        if isinstance(record, Miss):
            yield problem, row | {"state": record.reason, "detail": record.detail}
            continue
        try:
            faults = _recheck(leased, library.with_attachments(record))
        except (Untunable, SearchError, DeviceFault) as error:
            yield problem, row | {"state": "unchecked", "detail": str(error)}
            continue
        plans = {plan_id(ranked.plan): describe_plan(ranked.plan) for ranked in record.plans}
        row["plans"] = [{"plan_id": name, "plan": words, "fault": faults[name]} for name, words in plans.items()]
        yield problem, row | {"state": "failed" if any(faults.values()) else "passed", "detail": ""}


def _recheck(leased: LeasedDevice, tuned: Tuned) -> dict[str, str | None]:
    answer = dict[str, str | None]
    return leased.when_free(lambda: supervise(leased.device, lambda barred: Recheck(tuned, barred), answer, {}))


def _print_faults(label: str, row: dict[str, Any]) -> None:
    print(printable(f"{row['state']}: {label}" + (": " + row["detail"].partition("\n")[0] if row["detail"] else "")))
    for plan in row["plans"]:
        if plan["fault"]:
            print(printable(f"  plan {plan['plan_id']}, {plan['plan']}: {plan['fault']}"), flush=True)
