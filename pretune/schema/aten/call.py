"""An ATen call without its data, and a problem as such a call poses it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from pretune.schema.calls import Strided
from pretune.schema.dtypes import FLOATS
from pretune.schema.errors import BadInput, ProblemError
from pretune.schema.problem import Problem
from pretune.schema.tensor import Operand, Shape, packed_strides

P = TypeVar("P")


class NotServed(BadInput):
    """A valid call that is left to PyTorch. The message is a plural, such as "calls on empty tensors"."""


class TensorMeta(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: str  # such as bf16, f32 or i64

    @property
    def strided(self) -> Strided:
        return Strided(self.shape, self.strides)

    def lies_as(self, strides: Shape) -> bool:
        return all(size == 1 or own == other for size, own, other in zip(*self.strided, strides, strict=True))


class Rival(NamedTuple):
    """What compiled code runs if a problem is not served: kernels of its own, and perhaps a plainer problem."""

    own_us: float  # the least time of those kernels, less that of any which serving adds
    problem: Problem | None = None


class CallBinding(NamedTuple):
    """Both dictionaries go by the names of the problem's operands, and have the caller's number of axes."""

    problem: Problem
    reads: dict[str, tuple[int, Shape]]  # the argument's place, and the strides that it must have or be copied to
    returns: dict[str, TensorMeta]  # as PyTorch would lay them out
    rival: Rival | None = None  # which a plan has to beat in place of PyTorch's call


def float_dtype(tf32: bool, *tensors: TensorMeta) -> str:
    """The problem's dtype, for tensors that must share one."""
    if any(0 in tensor.shape for tensor in tensors):
        raise NotServed("calls on empty tensors")
    dtype = tensors[0].dtype
    if dtype not in FLOATS or any(tensor.dtype != dtype for tensor in tensors):
        raise NotServed("calls with an unsupported dtype")
    return "tf32" if tf32 and dtype == "f32" else dtype


def packed(shape: Shape, dtype: str) -> TensorMeta:
    return TensorMeta(tuple(shape), packed_strides(shape), dtype)


def within_limits(op: Callable[..., P], **fields: Any) -> P:
    """The problem, for an op that takes less than PyTorch does, such as no f64."""
    try:
        return op(**fields)
    except ProblemError as error:
        raise NotServed(f"calls with an unsupported {error.field}") from None


def bind(
    problem: Problem, given: Mapping[str, tuple[int, TensorMeta | None]], held: Callable[[Operand], TensorMeta]
) -> list[CallBinding]:
    """`given` has the place and the argument of each operand that is read. `held` gives an operand in the caller's
    shape, with the strides that the problem needs."""
    reads, returns = {}, {}
    for operand in problem.operands():
        needed = held(operand)
        if operand.role == "out":
            returns[operand.name] = needed
            continue
        place, tensor = given[operand.name]
        if tensor is None or (tuple(tensor.shape), tensor.dtype) != (needed.shape, needed.dtype):
            found = f"{tensor.dtype} {list(tensor.shape)}" if tensor else "missing"
            raise BadInput(f"argument {place} is {found}, not {needed.dtype} {list(needed.shape)}")
        if operand.role == "inout" and not tensor.lies_as(needed.strides):
            raise NotServed("calls that update a strided tensor")
        reads[operand.name] = (place, needed.strides)
    return [CallBinding(problem, reads, returns)]
