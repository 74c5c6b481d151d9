"""A linear layer's products on the tensors as the layer has them, with any leading axes.

They pose the problems of the mm or addmm that PyTorch makes of views, each of which costs the host a tenth of a call.
"""

from math import prod
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from pretune.schema.aten import CallBinding, TensorMeta, gemm
from pretune.schema.aten.call import packed
from pretune.schema.tensor import Shape, packed_strides
from pretune.torch.operators.adapter import Adapter, whole_signature
from pretune.torch.operators.gemm import PRODUCT


def _matrix(tensor: TensorMeta, *, transposed: bool = False) -> TensorMeta:
    """One of more than two axes is made contiguous."""
    if len(tensor.shape) > 2:
        tensor = packed((prod(tensor.shape[:-1]), tensor.shape[-1]), tensor.dtype)
    return TensorMeta(tensor.shape[::-1], tensor.strides[::-1], tensor.dtype) if transposed else tensor


def _pose(
    tf32: bool, a: TensorMeta, b: TensorMeta, bias: TensorMeta | None, shape: Shape, transposed: str
) -> list[CallBinding]:
    factors = _matrix(a, transposed=transposed == "a"), _matrix(b, transposed=transposed == "b")
    (posed,) = gemm.sum_of_product(2, tf32, bias, *factors) if bias else gemm.product(2, tf32, *factors)
    reads = {"bias": (2, posed.reads["bias"][1])} if bias else {}
    for place, (name, given) in enumerate({"a": a, "b": b}.items()):
        strides = posed.reads[name][1][:: -1 if transposed == name else 1]
        reads[name] = place, strides if len(given.shape) == 2 else packed_strides(given.shape)
    return [CallBinding(posed.problem, reads, {"d": packed(shape, a.dtype)})]


def _forward(tf32: bool, x: TensorMeta, weight: TensorMeta, bias: TensorMeta | None) -> list[CallBinding]:
    return _pose(tf32, x, weight, bias, (*x.shape[:-1], weight.shape[0]), "b")


def _input_gradient(tf32: bool, grad: TensorMeta, weight: TensorMeta) -> list[CallBinding]:
    return _pose(tf32, grad, weight, None, (*grad.shape[:-1], weight.shape[1]), "")


def _weight_gradient(tf32: bool, grad: TensorMeta, x: TensorMeta) -> list[CallBinding]:
    return _pose(tf32, grad, x, None, (grad.shape[-1], x.shape[-1]), "a")


def _weight_and_bias_gradients(tf32: bool, grad: TensorMeta, x: TensorMeta) -> list[CallBinding]:
    (plain,) = _weight_gradient(tf32, grad, x)
    returns = plain.returns | {"bias_grad": packed(grad.shape[-1:], grad.dtype)}
    return [CallBinding(replace(plain.problem, epilogue="bgrada"), plain.reads, returns)]


def _adapter(stands_for: str, pose: Any, pytorchs: Any) -> Adapter:
    def signature(*tensors: Tensor | None) -> Any:
        return whole_signature(*tensors), PRODUCT.switches(tensors[0].dtype)  # type: ignore[union-attr]

    return PRODUCT._replace(signature=signature, stands_for=stands_for, pose=pose, pytorchs=pytorchs)


ADAPTERS = {
    "linear": _adapter("mm", _forward, torch.nn.functional.linear),
    "linear_with_bias": _adapter("addmm", _forward, torch.nn.functional.linear),
    "linear_input_gradient": _adapter("mm", _input_gradient, torch.matmul),
    "linear_weight_gradient": _adapter(
        "mm", _weight_gradient, lambda grad, x: torch.mm(grad.flatten(0, -2).t(), x.flatten(0, -2))
    ),
    "linear_weight_and_bias_gradients": _adapter("mm", _weight_and_bias_gradients, lambda grad, x: None)._replace(
        replaces="linear_weight_gradient"
    ),
}
