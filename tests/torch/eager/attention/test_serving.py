"""scaled_dot_product_attention with plans served, and on a GPU at lengths that keep changing."""

from functools import partial

import pytest
import torch
from msgspec.structs import replace
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import pretune.torch
from pretune.ops import planner
from pretune.ops.table import open_backend
from pretune.schema.between import covering
from pretune.schema.plan import CudnnAttentionPlan, PyTorchPlan
from pretune.schema.record import Policy
from pretune.torch import control
from pretune.torch.eager import override
from pretune.torch.eager.attention import new_lengths
from tests.support import records
from tests.support.attention import attention
from tests.support.pytorch import DEVICES, assert_same, recorded
from tests.support.pytorch import attention_kernels as kernels
from tests.support.ranges import tune_favouring
from tests.support.tuning import keep, search

on_each_device = pytest.mark.parametrize("device", DEVICES)
HALF = torch.float16
SLOW = replace(records.BASELINE, time_us=2000.0, flushed_us=2001.0)  # so that a plan repays its host time


def tensors(device, length=48, kv_heads=4, kv_len=None, batch=2, grad=True, dtype=HALF):
    torch.manual_seed(length)
    shapes = [(batch, length, 4, 64), *[(batch, kv_len or length, kv_heads, 64)] * 2]
    return [torch.randn(shape, device=device, dtype=dtype).transpose(1, 2).requires_grad_(grad) for shape in shapes]


def padding(device, length=48):
    lengths = torch.tensor([length, length - 9], device=device)
    return (torch.arange(length, device=device) < lengths[:, None])[:, None, None].expand(2, 1, length, length)


def gradients(y, inputs):
    """Of a contiguous dy. PyTorch 2.11's cuDNN plan keeps its first dy's strides, and is wrong for any others."""
    dy = torch.linspace(-1, 1, y.numel(), device=y.device).reshape(y.shape).to(y.dtype)
    return [each.contiguous() for each in torch.autograd.grad(y, inputs, dy)]


def both_passes(function, inputs, *rest, **named):
    y = function(*inputs, *rest, **named)
    return [y, *gradients(y, inputs)] if y.requires_grad else [y]


def plant(device, function, plan=None, baseline=SLOW):
    """Keep a winner for each problem that the function poses. Returns PyTorch's result and the problems."""
    theirs, problems = recorded(device, function)
    backend = open_backend(0 if device == "cuda" else "cpu")
    for problem in (each for each in problems if each.op == "attention"):
        plans = [plan or next(planner.defaults(backend, problem, Policy())).plan]
        keep(records.tuned(problem, backend.target.id, plans, baseline=baseline))
    return theirs, problems


def check_served(device, function, plan=None, calls=1):
    theirs, problems = plant(device, function, plan)
    pretune.torch.enable(device=device)
    assert_same(function(), theirs, 4e-3)
    assert pretune.torch.stats()["served"] == calls
    return problems


def fused(device):
    qkv = torch.randn(2, 48, 3, 4, 64, device=device, dtype=HALF, requires_grad=True)
    return partial(both_passes, lambda qkv: sdpa(*qkv.permute(2, 0, 3, 1, 4), scale=0.2), [qkv])


def tokens_first(device):
    """As nn.MultiheadAttention has them. Its next step is a view of the result."""
    inputs = [torch.randn(48, 2, 4, 64, device=device, dtype=HALF, requires_grad=True) for _ in "qkv"]
    return partial(both_passes, lambda *given: sdpa(*(each.permute(1, 2, 0, 3) for each in given)), inputs)


def decoding(device):
    q, k, v = tensors(device, 1, 2, 99, grad=False)
    return partial(sdpa, q, k.contiguous(), v.contiguous(), enable_gqa=True, scale=64**-0.5)


