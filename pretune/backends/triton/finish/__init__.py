"""The epilogue kernel."""

from typing import Any

from pretune.backends.kernels.source import widest
from pretune.backends.program import Kernel, Pointer
from pretune.backends.steps import Finish
from pretune.backends.triton.planes import WARPS, row_tiles
from pretune.backends.triton.source import Buffer, Constant, Multiple, is_wide, triton_kernel
from pretune.schema.dtypes import itemsize


def finish_kernel(step: Finish) -> Kernel:
    batch, rows, columns = step.target.shape
    matrices = {role: each for role, each in step.operands.items() if len(each.shape) == 3}
    runs = [each for each in matrices.values() if each.strides[2] == 1 and each.dtype != "u8"]
    steps = (stride for each in runs for stride, extent in zip(each.strides, (batch, rows), strict=False) if extent > 1)
    width = widest(8, columns, *steps)
    given: dict[str, Any] = {
        **row_tiles(batch * rows, columns),
        "lines": batch * rows,
        "rows": rows,
        "columns": Multiple(columns, width),
        "ACTIVATION": step.activation,
        "NEGATIVE_SLOPE": step.negative_slope,
        "DTYPE": step.source.dtype,
        "WIDE": is_wide(*(each.span for each in step.operands.values())),
    }
    for place, (role, each) in enumerate(step.operands.items()):
        *outer, last = each.strides if role in matrices else (0, 0, 0)
        strides = (
            Multiple(stride, width if each in runs else 1) if stride and extent > 1 else Constant(0)
            for stride, extent in zip(outer, (batch, rows), strict=True)
        )
        pointer = Buffer(Pointer(place), each.dtype, max(step.alignment, itemsize(each.dtype)))
        given[role] = pointer, *strides, Constant(last)
    return triton_kernel(__package__, "finish", given["programs"], WARPS, given)
