"""From the names on a command line to one workload."""

import difflib
import os
from collections.abc import Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path

from pretune.schema.errors import BadInput
from pretune.schema.text import printable
from pretune.workloads.built_in import BUILT_IN
from pretune.workloads.formats import read_source
from pretune.workloads.model_config import FILE_NAME
from pretune.workloads.model_folder import ADAPTER_FILE
from pretune.workloads.model_sizes import read_at_sizes
from pretune.workloads.ranges import one_span_each
from pretune.workloads.source import open_source
from pretune.workloads.tally import Tally
from pretune.workloads.workload import ReadOptions, Workload

_DEFAULTS = ReadOptions()


def read_workloads(sources: Sequence[str], options: ReadOptions = _DEFAULTS) -> Workload:
    """Read and merge files, `-` and built-in names. Raises BadInput, naming file, line and field."""
    merged = Tally("the workload", options)
    notes: list[str] = []
    for source in sources:
        tally = read_at_sizes(partial(_read, source), options, once=source == "-")
        if not tally.items:
            tally.note("holds no convolution or GEMM, nor any other op that pretune tunes")
        notes += tally.notes()
        merged.used |= tally.used
        merged.recorded |= tally.recorded
        if not merged.items:
            merged.items = tally.items
            continue
        for item in tally.items.values():
            merged.add(item.problem, item.name, item.count, item.per_step)
    if not merged.items:
        raise BadInput("\n".join(notes) or "no workload was named")
    notes += merged.notes()
    notes += [f"--{name} had no effect" for name in _unused(options, merged.used)]
    items = one_span_each(merged.items.values())
    return Workload(items, list(dict.fromkeys(notes)), tuple(map(printable, sources)), frozenset(merged.recorded))


def _read(source: str, options: ReadOptions) -> Tally:
    if source not in (*BUILT_IN, "-") and os.path.isdir(source):  # noqa: PTH112 - Path("") is a folder
        if not (config := next(filter(os.path.lexists, (Path(source, FILE_NAME), Path(source, ADAPTER_FILE))), None)):
            raise BadInput(f"{printable(source)}: Is a directory, and holds no model's {FILE_NAME}")
        source = str(config)
    tally = Tally("standard input" if source == "-" else printable(source), options)
    if source in BUILT_IN:
        try:
            BUILT_IN[source](tally)
        except BadInput as error:
            raise BadInput(f"{source}: {error}") from error
    elif source == "-" or os.path.lexists(source):
        with open_source(source, tally.label) as opened:
            read_source(opened, tally)
    else:
        close = difflib.get_close_matches(source[:100].lower(), BUILT_IN, n=1)
        hint = f"did you mean {close[0]}?" if close else f"those are {', '.join(BUILT_IN)}"
        raise BadInput(f"{tally.label}: no such file, and not a built-in workload; {hint}")
    return tally


def _unused(options: ReadOptions, used: set[str]) -> list[str]:
    names = (field.name for field in fields(options) if field.name not in ("dim", "assume", "skip_bad"))
    given = [name for name in names if getattr(options, name) != getattr(_DEFAULTS, name) and name not in used]
    pairs = [f"dim {name}" for name in options.dim] + [f"assume {name}" for name in options.assume]
    return [name.replace("_", "-") for name in given] + [printable(pair) for pair in pairs if pair not in used]
