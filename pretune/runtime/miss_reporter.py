"""Misses and counts on their way to Redis: added up in memory, bounded, and sent by a thread in batches."""

import atexit
import os
import sys
import threading
import time
from collections import Counter
from contextlib import suppress

from pretune.cache.link import Link, Unreachable, close_links
from pretune.cache.misses import MAX_EVENTS, note_commands
from pretune.cache.reading import batches
from pretune.cache.wait_budget import BACKGROUND_TIMEOUT_S
from pretune.schema.bounded import tally
from pretune.schema.problem import Problem

MAX_PENDING = 4096  # distinct problems; a further one is dropped, and noted when it is next missed
_TICK_S = 1.0
_TICKS_FOR_COUNTS = 10  # counts alone are sent more rarely, since every process has some all day


class MissReporter:
    """One target's unsent notes. Its thread runs only while there are some."""

    def __init__(self, link: Link, target_id: str, timeout_s: float) -> None:
        self._link = link
        self._target_id = target_id
        self._timeout_s = timeout_s
        self._closed = False
        self._start_afresh()

    def _start_afresh(self) -> None:
        """Also run in a forked child: what is pending is the parent's to send."""
        self._lock = threading.Lock()
        self._sending = threading.Lock()
        self._missed: dict[Problem, int] = {}
        self._events: dict[str, int] = {}
        self._running = False
        self._hooked = False

    def miss(self, problem: Problem, calls: int) -> None:
        with self._lock:
            tally(self._missed, problem, calls, MAX_PENDING)
        if not self._running:
            self._start()

    def count(self, event: str, n: int) -> None:
        with self._lock:
            tally(self._events, event, n, MAX_EVENTS)
        if not self._running:
            self._start()

    def flush(self, timeout_s: float | None = None) -> None:
        """Send what is pending, the most called first. What cannot be sent stays pending."""
        timeout_s = timeout_s or self._timeout_s
        if self._link.failure:
            self._link.connect_soon()
        elif self._sending.acquire(timeout=timeout_s):
            try:
                self._send(timeout_s)
            finally:
                self._sending.release()
        else:
            self._link.give_up(timeout_s)

    def _send(self, timeout_s: float) -> None:
        with self._lock:
            missed, events, self._missed, self._events = Counter(self._missed), self._events, {}, {}
        unsent = list(batches(missed.most_common())) or ([[]] if events else [])
        with suppress(Unreachable):
            while unsent:
                # A refusal, such as a full Redis's, is in the replies. Sending those notes again would not help.
                self._link.ask(note_commands(self._target_id, dict(unsent[0]), events), timeout_s, repeatable=False)
                unsent, events = unsent[1:], {}
        for batch in unsent:
            for problem, calls in batch:
                self.miss(problem, calls)
        for event, n in events.items():
            self.count(event, n)

    def _start(self) -> None:
        with self._lock:
            if self._running:
                return
            self._running = True
        # A child of multiprocessing ends without running atexit.
        if not self._hooked and (multiprocessing := sys.modules.get("multiprocessing.util")):
            self._hooked = True
            multiprocessing.Finalize(None, self.flush, exitpriority=0)
        with suppress(RuntimeError):  # no thread is to be had, so they wait for a flush
            threading.Thread(target=self._run, name="pretune-notes", daemon=True).start()

    def _run(self) -> None:
        while not self._closed:
            for _ in range(_TICKS_FOR_COUNTS):
                time.sleep(_TICK_S)
                if self._missed or not self._events:
                    break
            self.flush(max(BACKGROUND_TIMEOUT_S, self._timeout_s))
            with self._lock:
                if not self._missed and not self._events:
                    self._running = False
                    return


_reporters: dict[tuple[Link, str], MissReporter] = {}


def shared_reporter(link: Link, target_id: str, timeout_s: float) -> MissReporter:
    return _reporters.setdefault((link, target_id), MissReporter(link, target_id, timeout_s))


@atexit.register
def shut_down() -> None:
    """Send what can be sent quickly, and close the process's connections."""
    while _reporters:
        reporter = _reporters.popitem()[1]
        reporter._closed = True
        reporter.flush()
    close_links()


def _after_fork() -> None:
    for reporter in _reporters.values():
        reporter._start_afresh()


os.register_at_fork(after_in_child=_after_fork)
