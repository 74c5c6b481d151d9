"""For each function that a layer calls: the ATen calls that PyTorch makes of it, in both passes.

They have to be exactly PyTorch's, since a recording sees those. What a class does not understand it refuses.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any, ClassVar

import torch
from torch import Tensor

from pretune.schema.aten import NotServed
from pretune.schema.calls import looks_channels_last
from pretune.schema.operation import scalar_words
from pretune.schema.tensor import LAYOUTS, layout_strides
from pretune.torch.internals import described
from pretune.torch.operators.norm import RMS_EPS

Aten = Callable[[str], Callable[..., Any]]  # gives the operator of a name


class LayerCall:
    """Made of the function's arguments, whose tensors it must not keep."""

    operators: tuple[str, ...]  # the forward pass's, and then all others of which PyTorch's function may consist
    autocast: ClassVar[str | None] = None  # if it casts, to what: its "narrow" type, or "f32"
    is_separable: ClassVar[bool] = False  # PyTorch can make one of the passes at its usual speed, and a plan another
    inputs: ClassVar[int]  # so many arguments come up to the last that may have a gradient
    host_us: ClassVar[tuple[float, float]] = 6.0, 80.0  # that serving it adds: in inference, and to both passes
    scalars: Sequence[int] | None = ()  # the forward problem's, as words; None if they vary
    varying: ClassVar[int | None] = None  # the place of an argument whose value may differ at each call
    is_reshaped: ClassVar[bool] = False  # the operator sees another shape than the input's, which the output must have

    def forward(self, *arguments: Any) -> tuple[Any, ...]:
        """The arguments of the forward pass's operator."""
        raise NotImplementedError

    def saved(self, arguments: Sequence[Any], results: Any) -> Sequence[Tensor | None]:
        """No more than PyTorch saves, since a program may overwrite the rest."""
        raise NotImplementedError

    def backward(self, aten: Aten, wanted: Sequence[bool], grad: Tensor, *saved: Any) -> Sequence[Tensor | None]:
        """Gradients for the inputs. It is differentiable while gradients are recorded."""
        raise NotImplementedError


def _require(condition: object) -> None:
    if not condition:
        raise NotServed("calls that a gate leaves to the dispatcher")


def _each_axis(value: Any, axes: int) -> list[int]:
    values = list(value) if type(value) in (tuple, list) else [value] * axes
    _require(len(values) == axes and all(type(each) is int for each in values))
    return values


class Linear(LayerCall):
    autocast, is_separable, inputs = "narrow", True, 3

    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        _require(x.dim() > 1 and weight.dim() == 2 and min(weight.shape) > 1 and x.shape[-1] == weight.shape[1])
        _require(x.is_contiguous() and weight.is_contiguous())
        _require(bias is None or (bias.shape == weight.shape[:1] and bias.is_contiguous()))
        self.operators = ("linear" if bias is None else "linear_with_bias", "addmm", "mm", "matmul")
        self._rows = tuple(range(x.dim() - 1))

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Any, ...]:
        return x, weight, bias

    def saved(self, arguments: Sequence[Any], results: Any) -> Sequence[Tensor | None]:
        """PyTorch saves views, which keep their memory if a layer's `data` is replaced, as offloading does."""
        x, weight, _ = arguments
        for_weight = (x, x.detach()) if weight.requires_grad else (None, None)
        return *for_weight, *((weight, weight.detach()) if x.requires_grad else (None, None))

    def backward(self, aten: Aten, wanted: Sequence[bool], grad: Tensor, *saved: Any) -> Sequence[Tensor | None]:
        x, weight = saved[::2] if torch.is_grad_enabled() else saved[1::2]
        rows = grad if grad.is_contiguous() else grad.flatten(0, -2)
        dx = aten("linear_input_gradient")(rows, weight) if wanted[0] else None
        if dx is not None and rows is not grad:
            dx = dx.view(*grad.shape[:-1], -1)
        if wanted[1] and wanted[2] and (both := aten("linear_weight_and_bias_gradients")(rows, x)):
            return dx, *both
        dweight = aten("linear_weight_gradient")(rows, x) if wanted[1] else None
        return dx, dweight, grad.sum(self._rows) if wanted[2] else None


