"""Taking the next job, and seeing it to its end: tuned, failed with a reason, or back in line."""

import logging
import time
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeVar

from msgspec.structs import replace

from pretune.cache.reading import ABSENT, Stored
from pretune.cache.signing import SIGNING
from pretune.cache.writing import Store
from pretune.jobs.job import Claim, Failure, Spec
from pretune.jobs.needs import is_incomplete, needs_job, needs_tuning, search_effort, sizes_to_tune
from pretune.jobs.store import JobStore
from pretune.schema.errors import DamagedData, NewerVersion, PretuneError
from pretune.schema.family import Span
from pretune.schema.problem import describe_problem, problem_key
from pretune.schema.ranges import served_speedup
from pretune.schema.record import DEFAULT_SEARCH_WORKSPACE_LIMIT, EFFORTS, Record, Tuned
from pretune.schema.serving import serving
from pretune.schema.wire import unpack
from pretune.search.contract import DeviceBusy, MemoryShort, SearchOptions, Untunable
from pretune.worker.device.process import DeviceFault, SearchError, without_traceback
from pretune.worker.device.protocol import Tune
from pretune.worker.device.supervisor import DeviceFailing, examine, supervise
from pretune.worker.job_list import JobList
from pretune.worker.leased_device import LONGEST_PAUSE_S, LeasedDevice
from pretune.worker.vitals import Vitals

T = TypeVar("T")
OpenPlans = Callable[[], AbstractContextManager[Store]]  # for one use, since a home is locked while it is open

JOBS_PER_PROCESS = 500  # compiled engines stay loaded for as long as a device process lives

log = logging.getLogger(__name__)


class NoSigningKey(PretuneError):
    """Tuning would replace a signed record with one that runtimes with trusted keys refuse."""


