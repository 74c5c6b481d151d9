"""A call and the pointwise kernel after it as one problem, in real Inductor's code."""

import copy
import re
from ast import literal_eval
from unittest import mock

import pytest
import torch
from msgspec.structs import replace
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.utils import get_code, run_and_get_code
from torch.nn import functional

import pretune.torch
from pretune.backends.triton.fold_norm import MOST_LAYERS, FoldNorms, Layer
from pretune.schema.aten.fused import Pointwise
from pretune.schema.between import covering
from pretune.schema.plan import plan_id
from pretune.torch import control
from pretune.torch.inductor.folding import Folder
from pretune.torch.internals import TORCH_DTYPES
from tests.support import arrays
from tests.support.programs import need_module
from tests.support.pytorch import DEVICES, assert_same, recorded, through_gates_alone, winners
from tests.support.ranges import tune_favouring
from tests.support.tuning import keep, profiler_on, search

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]  # torch.compile's own


def norm(channels):
    layer = nn.BatchNorm2d(channels)
    for each in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
        each.data.uniform_(0.5, 1.5) if each is layer.running_var else each.data.normal_()
    return layer


class Block(nn.Module):
    """The second sum has the residual first, so Inductor writes it over that and not over the convolution's result."""

    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(16, 32, 3, padding=1), norm(32), nn.ReLU())
        self.second = nn.Sequential(nn.Conv2d(32, 32, 1, bias=False), norm(32))
        self.last = nn.Sequential(*(nn.Conv2d(32, 32, 1, bias=False) for _ in range(2)))

    def forward(self, x):
        x = self.first(x)
        x = (x + self.second(x)).relu()
        return self.last(x), x


def block(device, dtype=torch.float32):
    model, x = Block().eval().requires_grad_(False), torch.randn(4, 16, 8, 8)
    return (each.to(device, dtype, memory_format=torch.channels_last) for each in (model, x))


def with_plans(device, problems, fused_us=5.0):
    """The plain problems take 10 us. Gives the fused ones."""
    fused = [each for each in problems if getattr(each, "activation", "identity") != "identity"]
    fused += [each for each in problems if getattr(each, "epilogue", "").startswith(("relu", "gelu"))]
    keep(*winners(device, problems.keys() - fused), *winners(device, fused, fused_us))
    pretune.torch.enable(device=device, hand_back=False)
    through_gates_alone()
    return fused


def nan_as_number(results):
    return [each.double().nan_to_num(-99).contiguous() for each in results]


def served():
    """The problems that have been served since `enable`."""
    control.current.settle()
    return {problem for problem, _ in control.current.counts._used}


@pytest.mark.parametrize("device", DEVICES)
def test_a_block_with_batch_norms_follows_its_weights_and_keeps_nan(device):
    model, x = block(device)
    compiled = torch.compile(model)
    (theirs, (code,)), problems = recorded(device, lambda: run_and_get_code(compiled, x))
    fused = with_plans(device, problems)
    assert [(each.bias, each.residual) for each in fused] == [(True, None), (True, "before_activation")]
    assert "else:" in code.partition("_fused:")[2].partition("return")[0]
    assert_same(compiled(x), theirs, 1e-4)
    assert served() > set(fused) and pretune.torch.stats()["served"] == 4
    for each in (*model.parameters(), *model.buffers()):
        each.data.mul_(2)  # which no version counter sees
    x[1, 2, 3, 4] = torch.nan
    ours = compiled(x)
    pretune.torch.disable()
    assert_same(nan_as_number(ours), nan_as_number(model(x)), 1e-4)
    assert ours[1].isnan().sum() == 9 * 32


def test_a_fused_plan_must_beat_the_plain_plan_and_a_kernel():
    model, x = block("cpu")
    compiled = torch.compile(model)
    theirs, problems = recorded("cpu", lambda: compiled(x))
    for fused_us, is_served in ((9.5, True), (10.5, False)):  # either is far ahead of PyTorch's 20
        fused = with_plans("cpu", problems, fused_us)
        assert_same(compiled(x), theirs, 1e-4)
        assert [each in served() for each in fused] == [is_served] * 2
        assert [pretune.torch.stats()[name] for name in ("served", "passed", "missed")] == [4, 0, 0]


