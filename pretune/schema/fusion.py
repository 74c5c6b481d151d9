"""Which routes admit a fused pattern on a target, and which one won. Nothing here needs a GPU."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

import msgspec

from pretune.schema.conv import Conv
from pretune.schema.dtypes import itemsize
from pretune.schema.errors import BadInput
from pretune.schema.plan import Composite, CublasLtPlan, CudnnPlan, KernelPlan, Plan
from pretune.schema.problem import Problem, as_problem
from pretune.schema.record import Record
from pretune.schema.target import Target

Route = Literal["cudnn", "epilogue_kernel", "cutlass", "cublaslt"]  # cublaslt wins GEMMs only, and has no verdict

_CUTLASS_CAPABILITIES = ((7, 5), (8, 0), (8, 6))
_CUTLASS_RESIDUALS = (("relu", "before_activation"), ("identity", "before_activation"), ("swish", "after_activation"))


class Verdict(msgspec.Struct, frozen=True):
    """`reasons` holds every rule that a refused pattern breaks, or what an admission rests on."""

    admits: bool
    reasons: tuple[str, ...]

    def __bool__(self) -> bool:
        return self.admits


class Fusion(msgspec.Struct, frozen=True):
    cudnn: Verdict
    epilogue_kernel: Verdict
    cutlass: Verdict
    winner: Route | None = None  # None without a record, or when there is nothing to fuse
    how: str = ""  # the winner in words


def can_fuse(problem: Problem | Mapping[str, Any], target: Target | str, record: Record | None = None) -> Fusion:
    problem, target = resolve(problem, target)
    if record is not None and (record.problem, record.target) != (problem, target.id):
        raise BadInput("the record is of another problem or target")
    found = [_route(problem, ranked.plan) for ranked in record.plans] if record and problem.fused else []
    cudnn = _verdict(_cudnn_objections(problem, target), "within cuDNN's documented rules; only tuning proves it")
    if any(route == "cudnn" for route, _ in found):
        cudnn = Verdict(True, ("a fused cuDNN plan was verified on this target",))
    return Fusion(
        cudnn,
        Verdict(True, ("every pattern can run as a plain problem and one more kernel",)),
        _verdict(_cutlass_objections(problem, target), "for a runtime that brings CUTLASS's fused kernels"),
        *(found[0] if found else (None, "")),
    )


def resolve(problem: Problem | Mapping[str, Any], target: Target | str) -> tuple[Problem, Target]:
    if not isinstance(target, Target | str):
        raise BadInput(f"expected a Target or its id, got {type(target).__name__}")
    return as_problem(problem), Target.parse(target) if isinstance(target, str) else target


def _verdict(objections: Iterator[str], ground: str) -> Verdict:
    reasons = tuple(objections)
    return Verdict(not reasons, reasons or (ground,))


def _route(problem: Problem, plan: Plan) -> tuple[Route, str]:
    match plan:
        case Composite() if plan.rewrite != "unfuse" and any(inner.problem.fused for inner in plan.inner):
            routes = [_route(inner.problem, inner.plan) for inner in plan.inner if inner.problem.fused]
            return next((route for route in routes if route[0] == "epilogue_kernel"), routes[0])
        case Composite() if plan.rewrite != "unfuse":
            return "epilogue_kernel", f"the {plan.rewrite} rewrite, whose own kernel applies the epilogue"
        case CudnnPlan():
            return "cudnn", f"cuDNN's fused engine {plan.engine}"
        case CublasLtPlan():
            return "cublaslt", "a cuBLASLt GEMM with its own epilogue"
        case KernelPlan():
            return "epilogue_kernel", f"pretune's own {plan.name} kernel, with the epilogue built in"
    return "epilogue_kernel", "the plain problem, then one epilogue kernel"


def _cudnn_objections(problem: Problem, target: Target) -> Iterator[str]:
    """What all of cuDNN's runtime-fusion support surfaces leave out. Its precompiled engines may take more."""
    if not isinstance(problem, Conv):
        yield "convolutions only: a GEMM's epilogue is cuBLASLt's"
        return
    ampere = target.compute_capability >= (8, 0)
    if target.compute_capability < (7, 0):
        yield f"needs compute capability 7.0 or later, and {_capability(target)}"
    elif problem.dtype in ("bf16", "tf32") and not ampere:
        yield f"{problem.dtype} needs compute capability 8.0 or later, and {_capability(target)}"
    if problem.dtype in ("f32", "f64"):
        yield f"its fusion engines use tensor cores, so f16, bf16 or tf32, not {problem.dtype}"
    if problem.layout != "channels_last":
        yield "needs the channels_last layout"
    if problem.alignment < 16:
        yield f"needs pointers aligned to 16 bytes, not {problem.alignment}"
    if problem.direction != "forward" or not ampere:
        case = "before compute capability 8.0" if problem.direction == "forward" else f"for {problem.direction}"
        if problem.groups > 1:
            yield f"takes no groups {case}"
        if any(channels * itemsize(problem.dtype) % 4 for channels in (problem.input[1], problem.weight[0])):
            yield f"needs channel counts that fill a multiple of 4 bytes {case}"


def _cutlass_objections(problem: Problem, target: Target) -> Iterator[str]:
    if not isinstance(problem, Conv):
        yield "convolutions only"
        return
    if target.compute_capability not in _CUTLASS_CAPABILITIES:
        yield f"needs compute capability 7.5, 8.0 or 8.6, and {_capability(target)}"
    if len(problem.input) != 4:
        yield f"needs a 2-D convolution, not {len(problem.input) - 2}-D"
    if problem.direction != "forward":
        yield f"needs the forward direction, not {problem.direction}"
    if any(before != after for before, after in problem.padding):
        yield "needs symmetric padding"
    if problem.accumulate:
        yield "does not accumulate into its output"
    channels, filters = problem.input[1], problem.weight[0]
    if channels % 8 or filters % 8:
        yield f"needs channel counts that divide by 8, not {channels} and {filters}"
    if problem.groups == 1:
        yield from _cutlass_dense_objections(problem)
    elif problem.groups == channels == filters:
        yield from _cutlass_depthwise_objections(problem)
    else:
        yield f"needs groups to be 1 or to equal both channel counts, not {problem.groups}"


def _cutlass_dense_objections(problem: Conv) -> Iterator[str]:
    if not problem.bias:
        yield "needs a bias"
    if problem.residual and (problem.activation, problem.residual) not in _CUTLASS_RESIDUALS:
        place = problem.residual.removesuffix("_activation")
        yield f"takes a residual before relu, or after identity or swish; not {place} {problem.activation}"


def _cutlass_depthwise_objections(problem: Conv) -> Iterator[str]:
    if set(problem.weight[2:]) != {3}:
        yield f"depthwise needs a 3x3 filter, not {'x'.join(map(str, problem.weight[2:]))}"
    if set(problem.stride) not in ({1}, {2}):
        yield f"depthwise needs equal strides of 1 or 2, not {list(problem.stride)}"
    if set(problem.dilation) != {1}:
        yield "depthwise takes no dilation"
    if problem.residual:
        yield "depthwise takes no residual"
    if problem.activation == "leaky_relu":
        yield "depthwise takes identity, relu, swish or sigmoid, not leaky_relu"


def _capability(target: Target) -> str:
    return "the target has no GPU" if target.id == "cpu" else "the target has {}.{}".format(*target.compute_capability)
