"""`pretune.torch.problems()`."""

import json
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

import pretune.torch
from pretune import Attention, BadInput, Conv, Gemm, Pool
from pretune.torch.trace.profiled_step import profiled
from pretune.workloads import read_workloads
from tests.support.programs import need_module
from tests.support.pytorch import recorded
from tests.support.workloads import counts, read, run

BF16 = torch.bfloat16
LLAMA = {"hidden_size": 128, "intermediate_size": 160, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA |= {"num_key_value_heads": 2, "head_dim": 64, "vocab_size": 1000}


class Calling(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*self.layers, *inputs)


def mixed():
    convs = nn.Sequential(nn.Conv2d(3, 16, 3, 2), nn.BatchNorm2d(16), nn.MaxPool2d(2), nn.Conv2d(16, 16, 1))
    attention = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.1, batch_first=True)
    return Calling(lambda convs, attention, x: attention(convs(x).flatten(2).mT), convs, attention)


def volumes():
    return nn.Sequential(nn.Conv3d(8, 8, 3), nn.MaxPool3d(2), nn.GroupNorm(2, 8), nn.AvgPool3d(2))


def recurrent():
    return Calling(lambda first, lstm, x: lstm(first(x))[0], nn.Linear(8, 16), nn.LSTM(16, 24))


def segmenting():
    def forward(conv, batch, rms, x):
        y = functional.interpolate(batch(conv(x)), scale_factor=2.0, mode="bilinear")
        y = functional.adaptive_avg_pool2d(functional.group_norm(y, 2), 3)
        loss = functional.cross_entropy(y, torch.zeros_like(y[:, 0], dtype=torch.long), label_smoothing=0.1)
        return loss + rms(y.flatten(1)).sum()

    return Calling(forward, nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.RMSNorm(72))


def llama(device):
    transformers = need_module("transformers")
    with torch.device(device):
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA)).bfloat16()


@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_it_needs_no_gpu_and_leaves_the_model_alone(where):
    model = mixed().eval().to(where, BF16, memory_format=torch.channels_last)
    found = pretune.torch.problems(model, torch.empty(4, 3, 17, 17, dtype=BF16, device=where), training=True)
    fields = {"dtype": "bf16", "layout": "channels_last"}
    assert found[Conv(input=(4, 3, 17, 17), weight=(16, 3, 3, 3), stride=2, bias=True, **fields)] == 1
    assert found[Pool(mode="max", direction="backward", input=(4, 16, 8, 8), window=2, **fields)] == 1
    assert sum(isinstance(problem, Conv) for problem in found) == 5  # the stem has no data gradient
    assert not any(isinstance(problem, Gemm) and problem.batch > 1 for problem in found)
    assert [(each.heads, each.q_len, each.dropout) for each in found if each.op == "attention"] == [(2, 16, 0.1)]
    assert not found.left_out
    assert not model.training and all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.filterwarnings("ignore")
def test_norms_resizing_and_the_loss_are_those_of_a_real_run_and_of_its_trace():
    model, x = segmenting(), torch.randn(2, 3, 5, 5)
    found = pretune.torch.problems(model, x, training=True)
    assert not found.left_out
    rms = {each: found.pop(each) for each in list(found) if getattr(each, "kind", "") == "rms"}
    assert [(each.input, each.direction) for each in rms] == [((2, 72), "forward"), ((2, 72), "backward")]
    assert len(found) == 12 and found == recorded("cpu", lambda: model(x).backward())[1]
    assert profiled(model, (x,), {}, True, None) == found | {next(iter(rms)): 1}  # the CPU spells its gradient out


def test_a_gpus_group_norm_is_channels_first_and_its_autocast_widens_only_the_loss():
    model = Calling(lambda x, target: functional.cross_entropy(functional.group_norm(x, 2).to(BF16), target))
    x, target = torch.empty(2, 5, 5, 8).permute(0, 3, 1, 2), torch.zeros(2, 5, 5, dtype=torch.long)
    norm, loss = pretune.torch.problems(model, x, target, autocast=BF16)
    assert (norm.layout, loss.dtype, loss.loss_dtype, loss.positions) == ("channels_first", "bf16", "f32", 25)


