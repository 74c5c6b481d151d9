"""The linear layers of a transformer, from the fields of its Hugging Face configuration."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from pretune.schema import fields
from pretune.schema.dtypes import FLOATS
from pretune.schema.errors import BadInput, ProblemError
from pretune.schema.tensor import round_up
from pretune.workloads.linear_layers import Linear
from pretune.workloads.spellings import word
from pretune.workloads.tally import Tally

ENGINES = ("transformers", "vllm")
MAX_LAYERS = 10_000
_VLLM_VOCABULARY_MULTIPLE = 64


class Architecture:
    """One GPU's part of a model. vLLM joins layers that share an input, and splits them as Megatron does."""

    def __init__(self, config: Mapping[str, Any], tally: Tally) -> None:
        self.config, self.tally = config, tally
        self.vllm = tally.option("engine") == "vllm"
        self.gpus: int = tally.option("tensor_parallel", 1)
        if self.gpus > 1 and not self.vllm:
            raise BadInput("--tensor-parallel splits a model as vLLM does, and needs --engine vllm")
        self.width = self.size("hidden_size")
        self.depth = fields.whole("num_hidden_layers", self.size("num_hidden_layers"), most=MAX_LAYERS)

    def layers(self, head: str) -> Iterator[Linear]:
        """`head` is how the model's class name ends, such as ForCausalLM, or "" if it names none."""
        raise NotImplementedError

    def pools(self, head: str) -> bool:
        """Whether vLLM takes it for a model that embeds or classifies, rather than one that generates."""
        return True

    def size(self, name: str, default: int | None = None) -> int:
        value = default if self.config.get(name) is None else self.config[name]
        if value is None:
            raise ProblemError(name, "missing")
        return fields.whole(name, value)

    def flag(self, name: str) -> bool:
        return fields.flag(name, self.config.get(name) or False)

    def listed(self, name: str) -> list[Any] | None:
        if not isinstance(value := self.config.get(name), list | None):
            raise ProblemError(name, "expected a list")
        return value

    def part(self, name: str, size: int | None = None) -> int:
        size = size or self.size(name)
        if size % self.gpus:
            raise BadInput(f"--tensor-parallel {self.gpus} does not divide {name}, which is {size}")
        return size // self.gpus

    def side_by_side(self, joined: str, sizes: dict[str, int], bias: bool, count: int) -> Iterator[Linear]:
        for name, n in ({joined: sum(sizes.values())} if self.vllm else sizes).items():
            yield Linear(name, self.width, n, bias, count)

    def summed(self, name: str, k: int, bias: bool, count: int) -> Iterator[Linear]:
        """The GPUs' results are added up, so only the first adds the bias."""
        yield Linear(name, k, self.width, bias, count, share=1 / self.gpus if bias else 1)
        if bias and self.gpus > 1:
            yield Linear(name, k, self.width, False, count, share=1 - 1 / self.gpus)

    def labels(self) -> int:
        names = self.config.get("id2label")
        return self.size("num_labels", len(names) if isinstance(names, dict) else 2)

    def head_dtype(self, default: str) -> str | None:
        """The type in which vLLM computes the head, or None for the model's."""
        written = self.config.get("head_dtype") or default
        if not self.vllm or written == "model":
            return None
        return fields.choice("head_dtype", word("dtype", str(written)), FLOATS)

    def classifying(self, name: str, n: int, bias: bool, rows: str) -> Linear:
        return Linear(name, self.width, n, bias, rows=rows, dtype=self.head_dtype("f32"))


