"""The WORKLOAD... argument and the readers' options, for every command that takes them.

@takes_workload                 # or @takes_optional_workload, with `workload: Workload | None`
def submit(workload: Workload, wait: bool = False) -> None: ...
"""

import reprlib
from collections.abc import Callable
from inspect import Parameter
from typing import Annotated, Any

import typer

from pretune.cli.common import note
from pretune.cli.options import gathering
from pretune.schema.dtypes import FLOATS, FP8
from pretune.schema.errors import BadInput, ProblemError
from pretune.schema.fields import MAX_SIZE, choice, whole
from pretune.schema.tensor import LAYOUTS
from pretune.workloads import ReadOptions, Workload, read_workloads
from pretune.workloads.architectures import ENGINES
from pretune.workloads.model_sizes import parse_sizes
from pretune.workloads.spellings import canonical_word, field_name, parse_value
from pretune.workloads.workload import Sizes

Command = Callable[..., None]

_SOURCES = (
    "Files (JSON Lines, CSV, traces, logs, ONNX, a Hugging Face config.json or its folder), - for standard input, "
    "demo, resnet50, bert-base or llama-8b."
)


def takes_workload(command: Command) -> Command:
    sources = Annotated[list[str], typer.Argument(metavar="WORKLOAD...", help=_SOURCES, show_default=False)]
    return gathering(command, "workload", _read, Parameter("workload", Parameter.KEYWORD_ONLY, annotation=sources))


def takes_optional_workload(command: Command) -> Command:
    """The command gets None when no workload is named."""
    return gathering(command, "workload", _read)


def _size(help: str) -> Any:
    return typer.Option(min=1, max=MAX_SIZE, metavar="N", help=help)


def _sizes(help: str) -> Any:
    return typer.Option(metavar="N", help=f"{help}: a number, a list such as 1,8,32, or a range such as 1~64.")


def _read(
    workload: Annotated[
        list[str] | None, typer.Argument(metavar="[WORKLOAD...]", help=_SOURCES, show_default=False)
    ] = None,
    batch: Annotated[list[str] | None, _sizes("Batch size of a model")] = None,
    seq_len: Annotated[list[str] | None, _sizes("Tokens per sequence of a language model")] = None,
    tokens: Annotated[list[str] | None, _sizes("Tokens in one pass of a language model")] = None,
    engine: Annotated[
        str | None, typer.Option(metavar="NAME", help="What runs a language model: transformers (the default) or vllm.")
    ] = None,
    tensor_parallel: Annotated[int | None, _size("GPUs over which vLLM splits the model.")] = None,
    dtype: Annotated[
        str | None, typer.Option(metavar="TYPE", help="Data type of a model, and of problems that give none.")
    ] = None,
    training: Annotated[bool, typer.Option("--training", help="Add a model's backward pass.")] = False,
    layout: Annotated[
        str | None, typer.Option(metavar="NAME", help="channels_first or channels_last, where it is not given.")
    ] = None,
    tf32: Annotated[
        bool | None, typer.Option("--tf32/--no-tf32", help="Whether f32 calls allow TF32, where it is not recorded.")
    ] = None,
    steps: Annotated[int | None, _size("How many steps a trace, a log or a file's counts cover.")] = None,
    dim: Annotated[
        list[str] | None, typer.Option(metavar="NAME=N", help="A symbolic size of an ONNX model. Repeatable.")
    ] = None,
    assume: Annotated[
        list[str] | None, typer.Option(metavar="FIELD=VALUE", help="A field that a file does not record. Repeatable.")
    ] = None,
    skip_bad: Annotated[bool, typer.Option("--skip-bad", help="Report malformed lines and go on.")] = False,
) -> Workload | None:
    try:
        dtype = None if dtype is None else choice("dtype", canonical_word("dtype", dtype), FLOATS + FP8)
        layout = None if layout is None else choice("layout", canonical_word("layout", layout), LAYOUTS)
        engine = None if engine is None else choice("engine", engine.lower(), ENGINES)
        batches, lengths, counts = _last("batch", batch), _last("seq-len", seq_len), _last("tokens", tokens)
        sizes = {name: whole("dim", parse_value("dim", size)) for name, size in _pairs("--dim", "NAME=N", dim)}
    except ProblemError as error:
        raise BadInput(f"--{error.field}: {error.reason}") from error
    pairs = _pairs("--assume", "FIELD=VALUE", assume)
    fields = {field_name(name): parse_value(field_name(name), value) for name, value in pairs}
    model: dict[str, Any] = {"batch": _plain(batches), "seq_len": _plain(lengths), "tokens": counts, "engine": engine}
    model |= {"tensor_parallel": tensor_parallel, "training": training, "dim": sizes}
    how = ReadOptions(dtype=dtype, layout=layout, tf32=tf32, steps=steps, assume=fields, skip_bad=skip_bad, **model)
    found = read_workloads(workload, how) if workload else None
    for line in found.notes if found else ():
        note(line)
    return found


def _last(option: str, given: list[str] | None) -> Sizes | None:
    if not given:
        return None
    sizes = parse_sizes(option, given[-1])
    if len(given) > 1:
        note(f"--{option} was given {len(given)} times, and only the last counts; for several, give a list such as 1,8")
    return sizes


def _plain(sizes: Sizes | None) -> int | Sizes | None:
    return sizes[0] if sizes and len(sizes) == 1 and isinstance(sizes[0], int) else sizes


def _pairs(flag: str, form: str, given: list[str] | None) -> list[tuple[str, str]]:
    pairs = [text.rpartition("=")[::2] for text in given or ()]
    for text, pair in zip(given or (), pairs, strict=True):
        if not all(pair):
            raise BadInput(f"{flag}: expected {form}, got {reprlib.repr(text)}")
    return [(name.strip(), value) for name, value in pairs]