def test_autocast_and_tf32_are_a_gpus():
    torch.backends.cudnn.conv.fp32_precision = "tf32"
    x = torch.empty(1, 8, 10, 10, 10)
    assert [each.dtype for each in pretune.torch.problems(volumes(), x, autocast=torch.float16)] == [
        "f16",
        "f16",
        "f32",
        "f32",
    ]
    assert [each.dtype for each in pretune.torch.problems(volumes(), x)] == ["tf32", "f32", "f32", "f32"]
    assert [each.dtype for each in pretune.torch.problems(nn.Linear(10, 4), x)] == ["f32"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("frozen", [False, True])
def test_a_decode_step_has_the_keys_of_its_configuration_and_keeps_its_cache(frozen):
    model = llama("meta").requires_grad_(not frozen)
    with torch.no_grad():
        cache = model(torch.zeros(8, 5, dtype=torch.long, device="meta")).past_key_values
    found = pretune.torch.problems(model, torch.zeros(8, 1, dtype=torch.long), past_key_values=cache)
    decoding = {"batch": 8, "heads": 4, "kv_heads": 2, "q_len": 1, "kv_len": 6, "head_dim": 64, "heads_first": "kv"}
    assert found.pop(Attention(dtype="bf16", **decoding)) == 2
    assert found == counts(read(json.dumps(LLAMA | {"model_type": "llama"}), tokens=(8,), dtype="bf16"))
    assert cache.get_seq_length() == 5


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("named", "masked"),
    [
        ({"use_cache": False}, False),
        ({"attention_mask": torch.ones(2, 6, dtype=torch.long)}, False),
        ({"attention_mask": torch.arange(6) >= torch.tensor([[0], [2]])}, True),
        ({"position_ids": torch.arange(6)[None] % 3, "use_cache": False}, True),
    ],
    ids=["no cache", "no padding", "padding", "packed"],
)
def test_positions_and_masks_choose_the_attention_as_in_a_real_run(named, masked):
    tokens, model = torch.zeros(2, 6, dtype=torch.long), llama("cpu")
    found = pretune.torch.problems(llama("meta"), tokens, **named)
    assert [(each.causal, each.mask) for each in found if each.op == "attention"] == [
        (False, "bool") if masked else (True, "none")
    ]
    assert found == recorded("cpu", torch.no_grad()(lambda: model(tokens, **named)))[1]


def test_integers_keep_their_values_and_the_callers_stay_as_they_were():
    def forward(layer, x, lengths):
        lengths += torch.tensor([1, 2])
        return layer(x[: lengths.max()]), layer(x[: len(lengths[lengths > 3].tolist())])

    lengths = torch.tensor([2, 3])
    found = pretune.torch.problems(Calling(forward, nn.Linear(8, 4)), torch.empty(9, 8), lengths)
    assert [each.m for each in found] == [5, 1] and lengths.tolist() == [2, 3]


def counted(x):
    counts = torch.zeros(8, dtype=torch.long)
    first = counts[:4]
    counts.index_add_(0, x.argmax(1), torch.ones(2, dtype=torch.long))
    return first


def test_a_weight_that_requires_a_gradient_folds_the_batch_in_inference_too():
    layer, x = nn.Linear(16, 8, bias=False), torch.ones(6, 4, 16).transpose(0, 1)
    for wanted, batch in ((True, 1), (False, 4)):
        found = pretune.torch.problems(layer.requires_grad_(wanted), x)
        assert found == recorded("cpu", torch.no_grad()(lambda: layer(x)))[1]
        assert [problem.batch for problem in found] == [batch]


def test_a_recurrent_layer_is_cudnns_and_gradients_flow_through_it():
    found = pretune.torch.problems(recurrent(), torch.empty(5, 2, 8), training=True)
    assert [(problem.m, problem.n, problem.k) for problem in found] == [(10, 16, 8), (16, 8, 10)]
    assert found.left_out == {"recurrent layers, which run in cuDNN": 1}


