"""`pretune verify`: check stored plans again on this GPU."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Annotated, Any

import typer

from pretune import settings
from pretune.cache.library import Miss, PlanReader, open_library, open_store
from pretune.cache.signing import Keyring
from pretune.cache.stored import LaterRecord
from pretune.cli import options
from pretune.cli.common import print_json
from pretune.cli.devices import one_device, own_device
from pretune.cli.workload_options import takes_optional_workload
from pretune.jobs.fleet import open_fleet
from pretune.schema.errors import BadInput, PretuneError
from pretune.schema.plan import describe_plan, plan_id
from pretune.schema.problem import Problem, describe_problem, problem_fields, problem_key
from pretune.schema.record import Tuned
from pretune.schema.text import printable
from pretune.search.contract import Untunable
from pretune.settings import Settings
from pretune.worker.device.process import DeviceFault, SearchError
from pretune.worker.device.protocol import Recheck
from pretune.worker.device.supervisor import supervise
from pretune.worker.leased_device import LeasedDevice
from pretune.workloads import Workload

Signer = Callable[[str, str, bytes], bool]  # of a target's id, a key, and the bytes that were checked


@takes_optional_workload
def verify(
    workload: Workload | None,
    device: options.Device = "0",
    sign: Annotated[
        bool, typer.Option("--sign", help="Sign the records that pass, with PRETUNE_SIGNING_KEY_FILE.")
    ] = False,
    url: options.Url = None,
    as_json: options.Json = False,
) -> None:
    """Run this target's stored plans, or a workload's, against the reference. Only --sign changes what is stored."""
    config, name = settings.load(url), one_device(device)
    signer = _signer(config) if sign else None
    counts: Counter[str] = Counter()
    with ExitStack() as stack:
        fleet = stack.enter_context(open_fleet(config)) if config.url else None
        library = stack.enter_context(open_library(replace(config, trusted_keys=None) if sign else config))
        leased = stack.enter_context(own_device(name, fleet))
        for problem, row in verify_records(leased, library, workload.problems if workload else None, signer):
            counts[row["state"]] += 1
            if as_json:
                print_json(row)
            elif row["state"] not in ("passed", "absent"):
                _print_faults(describe_problem(problem) if problem else row["key"], row)
    target_id = leased.facts.target.id
    if counts.total() == counts["absent"]:
        raise PretuneError(f"nothing to verify: {target_id} has no records" + (" for this workload" * bool(workload)))
    if not as_json:
        states = ", ".join(f"{n} {state}" for state, n in ({"passed": 0} | counts).items())
        print(f"{target_id}: {states}" + f"; {counts['passed']} signed" * sign)
        if counts["failed"]:
            print("Bar a failed plan with `pretune ban`, or drop its record with `pretune forget` and tune it again.")
    if counts.keys() - {"passed", "absent"}:
        raise typer.Exit(1)


def _signer(config: Settings) -> Signer:
    if config.signing_key is None:
        raise BadInput("--sign needs PRETUNE_SIGNING_KEY_FILE")
    if config.snapshot and not config.url:
        raise BadInput("a snapshot is never changed: unset PRETUNE_SNAPSHOT, then import it, sign, and export")
    Keyring.to_write(config)  # a bad key is refused before any work

    def sign(target_id: str, key: str, checked: bytes) -> bool:
        with open_store(config) as store:
            return store.sign(target_id, key, checked)

    return sign


def verify_records(
    leased: LeasedDevice, library: PlanReader, problems: list[Problem] | None, sign: Signer | None = None
) -> Iterator[tuple[Problem | None, dict[str, Any]]]:
    """Each record's state is passed, failed, unchecked, or why there is none. With `sign`, passed is signed."""
    target_id = leased.facts.target.id
    named = {problem_key(problem): problem for problem in problems or ()}
    for key, stored in library.stored(
        target_id, library.keys(target_id) if problems is None else library.keys_of(target_id, problems)
    ):
        problem = named.get(key) if isinstance(stored, Miss) else stored.record.problem
        row: dict[str, Any] = {
            "key": key,
            "target": target_id,
            "problem": problem and problem_fields(problem),
            "plans": [],
        }
        if isinstance(stored, Miss):
            yield problem, row | {"state": stored.reason, "detail": stored.detail}
            continue
        tuned = library.with_attachments(stored.record)
        try:
            faults = _recheck(leased, tuned)
        except (Untunable, SearchError, DeviceFault) as error:
            yield problem, row | {"state": "unchecked", "detail": str(error)}
            continue
        plans = {plan_id(ranked.plan): describe_plan(ranked.plan) for ranked in tuned.record.plans}
        row["plans"] = [{"plan_id": name, "plan": words, "fault": faults[name]} for name, words in plans.items()]
        row |= {"state": "failed" if any(faults.values()) else "passed", "detail": ""}
        if sign and row["state"] == "passed":
            if not (obstacle := _unchecked_part(tuned)) and not sign(target_id, key, stored.data):
                obstacle = "it changed while it was being checked"
            if obstacle:
                row |= {"state": "unchecked", "detail": f"not signed, since {obstacle}"}
        yield problem, row


def _unchecked_part(tuned: Tuned) -> str | None:
    """A signature would vouch for it all the same."""
    if isinstance(tuned.record, LaterRecord):
        return "it has plans of a newer release"
    if tuned.record.attachments - tuned.attachments.keys():
        return "a plan's compiled form is missing; forget the record and tune it again"
    return None


def _recheck(leased: LeasedDevice, tuned: Tuned) -> dict[str, str | None]:
    answer = dict[str, str | None]
    return leased.when_free(lambda: supervise(leased.device, lambda barred: Recheck(tuned, barred), answer, {}))


def _print_faults(label: str, row: dict[str, Any]) -> None:
    print(printable(f"{row['state']}: {label}" + (": " + row["detail"].partition("\n")[0] if row["detail"] else "")))
    for plan in row["plans"]:
        if plan["fault"]:
            print(printable(f"  plan {plan['plan_id']}, {plan['plan']}: {plan['fault']}"), flush=True)
