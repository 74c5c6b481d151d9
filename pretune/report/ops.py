"""How each op is shown."""

from typing import NamedTuple

from pretune.schema.problem import Problem, moved_bytes


class OpStyle(NamedTuple):
    plural: str
    rate_unit: str = "TFLOP/s"
    instant_heuristics: bool = False  # whether a library lists its plans with no GPU


_STYLES = {
    "conv": OpStyle("convolutions", instant_heuristics=True),
    "gemm": OpStyle("GEMMs"),
    "pool": OpStyle("pooling", "GB/s"),
    "attention": OpStyle("attention"),
}


def style_of(op: str) -> OpStyle:
    return _STYLES.get(op, OpStyle(op))


def rate(problem: Problem, time_us: float) -> float:
    """In the op's `rate_unit`."""
    per_us = {"TFLOP/s": problem.flops / 1e6, "GB/s": moved_bytes(problem) / 1e3}
    return per_us[style_of(problem.op).rate_unit] / time_us