def test_tensors_that_the_model_makes_or_keeps_may_name_any_device():
    def forward(layer, x):
        layer.cached = layer.table + torch.ones(8, device="cuda") + torch.ones(8).cuda() + torch.ones(8).to("cuda:1")
        return layer(x + layer.cached)

    model = Calling(forward, nn.Linear(8, 4))
    model.layers[0].table = torch.empty(8, device="meta")
    assert len(pretune.torch.problems(model, torch.empty(2, 8))) == 1
    assert not hasattr(model.layers[0], "cached")


def scaled(a, scale_a=(), scale_b=(), out_dtype=BF16, **options):
    a = a.to(torch.float8_e4m3fn)
    return torch._scaled_mm(a, a.t(), torch.ones(scale_a), torch.ones(scale_b), out_dtype=out_dtype, **options)


def scaled_by_recipe(a, recipe, scale_a=(), scale_b=(), **options):
    a, recipe = a.to(torch.float8_e4m3fn), getattr(functional.ScalingType, recipe)
    return functional.scaled_mm(a, a.t(), torch.ones(scale_a), recipe, torch.ones(scale_b), recipe, **options)


@pytest.mark.parametrize(
    ("function", "fields"),
    [
        (lambda a: scaled(a, (32, 1), (1, 32)), {"row_scales": True}),
        (lambda a: scaled(a, use_fast_accum=True), {"fast_accum": True}),
        (lambda a: scaled_by_recipe(a, "TensorWise"), {}),
        (
            lambda a: scaled_by_recipe(a, "RowWise", (32, 1), (1, 32), bias=a[0]),
            {"row_scales": True, "epilogue": "bias"},
        ),
    ],
)
def test_fp8s_ways_of_scaling(function, fields):
    found = pretune.torch.problems(Calling(function), torch.empty(32, 32, dtype=BF16))
    assert found == {Gemm(dtype="e4m3", m=32, n=32, k=32, trans_b=True, **fields): 1}


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda a: scaled(a, (32, 1), (1, 32), out_dtype=torch.float32), "scales per row"),
        (lambda a: torch._grouped_mm(a.expand(2, 32, 32).contiguous(), a.expand(2, 32, 32).contiguous().mT), "grouped"),
        (lambda a: torch.addmm(a, a, a, alpha=2), "alpha or beta"),
        (lambda a: torch.mm(a, a, torch.float32), "aten::mm.dtype"),
        (lambda a: functional.max_pool2d(a[None], 3, dilation=2), "dilated"),
    ],
)
def test_what_is_left_out_is_named(function, reason, capsys):
    found = pretune.torch.problems(Calling(lambda a: (scaled(a), function(a))), torch.empty(32, 32, dtype=BF16))
    assert found == {Gemm(dtype="e4m3", m=32, n=32, k=32, trans_b=True): 1}
    ((said, calls),) = found.left_out.items()
    assert reason in said and calls == 1 and f"pretune: left out {said}: 1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (
            Calling(lambda x: x if x.sum() > 0 else -x),
            r"reads the values of a tensor \(.*test_problems.py, line.*--record",
        ),
        (Calling(lambda x: x[x > 0]), "reads the values"),
        (Calling(lambda x: counted(x).tolist()), "tolist.*--record"),
        (Calling(lambda x: counted(x).sum().item()), "reads the values"),
        (Calling(lambda x: x[: torch.randint(2, ())]), "reads the values"),
        (nn.Linear(5, 4), "Linear failed on these inputs: RuntimeError: .*8"),
        (nn.Bilinear(5, 4, 3), "failed on these inputs: TypeError: .*input2"),
        (torch.relu, "takes a torch.nn.Module"),
    ],
)
def test_a_model_that_cannot_be_traced_gets_a_clear_error(model, message):
    with pytest.raises(BadInput, match=message):
        pretune.torch.problems(model, torch.empty(2, 8))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["whole", "in place", "a function inside"])
