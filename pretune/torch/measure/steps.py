"""Find the steps of a program that does not say where they are.

Calls of an optimizer mark them, or else those of the largest outermost module or of its `generate`, or else those of a
compiled function. A CUDA graph stands for the optimizer or module that was captured in it. `step()` overrules them all.
"""

import inspect
import itertools
import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.compiler import is_compiling
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook
from torch.utils.data import get_worker_info

from pretune.torch.internals import C, hidden_from_dynamo

MOST_CALLS_BEFORE_TRAINING = 100  # of a module, in a program that has made an optimizer and not stepped it

_finder: "StepFinder | None" = None


def step() -> None:
    """Mark the end of a step, for `pretune try`, `compare` and `run --steps`. Call it outside compiled code."""
    if not is_compiling() and _finder:
        _finder.see(step)


@dataclass
class Marker:
    """Something whose calls may be the steps."""

    name: str
    trains: bool
    parameters: int
    first_seen: int
    is_graph: bool = False
    by_hand: bool = False
    last_seen: int = 0
    calls: int = 0

    @property
    def finished(self) -> int:
        """An optimizer is seen as a step ends, and all else as one begins, since a backward pass may follow."""
        return self.calls if self.trains and not self.is_graph else self.calls - 1

    @property
    def rank(self) -> tuple[bool, bool, bool, int, int]:
        return self.by_hand, self.trains, self.calls > 1, self.parameters, self.first_seen


class MarkerCall(NamedTuple):
    marker: Marker
    leader: Marker  # the best so far
    began: float | None  # when the first module was called
    replays_graphs: bool
    in_phases: bool  # one model or optimizer has followed another, so that no step holds the calls of both

    @property
    def is_sure(self) -> bool:
        """Whether this marks the steps, and is not a validation before the training."""
        if self.marker is not self.leader:
            return False
        return self.marker.trains or self.marker.calls > MOST_CALLS_BEFORE_TRAINING or not _was_made(Optimizer)


def _was_made(kind: type[Optimizer]) -> bool:
    """PyTorch hooks a class's `step` when it makes the first optimizer of that class."""
    return hasattr(kind.step, "hooked") or any(map(_was_made, kind.__subclasses__()))


class _Nesting(threading.local):
    in_module = False


