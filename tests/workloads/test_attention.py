"""Attention in files, traces and the built-in models."""

import json

import pytest

from pretune.workloads import ReadOptions, read_workloads
from tests.support.attention import attention
from tests.support.programs import need_module
from tests.support.workloads import counts, noted, read, run


def test_a_spreadsheet_with_other_tools_names_and_a_sweep():
    header = "batch_size,num_heads,num_key_value_heads,seq_len,head_size,is_causal,dropout_p,mask,dtype\n"
    found = counts(read(header + "2,4,2,64..128*2,64,yes,0,,bfloat16\n2,4,,77,64,no,0.1,boolean,bf16\n"))
    causal = [attention(kv_heads=2, q_len=length, causal=True) for length in (64, 128)]
    assert list(found) == [*causal, attention(dropout=0.1, mask="bool")]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_trace_has_fused_calls_as_attention_and_the_others_as_products(tmp_path):
    torch = need_module("torch")
    q = torch.randn(2, 77, 4, 64).transpose(1, 2).requires_grad_()
    attend = torch.nn.functional.scaled_dot_product_attention
    with torch.profiler.profile(record_shapes=True) as profile, torch.autocast("cpu"):
        attend(q, q, q, is_causal=True, scale=0.3).sum().backward()
        with torch.no_grad():
            attend(q, q, q, torch.ones(2, 1, 1, 77, dtype=torch.bool))
            attend(q[0], q[0], q[0])
    profile.export_chrome_trace(path := str(tmp_path / "trace.json"))
    workload = read_workloads([path])
    trained, masked, *products = counts(workload)
    assert trained == attention(causal=True, scale=0.3, training=True) and "attention" not in noted(workload)
    assert masked == attention(mask="bool", mask_axes="bk") and [each.op for each in products] == ["gemm"] * 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", ["bert-base", "llama-8b"])
def test_a_built_in_model_has_the_attention_that_transformers_poses(name, training):
    torch, transformers = need_module("torch"), need_module("transformers")
    import pretune.torch

    with torch.device("meta"):
        if name == "bert-base":
            model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=1))
        else:
            model = transformers.LlamaModel(transformers.LlamaConfig(num_hidden_layers=1, num_key_value_heads=8))
    posed = pretune.torch.problems(model.bfloat16(), torch.zeros(2, 40, dtype=torch.long), training=training)
    *_, item = read_workloads([name], ReadOptions(batch=2, seq_len=40, training=training)).items
    assert item.problem.op == "attention" and posed[item.problem] == 1 and item.per_step in (12, 32)


def test_from_a_file_through_tune_to_explain(tmp_path):
    fields = {"op": "attention", "dtype": "f16", "heads": 4, "kv_heads": 2, "head_dim": 16, "training": True}
    (path := tmp_path / "attention.jsonl").write_text(json.dumps(fields | {"q_len": 33, "causal": True}))
    assert run("tune", path, "--device", "cpu", "--effort", "quick").returncode == 0
    explained = run("explain", path, "--target", "cpu").stdout
    assert "attention f16 batch=1 heads=4/2 length=33 size=16 causal training" in explained and "NumPy" in explained
    path.write_text(json.dumps(fields | {"q_len": 33, "kv_heads": 3}))
    refused = run("tune", path, "--device", "cpu", status=2)
    assert "3 does not divide heads" in refused.stderr
