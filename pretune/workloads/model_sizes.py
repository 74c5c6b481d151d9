"""--batch, --seq-len and --tokens as lists and ranges, for any source: it is read at several sizes."""

import re
import reprlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from math import ceil, prod
from typing import Any

from pretune.schema import fields
from pretune.schema.between import covering, ends
from pretune.schema.errors import BadInput, ProblemError
from pretune.schema.family import Exact, Span
from pretune.workloads.ranges import summed
from pretune.workloads.spellings import parse_value
from pretune.workloads.sweeps import Sweep
from pretune.workloads.tally import Tally
from pretune.workloads.workload import Item, ReadOptions, Sizes

MAX_SIZES = 10_000
MAX_READINGS = 1024


def parse_sizes(option: str, text: str) -> Sizes:
    """A number, or a list of numbers, sweeps and ranges. Commas separate them, except in a number such as 4,096."""
    listed = re.sub(r"(?<=\d),(?=0\d\d(?!\d))", "", text).strip().strip("[]")
    try:
        sweep = Sweep({"m": parse_value("m", f"[{listed}]")})
        if sweep.size > MAX_SIZES:
            raise ProblemError("m", f"{reprlib.repr(text)} makes {sweep.size:,} sizes; the limit is {MAX_SIZES:,}")
        return tuple(dict.fromkeys(_size(entry["m"]) for entry in sweep))
    except ProblemError as error:
        raise ProblemError(option, error.reason) from error


def _size(value: Any) -> int | range:
    low, high = ends("m", value) if isinstance(value, dict) else (value, value)
    return fields.whole("m", low) if low == high else range(low, fields.whole("m", high) + 1)


def read_at_sizes(read: Callable[[ReadOptions], Tally], options: ReadOptions, *, once: bool = False) -> Tally:
    """A step is the mean of a pass at each listed size or range. With `once`, the source cannot be read again."""
    listed: dict[str, Sizes] = {
        name: sizes for name in ("batch", "seq_len") if isinstance(sizes := getattr(options, name), tuple)
    }
    # Models take a plain list of --tokens themselves.
    if options.tokens and any(isinstance(each, range) for each in options.tokens):
        listed["tokens"] = options.tokens

    def at(sizes: dict[str, int]) -> ReadOptions:
        changes: dict[str, Any] = {name: (size,) if name == "tokens" else size for name, size in sizes.items()}
        return replace(options, **changes)

    largest = {name: max(_sampled_sizes(each)[-1] for each in sizes) for name, sizes in listed.items()}
    tally = read(at(largest))
    used = {name: sizes for name, sizes in listed.items() if name in tally.used}
    if not used:
        return tally
    flags = " and ".join(f"--{name.replace('_', '-')}" for name in used)
    if once:
        raise BadInput(f"{flags}: a list or a range needs a file, since standard input can be read only once")
    if (readings := prod(sum(len(_sampled_sizes(each)) for each in sizes) for sizes in used.values())) > MAX_READINGS:
        raise BadInput(f"{flags}: that would read the model at {readings:,} sizes; the limit is {MAX_READINGS:,}")
    tally.items, passes = {}, list(product(*used.values()))
    if len(passes) > 1:
        tally.note(f"a step is the mean of {len(passes):,} passes, one for each of {flags}")
    for parts in passes:
        points = product(*map(_sampled_sizes, parts))
        runs = {each: read(at(largest | dict(zip(used, each, strict=True)))).items.values() for each in points}
        for item in _as_ranges({sizes: list(items) for sizes, items in runs.items()}, tally):
            tally.add(item.problem, item.name, item.count, item.per_step and item.per_step / len(passes))
    return tally


def _sampled_sizes(sizes: int | range) -> Sequence[int]:
    return sorted({*sizes[:2], *sizes[-2:]}) if isinstance(sizes, range) else [sizes]


def _as_ranges(runs: dict[tuple[int, ...], list[Item]], tally: Tally) -> list[Item]:
    """Join each layer's problems at the sampled sizes into a range, which has the calls of one pass."""
    if len(runs) == 1:
        return next(iter(runs.values()))
    layers: defaultdict[str, defaultdict[Exact, list[Item]]] = defaultdict(lambda: defaultdict(list))
    for item in (item for items in runs.values() for item in items):
        if not isinstance(item.problem, Span):
            layers[item.name][item.problem].append(item)
    spanned, lone = [], {item.problem for item in runs[max(runs)]}
    for name, found in layers.items():
        fixed = {problem: [problem] for problem, items in found.items() if len(items) >= len(runs)}
        for problem, members in (fixed | covering(each for each in found if each not in fixed)).items():
            total = summed(problem, [item for member in members for item in found[member]])
            per_step = total.per_step and total.per_step / len(runs)
            spanned.append(replace(total, count=ceil(total.count / len(runs)), per_step=per_step))
            if problem in lone and problem not in fixed:
                tally.note(
                    f"{name or 'a layer'} varies in a size that no range holds, and is covered only near the ends"
                )
    return spanned
