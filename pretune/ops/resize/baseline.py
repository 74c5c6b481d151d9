"""Resizing in eager PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pretune.backends.tensors import spellings
from pretune.schema.aten.resize import operator_name
from pretune.schema.resize import Resize


def calls(problem: Resize, tensors: dict[str, Tensor]) -> list[Callable[[], Any]]:
    axes, backward = len(problem.input) - 2, problem.direction == "backward"
    operator = getattr(torch.ops.aten, operator_name(problem.mode, axes) + "_backward" * backward).default
    sizes = [problem.output[2:], *[problem.input] * backward]
    rest = [*[problem.align_corners] * (problem.mode == "linear"), *problem.scale]
    return [partial(operator, each["y" if backward else "x"], *sizes, *rest) for each in spellings(tensors, axes + 2)]
