"""Real Inductor's code, with the overrides taken out so that only its own sites can serve."""

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.utils import run_and_get_code
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional

import pretune.torch
from pretune.torch import control
from pretune.torch.inductor import naming
from pretune.torch.inductor.line import LineSite
from tests.support.pytorch import (
    DEVICES,
    assert_same,
    recorded,
    serving,
    through_gates_alone,
    winners,
)
from tests.support.tuning import keep

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]  # torch.compile's own


def serve(device, step, tolerance=1e-4):
    """Record the step, and run it again with a plan for every problem. Gives the problems and the calls served."""
    theirs, problems = recorded(device, step)
    keep(*winners(device, problems, pytorch_us=100.0))
    pretune.torch.enable(device=device)
    through_gates_alone()
    assert_same(step(), theirs, tolerance)
    stats = pretune.torch.stats()
    assert stats["missed"] == stats["passed"] == 0
    return problems, stats["served"]


def product(a, b):
    return a @ b


def squares(device, size=16):
    return torch.randn(2, size, size, device=device).unbind()


@pytest.mark.parametrize("device", DEVICES)
def test_convolutions_and_products_in_both_passes(device):
    convs = nn.Sequential(nn.Conv2d(8, 16, 3, bias=False), nn.ConvTranspose2d(16, 8, 2, 2, bias=False)).to(device)
    linear, x = nn.Linear(64, 16).to(device), torch.randn(4, 8, 6, 6, device=device, requires_grad=True)

    def model():
        rows = linear(convs(x).flatten(2).flatten(0, 1)).view(4, 8, 16)
        return rows @ rows.mT

    def step(model=torch.compile(model)):  # noqa: B008
        y = model()
        return y, torch.autograd.grad(y, [x, *convs.parameters(), *linear.parameters()], torch.ones_like(y))

    problems, served = serve(device, step)
    directions = sorted(problem.direction for problem in problems if problem.op == "conv")
    assert directions == ["backward_data"] * 2 + ["backward_filter"] * 2 + ["forward"] * 2
    assert (served, sum(problems.values())) == (10, 12)


@pytest.mark.parametrize("device", DEVICES)
def test_the_pooling_that_inductor_leaves_to_pytorch(device):
    x = torch.randn(2, 8, 64, 64, device=device, requires_grad=True)
    pooled = torch.compile(lambda: functional.adaptive_avg_pool2d(x, 6) + functional.adaptive_max_pool2d(x, 6))

    def step():
        return [(y := pooled(), torch.autograd.grad(y, x, y)) for _ in range(2)]

    problems, served = serve(device, step)
    assert {problem.op for problem in problems} == {"pool"} and served == sum(problems.values()) == 8


