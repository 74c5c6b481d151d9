"""Tune one problem: list, screen, verify, final."""

import time
from collections.abc import Hashable, Iterator, Mapping
from itertools import islice
from statistics import median

from msgspec.structs import replace

from pretune import __version__
from pretune.backends.interface import Executable
from pretune.backends.profiler import Profiler
from pretune.ops import planner
from pretune.schema.errors import PlanError
from pretune.schema.plan import Plan, plan_id
from pretune.schema.problem import Problem
from pretune.schema.record import DEFAULT_WORKSPACE_LIMIT, EFFORTS, Evidence, Policy, Ranked, Record, Tuned
from pretune.schema.wire import attachment_digest
from pretune.search import selection
from pretune.search.baseline import BaselineRunner, library_runner, pytorch_runner
from pretune.search.contract import SearchOptions, Untunable, Watch
from pretune.search.explore import explore, queue_starts, screen_leader_in_parts
from pretune.search.final import race, rounds_within
from pretune.search.measure.arena import Arena
from pretune.search.screen import Candidate, Screen
from pretune.search.space import Space, engine_of
from pretune.search.verify import LAUNCHES, Verifier

_SEMIFINALISTS = 12
_FASTEST_KEPT = 4
_TRIES_PER_POLICY = 3
_SLOWEST_KEPT = 4.0  # times the best. A runtime whose policy needs a slower plan does as well with the heuristic's
_WORKSPACE_STEPS = (DEFAULT_WORKSPACE_LIMIT, 32 << 20, 0)


def tune(problem: Problem, profiler: Profiler, options: SearchOptions, watch: Watch) -> Tuned:
    """Raises Untunable, DeviceBusy or DeviceLost."""
    started = time.monotonic()
    profiler.require_quiet()
    with Arena(profiler, problem) as arena:
        screen = Screen(arena, options, watch)
        heuristic, pytorch = screen_candidates(screen, started)
        _semifinal(screen)
        screen.idle()
        verifier = Verifier(arena, lambda: witnesses(screen))
        finalists = _verify_finalists(screen, verifier, heuristic, pytorch)
        heuristic = heuristic or screen.timed[next(iter(finalists))]
        arena.lay_out(strict=False)
        library = library_runner(screen, heuristic, limited=options.workspace_limit is not None and not pytorch)
        if pytorch or library.candidate is not heuristic:
            (pytorch or library).check(screen, verifier)
        else:
            library.wrong = heuristic.plan not in finalists
        runners = {plan: screen.timed[plan] for plan in finalists}
        runners |= {each.plan: each for each in (heuristic, (pytorch or library).candidate)}
        turns = rounds_within(list(runners.values()), 0.5 * profiler.time_scale, 5, 11)
        rounds = race(screen, list(runners.values()), turns, flushed=True)
        medians = {plan: [round(median(times), 3) for times in taken] for plan, taken in rounds.items()}
        ranked = {
            plan: replace(verified, time_us=medians[plan][0], flushed_us=medians[plan][1])
            for plan, verified in finalists.items()
            if plan in screen.timed
        }
        baseline = next((each for each in (pytorch, library) if each and each.candidate.plan in rounds), None)
        if not ranked or heuristic.plan not in rounds or baseline is None:
            raise Untunable(f"no plan runs it reliably; the last to fail: {screen.last_rejection}")
    front = selection.rank([(entry, rounds[plan]) for plan, entry in ranked.items()], ranked.get(heuristic.plan))
    efforts = (options.effort, *([options.earlier.record.evidence.effort] if options.earlier else []))
    codes = [planner.pack_code(screen.timed[entry.plan].executable) for entry in front]
    evidence = Evidence(
        effort=max(efforts, key=EFFORTS.index),
        tried=screen.tried,
        rejected=dict(screen.rejected),
        seconds=round(time.monotonic() - started, 3),
        workspace_limit=screen.workspace_limit,
        driver=profiler.backend.driver,
        tuner=__version__,
        tuned_at=int(time.time()),
        memory_bytes=profiler.backend.memory_bytes,
    )
    record = Record(
        problem=problem,
        target=profiler.backend.target.id,
        heuristic=heuristic.plan,
        heuristic_us=medians[heuristic.plan][0],
        heuristic_flushed_us=medians[heuristic.plan][1],
        plans=tuple(
            replace(entry, attachment=attachment_digest(code) if code else None)
            for entry, code in zip(front, codes, strict=True)
        ),
        evidence=evidence,
        heuristic_compiled=heuristic.executable.library_compiled,
        baseline=baseline.measured(
            rounds[baseline.candidate.plan], rounds[front[0].plan], heuristic.executable.library_compiled
        ),
    )
    return Tuned(record, {attachment_digest(code): code for code in codes if code})


