import json
from collections import Counter

import pytest

from pretune.schema.errors import BadInput
from pretune.schema.gemm import Gemm
from pretune.workloads import ReadOptions, read_workloads
from pretune.workloads.model_sizes import parse_sizes
from tests.support.programs import need_module
from tests.support.workloads import counts, noted, read, run

SIZES = {"hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 4, "num_attention_heads": 4}
SIZES |= {"vocab_size": 1000, "dtype": "bfloat16"}
LLAMA = SIZES | {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_key_value_heads": 2}
KV = {"num_key_value_heads": 2}
EXPERTS = KV | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 48}


def config(base=LLAMA, **changes):
    return json.dumps(base | changes, indent=2)


def shapes(workload):
    return {(item.problem.n, item.problem.k, item.problem.epilogue): item.per_step for item in workload.items}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("LlamaForCausalLM", {}),
        ("LlamaForCausalLM", KV | {"head_dim": 16, "attention_bias": True, "mlp_bias": True}),
        ("LlamaModel", KV),
        ("MistralForCausalLM", KV | {"attention_bias": True}),
        ("MixtralForCausalLM", KV),
        ("Ministral3ForCausalLM", KV),
        ("Llama4ForCausalLM", KV | {"interleave_moe_layer_step": 2, "intermediate_size_mlp": 224}),
        ("Qwen2ForCausalLM", KV),
        ("Qwen2MoeForCausalLM", SHARED | {"mlp_only_layers": [1]}),
        ("Qwen3ForCausalLM", KV),
        ("Qwen3ForCausalLM", KV | {"mlp_bias": True, "num_experts": 4, "qkv_bias": True}),  # which it ignores
        ("Qwen3ForSequenceClassification", KV | {"id2label": {"0": "a", "1": "b", "2": "c"}, "pad_token_id": 0}),
        ("Qwen3MoeForCausalLM", EXPERTS | {"decoder_sparse_step": 2}),
        ("Qwen3NextForCausalLM", SHARED),
        ("Qwen3_5ForCausalLM", KV),
        ("Qwen3_5MoeForCausalLM", SHARED),
        ("GemmaForCausalLM", KV),
        ("Gemma2ForCausalLM", {}),
        ("Gemma3ForCausalLM", {}),
        ("BertModel", {}),
        ("BertForMaskedLM", {}),
        ("BertForPreTraining", {}),
        ("BertForSequenceClassification", {}),
        ("BertForTokenClassification", {}),
        ("BertForQuestionAnswering", {}),
        ("RobertaForSequenceClassification", {}),
    ],
)
def test_the_problems_are_the_linear_layers_that_transformers_runs(name, more):
    torch = need_module("torch")
    kind = getattr(need_module("transformers"), name)
    described = kind.config_class(**SIZES | more | {"architectures": [name]})
    seen = Counter()

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.nn.functional.linear:
                x, (n, k), bias = args[0].flatten(0, -2), args[1].shape, len(args) > 2 and args[2] is not None
                fields = {"lda": x.stride(0), "epilogue": "bias" if bias else "none", "trans_b": True}
                seen[Gemm(dtype="bf16", m=len(x), n=n, k=k, **fields)] += 1
            return function(*args, **kwargs or {})

    with torch.device("meta"):
        model = kind(described).bfloat16().eval()
        with Watch(), torch.no_grad():
            model(torch.zeros(2, 7, dtype=torch.long))
    assert counts(read(described.to_json_string(), tokens=(14,), batch=2)) == seen


def test_vllm_joins_and_splits_layers():
    assert shapes(read(config(), engine="vllm")) == {
        (96 + 2 * 48, 96, "none"): 4,
        (96, 96, "none"): 4,
        (320, 96, "none"): 4,
        (96, 160, "none"): 4,
        (1024, 96, "none"): 1,
    }
    # Four GPUs share two KV heads, and only the first adds o_proj's bias.
    assert shapes(read(config(attention_bias=True), engine="vllm", tensor_parallel=4)) == {
        (3 * 24, 96, "bias"): 4,
        (96, 24, "bias"): 1,
        (96, 24, "none"): 3,
        (80, 96, "none"): 4,
        (96, 40, "none"): 4,
        (256, 96, "none"): 1,
    }


@pytest.mark.parametrize(
    ("kind", "name", "changes", "body", "head"),
    [
        ("llama", "LlamaForCausalLM", {}, "bf16", [("bf16", "bf16", 14, 1024)]),
        ("llama", "LlamaForCausalLM", {"head_dtype": "float32"}, "bf16", [("bf16", "f32", 14, 1024)]),
        ("llama", "LlamaModel", {}, "f16", []),
        ("llama", "LlamaForSequenceClassification", {}, "f16", [("f32", "f32", 2, 2)]),
        ("llama", "LlamaForSequenceClassification", {"head_dtype": "model"}, "f16", [("f16", "f16", 2, 2)]),
        ("bert", "BertModel", {"dtype": "bfloat16"}, "bf16", []),
        ("bert", "BertForSequenceClassification", {}, "f16", [("f32", "f32", 2, 96), ("f32", "f32", 2, 2)]),
        ("bert", "BertForTokenClassification", {"head_dtype": "half"}, "f16", [("f16", "f16", 14, 2)]),
        ("bert", "BertForMaskedLM", {}, "f16", [("f16", "f16", 14, 1000)]),
        ("bert", "BertForQuestionAnswering", {}, "f16", []),
        ("roberta", "RobertaForMaskedLM", {}, "f16", []),
    ],
)
def test_vllms_types_and_heads(kind, name, changes, body, head):
    text = config(SIZES | {"dtype": "float32"}, model_type=kind, architectures=[name], **changes)
    problems = read(text, engine="vllm", tokens=(14,), batch=2).problems
    assert {problem.dtype for problem in problems[:4]} == {body}
    assert [(problem.dtype, problem.result_dtype, problem.m, problem.n) for problem in problems[4:]] == head
    assert all(problem.lda is None for problem in problems)


