"""Norms in eager PyTorch, with the copies and casts that its calls make."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pretune.schema.norm import Norm

aten = torch.ops.aten


def calls(problem: Norm, tensors: dict[str, Tensor]) -> list[Callable[[], Any]]:
    if problem.alignment < 16:
        return []  # cuDNN's kernels would fault
    if problem.direction == "forward":
        return [partial(_forward, problem, tensors)]
    if problem.kind == "rms" and not tensors["x"].is_cuda:
        return []  # PyTorch spells it out in other operators
    if "dbias" in tensors and not (problem.weight or problem.by_rows):
        return []  # it fails, since it makes the bias's gradient in the weight's likeness
    return [partial(_backward, problem, tensors)]


def _widened(problem: Norm, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """On a GPU only batch norm takes f32 weights on 16-bit data. For the others, autocast makes the data f32."""
    if not problem.weight_dtype or problem.kind in ("batch", "instance"):
        return tensors
    return {name: each.float() if name in ("x", "dy") else each for name, each in tensors.items()}


def _forward(problem: Norm, tensors: dict[str, Tensor]) -> Any:
    tensors = _widened(problem, tensors)
    x, weight, bias = tensors["x"], tensors.get("weight"), tensors.get("bias")
    eps, momentum = problem.scalars["eps"], problem.scalars["momentum"]
    match problem.kind:
        case "batch":
            running = tensors.get("running_mean"), tensors.get("running_var")
            return torch.batch_norm(x, weight, bias, *running, problem.training, momentum, eps, True)
        case "instance":
            return torch.instance_norm(x, weight, bias, None, None, True, momentum, eps, True)
        case "group":
            return torch.group_norm(x, problem.groups, weight, bias, eps)
        case "layer":
            return functional.layer_norm(x, problem.input[1:], weight, bias, eps)
    return functional.rms_norm(x, problem.input[1:], weight, eps)


def _backward(problem: Norm, tensors: dict[str, Tensor]) -> Any:
    tensors = _widened(problem, tensors)
    dy, x, weight, mean, rstd = map(tensors.get, ("dy", "x", "weight", "mean", "rstd"))
    wanted, (batch, channels) = [True, "dweight" in tensors, "dbias" in tensors], problem.input[:2]
    match problem.kind:
        case "layer":
            bias = tensors.get("dbias")  # only its type and size are read
            return aten.native_layer_norm_backward(dy, x, [channels], mean, rstd, weight, bias, wanted)
        case "rms":
            return aten._fused_rms_norm_backward(dy, x, [channels], rstd, weight, wanted[:2])
        case "group":
            sizes = batch, channels, prod(problem.input[2:]), problem.groups
            dy, x = (tensors[name].contiguous() for name in ("dy", "x"))
            return aten.native_group_norm_backward(dy, x, mean, rstd, weight, *sizes, wanted)
        case "instance":
            as_one = {name: tensors[name].reshape(1, -1, *problem.input[2:]) for name in ("dy", "x")}
            as_one |= {name: tensors[name].view(-1) for name in ("mean", "rstd")}
            dx, *gradients = _batch_backward(
                problem, as_one | {"weight": weight.repeat(batch)} if weight is not None else as_one, wanted
            )
            return dx, *(each.view(batch, -1).sum(0) for each in gradients if each is not None)
    return _batch_backward(problem, tensors, wanted)


def _batch_backward(problem: Norm, tensors: dict[str, Tensor], wanted: list[bool]) -> Any:
    """That of the back end which PyTorch's forward pass would have chosen."""
    dy, x, eps = tensors["dy"], tensors["x"], problem.scalars["eps"]
    weight, *statistics = map(tensors.get, ("weight", "running_mean", "running_var", "mean", "rstd"))
    if problem.training and weight is not None and problem.bias and x.is_cuda:
        backend = torch._C._select_batch_norm_backend(x, weight, weight, weight, weight, True, eps)
        if backend == torch._C._BatchNormBackend.Cudnn:
            reserve = x.new_empty(torch._C._get_cudnn_batch_norm_reserve_space_size(x, True), dtype=torch.uint8)
            return aten.cudnn_batch_norm_backward(x, dy, weight, *statistics, eps, reserve)
    if not problem.training:
        statistics[2:] = [x.new_empty(0, dtype=torch.float32)] * 2 if x.is_cuda else [None] * 2
    return aten.native_batch_norm_backward(dy, x, weight, *statistics, problem.training, eps, wanted)
