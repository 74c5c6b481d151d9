"""hipblaslt-bench's command lines, as HIPBLASLT_LOG_MASK=32 logs them, and its tables of results."""

import re
from functools import lru_cache

from pretune.schema.dtypes import FP8
from pretune.schema.errors import BadInput, ProblemError
from pretune.schema.fields import choice, whole
from pretune.schema.gemm import Gemm
from pretune.workloads import spreadsheet
from pretune.workloads.blas import blas_gemm
from pretune.workloads.source import MAX_COMMAND, Source
from pretune.workloads.spellings import float_type, normalized, parse_value
from pretune.workloads.tally import Tally, Unsupported

TITLE = "hipblaslt-bench commands or results"

_COMMAND = re.compile(r"(?:^(\d{1,12}) )?\S{0,200}hipblaslt-bench(?:\.exe)?\"?\s+(?=-)")  # `uniq -c` puts a count first
_FLAG = re.compile(r"(?<!\S)--?([a-zA-Z]\w*)(?:[=\s]+(?!-[-a-zA-Z])([^\s;|>]+))?")
_OTHER_NAMES = {"sizem": "m", "sizen": "n", "sizek": "k", "r": "precision"}
_SWITCHES = ("bias_vector", "scaleA", "scaleB")  # flags that may stand without a value
_OTHER_TYPES = {"f8": "e4m3", "bf8": "e5m2"}
_UNSUPPORTED = re.compile("groupedgemm|gradient|usee|swizzle.|amax.+|scale(alphavector|c|d)")


def recognises(source: Source) -> bool:
    lines = (line for line in source.preview.splitlines() if "hipblaslt-bench" in line and '"name"' not in line)
    has_commands = any(_COMMAND.search(line[:MAX_COMMAND]) for line in lines) and not spreadsheet.recognises(source)
    return has_commands or any(_is_header(_cells(line)) for line in source.preview[:20_000].splitlines())


def read(source: Source, tally: Tally) -> None:
    parse = lru_cache(maxsize=20_000)(lambda pairs: _problem(dict(pairs), tally))
    header: list[str] = []

    def take(line: str) -> None:
        if len(line) > MAX_COMMAND:
            raise Unsupported("lines too long for a command or a result")
        if command := _COMMAND.search(line):
            flags = _FLAG.findall(re.split(r"\s[#|&]|;", line[command.end() :])[0])
            tally.add(parse(tuple(flags)), count=int(command[1] or 1))
        elif _is_header(cells := _cells(line)):
            if not {"a_type", "d_type"} & set(cells):
                raise ProblemError("d_type", "missing from the header of hipblaslt-bench's results")
            # Without a_type, the table gives one type for all.
            header[:] = ["precision" if name == "d_type" and "a_type" not in cells else name for name in cells]
        elif header and {"n", "t"} & set(cells):
            if len(cells) < len(header) or any(cells[len(header) :]):
                raise BadInput(f"{len(cells)} cells under a header of {len(header)}")
            tally.add(parse(tuple(zip(header, cells, strict=False))))
        else:
            raise Unsupported("lines with no hipblaslt-bench command or result")

    tally.each(source.commands(tally), take)
    tally.divide_by_steps(tally.option("steps"))


def _cells(line: str) -> list[str]:
    return [re.sub(r"^\[\d+\]:?", "", cell.strip(' "').lower()) for cell in re.split("[,;\t]", line)]


def _is_header(cells: list[str]) -> bool:
    return {"transa", "transb", "compute_type"} <= set(cells)


def _problem(written: dict[str, str], tally: Tally) -> Gemm:
    """What is absent has the benchmark's default. Flags and columns that only steer or time it are ignored."""
    given = {_OTHER_NAMES.get(name, normalized(name)): value.strip("'\"").lower() for name, value in written.items()}

    def number(name: str, default: int = 0) -> int:
        value = given.get(normalized(name), default)
        return whole(name, 1 if value == "" and name in _SWITCHES else parse_value(name, value), 0, 2**40)

    def factor(name: str, default: int) -> float:
        if not isinstance(value := parse_value("scale", given.get(name, default)), int | float):
            raise ProblemError(name, f"expected a number, got {given[name][:40]!r}")
        return value

    def dtype(name: str, default: str) -> str:
        stated = given.get(name, default).removesuffix("_r")
        return float_type(_OTHER_TYPES.get(stated, stated))

    for name, value in given.items():
        if _UNSUPPORTED.fullmatch(name) and value not in ("0", "false"):
            raise Unsupported("GEMMs with an option that pretune does not tune", name)
    if factor("alpha", 1) != 1:
        raise Unsupported("GEMMs whose alpha or beta is not 1")
    if (activation := given.get("activationtype", "none")) not in ("none", "relu", "gelu"):
        raise Unsupported("GEMMs with an option that pretune does not tune", activation)
    a, b, d = (dtype(f"{matrix}type", given.get("precision", "f16")) for matrix in "abd")
    if d in FP8 or (a not in FP8 and (a != b or d not in (a, "f32"))):
        raise Unsupported("calls with an unsupported dtype", " ".join(dict.fromkeys((a, b, d))))
    if (scales := {number("scaleA"), number("scaleB")}) != {2} and max(scales) > (a in FP8):
        raise Unsupported("GEMMs whose scales are not FP8's, per tensor or per row")
    if b == "f32" and given.get("computetype") in ("x", "xf32_r"):
        a = b = d = "tf32"
    epilogue = "_".join([activation] * (activation != "none") + ["bias"] * bool(number("bias_vector"))) or "none"
    return blas_gemm(
        "".join(choice(name, given.get(name.lower(), "n"), ("n", "t")) for name in ("transA", "transB")),
        [number("m", 128), number("n", 128), number("k", 128), number("batch_count", 1)],
        [number("lda") or None, number("ldb") or None, number("ldd") or None],
        [number(f"stride_{matrix}") if number("stride_d") else None for matrix in "abd"],
        **{"dtype": b, "b_dtype": a, "out_dtype": d, "epilogue": epilogue, "row_scales": scales == {2}},
        accumulate=factor("beta", 0) != 0,
    )
