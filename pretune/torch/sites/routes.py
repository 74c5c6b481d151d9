"""What is done with the calls of one signature, and whether the cache has something better for them than PyTorch."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from math import inf
from typing import Any

from pretune.runtime.executor import Executor
from pretune.schema.errors import BadInput
from pretune.schema.plan import Composite
from pretune.schema.problem import Problem
from pretune.schema.ranges import RangedRecord
from pretune.schema.record import Policy, Ranked, Record
from pretune.schema.serving import (
    admitted,
    baseline_of,
    holds_when_flushed,
    is_no_worse,
    is_worth_serving,
    unfused_baseline,
)
from pretune.torch.binding import BoundProblem
from pretune.torch.operators import ADAPTERS, AtenCall

_USUAL_BUILD_US = 1e6  # PyTorch's, where it compiles and a record does not say
_RANGE_BUILD_US = 500.0  # the host's time for building a range's plan at one size
# What an override, or a plan of several steps, adds to a call's host time, and the share of that which any other plan
# takes off at a layer. Both count the less the longer the GPU works, and not at all from the last on.
_TOLL_US, _SPARED_SHARE, _HIDDEN_US = 20.0, 0.15, 200.0


class Route:
    """It is posed and resolved on any thread, and checked on one that holds the call's tensors, in either order."""

    def __init__(self, call: AtenCall | None, index: int) -> None:
        """`call` is None for calls that PyTorch always makes."""
        self._call, self.index = call, index
        self.bound: list[BoundProblem] = []
        self.serving = self.pending = self.wants_check = False
        self.on_call: Callable[[], None] | None = None  # a recording's counter
        self.dispatch: Any = None  # attention's
        self.calls = self.served = 0  # not locked: a lost count harms nothing
        self.build_at = inf  # the number of calls at which a plan that was not worth building yet is
        self.layers_build_at = inf  # the same for a layer, which is also served by plans that only tie on the GPU
        self.takes_ties = False
        # For a call: what its plans save the GPU, the same with the host's time counted in, and an override's cost.
        self.saved_us, self.gain_us, self.toll_us = 0.0, 0.0, _TOLL_US
        self.spared_build_us = 0.0  # what PyTorch would spend compiling, once
        self._reported = (0, 0)
        self._posed = self._checked = False

    @property
    def missed(self) -> bool:
        return any(each.missed for each in self.bound)

    @property
    def problems(self) -> list[Problem]:
        """Those whose records it needs."""
        return [each.problem for each in self.bound] + [each.unfused.problem for each in self.bound if each.unfused]

    @property
    def is_planned(self) -> bool:
        return self.serving or self.wants_check

    @property
    def must_stay(self) -> bool:
        return self.serving and any(each.must_stay for each in self.bound)

    def count(self) -> None:
        self.calls += 1
        if self.on_call:
            self.on_call()

    def take_unreported(self) -> tuple[int, int]:
        before, self._reported = self._reported, (self.calls, self.served)
        return self._reported[0] - before[0], self._reported[1] - before[1]

    def pose(self, workspace_limit: int | None) -> None:
        if self._call and not self._posed:
            switches, self._posed = self._call.switches, True
            # Were a capture to refuse a fused plan, Inductor's kernel would first run, and time itself, inside it.
            policy = Policy(workspace_limit, switches.deterministic, capturable=self._call.pointwise is not None)
            with suppress(BadInput, IndexError):
                self.bound = [BoundProblem(posed, self._call.arguments, policy) for posed in self._call.posed()]

    def check(self, arguments: Sequence[Any], named: dict[str, Any]) -> None:
        """Ask PyTorch what only real tensors tell."""
        if self._call and self.bound:
            adapter, matches = ADAPTERS[self._call.name], False
            with suppress(RuntimeError):  # it refuses the call, and will say so
                matches = adapter.matches_pytorch(*arguments, **named)
            self.bound = self.bound if matches else []
        self._checked = True
        self._decide()

    def resolve(self, executor: Executor, device: str, timeout_s: float | None = None, *, frugal: bool = False) -> None:
        """Look the problems up, and build their plans if one of them has beaten PyTorch's own call. If `frugal`, a size
        in a range, which may never come again, waits until its calls have forgone as much time as its build takes."""
        bound, better, baseline_us, spared_us = self.bound, False, 0.0, 0.0
        has_steps, level = False, 0
        offers: dict[BoundProblem, list[Ranked]] = {}
        for each, found in zip(bound, executor.fetch([each.problem for each in bound], timeout_s), strict=True):
            if not isinstance(found, Record):
                each.missed, each.in_range = executor.is_worth_tuning(found), False
                continue
            baseline = baseline_of(found)
            if each.unfused:
                (plain,) = executor.fetch([each.unfused.problem], timeout_s)
                if not isinstance(plain, Record):
                    each.missed = executor.is_worth_tuning(plain)
                    continue
                baseline = unfused_baseline(plain, each.unfused.spared_us, each.policy)
            baseline_us += baseline.time_us
            plans = admitted(found, each.policy) if baseline.source == "pytorch" else []
            each.missed = baseline.source != "pytorch" or any(ranked.is_unchecked for ranked in found.plans)
            each.in_range = isinstance(found, RangedRecord) and baseline.source == "pytorch"
            if plans and (baseline.wrong or is_no_worse(plans[0], baseline)):
                offers[each] = [ranked for ranked in plans if baseline.wrong or is_no_worse(ranked, baseline)]
                each.baseline_us, each.saved_us = baseline.time_us, baseline.time_us - plans[0].time_us
                each.must_stay |= baseline.wrong
                spared_us += (baseline.build_us or _USUAL_BUILD_US) * baseline.compiled
                better |= is_worth_serving(plans[0], baseline)
                has_steps |= isinstance(plans[0].plan, Composite)
                level += holds_when_flushed(plans[0], baseline)
        self.toll_us = _TOLL_US * max(0.0, 1 - baseline_us / _HIDDEN_US)
        self.gain_us = sum(each.saved_us for each in offers) + self.toll_us * (-1 if has_steps else _SPARED_SHARE)
        ties = level == len(bound) and self.toll_us > 0 < self.gain_us
        due = 0.0
        if frugal and not spared_us and all(each.in_range and not each.must_stay for each in offers):
            build_us = 0.0 if self._call and ADAPTERS[self._call.name].plans_each_size else _RANGE_BUILD_US
            due = build_us / self.gain_us - 1 if self.gain_us > 0 else inf
        builds = (better or (ties and self.takes_ties)) and self.calls >= due
        self.build_at = due if better and not builds else inf
        self.layers_build_at = due if (better or ties) and not builds else inf
        self.spared_build_us = spared_us
        # Once a call is served, an equal plan for its other gradient is cheaper than a second trip through PyTorch.
        for each, acceptable in offers.items() if builds else ():
            each.serve_with(executor, acceptable, device, self.index)
        self._decide()

    def _decide(self) -> None:
        planned = any(each.choice for each in self.bound)
        self.saved_us = sum(each.saved_us for each in self.bound if each.choice)
        self.wants_check = planned and not self._checked
        self.serving = planned and self._checked