class Convolution(LayerCall):
    operators = ("convolution", "convolution_backward", "_convolution", "cudnn_convolution")
    autocast, is_separable, inputs = "narrow", True, 3

    def __init__(self, axes: int, transposed: bool, x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> None:
        if transposed:
            stride, padding, output_padding, groups, dilation = rest
        else:
            (stride, padding, dilation, groups), output_padding = rest, 0
        _require(x.dim() == weight.dim() == axes + 2 and type(groups) is int)
        lists = [_each_axis(each, axes) for each in (stride, padding, dilation, output_padding)]
        self._window = (*lists[:3], transposed, lists[3], groups)
        self._bias_sizes = None if bias is None else list(bias.shape)

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None, *_: Any) -> tuple[Any, ...]:
        return x, weight, bias, *self._window

    def saved(self, arguments: Sequence[Any], results: Any) -> Sequence[Tensor | None]:
        return arguments[:2]

    def backward(self, aten: Aten, wanted: Sequence[bool], grad: Tensor, *saved: Any) -> Sequence[Tensor | None]:
        return aten("convolution_backward")(grad, *saved, self._bias_sizes, *self._window, list(wanted[:3]))  # type: ignore[no-any-return]


class Pooling(LayerCall):
    inputs = 1

    def __init__(self, axes: int, is_maximum: bool, x: Tensor, *rest: Any) -> None:
        name = f"max_pool{axes}d_with_indices" if is_maximum else f"avg_pool{axes}d"
        self.operators = (name, f"{name}_backward")
        lists = 4 if is_maximum else 3
        first, second, *divisor = rest[lists:]  # ceil_mode, and then return_indices or count_include_pad
        _require(type(first) is type(second) is bool and not (is_maximum and second))
        options = (first,) if is_maximum else (first, second, *divisor)
        self._window = (*(_each_axis(each, axes) for each in rest[:lists]), *options)

    def forward(self, x: Tensor, *_: Any) -> tuple[Any, ...]:
        return x, *self._window

    def saved(self, arguments: Sequence[Any], results: Any) -> Sequence[Tensor | None]:
        return (arguments[0], results[1]) if type(results) is tuple else arguments[:1]

    def backward(self, aten: Aten, wanted: Sequence[bool], grad: Tensor, *saved: Any) -> Sequence[Tensor | None]:
        return (aten(self.operators[1])(grad, saved[0], *self._window, *saved[1:]),)


class BatchNorm(LayerCall):
    """Where PyTorch would call cuDNN, that poses the same problems."""

    operators = ("native_batch_norm", "native_batch_norm_backward", "cudnn_batch_norm", "cudnn_batch_norm_backward")
    inputs, host_us = 5, (0.0, 30.0)  # PyTorch launches more kernels for it than a plan does
    varying = 6  # the momentum, of a cumulative average

    def __init__(self, x: Tensor, mean: Any, variance: Any, weight: Any, bias: Any, *rest: Any) -> None:
        self._training, _, self._eps = rest
        _require(type(self._training) is bool and type(self._eps) is float and self._eps > 0)
        self.scalars = None if self._training else scalar_words((self._eps, 0.0))
        _require(x.dim() > 1 and x.numel() > x.shape[1] and (self._training or mean is not None))
        _require(not any(each is not None and each.requires_grad for each in (mean, variance)))
        # For any other strides, those of the result depend on whether cuDNN is called.
        _require(x.stride() in [layout_strides(x.shape, layout) for layout in LAYOUTS[: 1 + (x.dim() > 3)]])

    def forward(self, x: Tensor, mean: Any, variance: Any, weight: Any, bias: Any, *rest: Any) -> tuple[Any, ...]:
        return x, weight, bias, mean, variance, self._training, float(rest[1]), self._eps

    def saved(self, arguments: Sequence[Any], results: Any) -> Sequence[Tensor | None]:
        x, mean, variance, weight = arguments[:4]
        return x, weight, mean, variance, *results[1:]

    def backward(self, aten: Aten, wanted: Sequence[bool], grad: Tensor, *saved: Any) -> Sequence[Tensor | None]:
        mask = [wanted[0], wanted[3], wanted[4]]
        dx, dweight, dbias = aten(self.operators[1])(grad, *saved, self._training, self._eps, mask)
        return dx, None, None, dweight, dbias