CALLS = {
    "causal": lambda device: partial(both_passes, sdpa, tensors(device, kv_heads=2), is_causal=True, enable_gqa=True),
    "padded": lambda device: partial(both_passes, sdpa, tensors(device), padding(device)),
    "biased": lambda device: partial(
        sdpa, *tensors(device, 49, grad=False), torch.randn(1, 4, 49, 60, device=device, dtype=HALF)[..., :49]
    ),
    "fused": fused,
    "tokens first": tokens_first,
    "decoding": decoding,
}
FIELDS = {
    "causal": {"kv_heads": 2, "causal": True, "training": True},
    "padded": {"mask": "bool", "mask_axes": "bk", "training": True},
    "biased": {"q_len": 49, "mask": "additive", "mask_axes": "hqk"},
    "fused": {"scale": 0.2, "training": True, **{f"{name}_strides": (0, 0, 768) for name in "qkv"}},
    "tokens first": {"training": True, **{f"{name}_strides": (256, 0, 512) for name in "qkv"}},
    "decoding": {"q_len": 1, "kv_len": 99, "kv_heads": 2, "heads_first": "kv"},
}


@on_each_device
@pytest.mark.parametrize("name", CALLS)
def test_a_call_poses_its_problem_and_is_served(device, name):
    assert check_served(device, CALLS[name](device)) == {attention(**{"dtype": "f16", "q_len": 48} | FIELDS[name]): 1}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "plan"),
    [
        *((name, PyTorchPlan("efficient")) for name in ("padded", "biased", "fused", "decoding")),
        *((name, PyTorchPlan("flash")) for name in ("causal", "tokens first", "decoding")),
        *((name, CudnnAttentionPlan(capacity=(2, 128, 128))) for name in ("padded", "fused")),
    ],
    ids=str,
)
def test_every_kind_of_plan_is_served(name, plan):
    check_served("cuda", CALLS[name]("cuda"), plan)


@on_each_device
def test_under_autocast_and_inference_mode(device):
    inputs = tensors(device, dtype=torch.float32)

    def run():
        with torch.autocast(device, HALF):
            y = sdpa(*inputs)
            with torch.inference_mode():
                inferred = sdpa(*inputs)
        return y, inferred, gradients(y, inputs)

    assert {(each.dtype, each.training) for each in check_served(device, run, calls=2)} == {
        ("f16", True),
        ("f16", False),
    }


def checkpointed(inputs, reentrant, between=lambda: None):
    """Gradients of a call, checkpointed unless `reentrant` is None. Only a GPU has a fused kernel with dropout."""
    torch.manual_seed(1)
    call, leaves = partial(sdpa, dropout_p=0.3 * inputs[0].is_cuda), [each.detach().requires_grad_() for each in inputs]
    y = call(*leaves) if reentrant is None else checkpoint(call, *leaves, use_reentrant=reentrant)
    between()
    y.square().sum().backward()
    return y, [each.grad for each in leaves]


@on_each_device
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_dropout(device, reentrant):
    inputs = tensors(device)
    plant(device, partial(checkpointed, inputs, None))
    pretune.torch.enable(device=device)
    assert_same(checkpointed(inputs, reentrant), checkpointed(inputs, None), 2e-3)
    assert pretune.torch.stats()["served"] == 3
    assert not torch.equal(sdpa(*inputs, dropout_p=0.3), sdpa(*inputs, dropout_p=0.3))


@on_each_device
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_plan_that_arrives_before_a_recomputation_waits_for_the_next_step(device, reentrant):
    inputs = tensors(device)
    theirs, _ = plant(device, partial(checkpointed, inputs, None))
    pretune.torch.enable(device=device, wait=False)
    router, late = control.current.router, []
    router.resolve_soon = late.append

    def arrive():
        for route in late:
            route.pose(None)
            router._resolve(route)

    assert_same(checkpointed(inputs, reentrant, arrive), theirs, 2e-3)
    assert pretune.torch.stats()["served"] == 0
    checkpointed(inputs, reentrant)
    assert pretune.torch.stats()["served"] == 2


