"""Which operators stay overridden. Counts of calls and the records' times decide that, and no clock, so that every
rank decides alike."""

import ctypes
import threading
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial

from torch.nn import Parameter

from pretune.torch.eager.override import Override
from pretune.torch.internals import C, hidden_from_dynamo
from pretune.torch.sites.routes import Route
from pretune.torch.sites.site import Arguments

# Operators are judged after each period. That is a step, which has ended when a backward pass has or when its first
# weight comes again, or else this many calls of all overrides together.
PERIOD_CALLS = 1024
_LEAST_STEP_CALLS = 32  # a weight that comes again sooner is one of a loop within the step
_PATIENCE_GROWS = 8  # times, whenever an operator is handed back again

_errands: deque[Callable[[], None]] = deque()
_callers = weakref.WeakSet[threading.Thread]()  # other than the main one


@hidden_from_dynamo
def _run_errands(_: int) -> int:
    while _errands:
        _errands.popleft()()
    return 0


_RUN_ERRANDS = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(_run_errands)


def _on_main_thread(errand: Callable[[], None]) -> None:
    """PyTorch's dispatch table must not change while another thread reads it. Between two of the main thread's
    bytecodes, neither it nor a backward pass of its own is in an operator."""
    _errands.append(errand)
    ctypes.pythonapi.Py_AddPendingCall(_RUN_ERRANDS, None)


def has_one_caller() -> bool:
    """Whether only the main thread calls PyTorch, with autograd's own threads while it waits for them."""
    others = (thread for thread in _callers.copy() if not isinstance(thread, threading._DummyThread))
    return not any(thread.is_alive() and thread is not threading.main_thread() for thread in others)


class HandBack:
    def __init__(self, before_change: Callable[[], object], *, allowed: bool) -> None:
        self.overrides: list[Override] = []
        self._before_change, self._allowed = before_change, allowed
        self._is_on = self._in_backward = False
        self._calls = self._new_layers = self._first_weight = 0
        self._patience: dict[Override, int] = {}  # for how many new layers it stays handed back the next time
        self._until: dict[Override, int] = {}
        self._main = threading.main_thread().ident

    def switch(self, *, on: bool) -> None:
        self._before_change()
        self._is_on = on
        for override in self.overrides:
            self._register(override)

    def note_call(self, arguments: Arguments, is_due: bool) -> None:
        was_in_backward, self._in_backward = self._in_backward, C._current_graph_task_id() != -1
        self._calls += 1
        if not self._in_backward:
            if threading.get_ident() != self._main:
                _callers.add(threading.current_thread())
            weight = next((id(each) for each in arguments if type(each) is Parameter), 0)
            is_due |= was_in_backward or (0 < weight == self._first_weight and self._calls >= _LEAST_STEP_CALLS)
            self._first_weight = weight if is_due else self._first_weight or weight
        if self._allowed and (is_due or self._calls >= PERIOD_CALLS):
            self._calls, self._first_weight = 0, self._first_weight if is_due else 0
            for override in self.overrides:
                if reason := override.judge(may_return=self._new_layers > 0):
                    self._hand_back(override, reason)

    def note_new_layer(self) -> None:
        """A layer has met a new signature, so the calls that no gate sees may have changed too."""
        _callers.add(threading.current_thread())
        self._new_layers += 1
        for override, until in list(self._until.items()):
            if self._new_layers >= until:
                self._take_back(override)

    def note_late_plan(self, route: Route) -> None:
        for override in list(self._until):
            if route in override.operator.routes.values():
                self._take_back(override)

    def _hand_back(self, override: Override, reason: str) -> None:
        """While other threads call, the override stays in the table and passes every call on."""
        self._before_change()
        override.handed_back, override.operator.under_override = reason, None
        patience = self._patience.get(override, 1)
        self._until[override], self._patience[override] = self._new_layers + patience, patience * _PATIENCE_GROWS
        if has_one_caller():
            _on_main_thread(partial(self._register, override))

    def _take_back(self, override: Override) -> None:
        is_in_table = override.registration.installed
        if (is_in_table or has_one_caller()) and self._until.pop(override, None) is not None:
            self._before_change()
            override.watch()
            if is_in_table and self._is_on:
                override.operator.under_override = override.original
            if has_one_caller():
                _on_main_thread(partial(self._register, override))

    def _register(self, override: Override) -> None:
        override.register(on=self._is_on and not override.handed_back)
