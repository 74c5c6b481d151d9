"""The linear layers of a transformer, from the fields of its Hugging Face configuration."""

from collections.abc import Iterator, Mapping
from typing import Any

from pretune.schema import fields
from pretune.schema.dtypes import FLOATS
from pretune.schema.errors import BadInput, ProblemError
from pretune.schema.tensor import round_up
from pretune.workloads.linear_layers import Linear
from pretune.workloads.spellings import canonical_word
from pretune.workloads.tally import Tally

ENGINES = ("transformers", "vllm")
MAX_LAYERS = 10_000
_VLLM_VOCABULARY_MULTIPLE = 64
_LINEAR = "linear_attention"
_LAYER_TYPES = ("full_attention", "sliding_attention", "chunked_attention", "attention", _LINEAR)


class Architecture:
    """One GPU's part of a model. vLLM splits layers over GPUs as Megatron does."""

    def __init__(self, config: Mapping[str, Any], head: str, tally: Tally) -> None:
        """`head` is how the name of the model's class ends, such as ForCausalLM, or "" if it names none."""
        self.config, self.head, self.tally = config, head, tally
        self.vllm = tally.option("engine") == "vllm"
        self.gpus: int = tally.option("tensor_parallel", 1)
        if self.gpus > 1 and not self.vllm:
            raise BadInput("--tensor-parallel splits a model as vLLM does, and needs --engine vllm")
        if self.vllm and tally.option("training"):
            raise BadInput("--training needs --engine transformers: vLLM has no backward pass")
        self.width = self.size("hidden_size")
        self.depth = fields.whole("num_hidden_layers", self.size("num_hidden_layers"), most=MAX_LAYERS)
        if (length := tally.option("seq_len") if not tally.option("tokens") else None) and length > self.longest():
            self.too_long(f"--seq-len {length} is more than the model's {self.longest():,} positions")

    def layers(self) -> Iterator[Linear]:
        raise NotImplementedError

    def longest(self) -> int:
        """The most tokens in a sequence."""
        return self.size("max_position_embeddings", fields.MAX_SIZE)

    def too_long(self, reason: str) -> None:
        self.tally.note(f"{reason}, unless they are scaled")

    def pools(self) -> bool:
        """Whether vLLM takes it for a model that embeds or classifies, rather than one that generates."""
        return True

    def size(self, name: str, default: int | None = None) -> int:
        value = default if self.config.get(name) is None else self.config[name]
        if value is None:
            raise ProblemError(name, "missing")
        return fields.whole(name, value)

    def flag(self, name: str) -> bool:
        return fields.flag(name, self.config.get(name) or False)

    def list_field(self, name: str) -> list[Any] | None:
        if not isinstance(value := self.config.get(name), list | None):
            raise ProblemError(name, "expected a list")
        return value

    def per_gpu(self, name: str, size: int | None = None) -> int:
        size = size or self.size(name)
        if size % self.gpus:
            raise BadInput(f"--tensor-parallel {self.gpus} does not divide {name}, which is {size}")
        return size // self.gpus

    def column_parallel(self, joined: str, sizes: dict[str, int], bias: bool, count: int) -> Iterator[Linear]:
        """Layers that share an input, which vLLM runs as the one layer `joined`."""
        for name, n in ({joined: sum(sizes.values())} if self.vllm else sizes).items():
            yield Linear(name, self.width, n, bias, count)

    def row_parallel(self, name: str, k: int, bias: bool, count: int) -> Iterator[Linear]:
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
        return fields.choice("head_dtype", canonical_word("dtype", str(written)), FLOATS)

    def classifier(self, name: str, n: int, bias: bool, rows: str) -> Linear:
        return Linear(name, self.width, n, bias, rows=rows, dtype=self.head_dtype("f32"))


