"""How to run a problem, in terms that outlive the process that found them."""

import hashlib

import msgspec

from pretune.schema.family import Span
from pretune.schema.problem import Problem, describe_problem

Options = tuple[tuple[str, int], ...]  # sorted by name

_SPREADING = frozenset(
    {"space_to_depth", "merge_groups", "thin", "thin_filter", "halo_filter"}
    | {"depthwise_filter", "depthwise_rows_filter", "depthwise_tall_filter"}
)


class _Plan(msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag_field="kind"):
    """A field that a reader does not know could change what a plan does, so it is an error."""


class CudnnPlan(_Plan, frozen=True, tag="cudnn"):
    engine: int
    knobs: Options = ()


class CudnnPoolPlan(_Plan, frozen=True, tag="cudnn_pool"):
    """cuDNN's pooling, which has no choices."""


class CudnnNormPlan(_Plan, frozen=True, tag="cudnn_norm"):
    place: int = 0  # among the engines that cuDNN proposes


class CudnnAttentionPlan(_Plan, frozen=True, tag="cudnn_attention"):
    """For each pass, a place among the engines that cuDNN proposes."""

    forward: int = 0
    backward: int = 0
    deterministic: bool = False
    capacity: tuple[int, int, int] | None = None  # then one compiled plan runs any batch and lengths up to these

    @property
    def name(self) -> str:
        return "exact" if self.capacity is None else "ragged"


class AttentionLoopPlan(_Plan, frozen=True, tag="attention_loop"):
    """Our own kernel, which is slow and runs any attention."""


class PyTorchPlan(_Plan, frozen=True, tag="pytorch"):
    """A back end of PyTorch's, chosen in place of its default. Only a PyTorch program can be served with it."""

    name: str


class CublasLtPlan(_Plan, frozen=True, tag="cublaslt"):
    """The nine configuration attributes of a cuBLASLt algorithm."""

    algorithm: int
    tile: int = 0
    stages: int = 0
    split_k: int = 1
    reduction: int = 0
    swizzle: int = 0
    custom: int = 0
    inner_shape: int = 0
    cluster_shape: int = 0


class KernelPlan(_Plan, frozen=True, tag="kernel"):
    """One of pretune's own generated CUDA kernels."""

    name: str
    options: Options = ()


class NumpyPlan(_Plan, frozen=True, tag="numpy"):
    algorithm: str
    options: Options = ()


class Inner(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    problem: Problem  # in the plan of a range, its family: the rewrite derives the problem at each size
    plan: "Plan"


class Composite(_Plan, frozen=True, tag="composite"):
    """A named rewrite, which brings its kernels and scratch, around the plans of its inner problems."""

    rewrite: str
    options: Options
    inner: tuple[Inner, ...]


Plan = (
    CudnnPlan
    | CudnnPoolPlan
    | CudnnNormPlan
    | CudnnAttentionPlan
    | AttentionLoopPlan
    | PyTorchPlan
    | CublasLtPlan
    | KernelPlan
    | NumpyPlan
    | Composite
)


def options(**values: int) -> Options:
    return tuple(sorted((name, int(value)) for name, value in values.items()))


def plan_id(plan: Plan) -> str:
    """12 hex digits that name a plan among those of its problem."""
    return hashlib.sha256(msgspec.msgpack.encode(plan, order="sorted")).hexdigest()[:12]


def leaves(plan: Plan) -> list[Plan]:
    """The plans that do the arithmetic, with every rewrite peeled off."""
    return [leaf for inner in plan.inner for leaf in leaves(inner.plan)] if isinstance(plan, Composite) else [plan]


def may_spread(plan: Plan) -> bool:
    """Whether a plan that was stored without the check of NaN and infinity is of a kind that can fail it. cuDNN's
    Winograd and FFT engines cannot be told from its others by their numbers."""
    if isinstance(plan, Composite):
        return plan.rewrite in _SPREADING or any(may_spread(inner.plan) for inner in plan.inner)
    return isinstance(plan, CudnnPlan) or (isinstance(plan, KernelPlan) and plan.name in _SPREADING)


def describe_plan(plan: Plan, *, brief: bool = False) -> str:
    """The plan in words. `brief` leaves out knobs and inner problems."""

    def listed(values: Options) -> str:
        return "" if brief or not values else f" ({', '.join(f'{name.lower()} {value}' for name, value in values)})"

    match plan:
        case CudnnPlan():
            return f"cuDNN engine {plan.engine}{listed(plan.knobs)}"
        case CudnnPoolPlan():
            return "cuDNN pooling"
        case CudnnNormPlan():
            return f"cuDNN norm{listed((('place', plan.place),))}"
        case CudnnAttentionPlan():
            most = " up to batch {}, lengths {} and {}".format(*plan.capacity) if plan.capacity else ""
            chosen = tuple((name, int(getattr(plan, name))) for name in ("forward", "backward", "deterministic"))
            return f"cuDNN attention{most}{listed(tuple(item for item in chosen if item[1]))}"
        case AttentionLoopPlan():
            return "attention_loop kernel"
        case PyTorchPlan():
            return f"PyTorch's {plan.name} attention"
        case CublasLtPlan():
            attributes = tuple(item for item in msgspec.structs.asdict(plan).items() if item[1])
            return f"cuBLASLt algorithm {plan.algorithm}{listed(tuple(a for a in attributes if a[0] != 'algorithm'))}"
        case KernelPlan():
            return f"{plan.name} kernel{listed(plan.options)}"
        case NumpyPlan():
            return f"NumPy {plan.algorithm}{listed(plan.options)}"
        case Composite():
            parts = (
                describe_plan(inner.plan, brief=brief)
                + ("" if brief or isinstance(inner.problem, Span) else f" on {describe_problem(inner.problem)}")
                for inner in plan.inner
            )
            return f"{plan.rewrite}{listed(plan.options)} around {' and '.join(parts)}"