@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("device", DEVICES)
def test_attention_whichever_pass_is_pytorchs(device, training):
    dtype, tolerance = (torch.float32, 1e-4) if device == "cpu" else (torch.bfloat16, 2e-2)
    *inputs, dy = (torch.randn(2, 48, 4, 64, device=device, dtype=dtype).transpose(1, 2) for _ in range(4))
    inputs = [each.requires_grad_(training) for each in inputs]
    attend = torch.compile(lambda *given: functional.scaled_dot_product_attention(*given, is_causal=True))

    def step(forward=None, backward=None):
        forward is None or control.current.switch(on=forward)
        y = attend(*inputs)
        backward is None or control.current.switch(on=backward)
        return y, torch.autograd.grad(y, inputs, dy) if training else ()

    (problem,), served = serve(device, step, tolerance)
    assert (problem.op, problem.training, problem.causal, served) == ("attention", training, True, 1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
    assert not [event.name for event in profile.events() if event.name.startswith("aten::_scaled_dot_product")]
    theirs = step(False, False)
    assert_same([step(True, False), step(False, True)], [theirs] * 2, tolerance)


@pytest.mark.parametrize("device", DEVICES)
def test_each_size_of_a_dynamic_graph_has_its_own_plan(device):
    compiled, pairs = torch.compile(product, dynamic=True), [squares(device, size) for size in (16, 24, 16, 32)]
    problems, served = serve(device, lambda: [compiled(*pair) for pair in pairs])
    assert ({problem.m: calls for problem, calls in problems.items()}, served) == ({16: 2, 24: 1, 32: 1}, 4)


@pytest.mark.parametrize("device", DEVICES)
def test_max_autotunes_trials_are_not_recorded_and_its_library_calls_are_served(device):
    options = {"max_autotune": True, "max_autotune_gemm_backends": "ATEN"}
    linear, x = nn.Linear(16, 32).to(device).requires_grad_(False), torch.randn(8, 16, device=device)
    compiled = torch.compile(linear, options=options)
    problems, served = serve(device, lambda: compiled(x))
    assert (list(problems.values()), served) == ([1], 1)


def test_cached_graphs_are_kept_apart_and_run_with_or_without_plans_and_pretune():
    a, b = squares("cpu", 40)

    def compile_again():
        torch.compiler.reset()
        compiled = torch.compile(product)
        y, (code,) = run_and_get_code(compiled, a, b)
        assert_same(y, a.double().matmul(b.double()).float(), 1e-4)
        return compiled, "pretune" in code, counters["inductor"]["fxgraph_cache_hit"]

    assert compile_again()[1:] == (False, 0)
    (compiled, *found), problems = recorded("cpu", compile_again)
    assert found == [True, 0]
    assert torch.equal(compiled(a, b), a @ b) and compile_again()[1:] == (False, 1)
    pretune.torch.enable(device="cpu")
    through_gates_alone()
    compiled, *found = compile_again()
    for _ in range(99):
        compiled(a, b)
    assert found == [True, 2] and pretune.torch.stats()["missed"] == 100
    keep(*winners("cpu", problems))
    pretune.torch.refresh()
    through_gates_alone()
    compiled(a, b)
    assert pretune.torch.stats()["served"] == 1


def test_the_users_own_passes_run():
    ran, (a, b) = [], squares("cpu")
    passes = {"post_grad_custom_post_pass": ran.append, "_pre_fusion_custom_pass": lambda it: ran.append(it) or it}
    with config.patch(passes):
        assert serve("cpu", lambda: torch.compile(product)(a, b))[1] == 1
    assert len(ran) == 2


def replicated(model):
    return torch.compile(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))


def sharded(model):
    for part in (*model, model):
        fully_shard(part, mesh=init_device_mesh("cpu", (1,)))
    for block in model:
        block.compile()
    return model


@pytest.mark.parametrize("wrap", [replicated, sharded])
def test_a_model_that_ddp_or_fsdp2_splits_into_several_graphs(wrap):
    class Model(nn.Sequential):
        def forward(self, x):
            for layer in self:
                x = layer(x)
            return x

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        layers, x = Model(*(Model(nn.Linear(600, 600, bias=False)) for _ in range(3))), torch.randn(4, 600)
        model = wrap(layers)

        def step():
            model.zero_grad()
            model(x).backward(x)
            return [getattr(each.grad, "to_local", each.grad.clone)() for each in layers.parameters()]

        assert serve("cpu", step)[1] == 8 and counters["aot_autograd"]["total"] > 1
    finally:
        torch.distributed.destroy_process_group()


def test_a_dynamic_site_with_no_plan_looks_at_few_calls():
    compiled, pair = torch.compile(product, dynamic=True), squares("cpu")
    pretune.torch.enable(device="cpu")
    through_gates_alone()
    assert all(torch.equal(compiled(*pair), product(*pair)) for _ in range(400))
    assert pretune.torch.stats()["missed"] == 66


def test_a_fixed_site_with_no_plan_rests_and_still_counts_each_call(monkeypatch):
    compiled, pair, looks = torch.compile(product), squares("cpu"), []
    pretune.torch.enable(device="cpu")
    compiled(*pair)
    monkeypatch.setattr(LineSite, "route", lambda site, *call: looks.append(site) or site.operator.route(*call))
    for on in (True, False, True):
        control.current.switch(on=on)
        for _ in range(300):
            compiled(*pair)
    assert pretune.torch.stats()["missed"] == 601 and len(looks) == 2


