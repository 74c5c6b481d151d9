"""The one table from ATen calls to problems, for the PyTorch runtime, `problems()` and the trace reader alike.

An entry takes whether TF32 is allowed, then the operator's arguments with a TensorMeta for each tensor and our name for
each dtype. Keyword-only arguments may also come in order, as a trace has them. It gives the problems that the call
poses, or raises NotServed, or another BadInput for a call that PyTorch would refuse.
"""

from collections.abc import Callable

from pretune.schema.aten import attention, conv, cross_entropy, gemm, norm, pool, resize
from pretune.schema.aten.call import CallBinding, NotServed, TensorMeta

__all__ = ["ATEN", "CallBinding", "NotServed", "TensorMeta"]

ATEN: dict[str, Callable[..., list[CallBinding]]] = {
    name: pose
    for op in (conv, gemm, pool, attention, norm, resize, cross_entropy)
    for name, pose in op.OPERATORS.items()
}
