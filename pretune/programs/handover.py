"""The files through which a command and the processes under it talk. They lie in one temporary folder."""

from typing import Any

import msgspec

ORDERS = "orders.json"
STEPPING = ".stepping"  # after the id of a process that has begun its steps
REFUSAL = ".refusal"  # says why a process cannot do as ordered
HOOKED = "hooked"  # some process has imported PyTorch and read the orders
REPORT = ".report"


class Turn(msgspec.Struct, frozen=True):
    """A stretch of steps with pretune on, or off. The untimed ones come first."""

    on: bool
    untimed: int
    timed: int = 0


class Schedule(msgspec.Struct, frozen=True):
    """A process takes `warmup` steps, of which it times the first, and is held. If resumed, it takes the turns."""

    on: bool
    warmup: int
    turns: tuple[Turn, ...] = ()

    @property
    def steps(self) -> int:
        return self.warmup + sum(turn.untimed + turn.timed for turn in self.turns)


class Orders(msgspec.Struct, frozen=True):
    record: bool = False  # with a schedule: record the warm-up, take up new plans after it, and profile a last step
    most_steps: int | None = None  # to record
    schedule: Schedule | None = None

    @property
    def cut_short(self) -> bool:
        """Whether the program is to be ended before its own end."""
        return bool(self.most_steps or self.schedule)


class Handover(msgspec.Struct, frozen=True):
    options: dict[str, Any]  # the arguments of `enable`
    orders: Orders


class TimedTurn(msgspec.Struct, frozen=True):
    on: bool
    step_ms: float
    peak_bytes: int


class DeviceTime(msgspec.Struct, frozen=True):
    """Of the kernels in one step without pretune."""

    whole_ms: float
    covered_ms: float  # in the operators that pretune can tune


class StepReport(msgspec.Struct):
    """What one process found."""

    marker: str = ""  # the optimizer, module or graph whose calls mark the steps
    steps: int = 0
    is_rank: bool = False
    warmed_up: bool = False
    first_step_ms: float = 0.0
    start_up_ms: float = 0.0  # from the import of PyTorch to the end of the first step
    warm_step_ms: float = 0.0  # the quickest of the warm-up
    gpus: list[str] = []  # the UUIDs of those that it uses
    device_time: DeviceTime | None = None
    turns: list[TimedTurn] = []
    calls: dict[str, int] = {}  # served, passed and missed
    cannot_switch: str | None = None
    later_marker: str | None = None  # it took over after the warm-up, which ended the turns
