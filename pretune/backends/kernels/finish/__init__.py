"""The epilogue kernel and the bias gradient's."""

from pretune.backends.kernels.source import assemble, blocks_for, widest
from pretune.backends.program import Kernel, VaryingSizes, pointers
from pretune.backends.steps import Finish, Sum
from pretune.schema.dtypes import itemsize
from pretune.schema.tensor import Operand, ceil_div

_ROW_SCALED = {"source": "product", "scale_a": "row_scales", "scale_b": "column_scales"}
_FINISH_SIZES = VaryingSizes(
    "ROWS COLUMNS THREADS", "start load add_to store", ((r"\* (BATCH_STRIDE|ROW_STRIDE)", r"* sizes.at[\1]"),)
)
_SUM_SIZES = VaryingSizes("ROWS COLUMNS BATCH_STRIDE ROW_STRIDE COLUMN_STRIDE")


def real_type(dtype: str) -> str:
    return "double" if dtype == "f64" else "float"


def finish_kernel(step: Finish) -> Kernel:
    batch, rows, columns = step.target.shape
    has_mask = step.aux is not None and step.aux.dtype == "u8"
    span = 8 if has_mask else widest(16 // itemsize(step.target.dtype), columns)  # a mask's byte is one thread's

    def parameter(role: str, operand: Operand) -> str:
        strides = operand.strides if len(operand.shape) == 3 else (0, 0, 0)
        steps = (stride for stride, extent in zip(strides[:2], (batch, rows), strict=True) if extent > 1)
        width = widest(step.alignment // itemsize(operand.dtype), span, columns, *steps) if strides[2] == 1 else 1
        return f"Matrix<{operand.dtype}, {', '.join(map(str, strides))}, {width}> {role}"

    by_rows = step.scale_a is not None and len(step.scale_a.shape) == 3
    operands = {_ROW_SCALED.get(role, role) if by_rows else role: each for role, each in step.operands.items()}
    threads = batch * rows * ceil_div(columns, span)
    definitions: dict[str, object] = {f"HAS_{role.upper()}": 1 for role in operands} | {
        "PARAMETERS": ", ".join(parameter(role, operand) for role, operand in operands.items()),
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
    source = assemble(
        __package__,
        "finish_rows finish" if by_rows else "finish",
        definitions,
        largest=max(threads, *(operand.span for operand in step.operands.values())),
    )
    return Kernel(source, "pretune_finish", pointers(len(step.buffers)), blocks_for(threads), varying=_FINISH_SIZES)


def sum_kernel(step: Sum) -> Kernel:
    batch, rows, columns = step.source.shape
    definitions: dict[str, object] = dict(
        zip(("BATCH_STRIDE", "ROW_STRIDE", "COLUMN_STRIDE"), step.source.strides, strict=True)
    )
    definitions |= {"SOURCE": step.source.dtype, "TARGET": step.target.dtype, "REAL": real_type(step.target.dtype)}
    source = assemble(
        __package__,
        "sum",
        definitions | {"ROWS": rows, "COLUMNS": columns},
        largest=max(step.source.span, step.target.span),
    )
    return Kernel(source, "pretune_sum", pointers(2), batch * ceil_div(columns, 32), 1024, varying=_SUM_SIZES)
