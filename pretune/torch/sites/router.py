"""Find the plans for new routes, on the calling thread or off it."""

import queue
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from math import inf
from typing import Any

from torch import Tensor

from pretune.runtime.executor import Executor
from pretune.runtime.replays import Replays
from pretune.schema.errors import CacheWarning, PretuneError
from pretune.schema.family import Span
from pretune.schema.problem import Problem
from pretune.schema.record import Policy
from pretune.settings import Settings
from pretune.torch.operators import AtenCall
from pretune.torch.sites.routes import Route

_MOST_PENDING = 1024
_BACKGROUND_TIMEOUT_S = 5.0
# A lookup in the background holds Python's lock against the program, and is several times slower after a rest. So
# misses are taken in a row, but too few to hold one request up by more than a millisecond or two.
_MISSES_IN_A_ROW, _REST_S = 4, 0.1
# While a graph is being recorded, any other thread's synchronize fails. Native threads cannot be seen, so only the
# user can say that there is none.
REPLAY = {"auto": False, "always": True, "never": False}


def warn(reason: str, outcome: str = "PyTorch runs every call") -> None:
    with suppress(CacheWarning):  # even where warnings are errors, the program must go on
        warnings.warn(f"pretune: {reason}. {outcome}.", CacheWarning, stacklevel=2)


class Router:
    def __init__(
        self,
        settings: Settings,
        device: str,
        workspace_limit: int | None,
        wait: bool,
        prefetch: Sequence[Problem],
        replay: str,
        frugal: bool,
    ) -> None:
        self._settings, self._device, self._limit, self._prefetch = settings, device, workspace_limit, prefetch
        self.waits, self._frugal = wait, frugal
        self.on_late_plan: Callable[[Route], None] = lambda route: None
        self._may_replay = REPLAY[replay] and device == "cuda"
        self.executors: dict[int, Executor | None] = {}
        self.replays: list[Replays] = []
        self._opening = threading.Lock()
        self._pending: queue.SimpleQueue[Route | None] = queue.SimpleQueue()
        self._fetcher: threading.Thread | None = None
        self._closing = threading.Event()
        self._has_warned = False

    def route(self, name: str, arguments: Any, named: dict[str, Any], *, pose_now: bool = False) -> Route:
        """Without waiting, the calling thread only describes the call, unless its problems are wanted now or a
        range may hold them."""
        devices = {each.device for each in (*arguments, *named.values()) if isinstance(each, Tensor)}
        is_ours = [each.type for each in devices] == [self._device]
        route = Route(AtenCall(name, arguments, named) if is_ours else None, arguments[0].get_device(), self._frugal)
        with self._contained():
            executor = self.executors.get(route.index)
            if self.waits or pose_now or (executor and executor.source.families):
                route.pose(self._limit)
                route.check(arguments, named)
            if self.waits:
                self._resolve(route, defer=True)
            elif executor and route.bound and executor.fetch_from_ranges(route.problems):
                route.resolve(executor, self._device, defer=True)  # a size may come only once
            else:
                self.resolve_soon(route)
        return route

    def build(self, route: Route) -> None:
        """The plans that were not worth building at the route's first call."""
        route.build_at = inf
        with self._contained():
            self._resolve(route)

    def resolve_soon(self, route: Route) -> None:
        if self._fetcher is None:
            self._fetcher = threading.Thread(target=self._fetch, name="pretune-fetch", daemon=True)
            self._fetcher.start()
        if self._pending.qsize() < _MOST_PENDING:
            route.pending = True
            self._pending.put(route)
        else:
            route.pose(self._limit)
            for each in route.bound:
                each.missed = True  # and so asked for again later, if it is still being called

    def replay_counts(self) -> tuple[int, int]:
        """Launches replayed, and recordings made, so far."""
        return sum(each.replayed for each in self.replays), sum(each.recorded for each in self.replays)

    def close(self) -> None:
        """Lookups that are still in line are made at once, so that their misses are reported."""
        self._closing.set()
        if self._fetcher:
            self._pending.put(None)
            self._fetcher.join(_BACKGROUND_TIMEOUT_S)
        for executor in filter(None, self.executors.values()):
            executor.drop_recordings()

    def flush(self) -> None:
        for executor in filter(None, self.executors.values()):
            executor.source.flush()

    def _fetch(self) -> None:
        misses = 0
        while route := self._pending.get():
            with self._contained():
                route.pose(self._limit)
                self._resolve(route, _BACKGROUND_TIMEOUT_S)
            route.pending = False
            if route.serving or route.wants_check:
                self.on_late_plan(route)
            elif (misses := misses + 1) % _MISSES_IN_A_ROW == 0:
                self._closing.wait(_REST_S)

    def _resolve(self, route: Route, timeout_s: float | None = None, *, defer: bool = False) -> None:
        if route.bound and (executor := self._executor(route.index)):
            executor.forget([each.problem for each in route.bound if each.missed])
            route.resolve(executor, self._device, timeout_s, defer=defer)

    @contextmanager
    def _contained(self) -> Iterator[None]:
        """Nothing that goes wrong in finding a plan may end the program, or the thread that fetches."""
        try:
            yield
        except Exception as error:
            if not self._has_warned:
                self._has_warned = True
                warn(f"a plan could not be found ({type(error).__name__}: {error})", "PyTorch runs those calls")

    def _executor(self, index: int) -> Executor | None:
        with self._opening:
            if index not in self.executors:
                failed, self.executors[index] = None in self.executors.values(), None
                if not failed:
                    self._open(index)
            return self.executors[index]

    def _open(self, index: int) -> None:
        try:
            executor = Executor.on(index if self._device == "cuda" else "cpu", self._settings)
        except PretuneError as error:
            warn(str(error))
            return
        if self._may_replay:
            self.replays.append(executor.start_replaying())
        self.executors[index] = executor
        executor.fetch(self._prefetch, _BACKGROUND_TIMEOUT_S if not self.waits else None)
        for problem in (problem for problem in self._prefetch if not isinstance(problem, Span)):
            executor.choose_cached(problem, Policy(self._limit))
