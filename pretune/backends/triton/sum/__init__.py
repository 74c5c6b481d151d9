"""The kernel that adds up a bias's gradient, or a filter gradient's partial sums."""

from pretune.backends.kernels.source import widest
from pretune.backends.program import Kernel, Pointer
from pretune.backends.steps import Sum
from pretune.backends.triton.source import Buffer, Constant, Multiple, is_wide, triton_kernel
from pretune.schema.dtypes import itemsize
from pretune.schema.tensor import ceil_div

_ROW_BYTES, _TILE_ROWS, _WARPS = 32, 256, 4


def sum_kernel(step: Sum, source: Pointer, target: Pointer, alignment: int = 1, *, few_rows: bool = False) -> Kernel:
    """`alignment` is the source's, in bytes."""
    (batch, rows, columns), (batch_stride, row_stride, column_stride) = step.source.shape, step.source.strides
    size = itemsize(step.source.dtype)
    width = widest(alignment // size, columns, row_stride, batch_stride) if column_stride == 1 else 1
    tile_r, tile_c = (4, 512) if few_rows else (_TILE_ROWS, max(8, _ROW_BYTES // size))
    given = {
        "source": Buffer(source, step.source.dtype, max(alignment, size)),
        "target": Buffer(target, step.target.dtype, 1),
        "rows": rows,
        "columns": Multiple(columns, width),
        "batch_stride": Multiple(batch_stride, width),
        "row_stride": Constant(1) if row_stride == 1 else Multiple(row_stride, width),
        "column_stride": Constant(1) if column_stride == 1 else column_stride,
        "TILE_R": tile_r,
        "TILE_C": tile_c,
        "WIDE": is_wide(step.source.span, step.target.span),
    }
    return triton_kernel(
        __package__, "column_sums", batch * ceil_div(columns, tile_c), 4 if few_rows else _WARPS, given
    )
