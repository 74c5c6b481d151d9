"""The Chrome trace that PyTorch's profiler exports with record_shapes=True."""

import json
import re
from array import array
from collections import Counter, defaultdict
from math import isfinite
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pretune.schema.aten import ATEN, attention, cross_entropy
from pretune.schema.conv import Conv
from pretune.schema.errors import BadInput
from pretune.schema.gemm import Gemm
from pretune.workloads.aten import PRODUCTS, problems_of, why_left_out
from pretune.workloads.json_stream import LENIENT, JsonStream
from pretune.workloads.source import Source
from pretune.workloads.tally import Tally, Unreadable, Unsupported
from pretune.workloads.trace_kernels import TF32, Kernels, external_id, transposes

TITLE = "a PyTorch profiler trace"

MAX_DISTINCT_CALLS = 200_000
_SIGNS = re.compile(r'"(traceEvents|schemaVersion|deviceProperties|ph)"\s*:')
_EXECUTION_TRACE = re.compile(r'"nodes"\s*:\s*\[')
_RECORDED = ("Input Dims", "Input type", "Input Strides", "Concrete Inputs")
_INNER_CONVOLUTION = "aten::_convolution"  # its last argument is cuDNN's allow_tf32
_ATTENTION, _MATH_BACK_END = f"aten::{attention.NAME}", "aten::_scaled_dot_product_attention_math"
_BACK_ENDS = {f"aten::_scaled_dot_product_{name}_attention" for name in ("cudnn", "flash", "efficient")}
_LOSS, _INSIDE_LOSS = f"aten::{cross_entropy.NAME}", ("aten::nll_loss_forward", "aten::nll_loss2d_forward")
_NO_ARGUMENTS = b'{"Input Dims":[],"Input type":[]}'
_CALLS = {_INNER_CONVOLUTION, _MATH_BACK_END, *_BACK_ENDS, *(f"aten::{operator}" for operator in ATEN)}
_ROUNDING_US = 0.01


def recognises(source: Source) -> bool:
    signs = _SIGNS.search(source.preview) or _EXECUTION_TRACE.search(source.preview, 0, 2000)
    return "".join(source.first_lines[:1]).startswith(("{", "[")) and bool(signs)


def read(source: Source, tally: Tally) -> None:
    stream = JsonStream(source.text, tally, LENIENT)
    if _EXECUTION_TRACE.search(source.preview, 0, 2000) and not _SIGNS.search(source.preview, 0, 2000):
        raise Unreadable(
            f"{tally.label}: this looks like a PyTorch execution trace (ExecutionTraceObserver), and a profiler trace "
            "is needed: use torch.profiler.profile(record_shapes=True), then export_chrome_trace"
        )
    if not (stream.take("[") or (stream.take("{") and stream.enter_member("traceEvents"))):
        raise Unreadable(f"{tally.label}, line {stream.line()}: expected the traceEvents array of a profiler trace")
    trace = _Trace(tally)
    tally.each(((line, (line, event)) for line, event in stream.elements("]")), trace.see)
    trace.count()


