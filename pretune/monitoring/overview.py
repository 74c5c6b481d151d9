"""The state of the whole fleet, read from kept counts: the cost grows with targets, and not with records or jobs."""

import msgspec

from pretune.cache import misses, targets
from pretune.cache.reading import KnownTarget
from pretune.jobs.fleet import Fleet
from pretune.jobs.job import Failure, Spec
from pretune.jobs.pools import pool_targets
from pretune.jobs.store import Counts
from pretune.schema.problem import describe_problem
from pretune.schema.target import TargetInfo


class FailedJob(msgspec.Struct, frozen=True):
    key: str
    problem: str
    reason: str
    detail: str


class Setback(msgspec.Struct, frozen=True):
    """A job that a busy or failing device put back in line."""

    key: str
    problem: str
    detail: str


class TargetState(msgspec.Struct, frozen=True):
    known: KnownTarget
    jobs: Counts
    misses: int
    runtime: dict[str, int]  # hits, fallbacks and so on
    pools: list[str]
    mismatch: str | None  # why its runtimes' misses are not being served
    stale: bool


def overview(fleet: Fleet) -> list[TargetState]:
    """Every target that has workers or plans, or that runtimes have asked for."""
    known = {each.id: each for each in fleet.plans.targets()}
    live = fleet.live_targets()
    served = [each.info.target for each in known.values() if each.records or each.id in live]
    for target in targets.runtime_targets(fleet.cache):
        known.setdefault(target.id, KnownTarget(TargetInfo(target), 0))
    pools = pool_targets(fleet.queue)
    states = []
    for target_id, each in sorted(known.items()):
        missed = misses.count_misses(fleet.cache, target_id)
        near = targets.near_misses(each.info.target, served) if missed and target_id not in live else []
        mismatch = (
            f"runtimes miss on {target_id}, which has no worker. The fleet has plans or workers for"
            f" {' and '.join(near)}. Run workers with the runtimes' library versions."
        )
        states.append(
            TargetState(
                each,
                fleet.jobs(target_id).counts(),
                missed,
                misses.event_counts(fleet.cache, target_id),
                sorted(name for name, serves in pools.items() if serves == target_id),
                mismatch if near else None,
                target_id not in live,
            )
        )
    return states


def failed_jobs(fleet: Fleet, target_id: str, most: int) -> list[FailedJob]:
    """The newest first."""
    jobs = fleet.jobs(target_id)
    keys = jobs.keys("failed", most) if most else []
    return [
        FailedJob(key, _describe(key, spec), *state)
        for key, spec, state in zip(keys, jobs.specs(keys), jobs.states(keys), strict=True)
        if isinstance(state, Failure)
    ]


def setback(fleet: Fleet, target_id: str) -> Setback | None:
    jobs = fleet.jobs(target_id)
    if (latest := jobs.setback()) is None:
        return None
    key, why = latest
    return Setback(key, _describe(key, jobs.specs([key])[0]), why)


def _describe(key: str, spec: Spec | None) -> str:
    return describe_problem(spec.problem) if spec else f"job {key}"
