"""Which model a Hugging Face configuration describes. Only known classes are read: a `model_type` is often borrowed."""

import re
from typing import Any, NamedTuple

from pretune.schema.errors import BadInput
from pretune.workloads.architectures import Architecture, Decoder, Encoder
from pretune.workloads.spellings import normalized
from pretune.workloads.tally import Tally

Config = dict[str, Any]

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_HEADS = ("num_key_value_heads", "head_dim")
_CLASS = re.compile(
    r"(\w*?)(?:Text)?((?:LMHead)?Model|For(?:CausalLM|ConditionalGeneration|MaskedLM|PreTraining|QuestionAnswering"
    r"|(?:Sequence|Token|Image)Classification|MultipleChoice|NextSentencePrediction|(?:Process)?RewardModel))"
)
_DRAFT_FIELD = re.compile(r"draft_|eagle_?config|medusa|dflash|speculator|target_hidden_size")
_ADVICE = "record the program with `pretune run --record`, or use pretune.torch.problems()"


class Family(NamedTuple):
    architecture: type[Architecture]
    defaults: Config  # transformers' own, for each field that the family's code reads. Any other field is ignored
    fixed: Config  # what that code does, whatever the configuration says


def _decoder(*sizes: int | None, longest: int, fixed: Config | None = None, **more: Any) -> Family:
    """`sizes` are those of _SIZES, then of _HEADS. None follows from the others."""
    defaults = dict(zip(_SIZES + _HEADS, sizes, strict=True)) | {"max_position_embeddings": longest}
    return Family(Decoder, defaults | {"layer_types": None} | more, fixed or {})


def _encoder(**fixed: Any) -> Family:
    more = {"position_embedding_type": "absolute", "pad_token_id": 1, "add_cross_attention": False}
    return Family(Encoder, dict.fromkeys(_SIZES) | {"max_position_embeddings": 512} | more, fixed)


def _hybrid(*sizes: int | None, **more: Any) -> Family:
    """Qwen's models that mix linear and full attention."""
    more |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
    more |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "full_attention_interval": 4}
    fixed = {"attn_output_gate": True} | more.pop("fixed", {})
    return _decoder(*sizes, 256, longest=32768, fixed=fixed, **_BIAS, **more)


