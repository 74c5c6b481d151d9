"""The workers of `pretune tune` and `pretune try`: a thread for each device, which takes its jobs from a list."""

import os
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import TextIO

from pretune.cache import targets
from pretune.cache.home import edit_home
from pretune.cache.library import open_store
from pretune.cache.signing import Keyring
from pretune.cache.writing import Store
from pretune.cli.common import note
from pretune.cli.devices import own_device
from pretune.cli.estimates import estimate_line
from pretune.cli.progress import showing_progress
from pretune.jobs.fleet import Fleet, open_fleet
from pretune.producer.budget import Calls, schedule
from pretune.producer.submit import Order, Submission
from pretune.schema.errors import BadInput, PretuneError
from pretune.schema.text import printable
from pretune.settings import Settings
from pretune.worker.device.process import DeviceName, without_traceback
from pretune.worker.job_list import JobList
from pretune.worker.logs import start_logging
from pretune.worker.runner import OpenPlans, Runner
from pretune.worker.vitals import DEFAULT_LEASE_S, FAILING_S, Vitals

LOGS_KEPT = 20
_POLL_S = 0.05
_STOP_S = 15


class _Stopped(BaseException):
    """Unwinds a worker's thread. The device process is killed on the way."""


class _Worker(Vitals):
    def __init__(self, device: DeviceName, fleet: Fleet | None, plans: OpenPlans, beside_program: bool) -> None:
        super().__init__()
        self.device, self.pytorch, self.stopping = device, "", threading.Event()
        self.jobs: queue.SimpleQueue[JobList | None] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._work, args=(fleet, plans, beside_program), daemon=True)
        self.thread.start()

    def sleep(self, seconds: float) -> None:
        if self.stopping.wait(seconds):
            raise _Stopped

    def stop(self) -> None:
        self.stopping.set()
        self.jobs.put(None)

    def _work(self, fleet: Fleet | None, open_plans: OpenPlans, beside_program: bool) -> None:
        try:
            with suppress(_Stopped), own_device(self.device, fleet, self) as leased:
                leased.waits_for_memory = not beside_program
                with open_plans() as plans:
                    known = plans.targets()
                info, self.pytorch = leased.target_info(known), leased.facts.pytorch
                with open_plans() as plans:
                    targets.register(fleet.cache, info) if fleet else plans.add_target(info)
                self.set("ready", target=info.target.id)
                if jobs := self.jobs.get():
                    runner = Runner(jobs, open_plans, leased, self, str(self.device), DEFAULT_LEASE_S)
                    while jobs.pending and not jobs.out_of_time:
                        runner.run_next()
                        self.sleep(0.01)
        except Exception as error:
            self.set("failing", without_traceback(str(error.__cause__ or error)))