class Decoder(Architecture):
    """Llama, and the families that differ from it in sizes, biases and experts."""

    def layers(self, head: str) -> Iterator[Linear]:
        recurrent, sparse = self._recurrent_layers(), self._sparse_layers()
        yield from self._attention(self.depth - recurrent)
        if recurrent:
            yield from self._linear_attention(recurrent)
        if sparse < self.depth:
            dense = "intermediate_size_mlp" if "intermediate_size_mlp" in self.config else "intermediate_size"
            yield from self._mlp("", dense, self.depth - sparse)
        if sparse:
            yield from self._around_experts(sparse)
        if head in ("", "ForCausalLM", "ForConditionalGeneration"):
            vocabulary = round_up(self.size("vocab_size"), _VLLM_VOCABULARY_MULTIPLE if self.vllm else 1)
            own = self.part("the padded vocab_size", vocabulary)
            out_dtype = "f32" if self.head_dtype("model") == "f32" else None
            yield Linear("lm_head", self.width, own, quantized=False, out_dtype=out_dtype)
        elif head == "ForSequenceClassification":
            rows = "sequences" if self.vllm else "tokens"  # vLLM picks each one's last token first
            yield self.classifying("score", self.labels(), False, rows)._replace(quantized=False)
        elif head != "Model":
            self.tally.note(f"left out the head of a model {head}")

    def pools(self, head: str) -> bool:
        return head == "Model" or head.endswith("Classification")

    def _attention(self, count: int) -> Iterator[Linear]:
        heads = self.size("num_attention_heads")
        size, kv_heads = self.size("head_dim", self.width // heads), self.size("num_key_value_heads", heads)
        q = self.part("num_attention_heads") * size
        kv = size * (1 if self.gpus % kv_heads == 0 else self.part("num_key_value_heads", kv_heads))  # else repeated
        sizes = {"q_proj": q * (1 + self.flag("attn_output_gate")), "k_proj": kv, "v_proj": kv}
        yield from self.side_by_side("qkv_proj", sizes, self.flag("attention_bias") or self.flag("qkv_bias"), count)
        yield from self.summed("o_proj", q, self.flag("attention_bias"), count)

    def _linear_attention(self, count: int) -> Iterator[Linear]:
        heads = self.part("linear_num_value_heads")
        keys = self.part("linear_num_key_heads") * self.size("linear_key_head_dim")
        values = heads * self.size("linear_value_head_dim")
        for joined, sizes in (("qkvz", {"qkv": 2 * keys + values, "z": values}), ("ba", {"b": heads, "a": heads})):
            sizes = {joined: sum(sizes.values())} if self.flag("joined_in_proj") else sizes
            yield from self.side_by_side(f"in_proj_{joined}", {f"in_proj_{n}": sizes[n] for n in sizes}, False, count)
        yield from self.summed("out_proj", values, False, count)
        self.tally.note(f"left out the convolution and the recurrence of {count} linear attention layers")

    def _mlp(self, prefix: str, size: str, count: int) -> Iterator[Linear]:
        inner, bias = self.part(size), self.flag("mlp_bias")
        sizes = {f"{prefix}gate_proj": inner, f"{prefix}up_proj": inner}
        yield from self.side_by_side(f"{prefix}gate_up_proj", sizes, bias, count)
        yield from self.summed(f"{prefix}down_proj", inner, bias, count)

    def _around_experts(self, count: int) -> Iterator[Linear]:
        experts = self._experts()
        yield Linear("router", self.width, experts, calls=count, quantized=False)
        if self.config.get("shared_expert_intermediate_size"):
            yield from self._mlp("shared_expert.", "shared_expert_intermediate_size", count)
            yield Linear("shared_expert_gate", self.width, 1, calls=count, quantized=False)
        elif "intermediate_size_mlp" in self.config:
            yield from self._mlp("shared_expert.", "intermediate_size", count)
        self.tally.note(f"left out the {experts} experts of {count} layers, whose sizes depend on the routing")

    def _experts(self) -> int:
        return next((self.size(name) for name in ("num_local_experts", "num_experts") if self.config.get(name)), 0)

    def _sparse_layers(self) -> int:
        if not self._experts():
            return 0
        step = self.size("decoder_sparse_step", self.size("interleave_moe_layer_step", 1))
        named, dense = self.listed("moe_layers"), self.listed("mlp_only_layers") or ()
        sparse = range(step - 1, self.depth, step) if named is None else named
        return sum(layer in sparse and layer not in dense for layer in range(self.depth))

    def _recurrent_layers(self) -> int:
        if kinds := self.listed("layer_types"):
            return kinds[: self.depth].count("linear_attention")
        return self.depth - self.depth // self.size("full_attention_interval", 1)


class Encoder(Architecture):
    """BERT."""

    def layers(self, head: str) -> Iterator[Linear]:
        width, inner = self.width, self.part("intermediate_size")
        own = self.part("num_attention_heads") * (width // self.size("num_attention_heads"))
        yield Linear("attention", width, 3 * own if self.vllm else own, True, self.depth * (1 if self.vllm else 3))
        yield from self.summed("attention", own, True, self.depth)
        yield Linear("intermediate", width, inner, True, self.depth)
        yield from self.summed("output", inner, True, self.depth)
        yield from self._head(head or "Model")

    def _head(self, head: str) -> Iterator[Linear]:
        width = self.width
        pooler = self.classifying("pooler", width, True, "sequences" if self.vllm else "first tokens")
        words = [Linear("transform", width, width, True), Linear("decoder", width, self.size("vocab_size"), True)]
        heads = {
            "Model": [] if self.vllm else [pooler],
            "ForMaskedLM": [] if self.vllm and self.flag("vllm_only_embeds") else words,
            "ForSequenceClassification": [pooler, self.classifying("classifier", self.labels(), True, "sequences")],
            "ForTokenClassification": [self.classifying("classifier", self.labels(), True, "tokens")],
        }
        if not self.vllm:
            heads["ForPreTraining"] = [pooler, *words, Linear("seq_relationship", width, 2, True, rows="sequences")]
            heads["ForQuestionAnswering"] = [Linear("qa_outputs", width, self.labels(), True)]
        if head not in heads:
            self.tally.note(f"left out the head of a model {head}")
        yield from heads.get(head, ())


class ModelFamily(NamedTuple):
    architecture: type[Architecture]
    defaults: Mapping[str, Any] = {}
    fixed: Mapping[str, Any] = {}  # what the family's code does, whatever its configuration says
    nested_defaults: Mapping[str, int] = {}  # a text_config may leave out even these


def _sizes(*values: int) -> dict[str, int]:
    names = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    return dict(zip(names, values, strict=True))


_NO_BIAS = {"attention_bias": False, "mlp_bias": False}
_MISTRAL = ModelFamily(Decoder, {"num_key_value_heads": 8}, _NO_BIAS, _sizes(32000, 4096, 14336, 32, 32))
_QWEN2 = ModelFamily(Decoder, fixed=_NO_BIAS | {"qkv_bias": True})
_QWEN3 = ModelFamily(Decoder, {"head_dim": 128})
_HYBRID = ModelFamily(Decoder, {"head_dim": 256, "full_attention_interval": 4}, {"attn_output_gate": True})
_GEMMA = ModelFamily(Decoder, {"head_dim": 256, "num_key_value_heads": 4})
FAMILIES: dict[str, ModelFamily] = {  # by model_type, less any "_text"
    "llama": ModelFamily(Decoder, nested_defaults=_sizes(32000, 4096, 11008, 32, 32)),
    "llama4": ModelFamily(Decoder, {"head_dim": 128, "intermediate_size_mlp": 16384, "num_local_experts": 16}),
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "ministral3": ModelFamily(Decoder, {"head_dim": 128, "num_key_value_heads": 8}, _NO_BIAS),
    "mixtral": ModelFamily(Decoder, {"num_key_value_heads": 8, "num_local_experts": 8}, _NO_BIAS),
    "qwen2": _QWEN2,
    "qwen2_vl": _QWEN2,
    "qwen2_5_vl": _QWEN2,
    "qwen2_moe": ModelFamily(
        Decoder, {"qkv_bias": True, "num_experts": 60, "shared_expert_intermediate_size": 5632}, _NO_BIAS
    ),
    "qwen3": _QWEN3,
    "qwen3_vl": _QWEN3,
    "qwen3_moe": ModelFamily(Decoder, {"num_key_value_heads": 4, "num_experts": 128}),
    "qwen3_vl_moe": ModelFamily(Decoder, {"num_experts": 60}),
    "qwen3_next": _HYBRID._replace(fixed={**_HYBRID.fixed, "joined_in_proj": True}),
    "qwen3_5": _HYBRID,
    "qwen3_5_moe": _HYBRID,
    "gemma": ModelFamily(Decoder, {"head_dim": 256, "num_key_value_heads": 16}),
    "gemma2": _GEMMA._replace(nested_defaults=_sizes(256000, 2304, 9216, 26, 8)),
    "gemma3": _GEMMA._replace(nested_defaults=_sizes(262208, 2304, 9216, 26, 8)),
    "bert": ModelFamily(Encoder),
    **dict.fromkeys(("roberta", "xlm-roberta"), ModelFamily(Encoder, fixed={"vllm_only_embeds": True})),
}