class StepFinder:
    def __init__(self, on_step: Callable[[MarkerCall], None], on_first: Callable[[], None]) -> None:
        """`on_step` is told of every marker's call, one at a time, and never during a capture. `on_first` comes before
        the first of them in each process."""
        self._on_step, self._on_first, self._nesting = on_step, on_first, _Nesting()
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._markers: WeakKeyDictionary[Any, Marker] = WeakKeyDictionary()
        self._names: Counter[str] = Counter()
        self._clock, self._lock = itertools.count(), threading.RLock()
        self._leader: Marker | None = None
        self._captured: list[Marker] = []
        self._began: float | None = None
        self._replays_graphs = self._in_phases = False

    def install(self) -> None:
        """For the life of the process."""
        global _finder
        _finder = self
        os.register_at_fork(after_in_child=self._start_afresh)
        self._watch_optimizers()
        self._watch_modules()
        self._watch_compiled_functions()
        self._watch_graphs()

    def _watch_optimizers(self) -> None:
        @hidden_from_dynamo
        def after_step(optimizer: Optimizer, *_: Any) -> None:
            if not is_compiling():
                self.see(optimizer)

        register_optimizer_step_post_hook(after_step)

    def _watch_modules(self) -> None:
        """A global hook would put every module on its slow path, and make torch.compile warn."""
        Module.__call__ = self._watched(Module.__call__, "the module {}")

        def watch_generate(kind: type[Module], /, **named: Any) -> None:
            super(Module, kind).__init_subclass__(**named)

            def inherited(module: Module, /, *arguments: Any, **options: Any) -> Any:
                following: Any = super(kind, module)  # a subclass may put another class next
                return following.generate(*arguments, **options)

            if inspect.isfunction(generate := inspect.getattr_static(kind, "generate", None)):
                kind.generate = wraps(generate)(self._watched(vars(kind).get("generate", inherited), "{}.generate"))

        Module.__init_subclass__ = classmethod(watch_generate)

    def _watched(self, call: Callable[..., Any], name: str, *, of_function: bool = False) -> Callable[..., Any]:
        """The marker is the function itself, or else the module that is its first argument."""
        nesting = self._nesting

        def watched(*arguments: Any, **named: Any) -> Any:
            if is_compiling() or nesting.in_module:
                return call(*arguments, **named)
            self.see(call if of_function else arguments[0], name)
            nesting.in_module = True
            try:
                return call(*arguments, **named)
            finally:
                nesting.in_module = False

        frames = C._dynamo.eval_frame  # torch.compile is to skip this frame, but not the module's
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(watched.__code__, strategy)
        return watched

    def _watch_compiled_functions(self) -> None:
        """The modules and optimizers that they call are compiled away."""
        compile_ = torch.compile

        @wraps(compile_)
        def compile_and_watch(model: Any = None, **options: Any) -> Any:
            compiled = compile_(model, **options)
            if model is None or compiled is model or not inspect.isfunction(compiled):
                return compiled
            return wraps(compiled)(self._watched(compiled, "the compiled function {}", of_function=True))

        torch.compile = compile_and_watch

    def _watch_graphs(self) -> None:
        graphs: Any = torch.cuda.CUDAGraph
        capture_end, replay = graphs.capture_end, graphs.replay

        @wraps(capture_end)
        @hidden_from_dynamo
        def end_capture(graph: Any) -> None:
            captured, self._captured = self._captured, []
            capture_end(graph)
            best = max(captured, key=lambda marker: marker.rank, default=Marker("operators", False, 0, 0))
            self._add(graph, f"a CUDA graph of {best.name}", best.trains, best.parameters).is_graph = True

        @wraps(replay)
        @hidden_from_dynamo
        def replay_graph(graph: Any) -> None:
            self._replays_graphs = True
            if not self._nesting.in_module and graph in self._markers:
                self.see(graph)
            replay(graph)

        graphs.capture_end, graphs.replay = end_capture, replay_graph

    @hidden_from_dynamo
    def see(self, called: Any, name: str = "") -> None:
        if get_worker_info():  # a DataLoader's transforms are modules too
            return
        with self._lock:
            marker = self._markers.get(called) or self._describe(called, name)
            if self._began is None and name:
                self._began = time.perf_counter()
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                self._captured.append(marker)
                return
            if self._leader is None:
                self._on_first()
            marker.calls, marker.last_seen = marker.calls + 1, next(self._clock)
            leader = self._leader or marker
            if marker.calls == 2 and marker.trains == leader.trains and (marker.trains or marker.parameters):
                self._in_phases |= leader.calls > 2 and leader.last_seen < marker.first_seen
            self._leader = max(leader, marker, key=lambda each: each.rank)
            in_phases = self._in_phases and not self._leader.by_hand
            self._on_step(MarkerCall(marker, self._leader, self._began, self._replays_graphs, in_phases))

    def _describe(self, called: Any, name: str) -> Marker:
        if called is step:
            marker = self._add(called, "pretune.torch.step()", True, 0)
            marker.by_hand = True
            return marker
        if inspect.isfunction(called):
            return self._add(called, name.format(called.__name__), False, 0)
        if isinstance(called, Optimizer):
            return self._add(called, f"the optimizer {type(called).__name__}", True, 0)
        parameters = sum(each.numel() for each in Module.parameters(called) if not is_lazy(each))
        return self._add(called, name.format(type(called).__name__), False, parameters)

    def _add(self, called: Any, name: str, trains: bool, parameters: int) -> Marker:
        self._names[name] += 1
        name += f" #{self._names[name]}" if self._names[name] > 1 else ""
        marker = self._markers[called] = Marker(name, trains, parameters, next(self._clock))
        return marker
