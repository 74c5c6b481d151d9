"""What a supervisor and its device process say to each other: a request, any number of steps, then one answer."""

from typing import Literal

import msgspec

from pretune.schema.problem import Problem
from pretune.schema.record import Tuned
from pretune.schema.target import Target
from pretune.search.contract import SearchOptions, Step


class Check(msgspec.Struct, tag=True):
    """Run a trivial kernel. Answered by a Device."""


class Measure(msgspec.Struct, tag=True):
    """Answered by a TargetInfo."""


class Tune(msgspec.Struct, tag=True):
    """Answered by a Tuned."""

    problem: Problem
    options: SearchOptions


class Recheck(msgspec.Struct, tag=True):
    """Answered by why each plan fails, by plan id."""

    tuned: Tuned
    barred: dict[str, str]


Request = Check | Measure | Tune | Recheck


class Device(msgspec.Struct, frozen=True):
    target: Target
    uuid: str | None
    driver: str
    pytorch: str = ""  # its version, if its calls are the baseline


class Stepped(msgspec.Struct, tag=True):
    step: Step


class Answer(msgspec.Struct, tag=True):
    value: msgspec.Raw


class Raised(msgspec.Struct, tag=True):
    kind: Literal["untunable", "busy", "short", "lost", "error"]
    detail: str


Reply = Stepped | Answer | Raised
