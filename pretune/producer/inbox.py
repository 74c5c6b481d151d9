"""The inbox's messages: writing them, and turning them into jobs. Whoever may push one is not trusted."""

import reprlib
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from itertools import chain, starmap
from typing import Annotated, Any, NamedTuple

import msgspec
from redis import RedisError

from pretune.cache.reading import batches
from pretune.jobs.fleet import Fleet
from pretune.jobs.inbox import MAX_MESSAGE_BYTES, RawMessage, Verdict
from pretune.jobs.job import MAX_WORKSPACE_LIMIT, Failure, Priority
from pretune.jobs.pools import check_pool_name, pool_targets
from pretune.producer.destinations import Destinations
from pretune.producer.submit import Order, Submission, submit
from pretune.schema.errors import BadInput, PretuneError
from pretune.schema.problem import Problem, describe_problem, parse_problems, problem_fields, problem_key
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


def read_message(raw: RawMessage) -> Asked:
    """Raises BadInput."""
    if isinstance(raw, int):
        raise BadInput(f"a message has {raw} bytes; the limit is {MAX_MESSAGE_BYTES}")
    try:
        message = msgspec.msgpack.decode(raw, type=InboxMessage)
        problems = parse_problems(message.problem)
        targets = () if message.target is None else (Target.parse(message.target).id,)
        pools = () if message.pool is None else (check_pool_name(message.pool),)
    except Exception as error:  # of any kind, or this message would stand before the others for ever
        hint = " (send msgpack, not JSON)" if raw.lstrip().startswith(b"{") else ""
        raise BadInput(f"{error!s:.300}{hint}, in {reprlib.repr(raw)}") from error
    effort, priority = message.effort or "standard", message.priority or "normal"
    order = Order(effort, message.workspace_limit, priority, bool(message.retry_failed), trusted=False)
    return Asked(problems, Destinations(targets, pools), order)


def take_in(fleet: Fleet) -> int:
    """Queue the jobs that the inbox's first messages ask for, and say how many messages that was."""
    return fleet.inbox.take(lambda messages: _queue_messages(fleet, messages))


def _queue_messages(fleet: Fleet, messages: list[RawMessage]) -> list[Verdict]:
    find, parked = cache(lambda destinations: destinations.find(fleet)), set(fleet.inbox.parked())
    wanted: dict[tuple[str, Order], dict[int, list[Problem]]] = defaultdict(dict)  # by each message's place

    def judge(place: int, message: RawMessage) -> Verdict:
        try:
            problems, destinations, order = read_message(message)
        except BadInput as error:
            return Verdict("refused", str(error))
        target_ids, missing = find(destinations)
        for target_id in target_ids:
            wanted[target_id, order][place] = problems
        if missing is None:
            return Verdict("queued")
        if not destinations.pools or len(parked.union(destinations.pools)) > MAX_PARKED_POOLS:
            return Verdict("refused", missing)
        parked.update(destinations.pools)
        return Verdict("parked", destinations.pools[0])

    verdicts = list(starmap(judge, enumerate(messages)))
    for (target_id, order), asked in wanted.items():
        if _fault_in_submitting(fleet, target_id, chain(*asked.values()), order):
            for place, problems in asked.items():
                if fault := _fault_in_submitting(fleet, target_id, problems, order):
                    verdicts[place] = Verdict("refused", f"{fault}, for {describe_problem(problems[0])}")
    return verdicts


def _fault_in_submitting(fleet: Fleet, target_id: str, problems: Iterable[Problem], order: Order) -> str | None:
    """Only an outage or a full Redis is raised. Any other fault would come again, and hold up the messages behind."""
    try:
        submit(fleet, target_id, problems, order)
    except Exception as error:
        if isinstance(error, RedisError) and "WRONGTYPE" not in str(error):
            raise
        return f"{error!s:.300}"
    return None


def has_messages_for(fleet: Fleet, pool: str) -> bool:
    """Whether a worker of this pool should start for the inbox. A message that was not looked at may be for it."""
    messages, state, pools = fleet.inbox.peek(), fleet.inbox.state(), pool_targets(fleet.queue)

    def is_for_it(raw: RawMessage) -> bool:
        try:
            target_ids, names, _ = read_message(raw).destinations
        except BadInput:
            return False
        return not (target_ids or names) or pools.get(pool) in (*target_ids, *map(pools.get, names))

    return pool in state.parked or state.waiting > len(messages) or any(map(is_for_it, messages))


def post(fleet: Fleet, target_id: str, problems: Iterable[Problem], order: Order) -> Submission:
    """`submit` for a user who may write only to the inbox. The outcomes are those that a worker would find now."""
    if order.force:
        raise PretuneError("this Redis user may not force a retune; that takes the role `fleet`")
    submission, jobs = Submission(target_id, order), fleet.jobs(target_id)
    options = order.priority, order.workspace_limit, order.retry_failed
    pytorch = jobs.pytorch()
    for batch in batches(problems):
        wanted = [(problem_key(each), each) for each, _ in submission.add(fleet.plans, batch, pytorch)]
        for key, state in zip(dict(wanted), jobs.states(list(dict(wanted)), dict(wanted)), strict=True):
            if isinstance(state, Failure):
                submission.outcomes[key] = "queued" if order.retry_failed else "failed"
            else:
                submission.outcomes[key] = "waiting" if state else "queued"
        if wanted:
            messages = (
                InboxMessage(problem_fields(each), target_id, None, order.effort_of(key), *options)
                for key, each in wanted
            )
            submission.ticket = fleet.inbox.push([*map(msgspec.msgpack.encode, messages)])
    return submission