def recheck(
    tuned: Tuned, profiler: Profiler, watch: Watch, barred: Mapping[str, str] | None = None
) -> dict[str, str | None]:
    """Build each stored plan as a runtime would and verify it again. For each plan id: why it fails, or None."""
    problem, failures = tuned.record.problem, dict[str, str | None]()
    options = SearchOptions(workspace_limit=tuned.record.evidence.workspace_limit, barred=dict(barred or {}))
    with Arena(profiler, problem) as arena:
        screen = Screen(arena, options, watch)
        for plan in Space(profiler.backend, screen.workspace_limit).listed(problem)[:8]:
            screen.offer(plan)  # witnesses
        screen.time_backlog(0)
        verifier = Verifier(arena, lambda: witnesses(screen))
        for entry in tuned.record.plans:
            name = plan_id(entry.plan)
            failures[name] = options.barred.get(name)
            if failures[name]:
                continue
            verifier.witness_for(engine_of(entry.plan))
            before = screen.rejected.total()
            with screen.attempt(entry.plan, LAUNCHES):
                code = planner.unpack_code(tuned.attachments.get(entry.attachment or ""))
                built = planner.build(profiler.backend, problem, entry.plan, code)
                verdict = verifier.verify(engine_of(entry.plan), built, may_spread=not entry.is_faithful)
                if verdict.repeatable < entry.deterministic or verdict.capturable < entry.capturable:
                    raise PlanError("no longer deterministic or capturable, as its record says it is")
            failures[name] = screen.last_rejection if screen.rejected.total() > before else None
    return failures


def screen_candidates(screen: Screen, started: float) -> tuple[Candidate | None, BaselineRunner | None]:
    """Screen the candidates. Returns the plan of a miss, and PyTorch's call."""
    backend, options = screen.arena.profiler.backend, screen.options
    space = Space(backend, first_limit := screen.workspace_limit)
    required = queue_starts(screen, space, options.effort)  # they compile while the baseline's plans are built
    earlier = [ranked.plan for ranked in options.earlier.record.plans] if options.earlier else []
    for plan in earlier:
        screen.queue(plan)
    listed = time.monotonic()
    heuristic, pytorch = time_heuristic(screen), pytorch_runner(screen, screen.arena)
    excused_s = time.monotonic() - listed
    if options.workspace_limit is None and pytorch:
        screen.workspace_limit = max(screen.workspace_limit, pytorch.memory_bytes)
    if screen.workspace_limit > first_limit:
        required += queue_starts(screen, space := Space(backend, screen.workspace_limit), options.effort)
    baseline = pytorch.candidate if pytorch else heuristic
    baseline_s = baseline.time_us / 1e6 if baseline else 0
    explore(screen, space, earlier, required, options.effort, started, excused_s, baseline_s)
    screen_leader_in_parts(screen, _default_limit(screen, heuristic, pytorch))
    return heuristic, pytorch


