"""A GEMM in eager PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pretune.schema.dtypes import FP8
from pretune.schema.gemm import EPILOGUES, Gemm


def calls(problem: Gemm, tensors: dict[str, Tensor]) -> list[Callable[[], Any]]:
    """Only what one of PyTorch's operators does."""
    epilogue, bias = EPILOGUES[problem.epilogue], tensors.get("bias")
    a, b, d = (tensors[name][0] if problem.batch == 1 else tensors[name] for name in "abd")
    activated, batched = epilogue.activation != "identity", problem.batch > 1
    if problem.epilogue == "bgrada" and not (
        batched or problem.accumulate or problem.out_dtype or problem.dtype in FP8
    ):
        return [lambda: (torch.mm(a, b, out=d), a.sum(1))]  # as a linear layer's backward pass has it
    if epilogue.aux or epilogue.gradient_of or (batched and problem.fused) or (epilogue.bias and problem.accumulate):
        return []
    if problem.dtype in FP8:
        scales = tensors["scale_a"][:, None], tensors["scale_b"][None]
        scaled = partial(
            torch._scaled_mm, a, b, *scales, bias, out_dtype=d.dtype, use_fast_accum=problem.fast_accum, out=d
        )
        return [] if activated or batched or problem.accumulate or not a.is_cuda else [scaled]
    addend = d if problem.accumulate else bias
    if problem.out_dtype or (activated and addend is None) or (epilogue.activation == "gelu" and not a.is_cuda):
        return []
    if activated:
        return [partial(torch._addmm_activation, addend, a, b, use_gelu=epilogue.activation == "gelu", out=d)]
    if addend is None:
        return [partial(torch.bmm if batched else torch.mm, a, b, out=d)]
    return [partial(torch.baddbmm if batched else torch.addmm, addend, a, b, out=d)]
