"""Build a range's plans at one size. None of our kernels is compiled: their code comes with the family."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from pretune.backends.interface import Backend, Code, Executable
from pretune.ops import planner
from pretune.ops.moving import moved
from pretune.schema.bounded import Recent
from pretune.schema.errors import PlanError
from pretune.schema.plan import Plan, leaves
from pretune.schema.ranges import RangedRecord
from pretune.schema.record import Policy, Record

_MOST_KEPT = 512


class RangePlans:
    def __init__(self, backend: Backend, attachment: Callable[[str], bytes | None]) -> None:
        self._backend, self._attachment = backend, attachment
        self._ready = Recent[int, tuple[Record, Backend, Code]](_MOST_KEPT)  # by the identity of the family's record

    def is_ready(self, family: Record) -> bool:
        return self._ready.get(id(family)) is not None

    def prepare(self, family: Record) -> tuple[Backend, Code]:
        """Fetch its code and load its libraries, which is all that could keep a later size waiting."""
        if ready := self._ready.get(id(family)):
            return ready[1:]
        code = planner.unpack_code(self._attachment(family.attachment) if family.attachment else None)
        kinds = {type(leaf) for ranked in family.plans for leaf in leaves(ranked.plan)}
        for kind in kinds.intersection(self._backend.kinds_of_plan(family.problem)):
            with suppress(PlanError), self._backend.building():
                self._backend.library(family.problem, kind)
        return self._ready.add(id(family), (family, self._backend.for_any_size(code), code))[1:]

    def build(self, found: RangedRecord, plan: Plan) -> Executable:
        """Raises PlanError if a rewrite, or the library's own check, refuses this size."""
        backend, code = self.prepare(found.family)
        return planner.build(backend, found.problem, moved(plan, found.problem), code)

    def defaults(self, found: RangedRecord, policy: Policy) -> Iterator[planner.Built]:
        """The heuristic's plans, as far as the family has their code."""
        with suppress(PlanError):
            yield from planner.defaults(self.prepare(found.family)[0], found.problem, policy)
