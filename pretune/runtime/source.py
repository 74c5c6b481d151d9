"""A runtime's view of the cache, which never raises and never stalls."""

import os
import sys
import threading
import warnings
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from pretune.cache.address import parse_url
from pretune.cache.link import Link, Unreachable, describe, shared_link
from pretune.cache.reading import Miss, batches, checked_attachment, decode_record
from pretune.cache.signing import NO_KEYS, Keyring
from pretune.cache.targets import near_misses
from pretune.runtime.known_families import KnownFamilies
from pretune.runtime.miss_reporter import MissReporter, shared_reporter, shut_down
from pretune.runtime.source_kinds import HomeOrigin, Origin, RedisOrigin, SnapshotOrigin
from pretune.schema.errors import BadInput, CacheWarning, DamagedData, NewerVersion
from pretune.schema.family import Family, families
from pretune.schema.problem import Problem, describe_problem, family_key, problem_key
from pretune.schema.record import Record
from pretune.schema.target import Target
from pretune.settings import Settings

DEFAULT_TIMEOUT_MS = 75  # with the work around it, an outage then costs under 100
_MAX_TIMEOUT_MS = 600_000

_warned: dict[tuple[str, str], object] = {}
_sources: "weakref.WeakSet[PlanSource]" = weakref.WeakSet()


class PlanSource:
    """One target's records, from PRETUNE_SNAPSHOT, else Redis, else PRETUNE_HOME. Safe across threads and forks.

    It starts connecting when it is made, so make it early. Misses go to Redis whenever there is a URL.
    """

    def __init__(self, settings: Settings, target: Target) -> None:
        self.snapshot_digest: str | None = None
        self._target = target
        self._target_id = target.id
        self._timeout_s = _timeout_ms(settings.timeout_ms) / 1000
        self._lock = threading.Lock()
        self._counts = {"timeouts": 0, "damaged": 0}
        self._reporter: MissReporter | None = None
        self._keyring = NO_KEYS
        self.families = KnownFamilies()
        self._origin: Origin | Miss
        _sources.add(self)
        try:
            self._origin = self._open(settings)
        except Exception as error:
            self._origin = _miss(error, "the cache")
            if settings.trusted_keys and self._keyring is NO_KEYS:
                self._origin = Miss("untrusted", describe(error))
            _warn_once(self._origin.detail, "opening", f"{self._origin.detail}. Using heuristics.")

    def _open(self, settings: Settings) -> Origin:
        self._keyring = Keyring.to_read(settings)
        if settings.snapshot:
            try:
                if settings.url:
                    self._report_to(settings.url)
            except Exception as error:
                _warn_once("PRETUNE_URL", "opening", f"{_miss(error, 'Redis').detail}. Misses are not reported.")
            origin = SnapshotOrigin(settings.snapshot)
            self.snapshot_digest = None if origin.snapshot.damage else origin.snapshot.digest
            return origin
        return RedisOrigin(self._report_to(settings.url)) if settings.url else HomeOrigin(settings.home)

    def _report_to(self, url: str) -> Link:
        link = shared_link(parse_url(url), self._timeout_s)
        self._reporter = shared_reporter(link, self._target_id, self._timeout_s)
        return link

    def fetch(self, problems: Sequence[Problem], timeout_s: float | None = None) -> list[Record | Miss]:
        """Each problem's record or else its range's, in one round trip for every 500. A background thread may pass a
        longer timeout."""
        found: dict[Problem, Record | Miss] = {
            problem: ranged for problem in problems if (ranged := self.families.without_asking(problem))
        }
        for batch in batches(problem for problem in problems if problem not in found):
            for problem, stored in zip(batch, self._fetch(batch, timeout_s or self._timeout_s), strict=True):
                found[problem] = stored if isinstance(stored, Record) else self.families.record_for(problem) or stored
        return [found[problem] for problem in problems]

    def _fetch(self, problems: Sequence[Problem], timeout_s: float) -> list[Record | Miss]:
        origin = self._origin
        if isinstance(origin, Miss):
            return [origin] * len(problems)
        keys = [problem_key(problem) for problem in problems]
        try:
            wanted = _families_of(problems if origin.is_remote else ())  # which saves a round trip
            stored = origin.read(self._target_id, list(dict.fromkeys([*keys, *wanted])), timeout_s)
            results = [decode_record(stored[key], self._target_id, key, self._keyring) for key in keys]
            if not origin.is_remote:
                pairs = zip(problems, results, strict=True)
                wanted = _families_of(each for each, found in pairs if isinstance(found, Miss) or found.ranges)
                stored = origin.read(self._target_id, list(wanted), timeout_s) if wanted else {}
            self._learn(origin, wanted, stored, timeout_s)
        except Exception as error:
            return [self._failed(origin, error)] * len(problems)
        if origin.damage:
            _warn_once(origin.name, "damaged", f"{origin.damage}.")
        for problem, found in zip(problems, results, strict=True):
            if isinstance(found, Miss) and found.reason != "absent":
                self._unusable(origin, describe_problem(problem), found)
        if self._target not in origin.targets and (others := near_misses(self._target, origin.targets)):
            message = (
                f"{origin.name} has nothing for this process's target, {self._target_id}, only for other versions: "
                f"{', '.join(others[:5])}. Using heuristics; tune with the libraries that this process loads."
            )
            _warn_once(origin.name, self._target_id, message)
        return results

    def _learn(
        self, origin: Origin, wanted: Mapping[str, Family], stored: Mapping[str, bytes | None], timeout_s: float
    ) -> None:
        for key, family in wanted.items():
            if not self.families.is_current(family, stored[key]):
                found = decode_record(stored[key], self._target_id, key, self._keyring)
                self.families.replace(family, stored[key], found if isinstance(found, Record) else None)
                if isinstance(found, Record):
                    with suppress(Unreachable):  # each new size is then looked up
                        self.families.list_keys(partial(origin.keys, self._target_id, timeout_s))
                elif found.reason != "absent":
                    self._unusable(origin, f"the family {key}", found)

    def _unusable(self, origin: Origin, what: str, miss: Miss) -> None:
        self.count("untrusted" if miss.reason == "untrusted" else "damaged")
        _warn_once(origin.name, miss.reason, f"for {what} in {origin.name}, {miss.detail}. Using heuristics for it.")

    def attachment(self, digest: str) -> bytes | None:
        """None if it is missing, damaged or out of reach: the plan is then built from its own fields."""
        origin = self._origin
        if isinstance(origin, Miss):
            return None
        try:
            data = origin.read_attachment(digest, self._timeout_s)
        except Exception as error:
            self._failed(origin, error)
            return None
        checked = checked_attachment(data, digest)
        if checked is not data:
            self.count("damaged")
            _warn_once(origin.name, "damaged", f"a compiled plan in {origin.name} is damaged. Compiling it afresh.")
        return checked

    def _failed(self, origin: Origin, error: Exception) -> Miss:
        if isinstance(error, Unreachable) and error.timed_out:
            self.count("timeouts")
        miss = _miss(error, origin.name)
        _warn_once(origin.name, miss.reason, f"{miss.detail}. Using heuristics meanwhile.")
        return miss

    def note_miss(self, problem: Problem, calls: int = 1) -> None:
        """Tell the fleet, in the background, that a problem wants tuning. Without Redis there is nobody to tell."""
        if reporter := self._reporter:
            reporter.miss(problem, calls)

    def count(self, event: str, n: int = 1) -> None:
        """Add to `stats`, and in the background to the fleet's totals."""
        with self._lock:
            self._counts[event] = self._counts.get(event, 0) + n
        if reporter := self._reporter:
            reporter.count(event, n)

    def stats(self) -> dict[str, int]:
        """What has been counted, with this source's own `timeouts`, `damaged`, `untrusted` and `round_trips`."""
        origin = self._origin
        with self._lock:
            return self._counts | {"round_trips": 0 if isinstance(origin, Miss) else origin.round_trips}

    def flush(self) -> None:
        """Send the misses now, if Redis is up. This also happens at exit."""
        if reporter := self._reporter:
            reporter.flush()

    def close(self) -> None:
        """Flush, and miss from now on. The connection is the process's, and stays for other sources."""
        self.flush()
        self._reporter, self.families = None, KnownFamilies()
        self._origin = Miss("unreachable", "the source is closed")