class _Trace:
    """A trace has millions of calls and few distinct ones, so a call is kept as four numbers."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._calls: dict[tuple[str, bytes], int] = {}  # op and arguments: index
        self._lines: list[int] = []
        self._spans: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))  # start, end, index, External id
        self._op_starts = array("d")
        self._marks: list[tuple[str, float, float]] = []
        self._conv_tf32: set[bool] = set()
        self._loss_is_f32: set[bool] = set()  # only the calls inside a loss show autocast
        self._kernels = Kernels()

    def see(self, numbered: tuple[int, Any]) -> None:
        line, event = numbered
        if not isinstance(event, dict):
            raise BadInput("a trace event must be an object")
        name, args, category = event.get("name"), event.get("args"), str(event.get("cat")).lower()
        if not isinstance(name, str):
            return
        args = args if isinstance(args, dict) else {}
        if name in _CALLS and category != "gpu_user_annotation":
            self._see_call(line, name, args, event)
        elif name.startswith("ProfilerStep#"):
            self._marks.append((name, *_span(event)))
        elif category == "kernel":
            self._kernels.see_kernel(name, args)
        elif category in ("cuda_runtime", "cuda_driver", "runtime"):
            self._kernels.see_runtime_call(name, args, _thread(event), event.get("ts"))
            if "GraphLaunch" in name:
                self._op_starts.append(_span(event)[0])
        elif category in ("cpu_op", "operator"):
            if "::" in name:  # some PyTorch releases put annotations in this category too
                self._op_starts.append(_span(event)[0])
            if name in _INSIDE_LOSS:
                self._loss_is_f32.add(str(args.get("Input type")).startswith("['float'"))
            if reason := why_left_out(name[:200]):
                self._tally.skip(reason, name)

    def _see_call(self, line: int, name: str, args: dict[str, Any], event: dict[str, Any]) -> None:
        start, end = _span(event)
        self._op_starts.append(start)
        if "Input Dims" not in args:
            raise Unsupported("calls with no shapes (profile with record_shapes=True)", name)
        fields = {key: args[key] for key in _RECORDED if key in args}
        if name in (_ATTENTION, _LOSS):  # autograd numbers the calls that it may have to record
            fields["with_gradients"] = args.get("Sequence number", -1) != -1
        recorded = json.dumps(fields, separators=(",", ":")).encode()
        if name == _MATH_BACK_END:  # attention as plain GEMMs: only those count, not the call around them
            name, recorded = _ATTENTION, _NO_ARGUMENTS
        if name == _INNER_CONVOLUTION and b'"float"' in recorded:
            scalars = args.get("Concrete Inputs")
            if isinstance(scalars, list) and len(scalars) == 13 and scalars[12]:
                self._conv_tf32.add(scalars[12] == "True")
        index = self._calls.setdefault((name, recorded), len(self._calls))
        if index == len(self._lines):
            self._lines.append(line)
            if index == MAX_DISTINCT_CALLS:
                raise Unreadable(f"{self._tally.label}: more than {index:,} distinct calls; record fewer steps")
        lane = _thread(event) + " attention" * (name == _ATTENTION or name in _BACK_ENDS)
        self._spans[lane].extend((start, end, index, external_id(args)))

    def count(self) -> None:
        calls = list(self._calls)
        counts = self._counts([name for name, _ in calls])
        tf32 = {Conv.op: self._conv_tf32.pop()} if len(self._conv_tf32) == 1 else {}
        # One TF32 kernel is enough, since cuBLAS runs small products without TF32 even where it is allowed.
        with_tf32 = (calls[index] for index, traits in counts if traits & TF32)
        if any(name.removeprefix("aten::") in PRODUCTS and b'"float"' in recorded for name, recorded in with_tf32):
            tf32[Gemm.op] = True
        wide_loss = self._loss_is_f32 == {True}

        def take(call: tuple[int, int]) -> None:
            index, traits = call
            try:
                for problem in problems_of(*calls[index], self._tally, tf32, transposes(traits), wide_loss):
                    self._tally.add(problem, count=counts[call])
            except Unsupported as left_out:
                self._tally.skip(left_out.reason, left_out.kind, counts[call])

        if note := self._kernels.graph_note():
            self._tally.note(note)
        self._tally.each(((self._lines[call[0]], call) for call in counts), take)
        self._tally.divide_by_steps(self._tally.option("steps") or self._steps())

    def _steps(self) -> int:
        """The marks that hold an op. A loop that ends before the profiler's schedule does leaves an empty one."""
        starts = np.sort(self._op_starts)
        held = {name for name, start, end in self._marks if starts.searchsorted(start) < starts.searchsorted(end)}
        return len(held or {name for name, _, _ in self._marks})

    def _counts(self, names: list[str]) -> dict[tuple[int, int], int]:
        """How often each call ran, by its kernels' traits, in order of first start."""
        counts: Counter[tuple[int, int]] = Counter()
        first: dict[tuple[int, int], float] = {}
        for thread, flat in self._spans.items():
            starts, ends, indices, ids = _outermost(np.frombuffer(flat).reshape(-1, 4), names).T
            traits = self._kernels.traits(thread, starts, ends, ids)
            for start, index, trait in zip(starts, indices, traits, strict=True):
                call = (int(index), int(trait))
                counts[call] += 1
                first[call] = min(start, first.get(call, start))
        return {call: counts[call] for call in sorted(first, key=first.__getitem__)}


def _outermost(spans: NDArray[Any], names: list[str]) -> NDArray[Any]:
    """The calls that reach a kernel, in order.

    An op inside another is that one's implementation. But an op inside itself was dispatched again, by autocast or a
    tensor subclass, and the inner one has the arguments that count.
    """
    outer, rows, repeats = (-np.inf, -np.inf, ""), array("q"), 0
    for row in np.lexsort((-spans[:, 1], spans[:, 0])):  # events may be unsorted
        start, end, index, _ = spans[row].tolist()
        span = (start, end, names[int(index)])
        if span != outer:  # merged traces repeat their times
            if start < outer[1] and end <= outer[1] + _ROUNDING_US:
                if span[2] != outer[2]:
                    continue
                del rows[-repeats:]
            outer, repeats = span, 0
        rows.append(row)
        repeats += 1
    return spans.take(rows, axis=0)


def _thread(event: dict[str, Any]) -> str:
    return f"{event.get('pid')} {event.get('tid')}"


def _span(event: dict[str, Any]) -> tuple[float, float]:
    try:
        start = float(event.get("ts", 0))
        end = start + float(event.get("dur", 0))
    except (TypeError, ValueError, OverflowError):
        end = float("nan")
    if not isfinite(end):
        raise BadInput(f"{event['name'][:80]}: ts and dur must be numbers")
    return start, end
