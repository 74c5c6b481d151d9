"""Which layers of a quantized model stay plain GEMMs. The others run in their method's own kernels."""

import re
import reprlib
from typing import Any

from pretune.workloads.linear_layers import Linear
from pretune.workloads.tally import Tally

_DECLARATION = re.compile(r"(^|_)quant(i[sz](e|ation))?(_|$)|^compression_config$|^load_in_\dbit$|quant.*\.json$")
_EXCEPTIONS = ("ignore", "ignored_layers", "exclude", "exclude_modules", "llm_int8_skip_modules")
_BODY = re.compile("attn|attention|mlp|feed_forward|_proj|layers")


def not_quantized(layers: list[Linear], fields: list[tuple[str, Any]], tally: Tally) -> list[Linear]:
    """`fields` are those of the configuration, and the files beside it by name."""
    for place, declared in fields:
        if not (declared and _DECLARATION.search(place)):
            continue
        named = {"quant_method": declared} if isinstance(declared, str) else {}
        settings: dict[str, Any] = declared if isinstance(declared, dict) else named
        settings = settings["quantization"] if isinstance(settings.get("quantization"), dict) else settings  # ModelOpt
        if _only_kv_cache(settings):
            continue
        method = reprlib.repr(settings.get("quant_method") or settings.get("quant_algo") or place)
        if tally.option("dtype"):
            tally.note(f"took a model quantized with {method} as not quantized, since --dtype is given")
            continue
        # Most methods spare the head, unless a field says otherwise or their exceptions lack it. MLX spares nothing.
        exceptions = [settings[name] for name in _EXCEPTIONS if settings.get(name) is not None]
        everything = place == "quantization" or settings.get("lm_head") or settings.get("head_bits", 16) != 16
        everything = everything or (exceptions and not re.search("lm_head|score", str(exceptions)))
        if names := ", ".join(dict.fromkeys(layer.name for layer in layers if layer.quantized or everything)):
            tally.note(f"left out layers quantized with {method}: {names} (--dtype takes them as plain)")
        if _BODY.search(str([*exceptions, settings.get("modules_to_not_convert"), settings.get("dynamic")])):
            tally.note("the quantization lists exceptions, so some of the layers left out may run as plain GEMMs")
        layers = [layer for layer in layers if not (everything or layer.quantized)]
    return layers


def _only_kv_cache(settings: dict[str, Any]) -> bool:
    """Only ModelOpt and compressed-tensors can quantize the KV cache and leave the weights."""
    weights = ("quant_algo", "config_groups", "sparsity_config", "quantized_layers")
    cache = settings.get("kv_cache_quant_algo") or isinstance(settings.get("kv_cache_scheme"), dict)
    return bool(cache) and not any(map(settings.get, weights))
