"""List, build and launch cuDNN's convolution plans."""

import ctypes
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import Any

import cudnn

from pretune.backends.cuda import libraries
from pretune.backends.cuda.code_store import CodeStore, HelperProcesses
from pretune.backends.cuda.cudnn import ERRORS, CudnnHandle, Graph, bindings, refusals, release_at_exit
from pretune.backends.interface import Code, Compiling, Executable, Library, Traits
from pretune.backends.knobs import in_turn, nearest_first
from pretune.ops.conv.cudnn import graph as conv_graph
from pretune.ops.conv.cudnn.digest import code_digest
from pretune.schema.bounded import Recent
from pretune.schema.conv import Conv
from pretune.schema.errors import PlanError
from pretune.schema.plan import CudnnPlan, Plan, options
from pretune.schema.record import Policy
from pretune.schema.target import Target

_MODES = ("A", "B", "FALLBACK")


class Cudnn(Library[Conv]):
    def __init__(self, device: CudnnHandle, target: Target) -> None:
        self.device, self._target = device, target
        self._store = CodeStore()
        self._compiled_engines = Recent[tuple[Conv, int], bool](4096)  # one list may take cuDNN seconds
        self._traits = Recent[tuple[Conv, int], Traits](4096)
        self._knobs = lru_cache(256)(self._knobs)  # type: ignore[method-assign]

    def heuristics(self, problem: Conv, policy: Policy) -> Iterable[Plan]:
        # Untimed, a fused engine may compile for seconds and then be ten times slower than the unfused plan.
        # With uneven padding, some engines give wrong results: unverified, they get the zeros written out instead.
        if not _accepts(problem) or problem.fused or any(before != after for before, after in problem.padding):
            return ()
        return (plan for _, _, plan in self._proposed(problem, ("A", "FALLBACK")))

    def listed(self, problem: Conv, workspace_limit: int) -> Iterable[Plan]:
        return list(self._noting_engines(problem)) if _accepts(problem) else ()

    def neighbours(self, problem: Conv, plan: CudnnPlan) -> Iterable[Plan]:
        if not _accepts(problem) or self._is_limited(problem):
            return ()
        chosen = dict(plan.knobs)
        return in_turn(
            [
                CudnnPlan(plan.engine, options(**chosen | {name: value}))
                for value in nearest_first(values, chosen.get(name, 0))
            ]
            for name, values in self._knobs(problem, plan.engine).items()
        )

    def everything(self, problem: Conv) -> Iterator[Plan]:
        if not _accepts(problem) or self._is_limited(problem):
            return
        with suppress(*ERRORS):
            engines = range(self._graph(problem).get_engine_count())
            yield from (CudnnPlan(engine) for engine in engines)
            tiles = ((engine, self._knobs(problem, engine)) for engine in engines)
            yield from in_turn(
                [
                    CudnnPlan(engine, options(**{name: value}))
                    for name in ("TILE_SIZE", "KERNEL_CFG")
                    for value in knobs.get(name, ())
                ]
                for engine, knobs in tiles
            )

    def precompile(self, problem: Conv, plan: CudnnPlan) -> Compiling:
        if not _accepts(problem) or self._is_limited(problem) or not self._engine_is_compiled(problem, plan.engine):
            return []
        with refusals():
            conv_graph.add_plan(self._graph(problem), plan)  # most neighbours are refused here, at no cost
        submit = partial(self._helpers.submit, conv_graph.compiled, problem, plan, self.device.device_properties)
        return self._store.start(self._digest(problem, plan), submit)

    def compiles(self, problem: Conv, plan: CudnnPlan) -> bool:
        return _accepts(problem) and self._engine_is_compiled(problem, plan.engine)

    def build(self, problem: Conv, plan: CudnnPlan, code: Code) -> Executable:
        if not _accepts(problem):
            raise PlanError("cuDNN runs convolutions that have aligned pointers and do not accumulate")
        digest = self._digest(problem, plan)
        stored, fresh = code.get(digest), self._store.result(digest)
        if fresh:
            self.probe(problem, plan)  # the helper did not look at the engine's notes
        with suppress(*ERRORS):
            if stored or fresh:
                graph = bindings.backend_graph(handle=self.device.handle)
                graph.deserialize(self.device.handle, stored or fresh, run_warmup=False)
                return _CudnnExecutable(self, problem, plan, graph, 0, {digest: stored or fresh or b""})
        with refusals():
            graph, index = self._holding(problem, plan)
            conv_graph.bar_imprecise(graph, problem)
            graph.build_plan_at_index(index)
            compiled = {digest: b""} if conv_graph.is_compiled(graph, index) else {}
            return _CudnnExecutable(self, problem, plan, graph, index, compiled)

    def traits(self, problem: Conv, plan: CudnnPlan) -> Traits:
        """They are the engine's, whatever its knobs."""

        def lacks(note: str) -> bool:
            with suppress(PlanError):
                self.probe(problem, plan, note)
                return True
            return False

        key = problem, plan.engine
        known = self._traits.get(key)
        return known or self._traits.add(key, Traits(lacks("NONDETERMINISTIC"), lacks("REDUCED_PRECISION_REDUCTION")))

    def probe(self, problem: Conv, plan: CudnnPlan, *notes: str) -> None:
        """Raise PlanError if the engine is too imprecise for the problem or has one of these notes.

        The frontend does not show numerical notes; it only filters by them.
        """
        with refusals():
            graph = self._graph(problem)
            conv_graph.add_plan(graph, plan)
            conv_graph.bar_imprecise(graph, problem)
            conv_graph.bar(graph, *notes)
            graph.check_support()

    @cached_property
    def _helpers(self) -> HelperProcesses:
        return HelperProcesses(libraries.frontend_version)

    def _graph(self, problem: Conv, **context: Any) -> Graph:
        return conv_graph.operation_graph(problem, handle=self.device.handle, **context)

    def _is_limited(self, problem: Conv) -> bool:
        return problem.sm_count is not None and problem.sm_count < self._target.sm_count

    def _proposed(self, problem: Conv, modes: Sequence[str]) -> Iterator[tuple[Graph, int, CudnnPlan]]:
        """Few engines take an SM count. Where none does, the problem runs on all of them."""
        for context in ({"sm_count": problem.sm_count}, {})[not self._is_limited(problem) :]:
            try:
                graph = self._graph(problem, **context)
            except ERRORS:
                return
            for mode in modes:
                yield from ((graph, index, plan) for index, plan in conv_graph.proposed(graph, mode))
            if graph.get_execution_plan_count():
                return

    def _holding(self, problem: Conv, plan: CudnnPlan) -> tuple[Graph, int]:
        # Only the heuristics hand an engine the SM count: created from its knobs, it would use the whole GPU.
        for graph, index, proposed in self._proposed(problem, _MODES) if self._is_limited(problem) else ():
            if proposed == plan:
                return graph, index
        graph = self._graph(problem)
        return graph, conv_graph.add_plan(graph, plan)

    def _noting_engines(self, problem: Conv) -> Iterator[CudnnPlan]:
        for graph, index, plan in self._proposed(problem, _MODES):
            with suppress(*ERRORS):
                self._compiled_engines.add((problem, plan.engine), conv_graph.is_compiled(graph, index))
            yield plan

    def _engine_is_compiled(self, problem: Conv, engine: int) -> bool:
        known, key = self._compiled_engines, (problem, engine)
        if known.get(key) is None and all(plan.engine != engine for plan in self._noting_engines(problem)):
            with suppress(*ERRORS):
                graph = self._graph(problem)
                known.add(key, conv_graph.is_compiled(graph, conv_graph.add_plan(graph, CudnnPlan(engine))))
        return known.add(key, problem.fused)

    def _knobs(self, problem: Conv, engine: int) -> dict[str, range]:
        with suppress(*ERRORS):
            knobs = self._graph(problem).get_knobs_for_engine(engine)
            return {knob.type.name: range(knob.min_value, knob.max_value + 1, knob.stride or 1) for knob in knobs}
        return {}

    def _digest(self, problem: Conv, plan: CudnnPlan) -> str:
        return code_digest(cudnn.__version__, self._target, problem, plan)


class _CudnnExecutable(Executable):
    def __init__(self, library: Cudnn, problem: Conv, plan: CudnnPlan, graph: Graph, index: int, code: Code) -> None:
        """`code` names the plan if it is a compiled one, with its serialized form if that is at hand."""
        self._library, self._problem, self._plan, self._code = library, problem, plan, code
        self._graph, self.index, self._execute = graph, index, library.device.execute
        release_at_exit(self)
        self._pointers: Any = (ctypes.c_uint64 * len(problem.operands()))()
        self.workspace_bytes = graph.get_workspace_size_plan_at_index(index)
        self.compiled = self.library_compiled = bool(code)

    def launch(self, pointers: Sequence[int], workspace: int, stream: int) -> None:
        self._pointers[:] = pointers
        self._execute(self, self._pointers, workspace, stream)

    def traits(self) -> Traits:
        return self._library.traits(self._problem, self._plan)

    def code(self) -> Code:
        with suppress(*ERRORS):
            return {
                digest: ready or bytes(self._graph.serialize(as_bytes=True)) for digest, ready in self._code.items()
            }
        return {}


def _accepts(problem: Conv) -> bool:
    return problem.alignment == 16 and not problem.accumulate
