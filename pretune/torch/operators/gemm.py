"""ATen's matrix products, and their out= forms."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace
from torch import Tensor

from pretune.schema.gemm import Gemm
from pretune.settings import allows_bf16_products
from pretune.torch.binding import BoundProblem
from pretune.torch.internals import gemm_switches
from pretune.torch.operators.adapter import Adapter, PyTorchKernel, facts


def _signature(a: Tensor, b: Tensor, out: Tensor | None = None) -> Any:
    dtype = a.dtype
    return (
        a.shape, a.stride(), dtype, a.get_device(), b.shape, b.stride(), b.dtype, b.get_device(),
        out is None or facts(out), gemm_switches(dtype),
    )  # fmt: skip


def _sum_signature(
    c: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1, use_gelu: bool = False, out: Tensor | None = None
) -> Any:
    return _signature(a, b, out), c.shape, c.stride(), c.dtype, c.get_device(), beta == 1 == alpha, use_gelu


def _scaled_signature(a: Tensor, b: Tensor, *rest: Any, out: Tensor | None = None) -> Any:
    return _signature(a, b, out), *(facts(each) if isinstance(each, Tensor) else each for each in rest)


def _listed_signature(a: Tensor, b: Tensor, *rest: Any, out: Tensor | None = None) -> Any:
    lists = (each if isinstance(each, list) else [each] for each in rest)
    return _scaled_signature(a, b, *(item for each in lists for item in (len(each), *each)), out=out)


def _serve_listed(
    bound: list[BoundProblem], pytorchs: PyTorchKernel, arguments: Sequence[Any], named: dict[str, Any]
) -> Any:
    a, b, (scale_a,), recipe_a, swizzle_a, (scale_b,), *rest = arguments
    return bound[0].run((a, b, scale_a, recipe_a, swizzle_a, scale_b, *rest), named.get("out"))


def _is_on_gpu(a: Tensor, *_: Any, **named: Any) -> bool:
    return bool(a.is_cuda)


def _serve_sum(
    bound: list[BoundProblem], pytorchs: PyTorchKernel, arguments: Sequence[Any], named: dict[str, Any]
) -> Any:
    (one,), c, out = bound, arguments[0], named.get("out")
    if not one.problem.accumulate or out is c:
        return one.run(arguments, out)
    if out is not None and out.untyped_storage() is c.untyped_storage():
        return None  # they may overlap, and PyTorch must find c as it was
    return one.run(arguments, (one.empty(*one.results[0]) if out is None else out).copy_(c))


def _serve_in_place(bound: list[BoundProblem], pytorchs: PyTorchKernel, arguments: Sequence[Any], _: Any) -> Any:
    return bound[0].run(arguments, arguments[0])


def _gelu_is_the_tanh_form(c: Tensor, *_: Tensor, use_gelu: bool = False, **named: Any) -> bool:
    return c.is_cuda or not use_gelu


def _as_permitted(problem: Gemm) -> Gemm:
    return replace(problem, bf16_products=True) if problem.dtype == "f32" and allows_bf16_products() else problem


PRODUCT = Adapter(_signature, gemm_switches, as_permitted=_as_permitted)
_SUM = PRODUCT._replace(signature=_sum_signature, serve=_serve_sum)
_WITH_OUT_FORMS = {
    "mm": PRODUCT,
    "bmm": PRODUCT,
    "addmm": _SUM,
    "baddbmm": _SUM,
    "_addmm_activation": _SUM._replace(matches_pytorch=_gelu_is_the_tanh_form),
    "_scaled_mm": Adapter(_scaled_signature, gemm_switches, matches_pytorch=_is_on_gpu),
    "_scaled_mm_v2": Adapter(_listed_signature, gemm_switches, _serve_listed, _is_on_gpu),
}
ADAPTERS = {name + form: adapter for name, adapter in _WITH_OUT_FORMS.items() for form in ("", ".out")}
ADAPTERS["addmm_"] = _SUM._replace(serve=_serve_in_place)
