"""A Hugging Face model's config.json, as the GEMMs of its linear layers."""

import re
import reprlib
from typing import Any

from pretune.schema.dtypes import FLOATS
from pretune.schema.errors import BadInput
from pretune.schema.fields import choice, whole
from pretune.workloads.json_stream import LENIENT, JsonStream
from pretune.workloads.linear_layers import add_passes
from pretune.workloads.model_families import Config, identify, language_model
from pretune.workloads.model_folder import fields_beside
from pretune.workloads.quantization import not_quantized
from pretune.workloads.source import Source
from pretune.workloads.spellings import canonical_word
from pretune.workloads.tally import Tally, Unreadable

TITLE = "a Hugging Face config.json"
FILE_NAME = "config.json"

_DEFAULT_TOKENS = 2048
_SIGNS = re.compile(r'"(model_type|architectures|_class_name|transformers_version|peft_type|quant_algo)"\s*:')


def recognises(source: Source) -> bool:
    return "".join(source.first_lines[:1]).startswith("{") and bool(_SIGNS.search(source.preview))


def read(source: Source, tally: Tally) -> None:
    beside = fields_beside(source.path.parent, tally) if source.path and source.path.name == FILE_NAME else {}
    for _, config in JsonStream(source.text, tally, LENIENT).values():
        try:
            if not isinstance(config, dict):
                raise BadInput(f"expected a model's configuration, got {reprlib.repr(config)}")
            _add(config | beside, tally)
        except Unreadable:
            raise
        except BadInput as error:
            raise Unreadable(f"{tally.label}: {error}") from error


def _add(config: Config, tally: Tally) -> None:
    model, (_, text) = identify(config, tally), language_model(config)
    layers = not_quantized(list(model.layers()), [*config.items(), *text.items()], tally)
    length = min(_DEFAULT_TOKENS, model.longest(), whole("max_seq_length", config.get("max_seq_length") or 2**30))
    if not (tally.option("tokens") or tally.option("seq_len")):
        tally.note(f"assumed sequences of {length:,} tokens (--tokens or --seq-len sets it)")
    tally.note("left out attention itself, which runs in fused kernels")
    written = next((part[name] for part in (config, text) for name in ("dtype", "torch_dtype") if part.get(name)), None)
    add_passes(tally, layers, _dtype(written, tally, model.pools()), 1, length)


def _dtype(written: Any, tally: Tally, pools: bool) -> str:
    if not (dtype := tally.option("dtype")):
        dtype = canonical_word("dtype", str(written or "f32"))
        if dtype == "f32" and tally.option("engine") == "vllm":
            dtype, written = "f16" if pools else "bf16", None  # vLLM runs no model in f32 unless it is told to
        if not written:
            tally.note(f"assumed that the model runs in {dtype} (--dtype sets it)")
    return tally.math_dtype(choice("dtype", dtype, FLOATS), "gemm")
