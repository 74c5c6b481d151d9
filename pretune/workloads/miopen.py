"""MIOpenDriver command lines, bare or as MIOpen logs them."""

import re
from functools import lru_cache
from typing import Any

from pretune.schema.calls import conv_call
from pretune.schema.conv import Conv
from pretune.schema.errors import BadInput, ProblemError
from pretune.schema.fields import choice, whole
from pretune.schema.tensor import LAYOUTS
from pretune.workloads import spreadsheet
from pretune.workloads.source import MAX_COMMAND, Source
from pretune.workloads.spellings import canonical_word
from pretune.workloads.tally import Tally, Unsupported

TITLE = "MIOpenDriver command lines"

_COMMAND = re.compile(r"MIOpenDriver(?:\.exe)?\"?(?:\s*:\s*|\s+)(?![\w./]*MIOpenDriver)(\w+)")
_SEARCH = re.compile(r"FindConv|FindSolution|GetWorkSpaceSize|(Get|Compile)Solution")
_DTYPES = {"conv": "f32", "convfp16": "f16", "convbfp16": "bf16", "convfp64": "f64"}
_FLAGS = {  # long name: short name, and the driver's default
    **{"batchsize": ("n", "100"), "in_channels": ("c", "3"), "out_channels": ("k", "32"), "group_count": ("g", "1")},
    **{"in_d": ("!", "32"), "in_h": ("H", "32"), "in_w": ("W", "32")},
    **{"fil_d": ("@", "3"), "fil_h": ("y", "3"), "fil_w": ("x", "3")},
    **{"conv_stride_d": ("#", "1"), "conv_stride_h": ("u", "1"), "conv_stride_w": ("v", "1")},
    **{"pad_d": ("$", "0"), "pad_h": ("p", "0"), "pad_w": ("q", "0")},
    **{"dilation_d": ("^", "1"), "dilation_h": ("l", "1"), "dilation_w": ("j", "1")},
    **{"trans_output_pad_d": ("%", "0"), "trans_output_pad_h": ("Y", "0"), "trans_output_pad_w": ("X", "0")},
    **{"in_layout": ("I", "NCHW"), "fil_layout": ("f", "NCHW"), "out_layout": ("O", "NCHW")},
    **{"spatial_dim": ("_", "2"), "forw": ("F", ""), "mode": ("m", "conv"), "pad_mode": ("z", "default")},
    **{"bias": ("b", "0")},
}
_LONG = {short: name for name, (short, _) in _FLAGS.items()}
_HARMLESS = {  # flags that steer the driver, and leave the problem as it is
    *"iVCtwsPodeaDSZLrGURT",
    *("iter", "verify", "verification_cache", "time", "wall", "search", "printconv", "dump_output", "in_data"),
    *("weights", "in_bias", "dout_data", "solution", "tensor_vect", "vector_length", "pad_val", "gpualloc"),
}
_NAMED_DIRECTION = re.compile(r"Convolution(Forward|BackwardData|BackwardWeights)|Conv(Fwd|BwdData|BwdWeights)")
_MASKS = {"Forward": 1, "Fwd": 1, "BackwardData": 2, "BwdData": 2, "BackwardWeights": 4, "BwdWeights": 4}


def recognises(source: Source) -> bool:
    # A problem in one of our own formats may be named after its command.
    commands = (line for line in source.preview.splitlines() if '"name"' not in line and _COMMAND.search(line))
    return any(commands) and not spreadsheet.recognises(source)


def read(source: Source, tally: Tally) -> None:
    parse = lru_cache(maxsize=20_000)(lambda *command: _problems(*command, tally=tally))
    searched: dict[Conv, None] = {}

    def take(line: str) -> None:
        if not (command := _COMMAND.search(line)):
            if "MIOpenDriver" in line:
                raise BadInput("MIOpenDriver needs an operation, such as conv or convfp16")
            raise Unsupported("lines with no MIOpenDriver command")
        if len(line) > MAX_COMMAND:
            raise BadInput("too long for one command")
        named = _NAMED_DIRECTION.search(line, 0, command.start())
        for problem in parse(command[1], line[command.end() :], _MASKS[named[1] or named[2]] if named else 0):
            if _SEARCH.search(line, 0, command.start()):
                searched[problem] = None
                tally.skip("searches for an algorithm, which count only for a problem that no call names")
            else:
                tally.add(problem)

    tally.each(source.commands(tally), take)
    for problem in searched:
        if problem not in tally.items:
            tally.add(problem)
    tally.divide_by_steps(tally.option("steps"))


