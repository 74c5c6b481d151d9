"""Any problem: from and to plain data, its key, and a line that describes it."""

import difflib
import hashlib
import reprlib
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, get_args

import msgspec

from pretune.schema import fields
from pretune.schema.between import is_between, spans
from pretune.schema.errors import BadInput, ProblemError
from pretune.schema.family import MOST_FAMILIES, Exact, Family, Span
from pretune.schema.gemm import Gemm

Problem = Exact | Span

OPS: dict[str, type[Exact]] = {kind.op: kind for kind in get_args(Exact)}
SMALL_PROBLEM = Gemm(dtype="f32", m=64, n=48, k=32)  # every healthy device can tune it
# A recording's name for a problem that may replace another of its problems, and which sums therefore leave out.
ALTERNATIVE = "fused alternative"
ANNOTATIONS = ("name", "count", "steps", "processes", "per_step")  # what a workload says about a problem
_DEFAULTS = {op: {field.name: field.default for field in msgspec.structs.fields(kind)} for op, kind in OPS.items()}


def parse_problem(data: Mapping[str, Any]) -> Problem:
    """Build a problem from its fields. ANNOTATIONS are allowed, and are not part of it."""
    found = parse_problems(data)
    if len(found) > 1:  # the one that these very fields spell, or else the widest
        spelling = msgspec.json.encode(dict(data), order="sorted")
        found.sort(key=lambda each: msgspec.json.encode(problem_fields(each), order="sorted") != spelling)
    return found[0]


def parse_problems(data: Mapping[str, Any]) -> list[Problem]:
    """The same, with those sizes of a range that are canonical in another family, such as a single row."""
    if "op" not in data:
        raise ProblemError("op", f"missing; it is one of {', '.join(OPS)}")
    op = fields.choice("op", data["op"], tuple(OPS))
    known = _DEFAULTS[op]
    given = {name: value for name, value in data.items() if name != "op" and name not in ANNOTATIONS}
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(str(name)[:100], known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"the fields are {', '.join(known)}"
            raise ProblemError(reprlib.repr(name).strip("'"), f"unknown for {op}; {hint}")
    for name, default in known.items():
        if default is msgspec.NODEFAULT and name not in given:
            raise ProblemError(name, f"missing; every {op} needs it")
    return list(spans(OPS[op], given)) if any(map(is_between, given.values())) else [OPS[op](**given)]


def as_problem(problem: Problem | Mapping[str, Any]) -> Problem:
    if isinstance(problem, Problem):
        return problem
    if isinstance(problem, Mapping):
        return parse_problem(problem)
    kinds = ", ".join(kind.__name__ for kind in OPS.values())
    raise BadInput(f"a problem is one of {kinds}, or a dict, not {type(problem).__name__}")


def workload_line(problem: Problem, count: int) -> bytes:
    return msgspec.json.encode(problem_fields(problem) | {"count": count}) + b"\n"


def problem_fields(problem: Problem) -> dict[str, Any]:
    """The canonical fields, less those at their defaults, so that a field added later leaves keys as they are."""
    if isinstance(problem, Span):
        return problem.spelled(problem_fields(problem.of))
    op = problem.op
    defaults, values = _DEFAULTS[op], msgspec.structs.asdict(problem)
    return {"op": op} | {name: value for name, value in values.items() if value != defaults[name]}


def problem_key(problem: Problem) -> str:
    """32 hex digits of the SHA-256 of the canonical fields, as a msgpack map with sorted keys."""
    return family_key(problem.family) if isinstance(problem, Span) else _key(problem_fields(problem))


@lru_cache(MOST_FAMILIES)
def family_key(family: Family) -> str:
    return _key({"op": "family", "of": problem_fields(family.of), "places": family.places})


def _key(named: dict[str, Any]) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(named, order="sorted")).hexdigest()[:32]


def moved_bytes(problem: Problem) -> int:
    """The least memory traffic: each input read once and each output written once."""
    return sum(
        operand.nbytes * min(operand.size, operand.span) // operand.span * (2 if operand.role == "inout" else 1)
        for operand in problem.operands()
    )


def op_plural(op: str) -> str:
    return OPS[op].plural or op.replace("_", " ")


def describe_problem(problem: Problem) -> str:
    """One short line for tables and messages."""
    rest = problem_fields(problem)
    words = [rest.pop("op"), rest.pop("dtype"), *problem.words(rest)]
    words += [name if value is True else f"{name}={value}" for name, value in rest.items()]
    return " ".join(filter(None, words))