class Runner:
    def __init__(
        self,
        jobs: JobStore | JobList,
        plans: OpenPlans,
        leased: LeasedDevice,
        vitals: Vitals,
        name: str,
        lease_s: float,
    ) -> None:
        self.idle_since: float | None = time.monotonic()
        self.wake: Callable[[], object] = lambda: None  # tells other workers that a job may be waiting
        self._jobs, self._plans, self._leased, self._vitals = jobs, plans, leased, vitals
        self._retrying = vitals.retrying
        self._name, self._lease_s = name, lease_s
        self._target = leased.facts.target.id
        self._searches = 0
        self._setbacks = 0  # in a row

    def run_next(self) -> None:
        """Returns only when the device is fit for another job, so that a sick worker takes no more messages."""
        self.idle_since = None
        try:
            with self._leased.held():
                self._take_one()
            self._setbacks = 0
        except DeviceBusy as busy:
            self._vitals.set("waiting", str(busy))
            self._back_off()
        except DeviceFailing as failing:
            self._recover(failing)
        finally:
            self._vitals.set("ready")
            self.idle_since = time.monotonic()

    def _back_off(self) -> None:
        self._vitals.sleep(min(0.5 * 2 ** min(self._setbacks, 10), LONGEST_PAUSE_S))
        self._setbacks += 1

    def _recover(self, failing: DeviceFailing) -> None:
        while True:
            self._vitals.set("failing", str(failing))
            self._back_off()
            try:
                return self._leased.when_free(lambda: examine(self._leased.device, thorough=True))
            except DeviceFailing as still:
                failing = still

    def _take_one(self) -> None:
        claim = self._retrying(lambda: self._jobs.claim(self._name, self._lease_s))
        if claim is None:
            return
        if claim.waiting:
            self.wake()
        try:
            self._run_job(claim)
        except (DeviceBusy, DeviceFailing) as setback:
            self._save_bars(claim, claim.barred)  # what crashed on a sick device is not to blame
            why = f"{self._name}: {without_traceback(str(setback))}"
            self._retrying(lambda: self._jobs.release(self._name, claim.key, why))
            raise
        finally:
            if not claim.waiting:  # it may be back in line
                self.wake()

    def _run_job(self, claim: Claim) -> None:
        started = time.monotonic()
        try:
            record = self._tune(claim)
        except Exception as error:
            if isinstance(error, DeviceFailing) or (isinstance(error, DeviceBusy) and self._leased.waits_for(error)):
                raise
            seconds = time.monotonic() - started
            failure = self._blame(error)
            final = failure.reason != "crashed"
            self._retrying(lambda: self._jobs.fail(self._name, claim.key, failure, seconds, final=final))
            fields = {"job": claim.key, "target": self._target, "reason": failure.reason}
            log.error("job %s failed, %s: %s", claim.key, *failure, extra={"fields": fields})
            return
        seconds = time.monotonic() - started
        self._retrying(lambda: self._jobs.finish(self._name, claim, record, seconds))
        if record is not None:
            served, speedup = serving(record), served_speedup(record)
            is_served = speedup > 1 if record.ranges else served.plan is not None
            figures = {"job": claim.key, "target": self._target, "seconds": seconds, "speedup": speedup}
            figures |= {"baseline": served.baseline.source, "served": is_served}
            gain = f"{speedup:.2f}x over" if is_served else "no plan beats"
            words = claim.key, seconds, gain, served.baseline.source
            log.info("job %s tuned in %.2f s: %s the baseline (%s)", *words, extra={"fields": figures})

    def _tune(self, claim: Claim) -> Record | None:
        """Search and publish. None means that a good enough record is there already."""
        spec = unpack(claim.spec, Spec, "job").over(claim.sizes)
        problem = spec.problem
        if problem_key(problem) != claim.key:
            raise DamagedData("the job is damaged: it is filed under another problem's key")
        options = self._with_plans(lambda plans: self._search_options(plans, spec, claim))
        if options is None:
            return None
        log.info("job %s: %s, %s effort", claim.key, describe_problem(problem), options.effort)
        banned = self._with_plans(lambda plans: plans.barred(self._target, problem))
        self._searches += 1
        if self._searches % JOBS_PER_PROCESS == 0:
            self._leased.device.close()
        tuned = supervise(
            self._leased.device,
            lambda barred: Tune(problem, replace(options, barred=barred | banned)),
            Tuned,
            claim.barred,
            lambda barred: self._save_bars(claim, barred),
        )
        if self._leased.lease.lost:
            raise DeviceBusy("another worker took this GPU's lease during the search")
        tuned = replace(tuned, record=replace(tuned.record, calls=spec.calls))
        outcome = self._with_plans(lambda plans: plans.add_result(tuned))
        if outcome == "banned":
            raise Untunable("every plan that was found has been banned")
        return tuned.record if outcome == "stored" else None

    def _with_plans(self, action: Callable[[Store], T]) -> T:
        def attempt() -> T:
            with self._plans() as plans:
                return action(plans)

        return self._retrying(attempt)

    def _search_options(self, plans: Store, spec: Spec, claim: Claim) -> SearchOptions | None:
        problem, pytorch, limit = spec.problem, self._leased.facts.pytorch, spec.limit
        [(_, found)] = plans.stored(self._target, [claim.key])
        stored, keyring = found.record if isinstance(found, Stored) else found, plans.keyring
        if not needs_job(problem, stored, claim.effort, pytorch, spec.force):
            if is_incomplete(problem, stored, latest := self._jobs.pytorch()):
                raise DeviceBusy(f"the job is for a worker with PyTorch {latest}")
            return None
        if isinstance(found, Stored) and keyring.would_unsign(found.data):
            raise NoSigningKey(f"its record is signed, and this worker has no key: set {SIGNING}, or forget the record")
        if isinstance(stored, Record) and not needs_tuning(problem, stored, claim.effort) and limit is None:
            made_with = stored.evidence.workspace_limit  # which completing keeps, if it was asked for
            limit = None if made_with == DEFAULT_SEARCH_WORKSPACE_LIMIT else made_with
        effort = search_effort(problem, stored, claim.effort, pytorch, spec.force)
        if isinstance(problem, Span):
            gaps = sizes_to_tune(problem, ABSENT if spec.force else stored, effort, pytorch)
            if isinstance(found, Stored) and not keyring.vouches(found.data):  # its ranges cannot be signed as they are
                effort, gaps = max(effort, found.record.evidence.effort, key=EFFORTS.index), [problem.box]
                for held in found.record.ranges:
                    gaps += held.box.without(gaps)
            return SearchOptions(effort, limit, gaps=tuple(gaps))
        # Its code is built anew: whoever can write to Redis may have put it there, and this worker may sign it.
        earlier = Tuned(stored) if isinstance(stored, Record) and is_incomplete(problem, stored, pytorch) else None
        return SearchOptions(effort, limit, earlier=earlier)

    def _save_bars(self, claim: Claim, barred: dict[str, str]) -> None:
        self._retrying(lambda: self._jobs.bar(self._name, claim.key, barred))

    def _blame(self, error: Exception) -> Failure:
        """The job's failure, once the device is cleared. Raises DeviceFailing if it is not."""
        if isinstance(error, DeviceFault | SearchError):
            examine(self._leased.device, thorough=isinstance(error, DeviceFault))
        match error:
            case DeviceFault():
                return Failure("crashed", str(error))
            case SearchError() | NoSigningKey():
                return Failure("error", str(error))
            case Untunable() | MemoryShort():
                return Failure("untunable", str(error))
            case DamagedData():
                return Failure("newer" if isinstance(error, NewerVersion) else "damaged", str(error))
        return Failure("error", f"{type(error).__name__}: {error}\n{''.join(traceback.format_exception(error))}")