def _problems(operation: str, arguments: str, named_mask: int, *, tally: Tally) -> list[Conv]:
    if operation not in _DTYPES:
        reason = "calls with an unsupported dtype" if operation.startswith("conv") else "calls of other ops"
        raise Unsupported(reason, operation)
    flags = {name: default for name, (_, default) in _FLAGS.items()} | _flags(arguments, tally)

    def number(name: str, least: int = 1, most: int = 2**31 - 1) -> int:
        """The driver reads with atoi, which stops at the first character that is no digit."""
        digits = re.match("[+-]?[0-9]{1,15}", flags[name])
        if digits and not re.fullmatch(r"(\.0*)?\W*", flags[name][digits.end() :]):
            tally.note(f"read only the leading digits of a value of --{name}, as the driver does")
        return whole(name, int(digits[0]) if digits else flags[name], least, most)

    def per_axis(name: str, least: int = 1) -> list[int]:
        return [number(f"{name}_{axis}", least) for axis in "dhw"[-number("spatial_dim", 2, 3) :]]

    is_transposed = choice("mode", flags["mode"], ("conv", "trans")) == "trans"
    sizes, taps, stride, padding = per_axis("in"), per_axis("fil"), per_axis("conv_stride"), per_axis("pad", 0)
    if choice("pad_mode", flags["pad_mode"], ("default", "same", "valid")) != "default" and not is_transposed:
        same = (max(tap - (size % step or step), 0) // 2 for size, tap, step in zip(sizes, taps, stride, strict=True))
        padding = list(same) if flags["pad_mode"] == "same" else [0] * len(sizes)
    channels, filters, groups = number("in_channels"), number("out_channels"), number("group_count")
    if channels % groups or filters % groups:
        raise ProblemError("group_count", f"{groups} does not divide both {channels} and {filters} channels")
    weight = (channels, filters // groups, *taps) if is_transposed else (filters, channels // groups, *taps)
    layouts = {
        choice(name, canonical_word("layout", flags[name]), LAYOUTS)
        for name in ("in_layout", "fil_layout", "out_layout")
    }
    if len(layouts) > 1:
        tally.note("took commands that mix layouts as channels_last throughout, as PyTorch would run them")
    fields: dict[str, Any] = {
        "dtype": tally.math_dtype(_DTYPES[operation], "conv"),
        "layout": max(layouts),
        "stride": stride,
        "padding": padding,
        "dilation": per_axis("dilation"),
        "groups": groups,
        "transposed": is_transposed,
        "output_padding": per_axis("trans_output_pad", 0),
    }
    mask = (number("forw", 0, 7) if flags["forw"] else named_mask) or 7
    input = (number("batchsize"), channels, *sizes)
    return [
        conv_call(computes, input, weight, bias=bit == 1 and number("bias", 0) > 0, **fields)
        for bit, computes in ((1, "output"), (2, "grad_input"), (4, "grad_weight"))
        if mask & bit
    ]


def _flags(arguments: str, tally: Tally) -> dict[str, str]:
    command = re.split(r"\s(?:#|\d?>|[|&])|;", arguments)[0]
    words = [each.strip("'\"") for each in command.replace("=", " ").replace("\\", "").split()]
    flags = {}
    for flag, value in zip(words[::2], [*words[1::2], ""], strict=False):
        name = flag[2:] if flag.startswith("--") else _LONG.get(flag[1:], flag[1:])
        if not flag.startswith("-"):
            raise BadInput(f"expected a flag, got {flag[:40]!r}")
        if not value or re.match(r"-\D", value):
            raise ProblemError(name[:40], f"{flag[:40]} has no value")
        if name in _FLAGS:
            flags[name] = value
        elif name not in _HARMLESS:
            tally.skip("unknown flags", flag)
    return flags
