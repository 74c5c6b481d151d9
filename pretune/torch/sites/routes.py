"""What is done with the calls of one signature, and whether the cache has something better for them than PyTorch."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from math import inf
from typing import Any

from msgspec.structs import replace

from pretune.runtime.executor import Executor
from pretune.schema.errors import BadInput
from pretune.schema.plan import CublasLtPlan, CudnnPlan, KernelPlan
from pretune.schema.problem import Problem
from pretune.schema.ranges import RangedRecord
from pretune.schema.record import Policy, Ranked, Record
from pretune.schema.serving import (
    admitted,
    baseline_of,
    is_no_worse,
    is_worth_serving,
    unfused_baseline,
)
from pretune.torch.binding import BoundProblem
from pretune.torch.operators import ADAPTERS, AtenCall

_USUAL_BUILD_US = 1e6  # PyTorch's, where it compiles and a record does not say
_LONG_RUN_CALLS = 100_000  # over which a build that is spared at a fixed size is spread
_RANGE_BUILD_US = 500.0  # the host's time for building a range's plan at one size
_LIBRARY_PLANS, _LIBRARY_LAUNCH_US = (CudnnPlan, CublasLtPlan), 6.0  # that their launches take more than our kernels'
_HIDDEN_SHARE = 0.1  # of the GPU's time for a call, which the host is taken to have to spare


def toll_us(host_us: float, gpu_us: float) -> float:
    """What a program loses by so much more host time, at a call for which the GPU works so long."""
    return max(0.0, host_us - _HIDDEN_SHARE * gpu_us)


def repays(routes: Sequence["Route"], host_us: float) -> bool:
    """Whether their plans are worth so much more host time for a call of each."""
    planned = [route for route in routes if route.is_planned]
    host_us -= sum(route.spared_host_us for route in planned)
    pays = sum(route.worth_us for route in planned) > toll_us(host_us, sum(route.baseline_us for route in routes))
    return pays or any(route.must_stay or not route.frugal for route in planned)


class Route:
    """It is posed and resolved on any thread, and checked on one that holds the call's tensors, in either order."""

    def __init__(self, call: AtenCall | None, index: int, frugal: bool) -> None:
        """`call` is None for calls that PyTorch always makes. If `frugal`, a plan has to repay its host time."""
        self._call, self.index, self.frugal = call, index, frugal
        self.bound: list[BoundProblem] = []
        self.serving = self.pending = self.wants_check = False
        self.on_call: Callable[[], None] | None = None  # a recording's counter
        self.dispatch: Any = None  # attention's
        self.calls = self.served = 0  # not locked: a lost count harms nothing
        self.build_at = inf  # the number of calls at which a plan that was not worth building yet is
        self.baseline_us = self.saved_us = 0.0  # of the GPU's time for a call; the saving is that of the built plans
        self.worth_us = 0.0  # the saving of those on offer, with a call's share of any build that is spared
        self.spared_build_us = 0.0  # what PyTorch would spend compiling, once
        self.spared_host_us = 0.0  # by plans that are cheaper to launch than a library's
        self._reported = (0, 0)
        self._posed = self._checked = False

    @property
    def missed(self) -> bool:
        return any(each.missed for each in self.bound)

    @property
    def problems(self) -> list[Problem]:
        """Those whose records it needs."""
        return [it.problem for each in self.bound for it in (each, each.rival) if it and it.problem]

    @property
    def is_planned(self) -> bool:
        return self.serving or self.wants_check or self.build_at < inf

    @property
    def sizes_vary(self) -> bool:
        """Whether more sizes are likely to come: as in a range, and as attention's lengths do."""
        return self.dispatch is not None or self.bound[0].in_range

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
            if not matches:
                self.bound, self.build_at = [], inf
        self._checked = True
        self._decide()

    def resolve(self, executor: Executor, device: str, timeout_s: float | None = None, *, defer: bool = False) -> None:
        """Look the problems up, and build their plans if one of them has beaten PyTorch's own call. With `defer`, a
        size in a range, which may never come again, waits until a site has forgone as much as its build takes."""
        bound, better, baseline_us, spared_us, unlike_libraries = self.bound, False, 0.0, 0.0, 0
        offers: dict[BoundProblem, list[Ranked]] = {}
        for each, found in zip(bound, executor.fetch([each.problem for each in bound], timeout_s), strict=True):
            if not isinstance(found, Record):
                each.missed, each.in_range = executor.is_worth_tuning(found), False
                continue
            baseline = baseline_of(found)
            if each.rival and each.rival.problem:
                (plain,) = executor.fetch([each.rival.problem], timeout_s)
                if not isinstance(plain, Record):
                    each.missed = executor.is_worth_tuning(plain)
                    continue
                baseline = unfused_baseline(plain, each.rival.own_us, each.policy)
            elif each.rival:
                baseline = replace(baseline, time_us=each.rival.own_us, flushed_us=inf, noise_us=0.0, wrong=False)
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
                unlike_libraries += type(plans[0].plan) is KernelPlan and type(found.heuristic) in _LIBRARY_PLANS
        in_range = all(each.in_range for each in offers)
        self.spared_host_us = _LIBRARY_LAUNCH_US * unlike_libraries
        self.baseline_us, self.spared_build_us, self.build_at = baseline_us, spared_us, inf
        self.worth_us = better * sum(it.saved_us for it in offers) + spared_us / (1 if in_range else _LONG_RUN_CALLS)
        if better and defer and self.frugal and in_range and not any(each.must_stay for each in offers):
            is_free = self._call and ADAPTERS[self._call.name].plans_each_size
            self.build_at, better = 0 if is_free else _RANGE_BUILD_US / max(1.0, self.worth_us) - 1, False
        # Once a call is served, an equal plan for its other gradient is cheaper than a second trip through PyTorch.
        for each, acceptable in offers.items() if better else ():
            each.serve_with(executor, acceptable, device, self.index)
        self._decide()

    def _decide(self) -> None:
        planned = any(each.choice for each in self.bound)
        self.saved_us = sum(each.saved_us for each in self.bound if each.choice)
        self.wants_check = planned and not self._checked
        self.serving = planned and self._checked
