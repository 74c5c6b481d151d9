"""A `Tally` collects the problems of one source, and notes on what its reader assumed, skipped or could not read."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from pretune.schema.errors import BadInput, PretuneError
from pretune.schema.problem import Problem
from pretune.schema.tensor import ceil_div
from pretune.schema.text import printable
from pretune.workloads.workload import Item, ReadOptions

T = TypeVar("T")

MAX_PROBLEMS = 1_000_000
MAX_COUNT = 10**12
_MAX_KINDS = 10_000
_SHOWN = 5
_TF32_BY_DEFAULT = {"conv": (True, "convolutions allow TF32"), "gemm": (False, "GEMMs do not allow TF32")}


class Unsupported(PretuneError):
    """A well-formed call that pretune does not tune. It is counted under `reason`, and reading goes on."""

    def __init__(self, reason: str, kind: str = "") -> None:
        super().__init__(reason, kind)
        self.reason, self.kind = reason, kind


class Unreadable(BadInput):
    """A fault of the whole source, which --skip-bad does not pass over. The message names the source."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


class Tally:
    def __init__(self, label: str, options: ReadOptions) -> None:
        self.label = label
        self.items: dict[Problem, Item] = {}
        self.swept = 0
        self.recorded: set[Problem] = set()
        self.used: set[str] = set()
        self.assumable = options.assume
        self._options = options
        self._notes: dict[str, None] = {}
        self._ignored_columns: dict[str, None] = {}
        self.skipped: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._bad = 0

    def add(self, problem: Problem, name: str = "", count: int = 1, per_step: float | None = None) -> None:
        if item := self.items.get(problem):
            item.count += count
            item.per_step = None if item.per_step is None or per_step is None else item.per_step + per_step
            item.name = item.name or printable(name, " ")
        elif len(self.items) < MAX_PROBLEMS:
            item = self.items[problem] = Item(problem, printable(name, " "), count, per_step)
        else:
            raise Unreadable(f"{self.label}: more than {MAX_PROBLEMS:,} distinct problems; split the workload")
        if max(item.count, item.per_step or 0) > MAX_COUNT:
            self.note(f"counts that add up to more than the limit of {MAX_COUNT:,} were cut to it")
            item.count, item.per_step = min(item.count, MAX_COUNT), item.per_step and min(item.per_step, MAX_COUNT)

    def each(self, numbered: Iterable[tuple[int, T]], take: Callable[[T], None]) -> None:
        """Pass each entry to `take`, and blame its line for what `take` raises."""
        for line, entry in numbered:
            try:
                take(entry)
            except Unsupported as call:
                self.skip(call.reason, call.kind)
            except Unreadable:
                raise
            except BadInput as error:
                self.bad(f"line {line}", error)

    def bad(self, place: str, error: object) -> None:
        if not self._options.skip_bad:
            raise Unreadable(f"{self.label}, {place}: {error}")
        self._bad += 1
        if self._bad <= _SHOWN:
            self.note(f"skipped {place}: {error}")

    def skip(self, reason: str, kind: str = "", count: int = 1) -> None:
        kinds = self.skipped[reason]
        kinds[kind[:80] if len(kinds) < _MAX_KINDS else ""] += count

    def note(self, text: str) -> None:
        self._notes[text] = None

    def ignore_columns(self, columns: Iterable[str]) -> None:
        if len(self._ignored_columns) < _MAX_KINDS:
            self._ignored_columns |= dict.fromkeys(column[:80] for column in columns)

    def option(self, name: str, default: Any = None) -> Any:
        """An option's value. Asking marks it as used, so that the user can be told of those that did nothing."""
        self.used.add(name)
        value = getattr(self._options, name)
        return default if value is None else value

    def assume(self, note: str, **defaults: Any) -> dict[str, Any]:
        """Values for fields that the source does not record: those of --assume, or else the defaults."""
        given = {name: value for name, value in self.assumable.items() if name in defaults}
        self.used.update(f"assume {name}" for name in given)
        if not given:
            self.note(f"{note} (--assume sets {', '.join(defaults)})")
        return defaults | given

    def math_dtype(self, dtype: str, op: str, seen_tf32: bool | None = None) -> str:
        """The dtype, with tf32 for f32 if the options, the source (`seen_tf32`) or PyTorch's default allow it."""
        if dtype != "f32" or op not in _TF32_BY_DEFAULT:
            return dtype
        allowed = self.option("tf32", seen_tf32)
        if allowed is None:
            allowed, words = _TF32_BY_DEFAULT[op]
            self.note(f"assumed that f32 {words}, as is PyTorch's default (--tf32 or --no-tf32 sets it)")
        return "tf32" if allowed else "f32"

    def layout(self, note: str) -> str:
        """The layout of a call whose source does not tell it."""
        if not self.option("layout"):
            self.note(f"{note} (--layout sets it)")
        return str(self.option("layout", "channels_first"))

    def divide_by_steps(self, steps: int | None) -> None:
        """Turn the counts into calls in one step, if the number of steps is known."""
        if not steps:
            return
        if steps > 1:
            self.note(f"counts are divided by {steps} steps, rounding up (--steps sets it)")
        for item in self.items.values():
            item.count, item.per_step = ceil_div(item.count, steps), item.count / steps

    def notes(self) -> list[str]:
        notes = list(self._notes)
        if self._ignored_columns:
            columns = ", ".join(self._ignored_columns)
            notes.append(f"passed over columns that tell of a GPU, a kernel, a timing or a problem's origin: {columns}")
        if self._bad > _SHOWN:
            notes.append(f"skipped {self._bad:,} bad entries in all")
        for reason, kinds in self.skipped.items():
            named = [f"{kind} {count:,}" for kind, count in kinds.most_common() if kind]
            more = [f"{len(named) - _SHOWN} more kinds"] if len(named) > _SHOWN else []
            listing = f" ({', '.join(named[:_SHOWN] + more)})" if named else ""
            notes.append(f"skipped {reason}: {kinds.total():,}{listing}")
        return [printable(f"{self.label}: {note}") for note in notes]
