"""A Hugging Face model's config.json, as the GEMMs of its linear layers."""

import re
import reprlib
from typing import Any

from pretune.schema.dtypes import FLOATS
from pretune.schema.errors import BadInput
from pretune.schema.fields import choice, whole
from pretune.workloads.json_stream import LENIENT, JsonStream
from pretune.workloads.linear_layers import Linear, add_passes
from pretune.workloads.model_families import Config, identify, language_model
from pretune.workloads.model_folder import fields_beside
from pretune.workloads.source import Source
from pretune.workloads.spellings import canonical_word
from pretune.workloads.tally import Tally, Unreadable

TITLE = "a Hugging Face config.json"
FILE_NAME = "config.json"

_DEFAULT_TOKENS = 2048
_SIGNS = re.compile(r'"(model_type|architectures|_class_name|transformers_version|peft_type)"\s*:')
_QUANTIZATION = re.compile(r"quantization$|(quant[a-z]*|compression)_config$|.*quant.*\.json")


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
    layers = _not_quantized(list(model.layers()), [*config.items(), *text.items()], tally)
    length = min(_DEFAULT_TOKENS, model.longest(), whole("max_seq_length", config.get("max_seq_length") or 2**30))
    if not (tally.option("tokens") or tally.option("seq_len")):
        tally.note(f"assumed sequences of {length:,} tokens (--tokens or --seq-len sets it)")
    tally.note("left out attention itself, which runs in fused kernels")
    written = next((part[name] for part in (config, text) for name in ("dtype", "torch_dtype") if part.get(name)), None)
    add_passes(tally, layers, _dtype(written, tally, model.pools()), 1, length)


def _not_quantized(layers: list[Linear], fields: list[tuple[str, Any]], tally: Tally) -> list[Linear]:
    """The layers that stay plain GEMMs. Quantized ones run in their method's own kernels."""
    for place, declared in fields:
        if not (declared and _QUANTIZATION.match(place)):
            continue
        settings = declared if isinstance(declared, dict) else {"quant_method": declared}
        settings = settings["quantization"] if isinstance(settings.get("quantization"), dict) else settings  # ModelOpt
        method = settings.get("quant_method") or settings.get("quant_algo") or place
        weights = (settings.get(name) for name in ("quant_algo", "config_groups", "sparsity_config"))
        if {"kv_cache_quant_algo", "kv_cache_scheme"} & settings.keys() and not any(weights):
            continue  # only the KV cache is quantized
        if tally.option("dtype"):
            tally.note(f"took a model quantized with {reprlib.repr(method)} as not quantized, since --dtype is given")
            continue
        spared = not (place == "quantization" or _quantizes_head(settings))  # MLX's field; it spares nothing
        if names := ", ".join(dict.fromkeys(layer.name for layer in layers if layer.quantized or not spared)):
            tally.note(f"left out layers quantized with {reprlib.repr(method)}: {names} (--dtype takes them as plain)")
        layers = [layer for layer in layers if spared and not layer.quantized]
    return layers


def _quantizes_head(settings: Config) -> bool:
    """Most methods spare the head, unless a field says so or their list of exceptions lacks it."""
    exceptions = [settings[name] for name in ("ignore", "exclude", "exclude_modules") if settings.get(name) is not None]
    listed = re.search("lm_head|score", str(exceptions))
    return bool(settings.get("lm_head") or settings.get("head_bits", 16) != 16 or (exceptions and not listed))


def _dtype(written: Any, tally: Tally, pools: bool) -> str:
    if not (dtype := tally.option("dtype")):
        dtype = canonical_word("dtype", str(written or "f32"))
        if dtype == "f32" and tally.option("engine") == "vllm":
            dtype, written = "f16" if pools else "bf16", None  # vLLM runs no model in f32 unless it is told to
        if not written:
            tally.note(f"assumed that the model runs in {dtype} (--dtype sets it)")
    return tally.math_dtype(choice("dtype", dtype, FLOATS), "gemm")
