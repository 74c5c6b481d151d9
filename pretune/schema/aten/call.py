"""An ATen call without its data, and a problem as such a call poses it."""

from typing import NamedTuple

from pretune.schema.calls import Strided
from pretune.schema.dtypes import FLOATS
from pretune.schema.errors import BadInput
from pretune.schema.problem import Problem
from pretune.schema.tensor import Shape


class NotServed(BadInput):
    """A valid call that is left to PyTorch. The message is a plural, such as "calls on empty tensors"."""


class TensorMeta(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: str  # such as bf16, f32 or i64

    @property
    def strided(self) -> Strided:
        return Strided(self.shape, self.strides)


class CallBinding(NamedTuple):
    """Both dictionaries go by the names of the problem's operands, and have the caller's number of axes."""

    problem: Problem
    reads: dict[str, tuple[int, Shape]]  # the argument's place, and the strides that it must have or be copied to
    returns: dict[str, TensorMeta]  # as PyTorch would lay them out


def float_dtype(tf32: bool, *tensors: TensorMeta) -> str:
    """The problem's dtype, for tensors that must share one."""
    if any(0 in tensor.shape for tensor in tensors):
        raise NotServed("calls on empty tensors")
    dtype = tensors[0].dtype
    if dtype not in FLOATS or any(tensor.dtype != dtype for tensor in tensors):
        raise NotServed("calls with an unsupported dtype")
    return "tf32" if tf32 and dtype == "f32" else dtype
