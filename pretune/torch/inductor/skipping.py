"""Have Inductor's code skip the pointwise kernel after a call that a fused plan has served:

    buf0 = SITE(KERNEL, buf0_fused := [], POINTWISE, FOLDED, PLACE, BUFFERS)(x, w, ...)
    if not buf0_fused:
        triton_poi_fused_relu_0.run(buf0, ...)

Inductor's kernels, layouts and memory plan stay as they are, so with no plan the program runs what it always did.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

from torch._inductor import config, ir
from torch._inductor.codegen.wrapper import KernelCallLine, WrapperLine
from torch._inductor.scheduler import SchedulerNode
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import free_symbols

from pretune.runtime.fold_norm import MOST_LAYERS
from pretune.torch.inductor.pointwise import Recognised, recognised
from pretune.torch.inductor.sites import FOLDER


@dataclass
class Skip(WrapperLine):  # type: ignore[misc]
    """The line that takes the place of the kernel's launch."""

    found: Recognised
    result: str  # the names of the call's buffer
    output: str  # and of the kernel's
    is_in_place: bool
    launch: Any
    group: str  # the weights that are folded together, and this line's place among them
    is_asked_for: bool = False  # the call has been written with `arguments`

    def arguments(self) -> str:
        self.is_asked_for = True
        buffers = ", ".join(map(str, self.found.buffers))
        return f"{self.result}_fused := [], {tuple(self.found.pointwise)}, {self.group}, {buffers}"

    def codegen(self, code: Any) -> None:
        code.writeline(f"if not {self.result}_fused:" if self.is_asked_for else "if True:")
        with code.indent():
            self.launch.codegen(code)
        if not self.is_in_place:  # Inductor goes on to reuse the call's buffer, so the two trade their memory
            pairs = ((self.result, self.output), (self.output, self.result))
            traded = ", ".join(f"reinterpret_tensor({a}, {b}.shape, {b}.stride(), 0)" for a, b in pairs)
            code.writeline("else:")
            code.writeline(f"    {self.output}, {self.result} = {traded}")


@dataclass
class Pair:
    call: Any
    node: Any  # of the kernel
    found: Recognised
    group: str = "None, 0"
    first: "Pair | None" = None  # of its group, if that is another


def fusable(nodes: Sequence[Any], is_wanted: Callable[[Any], bool]) -> list[Pair]:
    """Each call whose result only the very next node reads."""
    pairs = []
    for run in _undisturbed(nodes, is_wanted):
        pairs += (some := list(_pairs(run, is_wanted)))
        at_hand = [pair for pair in some if pair.found.pointwise.norm_eps is not None and _reads_only_inputs(pair)]
        for start in range(0, len(at_hand) - 1, MOST_LAYERS):
            _fold_together(at_hand[start : start + MOST_LAYERS])
    return pairs


def _undisturbed(nodes: Sequence[Any], is_wanted: Callable[[Any], bool]) -> Iterator[list[Any]]:
    """Runs of nodes on one stream and device, during which no input of the graph can change."""
    streams = getattr(V.graph.scheduler, "node_to_stream", {})

    def setting(node: Any) -> Any:
        writes = any(output.get_mutations() for output in node.get_outputs())
        is_foreign = node.is_extern() and not is_wanted(node.node)
        return node if writes or is_foreign else (node.get_device(), streams.get(node))

    return (list(run) for _, run in groupby(nodes, setting))


def _reads_only_inputs(pair: Pair) -> bool:
    w = pair.call.inputs[1]
    names, is_fixed = (w.codegen_reference(), *filter(None, pair.found.buffers[1:])), not free_symbols(w.get_stride())
    return is_fixed and all(name in V.graph.graph_inputs or name in V.graph.constants for name in names)


def _fold_together(pairs: list[Pair]) -> None:
    """The first line calls a `Folder` with the tensors of all."""
    lines = [(pair.call.inputs[1].get_name(), *pair.found.buffers[1:]) for pair in pairs]
    layers = [(pair.call.inputs[1].get_layout(), pair.found.described(V.graph)) for pair in pairs]
    variable = f"{pairs[0].call.get_name()}_folded"
    site = FOLDER + hashlib.sha256(repr((variable, layers)).encode()).hexdigest()[:16]
    tensors = ", ".join(f"({', '.join(map(str, line))})" for line in lines)
    for place, pair in enumerate(pairs):
        pair.group, pair.first = f"{variable}, {place}", pairs[0] if place else None
    pairs[0].group = f"{variable} := getattr(extern_kernels, {site!r}, lambda *_: None)({tensors}), 0"


def _pairs(nodes: Sequence[Any], is_wanted: Callable[[Any], bool]) -> Iterator[Pair]:
    for before, node in () if config.memory_planning else pairwise(nodes):
        if not (type(node) is SchedulerNode and isinstance(node.node, ir.ComputedBuffer) and is_wanted(before.node)):
            continue
        is_only_reader = [user.node for each in before.get_outputs() for user in each.users] == [node]
        if is_only_reader and (found := recognised(before.node, node.node, V.graph)):
            real = V.graph.scheduler.mutation_real_name
            yield Pair(before.node, node, found._replace(buffers=[real.get(each, each) for each in found.buffers]))


@contextmanager
def skipping(backend: Any, pairs: Sequence[Pair]) -> Iterator[None]:
    """While the back end writes these nodes. Each call is given its `pretune_skip`."""
    by_node, write = {pair.node: pair for pair in pairs}, backend.codegen_node
    backend.codegen_node = lambda node: _write(write, by_node[node]) if node in by_node else write(node)
    try:
        yield
    finally:
        backend.codegen_node = write


def _write(write: Callable[[Any], None], pair: Pair) -> None:
    lines = V.graph.wrapper_code.lines
    start = len(lines)
    write(pair.node)
    V.graph.scheduler.flush()  # for the CPU, Inductor would join the next kernels to this one
    places = [place for place in range(start, len(lines)) if isinstance(lines[place], KernelCallLine)]
    if len(places) == 1 and (pair.first is None or hasattr(pair.first.call, "pretune_skip")):
        launch, result = lines[places[0]], pair.call.get_name()
        skip = Skip(pair.found, result, pair.node.node.get_name(), result not in launch.call_args, launch, pair.group)
        lines[places[0]] = pair.call.pretune_skip = skip
