"""The epilogue kernel and the bias gradient's."""

from pretune.backends.kernels.sizes import Sizes
from pretune.backends.kernels.source import SizedSource, blocks_for, widest
from pretune.backends.program import Kernel, pointers
from pretune.backends.steps import Finish, Sum
from pretune.schema.dtypes import itemsize
from pretune.schema.tensor import Operand, ceil_div

_ROW_SCALED = {"source": "product", "scale_a": "row_scales", "scale_b": "column_scales"}
_FINISH_SIZES = "ROWS COLUMNS THREADS PARAMETERS"
_SUM_SIZES = "ROWS COLUMNS BATCH_STRIDE ROW_STRIDE COLUMN_STRIDE"


def real_type(dtype: str) -> str:
    return "double" if dtype == "f64" else "float"


def finish_kernel(step: Finish) -> Kernel:
    batch, rows, columns = step.target.shape
    has_mask = step.aux is not None and step.aux.dtype == "u8"
    span = 8 if has_mask else widest(16 // itemsize(step.target.dtype), columns)  # a mask's byte is one thread's

    def parameter(role: str, operand: Operand, sizes: Sizes) -> str:
        strides = operand.strides if len(operand.shape) == 3 else (0, 0, 0)
        steps = (stride for stride, extent in zip(strides[:2], (batch, rows), strict=True) if extent > 1)
        width = widest(step.alignment // itemsize(operand.dtype), span, columns, *steps) if strides[2] == 1 else 1
        batch_stride, row_stride = map(sizes.place, strides[:2])
        return f"Matrix<{operand.dtype}, {batch_stride}, {row_stride}, {strides[2]}, {width}> {role}"

    by_rows = step.scale_a is not None and len(step.scale_a.shape) == 3
    operands = {_ROW_SCALED.get(role, role) if by_rows else role: each for role, each in step.operands.items()}
    threads = batch * rows * ceil_div(columns, span)
    definitions: dict[str, object] = {f"HAS_{role.upper()}": 1 for role in operands} | {
        "PARAMETERS": lambda sizes: ", ".join(parameter(role, operand, sizes) for role, operand in operands.items()),
        "REAL": real_type(step.target.dtype),
        "ROWS": rows,
        "COLUMNS": columns,
        "SPAN": span,
        "THREADS": threads,
        "ACTIVATION": step.activation,
        "NEGATIVE_SLOPE": repr(step.negative_slope),
    }
    if step.aux:
        definitions[f"{'READS' if step.activation.startswith('d') else 'WRITES'}_{'MASK' if has_mask else 'AUX'}"] = 1
    largest = max(threads, *(operand.span for operand in step.operands.values()))
    source = SizedSource(
        __package__, "finish_rows finish" if by_rows else "finish", definitions, _FINISH_SIZES, largest
    )
    return source.kernel("pretune_finish", pointers(len(step.buffers)), blocks_for(threads))


def sum_kernel(step: Sum) -> Kernel:
    batch, rows, columns = step.source.shape
    definitions: dict[str, object] = dict(
        zip(("BATCH_STRIDE", "ROW_STRIDE", "COLUMN_STRIDE"), step.source.strides, strict=True)
    )
    definitions |= {"SOURCE": step.source.dtype, "TARGET": step.target.dtype, "REAL": real_type(step.target.dtype)}
    definitions |= {"ROWS": rows, "COLUMNS": columns}
    source = SizedSource(__package__, "sum", definitions, _SUM_SIZES, max(step.source.span, step.target.span))
    return source.kernel("pretune_sum", pointers(2), batch * ceil_div(columns, 32), 1024)
