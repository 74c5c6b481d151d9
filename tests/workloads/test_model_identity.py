"""A configuration is read as its own model, with notes on what is left out, or is refused by name."""

import json

import pytest

from pretune.schema.errors import BadInput
from pretune.workloads import ReadOptions, read_workloads
from pretune.workloads.model_families import FAMILIES
from tests.support.programs import need_module
from tests.support.workloads import counts, noted, read

SIZES = {"hidden_size": 64, "intermediate_size": 176, "num_hidden_layers": 3, "num_attention_heads": 4}
SIZES |= {"vocab_size": 900, "dtype": "bfloat16"}
LLAMA = SIZES | {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_key_value_heads": 2}
BERT = SIZES | {"model_type": "bert", "architectures": ["BertModel"], "max_position_embeddings": 128}
ROBERTA = BERT | {"model_type": "xlm-roberta", "architectures": ["XLMRobertaModel"], "max_position_embeddings": 130}
LLAVA = {"model_type": "llava", "architectures": ["LlavaForConditionalGeneration"], "text_config": LLAMA}
BODY = ["q_proj, o_proj", "k_proj, v_proj", "gate_proj, up_proj", "down_proj"]


def model(config, **options):
    return read(json.dumps(config, indent=1), **options)


def folder(path, files, **options):
    for name, content in files.items():
        (path / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return read_workloads([str(path)], ReadOptions(**options))


def names(workload):
    return [item.name for item in workload.items]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4", "exclude_modules": ["lm_head"]}}),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}),
        ("quantize_config.json", {"bits": 4, "group_size": 64, "lm_head": False}),
        ("quant_config.json", {"w_bit": 4, "zero_point": True}),
        ("quanto_qmap.json", {"model.layers.0.mlp.up_proj": {"weights": "qint8"}}),
    ],
)
def test_quantization_beside_the_configuration(tmp_path, name, settings):
    workload = folder(tmp_path, {"config.json": LLAMA, name: settings})
    assert names(workload) == ["lm_head"] and "left out layers quantized with" in noted(workload)
    assert counts(folder(tmp_path, {}, dtype="bf16")) == counts(model(LLAMA))


@pytest.mark.parametrize(
    "config",
    [
        LLAMA | {"compression_config": {"quant_method": "compressed-tensors", "ignore": ["re:.*lm_head"]}},
        LLAMA | {"quantization_config": {"quant_method": "awq", "modules_to_not_convert": ["visual"]}},
        LLAMA | {"quantization_config": {"quant_method": "fp8", "kv_cache_scheme": "static"}},
        LLAMA | {"quantize": "gptq"},
        LLAMA | {"load_in_8bit": True},
        LLAVA | {"text_config": LLAMA | {"quantization_config": {"quant_method": "fp8"}}},
        LLAVA | {"quantization_config": {"load_in_4bit": True}, "text_config": LLAMA | {"quantization_config": None}},
        LLAVA | {"quantization_config": None, "text_config": LLAMA | {"quantization_config": {"bits": 4}}},
    ],
)
def test_quantization_inside_the_configuration(config):
    assert names(model(config)) == ["lm_head"]


@pytest.mark.parametrize(
    "declared",
    [
        {"quantization": {"bits": 4, "group_size": 32}},  # MLX
        {"quantization_config": {"quant_method": "gptq", "lm_head": True}},
        {"quantization_config": {"load_in_4bit": True, "llm_int8_skip_modules": ["vision_tower"]}},
        {"quantization_config": {"quant_method": "exl2", "head_bits": 6}},
        {"quantization_config": {"quant_method": "compressed-tensors", "ignore": []}},
    ],
)
def test_a_quantized_head_is_left_out_too(declared):
    with pytest.raises(BadInput, match=r"left out layers quantized with .*down_proj, lm_head"):
        model(LLAMA | declared)


def test_exceptions_to_the_quantization_are_noted():
    for spared, partly in ((["lm_head"], False), (["lm_head", "re:.*self_attn.*"], True)):
        workload = model(LLAMA | {"quantization_config": {"quant_method": "fp8", "ignored_layers": spared}})
        assert names(workload) == ["lm_head"] and ("lists exceptions" in noted(workload)) == partly


