"""Have Inductor's code skip the pointwise kernel after a call that a fused plan has served:

    buf0 = SITE(KERNEL, buf0_fused := [], POINTWISE, BUFFERS)(x, w, ...)
    if not buf0_fused:
        triton_poi_fused_relu_0.run(buf0, ...)

Inductor's kernels, layouts and memory plan stay as they are, so with no plan the program runs what it always did.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

from torch._inductor import config, ir
from torch._inductor.codegen.wrapper import KernelCallLine, WrapperLine
from torch._inductor.scheduler import SchedulerNode
from torch._inductor.virtualized import V

from pretune.torch.inductor.pointwise import Recognised, recognised


@dataclass
class Skip(WrapperLine):  # type: ignore[misc]
    """The line that takes the place of the kernel's launch."""

    found: Recognised
    result: str  # the names of the call's buffer
    output: str  # and of the kernel's
    is_in_place: bool
    launch: Any
    is_asked_for: bool = False  # the call has been written with `arguments`

    def arguments(self) -> str:
        self.is_asked_for = True
        return f"{self.result}_fused := [], {tuple(self.found.pointwise)}, {', '.join(map(str, self.found.buffers))}"

    def codegen(self, code: Any) -> None:
        code.writeline(f"if not {self.result}_fused:" if self.is_asked_for else "if True:")
        with code.indent():
            self.launch.codegen(code)
        if not self.is_in_place:  # Inductor goes on to reuse the call's buffer, so the two trade their memory
            pairs = ((self.result, self.output), (self.output, self.result))
            traded = ", ".join(f"reinterpret_tensor({a}, {b}.shape, {b}.stride(), 0)" for a, b in pairs)
            code.writeline("else:")
            code.writeline(f"    {self.output}, {self.result} = {traded}")


def fusable(nodes: Sequence[Any], is_wanted: Callable[[Any], bool]) -> Iterator[tuple[Any, Any, Recognised]]:
    """Each call whose result only the very next node reads, with that node and what it computes."""
    for before, node in () if config.memory_planning else pairwise(nodes):
        if not (type(node) is SchedulerNode and isinstance(node.node, ir.ComputedBuffer) and is_wanted(before.node)):
            continue
        is_only_reader = [user.node for each in before.get_outputs() for user in each.users] == [node]
        if is_only_reader and (found := recognised(before.node, node.node, V.graph)):
            real = V.graph.scheduler.mutation_real_name
            yield before.node, node, found._replace(buffers=[real.get(each, each) for each in found.buffers])


@contextmanager
def skipping(backend: Any, pairs: Sequence[tuple[Any, Any, Recognised]]) -> Iterator[None]:
    """While the back end writes these nodes. Each call is given its `pretune_skip`."""
    by_node, write = {node: (call, found) for call, node, found in pairs}, backend.codegen_node
    backend.codegen_node = lambda node: (
        _write(partial(write, node), node, *by_node[node]) if node in by_node else write(node)
    )
    try:
        yield
    finally:
        backend.codegen_node = write


def _write(write: Callable[[], None], node: Any, call: Any, found: Recognised) -> None:
    lines = V.graph.wrapper_code.lines
    start = len(lines)
    write()
    V.graph.scheduler.flush()  # for the CPU, Inductor would join the next kernels to this one
    places = [place for place in range(start, len(lines)) if isinstance(lines[place], KernelCallLine)]
    if len(places) == 1:
        launch, result = lines[places[0]], call.get_name()
        skip = Skip(found, result, node.node.get_name(), result not in launch.call_args, launch)
        lines[places[0]] = call.pretune_skip = skip
