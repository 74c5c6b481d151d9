"""A convolution as a cuDNN operation graph."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import cudnn

from pretune.backends.cuda.cudnn import ERRORS, TYPES, Graph, bindings
from pretune.schema.conv import Conv
from pretune.schema.plan import CudnnPlan, options
from pretune.schema.tensor import Operand, layout_strides

_OPERATIONS = {"forward": "conv_fprop", "backward_data": "conv_dgrad", "backward_filter": "conv_wgrad"}


def operation_graph(problem: Conv, **context: Any) -> Graph:
    """`context` is a handle, or device properties, and perhaps an SM count. Tensors are numbered from 1, in order."""
    first, second, result, *others = problem.operands()
    compute = cudnn.data_type.DOUBLE if problem.dtype == "f64" else cudnn.data_type.FLOAT
    graph = bindings.backend_graph(
        io_data_type=cudnn.data_type[TYPES[result.dtype]],
        intermediate_data_type=compute,
        compute_data_type=compute,
        **context,
    )
    lifted = len(problem.stride) == 1  # cuDNN has no 1-D convolution

    def described(operand: Operand) -> dict[str, Any]:
        shape = operand.shape if operand.name != "bias" else (1, *operand.shape, *[1] * len(problem.stride))
        shape = (*shape[:2], *[1] * lifted, *shape[2:])
        # Engines are chosen by the strides of size-1 axes too, so these must be the layout's own.
        return {"dim": shape, "stride": layout_strides(shape, problem.layout)}

    uids = {operand.name: uid for uid, operand in enumerate(problem.operands(), 1)}
    tensors = {each.name: graph.tensor(uid=uids[each.name], **described(each)) for each in (first, second, *others)}
    value = getattr(graph, _OPERATIONS[problem.direction])(
        tensors[first.name],
        tensors[second.name],
        pre_padding=[0] * lifted + [before for before, _ in problem.padding],
        post_padding=[0] * lifted + [after for _, after in problem.padding],
        stride=[1] * lifted + list(problem.stride),
        dilation=[1] * lifted + list(problem.dilation),
    )
    shaped = described(result)
    value.set_dim(shaped["dim"]).set_stride(shaped["stride"])
    if problem.residual == "before_activation":  # ahead of the bias, as the precompiled engines expect
        value = graph.add(value, tensors["residual"])
    if problem.bias:
        value = graph.bias(value, tensors["bias"])
    if problem.activation == "leaky_relu":
        value = graph.leaky_relu(value, problem.negative_slope)
    elif problem.activation != "identity":
        value = getattr(graph, problem.activation)(value)
    if problem.residual == "after_activation":
        value = graph.add(value, tensors["residual"])
    value.set_output(True).set_uid(uids[result.name]).set_dim(shaped["dim"]).set_stride(shaped["stride"])
    graph.validate()
    graph.build_operation_graph()
    return graph


def proposed(graph: Graph, mode: str) -> Iterator[tuple[int, CudnnPlan]]:
    """Add one heuristic mode's plans to the graph, and give each with its index. A mode that fails has none."""
    start = graph.get_execution_plan_count()
    with suppress(*ERRORS):
        graph.create_execution_plans([cudnn.heur_mode[mode]])
    for index in range(start, graph.get_execution_plan_count()):
        try:
            engine, knobs = graph.get_engine_and_knobs_at_index(index)
        except ERRORS:
            continue  # it has a knob that this frontend cannot name, so it could not be stored
        yield index, CudnnPlan(engine, options(**{knob.name: value for knob, value in knobs.items()}))


def add_plan(graph: Graph, plan: CudnnPlan) -> int:
    graph.create_execution_plan(plan.engine, {cudnn.knob_type[name]: value for name, value in plan.knobs})
    return int(graph.get_execution_plan_count() - 1)


def compiled(problem: Conv, plan: CudnnPlan, device_properties: str) -> bytes:
    """The plan, built with no GPU, or no bytes if cuDNN refuses it."""
    try:
        graph = operation_graph(problem, device_property=bindings.create_device_properties(device_properties))
        graph.build_plan_at_index(add_plan(graph, plan))
        return bytes(graph.serialize(as_bytes=True))
    except ERRORS:
        return b""


def is_compiled(graph: Graph, index: int) -> bool:
    return cudnn.behavior_note.RUNTIME_COMPILATION in graph.get_behavior_notes_for_plan_at_index(index)


def bar(graph: Graph, *notes: str) -> None:
    """Make the graph's plans that have one of these numerical notes fail to build."""
    graph.deselect_numeric_notes([cudnn.numerical_note[note] for note in notes])


def bar_imprecise(graph: Graph, problem: Conv) -> None:
    if problem.dtype == "f32":
        bar(graph, "TENSOR_CORE")  # which would mean TF32
    if problem.dtype in ("f32", "tf32", "f64"):
        bar(graph, "DOWN_CONVERT_INPUTS")