class InstanceNorm(BatchNorm):
    """A batch norm of one sample that has the channels of all."""

    is_reshaped = True

    def __init__(self, x: Tensor, mean: Any, variance: Any, weight: Any, bias: Any, *rest: Any) -> None:
        _require(mean is variance is None and x.stride() == layout_strides(x.shape, LAYOUTS[0]))
        _require(all(each is None or each.shape == x.shape[1:2] for each in (weight, bias)))
        self._samples, self._joined = len(x), (1, prod(x.shape[:2]), *x.shape[2:])
        super().__init__(x.view(self._joined), None, None, weight, bias, *rest)

    def forward(self, x: Tensor, mean: Any, variance: Any, weight: Any, bias: Any, *rest: Any) -> tuple[Any, ...]:
        return super().forward(x.view(self._joined), None, None, self._repeated(weight), self._repeated(bias), *rest)

    def backward(self, aten: Aten, wanted: Sequence[bool], grad: Tensor, *saved: Any) -> Sequence[Tensor | None]:
        x, weight, *statistics = saved
        joined = grad.reshape(self._joined), x.view(self._joined), self._repeated(weight)
        dx, *others = super().backward(aten, wanted, *joined, *statistics)
        sums = (None if each is None else each.view(self._samples, -1).sum(0) for each in others)
        return None if dx is None else dx.view(x.shape), *sums

    def _repeated(self, vector: Tensor | None) -> Tensor | None:
        return None if vector is None else vector.repeat(self._samples)


class LayerNorm(LayerCall):
    operators, autocast, inputs = ("native_layer_norm", "native_layer_norm_backward"), "f32", 4

    def __init__(self, x: Tensor, row: Sequence[int], weight: Any, bias: Any, eps: float) -> None:
        _require(type(eps) is float)
        self._row, self.scalars = _each_axis(row, len(row)), scalar_words((eps, 0.0))

    def forward(self, x: Tensor, row: Any, weight: Any, bias: Any, eps: float) -> tuple[Any, ...]:
        return x, self._row, weight, bias, eps

    def saved(self, arguments: Sequence[Any], results: Any) -> Sequence[Tensor | None]:
        return arguments[0], *results[1:], *arguments[2:4]

    def backward(self, aten: Aten, wanted: Sequence[bool], grad: Tensor, *saved: Any) -> Sequence[Tensor | None]:
        mask = [wanted[0], wanted[2], wanted[3]]
        dx, dweight, dbias = aten(self.operators[1])(grad, saved[0], self._row, *saved[1:], mask)
        return dx, None, dweight, dbias