def test_a_compiled_model_gets_no_eager_keys(how):
    model = nn.Sequential(nn.Linear(8, 4))
    if how == "whole":
        model = torch.compile(model, backend="eager")
    elif how == "in place":
        model[0].compile(backend="eager")
    else:
        model = Calling(torch.compile(lambda layer, x: layer(x), backend="eager"), model)
    with pytest.raises(BadInput, match=r"torch\.compile.*--record"):
        pretune.torch.problems(model, torch.empty(2, 8))


@pytest.mark.filterwarnings("ignore")
def test_a_real_run_gives_its_calls_and_leaves_the_model_alone():
    model, x = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4), nn.Linear(4, 6)).eval(), torch.randn(3, 8)
    found = profiled(torch.compile(model, backend="eager"), (x,), {}, True, BF16)
    assert found == pretune.torch.problems(model, x, training=True, autocast=BF16) and len(found) == 7
    assert not model.training and model[0].weight.grad is None and not model[1].running_mean.any()


@pytest.mark.slow
def test_the_result_goes_into_a_file_and_into_tune(tmp_path):
    found = pretune.torch.problems(Calling(lambda layer, x: layer(layer(x)), nn.Linear(8, 8)), torch.empty(2, 8))
    found.save(path := tmp_path / "model.jsonl")
    assert {item.problem: item.per_step for item in read_workloads([str(path)]).items} == found
    assert isinstance(found, dict) and pickle.loads(pickle.dumps(found)) == found and list(found.values()) == [2]
    found.tune(device="cpu", effort="quick")
    assert json.loads(run("lookup", path, "--target", "cpu", "--json").stdout)["hit"]
    with pytest.raises(BadInput, match="status 2"):
        found.tune(effort="none")


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("build", "shape", "autocast"),
    [
        (mixed, (4, 3, 17, 17), BF16),
        (volumes, (2, 8, 10, 10, 10), torch.float16),
        (volumes, (2, 8, 10, 10, 10), None),
        (segmenting, (2, 3, 5, 5), BF16),
        (segmenting, (2, 3, 5, 5), None),
        (recurrent, (5, 2, 8), None),
        (lambda: torch.compile(mixed()), (4, 3, 17, 17), BF16),
    ],
    ids=["mixed", "autocast", "f32", "loss", "f32 loss", "recurrent", "compiled"],
)
def test_a_training_step_has_the_keys_that_the_gpu_is_asked(build, shape, autocast):
    model, x = build().cuda(), torch.randn(shape, device="cuda")

    def step():
        with torch.autocast("cuda", autocast, enabled=autocast is not None):
            y = model(x)
        y.backward(torch.ones_like(y))

    step()
    asked = {it: calls for it, calls in recorded("cuda", step)[1].items() if getattr(it, "epilogue", "") != "bgrada"}
    assert pretune.torch.problems(model, x, training=True, autocast=autocast) == asked


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("shape", [(8, 1), (1, 1), (2, 33)])
def test_a_language_model_has_the_keys_that_the_gpu_is_asked(shape):
    model, tokens = llama("cuda").eval(), torch.zeros(shape, dtype=torch.long, device="cuda")
    for named in ({}, {"use_cache": False}, {"attention_mask": torch.ones_like(tokens)}):
        step = torch.no_grad()(partial(model, tokens, **named))
        assert pretune.torch.problems(model, tokens, **named) == recorded("cuda", step)[1]


@pytest.mark.parametrize("setting", ["", "0", "1"])
def test_f32_products_may_use_bf16_pieces_only_on_request(setting, monkeypatch):
    monkeypatch.setenv("PRETUNE_BF16_PRODUCTS", setting)
    found = pretune.torch.problems(Calling(lambda a: (a @ a, a.half() @ a.half())), torch.empty(8, 8))
    assert {(each.dtype, each.bf16_products) for each in found} == {("f32", setting == "1"), ("f16", False)}