@on_each_device
def test_the_backward_pass_outlasts_disabling_and_takes_saved_tensors_in_any_layout(device):
    inputs = tensors(device)
    theirs, _ = plant(device, partial(both_passes, sdpa, inputs))
    pretune.torch.enable(device=device)

    def forward(*inputs):
        with torch.autograd.graph.saved_tensors_hooks(lambda each: each.detach().contiguous(), lambda each: each):
            y = sdpa(*inputs)
        pretune.torch.disable()
        return y

    assert_same(both_passes(forward, inputs), theirs, 4e-3)
    assert pretune.torch.stats()["served"] == 1


@on_each_device
def test_an_unaligned_gradient_is_taken_and_a_second_derivative_refused(device):
    inputs = tensors(device, 43)
    dy = torch.randn(1 + inputs[0].numel(), device=device, dtype=HALF)[1:].view(2, 43, 4, 64).transpose(1, 2)

    def run(dy, **options):
        return [each.contiguous() for each in torch.autograd.grad(sdpa(*inputs), inputs, dy, **options)]

    theirs, _ = plant(device, partial(run, dy.contiguous()))
    pretune.torch.enable(device=device)
    assert_same(run(dy), theirs, 4e-3)
    with pytest.raises(RuntimeError, match=r"derivative for .* is not implemented"):
        run(dy.clone().requires_grad_(), create_graph=True)[0].sum().backward()
    assert pretune.torch.stats()["served"] == 2


@on_each_device
def test_what_the_program_chooses_or_transforms_is_left_to_pytorch(device):
    inputs = tensors(device)
    run = partial(both_passes, sdpa, inputs)
    theirs, _ = plant(device, run)
    pretune.torch.enable(device=device)
    every = [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]
    for context in (sdpa_kernel(SDPBackend.FLASH_ATTENTION), sdpa_kernel(every, True), FlopCounterMode(display=False)):
        with context:
            assert_same(run()[1:], theirs[1:], 4e-3)
    torch.func.grad(lambda q: sdpa(q, *inputs[1:]).float().sum())(inputs[0])
    bias = torch.zeros(2, 4, 48, 48, device=device, dtype=HALF, requires_grad=True)
    assert torch.autograd.grad(sdpa(*inputs, bias).square().sum(), bias)[0].any()
    sdpa(*(each[0] for each in inputs))
    with pytest.raises(RuntimeError, match="same dtype"):
        sdpa(inputs[0].float(), *inputs[1:])
    torch.use_deterministic_algorithms(True)
    assert_same(run(), theirs, 4e-3)
    assert pretune.torch.stats()["served"] == 0


@on_each_device
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torch_compile_traces_it_whole_while_enabled_and_after(device):
    inputs = tensors(device)
    theirs, _ = plant(device, partial(both_passes, sdpa, inputs))
    for switch in (partial(pretune.torch.enable, device=device), pretune.torch.disable):
        switch()
        torch.compiler.reset()
        compiled = torch.compile(lambda *inputs: sdpa(*inputs), backend="aot_eager", fullgraph=True, dynamic=True)
        assert_same(both_passes(compiled, inputs), theirs, 4e-3)
        with torch.inference_mode():
            assert_same(compiled(*inputs), theirs[0], 4e-3)


