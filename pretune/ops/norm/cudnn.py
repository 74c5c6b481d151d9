"""cuDNN's norms. It compiles them for each size, which takes longer than a whole search of our own kernels."""

import ctypes
from collections.abc import Iterable, Sequence
from functools import partial
from math import prod
from typing import Any

import cudnn

from pretune.backends.cuda.cudnn import TYPES, CompiledGraph, CudnnHandle, Graph, bindings
from pretune.backends.interface import Code, Executable, Library
from pretune.schema.errors import PlanError
from pretune.schema.norm import Norm
from pretune.schema.operation import scalar_values
from pretune.schema.plan import CudnnNormPlan, Plan
from pretune.schema.record import Policy
from pretune.schema.tensor import layout_strides

_PROPOSALS = 2


class CudnnNorms(Library[Norm]):
    def __init__(self, device: CudnnHandle) -> None:
        self._device = device

    def heuristics(self, problem: Norm, policy: Policy) -> Iterable[Plan]:
        return ()

    def everything(self, problem: Norm) -> Iterable[Plan]:
        return [CudnnNormPlan(place) for place in range(_PROPOSALS * _accepts(problem))]

    def compiles(self, problem: Norm, plan: CudnnNormPlan) -> bool:
        return True

    def build(self, problem: Norm, plan: CudnnNormPlan, code: Code) -> Executable:
        if not _accepts(problem):
            raise PlanError("cuDNN trains batch, instance, layer and RMS norms that are aligned and have all weights")
        return _Norm(self._device, problem, self._device.compiled(problem, partial(_graph, problem), plan.place, code))


class _Norm(Executable):
    compiled = library_compiled = True

    def __init__(self, device: CudnnHandle, problem: Norm, graph: CompiledGraph) -> None:
        self._graph, self._device, self.workspace_bytes = graph, device, graph.workspace_bytes
        self._count, self._updates = len(problem.operands()), problem.updates_running
        self._scalars: Any = (ctypes.c_float * 2)()
        self._addresses = [ctypes.addressof(self._scalars) + 4 * place for place in range(len(_scalars(problem)))]
        self._pointers: Any = (ctypes.c_uint64 * (self._count + len(self._addresses) + 2 * self._updates))()

    def launch(self, pointers: Sequence[int], workspace: int, stream: int) -> None:
        operands, self._scalars[:] = pointers[: self._count], scalar_values(pointers[self._count :])
        self._pointers[:] = [*operands, *self._addresses, *(operands[-2:] if self._updates else ())]
        self._device.execute(self._graph, self._pointers, workspace, stream)

    def code(self) -> Code:
        return self._graph.code


def _graph(problem: Norm, **context: Any) -> Graph:
    """Tensors are numbered from 1: the operands, the scalars, and the running statistics again as outputs."""
    single, operands = cudnn.data_type.FLOAT, {each.name: each for each in problem.operands()}
    graph = bindings.backend_graph(intermediate_data_type=single, compute_data_type=single, **context)
    renewed = ("next_mean", "next_var") * problem.updates_running
    uids = {name: uid for uid, name in enumerate((*operands, *_scalars(problem), *renewed), 1)}
    batch, channels = problem.input[:2]

    def described(name: str) -> dict[str, Any]:
        operand, shape = operands[name.replace("next", "running")], (1, channels, 1, 1)
        if operand.shape == problem.input and name not in ("mean", "rstd"):
            shape = (batch, channels, prod(problem.input[2:]), 1)
        elif name in ("mean", "rstd") and problem.kind != "batch":
            shape = (batch, 1 if problem.by_rows else channels, 1, 1)
        layout = problem.layout if shape[2] > 1 else "channels_last"
        return {
            "dim": shape,
            "stride": layout_strides(shape, layout),
            "data_type": cudnn.data_type[TYPES[operand.dtype]],
        }

    given = {name: graph.tensor(uid=uids[name], **described(name)) for name, it in operands.items() if it.role != "out"}
    for name in _scalars(problem):
        given[name] = graph.tensor(
            uid=uids[name], dim=(1,) * 4, stride=(1,) * 4, is_pass_by_value=True, data_type=single
        )
    named = {"input": given["x"], "scale": given["weight"]}
    if problem.direction == "backward":
        named |= {"has_dbias": False} if problem.kind == "rms" else {"mean": given["mean"]}
        results = getattr(graph, f"{problem.kind}norm_backward")(grad=given["dy"], inv_variance=given["rstd"], **named)
    else:
        if problem.kind == "batch":
            named |= {f"in_{name}": given.get(name) for name in ("running_mean", "running_var")}
            named["momentum"] = given.get("momentum")
        else:
            named["norm_forward_phase"] = cudnn.norm_forward_phase.TRAINING
        results = getattr(graph, f"{problem.kind}norm")(bias=given.get("bias"), epsilon=given["eps"], **named)
    for name, result in zip([*(name for name in operands if name not in given), *renewed], results, strict=False):
        shaped = described(name)
        result.set_output(True).set_uid(uids[name]).set_dim(shaped["dim"]).set_stride(shaped["stride"])
        result.set_data_type(shaped["data_type"])
    graph.validate()
    graph.build_operation_graph()
    return graph


def _scalars(problem: Norm) -> list[str]:
    return list(problem.scalars)[: (problem.direction == "forward") + problem.updates_running]


def _accepts(problem: Norm) -> bool:
    is_whole = problem.weight and problem.bias and problem.training and not problem.frozen
    return is_whole and problem.kind != "group" and problem.alignment == 16
