"""The files through which a command and the processes under it talk. They lie in one temporary folder."""

import msgspec

OPTIONS = "options.json"  # the arguments of `enable`
ORDERS = "orders.json"  # apart from those, since the program's pretune may be an earlier one
ENOUGH = "enough"  # made by a process that has taken the steps that were wanted
REPORT = ".report"


class Turn(msgspec.Struct, frozen=True):
    """A stretch of steps one way. The untimed ones come first."""

    on: bool
    untimed: int
    timed: int = 0


class Schedule(msgspec.Struct, frozen=True):
    """What to time: the first step, and then the turns. With no `markers`, only find out what the steps are."""

    on: bool = True
    markers: tuple[str, ...] = ()  # the ranks of a pipeline each have their own
    turns: tuple[Turn, ...] = ()


class Orders(msgspec.Struct, frozen=True):
    most_steps: int | None = None
    schedule: Schedule | None = None


class TimedTurn(msgspec.Struct, frozen=True):
    on: bool
    step_ms: float
    peak_bytes: int


class StepReport(msgspec.Struct):
    """What one process found."""

    marker: str = ""  # the optimizer, module or graph whose calls mark the steps
    steps: int = 0
    is_rank: bool = False
    first_step_ms: float = 0.0
    start_up_ms: float = 0.0  # from the import of PyTorch to the end of the first step
    turns: list[TimedTurn] = []
    calls: dict[str, int] = {}  # served, passed and missed
    cannot_switch: str | None = None
    cannot_compare: str | None = None