@pytest.mark.parametrize(("plan_us", "served"), [(17.0, 0), (10.0, 2)])
def test_a_line_is_served_only_if_that_saves_more_than_it_costs_the_host(plan_us, served):
    compiled, pair = torch.compile(product), squares("cpu")
    keep(*winners("cpu", recorded("cpu", lambda: compiled(*pair))[1], plan_us))
    pretune.torch.enable(device="cpu")
    through_gates_alone()
    assert_same(compiled(*pair), compiled(*pair), 1e-6)
    assert [pretune.torch.stats()[name] for name in ("served", "passed")] == [served, 2 - served]


def test_lines_that_differ_only_in_their_options_keep_their_own_plans():
    x, *weights = (each.to(memory_format=torch.channels_last) for each in torch.randn(4, 8, 8, 3, 3))
    weights, (a, b) = [each.requires_grad_() for each in weights], squares("cpu")

    @torch.compile
    def model(y=x):
        for w, gap in zip(weights, (1, 1, 2), strict=True):  # the first needs no gradient of its input
            y = functional.conv2d(y, w, padding=gap, dilation=gap)
        return y, torch.addmm(a[0], a, b), torch.addmm(a[0], a, b, alpha=2)

    def step():
        return [(results := model(), torch.autograd.grad(results[0], weights, x)) for _ in range(2)]

    with serving("cpu", step) as theirs:
        through_gates_alone()
        assert_same(step(), theirs, 1e-4)
    assert pretune.torch.stats()["served"] == 2 * 7


def test_a_site_that_has_served_still_heeds_the_switches():
    compiled, (a, b) = torch.compile(product), squares("cpu")
    serve("cpu", lambda: compiled(a, b))
    for precision, served in (("ieee", 2), ("tf32", 2), ("ieee", 3)):
        torch.backends.cuda.matmul.fp32_precision = precision
        assert_same(compiled(a, b), a.double().matmul(b.double()).float(), 1e-4)
        assert pretune.torch.stats()["served"] == served


def test_another_librarys_override_keeps_its_calls():
    compiled, (a, b) = torch.compile(product), squares("cpu")
    serve("cpu", lambda: compiled(a, b))
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("mm.out", lambda a, b, out: out.fill_(7), "CPU")
        assert compiled(a, b).eq(7).all()


def test_export_and_other_wrappers_have_no_sites():
    pretune.torch.enable(device="cpu")
    exported = torch.export.export(nn.Linear(16, 16), squares("cpu")[:1])
    assert "pretune" not in exported.graph_module.code
    with config.patch(fx_wrapper=True):
        a, b = squares("cpu")
        assert torch.equal(torch.compile(product)(a, b), a @ b)
    assert not control.current._compiled.were_called


def test_an_inductor_with_other_hooks_is_left_to_the_overrides(monkeypatch):
    monkeypatch.setattr(torch._inductor.ir, "ExternKernel", object)
    with pytest.warns(pretune.CacheWarning, match="Inductor is not as expected.*get_kernel_name"):
        naming._hook_once.__wrapped__()


@pytest.mark.gpu
def test_reduce_overhead_captures_the_plans():
    conv, x = nn.Conv2d(16, 16, 3, bias=False).cuda(), torch.randn(4, 16, 9, 9, device="cuda")
    with torch.no_grad():
        keep(*winners("cuda", recorded("cuda", lambda: torch.compile(conv)(x))[1]))
        torch.compiler.reset()
        pretune.torch.enable()
        through_gates_alone()
        compiled = torch.compile(conv, mode="reduce-overhead")
        for _ in range(5):
            x.normal_()
            assert_same(compiled(x).contiguous(), functional.conv2d(x.double(), conv.weight.double()).float(), 1e-4)
    assert pretune.torch.stats()["served"] >= 2 and not counters["inductor"]["cudagraph_skips"]


@pytest.mark.gpu
def test_scaled_products():
    a, b = (each.to(torch.float8_e4m3fn) for each in squares("cuda", 64))
    scale = torch.ones((), device="cuda")
    scaled = torch.compile(lambda: torch._scaled_mm(a, b.t(), scale, scale, out_dtype=torch.bfloat16))
    assert serve("cuda", scaled, 2e-2)[1] == 1