_BIAS: Config = {"attention_bias": False}
_SPARSE: Config = {"decoder_sparse_step": 1, "mlp_only_layers": None}
_SHARED = "shared_expert_intermediate_size"
_QKV_BIAS = {"qkv_bias": True}
_LLAMA4: Config = {"intermediate_size_mlp": 16384, "interleave_moe_layer_step": 1, "moe_layers": None}
_QWEN2_MOE: Config = _SPARSE | _QKV_BIAS | {"num_experts": 60, _SHARED: 5632}
_QWEN3_NEXT: Config = _SPARSE | {"num_experts": 512, _SHARED: 512, "fixed": {"joined_in_proj": True}}
_MISTRAL = _decoder(32000, 4096, 14336, 32, 32, 8, None, longest=131072)
_QWEN2_VL = _decoder(152064, 8192, 29568, 80, 64, 8, None, longest=32768, fixed=_QKV_BIAS | {"head_dim": None})
FAMILIES: dict[str, Family] = {  # by model_type, less any "_text"
    "llama": _decoder(32000, 4096, 11008, 32, 32, None, None, longest=2048, mlp_bias=False, **_BIAS),
    "llama4": _decoder(202048, 5120, 8192, 48, 40, 8, 128, longest=131072, num_experts=16, **_BIAS, **_LLAMA4),
    **dict.fromkeys(("mistral", "ministral"), _MISTRAL),
    "ministral3": _decoder(131072, 4096, 14336, 34, 32, 8, 128, longest=262144),
    "mixtral": _MISTRAL._replace(defaults=_MISTRAL.defaults | {"num_experts": 8}),
    "qwen2": _decoder(151936, 4096, 22016, 32, 32, 32, None, longest=32768, fixed=_QKV_BIAS),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), _QWEN2_VL),
    "qwen2_moe": _decoder(151936, 2048, 5632, 24, 16, 16, None, longest=32768, **_QWEN2_MOE),
    "qwen3": _decoder(151936, 4096, 22016, 32, 32, 32, 128, longest=32768, **_BIAS),
    "qwen3_vl": _decoder(151936, 4096, 22016, 32, 32, 32, 128, longest=128000, **_BIAS),
    "qwen3_moe": _decoder(151936, 2048, 6144, 24, 32, 4, None, longest=32768, num_experts=128, **_BIAS, **_SPARSE),
    "qwen3_vl_moe": _decoder(151936, 2048, 5632, 24, 16, 16, None, longest=128000, num_experts=60, **_BIAS, **_SPARSE),
    "qwen3_next": _hybrid(151936, 2048, 5632, 48, 16, 2, **_QWEN3_NEXT),
    "qwen3_5": _hybrid(248320, 4096, 12288, 32, 16, 4),
    "qwen3_5_moe": _hybrid(248320, 2048, None, 40, 16, 2, num_experts=256, shared_expert_intermediate_size=512),
    "gemma": _decoder(256000, 3072, 24576, 28, 16, 16, 256, longest=8192, **_BIAS),
    "gemma2": _decoder(256000, 2304, 9216, 26, 8, 4, 256, longest=8192, **_BIAS),
    "gemma3": _decoder(262208, 2304, 9216, 26, 8, 4, 256, longest=131072, **_BIAS),
    "bert": _encoder(),
    **dict.fromkeys(("roberta", "xlm-roberta"), _encoder(is_roberta=True)),
}
_JINA_BERT = _encoder(gated_mlp=True)
_OUTER_DEFAULTS = {  # models that give their language model other defaults than its family's
    "voxtral": _decoder(131072, 3072, 8192, 30, 32, 8, 128, longest=131072).defaults,
    "glmasr": _decoder(59264, 2048, 6144, 28, 16, 4, None, longest=8192).defaults,
}


def language_model(config: Config) -> tuple[str, Config]:
    """The field that holds it, or "" if the configuration is its own, and its configuration."""
    keys = (key for key in ("text_config", "llm_config", "language_config") if isinstance(config.get(key), dict))
    return next(((key, config[key]) for key in keys), ("", config))


def identify(config: Config, tally: Tally) -> Architecture:
    """The model, with notes on what is left out of it. Raises BadInput for one whose layers may be other than ours."""
    key, text = language_model(config)
    kind = _kind(text) or _kind(config)
    named = f"{(*_classes(config), '')[0]} (model_type {config.get('model_type', 'missing')})".lstrip()[:200]
    if "peft_type" in config:
        base = str(config.get("base_model_name_or_path"))[:200]
        raise BadInput(f"this is a PEFT adapter, such as a LoRA. Give its base model ({base}), or {_ADVICE}")
    if draft := next((name for name in (*config, *text) if _DRAFT_FIELD.search(name)), None):
        raise BadInput(f"{named} has {draft[:50]}: drafts for speculative decoding are not read; {_ADVICE}")
    if text.get("per_layer_config"):
        raise BadInput(f"{named} has a per_layer_config: layers that differ from each other are not read; {_ADVICE}")
    if not (kind or key or _classes(config)):
        raise BadInput("it has no model_type and no architectures; give a model's config.json, or its folder")
    if not (family := FAMILIES.get(kind)):
        part = f", whose {key} is a {kind}" if key else ""
        raise BadInput(f"unknown architecture {named}{part}; {_ADVICE}. The known types are {', '.join(FAMILIES)}")
    if key and family.architecture is not Decoder:
        raise BadInput(f"unknown architecture {named}, of which the {kind} in {key} is only a part; {_ADVICE}")
    # Under text_config, transformers builds the model from its model_type. Elsewhere its own class counts.
    owner = config if key == "text_config" else text
    classes = _classes(owner)
    if classes and all(name.startswith("JinaBert") for name in classes) and "glu" in str(text.get("feed_forward_type")):
        family, classes = _JINA_BERT, [name.removeprefix("Jina") for name in classes]
    elif any(_code(part) for part in (config, text)):
        tally.note(f"the model brings its own code (auto_map), which may run other layers than {kind}'s, given here")
    heads = [_head(name, _kind(owner) or kind, tally) for name in classes]
    head = "Model" if config.get("is_pooled") else heads[0] if owner.get("architectures") else ""
    if key:
        tally.note(f"read only the language model of {named}, in {key}{', with no head' * (head == 'Model')}")
    _note_other_parts(config, text, tally)
    given = text | {"num_experts": text["num_local_experts"]} if "num_local_experts" in text else text
    fields = {name: given.get(name, default) for name, default in _defaults(family, config, tally).items()}
    labels = {name: part[name] for part in (text, owner) for name in ("id2label", "num_labels") if name in part}
    head_dtype = config.get("head_dtype") or text.get("head_dtype")
    return family.architecture(fields | labels | {"head_dtype": head_dtype} | family.fixed, head, tally)


