"""`pretune.Producer`: what `pretune submit` does, for any Python program."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, TypedDict, Unpack, cast

from pretune import settings
from pretune.cache.misses import MAX_CALLS, count_newer
from pretune.jobs.fleet import open_fleet, plain_errors
from pretune.jobs.job import MAX_WORKSPACE_LIMIT, PRIORITIES, Priority
from pretune.producer import misses
from pretune.producer.batch import Batch
from pretune.producer.budget import Calls, submit_best_first
from pretune.producer.destinations import Destinations
from pretune.producer.options import amount, switch
from pretune.producer.stored import incomplete, workload_of
from pretune.producer.submit import Order, Submission, retry_failed
from pretune.schema.errors import BadInput
from pretune.schema.fields import choice, whole
from pretune.schema.problem import Problem, as_problem, parse_problems
from pretune.schema.record import EFFORTS, Effort
from pretune.schema.target import Target
from pretune.workloads import Workload, read_workloads
from pretune.workloads.ranges import to_tune

Submittable = Problem | Mapping[str, Any] | Workload | str | os.PathLike[str]


class SubmitOptions(TypedDict, total=False):
    """The options of `pretune submit`. None stands for the default."""

    target: str | Sequence[str] | None
    pool: str | Sequence[str] | None
    effort: Effort | None
    priority: Priority | None
    workspace_limit: int | None  # bytes
    retry_failed: bool | None
    wait_for_target: float | None  # seconds
    budget: float | None  # seconds of GPU time, for each target
    dry_run: bool | None
    force: bool | None


class UnknownOption(BadInput, TypeError):
    """A misspelt keyword, which Python itself would call a TypeError."""


def make_order(options: SubmitOptions, effort: Effort = "standard", priority: Priority = "normal") -> Order:
    if unknown := options.keys() - SubmitOptions.__optional_keys__:
        raise UnknownOption(f"unknown option {min(unknown)!r}; they are {', '.join(SubmitOptions.__annotations__)}")
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    limit, budget = given.get("workspace_limit"), given.get("budget")
    return Order(
        cast(Effort, choice("effort", given.get("effort", effort), EFFORTS)),
        None if limit is None else whole("workspace_limit", limit, 0, MAX_WORKSPACE_LIMIT),
        cast(Priority, choice("priority", given.get("priority", priority), PRIORITIES)),
        switch("retry_failed", given.get("retry_failed", False)),
        budget_s=None if budget is None else amount("budget", budget, "seconds"),
        dry_run=switch("dry_run", given.get("dry_run", False)),
        force=switch("force", given.get("force", False)),
    )


class Producer:
    """Queues work on the fleet at `url`, by default PRETUNE_URL. Its methods raise PretuneError, or BadInput."""

    def __init__(self, url: str | None = None) -> None:
        if not isinstance(url, str | None):
            raise BadInput(f"url: expected text, got {type(url).__name__}")
        self.fleet = open_fleet(settings.load(url))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.fleet.close()

    def submit(self, problems: Submittable | Iterable[Submittable], **options: Unpack[SubmitOptions]) -> Batch:
        """Queue what is neither tuned nor queued: problems or their fields, workloads, files or built-in names."""
        order, (calls, notes) = make_order(options), gather(problems)
        return self._to_each(options, lambda each: submit_best_first(self.fleet, each, calls, order), notes=notes)

    def submit_misses(
        self, min_calls: int = 1, gpu_hours: float | None = None, **options: Unpack[SubmitOptions]
    ) -> Batch:
        """Queue what runtimes missed, within each target's daily `gpu_hours`."""
        order = make_order(options) if gpu_hours is None else misses.with_budget(make_order(options), gpu_hours)
        notes, least = list[str](), math.ceil(amount("min_calls", min_calls, "calls", most=MAX_CALLS))

        def queue(target_id: str) -> Submission:
            if newer := count_newer(self.fleet.cache, target_id):
                notes.append(f"{target_id}: {newer} misses are newer than this release, and are kept for a later one")
            return misses.submit_misses(self.fleet, target_id, order, least)

        return self._to_each(options, queue, notes=notes)

    def submit_from(self, old_target: str, **options: Unpack[SubmitOptions]) -> Batch:
        """Queue a target's problems with their calls and efforts, by default for its GPU under other libraries."""
        old, order = Target.parse(str(old_target)), make_order(options, priority="bulk")
        with plain_errors():
            workload, efforts = workload_of(self.fleet.plans, old.id)
        calls, order = workload.calls, order if options.get("effort") else replace(order, efforts=efforts)
        return self._to_each(options, lambda each: submit_best_first(self.fleet, each, calls, order), successors_of=old)

    def complete(self, **options: Unpack[SubmitOptions]) -> Batch:
        """Queue every record that needs completing."""
        order = make_order(options, "quick", "bulk")

        def queue(target_id: str) -> Submission:
            calls = incomplete(self.fleet.plans, target_id, self.fleet.jobs(target_id).pytorch())
            return submit_best_first(self.fleet, target_id, calls, order)

        return self._to_each(options, queue)

    def retry_failed(self, **options: Unpack[SubmitOptions]) -> Batch:
        """Give every failed job three more tries, at its own effort."""
        order = make_order(options)
        if order.dry_run or order.budget_s is not None:
            raise BadInput("--budget and --dry-run need a workload to go with --retry-failed")
        return self._to_each(options, lambda target_id: retry_failed(self.fleet, target_id, order.priority))

    def _to_each(
        self,
        options: SubmitOptions,
        queue: Callable[[str], Submission],
        *,
        successors_of: Target | None = None,
        notes: Sequence[str] = (),
    ) -> Batch:
        destinations = Destinations.named(options.get("target"), options.get("pool"), successors_of)
        wait_s = amount("wait_for_target", options.get("wait_for_target") or 0, "seconds", most=math.inf)
        with plain_errors():
            target_ids = destinations.wait_for(self.fleet, wait_s)
            submissions = [queue(target_id) for target_id in target_ids]
            return Batch(self.fleet, submissions, [*notes, *destinations.remarks(self.fleet, target_ids)])


def gather(given: Submittable | Iterable[Submittable]) -> tuple[Calls, list[str]]:
    """The problems with their calls, and the notes of the workloads that had to be read."""
    calls: defaultdict[Problem, float] = defaultdict(int)
    notes: list[str] = []
    # A mapping is a problem's fields, or goes from problem to calls, as that of pretune.torch.problems() does.
    if isinstance(given, Mapping) and any(isinstance(key, Problem) for key in given):
        pairs: Any = given.items()
        return {as_problem(problem): amount("count", count, "calls") for problem, count in pairs}, notes
    listed: Any = given if isinstance(given, Iterable) and not isinstance(given, str | Mapping) else [given]
    for each in listed:
        if isinstance(each, str | os.PathLike):
            each = read_workloads([os.fspath(each)])
            notes += each.notes
        if isinstance(each, Workload):
            for problem, count in to_tune(each).calls.items():
                calls[problem] += count
        elif isinstance(each, Mapping):
            for problem in parse_problems(each):
                calls[problem] += amount("count", each.get("count", 1), "calls")
        else:
            calls[as_problem(each)] += 1
    return calls, notes