def test_the_same_code_runs_with_no_plans_as_they_arrive_after_a_ban_and_with_no_pretune(cli):
    model, x = block("cpu")
    compiled, theirs = torch.compile(model), model(x)
    problems = recorded("cpu", lambda: compiled(x))[1]
    pretune.torch.enable(device="cpu")
    through_gates_alone()
    for _ in range(3):
        assert_same(compiled(x), theirs, 1e-4)
    assert pretune.torch.stats()["missed"] == 3 * 6
    fused = with_plans("cpu", {each: 1 for each in problems if each.activation == "relu"})
    assert_same(compiled(x), theirs, 1e-4)
    assert not served()  # nothing says what they have to beat
    with_plans("cpu", problems)
    assert_same(compiled(x), theirs, 1e-4)
    assert served() > set(fused)
    assert cli("ban", "--plan", plan_id(winners("cpu", fused[:1])[0].record.best.plan), "--target", "cpu").status == 0
    pretune.torch.enable(device="cpu")
    assert_same(compiled(x), theirs, 1e-4)
    assert fused[0] not in served()
    pretune.torch.disable()
    assert_same(compiled(x), theirs, 1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_products_at_changing_sizes(device):
    w, bias = torch.randn(32, 16, device=device), torch.randn(32, device=device)
    compiled = torch.compile(lambda x: functional.linear(x, w, bias).relu() @ w, dynamic=True)
    inputs = [torch.randn(3, length, 16, device=device) for length in (5, 7)]
    theirs, problems = recorded(device, lambda: list(map(compiled, inputs)))
    fused = with_plans(device, problems)
    assert [(each.m, each.epilogue) for each in fused] == [(15, "relu_bias"), (21, "relu_bias")]
    assert_same(list(map(compiled, inputs)), theirs, 1e-4)
    assert served() > set(fused)


def test_ranges_serve_the_sizes_that_were_never_recorded():
    w, bias = torch.randn(32, 16), torch.randn(32)
    compiled = torch.compile(lambda x: functional.linear(x, w, bias).relu(), dynamic=True)
    problems = recorded("cpu", lambda: [compiled(torch.randn(rows, 16)) for rows in (20, 21, 22, 60)])[1]
    for span in covering(problems):
        is_fused = span.of.epilogue == "relu_bias"
        keep(tune_favouring("cpu", span, lambda plan, sizes, wins=is_fused: wins, effort="quick"))
    pretune.torch.enable(device="cpu")
    x = torch.randn(41, 16)
    for _ in range(60):  # a size in a range has to repay its build
        assert_same(compiled(x), functional.linear(x, w, bias).relu(), 1e-4)
    assert (41, "relu_bias") in {(each.m, each.epilogue) for each in served()}


@pytest.mark.parametrize("device", DEVICES)
def test_training_with_a_bias_of_another_dtype(device):
    w, x = (torch.randn(16, 16, size, size, device=device, dtype=torch.bfloat16) for size in (1, 4))
    w, bias = w.requires_grad_(), torch.randn(16, 1, 1, device=device)
    compiled = torch.compile(lambda: functional.conv2d((functional.conv2d(x, w) + bias.bfloat16()).sigmoid(), w))

    def step():
        return (y := compiled()), torch.autograd.grad(y, w, x)

    theirs, problems = recorded(device, step)
    (fused,) = with_plans(device, problems)
    assert_same(step(), theirs, 2e-2)
    assert fused in served()


def test_which_kernels_are_taken_for_which_problems():
    pretune.torch.enable(device="cpu")
    x, w = (each.to(memory_format=torch.channels_last) for each in (torch.randn(2, 8, 8, 8), torch.randn(8, 8, 1, 1)))
    bias, layer, plain = torch.randn(8, 1, 1), norm(8).eval(), nn.BatchNorm2d(8, 0.5, affine=False).eval()
    endings = [
        (lambda y: y + bias, Pointwise(bias=True)),
        (lambda y: functional.silu(y + bias) + x, Pointwise(True, None, "swish", residual="after_activation")),
        (lambda y: y * y.sigmoid(), Pointwise(activation="swish")),
        (lambda y: functional.leaky_relu(x + y, 0.2), Pointwise(False, None, "leaky_relu", 0.2, "before_activation")),
        (lambda y: plain(y).sigmoid(), Pointwise(False, 0.5, "sigmoid", folds=True)),
        (lambda y: layer(y + bias), Pointwise(True, 1e-5, folds=True)),
        (lambda y: functional.gelu(y, approximate="tanh"), Pointwise(activation="gelu")),
        (functional.gelu, None),
        (functional.relu6, None),
        (lambda y: functional.leaky_relu(y, torch.inf), None),
        (lambda y: y + bias.view(8), None),  # along the width
        (lambda y: y + x.mT, None),
        (lambda y: y + y, None),
        (lambda y: y.relu() + bias, None),
        (lambda y: torch.add(y, x, alpha=2), None),
        (lambda y: y.relu() + x + x, None),
        (lambda y: y.int().float().relu(), None),
        (lambda y: y.mT.contiguous().relu(), None),
        (lambda y: y[:1].relu(), None),
        (lambda y: torch.cat([y.relu(), x]), None),
        (lambda y: y.relu() * functional.conv2d(y, w), None),  # a second reader
    ]

    def model(y=x):
        for ending, _ in endings:
            y = functional.conv2d(ending(functional.conv2d(y, w)), w).expand(4, -1, -1, -1, -1).flatten(0, 1)[:2]
        return y

    with torch.no_grad():
        code = get_code(torch.compile(model, fullgraph=True))[0]
    found = [Pointwise(*literal_eval(each)) for each in re.findall(r":= \[\], (\(.*?\))", code)]
    assert found == [pointwise for _, pointwise in endings if pointwise]


@pytest.mark.parametrize("device", arrays.DEVICES)
def test_the_kernel_that_folds_norms(device):
    kinds = [
        Layer("bf16", 40, 27, ("f16", "f32", "f32", None, "bf16"), 0.25),
        Layer("f16", 300, 0, ("f32", None, None, None, None), 0.0),
        Layer("f32", 70, 64, (None, "f32", "f32", "f32", None), 1e-5),
    ]
    step, on, tensors = FoldNorms(tuple((kinds * 14)[:MOST_LAYERS])), "cpu" if device == "cpu" else "cuda", []
    for dtype, filters, filter_size, dtypes, _ in step.layers:
        w = torch.randn(filters, filter_size, dtype=TORCH_DTYPES[dtype], device=on)
        vectors = [own and torch.rand(filters, device=on).add(0.1).to(TORCH_DTYPES[own]) for own in dtypes]
        tensors.append((w, *vectors, torch.empty_like(w), w.new_empty(filters)))
    pointers = [0 if each is None else each.data_ptr() for some in tensors for each in some]
    profiler_on(device).backend.kernel(step, {}).launch(pointers, 0, 0)
    for layer, (w, *vectors, folded_w, folded_bias) in zip(step.layers, tensors, strict=True):
        bias, mean, variance, gamma, beta = (
            w.new_full([len(w)], absent).double() if each is None else each.double()
            for each, absent in zip(vectors, (0, 0, 1, 1, 0), strict=True)
        )
        scale = gamma / (variance + layer.eps).sqrt()
        torch.testing.assert_close(folded_w, (w * scale[:, None]).to(w.dtype))
        torch.testing.assert_close(folded_bias, ((bias - mean) * scale + beta).to(w.dtype))
    need_module("cuda.bindings")
    from pretune.backends.cuda.compiler import compile_source

    assert compile_source(step.kernel().source, (9, 0))


def test_norms_are_folded_together_except_across_what_may_change_their_weights():
    layers = [nn.Sequential(nn.Conv2d(8, 8, 1, bias=False), norm(8), nn.ReLU()).eval() for _ in range(5)]

    def model(x):
        x = layers[1](layers[0](x))
        torch.ops.pretune_test.negate(layers[3][0].weight, x)
        return layers[4][0](layers[3](layers[2](x)))

    with torch.library._scoped_library("pretune_test", "DEF") as library, torch.no_grad():
        library.define("negate(Tensor(a!) w, Tensor after) -> ()")
        library.impl("negate", lambda w, after: (w.neg_(), None)[1], "CompositeExplicitAutograd")
        x, compiled = torch.randn(4, 8, 8, 8).to(memory_format=torch.channels_last), torch.compile(model)
        with_plans("cpu", recorded("cpu", lambda: compiled(x))[1])
        with mock.patch.object(Folder, "fold", autospec=True, side_effect=Folder.fold) as fold:
            ours = [compiled(x) for _ in range(2)]
        assert [len(each.args[1]) for each in fold.call_args_list] == [1, 1, 1, 1, 2, 2]
        pretune.torch.disable()
        assert_same(ours, [model(x) for _ in range(2)], 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_tuned_plans_keep_nan_and_follow_the_weights(mode):
    model, x = block("cuda", torch.bfloat16)
    fused = with_plans("cuda", recorded("cuda", lambda: torch.compile(model)(x))[1])
    for problem in fused:
        tuned = search(0, problem, effort="quick")
        plans = tuple(replace(each, time_us=5.0, flushed_us=5.0) for each in tuned.record.plans)
        keep(replace(tuned, record=replace(tuned.record, plans=plans)))
    torch.compiler.reset()
    pretune.torch.refresh()
    compiled = torch.compile(model, mode=mode)
    x[1, 2, 3, 4] = torch.nan
    for _ in range(4):
        model.first[1].weight.data.neg_()
        right = copy.deepcopy(model).double()(x.double())
        assert_same(nan_as_number(compiled(x)), nan_as_number(right), 3e-2)
    assert served() > set(fused) and not counters["inductor"]["cudagraph_skips"]
