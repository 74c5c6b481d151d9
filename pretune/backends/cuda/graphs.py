"""A plan's launches on fixed addresses, as a CUDA graph."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pretune.backends.cuda import driver
from pretune.backends.cuda.driver import CudaError, call, cu
from pretune.backends.interface import CapturedGraph, Executable
from pretune.schema.errors import PlanError

# Other nodes may refer to host memory or events that are gone by the next launch.
_SELF_CONTAINED = {getattr(cu.CUgraphNodeType, f"CU_GRAPH_NODE_TYPE_{kind}") for kind in ("KERNEL", "MEMSET", "EMPTY")}


class CudaGraph(CapturedGraph):
    def __init__(self, executable: Executable, pointers: Sequence[int], workspace: int, idle_stream: int) -> None:
        with driver.captured(idle_stream, lambda: executable.launch(pointers, workspace, idle_stream)) as graph:
            if graph is None or not _kinds_of_node(graph) <= _SELF_CONTAINED:
                raise PlanError("the plan's launches cannot be recorded")
            self._runnable = call(cu.cuGraphInstantiate(graph, 0))
        self._executable = executable  # its code must stay loaded

    def launch(self, stream: int) -> None:
        (status,) = cu.cuGraphLaunch(self._runnable, stream)
        if status:
            raise CudaError(status)

    def close(self) -> None:
        with suppress(CudaError), driver.capture_mode("RELAXED"):
            cu.cuGraphExecDestroy(self._runnable)  # the driver lets launches under way finish


def _kinds_of_node(graph: Any) -> set[Any]:
    _, count = call(cu.cuGraphGetNodes(graph))
    nodes, _ = call(cu.cuGraphGetNodes(graph, count))
    return {call(cu.cuGraphNodeGetType(node)) for node in nodes}
