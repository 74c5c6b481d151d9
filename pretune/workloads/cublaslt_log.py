"""The log that cuBLASLt writes with CUBLASLT_LOG_LEVEL=2 or higher."""

import re
from functools import lru_cache
from typing import Any

from pretune.schema.calls import Strided, gemm_call, pointer_alignment
from pretune.schema.dtypes import FP8
from pretune.schema.errors import BadInput, ProblemError
from pretune.schema.gemm import Gemm
from pretune.workloads.blas import column_major_gemm, stored, transposed
from pretune.workloads.source import MAX_COMMAND, Source
from pretune.workloads.tally import Tally, Unsupported

TITLE = "a cuBLASLt log"

_HEADER = re.compile(r"\[cublasLt\]\[\d+\]\[(\w+)\]\[(\w+)\]")
_ADDRESS = re.compile(r"=0[xX][0-9a-fA-F]*(?=[0-9a-fA-F])")  # its last digit tells the alignment
_PAIR = re.compile(r"\b(\w{1,40})=(\[[^\[\]]*\]|[^\s\[\]]*)")
_TYPES = {"R_16F": "f16", "R_16BF": "bf16", "R_32F": "f32", "R_64F": "f64", "R_8F_E4M3": "e4m3", "R_8F_E5M2": "e5m2"}
_SWAPPED = {"default": "none", "bgrada": "bgradb", "bgradb": "bgrada"}
_DESCRIPTORS = ("Adesc", "Bdesc", "Ddesc", "computeDesc")
_POINTERS = ("A", "B", "D", "biasPointer", "epilogueAuxPointer")


def recognises(source: Source) -> bool:
    return bool(_HEADER.search(source.preview))


def read(source: Source, tally: Tally) -> None:
    parse = lru_cache(maxsize=20_000)(lambda function, call: _problem(function, call, tally))

    def take(line: str) -> None:
        if not (header := _HEADER.search(line)):
            if "[cublasLt]" in line:
                raise BadInput("the line's header is cut short")
            raise Unsupported("lines that cuBLASLt did not write")
        level, function = header.groups()
        if level != "Trace":  # higher log levels repeat each call as an Api line
            raise Unsupported("log lines that are no launch", level)
        if not function.endswith("Matmul"):
            raise Unsupported("calls of other ops", function)
        if len(line) > MAX_COMMAND:
            raise BadInput("too long for one call: several lines have run together")
        tally.add(parse(function, _ADDRESS.sub("=", line[header.end() :])))

    tally.each(source.content(tally), take)
    tally.divide_by_steps(tally.option("steps"))
    if not tally.items:
        tally.note("launches are logged with CUBLASLT_LOG_LEVEL=2")


def _problem(function: str, text: str, tally: Tally) -> Gemm:
    if "[cublasLt]" in text:
        raise BadInput("two lines have run together; give each process its own log with CUBLASLT_LOG_FILE=name.%i")
    call = dict(_PAIR.findall(text))
    a, b, d, compute = (dict(_PAIR.findall(_needed(call, name))) for name in _DESCRIPTORS)
    accumulate = _accumulates(_needed(call, "beta"), compute.get("pointerMode", ""), tally)
    left, right, result = _matrix(a, compute.get("transa")), _matrix(b, compute.get("transb")), _matrix(d, None)
    if result.shape[1:] != (left.shape[1], right.shape[2]):
        raise ProblemError("Ddesc", f"{result.shape[1:]} is not the product of {left.shape[1:]} and {right.shape[1:]}")
    epilogue = compute.get("epilogue", "DEFAULT").removeprefix("EPILOGUE_").lower()
    addresses = (value for name, value in (call | compute).items() if name in _POINTERS)
    fields: dict[str, Any] = {
        "accumulate": accumulate,
        "alignment": pointer_alignment(*(int(digit, 16) for digit in addresses if re.fullmatch("[0-9a-fA-F]", digit))),
        "epilogue": _SWAPPED.get(epilogue, epilogue),
    }
    if "smCountTarget" in compute:
        # cuBLAS calls in under other names, and always passes a count: the whole GPU's, unless it was given one.
        if function == "cublasLtMatmul":
            fields["sm_count"] = _number(compute, "smCountTarget") or None
        else:
            fields |= tally.assume("assumed that calls made through cuBLAS use the whole GPU", sm_count=None)
    if d.get("order") != "ORDER_ROW":
        return column_major_gemm(left, right, result, **fields, **_dtypes(b, a, d, compute))
    if fields["epilogue"] != "none":
        raise Unsupported("calls with an epilogue on a row-major output")
    return gemm_call(left, right, result, **fields, **_dtypes(a, b, d, compute))


def _accumulates(beta: str, pointer_mode: str, tally: Tally) -> Any:
    """The log has "?" for a beta on the host that is not 0, and for any beta in GPU memory."""
    if pointer_mode.endswith(("MODE_DEVICE", "MODE_DEVICE_VECTOR")):
        assumed = tally.assume("beta is in GPU memory, where the log cannot see it: assumed 0", accumulate=False)
        return assumed["accumulate"]
    return not pointer_mode.endswith("BETA_ZERO") and bool(beta.strip("0.+-"))


def _matrix(layout: dict[str, str], trans: str | None) -> Strided:
    rows, columns, ld = (_number(layout, name) for name in ("rows", "cols", "ld"))
    batch, stride = _number(layout, "batchCount", "1"), _number(layout, "stridedBatchOffset", "0")
    order = layout.get("order", "ORDER_COL")
    if order not in ("ORDER_COL", "ORDER_ROW") or "POINTER" in layout.get("batchMode", ""):
        raise Unsupported("calls with tiled layouts or arrays of pointers")
    if order == "ORDER_ROW":
        matrix = transposed(stored(columns, rows, ld, batch, stride))
    else:
        matrix = stored(rows, columns, ld, batch, stride)
    return matrix if trans in (None, "OP_N") else transposed(matrix)


def _dtypes(a: dict[str, str], b: dict[str, str], d: dict[str, str], compute: dict[str, str]) -> dict[str, str]:
    written = [_needed(layout, "type") for layout in (a, b, d)]
    math = _needed(compute, "computeType")
    dtype, b_dtype, out_dtype = (_TYPES.get(name, "") for name in written)
    rounded = dtype == "f32" and ("_16" in math)  # f32 data through half-precision tensor cores
    if not (dtype and b_dtype and out_dtype) or out_dtype in FP8 or rounded:
        raise Unsupported("calls with an unsupported dtype", math if rounded else " ".join(dict.fromkeys(written)))
    if any(name.endswith("ScaleMode") and "SCALAR" not in mode and mode != "0" for name, mode in compute.items()):
        raise Unsupported("FP8 calls whose scales are not per tensor")
    if dtype == "f32" and math.endswith("TF32"):
        return {"dtype": "tf32"}
    return {"dtype": dtype, "b_dtype": b_dtype, "out_dtype": out_dtype}


def _needed(values: dict[str, str], name: str) -> str:
    if not values.get(name):
        raise ProblemError(name, "missing; is the line cut short?")
    return values[name]


def _number(values: dict[str, str], name: str, default: str = "") -> int:
    text = values.get(name, default) or _needed(values, name)
    if not re.fullmatch("[0-9]{1,15}", text):
        raise ProblemError(name, f"expected a whole number, got {text[:40]!r}")
    return int(text)