def test_a_quantized_kv_cache_changes_no_layer(tmp_path):
    beside = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    inside = {"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8}}
    assert names(folder(tmp_path, {"config.json": LLAMA, "hf_quant_config.json": beside})) == [*BODY, "lm_head"]
    assert names(model(LLAMA | {"quantization_config": inside})) == [*BODY, "lm_head"]


def test_a_damaged_file_of_quantization_is_named(tmp_path):
    with pytest.raises(BadInput, match=r"quantize_config.json, line 1: .*cut short"):
        folder(tmp_path, {"config.json": LLAMA, "quantize_config.json": '{"bits": '}, skip_bad=True)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (LLAMA | {"architectures": ["LlamaForCausalLMEagle3"]}, "unknown architecture LlamaForCausalLMEagle3"),
        (LLAMA | {"architectures": ["EagleLlamaForCausalLM"]}, "unknown architecture EagleLlamaForCausalLM"),
        (LLAMA | {"architectures": ["DFlashDraftModel"], "model_type": "qwen3"}, "architecture DFlashDraftModel"),
        (LLAMA | {"draft_vocab_size": 300}, "has draft_vocab_size: drafts"),
        (LLAMA | {"medusa_num_heads": 3}, "has medusa_num_heads: drafts"),
        ({"medusa_num_heads": 3, "transformers_version": "4.40.0"}, "has medusa_num_heads: drafts"),
        (LLAVA | {"architectures": ["Qwen3_5MTP"], "model_type": "qwen3_5_mtp"}, "unknown architecture Qwen3_5MTP"),
        (LLAMA | {"auto_map": {"AutoModel": "org/repo--code.LoopModel"}}, "unknown architecture LoopModel"),
        (BERT | {"architectures": ["NomicBertModel"]}, "unknown architecture NomicBertModel"),
        (BERT | {"architectures": ["JinaBertModel"]}, "unknown architecture JinaBertModel"),
        ({"model_type": "finder", "architectures": ["FinderModel"], "text_config": BERT}, "FinderModel .* only a part"),
        ({"model_type": "chat", "llm_config": LLAMA | {"architectures": ["InternLM2ForCausalLM"]}}, "InternLM2"),
        (LLAVA | {"text_config": {"model_type": "phi"}}, "LlavaForConditionalGeneration .* is a phi"),
        (LLAMA | {"per_layer_config": {"1": {"intermediate_size": 8}}}, "has a per_layer_config"),
        (LLAMA | {"layer_types": ["full_attention", "mamba", "mamba"]}, "field 'layer_types': .*mamba"),
        (LLAMA | LLAVA | {"text_config": {"model_type": "llama"}}, "the sizes outside it are not its defaults"),
        ({"quantization": {"quant_algo": "FP8"}}, "give a model's config.json, or its folder"),
        ({"peft_type": "LORA", "base_model_name_or_path": "org/base"}, r"PEFT adapter.*base model \(org/base\)"),
    ],
)
def test_another_architecture_is_refused_by_name(config, message):
    with pytest.raises(BadInput, match=message):
        model(config)


@pytest.mark.parametrize(
    ("changes", "note"),
    [
        ({"auto_map": {"AutoModel": "code.LlamaModel"}}, "brings its own code"),
        ({"architectures": ["MistralForCausalLM"]}, "took MistralForCausalLM for its model_type, llama"),
        ({"num_hidden_layers": 1}, "may be an EAGLE draft"),
        ({"num_nextn_predict_layers": 1}, "multi-token prediction"),
        ({"speech_config": {"model_type": "whisper"}}, "left out the part of the model in speech_config"),
    ],
)
def test_a_doubt_is_noted(changes, note):
    workload = model(LLAMA | changes)
    assert workload.problems == model(LLAMA).problems and note in noted(workload)


