"""The CSV files of PyTorch's TunableOp: the untuned list and the results."""

import re
import reprlib
from typing import Any

from msgspec.structs import replace

from pretune.schema.dtypes import FP8
from pretune.schema.errors import BadInput
from pretune.workloads.blas import blas_gemm
from pretune.workloads.source import Source
from pretune.workloads.spellings import float_type
from pretune.workloads.tally import Tally, Unsupported

TITLE = "TunableOp CSV"

_OP = re.compile(r"(\w+?)TunableOp_(.+)_[NT]{2}", re.IGNORECASE)
_SIZES = re.compile(
    r"(?P<trans>[ntc]{2})_(?P<m>#)_(?P<n>#)_(?P<k>#)(_B_(?P<batch>#))?(_ld_(?P<lda>#)_(?P<ldb>#)_(?P<ldc>#))?"
    r"(_rw_(?P<rowwise>[01]))?(_bias_(?P<bias>\w+))?".replace("#", r"\d{1,15}"),
    re.IGNORECASE,
)
_DETAIL = re.compile(r"\b(beta|stride_[abc]|activation): ([\w.+-]{1,30})")  # written with PYTORCH_TUNABLEOP_BLAS_LOG=1
_FP8_NAME = re.compile(r"Float8_[^_]+|[^_]+", re.IGNORECASE)
_KINDS = ("gemm", "gemmandbias", "gemmstridedbatched", "scaledgemm")


def recognises(source: Source) -> bool:
    return any(re.match(r'"?(Validator"?\s*[,;\t]|\w+TunableOp_)', line, re.IGNORECASE) for line in source.first_lines)


def read(source: Source, tally: Tally) -> None:
    tally.each(source.content(tally), lambda line: _add(line, tally))
    if tally.items:
        tally.note("TunableOp lists each GEMM once, so the counts are not calls per step")


def _add(line: str, tally: Tally) -> None:
    name, signature, *_ = *(cell.strip().strip('"') for cell in re.split("[,;\t]", line[:500], maxsplit=2)), ""
    if name.lower() == "validator" or not line.strip(',;\t" '):
        return
    if not (op := _OP.fullmatch(name)):
        raise BadInput(f"expected an operator such as GemmTunableOp_Half_TN, got {reprlib.repr(name)}")
    kind = op[1].lower()
    if kind not in _KINDS:
        raise Unsupported("calls of other ops", op[1])
    if not (sizes := _SIZES.fullmatch(signature)) or bool(sizes["batch"]) != (kind == "gemmstridedbatched"):
        form = "tn_M_N_K_B_BATCH_ld_A_B_C" if kind == "gemmstridedbatched" else "tn_M_N_K_ld_A_B_C"
        raise BadInput(f"expected sizes such as {form}, got {signature[:80]!r}")
    details = dict(_DETAIL.findall(line))
    if kind == "scaledgemm":
        fields = _scaled(op[2], sizes)
    else:
        dtype = tally.math_dtype(float_type(op[2]), "gemm")  # early releases write "float" with TF32 too
        fields = {"dtype": dtype} | _epilogue(kind, details, tally)
    shape = [int(sizes[name] or 1) for name in ("m", "n", "k", "batch")]
    lds = [int(ld) if ld else None for ld in sizes.group("lda", "ldb", "ldc")]
    strides = [int(text) if (text := details.get(f"stride_{name}", "")).isdecimal() else None for name in "abc"]
    problem = blas_gemm(sizes["trans"].lower(), shape, lds, strides, **fields)
    unrecorded: dict[str, Any] = {}
    if not sizes["lda"]:
        unrecorded |= tally.assume("assumed packed rows", lda=None, ldb=None, ldd=None)
    if problem.batch > 1 and "stride_a" not in details:
        unrecorded |= tally.assume("assumed packed batches", stride_a=None, stride_b=None, stride_d=None)
    tally.add(replace(problem, **{name: value for name, value in unrecorded.items() if value is not None}))


def _epilogue(kind: str, details: dict[str, str], tally: Tally) -> dict[str, Any]:
    if kind != "gemmandbias":
        if "beta" in details:
            return {"accumulate": bool(details["beta"].strip("0.+-"))}
        return tally.assume("assumed that GEMMs overwrite their output", accumulate=False)
    if "activation" in details:
        return {"epilogue": f"{details['activation'].lower()}_bias".removeprefix("none_")}
    return tally.assume("assumed that no activation follows a bias", epilogue="bias")


def _scaled(types: str, sizes: re.Match[str]) -> dict[str, Any]:
    dtypes = [float_type(name) for name in _FP8_NAME.findall(types)]
    if len(dtypes) != 3:
        raise BadInput(f"expected the types of A, B and the output, got {reprlib.repr(types)}")
    if dtypes[2] in FP8:
        raise Unsupported("calls with an unsupported dtype", "FP8 output")
    epilogue = "none" if (sizes["bias"] or "none").lower() == "none" else "bias"
    return {
        "dtype": dtypes[0],  # unlike the sizes, the types are in the order of PyTorch's arguments
        "b_dtype": dtypes[1],
        "out_dtype": dtypes[2].replace("tf32", "f32"),
        "epilogue": epilogue,
        "row_scales": sizes["rowwise"] == "1",
    }