def time_heuristic(screen: Screen) -> Candidate | None:
    """Time what a `Runtime` would run on a miss. Where the user set no limit, the search's grows to hold it."""
    arena = screen.arena
    screen.idle()
    defaults = planner.defaults(arena.profiler.backend, arena.problem, Policy(screen.options.workspace_limit))
    for plan, built in islice(defaults, 16):
        limit, screen.workspace_limit = screen.workspace_limit, max(screen.workspace_limit, built.workspace_bytes)
        screen.offer_built(plan, built)
        if plan in screen.timed:
            return screen.timed[plan]
        screen.workspace_limit = limit
        screen.idle()
    return None


def _semifinal(screen: Screen) -> None:
    """Of hundreds timed three times, the first few are partly the luckiest. Reorder them by a better measure."""
    leaders = screen.leaders()
    runners = [runner for runner in leaders[:_SEMIFINALISTS] if runner.time_us < 1.2 * leaders[0].time_us]
    if len(runners) > _FASTEST_KEPT:
        rounds = race(
            screen, runners, rounds_within(runners, 0.2 * screen.arena.profiler.time_scale, 2, 5), flushed=True
        )
        places = sorted(runner.time_us for runner in runners)
        for plan, time_us in zip(sorted(rounds, key=lambda plan: selection.score(rounds[plan])), places, strict=False):
            screen.timed[plan].time_us = time_us


def _verify_finalists(
    screen: Screen, verifier: Verifier, heuristic: Candidate | None, pytorch: BaselineRunner | None
) -> dict[Plan, Ranked]:
    """Verify the fastest few, the heuristic's plan, and the fastest for each policy that those do not serve."""
    verified: dict[Plan, Ranked] = {}

    def verify(candidate: Candidate) -> Ranked | None:
        plan, executable = candidate.plan, candidate.executable
        if plan not in verified and plan in screen.timed:
            verifier.witness_for(engine_of(plan))
            with screen.attempt(plan, LAUNCHES):
                verdict = verifier.verify(engine_of(plan), executable, may_spread=candidate is heuristic)
                traits = executable.traits()
                verified[plan] = Ranked(
                    plan,
                    candidate.time_us,
                    candidate.time_us,
                    executable.workspace_bytes,
                    deterministic=traits.deterministic and verdict.repeatable,
                    capturable=verdict.capturable,
                    full_precision=traits.full_precision,
                    compiled=executable.compiled,
                    contained=verdict.contained,
                )
        return verified.get(plan)

    leaders = screen.leaders()
    for candidate in leaders:
        if len(verified) == _FASTEST_KEPT or (
            verified and candidate.time_us > 1.2 * next(iter(verified.values())).time_us
        ):
            break
        verify(candidate)
    if not verified:
        raise Untunable(f"no plan runs it; the last to fail: {screen.last_rejection}")
    slowest_us = max(_SLOWEST_KEPT * next(iter(verified.values())).time_us, heuristic.time_us if heuristic else 0)
    if heuristic:
        verify(heuristic)
    for policy in _policies(_default_limit(screen, heuristic, pytorch)):
        fitting = (c for c in leaders if c.time_us < slowest_us and planner.meets(c.executable, policy))
        for candidate in islice(fitting, _TRIES_PER_POLICY):
            if (entry := verify(candidate)) and entry.is_faithful and policy.admits(entry):
                break
    return verified


def _default_limit(screen: Screen, heuristic: Candidate | None, pytorch: BaselineRunner | None) -> int:
    baseline_bytes = pytorch.memory_bytes if pytorch else heuristic.executable.workspace_bytes if heuristic else 0
    return max(screen.served_limit, baseline_bytes)


def _policies(default_limit: int) -> Iterator[Policy]:
    for limit in dict.fromkeys((default_limit, *_WORKSPACE_STEPS)):
        yield Policy(limit)
        yield Policy(limit, deterministic=True, capturable=True)
    for demand in ("deterministic", "capturable"):
        yield Policy(default_limit, **{demand: True})


def witnesses(screen: Screen) -> Iterator[tuple[Hashable, Executable]]:
    """Possible witnesses, the fastest first, each announced before it runs."""
    for candidate in screen.leaders():
        screen.announce(candidate.plan)
        yield engine_of(candidate.plan), candidate.executable
