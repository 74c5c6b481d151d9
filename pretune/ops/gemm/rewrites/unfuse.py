"""Compute the plain product, then do all that follows it in one kernel. This is how every epilogue runs everywhere."""

from msgspec.structs import replace

from pretune.backends.staging import Nesting, Variants, by_name
from pretune.backends.steps import Call, Finish, KernelStep, Recipe, Sum
from pretune.schema.dtypes import FP8
from pretune.schema.gemm import EPILOGUES, Gemm
from pretune.schema.tensor import Operand

NESTING = Nesting(at_once=True)
_SCALE_STRIDES = {"scale_a": (0, 1, 0), "scale_b": (0, 0, 1)}


def is_valid(problem: Gemm, widen: int = 0) -> bool:
    return not widen or (widen == 1 and problem.dtype in FP8)


def variants(problem: Gemm) -> Variants:
    if problem.fused:
        yield {}


def rescues(problem: Gemm) -> Variants:
    if problem.fused or problem.accumulate:
        yield {}
    yield {"widen": 1}  # FP8 to bf16, which is exact: no library multiplies e5m2 by e5m2, and old GPUs have no FP8


def recipe(problem: Gemm, widen: int = 0) -> Recipe:
    outer, epilogue = by_name(problem), EPILOGUES[problem.epilogue]
    inner = replace(
        problem,
        epilogue="none",
        accumulate=False,
        out_dtype=None if problem.dtype == "f64" else "f32",
        ldd=None,
        stride_d=None,
    )
    steps: list[KernelStep | Call] = []
    factors = [outer["a"], outer["b"]]
    if widen:
        inner = replace(
            inner, dtype="bf16", b_dtype=None, out_dtype="f32", alignment=16, row_scales=False, fast_accum=False
        )
        stored = [_as_stored(factor) for factor in factors]
        factors = [factor._replace(name=f"wide {factor.name}", dtype="bf16") for factor in stored]
        steps += [Finish(narrow, wide, problem.alignment) for narrow, wide in zip(stored, factors, strict=True)]
    product = inner.result._replace(name="product")
    names = (
        factors[0].name,
        factors[1].name,
        product.name,
        *(scale.name for scale in inner.operands() if scale.name.startswith("scale_")),
    )
    steps.append(Call(inner, names, (0,) * len(names)))
    scales = {name: outer[name] for name in _SCALE_STRIDES} if widen else {}
    if problem.row_scales:
        scales = {
            name: each._replace(shape=product.shape, strides=_SCALE_STRIDES[name]) for name, each in scales.items()
        }
    steps.append(
        Finish(
            product,
            outer["d"],
            problem.alignment,
            scale_a=scales.get("scale_a"),
            scale_b=scales.get("scale_b"),
            before=outer["d"] if problem.accumulate else None,
            bias=outer["bias"]._replace(shape=product.shape, strides=(0, 0, 1)) if epilogue.bias else None,
            aux=outer.get("aux"),
            activation=epilogue.activation,
        )
    )
    if epilogue.gradient_of:
        summed = _transposed(outer["a"]) if epilogue.gradient_of == "a" else outer[epilogue.gradient_of]
        steps.append(Sum(summed, outer["bias_grad"]))
    return Recipe(tuple(steps), (product, *(factors if widen else ())))


def _transposed(matrix: Operand) -> Operand:
    (batch, rows, columns), (step, down, across) = matrix.shape, matrix.strides
    return matrix._replace(shape=(batch, columns, rows), strides=(step, across, down))


def _as_stored(matrix: Operand) -> Operand:
    return matrix if matrix.strides[2] == 1 else _transposed(matrix)
