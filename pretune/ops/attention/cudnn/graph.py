"""A pass of attention as a cuDNN operation graph."""

from typing import Any, NamedTuple

import cudnn

from pretune.backends.cuda.cudnn import TYPES, Graph, bindings
from pretune.ops.attention.kernels.staging import Staging
from pretune.schema.tensor import Operand, Shape, packed_strides

_OUTPUTS = (("y", "stats"), ("dq", "dk", "dv"))


class PassGraph(NamedTuple):
    """All that a compiled pass depends on. Its tensors are numbered from 1, in order."""

    tensors: tuple[Operand, ...]
    causal: bool
    scale: float
    dropout: float | None
    deterministic: bool


def pass_graph(staging: Staging, operands: tuple[Operand, ...], deterministic: bool) -> PassGraph:
    problem, tensors = staging.problem, []

    def add(name: str, dtype: str, shape: Shape, strides: Shape | None = None) -> None:
        tensors.append(Operand(name, dtype, shape, strides or packed_strides(shape)))

    for operand in operands:
        name, held = operand.name, staging.staged.get(operand.name, operand)
        if name == "mask":
            rows = held.strides[2] if held.shape[2] == staging.q_len else 0
            add(name, held.dtype, (*held.shape[:2], staging.q_len, staging.keys), (*held.strides[:2], rows, 1))
        elif name == "stats":
            add(name, held.dtype, (*held.shape[:3], 1))
        elif name == "seed":
            add("seed", "i64", (1, 1, 1, 1))
            add("seed_offset", "i64", (1, 1, 1, 1))
        else:
            add(*staging.as_described(name)[:4])
            if f"{name}_offsets" in staging.staged:
                add(f"{name}_offsets", "i32", (staging.sequences + 1, 1, 1, 1))
    for name in ("q_lengths", "kv_lengths") if staging.ragged else ():
        add(name, "i32", (staging.sequences, 1, 1, 1))
    return PassGraph(tuple(tensors), problem.causal, problem.factor, problem.dropout, deterministic)


def attention_graph(described: PassGraph, **context: Any) -> Graph:
    uids = {tensor.name: uid for uid, tensor in enumerate(described.tensors, 1)}
    backward, single = "dy" in uids, cudnn.data_type.FLOAT
    half = cudnn.data_type[TYPES[described.tensors[0].dtype]]
    graph = bindings.backend_graph(
        io_data_type=half, intermediate_data_type=single, compute_data_type=single, **context
    )
    made = {
        name: graph.tensor(uid=uids[name], dim=shape, stride=strides, data_type=cudnn.data_type[TYPES[dtype]])
        for name, dtype, shape, strides, _ in described.tensors
        if name not in _OUTPUTS[backward]
    }

    def make_ragged() -> None:
        for name, tensor in made.items():
            if offsets := made.get(f"{name.replace('dy', 'y')}_offsets"):
                tensor.set_ragged_offset(offsets)

    make_ragged()
    options = {"attn_scale": described.scale, "bias": made.get("mask"), "use_causal_mask": described.causal}
    if "q_lengths" in made:
        options |= {"use_padding_mask": True, "seq_len_q": made["q_lengths"], "seq_len_kv": made["kv_lengths"]}
    if described.dropout:
        options["dropout"] = (described.dropout, made["seed"], made["seed_offset"])
    if backward:
        inputs = (made[name] for name in ("q", "k", "v", "y", "dy", "stats"))
        results = graph.sdpa_backward(*inputs, use_deterministic_algorithm=described.deterministic, **options)
    else:
        results = graph.sdpa(made["q"], made["k"], made["v"], generate_stats="stats" in uids, **options)
    for name, result in zip(_OUTPUTS[backward], results, strict=True):
        if name in uids:
            _, dtype, shape, strides, _ = described.tensors[uids[name] - 1]
            result.set_output(True).set_uid(uids[name]).set_dim(shape).set_stride(strides)
            made[name] = result.set_data_type(cudnn.data_type[TYPES[dtype]])
    make_ragged()
    graph.validate()
    graph.build_operation_graph()
    return graph