@on_each_device
@pytest.mark.parametrize("masked", [False, True])
def test_lengths_in_a_tuned_range_are_served_with_no_compiling(device, masked, monkeypatch):
    def run(length):
        mask = padding(device, length) if masked else None
        return both_passes(sdpa, tensors(device, length), mask, is_causal=not masked)

    (span,) = covering(recorded(device, lambda: [run(length) for length in (100, 170)])[1])
    tuned = tune_favouring(
        device if device == "cpu" else 0, span, lambda plan, _: hasattr(plan, "capacity"), effort="quick"
    )
    print(tuned.record.plans, [(held.box, held.plans) for held in tuned.record.ranges], tuned.record.evidence)
    keep(tuned)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        theirs = [run(length) for length in (100, 129, 170)]
    if device == "cuda":
        forbid_compiling(monkeypatch)
    pretune.torch.enable(device=device)
    assert_same([run(length) for length in (100, 129, 170)], theirs, 4e-3)
    assert pretune.torch.stats()["served"] == 3 and not kernels(partial(run, 131))
    if device == "cuda":
        monkeypatch.setattr(new_lengths.AttentionSize, "break_even_calls", 1)
        assert [kernels(partial(run, 133)) for _ in range(2)] == [set(), {"cudnn"}]


def forbid_compiling(monkeypatch):
    monkeypatch.setattr("pretune.ops.attention.cudnn.library.attention_graph", lambda *_, **__: pytest.fail("compiled"))
    monkeypatch.delattr("pretune.backends.cuda.compiler.compile_source")


def captured(function):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        function()
    with torch.cuda.graph(graph, stream=stream):
        results = function()
    graph.replay()
    return graph, results


@pytest.mark.gpu
def test_a_graph_holds_both_passes_and_draws_new_dropout():
    def run(dropout):
        return both_passes(sdpa, [each.detach().requires_grad_() for each in inputs], mask, dropout)

    inputs, mask = tensors("cuda"), padding("cuda")
    (theirs, _), _ = plant("cuda", lambda: (run(0.0), run(0.5)))
    pretune.torch.enable()
    assert_same(captured(partial(run, 0.0))[1], theirs, 4e-3)
    graph, (y, *_) = captured(partial(run, 0.5))
    before = y.clone()
    graph.replay()
    assert not torch.equal(before, y) and pretune.torch.stats()["served"] == 4


@pytest.mark.gpu
@pytest.mark.parametrize("masked", [False, True])
def test_new_lengths_avoid_cudnn_until_one_stays(masked, monkeypatch):
    def run(length):
        inputs = tensors("cuda", length, kv_heads=4 if masked else 2)
        return both_passes(sdpa, inputs, padding("cuda", length) if masked else None, enable_gqa=True)

    if kernels(partial(run, 40)) != {"cudnn"}:
        pytest.skip("on this GPU, PyTorch does not choose cuDNN")
    theirs, other = run(43), {"efficient" if masked else "flash"}
    monkeypatch.setattr(new_lengths.AttentionSize, "break_even_calls", 3)
    pretune.torch.enable()
    assert [kernels(partial(run, length)) for length in (40, 41, 42, 40)] == [{"cudnn"}, {"cudnn"}, other, {"cudnn"}]
    assert_same(run(43), theirs, 4e-3)
    assert [kernels(partial(run, 43)) for _ in range(3)] == [other, other, {"cudnn"}]
    assert pretune.torch.stats()["missed"] == 8


@pytest.mark.gpu
@pytest.mark.parametrize("masked", [False, True])
def test_decoding_looks_few_lengths_up_and_runs_no_plan_of_another_length(masked):
    def run(keys):
        q, k, v = tensors("cuda", 1, 4 if masked else 2, keys, grad=False)
        mask = padding("cuda", keys)[:, :, :1] if masked else None
        return sdpa(q, k.contiguous(), v.contiguous(), mask, enable_gqa=True)

    if kernels(partial(run, 61)) != {"cudnn"}:
        pytest.skip("on this GPU, PyTorch does not choose cuDNN")
    plant("cuda", partial(run, 64))
    with sdpa_kernel(SDPBackend.MATH):
        theirs = [run(keys).float() for keys in range(61, 100)]
    assert len(recorded("cuda", lambda: [run(keys) for keys in range(61, 100)])[1]) == 39
    pretune.torch.enable()
    torch.testing.assert_close([run(keys).float() for keys in range(61, 100)], theirs, atol=4e-3, rtol=4e-3)
    assert kernels(partial(run, 100)) == {"efficient" if masked else "flash"}
    assert len({route for each in control.current.overrides for route in each.operator.routes.values()}) == 5


