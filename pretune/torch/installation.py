"""The sites of one process, with the thread that adds up their calls."""

import atexit
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing import util
from typing import Any

from pretune.schema.aten import attention, cross_entropy
from pretune.schema.problem import ALTERNATIVE, Problem
from pretune.torch.eager.attention.override import AttentionOverride
from pretune.torch.eager.composite import CompositeOverride
from pretune.torch.eager.hand_back import HandBack
from pretune.torch.eager.layers.gates import Gates
from pretune.torch.eager.override import Override
from pretune.torch.inductor.naming import watch_for_compiling
from pretune.torch.inductor.sites import CompiledSites
from pretune.torch.operators import ADAPTERS
from pretune.torch.sites.call_counts import CallCounts
from pretune.torch.sites.router import Router
from pretune.torch.sites.routes import Route
from pretune.torch.sites.site import MOST_ROUTES, Operator

TICK_S = 1.0
RETRY_TICKS = 10
_OVERRIDES = {attention.NAME: AttentionOverride, cross_entropy.NAME: CompositeOverride}

MakeCounter = Callable[[Sequence[Problem], str], Callable[[], None]]  # gives what to run at each call that poses these


class Installation:
    def __init__(
        self, router: Router, recorder: MakeCounter | None, device: str, hands_back: bool, list_plans: bool
    ) -> None:
        self.router, self.recorder, self._list_plans = router, recorder, list_plans
        self.counts, self._retired = CallCounts(), deque[Route](maxlen=MOST_ROUTES)
        names = [name for name, adapter in ADAPTERS.items() if device == "cuda" or not adapter.gpu_only]
        self.operators = {name: Operator(name, router, self._learn, self._retired.append) for name in names}
        for operator in self.operators.values():
            operator.counter = self.operators.get(operator.adapter.stands_for, operator)
        self._hand_back = HandBack(self._count_unseen, allowed=hands_back)
        self.gates: Gates = Gates(self.operators, device, self._hand_back.note_new_layer, hands_back=hands_back)
        self.gates.install()
        self.overrides = self._hand_back.overrides = [
            _OVERRIDES.get(name, Override)(operator, device, self._hand_back.note_call)
            for name, operator in self.operators.items()
            if operator.counter is operator
        ]
        # Compiled code calls each pass by itself.
        passes = Operator(attention.NAME, router, self._learn, self._retired.append)
        self.operators["attention's passes"] = passes
        self._compiled = CompiledSites(self.operators, passes, device)
        self._compiled.install()
        watch_for_compiling()
        router.on_late_plan = self._hand_back.note_late_plan
        self._closed = threading.Event()
        self._keeper: threading.Thread | None = None

    @property
    def handed_back(self) -> list[str]:
        return [override.name for override in self.overrides if override.handed_back]

    @property
    def was_called(self) -> bool:
        return self._keeper is not None

    def switch(self, *, on: bool) -> None:
        for operator in self.operators.values():
            operator.is_on = on
        self._hand_back.switch(on=on)
        self.gates.switch(on=on)
        self._compiled.switch()

    def settle(self) -> list[Route]:
        self._count_unseen()
        routes = [self._retired.popleft() for _ in range(len(self._retired))]
        routes += [route for operator in self.operators.values() for route in operator.routes.values()]
        return self.counts.settle(routes, self.router.executors)

    def close(self, *, quietly: bool = False) -> None:
        """Restore PyTorch's kernels, and report."""
        if self._closed.is_set():
            return
        self.abandon()
        if self._keeper:
            self._keeper.join()
            self.router.close()
            self.report(quietly=quietly)

    def report(self, *, quietly: bool = False) -> None:
        """Send the misses that are unsent, and print the counts. Other threads may still be calling."""
        if self._keeper:
            self.settle()
            self.router.flush()
        if self._keeper and not quietly:
            with suppress(OSError, ValueError):
                print("\n".join(f"pretune: {line}" for line in self._summary()), file=sys.stderr)

    def abandon(self) -> None:
        """Only restore PyTorch: in a forked child our threads are gone, and our connections are the parent's."""
        self._closed.set()
        self.switch(on=False)
        self.gates.remove()
        self._compiled.remove()

    def _count_unseen(self) -> None:
        self.gates.settle()
        self._compiled.settle()

    def _learn(self, name: str, arguments: Any, named: dict[str, Any]) -> Route:
        if self._keeper is None:
            self._keeper = threading.Thread(target=self._keep, name="pretune-counts", daemon=True)
            self._keeper.start()
            # A child of multiprocessing runs its finalizers, and no atexit handler.
            util.Finalize(None, self.close, exitpriority=1)
            atexit.register(self.close)
        route = self.router.route(name, arguments, named, pose_now=self.recorder is not None)
        if self.recorder and route.bound:
            is_fused = route.bound[0].rival or ADAPTERS[name].replaces
            route.on_call = self.recorder([each.problem for each in route.bound], ALTERNATIVE if is_fused else "")
        return route

    def _summary(self) -> list[str]:
        parts = ["{served} calls served, {passed} passed through, {missed} missed".format(**self.counts.totals)]
        if self.counts.saved_us > 0:
            parts.append(
                f"about {self.counts.saved_us / 1e3:,.{3 if self.counts.saved_us < 1e4 else 0}f} ms of GPU time saved"
            )
        reasons = [f"{each.name} ({each.handed_back})" for each in self.overrides if each.handed_back]
        parts += [f"handed back to PyTorch: {', '.join(reasons)}"] if reasons else []
        contested = [override.name for override in self.overrides if override.registration.is_contested()]
        parts += [f"left to another library's override: {', '.join(contested)}"] if contested else []
        parts += ["not covered: the kernels that torch.compile generates itself"] * self._compiled.were_called
        parts += {f"replays off: {each.obstacle}" for each in self.router.replays if each.obstacle}
        digests = {executor.source.snapshot_digest for executor in self.router.executors.values() if executor}
        parts += [f"snapshot {digest}" for digest in digests if digest]
        return [*(self.counts.plans_used() if self._list_plans else ()), "; ".join(parts)]

    def _keep(self) -> None:
        missing: dict[Route, None] = {}
        ticks = 0
        while not self._closed.wait(TICK_S):
            ticks += 1
            missed = self.settle()
            if not self.router.waits:  # the fleet may have tuned them since
                missing |= dict.fromkeys(missed)
                while missing and ticks % RETRY_TICKS == 0:
                    self.router.resolve_soon(missing.popitem()[0])