def _kind(config: Config) -> str:
    return str(config.get("model_type") or "")[:100].removesuffix("_text")


def _classes(config: Config) -> list[str]:
    named = config.get("architectures") or config.get("_class_name") or []
    return [str(name)[:100] for name in (named[:1] if isinstance(named, list) else [named])] + _code(config)


def _code(config: Config) -> list[str]:
    """The classes that come with the model as its own code."""
    mapped = config["auto_map"] if isinstance(config.get("auto_map"), dict) else {}
    return [str(path).rpartition(".")[2][:100] for auto, path in mapped.items() if auto.startswith("AutoModel")]


def _head(name: str, kind: str, tally: Tally) -> str:
    """The end of a class's name, such as ForCausalLM. Where `kind` is a family, the class must be a known family's."""
    parts = _CLASS.fullmatch(name)
    if parts and (kind not in FAMILIES or normalized(parts[1]) in ("", normalized(kind))):
        return parts[2]
    if not parts or normalized(parts[1]) not in map(normalized, FAMILIES):
        raise BadInput(f"unknown architecture {name}, which may have other layers than {kind}; {_ADVICE}")
    tally.note(f"took {name} for its model_type, {kind}, as transformers' Auto classes do; vLLM goes by the class")
    return parts[2]


def _defaults(family: Family, config: Config, tally: Tally) -> Config:
    """A nested configuration is saved without the sizes that are at their defaults, and a whole one in full."""
    key, text = language_model(config)
    if not key:
        return family.defaults | dict.fromkeys(_SIZES)
    defaults = family.defaults | _OUTER_DEFAULTS.get(_kind(config), {})
    if absent := {name: defaults[name] for name in _SIZES if name not in text and defaults[name]}:
        if "num_hidden_layers" in config and any(config.get(name, size) != size for name, size in absent.items()):
            raise BadInput(f"{key} lacks {', '.join(absent)}, and the sizes outside it are not its defaults; {_ADVICE}")
        tally.note(f"took transformers' defaults for what {key} leaves out: {', '.join(absent)}")
    return defaults


def _note_other_parts(config: Config, text: Config, tally: Tally) -> None:
    for name, part in config.items():
        if name in ("vision_config", "audio_config") and part:
            tally.note(f"left out the {name.removesuffix('_config')} encoder and its projector")
        elif isinstance(part, dict) and part is not text and {"model_type", "hidden_size"} & part.keys():
            tally.note(f"left out the part of the model in {name[:50]}")
    if text.get("num_nextn_predict_layers") or text.get("mtp_num_hidden_layers"):
        tally.note("left out the layers of multi-token prediction, which run only in speculative decoding")
