"""Make a model take a GPU's paths on tensors that have no data and claim to be on the CPU.

Tensors that claim to be on a GPU would need its driver for the backward pass.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from pretune.ops.attention.pytorch.calls import ordered_like
from pretune.schema.aten import attention, cross_entropy
from pretune.schema.calls import looks_channels_last
from pretune.schema.cross_entropy import REDUCTIONS
from pretune.torch.internals import C, described
from pretune.torch.operators.attention import in_four_axes, is_in_usual_order, lacks_only_shape
from pretune.torch.trace.known_values import KnownValues

# Where CUDA's autocast differs from the CPU's. It decides the dtype of a pooling that follows.
_NOT_CAST = {"max_pool3d", "max_pool3d_with_indices", "avg_pool3d", "pad", "adaptive_avg_pool3d", "adaptive_max_pool3d"}
_NOT_CAST |= {"adaptive_max_pool3d_with_indices"}
_CAST_TO_F32 = {"group_norm", "layer_norm", "softmax", "log_softmax", "softplus", "interpolate", "exp", "log", "pow"}
if C._dispatch_has_kernel_for_dispatch_key("aten::rms_norm", "AutocastCUDA"):
    _CAST_TO_F32.add("rms_norm")
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
_HALVES = (torch.float16, torch.bfloat16)


class AsOnGpu(TorchFunctionMode):  # type: ignore[misc]
    """`in_one_kernel` says that the calls now made stand for a kernel that poses no problem. `pose` is given
    the name and arguments of each operator that a GPU would run whole, and the CPU takes apart."""

    def __init__(self, known: KnownValues, leave_out: Callable[[str], None], pose: Callable[..., Any]) -> None:
        super().__init__()
        self.in_one_kernel = False
        self.dropout = 0.0  # of the nn.MultiheadAttention that is running
        self._meta_tensors: dict[int, tuple[Tensor, Tensor]] = {}
        self._known, self._leave_out, self._pose = known, leave_out, pose

    def to_meta(self, tensor: Tensor) -> Tensor:
        """Whether a weight requires a gradient decides how `matmul` folds a batch, even in inference."""
        if isinstance(tensor, FakeTensor):
            return tensor
        if id(tensor) not in self._meta_tensors:
            if (made := self._known.copy_of(tensor)) is None:
                made = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
            self._meta_tensors[id(tensor)] = (tensor, made.requires_grad_(tensor.requires_grad))
        return self._meta_tensors[id(tensor)][1]

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "__deepcopy__":
            return self.to_meta(args[0])
        args, kwargs = pytree.tree_map_only(Tensor, self._off_the_gpu, (args, kwargs))
        if "device" in kwargs:
            kwargs["device"] = "cpu"
        if name == "cuda":
            return args[0]
        if name == "to":
            args = ["cpu" if isinstance(each, str | torch.device) else each for each in args]
        if name == "scaled_dot_product_attention":
            return self._attention(function, *args, **kwargs)
        if name == "multi_head_attention_forward" and not kwargs.get("need_weights", True):
            self.dropout = args[10] if kwargs.get("training", True) else 0.0
            args = (*args[:10], 0.0, *args[11:])  # with dropout, the CPU would spell attention out in products
        if name in _RECURRENT and torch.backends.cudnn.enabled:
            self._leave_out("recurrent layers, which run in cuDNN")
            with self._one_kernel():
                results = function(*args, **kwargs)
            return _Kernel.apply(results, *(each for each in pytree.tree_leaves(args) if isinstance(each, Tensor)))
        if name in _CAST_TO_F32 and torch.is_autocast_enabled("cpu"):
            args, kwargs = pytree.tree_map_only(
                Tensor, lambda x: x.float() if x.dtype in _HALVES else x, (args, kwargs)
            )
        if name == "cross_entropy":
            self._loss(*args, **kwargs)
        if name == "rms_norm":
            return self._rms_norm(function(*args, **kwargs), *args, **kwargs)
        if args and (name == "group_norm" or (name == "batch_norm" and _is_made_contiguous(*args, **kwargs))):
            args = (args[0].contiguous(), *args[1:])
        if name in _NOT_CAST:
            with torch.autocast("cpu", enabled=False):
                return function(*args, **kwargs)
        return function(*args, **kwargs)

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        attn_mask: Tensor | None = None,
        **named: Any,
    ) -> None:
        training = torch.is_grad_enabled() and any(each.requires_grad for each in (q, k, v))
        if attn_mask is not None and attn_mask.requires_grad and torch.is_grad_enabled():
            self._leave_out(f"attention calls whose mask needs a gradient (aten::{attention.NAME})")
        else:
            self._pose(attention.NAME, q, k, v, attn_mask, dropout_p, is_causal, **named, training=training)

    def _attend_in_place_of_products(
        self, q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None, **named: Any
    ) -> None:
        if lacks_only_shape(q, k, v, attn_mask, named.get("dropout_p", 0.0)):
            with self._one_kernel(gradients=torch.is_grad_enabled()):
                extra_axes, (q, k, v, mask) = q.dim() > 4, in_four_axes(q, k, v, attn_mask)
            self.attend(q, k, v, attn_mask=mask, extra_axes=extra_axes, **named)

    def _loss(self, input: Tensor, target: Tensor, weight: Tensor | None, **named: Any) -> None:
        reduction = named["reduction"]
        if named["size_average"] is not None or named["reduce"] is not None:
            reduction = torch.nn._reduction.legacy_get_string(named["size_average"], named["reduce"], False)
        options = REDUCTIONS.index(reduction), named["ignore_index"], named["label_smoothing"]
        self._pose(cross_entropy.NAME, input, target, weight, *options, autocast=torch.is_autocast_enabled("cpu"))

    def _rms_norm(
        self, y: Tensor, input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None
    ) -> Tensor:
        is_last = input.dim() in (4, 5) and looks_channels_last(described(input).strided)
        if is_last or (weight is not None and weight.dtype != input.dtype):
            self._leave_out("RMS norms that PyTorch spells out, for their layout or their weight's type")
            return y
        x, row, y = input.contiguous(), list(normalized_shape), y.contiguous()
        self._pose("_fused_rms_norm", x, row, weight, eps)
        if y.requires_grad:
            rstd = x.new_empty((*x.shape[: -len(row)], *[1] * len(row)), dtype=torch.float32)
            wanted = [input.requires_grad, weight is not None and weight.requires_grad]

            def backward(dy: Tensor) -> None:
                self._pose("_fused_rms_norm_backward", dy, x, row, rstd, weight, wanted)

            y.register_hook(backward)
        return y

    def _off_the_gpu(self, tensor: Tensor) -> Tensor:
        """A CPU tensor that is no parameter, buffer or input keeps its values, which control flow may read."""
        keeps = tensor.is_cpu and not tensor.requires_grad and not self._known.is_stale(tensor)
        return tensor if keeps else self.to_meta(tensor)

    def _attention(
        self, function: Callable[..., Any], query: Tensor, key: Tensor, value: Tensor, *rest: Any, **named: Any
    ) -> Any:
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else query.dtype
        packed = all(each.dim() == 4 and each.stride(-1) == 1 for each in (query, key, value))
        cuda = torch.backends.cuda
        any_type = cuda.mem_efficient_sdp_enabled() and dtype == torch.float32 and query.shape[:2] == key.shape[:2]
        halves = cuda.flash_sdp_enabled() or cuda.cudnn_sdp_enabled() or cuda.mem_efficient_sdp_enabled()
        given = dict(zip(("attn_mask", "dropout_p", "is_causal"), rest, strict=False)) | named
        with self._one_kernel(gradients=torch.is_grad_enabled()):
            cast = pytree.tree_map_only(Tensor, partial(_autocast, dtype), ((query, key, value), given))
        is_fused = packed and (any_type or (halves and dtype in _HALVES))
        if halves and not is_fused:
            self._attend_in_place_of_products(*cast[0], **cast[1])
        with sdpa_kernel(SDPBackend.MATH):
            if not is_fused:
                return function(query, key, value, *rest, **named)
            with self._one_kernel():
                result = function(query, key, value, *rest, **named)
                in_usual_order = result.transpose(1, 2).contiguous().transpose(1, 2)
                result = ordered_like(query, result) if dtype in _HALVES else in_usual_order
        if dtype in _HALVES or is_in_usual_order(query):
            self.attend(*cast[0], **cast[1])
        else:
            self._leave_out("f32 attention calls whose q does not lie as [batch, length, heads, size]")
        masks = (each for each in (*rest, *named.values()) if isinstance(each, Tensor))
        return _Kernel.apply((result,), query, key, value, *masks)[0]

    @contextmanager
    def _one_kernel(self, *, gradients: bool = False) -> Iterator[None]:
        self.in_one_kernel = True
        try:
            with torch.set_grad_enabled(gradients):
                yield
        finally:
            self.in_one_kernel = False


def _is_made_contiguous(x: Tensor, *_: Any, weight: Tensor | None = None, **named: Any) -> bool:
    """For cuDNN's batch norm, where one spatial axis has only one layout."""
    takes_types = x.dtype != torch.bfloat16 and weight is not None and weight.dtype == torch.float32
    return bool(x.dim() == 3 and takes_types and torch.backends.cudnn.enabled)


def _autocast(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor.to(dtype) if torch.is_autocast_enabled("cpu") and tensor.is_floating_point() else tensor


class _Kernel(torch.autograd.Function):  # type: ignore[misc]
    """Ties results to their inputs, with a backward pass that calls nothing."""

    @staticmethod
    def forward(context: Any, results: tuple[Tensor, ...], *inputs: Tensor) -> tuple[Tensor, ...]:
        context.inputs = inputs
        return tuple(torch.empty_like(result) for result in results)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return (None, *(torch.empty_like(each) if each.requires_grad else None for each in context.inputs))