def test_what_changes_no_layer_is_not_noted():
    usual = {"architectures": ["LLaMAForCausalLM"], "auto_map": {"AutoTokenizer": ["code.Words", None]}}
    assert len(model(LLAMA | usual, tokens=(8,)).notes) == 1  # on attention itself


def test_jinas_bert_has_a_gated_mlp():
    jina = {"architectures": ["JinaBertForMaskedLM"], "auto_map": {"AutoModel": "org/code--bert.JinaBertModel"}}
    first, second = model(BERT | jina | {"feed_forward_type": "reglu"}).problems[1:3]
    assert [(each.n, each.k, each.epilogue) for each in (first, second)] == [(352, 64, "none"), (64, 176, "bias")]


def test_an_adapters_folder(tmp_path):
    with pytest.raises(BadInput, match=r"adapter_config\.json: this is a PEFT adapter"):
        folder(tmp_path, {"adapter_config.json": {"peft_type": "LORA", "r": 8}})
    assert "left out the layers that the adapter" in noted(folder(tmp_path, {"config.json": LLAMA}))


@pytest.mark.parametrize("key", ["text_config", "llm_config", "language_config"])
def test_a_nested_language_model(key):
    outer = "ChatForConditionalGeneration" if key == "text_config" else "ChatModel"
    workload = model({"model_type": "chat", "architectures": [outer], key: LLAMA})
    assert counts(workload) == counts(model(LLAMA)) and f"only the language model of {outer}" in noted(workload)


def test_the_labels_of_a_nested_model_are_the_outer_ones():
    outer = {"model_type": "gemma3", "architectures": ["Gemma3ForSequenceClassification"], "num_labels": 5}
    assert model(outer | {"text_config": SIZES}).problems[-1].n == 5


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_nested_model_has_transformers_defaults():
    known = need_module("transformers").CONFIG_MAPPING
    decoders = [
        kind for kind in known if "num_key_value_heads" in FAMILIES.get(kind.removesuffix("_text"), ({}, {}))[1]
    ]
    pairs = [("idefics3", kind) for kind in decoders if "text_config" not in known[kind].sub_configs]
    pairs += [("voxtral", "llama"), ("glmasr", "llama"), ("paligemma", "gemma2"), ("qwen2_audio", "qwen2")]
    assert len(pairs) > 20
    for outer, kind in pairs:
        full = json.loads(known[outer](text_config={"model_type": kind}).to_json_string(use_diff=False))
        workload = model({"model_type": outer, "text_config": {"model_type": kind}})
        assert counts(workload) == counts(model(full["text_config"])), (outer, kind)
        assert "took transformers' defaults" in noted(workload)
        longest = full["text_config"]["max_position_embeddings"]
        assert f"{longest:,} positions" in noted(model(full | {"text_config": {"model_type": kind}}, seq_len=10**6))


@pytest.mark.parametrize(
    ("config", "length"),
    [
        (BERT, 128),
        (ROBERTA, 128),
        (LLAVA | {"text_config": LLAMA | {"max_position_embeddings": 96}}, 96),
        (LLAMA, 2048),
    ],
)
def test_the_default_length_is_one_that_the_model_runs(config, length):
    assert model(config).problems[0].m == length


def test_sentence_transformers_cut_sequences_shorter(tmp_path):
    assert (
        folder(tmp_path, {"config.json": BERT, "sentence_bert_config.json": {"max_seq_length": 48}}).problems[0].m == 48
    )


@pytest.mark.parametrize("config", [BERT, ROBERTA])
@pytest.mark.parametrize("lengths", [129, (16, 129), (range(1, 130),)])
def test_a_length_past_a_table_of_positions_is_refused(config, lengths):
    assert model(config, seq_len=128).problems[0].m == 128
    with pytest.raises(BadInput, match="--seq-len 129 is more than the model's 128 positions"):
        model(config, seq_len=lengths)


def test_other_long_passes_are_noted():
    assert "more than the model's 2,048 positions" in noted(model(LLAMA, seq_len=(8, 4096)))
    assert "need the real --batch" in noted(model(BERT, tokens=(512,), batch=2))
    assert "--batch" not in noted(model(BERT, tokens=(512,), batch=4))
