"""Pooling in eager PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pretune.backends.tensors import spellings
from pretune.schema.pool import Pool


def calls(problem: Pool, tensors: dict[str, Tensor]) -> list[Callable[[], Any]]:
    if any(before != after for before, after in problem.padding):
        return []
    return [
        (_adaptive if problem.size else _call)(problem, each) for each in spellings(tensors, max(4, len(problem.input)))
    ]


def _adaptive(problem: Pool, tensors: dict[str, Tensor]) -> Callable[[], Any]:
    size = [1] * (len(problem.size) == 1) + list(problem.size)
    name = f"adaptive_max_pool{len(size)}d" if problem.mode == "max" else f"_adaptive_avg_pool{len(size)}d"
    if problem.direction == "forward":
        return partial(getattr(torch.ops.aten, name).default, tensors["x"], size)
    given = (tensors[each] for each in ("y", "x", "indices") if each in tensors)
    return partial(getattr(torch.ops.aten, f"{name}_backward").default, *given)


def _call(problem: Pool, tensors: dict[str, Tensor]) -> Callable[[], Any]:
    lift, backward = len(problem.window) == 1, problem.direction == "backward"
    padding = [0] * lift + [before for before, _ in problem.padding]
    window = ([1] * lift + list(problem.window), [1] * lift + list(problem.stride), padding)
    if problem.mode == "max":
        name, rest = "max_pool{}d_with_indices", [[1] * len(padding), problem.ceil, *[tensors["indices"]] * backward]
    else:
        name, rest = "avg_pool{}d", [problem.ceil, problem.count_padding, None]
    operator = getattr(torch.ops.aten, name.format(len(padding)) + "_backward" * backward).default
    return partial(operator, *[tensors["y"]] * backward, tensors["x"], *window, *rest)
