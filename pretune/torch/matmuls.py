"""aten::mm, bmm, addmm, _addmm_activation and _scaled_mm, and their out= forms."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from pretune.schema.calls import Strided, gemm_call
from pretune.schema.dtypes import FLOATS, FP8
from pretune.schema.record import Policy
from pretune.schema.tensor import packed_strides
from pretune.torch.binding import Adapter, BoundProblem, strided
from pretune.torch.internals import DTYPES, gemm_switches


def _facts(tensor: Tensor | None) -> Any:
    return None if tensor is None else (tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device())


def _signature(a: Tensor, b: Tensor, out: Tensor | None = None) -> Any:
    dtype = a.dtype
    return (
        a.shape, a.stride(), dtype, a.get_device(), b.shape, b.stride(), b.dtype, b.get_device(),
        out is None or _facts(out), gemm_switches(dtype),
    )  # fmt: skip


def _site(axes: int, inputs: list[Tensor], out: Tensor | None, **fields: Any) -> list[BoundProblem]:
    a, b, *_ = inputs
    usual, deterministic, tf32, rounded = gemm_switches(a.dtype)
    if not usual or not a.dim() == b.dim() == axes or a.shape[:-2] != b.shape[:-2]:
        return []
    if "dtype" not in fields:
        fields["dtype"] = "tf32" if tf32 else DTYPES.get(a.dtype)
        if fields["dtype"] not in FLOATS or any(tensor.dtype != a.dtype for tensor in inputs):
            return []
    shape = (*a.shape[:-1], b.shape[-1])
    if out is not None and out.shape != shape:
        return []  # PyTorch resizes it
    problem = gemm_call(strided(a), strided(b), None if out is None else strided(out), **fields)
    policy = Policy(deterministic=deterministic, full_precision=not rounded)
    site, result = BoundProblem(problem, policy, inputs, Strided(shape, packed_strides(shape))), problem.operands()[2]
    fits = out is None or (out.dtype == site.result[2] and result.laid_out_as((0, *out.stride())[-3:]))
    return [site] if fits else []


def _product_sites(axes: int, a: Tensor, b: Tensor, out: Tensor | None = None) -> list[BoundProblem]:
    return _site(axes, [a, b], out)


def _addmm_signature(
    c: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1, use_gelu: bool = False, out: Tensor | None = None
) -> Any:
    return _signature(a, b, out), c.shape, c.stride(), c.dtype, c.get_device(), beta == 1 == alpha, use_gelu


def _addmm_sites(
    activated: bool,
    c: Tensor,
    a: Tensor,
    b: Tensor,
    beta: Any = 1,
    alpha: Any = 1,
    use_gelu: bool = False,
    out: Tensor | None = None,
) -> list[BoundProblem]:
    activation = ("gelu" if use_gelu else "relu") if activated else ""
    if not beta == 1 == alpha or c.dtype != a.dtype or not a.dim() == b.dim() == 2:
        return []
    if c.shape == b.shape[1:] and c.is_contiguous():
        return _site(2, [a, b, c], out, epilogue=f"{activation}_bias".lstrip("_"))
    fits = c.dim() <= 2 and all(n in (1, m) for n, m in zip(c.shape[::-1], (b.shape[1], a.shape[0]), strict=False))
    return _site(2, [a, b], out, accumulate=True, epilogue=activation or "none") if fits else []


def _serve_addmm(
    sites: list[BoundProblem],
    original: Any,
    keys: Any,
    c: Tensor,
    a: Tensor,
    b: Tensor,
    out: Tensor | None = None,
    **_: Any,
) -> Tensor | None:
    (site,) = sites
    if not site.problem.accumulate:
        return site.run([a, b, c], out)
    if out is not None and out.data_ptr() != c.data_ptr() and out.untyped_storage() is c.untyped_storage():
        return None  # they may overlap, and PyTorch must find c as it was
    return site.run([a, b], (site.empty(*site.result) if out is None else out).copy_(c))


def _gelu_is_the_tanh_form(c: Tensor, *_: Tensor, use_gelu: bool = False, **named: Any) -> bool:
    return c.is_cuda or not use_gelu


def _scaled_signature(a: Tensor, b: Tensor, *rest: Any, out: Tensor | None = None) -> Any:
    return _signature(a, b, out), *(_facts(each) if isinstance(each, Tensor) else each for each in rest)


def _scaled_sites(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    out: Tensor | None = None,
) -> list[BoundProblem]:
    """Only calls that PyTorch accepts, and not fast accumulation, which no plan of ours uses."""
    types = DTYPES.get(a.dtype), DTYPES.get(b.dtype)
    per_tensor = all(scale.numel() == 1 and scale.dtype == torch.float32 for scale in (scale_a, scale_b))
    if (
        not per_tensor
        or scale_result is not None
        or use_fast_accum
        or not set(types) <= set(FP8)
        or "e4m3" not in types
    ):
        return []
    if not a.dim() == b.dim() == 2 or a.stride(1) != 1 or b.stride(0) != 1 or b.shape[0] % 16 or b.shape[1] % 16:
        return []
    if out_dtype not in DTYPES or not (
        bias is None or (bias.dtype == out_dtype != torch.float32 and bias.shape == b.shape[1:])
    ):
        return []
    fields = {"dtype": types[0], "b_dtype": types[1], "out_dtype": DTYPES[out_dtype]}
    return _site(
        2, _scaled_inputs(a, b, scale_a, scale_b, bias), out, epilogue="none" if bias is None else "bias", **fields
    )


def _scaled_inputs(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None = None, *_: Any
) -> list[Tensor]:
    return [a, b, scale_a, scale_b] if bias is None else [a, b, bias, scale_a, scale_b]


def _serve_product(
    sites: list[BoundProblem], original: Any, keys: Any, a: Tensor, b: Tensor, out: Tensor | None = None
) -> Tensor | None:
    return sites[0].run([a, b], out)


_FUNCTIONS = {
    "mm": Adapter(_signature, partial(_product_sites, 2), _serve_product),
    "bmm": Adapter(_signature, partial(_product_sites, 3), _serve_product),
    "addmm": Adapter(_addmm_signature, partial(_addmm_sites, False), _serve_addmm),
    "_addmm_activation": Adapter(_addmm_signature, partial(_addmm_sites, True), _serve_addmm, _gelu_is_the_tanh_form),
    "_scaled_mm": Adapter(
        _scaled_signature,
        _scaled_sites,
        lambda sites, original, keys, *arguments, out=None: sites[0].run(_scaled_inputs(*arguments), out),
        lambda a, *_, **named: a.is_cuda,
    ),
}
ADAPTERS = {name + form: adapter for name, adapter in _FUNCTIONS.items() for form in ("", ".out")}