def reset() -> None:
    """Close the process's connections, and forget its outages and warnings, as between two tests."""
    shut_down()
    _warned.clear()


def _families_of(problems: Iterable[Problem]) -> dict[str, Family]:
    distinct = dict.fromkeys(family for problem in problems for family in families(problem))
    return {family_key(family): family for family in distinct}


def _miss(error: Exception, place: str) -> Miss:
    if isinstance(error, DamagedData):
        return Miss("newer" if isinstance(error, NewerVersion) else "damaged", str(error))
    if isinstance(error, BadInput):
        return Miss("unreachable", str(error))
    return Miss("unreachable", f"{place} is unreachable: {describe(error)}")


def _timeout_ms(text: str) -> float:
    with suppress(ValueError):
        if 1 <= (value := float(text or DEFAULT_TIMEOUT_MS)) <= _MAX_TIMEOUT_MS:
            return value
    message = f"PRETUNE_TIMEOUT_MS must be a number from 1 to {_MAX_TIMEOUT_MS}. Using {DEFAULT_TIMEOUT_MS}."
    _warn_once("PRETUNE_TIMEOUT_MS", "", message)
    return DEFAULT_TIMEOUT_MS


def _warn_once(place: str, kind: str, message: str) -> None:
    """Once a process, however many sources it has."""
    first = object()
    if _warned.setdefault((place, kind), first) is not first:
        return
    try:
        warnings.warn(f"pretune: {message}", CacheWarning, stacklevel=2)
    except CacheWarning as warning:  # warnings are errors here, and the cache must still not fail the caller's work
        with suppress(OSError, ValueError):
            print(f"CacheWarning: {warning}", file=sys.stderr)


def _after_fork() -> None:
    for source in _sources:
        source._lock = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
