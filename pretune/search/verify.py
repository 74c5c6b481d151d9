"""Prove a plan right on one problem's random inputs, or say how it is wrong."""

from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

import numpy as np

from pretune.backends.interface import Executable
from pretune.backends.profiler import Array, Launch
from pretune.ops.reference import ROUNDOFF, Expected, indices_of
from pretune.schema.errors import PlanError
from pretune.schema.tensor import Operand, ceil_div
from pretune.search.measure.arena import Arena
from pretune.search.spreading import find_spreading

LAUNCHES = 10  # in one verification
_BASELINE_SLACK = 16


class Rejected(Exception):
    """A candidate is out. `reason` is one of a few words that records count by."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(f"{reason}: {detail}" if detail else reason)
        self.reason = reason


class Verified(NamedTuple):
    repeatable: bool
    capturable: bool
    contained: bool


Outputs = dict[str, int]  # copies of a run's outputs, by name
Others = Callable[[], Iterable[tuple[Hashable, Executable]]]


class Verifier:
    """Checks plans against the float64 reference: everywhere for a small result, else at sampled points and wherever
    they disagree with a witness, which is the whole output of another engine. `others` offers engines for that."""

    def __init__(self, arena: Arena, others: Others) -> None:
        self._arena, self._profiler, self._others = arena, arena.profiler, others
        self._reference, self._result = arena.reference, arena.problem.result
        arena.lay_out(strict=True)
        self._pristine = arena.digests()
        self._points = self._reference.points()
        self._expected = self._reference.expected(arena.pointers, self._points)
        self._witnesses: dict[Hashable, Outputs] = {}
        self._asked: set[Hashable] = set()

    def witness_for(self, engine: Hashable) -> None:
        """Have another engine's output ready, if the result is too large to check whole and there is one."""
        if len(self._points) == self._result.size or self._witnesses.keys() - {engine}:
            return
        for other, executable in self._others():
            if other != engine and other not in self._asked:
                self._asked.add(other)
                try:
                    self._study(launch := self._arena.launcher(executable))
                    self._check(executable, launch)
                except Rejected:
                    continue
                self._keep(other)
                return

    def verify(self, engine: Hashable, executable: Executable, *, may_spread: bool = False) -> Verified:
        """Raises Rejected, also for a plan that spreads NaN unless `may_spread`. Call `witness_for` first."""
        launch = self._arena.launcher(executable)
        self._study(launch)
        witness = next((output for other, output in self._witnesses.items() if other != engine), None)
        first = self._check(executable, launch, witness)
        second = self._check(executable, launch, witness, known=first)
        if (spread := find_spreading(self._arena, launch, self._spare())) and not may_spread:
            raise Rejected("spreads", spread)
        self._keep(engine)
        captured: list[bool] = []
        try:
            self._check(executable, lambda: captured.append(self._profiler.run_captured(launch)), witness, known=first)
        except Rejected:
            captured = []
        return Verified(repeatable=first == second, capturable=captured == [True], contained=not spread)

    def is_roughly_right(self, launch: Launch) -> bool:
        """For a baseline, which may round more often than a plan: whether the result is right at the sampled points.
        The outputs must be as the arena laid them out, and are left so."""
        launch()
        self._profiler.synchronize()
        found = self._reference.read(
            self._arena.pointers, self._result.name, np.unravel_index(self._points, self._result.shape)
        )
        self._arena.reset_outputs()
        return bool(self._expected[self._result.name].admits(found, _BASELINE_SLACK).all())

    def _study(self, launch: Launch) -> None:
        overwritten = True
        try:
            overwritten = self._reference.study(self._arena.pointers, launch)
        except PlanError as error:
            raise Rejected("launch_failed", str(error)) from None
        finally:
            if overwritten:
                self._arena.lay_out(strict=True)

    def _check(
        self, executable: Executable, launch: Launch, witness: Outputs | None = None, known: list[int] | None = None
    ) -> list[int]:
        """Run once and return the outputs' digests. Outputs whose digests are `known` have been judged before."""
        arena, profiler = self._arena, self._profiler
        workspace_intact = arena.guard_workspace(executable)
        try:
            launch()
            profiler.synchronize()
            digests = [profiler.digest(*arena.blocks[output.name]) for output in arena.outputs]
            outputs = self._spare()
            for output in arena.outputs:
                profiler.copy(outputs[output.name], arena.pointers[output.name], output.nbytes)
            arena.reset_outputs()
            if not workspace_intact():
                raise Rejected("out_of_bounds", "wrote outside its workspace")
            for name, digest in arena.digests().items():
                if digest != self._pristine[name]:
                    is_input = arena.operands[name].role == "in"
                    raise Rejected("input_changed" if is_input else "out_of_bounds", f"wrote to or around {name}")
        except (Rejected, PlanError) as error:
            arena.lay_out(strict=True)
            raise error if isinstance(error, Rejected) else Rejected("launch_failed", str(error)) from None
        if digests != known:
            self._judge(outputs, witness)
        return digests

    def _judge(self, outputs: Outputs, witness: Outputs | None) -> None:
        arena, profiler = self._arena, self._profiler
        for output in (each for each in arena.outputs if each.name not in self._reference.unbounded):
            if len(profiler.suspects(outputs[output.name], outputs[output.name], output, 0, 0)):
                raise Rejected("unwritten", f"{output.name} still holds poison, or is not finite")
        if (findings := self._reference.examine(arena.pointers | outputs, witness)) is not None:
            for what, expected, found in findings:
                _require(expected, found, what)
            return
        self._judge_points(outputs, self._points, self._expected)
        if witness:
            disputed = [self._disputed(arena.operands[name], outputs, witness) for name in self._expected]
            if len(points := np.unique(np.concatenate(disputed))):
                self._judge_points(outputs, points, self._reference.expected(arena.pointers, points))
        for name, expected in self._reference.expected_whole(arena.pointers | outputs).items():
            _require(expected, self._reference.read_whole(outputs, name), name)

    def _judge_points(self, outputs: Outputs, points: Array, expected: dict[str, Expected]) -> None:
        index = np.unravel_index(points, self._result.shape)
        for name, right in expected.items():
            _require(right, self._reference.read(outputs, name, index), name)

    def _disputed(self, output: Operand, outputs: Outputs, witness: Outputs) -> Array:
        """The points of the result at which this output and the witness's are too far apart for both to be right."""
        columns, is_mask = self._result.shape[-1], output.dtype == "u8"
        if is_mask:  # the bytes that pad its rows may hold anything
            output = output._replace(shape=(*output.shape[:2], ceil_div(columns, 8)))
        least = self._expected[self._result.name].tolerance.min()
        bounds = (least, 2 * ROUNDOFF[output.dtype]) if output.dtype in ROUNDOFF else (0.0, 0.0)
        offsets = self._profiler.suspects(outputs[output.name], witness[output.name], output, *bounds)
        index = list(indices_of(output, offsets))
        if is_mask:
            index = [*(np.repeat(part, 8) for part in index[:2]), (index[2][:, None] * 8 + np.arange(8)).ravel()]
        points: Array = np.ravel_multi_index(tuple(index), self._result.shape, mode="clip")
        return points

    def _spare(self) -> Outputs:
        return next(spare for spare in self._arena.spares if spare not in self._witnesses.values())

    def _keep(self, engine: Hashable) -> None:
        """Keep the outputs just checked as a witness. Two of different engines are enough for any third."""
        if engine not in self._witnesses and len(self._witnesses) < len(self._arena.spares) - 1:
            self._witnesses[engine] = self._spare()


def _require(expected: Expected, found: Array, what: str) -> None:
    wrong = np.flatnonzero(~expected.admits(found))
    if len(wrong):
        value, tolerance = (part[wrong[0]] for part in expected)
        first = f"{found[wrong[0]]:.6g} for {value:.6g} +- {tolerance:.2g}"
        raise Rejected("wrong", f"{what} is off at {len(wrong)} of {len(found)} points, such as {first}")