@pytest.mark.gpu
def test_a_server_with_nothing_tuned_keeps_avoiding_cudnn_at_new_lengths():
    def run(length):
        return sdpa(*tensors("cuda", length, grad=False))

    if kernels(partial(run, 40)) != {"cudnn"}:
        pytest.skip("on this GPU, PyTorch does not choose cuDNN")
    pretune.torch.enable(wait=False)
    for length in range(40, 40 + 2 * override.MOST_SIGNATURES_AWAITED):
        run(length)
    assert pretune.torch.stats()["handed_back"] == [] and kernels(partial(run, 300)) == {"flash"}


@pytest.mark.gpu
def test_at_new_lengths_checkpointing_and_graphs_work():
    pretune.torch.enable()
    for length in range(40, 44):
        inputs = tensors("cuda", length)
        assert_same(checkpointed(inputs, length % 2 == 0), checkpointed(inputs, None), 2e-3)

    def run():
        return both_passes(sdpa, [each.detach().requires_grad_() for each in inputs])

    assert_same(captured(run)[1], run(), 4e-3)


@pytest.mark.gpu
def test_a_tuned_plan_is_served_from_its_compiled_form(monkeypatch):
    run = CALLS["padded"]("cuda")
    theirs, (problem,) = recorded("cuda", run)
    tuned = search(0, problem, effort="quick")
    print(tuned.record)
    ranked = next(each for each in tuned.record.plans if isinstance(each.plan, CudnnAttentionPlan))
    attachment = tuned.attachments[ranked.attachment]
    keep(records.tuned(problem, tuned.record.target, [ranked.plan], attachment=attachment, baseline=SLOW))
    forbid_compiling(monkeypatch)
    pretune.torch.enable()
    assert_same(run(), theirs, 4e-3)
    assert pretune.torch.stats()["served"] == 1


@on_each_device
@pytest.mark.parametrize("hand_back", [True, False])
def test_a_plan_that_saves_less_than_its_host_time_is_not_served(device, hand_back):
    run = partial(both_passes, sdpa, tensors(device))
    plant(device, run, baseline=replace(records.BASELINE, compiled=True, build_us=3_000_000))
    pretune.torch.enable(device=device, hand_back=hand_back)
    run()
    assert pretune.torch.stats()["served"] == (not hand_back)


@pytest.mark.gpu
def test_with_no_layer_to_call_it_back_the_override_waits_until_it_has_cost_a_build():
    inputs = tensors("cuda", grad=False)
    if kernels(partial(sdpa, *inputs)) != {"cudnn"}:
        pytest.skip("on this GPU, PyTorch does not choose cuDNN")
    pretune.torch.enable()
    for calls, is_handed_back in ((3000, False), (1200, True)):
        for _ in range(calls):
            sdpa(*inputs)
        assert bool(pretune.torch.stats()["handed_back"]) == is_handed_back


@on_each_device
def test_a_gradient_penalty_gets_pytorchs_value_or_its_error(device):
    def penalized(*inputs):
        (slope,) = torch.autograd.grad(sdpa(*inputs).float().square().sum(), inputs[0], create_graph=True)
        return torch.autograd.grad(slope.float().square().sum() + inputs[1].float().sum(), inputs[1])

    fused_call, spelled_out = tensors(device), [each[None] for each in tensors(device, dtype=torch.float32)]
    theirs = penalized(*spelled_out)
    plant(device, partial(both_passes, sdpa, fused_call))
    for switch in (pretune.torch.disable, partial(pretune.torch.enable, device=device)):
        switch()
        with pytest.raises(RuntimeError, match=r"derivative for .* is not implemented"):
            penalized(*fused_call)
        assert_same(penalized(*spelled_out), theirs, 1e-3)
    assert pretune.torch.stats()["served"] == 1