def test_a_folder_with_several_token_counts(tmp_path):
    (tmp_path / "config.json").write_text(config())
    done = run("problems", tmp_path, "--tokens", "1,128", "--engine", "vLLM", "--tensor-parallel", 2)
    heads = [line for line in map(json.loads, done.stdout.splitlines()) if line["name"] == "lm_head"]
    assert [(line["m"], line["n"], line["count"], line["per_step"]) for line in heads] == [
        (1, 512, 1, 0.5),
        (128, 512, 1, 0.5),
    ]


def modules(*kinds):
    return json.dumps([{"idx": i, "type": f"sentence_transformers.models.{kind}"} for i, kind in enumerate(kinds)])


def read_folder(folder, listed, text, **options):
    (folder / "config.json").write_text(text)
    (folder / "modules.json").write_text(listed)
    return read_workloads([str(folder)], ReadOptions(**options))


@pytest.mark.parametrize("engine", ["transformers", "vllm"])
@pytest.mark.parametrize(("kind", "name"), [("qwen3", "Qwen3ForCausalLM"), ("bert", "BertForMaskedLM")])
def test_a_model_whose_hidden_states_are_pooled_has_no_head(tmp_path, engine, kind, name):
    text = config(model_type=kind, architectures=[name], dtype="float32")
    workload = read_folder(tmp_path, modules("Transformer", "Pooling", "Dense", "Normalize"), text, engine=engine)
    bare = config(model_type=kind, architectures=["Model"], dtype="float32")
    assert counts(workload) == counts(read(bare, engine=engine)) != counts(read(text, engine=engine))
    assert "an embedding model" in noted(workload) and "modules.json: 1 (Dense 1)" in noted(workload)
    assert counts(read_workloads([str(tmp_path / "config.json")], ReadOptions(engine=engine))) == counts(workload)


def test_a_reranker_that_scores_logits_keeps_its_head(tmp_path):
    assert counts(read_folder(tmp_path, modules("Transformer", "LogitScore"), config())) == counts(read(config()))


@pytest.mark.parametrize(
    ("listed", "message"),
    [
        ("[3]", 'expected a module with a "type"'),
        (modules("Transformer")[:-1], "cut short"),
        ("[{oops}]", "not valid"),
        ("", "lists no modules"),
    ],
)
def test_a_damaged_list_of_modules_is_named(tmp_path, listed, message):
    with pytest.raises(BadInput, match=f"modules.json, line 1: .*{message}"):
        read_folder(tmp_path, listed, config(), skip_bad=True)


def test_built_in_language_models_take_the_same_options():
    first = read_workloads(["llama-8b"], ReadOptions(tokens=(16,), engine="vllm", tensor_parallel=8)).problems[0]
    assert first == Gemm(dtype="bf16", m=16, n=768, k=4096, trans_b=True)


@pytest.mark.parametrize(
    ("text", "sizes"),
    [("7", (7,)), ("64,128", (64, 128)), ("4,096", (4096,)), ("[1, 2 2]", (1, 2)), ("1..8*2, 48", (1, 2, 4, 8, 48))],
)
def test_token_counts(text, sizes):
    assert parse_sizes("tokens", text) == sizes


@pytest.mark.parametrize("text", ["", "0", "many", "1.5", "8..1", "1..1000000000", "[[1]], [2"])
def test_bad_token_counts(text):
    with pytest.raises(BadInput, match="tokens"):
        parse_sizes("tokens", text)


def test_what_is_left_out_is_named():
    assert "left out the 8 experts of 4 layers" in noted(read(config(model_type="mixtral")))
    quantized = config(quantization_config={"quant_method": "awq"})
    assert [item.name for item in read(quantized).items] == ["lm_head"]
    assert "quantized with 'awq': q_proj, k_proj" in noted(read(quantized))
    assert counts(read(quantized, dtype="bf16")) == counts(read(config()))


def test_the_language_model_of_a_vision_model_may_leave_its_sizes_at_their_defaults():
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    workload = read(config({"model_type": "gemma3", "text_config": text, "vision_config": {"patch_size": 14}}))
    assert [problem.n for problem in workload.problems] == [2048, 1024, 2560, 10240, 2560, 262208]
    assert "left out the vision encoder" in noted(workload) and "runs in f32" in noted(workload)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (config(model_type="mamba", architectures=["MambaForCausalLM"]), {}, "unknown architecture MambaForCausalLM"),
        ('{"_class_name": "UNet2DModel"}', {}, "unknown architecture UNet2DModel"),
        (config(hidden_size=None), {}, "field 'hidden_size': missing"),
        (config(num_hidden_layers=10**9), {}, "field 'num_hidden_layers': must be from"),
        (config(layer_types=3), {}, "field 'layer_types'"),
        (config(dtype="int8"), {}, "field 'dtype'"),
        (config()[:-9], {}, "line 12: "),
        (config(), {"tensor_parallel": 2}, "needs --engine vllm"),
        (config(), {"engine": "vllm", "tensor_parallel": 3}, "3 does not divide num_attention_heads"),
        (config(head_dtype="int8"), {"engine": "vllm"}, "field 'head_dtype'"),
        (config(), {"engine": "vllm", "training": True}, "no backward pass"),
        (config(SIZES, model_type="bert"), {"tokens": (7,), "batch": 2}, "2 does not divide --tokens 7"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_configuration_names_its_cause(text, options, message):
    with pytest.raises(BadInput, match=message):
        read(text, **options)
