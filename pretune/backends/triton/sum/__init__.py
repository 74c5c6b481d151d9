"""The kernel that adds up a bias's gradient, or the partial sums of another kernel."""

from pretune.backends.kernels.source import widest
from pretune.backends.program import Kernel, Pointer
from pretune.backends.steps import Sum
from pretune.backends.triton.planes import WARPS
from pretune.backends.triton.source import Buffer, Constant, Multiple, is_wide, triton_kernel
from pretune.schema.dtypes import itemsize
from pretune.schema.tensor import ceil_div

# A tile's rows and columns, and how many tiles are loaded at once: by the most rows that it is for.
_TILES = {16: (4, 512, 1), 384: (128, 16, 1), 2048: (512, 16, 1), 1 << 63: (256, 16, 6)}
_ALONG_ROWS = 1024, 4, 1  # where rows are neighbours


def sum_kernel(step: Sum, source: Pointer, target: Pointer) -> Kernel:
    (batch, rows, columns), (batch_stride, row_stride, column_stride) = step.source.shape, step.source.strides
    size, is_aligned, is_turned = itemsize(step.source.dtype), source.operand is None, column_stride != 1
    width = widest(16 // size, batch_stride, *((rows, column_stride) if is_turned else (columns, row_stride)))
    tile_r, tile_c, stages = _ALONG_ROWS if is_turned else next(it for most, it in _TILES.items() if rows <= most)
    given = {
        "source": Buffer(source, step.source.dtype, 16 if is_aligned else 1),
        "target": Buffer(target, step.target.dtype, 1),
        "rows": Multiple(rows, width if is_turned else 1),
        "columns": Multiple(columns, 1 if is_turned else width),
        "batch_stride": Multiple(batch_stride, width),
        "row_stride": Constant(1) if row_stride == 1 else Multiple(row_stride, 1 if is_turned else width),
        "column_stride": Multiple(column_stride, width) if is_turned else Constant(1),
        "DTYPE": step.source.dtype,
        "TILE_R": tile_r,
        "TILE_C": tile_c,
        "STAGES": stages,
        "ALIGNED": is_aligned,
        "WIDE": is_wide(step.source.span, step.target.span),
    }
    return triton_kernel(__package__, "column_sums", batch * ceil_div(columns, tile_c), WARPS, given)