@on_each_device
def test_a_gradient_that_is_a_tensor_subclass_is_unwrapped(device):
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    inputs = tensors(device)
    dy = torch.randn(inputs[0].shape, device=device, dtype=HALF)

    def run():
        y = sdpa(*inputs)
        y.register_hook(AsyncCollectiveTensor)
        return [(each + 0).contiguous() for each in torch.autograd.grad(y, inputs, dy)]

    check_served(device, run)


@on_each_device
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_batched_gradients(device):
    q, k, v = tensors(device, 8, batch=1)
    dys = torch.randn(3, *q.shape, device=device, dtype=HALF)

    def run():
        batched = torch.autograd.grad(sdpa(q, k, v), (q, k, v), dys, is_grads_batched=True)
        jacobian = torch.autograd.functional.jacobian(lambda v: sdpa(q, k, v)[0, 0, 0, :4], v, vectorize=True)
        return [each.contiguous() for each in (*batched, jacobian)]

    check_served(device, run, calls=2)


@on_each_device
def test_a_boolean_mask_may_be_refilled_before_the_backward_pass(device):
    inputs = tensors(device)

    def forward(*inputs):
        mask = padding(device).contiguous()
        y = sdpa(*inputs, mask)
        mask.fill_(True)
        return y

    check_served(device, partial(both_passes, forward, inputs))


@on_each_device
def test_layers_share_an_additive_mask(device):
    inputs, mask, saved = tensors(device), torch.randn(2, 1, 48, 48, device=device, dtype=HALF), []
    plant(device, partial(sdpa, *inputs, mask))
    pretune.torch.enable(device=device)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each.detach(), lambda each: each):
        sdpa(*inputs, mask)
    assert {each.data_ptr() for each in saved if each.shape == mask.shape} == {mask.data_ptr()}
    assert pretune.torch.stats()["served"] == 1


@on_each_device
def test_negated_views_are_read_negated(device):
    q, k, v = inputs = tensors(device)
    dy = torch.randn(q.shape, device=device, dtype=HALF)

    def run():
        gradients = torch.autograd.grad(sdpa(*inputs), inputs, dy._neg_view())
        return sdpa(q, k, v._neg_view()), [each.contiguous() for each in gradients]

    theirs, _ = plant(device, run)
    pretune.torch.enable(device=device)
    assert_same(run(), theirs, 4e-3)
    assert pretune.torch.stats()["served"] >= 1


@on_each_device
def test_a_call_that_pytorch_spells_out_in_products_can_be_viewed_and_changed(device):
    q, k, v = tensors(device, dtype=torch.float64)

    def forward(q, k, v):
        return sdpa(q, k, v[..., :24]).view(8, 48, 24).mul_(2)

    theirs, problems = plant(device, partial(both_passes, forward, [q, k, v]))
    pretune.torch.enable(device=device)
    assert_same(both_passes(forward, [q, k, v]), theirs, 1e-9)
    assert {problem.op for problem in problems} == {"gemm"}


@on_each_device
@pytest.mark.parametrize("training", [False, True])
def test_a_workspace_that_cannot_be_had_fails_no_call(device, training):
    def refuse(nbytes, stream):
        raise torch.OutOfMemoryError

    inputs = tensors(device, grad=training)
    theirs, _ = plant(device, partial(both_passes, sdpa, inputs))
    pretune.torch.enable(device=device)

    def forward(*inputs):
        y = sdpa(*inputs)
        (bound,) = (
            each
            for override in control.current.overrides
            for it in override.operator.routes.values()
            for each in it.bound
        )
        bound._borrow, bound.choice.workspace_bytes = refuse, bound.choice.workspace_bytes + (4 << 20)
        return y

    for function in (forward, sdpa, sdpa):
        assert_same(both_passes(function, inputs), theirs, 4e-3)
    assert pretune.torch.stats()["served"] == 1
