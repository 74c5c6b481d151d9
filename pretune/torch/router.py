"""Find the plans for new routes, on the calling thread or off it."""

import queue
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import replace
from torch import Tensor

from pretune.runtime.executor import Executor
from pretune.runtime.replays import Replays
from pretune.schema.errors import CacheWarning, PretuneError
from pretune.schema.problem import Problem
from pretune.schema.record import Policy
from pretune.settings import Settings
from pretune.torch import internals
from pretune.torch.adapters import sites_of
from pretune.torch.binding import Adapter
from pretune.torch.routes import Route
from pretune.torch.threads import none_can_synchronize

_MOST_PENDING = 1024
_BACKGROUND_TIMEOUT_S = 5.0
REPLAY: dict[str, Callable[[], bool] | None] = {"auto": none_can_synchronize, "always": lambda: True, "never": None}


def warn(reason: str) -> None:
    with suppress(CacheWarning):  # even where warnings are errors, the program must go on
        warnings.warn(f"pretune: {reason}. PyTorch runs every call.", CacheWarning, stacklevel=2)


class Router:
    def __init__(
        self,
        settings: Settings,
        device: str,
        workspace_limit: int,
        wait: bool,
        prefetch: Sequence[Problem],
        replay: str = "auto",
    ) -> None:
        self._settings, self._device, self._limit, self._prefetch = settings, device, workspace_limit, prefetch
        self.waits = wait
        self._may_record = REPLAY[replay] if device == "cuda" else None
        self.executors: dict[int, Executor | None] = {}
        self._replays: list[Replays] = []
        self._opening = threading.Lock()
        self._pending: queue.Queue[Route | None] = queue.Queue(_MOST_PENDING)
        self._fetcher: threading.Thread | None = None

    def route(self, adapter: Adapter, arguments: Any, named: dict[str, Any]) -> Route:
        devices = {each.device for each in (*arguments, *named.values()) if isinstance(each, Tensor)}
        sites = sites_of(adapter, arguments, named) if len(devices) == 1 else []
        try:
            sites = sites if sites and adapter.matches_pytorch(*arguments, **named) else []
        except RuntimeError:
            sites = []
        for site in sites:
            site.policy = replace(site.policy, workspace_limit=self._limit)
        route = Route(sites, arguments[0].get_device())
        if sites and not self.waits:
            self.resolve_soon(route)
        elif sites and (executor := self._executor(route.index)):
            route.resolve(executor, self._device)
        return route

    def resolve_soon(self, route: Route) -> None:
        if self._fetcher is None:
            self._fetcher = threading.Thread(target=self._fetch, name="pretune-fetch", daemon=True)
            self._fetcher.start()
        route.pending = True
        try:
            self._pending.put_nowait(route)
        except queue.Full:
            route.pending = False
            for site in route.sites:
                site.missed = True  # and so asked for again later, if it is still being called

    def hurry(self, routes: list[Route]) -> bool:
        """Serve those of these routes whose plans only equal PyTorch's, if they can be replayed. Returns whether
        there are any."""
        slow = [route for route in routes if route.could_hurry and not (route.serving or route.hurried)]
        if not (slow and self._may_record and self._may_record()):
            return False
        for route in slow:
            route.hurried = True
            self.resolve_soon(route)
        return True

    def replays(self) -> tuple[int, int]:
        """Launches replayed, and recordings made, so far."""
        replayed = recorded = 0
        for each in self._replays:  # a plain loop, since every watched call runs it twice
            replayed += each.replayed
            recorded += each.recorded
        return replayed, recorded

    def close(self) -> None:
        if self._fetcher:
            with suppress(queue.Empty):
                while True:
                    if route := self._pending.get_nowait():
                        route.pending = False
            self._pending.put(None)
            self._fetcher.join(_BACKGROUND_TIMEOUT_S)
        for executor in filter(None, self.executors.values()):
            executor.drop_recordings()

    def flush(self) -> None:
        for executor in filter(None, self.executors.values()):
            executor.source.flush()

    def _fetch(self) -> None:
        while route := self._pending.get():
            try:
                if executor := self._executor(route.index):
                    executor.forget([site.problem for site in route.sites if site.missed])
                    route.resolve(executor, self._device, _BACKGROUND_TIMEOUT_S)
            finally:
                route.pending = False

    def _executor(self, index: int) -> Executor | None:
        with self._opening:
            if index not in self.executors:
                self.executors[index] = None if None in self.executors.values() else self._open(index)
            return self.executors[index]

    def _open(self, index: int) -> Executor | None:
        try:
            executor = Executor.on(index if self._device == "cuda" else "cpu", self._settings)
            reason = internals.cudnn_mismatch(executor.backend.target.cudnn) if self._device == "cuda" else None
        except PretuneError as error:
            reason = str(error)
        if reason:
            warn(reason)
            return None
        if self._may_record:
            self._replays.append(executor.start_replaying(self._may_record))
        executor.fetch(self._prefetch, _BACKGROUND_TIMEOUT_S if not self.waits else None)
        for problem in self._prefetch:
            executor.choose_cached(problem, Policy(self._limit))
        return executor