class GroupNorm(LayerCall):
    operators, autocast, inputs = ("native_group_norm", "native_group_norm_backward"), "f32", 4

    def __init__(self, x: Tensor, groups: int, weight: Any, bias: Any, eps: float) -> None:
        _require(type(eps) is float and type(groups) is int and x.dim() > 1 and x.numel() > groups)
        _require(x.stride() == layout_strides(x.shape, LAYOUTS[0]) and (weight is not None or bias is None))
        self._sizes, self._eps = (*x.shape[:2], prod(x.shape[2:]), groups), eps
        self.scalars = scalar_words((eps, 0.0))

    def forward(self, x: Tensor, groups: int, weight: Any, bias: Any, eps: float) -> tuple[Any, ...]:
        return x, weight, bias, *self._sizes, eps

    def saved(self, arguments: Sequence[Any], results: Any) -> Sequence[Tensor | None]:
        return arguments[0], *results[1:], arguments[2]

    def backward(self, aten: Aten, wanted: Sequence[bool], grad: Tensor, *saved: Any) -> Sequence[Tensor | None]:
        x, _, _, weight = saved
        if not torch.is_grad_enabled():
            mask = [wanted[0], wanted[2], wanted[3]]
            dx, dweight, dbias = aten(self.operators[1])(grad.contiguous(), *saved, *self._sizes, mask)
            return dx, None, dweight, dbias
        dx, dweight = _differentiable(
            lambda x, w: torch.group_norm(x, self._sizes[3], w, None, self._eps), wanted, grad, x, weight
        )
        return dx, None, dweight, grad.sum((0, *range(2, grad.dim()))) if wanted[3] else None


class RmsNorm(LayerCall):
    operators, inputs = ("_fused_rms_norm", "_fused_rms_norm_backward"), 3

    def __init__(self, x: Tensor, row: Sequence[int], weight: Any, eps: float | None) -> None:
        """PyTorch spells the norm out unless all this holds."""
        _require(x.is_cuda and x.is_contiguous())
        _require(x.dim() not in (4, 5) or not looks_channels_last(described(x).strided))
        _require((eps is None or type(eps) is float) and (weight is None or weight.dtype is x.dtype))
        self._row, self._eps = _each_axis(row, len(row)), eps
        self.scalars = scalar_words((RMS_EPS if eps is None else eps, 0.0))

    def forward(self, x: Tensor, row: Any, weight: Any, eps: float | None) -> tuple[Any, ...]:
        return x, self._row, weight, eps

    def saved(self, arguments: Sequence[Any], results: Any) -> Sequence[Tensor | None]:
        return arguments[0], results[1], arguments[2]

    def backward(self, aten: Aten, wanted: Sequence[bool], grad: Tensor, *saved: Any) -> Sequence[Tensor | None]:
        x, rstd, weight = saved
        if torch.is_grad_enabled():
            dx, dweight = _differentiable(
                lambda x, w: torch.rms_norm(x, self._row, w, self._eps), wanted, grad, x, weight
            )
        else:
            dx, dweight = aten(self.operators[1])(grad, x, self._row, rstd, weight, [wanted[0], wanted[2]])[:2]
        return dx, None, dweight


def _differentiable(norm: Callable[..., Tensor], wanted: Sequence[bool], grad: Tensor, *given: Any) -> list[Any]:
    """The gradients for x and the weight, of a norm whose backward operator has no derivative. The aliases keep a
    weight that also made x from being reached through it."""
    aliases = [None if each is None else each.view_as(each) for each in given]
    y, pairs = norm(*aliases), zip(aliases, (wanted[0], wanted[2]), strict=True)
    return [torch.autograd.grad(y, it, grad, create_graph=True)[0] if wants else None for it, wants in pairs]


# By the module of torch.nn.modules whose layers call them, the functions of torch.nn.functional that have a gate.
GATED: dict[str, dict[str, Callable[..., LayerCall]]] = {
    "linear": {"linear": Linear},
    "conv": {
        f"conv{form}{axes}d": partial(Convolution, axes, bool(form))
        for form in ("", "_transpose")
        for axes in (1, 2, 3)
    },
    "pooling": {
        f"{mode}_pool{axes}d": partial(Pooling, axes, mode == "max") for mode in ("max", "avg") for axes in (2, 3)
    },
    "batchnorm": {"batch_norm": BatchNorm},
    "instancenorm": {"instance_norm": InstanceNorm},
    "normalization": {"layer_norm": LayerNorm, "group_norm": GroupNorm, "rms_norm": RmsNorm},
}
