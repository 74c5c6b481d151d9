"""The one mapping from a framework's call (shapes and strides) to a problem.

Runtimes and workload readers both go through here, so that they arrive at the same keys.
"""

from collections.abc import Sequence
from math import gcd
from typing import Any, NamedTuple

from pretune.schema.conv import Conv
from pretune.schema.errors import BadInput, ProblemError
from pretune.schema.gemm import Gemm


class Strided(NamedTuple):
    """A tensor as a caller holds it. Strides count elements."""

    shape: Sequence[int]
    strides: Sequence[int]


def pointer_alignment(*addresses: int) -> int:
    return gcd(16, *addresses)


def looks_channels_last(tensor: Strided) -> bool:
    """Whether strides grow in the order channels, spatial axes from the last, batch. Ties go to channels first."""
    shape, strides = tensor
    least = strides[1]
    if least == 0:
        return False
    for axis in (1, *range(len(shape) - 1, 1, -1), 0):
        if strides[axis] < least or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * shape[axis]
    return True


def torch_conv_layout(input: Strided, weight: Strided, dtype: str) -> str:
    """The layout that PyTorch computes in, and gives its results, on cuDNN."""
    if dtype == "f64":
        return "channels_first"
    if len(input.shape) == 3:  # PyTorch makes a 1-D input contiguous first, so only the weight has a say
        return "channels_last" if looks_channels_last(weight) else "channels_first"
    return "channels_last" if looks_channels_last(input) or looks_channels_last(weight) else "channels_first"


def with_axes(shape: Sequence[int], axes: int) -> tuple[int, ...]:
    """A pooling operand's shape, with the leading spatial axes of size 1 that its canonical form has dropped."""
    return (*shape[:2], *[1] * (axes - len(shape)), *shape[2:])


def conv_call(
    computes: str,
    input: Sequence[int],
    weight: Sequence[int],
    *,
    transposed: bool = False,
    output_padding: Sequence[int] = (0,),
    **fields: Any,
) -> Conv:
    """The problem behind a convolution layer's "output", "grad_input" or "grad_weight".

    `input` and `weight` are the layer's shapes, and `fields` are those of Conv. A transposed layer is the backward_data
    of the convolution that maps its output to its input, so there the layer's input is the problem's y.
    """
    if not transposed:
        direction = {"output": "forward", "grad_input": "backward_data", "grad_weight": "backward_filter"}[computes]
        return Conv(direction=direction, input=tuple(input), weight=tuple(weight), **fields)

    def per_axis(values: Any) -> list[int]:
        listed = list(values) if isinstance(values, Sequence) else [values]
        return listed * (len(input) - 2) if len(listed) == 1 else listed

    window = (per_axis(fields.get(name, default)) for name, default in (("stride", 1), ("padding", 0), ("dilation", 1)))
    axes = zip(input[2:], weight[2:], *window, per_axis(output_padding), strict=False)
    spatial = [(size - 1) * step - 2 * pad + gap * (taps - 1) + extra + 1 for size, taps, step, pad, gap, extra in axes]
    direction = {"output": "backward_data", "grad_input": "forward", "grad_weight": "backward_filter"}[computes]
    shape = (input[0], weight[1] * fields.get("groups", 1), *spatial)
    problem = Conv(direction=direction, input=shape, weight=tuple(weight), **fields)
    if problem.output != tuple(input):
        raise ProblemError("input", f"no convolution with this weight and output padding gives {list(input)}")
    return problem


def gemm_call(a: Strided, b: Strided, out: Strided | None = None, **fields: Any) -> Gemm:
    """The problem behind a @ b, for 2-D or 3-D operands. `fields` are the other fields of Gemm.

    An operand whose strides BLAS cannot express counts as packed, and the caller must copy it:
    `Operand.laid_out_as` tells. A matrix, or a batch of one, is shared by the other operand's batch.
    """
    if not (2 <= len(a.shape) <= 3 and 2 <= len(b.shape) <= 3) or a.shape[-1] != b.shape[-2]:
        raise BadInput(f"cannot multiply {list(a.shape)} by {list(b.shape)}: expected [batch,] m, k and [batch,] k, n")
    batches = {matrix.shape[0] for matrix in (a, b) if len(matrix.shape) == 3} - {1}
    if len(batches) > 1:
        raise BadInput(f"cannot multiply {list(a.shape)} by {list(b.shape)}: the batches differ")
    trans_a, lda, stride_a = _storage(a)
    trans_b, ldb, stride_b = _storage(b)
    if out is not None:
        trans_d, ldd, stride_d = _storage(out)
        if not trans_d:
            fields |= {"ldd": ldd, "stride_d": stride_d}
    sizes: dict[str, Any] = {"m": a.shape[-2], "n": b.shape[-1], "k": a.shape[-1], "batch": max(batches, default=1)}
    return Gemm(
        trans_a=trans_a, lda=lda, stride_a=stride_a, trans_b=trans_b, ldb=ldb, stride_b=stride_b, **sizes, **fields
    )


def _storage(matrix: Strided) -> tuple[bool, int | None, int | None]:
    """Whether it is transposed, its leading dimension and its batch stride."""
    rows, columns = matrix.shape[-2:]
    down, across = matrix.strides[-2:]
    stride = matrix.strides[0] if len(matrix.shape) == 3 and matrix.shape[0] > 1 else 0
    if stride >= 0:
        if (across == 1 or columns == 1) and (down >= columns or rows == 1):
            return False, down if rows > 1 else None, stride
        if (down == 1 or rows == 1) and across >= rows:
            return True, across, stride
    return False, None, None if stride else 0
