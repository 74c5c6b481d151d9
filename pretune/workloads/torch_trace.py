"""The Chrome trace that PyTorch's profiler exports with record_shapes=True."""

import json
import re
from array import array
from collections import Counter, defaultdict
from math import isfinite
from typing import Any

import numpy as np

from pretune.schema.errors import BadInput
from pretune.workloads.aten import OPS, problems_of
from pretune.workloads.json_stream import JsonStream
from pretune.workloads.source import Source
from pretune.workloads.tally import Tally, Unreadable, Unsupported

TITLE = "a PyTorch profiler trace"

MAX_DISTINCT_CALLS = 200_000
_SIGNS = re.compile(r'"(traceEvents|schemaVersion|deviceProperties|ph)"\s*:')
_RECORDED = ("Input Dims", "Input type", "Input Strides", "Concrete Inputs")
# Autograd's bookkeeping, and the events that lie around or inside one of OPS.
_WRAPPER = re.compile(r"aten::(conv(_transpose)?\dd|linear|matmul|einsum|\w*_conv\w*)|.*autograd::.*|\w+Backward\d*")
_HEAVY = re.compile(r"attention|mm(_|$)|addmv|rnn|lstm|gru", re.IGNORECASE)
_ROUNDING_US = 0.01


def recognises(source: Source) -> bool:
    return "".join(source.first_lines[:1]).startswith(("{", "[")) and bool(_SIGNS.search(source.preview))


def read(source: Source, tally: Tally) -> None:
    stream = JsonStream(source.text, tally, json.JSONDecoder(strict=False))
    if not (stream.take("[") or (stream.take("{") and stream.enter_member("traceEvents"))):
        raise Unreadable(f"{tally.label}, line {stream.line()}: expected the traceEvents array of a profiler trace")
    trace = _Trace(tally)
    tally.each(((line, (line, event)) for line, event in stream.elements("]")), trace.see)
    trace.count()


class _Trace:
    """A trace has millions of calls and few distinct ones, so a call is kept as three numbers."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._calls: dict[tuple[str, bytes], int] = {}  # op and arguments: index
        self._lines: list[int] = []
        self._spans: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))  # by thread: start, end, index
        self._steps: set[str] = set()
        self._conv_tf32: set[bool] = set()
        self._f32_launchers: set[str] = set()
        self._tf32_launchers: set[str] = set()

    def see(self, numbered: tuple[int, Any]) -> None:
        line, event = numbered
        if not isinstance(event, dict):
            raise BadInput("a trace event must be an object")
        name, args = event.get("name"), event.get("args")
        if not isinstance(name, str):
            return
        args = args if isinstance(args, dict) else {}
        if name in OPS and event.get("cat") != "gpu_user_annotation":
            self._see_call(line, name, args, event)
        elif name.startswith("ProfilerStep#"):
            self._steps.add(name)
        elif event.get("cat") == "kernel":
            if "tf32" in name or "s1688gemm" in name:
                self._remember(self._tf32_launchers, args)
        elif event.get("cat") in ("cpu_op", "Operator") and not _WRAPPER.fullmatch(name[:200]):
            heavy = _HEAVY.search(name)
            self._tally.skip("attention and other products that pretune does not tune" if heavy else "other ops", name)

    def _see_call(self, line: int, name: str, args: dict[str, Any], event: dict[str, Any]) -> None:
        if "Input Dims" not in args:
            raise Unsupported("calls with no shapes (profile with record_shapes=True)", name)
        recorded = json.dumps({key: args[key] for key in _RECORDED if key in args}, separators=(",", ":")).encode()
        if b'"float"' in recorded:
            if name == "aten::_convolution":  # its last argument is cuDNN's allow_tf32
                scalars = args.get("Concrete Inputs")
                if isinstance(scalars, list) and len(scalars) == 13 and scalars[12]:
                    self._conv_tf32.add(scalars[12] == "True")
            elif "mm" in name:
                self._remember(self._f32_launchers, args)
        index = self._calls.setdefault((name, recorded), len(self._calls))
        if index == len(self._lines):
            self._lines.append(line)
            if index == MAX_DISTINCT_CALLS:
                raise Unreadable(f"{self._tally.label}: more than {index:,} distinct calls; record fewer steps")
        try:
            start = float(event.get("ts", 0))
            end = start + float(event.get("dur", 0))
        except (TypeError, ValueError, OverflowError):
            end = float("nan")
        if not isfinite(end):
            raise BadInput(f"{name}: ts and dur must be numbers")
        self._spans[f"{event.get('pid')} {event.get('tid')}"].extend((start, end, index))

    @staticmethod
    def _remember(launchers: set[str], args: dict[str, Any]) -> None:
        if len(launchers) < 100_000 and "External id" in args:
            launchers.add(str(args["External id"])[:30])

    def count(self) -> None:
        calls = list(self._calls)
        counts = self._outermost([name for name, _ in calls])
        conv_tf32 = self._conv_tf32.pop() if len(self._conv_tf32) == 1 else None
        gemm_tf32 = True if self._f32_launchers & self._tf32_launchers else None

        def take(index: int) -> None:
            name, recorded = calls[index]
            try:
                for problem in problems_of(name, recorded, self._tally, conv_tf32 if "conv" in name else gemm_tf32):
                    self._tally.add(problem, count=counts[index])
            except Unsupported as call:
                self._tally.skip(call.reason, call.kind, counts[index])

        self._tally.each(((self._lines[index], index) for index in counts), take)
        self._tally.divide(self._tally.option("steps", len(self._steps)))

    def _outermost(self, names: list[str]) -> Counter[int]:
        """How often each call ran outside any other, in order of first start. Ops nest, and events may be unsorted."""
        counts: Counter[int] = Counter()
        first: dict[int, float] = {}
        for flat in self._spans.values():
            spans = np.frombuffer(flat).reshape(-1, 3)
            outer = (-np.inf, -np.inf, "")
            for row in np.lexsort((-spans[:, 1], spans[:, 0])):
                start, end, number = spans[row].tolist()
                index = int(number)
                inside = start < outer[1] and end <= outer[1] + _ROUNDING_US
                if not inside or (start, end, names[index]) == outer:  # merged traces repeat their times
                    outer = (start, end, names[index])
                    counts[index] += 1
                    first[index] = min(start, first.get(index, start))
        return Counter({index: counts[index] for index in sorted(first, key=first.__getitem__)})