class Decoder(Architecture):
    """Llama, and the families that differ from it in sizes, biases and experts."""

    def layers(self) -> Iterator[Linear]:
        recurrent, sparse = self._recurrent_layers(), self._sparse_layers()
        yield from self._attention(self.depth - recurrent)
        if recurrent:
            yield from self._linear_attention(recurrent)
        if sparse < self.depth:
            dense = "intermediate_size_mlp" if "intermediate_size_mlp" in self.config else "intermediate_size"
            yield from self._mlp("", dense, self.depth - sparse)
        if sparse:
            yield from self._around_experts(sparse)
        if self.head in ("", "ForCausalLM", "ForConditionalGeneration"):
            vocabulary = round_up(self.size("vocab_size"), _VLLM_VOCABULARY_MULTIPLE if self.vllm else 1)
            own = self.per_gpu("the padded vocab_size", vocabulary)
            out_dtype = "f32" if self.head_dtype("model") == "f32" else None
            yield Linear("lm_head", self.width, own, quantized=False, out_dtype=out_dtype)
        elif self.head == "ForSequenceClassification":
            rows = "sequences" if self.vllm else "tokens"  # vLLM picks each one's last token first
            yield self.classifier("score", self.labels(), False, rows)._replace(quantized=False)
        elif self.head != "Model":
            self.tally.note(f"left out the head of a model {self.head}")
        if self.depth == 1:
            self.tally.note("a model of one layer may be an EAGLE draft, whose layer fc is left out")

    def pools(self) -> bool:
        return self.head == "Model" or self.head.endswith("Classification")

    def _attention(self, count: int) -> Iterator[Linear]:
        heads = self.size("num_attention_heads")
        size, kv_heads = self.size("head_dim", self.width // heads), self.size("num_key_value_heads", heads)
        q = self.per_gpu("num_attention_heads") * size
        kv = size * (1 if self.gpus % kv_heads == 0 else self.per_gpu("num_key_value_heads", kv_heads))  # else repeated
        sizes = {"q_proj": q * (1 + self.flag("attn_output_gate")), "k_proj": kv, "v_proj": kv}
        yield from self.column_parallel("qkv_proj", sizes, self.flag("attention_bias") or self.flag("qkv_bias"), count)
        yield from self.row_parallel("o_proj", q, self.flag("attention_bias"), count)

    def _linear_attention(self, count: int) -> Iterator[Linear]:
        heads = self.per_gpu("linear_num_value_heads")
        keys = self.per_gpu("linear_num_key_heads") * self.size("linear_key_head_dim")
        values = heads * self.size("linear_value_head_dim")
        for joined, sizes in (("qkvz", {"qkv": 2 * keys + values, "z": values}), ("ba", {"b": heads, "a": heads})):
            sizes = {joined: sum(sizes.values())} if self.flag("joined_in_proj") else sizes
            yield from self.column_parallel(
                f"in_proj_{joined}", {f"in_proj_{n}": sizes[n] for n in sizes}, False, count
            )
        yield from self.row_parallel("out_proj", values, False, count)
        self.tally.note(f"left out the convolution and the recurrence of {count} linear attention layers")

    def _mlp(self, prefix: str, size: str, count: int) -> Iterator[Linear]:
        inner, bias = self.per_gpu(size), self.flag("mlp_bias")
        sizes = {f"{prefix}gate_proj": inner, f"{prefix}up_proj": inner}
        yield from self.column_parallel(f"{prefix}gate_up_proj", sizes, bias, count)
        yield from self.row_parallel(f"{prefix}down_proj", inner, bias, count)

    def _around_experts(self, count: int) -> Iterator[Linear]:
        experts = self.size("num_experts")
        yield Linear("router", self.width, experts, calls=count, quantized=False)
        if self.config.get("shared_expert_intermediate_size"):
            yield from self._mlp("shared_expert.", "shared_expert_intermediate_size", count)
            yield Linear("shared_expert_gate", self.width, 1, calls=count, quantized=False)
        elif "intermediate_size_mlp" in self.config:
            yield from self._mlp("shared_expert.", "intermediate_size", count)
        self.tally.note(f"left out the {experts} experts of {count} layers, whose sizes depend on the routing")

    def _sparse_layers(self) -> int:
        if not self.config.get("num_experts"):
            return 0
        step = self.size("decoder_sparse_step", self.size("interleave_moe_layer_step", 1))
        named, dense = self.list_field("moe_layers"), self.list_field("mlp_only_layers") or ()
        sparse = range(step - 1, self.depth, step) if named is None else named
        return sum(layer in sparse and layer not in dense for layer in range(self.depth))

    def _recurrent_layers(self) -> int:
        if kinds := self.list_field("layer_types"):
            return [fields.choice("layer_types", kind, _LAYER_TYPES) for kind in kinds[: self.depth]].count(_LINEAR)
        return self.depth - self.depth // self.size("full_attention_interval", 1)


class Encoder(Architecture):
    """BERT."""

    def layers(self) -> Iterator[Linear]:
        width, inner = self.width, self.per_gpu("intermediate_size")
        own = self.per_gpu("num_attention_heads") * (width // self.size("num_attention_heads"))
        yield Linear("attention", width, 3 * own if self.vllm else own, True, self.depth * (1 if self.vllm else 3))
        yield from self.row_parallel("attention", own, True, self.depth)
        gated = self.flag("gated_mlp")
        yield Linear("intermediate", width, inner * (1 + gated), not gated, self.depth)
        yield from self.row_parallel("output", inner, True, self.depth)
        yield from self._head(self.head or "Model")
        if self.flag("add_cross_attention"):
            self.tally.note("left out the layers of cross-attention, whose sizes depend on the encoder")
        tokens = max(self.tally.option("tokens") or [0])
        if tokens > self.longest() and tokens > (batch := self.tally.option("batch", 1)) * self.longest():
            held = f"--batch {batch} sequences of the model's {self.longest():,} positions"
            self.tally.note(f"--tokens is more than {held} hold; layers that run once a sequence need the real --batch")

    def longest(self) -> int:
        """RoBERTa numbers its positions from one past the padding token's."""
        padding = fields.whole("pad_token_id", self.config["pad_token_id"] or 0, least=0)
        return max(1, super().longest() - (padding + 1) * self.flag("is_roberta"))

    def too_long(self, reason: str) -> None:
        if self.config["position_embedding_type"] not in ("alibi", "rotary"):  # a table has a row for each position
            raise BadInput(reason)
        super().too_long(reason)

    def _head(self, head: str) -> Iterator[Linear]:
        width = self.width
        pooler = self.classifier("pooler", width, True, "sequences" if self.vllm else "first tokens")
        words = [Linear("transform", width, width, True), Linear("decoder", width, self.size("vocab_size"), True)]
        heads = {
            "Model": [] if self.vllm else [pooler],
            "ForMaskedLM": [] if self.vllm and self.flag("is_roberta") else words,
            "ForSequenceClassification": [pooler, self.classifier("classifier", self.labels(), True, "sequences")],
            "ForTokenClassification": [self.classifier("classifier", self.labels(), True, "tokens")],
        }
        if not self.vllm:
            heads["ForPreTraining"] = [pooler, *words, Linear("seq_relationship", width, 2, True, rows="sequences")]
            heads["ForQuestionAnswering"] = [Linear("qa_outputs", width, self.labels(), True)]
        if head not in heads:
            self.tally.note(f"left out the head of a model {head}")
        yield from heads.get(head, ())
