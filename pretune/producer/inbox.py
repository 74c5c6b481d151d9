"""The inbox's messages: writing them, and turning them into jobs. Whoever may push one is not trusted."""

import reprlib
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import Annotated, Any, NamedTuple

import msgspec

from pretune.cache.reading import batches
from pretune.jobs.fleet import Fleet
from pretune.jobs.inbox import MAX_MESSAGE_BYTES, Letter, Reception
from pretune.jobs.job import MAX_WORKSPACE_LIMIT, Failure, Priority
from pretune.jobs.needs import needs_job
from pretune.jobs.pools import check_pool_name, pool_targets
from pretune.producer.destinations import Destinations
from pretune.producer.submit import Order, Submission, submit
from pretune.schema.errors import BadInput
from pretune.schema.problem import Problem, parse_problems, problem_fields, problem_key
from pretune.schema.record import Effort
from pretune.schema.target import Target

MAX_PARKED_POOLS = 100


class InboxMessage(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    problem: dict[str, Any]
    target: str | None = None
    pool: str | None = None
    effort: Effort | None = None
    priority: Priority | None = None
    workspace_limit: Annotated[int, msgspec.Meta(ge=0, le=MAX_WORKSPACE_LIMIT)] | None = None
    retry_failed: bool | None = None


class Asked(NamedTuple):
    problems: list[Problem]  # a range may take more than one
    destinations: Destinations
    order: Order


def read_message(letter: Letter) -> Asked:
    """Raises BadInput."""
    if isinstance(letter, int):
        raise BadInput(f"a message has {letter} bytes; the limit is {MAX_MESSAGE_BYTES}")
    try:
        message = msgspec.msgpack.decode(letter, type=InboxMessage)
        problems = parse_problems(message.problem)
        targets = () if message.target is None else (Target.parse(message.target).id,)
        pools = () if message.pool is None else (check_pool_name(message.pool),)
    except Exception as error:  # of any kind, or this message would stand before the others for ever
        hint = " (send msgpack, not JSON)" if letter.lstrip().startswith(b"{") else ""
        raise BadInput(f"{error!s:.300}{hint}, in {reprlib.repr(letter)}") from error
    effort, priority = message.effort or "standard", message.priority or "normal"
    order = Order(effort, message.workspace_limit, priority, bool(message.retry_failed), trusted=False)
    return Asked(problems, Destinations(targets, pools), order)


def take_in(fleet: Fleet) -> int:
    """Queue the jobs that the inbox's first messages ask for, and say how many messages that was."""
    return fleet.inbox.take(lambda letters: _deal_with(fleet, letters))


def _deal_with(fleet: Fleet, letters: list[Letter]) -> list[Reception]:
    find, parked = cache(lambda destinations: destinations.find(fleet)), set(fleet.inbox.parked())
    wanted: dict[tuple[str, Order], list[Problem]] = defaultdict(list)

    def judge(letter: Letter) -> Reception:
        try:
            problems, destinations, order = read_message(letter)
        except BadInput as error:
            return Reception("refused", str(error))
        target_ids, missing = find(destinations)
        for target_id in target_ids:
            wanted[target_id, order] += problems
        if missing is None:
            return Reception("queued")
        if not destinations.pools or len(parked.union(destinations.pools)) > MAX_PARKED_POOLS:
            return Reception("refused", missing)
        parked.update(destinations.pools)
        return Reception("parked", destinations.pools[0])

    verdicts = list(map(judge, letters))
    for (target_id, order), problems in wanted.items():
        submit(fleet, target_id, problems, order)
    return verdicts


def has_mail(fleet: Fleet, pool: str) -> bool:
    """Whether a worker of this pool should start for the inbox. A message that was not looked at may be for it."""
    letters, state, pools = fleet.inbox.peek(), fleet.inbox.state(), pool_targets(fleet.queue)

    def is_for_it(letter: Letter) -> bool:
        try:
            target_ids, names, _ = read_message(letter).destinations
        except BadInput:
            return False
        return not (target_ids or names) or pools.get(pool) in (*target_ids, *map(pools.get, names))

    return pool in state.parked or state.waiting > len(letters) or any(map(is_for_it, letters))


def post(fleet: Fleet, target_id: str, problems: Iterable[Problem], order: Order) -> Submission:
    """`submit` for a user who may write only to the inbox. The outcomes are those that a worker would find now."""
    submission, jobs = Submission(target_id, order.effort), fleet.jobs(target_id)
    options = target_id, None, order.effort, order.priority, order.workspace_limit, order.retry_failed
    pytorch = jobs.pytorch()
    for batch in batches(problems):
        keyed = {problem_key(problem): problem for problem in batch}
        wanted = [
            key
            for key, stored in fleet.plans.by_key(target_id, keyed)
            if needs_job(keyed[key], stored, order.effort, pytorch)
        ]
        submission.problems |= keyed
        submission.outcomes |= dict.fromkeys(keyed, "tuned")
        for key, state in zip(wanted, jobs.states(wanted), strict=True):
            if isinstance(state, Failure):
                submission.outcomes[key] = "queued" if order.retry_failed else "failed"
            else:
                submission.outcomes[key] = "waiting" if state else "queued"
        if wanted:
            messages = (InboxMessage(problem_fields(keyed[key]), *options) for key in wanted)
            submission.ticket = fleet.inbox.push([*map(msgspec.msgpack.encode, messages)])
    return submission