class LocalWorkers:
    def __init__(self, workers: Sequence[_Worker], fleet: Fleet | None, plans: OpenPlans, log_path: str) -> None:
        self.open_plans, self.log_path = plans, log_path
        self._workers, self._fleet = workers, fleet
        self._told: set[tuple[DeviceName, str]] = set()
        self._working_at = time.monotonic()

    def tune(
        self, calls_of: Callable[[str, str], Calls], order: Order, is_late: Callable[[], bool] = lambda: False
    ) -> list[JobList]:
        """A list for each target. `calls_of` is given its id and its version of PyTorch."""
        while not all(each.report.target or each.report.state == "failing" for each in self._workers):
            self._tend()
            if is_late():
                break
        versions = {each.report.target: each.pytorch for each in self._workers if each.report.target}
        if not versions:
            raise self._breakdown()
        lists = {name: self._job_list(name, it, calls_of(name, it), order) for name, it in sorted(versions.items())}
        for jobs in lists.values():
            if jobs.pending:
                note(estimate_line(jobs.submission))
        for worker in self._workers:
            worker.jobs.put(lists.get(worker.report.target or ""))
        with showing_progress(list(lists.values())) as show:
            while (busy := [name for name, it in lists.items() if it.pending and not it.out_of_time]) and not is_late():
                for worker in self._workers:
                    if worker.report.target not in busy:
                        worker.stop()
                self._tend(busy)
                show()
        _stop(self._workers)
        for jobs in lists.values():
            jobs.leave_the_rest()
            self._share_failures(jobs)
        return list(lists.values())

    def _job_list(self, target_id: str, pytorch: str, calls: Calls, order: Order) -> JobList:
        store = self._fleet.jobs(target_id) if self._fleet else None

        def plan(calls: Calls, order: Order) -> Submission:
            with self.open_plans() as plans:
                plans.note_use(target_id)
                return schedule(plans, store, target_id, calls, order, pytorch)

        first = plan(calls, order)
        return JobList(first, pytorch, lambda spent_s: plan(*first.rest(spent_s)))

    def _share_failures(self, jobs: JobList) -> None:
        """A fleet keeps failures, for its reports and so that they are tried again only when asked."""
        if self._fleet:
            submission, store = jobs.submission, self._fleet.jobs(jobs.submission.target_id)
            for key in [key for key, outcome in submission.outcomes.items() if outcome == "planned"]:
                spec = submission.spec(submission.problems[key])
                store.note_outcome(spec, submission.order.effort_of(key), jobs.failures.get(key))

    def _tend(self, target_ids: Sequence[str] = ()) -> None:
        """Pass on what holds the workers up."""
        time.sleep(_POLL_S)
        reports = {each.device: each.report for each in self._workers}
        for device, (state, detail) in ((device, (it.state, it.detail)) for device, it in reports.items()):
            if detail and (device, state) not in self._told:
                self._told.add((device, state))
                note(printable(f"device {device} is {state}: " + detail.partition("\n")[0]))
        needed = (report for report in reports.values() if not target_ids or report.target in target_ids)
        if any(report.state not in ("failing", "offline") for report in needed):
            self._working_at = time.monotonic()
        elif time.monotonic() - self._working_at > FAILING_S:
            raise self._breakdown()

    def _breakdown(self) -> PretuneError:
        detail = max((without_traceback(each.report.detail) for each in self._workers), key=bool) or "none has started"
        return PretuneError(f"no worker can go on: {detail}\nThe workers' log is {self.log_path}")


def for_tuning(settings: Settings) -> Settings:
    """A tuner that cannot sign would distrust its own plans. It never reads a snapshot's."""
    if settings.trusted_keys and not settings.signing_key:
        note("PRETUNE_SIGNING_KEY_FILE is not set, so runtimes that have trusted keys will not use the new plans.")
        settings = replace(settings, trusted_keys=None)
    return replace(settings, snapshot=None)


@contextmanager
def local_workers(
    settings: Settings, devices: Sequence[DeviceName], *, beside_program: bool = False
) -> Iterator[LocalWorkers]:
    """Their plans go to the Redis that the settings name, or else to the home. Beside a program that is held, a job
    fails if memory is short, since none will come free."""
    with ExitStack() as stack:
        log = stack.enter_context(_new_log(settings.home / "logs"))
        start_logging("tune", as_json=False, stream=log)
        fleet = stack.enter_context(open_fleet(settings)) if settings.url else None
        with open_store(settings):  # checks a whole home, which is too slow to do for every job
            keyring = Keyring.to_write(settings)

        def plans() -> AbstractContextManager[Store]:
            return nullcontext(fleet.plans) if fleet else edit_home(settings.home, keyring, check=False)

        workers = [_Worker(device, fleet, plans, beside_program) for device in devices]
        stack.callback(_stop, workers)
        yield LocalWorkers(workers, fleet, plans, log.name)


def _stop(workers: Sequence[_Worker]) -> None:
    for worker in workers:
        worker.stop()
    for worker in workers:
        worker.thread.join(_STOP_S)


def _new_log(folder: Path) -> TextIO:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for old in sorted(folder.glob("tune-*.log"), reverse=True)[LOGS_KEPT - 1 :]:
            old.unlink(missing_ok=True)
        return (folder / f"tune-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log").open("a", errors="replace")
    except OSError as error:
        raise BadInput(f"cannot write to {folder}: {error.strerror}; set PRETUNE_HOME") from error
