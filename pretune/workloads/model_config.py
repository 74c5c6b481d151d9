"""A Hugging Face model's config.json."""

import json
import re
import reprlib
from collections.abc import Iterator
from typing import Any

from pretune.schema.dtypes import FLOATS
from pretune.schema.errors import BadInput
from pretune.schema.fields import choice
from pretune.schema.gemm import Gemm
from pretune.workloads.architectures import FAMILIES, Architecture
from pretune.workloads.json_stream import JsonStream
from pretune.workloads.linear_layers import Linear, add_passes
from pretune.workloads.sentence_modules import embeds
from pretune.workloads.source import Source
from pretune.workloads.spellings import word
from pretune.workloads.tally import Tally, Unreadable, printable

TITLE = "a Hugging Face config.json"
FILE_NAME = "config.json"

_DEFAULT_TOKENS = 2048
_SIGNS = re.compile(r'"(model_type|architectures|_class_name)"\s*:')


def recognises(source: Source) -> bool:
    return "".join(source.first_lines[:1]).startswith("{") and bool(_SIGNS.search(source.preview))


def read(source: Source, tally: Tally) -> None:
    pooled = source.path is not None and source.path.name == FILE_NAME and embeds(source.path.parent, tally)
    for _, config in JsonStream(source.text, tally, json.JSONDecoder(strict=False)).elements(""):
        try:
            if not isinstance(config, dict):
                raise BadInput(f"expected a model's configuration, got {reprlib.repr(config)}")
            _add(config, tally, pooled)
        except Unreadable:
            raise
        except BadInput as error:
            raise Unreadable(printable(f"{tally.label}: {error}")) from error


def _add(config: dict[str, Any], tally: Tally, pooled: bool) -> None:
    model, head = _architecture(config, tally)
    head = "Model" if pooled else head
    layers = list(model.layers(head))
    if quantization := config.get("quantization_config"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        if tally.option("dtype"):
            tally.note(f"took a model quantized with {reprlib.repr(method)} as not quantized, since --dtype is given")
        else:
            names = ", ".join(dict.fromkeys(layer.name for layer in layers if layer.quantized))
            tally.note(f"left out layers quantized with {reprlib.repr(method)}: {names} (--dtype takes them as plain)")
            layers = [layer for layer in layers if not layer.quantized]
    if not (tally.option("tokens") or tally.option("seq_len")):
        tally.note(f"assumed sequences of {_length(config):,} tokens (--tokens or --seq-len sets it)")
    tally.note("left out attention itself, which runs in fused kernels")
    add_passes(tally, layers, _dtype(config, tally, model.pools(head)), 1, _length(config))


def linear_layers(config: dict[str, Any], tally: Tally) -> Iterator[Linear]:
    model, head = _architecture(config, tally)
    return model.layers(head)


def _architecture(config: dict[str, Any], tally: Tally) -> tuple[Architecture, str]:
    """With its head's name. Of a model that has other parts too, its language model."""
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    classes = config.get("architectures") or config.get("_class_name") or ""
    named = str(classes[0] if isinstance(classes, list) else classes)[:100]
    kind = str(text.get("model_type") or config.get("model_type") or "")[:100]
    if not (family := FAMILIES.get(kind.removesuffix("_text"))):
        which = " ".join(filter(None, (named, f"(model_type {kind})" if kind else "with no model_type")))
        advice = "record the program with `pretune run --record`, or use pretune.torch.problems()"
        raise BadInput(f"unknown architecture {which}; {advice}. The known types are {', '.join(FAMILIES)}")
    if tally.option("engine") == "vllm" and tally.option("training"):
        raise BadInput("--training needs --engine transformers: vLLM has no backward pass")
    for part in ("vision", "audio"):
        if config.get(f"{part}_config"):
            tally.note(f"left out the {part} encoder and its projector")
    defaults = {**family.defaults, **({} if text is config else family.nested_defaults)}
    head = re.search(r"(For[A-Z]\w*|(LMHead)?Model)$", named)
    return family.architecture({**defaults, **text, **family.fixed}, tally), head[0] if head else ""


def _length(config: dict[str, Any]) -> int:
    longest = config.get("max_position_embeddings")
    return longest if type(longest) is int and 0 < longest < _DEFAULT_TOKENS else _DEFAULT_TOKENS


def _dtype(config: dict[str, Any], tally: Tally, pools: bool) -> str:
    if not (dtype := tally.option("dtype")):
        parts = (part for part in (config, config.get("text_config")) if isinstance(part, dict))
        written = next((part[name] for part in parts for name in ("dtype", "torch_dtype") if part.get(name)), None)
        dtype = word("dtype", str(written or "f32"))
        if dtype == "f32" and tally.option("engine") == "vllm":
            dtype, written = "f16" if pools else "bf16", None  # vLLM runs no model in f32 unless it is told to
        if not written:
            tally.note(f"assumed that the model runs in {dtype} (--dtype sets it)")
    return tally.math(choice("dtype", dtype, FLOATS), Gemm.op)
