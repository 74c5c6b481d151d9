"""The columns of other tools' lists, such as AITER's: some map to our fields, and some only report a result."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from pretune.schema.cross_entropy import CrossEntropy
from pretune.schema.dtypes import FP8
from pretune.schema.errors import ProblemError
from pretune.schema.fields import choice, flag, real
from pretune.schema.gemm import EPILOGUES, Gemm
from pretune.schema.norm import Norm
from pretune.schema.pool import Pool
from pretune.workloads.spellings import canonical_word, normalized, parse_value, renamed
from pretune.workloads.tally import Tally, Unsupported

Entry = dict[str, Any]

_RESULT_WORDS = {  # anywhere in a column's name
    *("us", "ms", "ns", "time", "latency", "duration", "tflops", "gflops", "tops", "bw", "bandwidth", "gbps"),
    *("speedup", "err", "error", "kernelname", "solution", "tile", "warps", "stages", "waves", "unnamed"),
}
_RESULT_COLUMNS = re.compile(
    r"cunum|numcus?|gfx|arch|gpu(name)?|device(name)?|lib(type|rary)?|backend|algo(rithm)?(id)?|sol(idx|times?|id)"
    r"|kernel(id|name|idx)?\d?|splitk|ksplit|blocksize[mnk]|groupsizem|tflop/?s|gb/?s"
    r"|index|reason|tag|notes?|comments?|remarks|description|model|layer"
)
_OTHER_TYPES = re.compile(r"int\d|\b[iu]\d|fnuz|fp[46]|float[46]|e8m0|complex", re.IGNORECASE)
_GEMM_NAMES = {
    **dict.fromkeys(("b", "batches", "numbatches"), "batch"),
    **dict.fromkeys(("indtype", "inputdtype", "adtype", "dtypea", "qdtypea"), "dtype"),
    **dict.fromkeys(("wdtype", "weightdtype", "dtypeb", "qdtypew"), "b_dtype"),
    **dict.fromkeys(("hasbias", "usebias"), "bias"),
    **dict.fromkeys(("bpreshuffle", "preshuffle"), "bpreshuffle"),
    **dict.fromkeys(("wscaleblock", "scaleblock"), "scale_block"),
    "scaleab": "scaleAB",
}
_NORM_NAMES = dict.fromkeys(("affine", "elementwiseaffine"), "affine")


def in_our_fields(op: str, entry: Entry, known: frozenset[str], tally: Tally) -> Entry:
    """Translate or drop the fields that are not `known` to the op. The schema refuses any that remain."""
    entry = _TRANSLATIONS[op](entry, tally) if op in _TRANSLATIONS else entry
    results = [name for name in entry if name not in known and _is_result_column(name)]
    tally.ignore_columns(results)
    return {name: value for name, value in entry.items() if name not in results}


@lru_cache(maxsize=1024)
def _is_result_column(column: str) -> bool:
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", column).lower())
    return bool(_RESULT_WORDS.intersection(words) or _RESULT_COLUMNS.fullmatch(normalized(column)))


def _gemm(entry: Entry, tally: Tally) -> Entry:
    entry = renamed(entry.items(), lambda name: _GEMM_NAMES.get(normalized(name), name))

    def is_set(name: str) -> bool:
        return flag(name, parse_value("bias", entry.pop(name, False)))

    for name in ("dtype", "b_dtype", "out_dtype"):
        if _OTHER_TYPES.search(str(entry.get(name, ""))):
            raise Unsupported("calls with an unsupported dtype", str(entry[name]))
    if "b_dtype" in entry and "dtype" not in entry:
        tally.note("assumed that A has the type of the weights")
        entry["dtype"] = entry["b_dtype"]
    is_fp8 = canonical_word("dtype", str(entry.get("dtype") or tally.option("dtype"))) in FP8
    if is_set("bpreshuffle"):
        raise Unsupported("GEMMs whose weights are shuffled for one library's kernels")
    if entry.pop("scale_block", None):
        raise Unsupported("FP8 calls whose scales are not per tensor")
    if is_set("scaleAB") and not is_fp8:
        raise Unsupported("GEMMs that scale operands which are not FP8")
    if is_fp8:
        tally.note("assumed that FP8 scales are per tensor")
    if "bias" in entry or "activation" in entry:
        entry["epilogue"] = _epilogue(entry, is_set("bias"))
    if not {"trans_a", "trans_b"} & {*entry, *tally.assumable}:
        tally.note("assumed that B is not transposed; for weights stored as [N, K], add --assume trans_b=true")
    return entry


def _epilogue(entry: Entry, bias: bool) -> str:
    if "activation" in entry and "epilogue" in entry:
        raise ProblemError("activation", "cannot be given together with epilogue")
    column = "activation" if "activation" in entry else "epilogue"
    written = str(entry.pop(column, "none"))
    named = EPILOGUES[choice(column, canonical_word("epilogue", written.replace("identity", "none")), tuple(EPILOGUES))]
    for name, epilogue in EPILOGUES.items():
        if epilogue == named._replace(bias=bias) and (bias or not named.bias):
            return name
    raise ProblemError("bias", f"does not agree with the {column} {written}")


def _pool(entry: Entry, tally: Tally) -> Entry:
    entry = renamed(entry.items(), lambda name: "window" if normalized(name) == "kernel" else name)
    dilation = parse_value("dilation", entry.pop("dilation", 1))
    if any(gap != 1 for gap in (dilation if isinstance(dilation, list) else [dilation])):
        raise ProblemError("dilation", "pretune tunes no dilated pooling")
    return entry


def _norm(entry: Entry, tally: Tally) -> Entry:
    """PyTorch's `affine` is a weight and a bias."""
    entry = renamed(entry.items(), lambda name: _NORM_NAMES.get(normalized(name), name))
    if "affine" in entry:
        affine = flag("affine", parse_value("bias", entry.pop("affine")))
        entry = {"weight": affine, "bias": affine} | entry | ({} if affine else {"bias": False})
    return _without(("eps", "epsilon", "momentum"), entry, tally)


def _cross_entropy(entry: Entry, tally: Tally) -> Entry:
    for name in [name for name in entry if normalized(name) == "labelsmoothing"]:
        share = real(name, parse_value("dropout", entry.pop(name)), 0, 1)
        entry = renamed([*entry.items(), ("smoothing", share > 0)])
    return _without(("ignoreindex",), entry, tally)


def _without(scalars: tuple[str, ...], entry: Entry, tally: Tally) -> Entry:
    for name in entry:
        if normalized(name) in scalars:
            tally.note(f"passed over {name[:50]}, since one plan serves every value of it")
    return {name: value for name, value in entry.items() if normalized(name) not in scalars}


_TRANSLATIONS: dict[str, Callable[[Entry, Tally], Entry]] = {
    Gemm.op: _gemm,
    Pool.op: _pool,
    Norm.op: _norm,
    CrossEntropy.op: _cross_entropy,
}
