"""Layers are served at their gates, and nothing else changes for the program. Each test runs with the overrides out."""

import copy
import io
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import pretune.torch
from pretune.torch import control
from pretune.torch.eager.layers import gates
from tests.support.pytorch import DEVICES, assert_same, recorded, through_gates_alone, winners
from tests.support.ranges import made_up
from tests.support.redis_server import eventually
from tests.support.tuning import keep

pytestmark = pytest.mark.parametrize("device", DEVICES)
FORWARD, BOTH_PASSES = 6, 13  # calls in a step of the model below


def model_on(device):
    torch.manual_seed(0)
    images = nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.MaxPool2d(2), nn.GroupNorm(2, 8)
    return nn.Sequential(*images, nn.Flatten(2), nn.Linear(16, 16), nn.ELU(inplace=True), nn.LayerNorm(16)).to(device)


def drawn(device, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(device)


def images(device):
    return drawn(device, 4, 8, 8, 8).requires_grad_()


def step(model, x, call=None):
    y = (call or model)(x)
    y.backward(drawn(y.device, *y.shape).to(y.dtype))
    return y, x.grad, [each.grad for each in model.parameters()], list(model.buffers())


def plan_for(device, program, wanted=lambda problem: True):
    """PyTorch's own result, after storing plans for the program."""
    keep(*winners(device, filter(wanted, recorded(device, program)[1])))
    return program()


def enable(device, **options):
    pretune.torch.enable(device=device, hand_back=False, **options)
    through_gates_alone()


def check(device, program, served, tolerance=2e-4, wanted=lambda problem: True):
    theirs = plan_for(device, program, wanted)
    enable(device)
    assert_same(program(), theirs, tolerance)
    found = pretune.torch.stats()["served"]
    assert found > 0 if served is None else found == served


LAYERS = {
    "linear": (lambda: nn.Linear(16, 24), (8, 16), 3),
    "linear of tokens": (lambda: nn.Linear(16, 24, bias=False), (2, 3, 4, 16), 3),
    "frozen linear": (lambda: nn.Linear(16, 24).requires_grad_(False), (2, 4, 16), 2),
    "conv1d": (lambda: nn.Conv1d(8, 8, 3, 2), (2, 8, 9), 2),
    "reflected conv2d": (lambda: nn.Conv2d(8, 8, 3, 1, 2, 2, 2, padding_mode="reflect"), (2, 8, 6, 6), 2),
    "conv3d": (lambda: nn.Conv3d(8, 8, 2), (2, 8, 3, 4, 4), 2),
    "transposed": (lambda: nn.ConvTranspose2d(8, 16, 3, 2, 1, 1, groups=2), (2, 8, 4, 4), 2),
    "maximum": (lambda: nn.MaxPool2d(3, 2, ceil_mode=True), (2, 8, 6, 6), 2),
    "average": (lambda: nn.AvgPool2d(3, 2, 1, count_include_pad=False), (2, 8, 6, 6), 2),
    "cumulative batch norm": (lambda: nn.BatchNorm1d(8, momentum=None), (4, 8, 6), 2),
    "frozen batch norm": (lambda: nn.BatchNorm2d(8).eval(), (4, 8, 2, 3), 2),
    "instance norm": (lambda: nn.Sequential(nn.InstanceNorm2d(8, affine=True), nn.ELU(inplace=True)), (3, 8, 2, 3), 2),
    "plain instance norm": (lambda: nn.InstanceNorm1d(8), (8, 6), 2),
    "layer norm": (lambda: nn.LayerNorm((4, 8), bias=False), (2, 4, 8), 2),
    "group norm": (lambda: nn.GroupNorm(2, 8), (2, 8, 6), 2),
    "rms norm": (lambda: nn.RMSNorm(16), (2, 4, 16), 2),
    "plain rms norm": (lambda: nn.RMSNorm((4, 8), 0.5, elementwise_affine=False), (2, 4, 8), 2),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_served_in_both_passes_and_in_inference(device, name):
    make, shape, calls = LAYERS[name]
    if "rms" in name and device == "cpu":
        pytest.skip("PyTorch spells it out on the CPU")

    def program():
        torch.manual_seed(0)
        layer = make().to(device)
        found = [step(layer, drawn(device, *shape).requires_grad_()) for _ in range(2)]
        with torch.inference_mode():
            return found, layer.eval()(drawn(device, *shape))

    check(device, program, 2 * calls + 1)
    assert pretune.torch.stats()["missed"] == pretune.torch.stats()["passed"] == 0


@pytest.mark.parametrize("direction", ["forward", "backward_data", "backward_filter"])
def test_one_plan_serves_its_pass_and_pytorch_makes_the_others(device, direction):
    def program():
        return step(model_on(device)[:1].append(nn.ELU(inplace=True)), images(device))

    check(device, program, 1, wanted=lambda problem: problem.direction == direction)


def test_layers_that_differ_only_in_an_option_or_a_bias_are_told_apart(device):
    def program():
        torch.manual_seed(0)
        layers = [nn.Conv2d(8, 8, 3, stride, bias=bias).to(device) for stride in (1, 2) for bias in (False, True)]
        layers.append(pool := nn.MaxPool2d([2, 2]))
        with torch.no_grad():
            found = [layer(images(device)) for _ in range(2) for layer in layers]
            pool.kernel_size[0] = 4
            return found, pool(images(device)), layers[0](images(device).to(memory_format=torch.channels_last))

    check(device, program, 12)


def test_autocast_gives_pytorchs_types(device):
    def program():
        model = model_on(device)
        return step(model, images(device), torch.autocast(device, torch.bfloat16)(model))

    check(device, program, None, 5e-2)


def test_autocast_casts_a_weight_once_in_a_region_and_never_keeps_it_stale(device):
    layer, x = nn.Linear(16, 16, bias=False).to(device), torch.ones(8, 16, device=device, requires_grad=True)
    plan_for(device, torch.autocast(device, torch.bfloat16)(lambda: layer(x)))
    enable(device)
    for value in (1, 2):
        layer.weight.data.fill_(value)
        with torch.autocast(device, torch.bfloat16):
            first, second = layer(x), layer(x)
            assert first.grad_fn.next_functions[1][0] is second.grad_fn.next_functions[1][0]
            nn.init.constant_(layer.weight, 4)
            assert second.eq(16 * value).all() and layer(x).eq(64).all()
    assert pretune.torch.stats()["served"] == 6


def with_hooks(model):
    model[0].register_forward_pre_hook(lambda _, given: given[0] * 2)
    model[0].register_forward_hook(lambda _, given, y: y + given[0])
    model[1].register_full_backward_hook(lambda _, dx, dy: (dx[0] * 3,))
    model[5].weight.register_hook(lambda grad: -grad)


def parametrized(model):
    nn.utils.parametrizations.weight_norm(model[0], dim=1)
    nn.utils.parametrizations.weight_norm(model[5])


def subclassed(model):
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x + 1)

    model[5].__class__ = Doubled


def replaced(model):
    model(images(model[0].weight.device).detach())
    model[5].weight = nn.Parameter(model[5].weight.detach().flip(0))
    model[0].weight.data = model[0].weight.data * 2


def tied(model):
    model.append(nn.Linear(16, 16).to(model[0].weight.device))[-1].weight = model[5].weight
    model[-1].bias = model[5].bias


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    assert b"pretune" not in file.getvalue()
    return pickle.loads(pickle.dumps(model))


def frozen_stem(model):
    model[0].requires_grad_(False)


@pytest.mark.parametrize(
    ("change", "more"),
    [(with_hooks, 0), (parametrized, 0), (subclassed, 0), (replaced, FORWARD), (tied, 3), (copy.deepcopy, 0),
     (saved_and_loaded, 0), (frozen_stem, 0)],
)  # fmt: skip
def test_a_model_may_be_changed_and_copied(device, change, more):
    def program():
        model = model_on(device)
        return step(change(model) or model, images(device))

    keep(*winners(device, recorded(device, lambda: step(model_on(device), images(device)))[1]))
    check(device, program, BOTH_PASSES + more)


def test_what_pytorch_does_not_save_may_be_overwritten_and_what_it_saves_may_not(device):
    def program():
        torch.manual_seed(0)
        layer, x = nn.Linear(16, 16).to(device), drawn(device, 8, 16).requires_grad_()
        y = layer(hidden := x + 1)
        hidden.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()
        y = layer.requires_grad_(False)(hidden := x + 1)
        hidden.zero_(), layer.bias.zero_()
        layer.weight.data = layer.weight.new_empty(0)  # as offloading does
        return torch.autograd.grad(y, x, y.detach())

    check(device, program, 3)


def test_only_the_gradients_that_are_asked_for_are_computed(device):
    def program():
        y = model_on(device)[5](x := drawn(device, 8, 16).requires_grad_())
        return torch.autograd.grad(y, x, y.detach())

    check(device, program, 2)
    assert pretune.torch.stats()["missed"] == 0


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    def program():
        model = model_on(device)
        return step(model, images(device), lambda x: checkpoint(model, x, use_reentrant=reentrant))

    check(device, program, (FORWARD + BOTH_PASSES) * reentrant)


def test_second_derivatives(device):
    def program():
        model, x = model_on(device), images(device)
        (dx,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        return dx, torch.autograd.grad(dx.square().sum(), [x, *model.parameters()])

    check(device, program, None, 2e-3)


@pytest.mark.parametrize("name", ["rms", "instance"])
def test_second_derivatives_of_another_norm(device, name):
    def program():
        layer, x = (nn.RMSNorm(8) if name == "rms" else nn.InstanceNorm2d(8, affine=True)).to(device), images(device)
        step(layer, x)  # PyTorch's differentiable backward pass poses no problem
        gradients = torch.autograd.grad(layer(x).sin().sum(), [x, layer.weight], create_graph=True)
        return gradients, torch.autograd.grad(gradients[0].square().sum(), [x, layer.weight])

    check(device, program, 0 if (name, device) == ("rms", "cpu") else None, 2e-3)


def test_batched_gradients(device):
    def program():
        y = model_on(device)[5](x := drawn(device, 8, 16).requires_grad_())
        return torch.autograd.grad(y, x, drawn(device, 3, 8, 16), is_grads_batched=True)

    check(device, program, 1)


@contextmanager
def one_rank(device):
    backend = "nccl" if device == "cuda" else "gloo"
    with pytest.MonkeyPatch.context() as patch:
        for library in ("GLOO", "NCCL"):
            patch.setenv(f"{library}_SOCKET_IFNAME", "lo")
        torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
        try:
            yield
        finally:
            torch.distributed.destroy_process_group()


def sharded(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(model[0].weight.device.type, (1,))
    for part in (model[0], model):
        fully_shard(part, mesh=mesh, reshard_after_forward=True)
    return model


@pytest.mark.filterwarnings("ignore")  # FSDP2's own
@pytest.mark.parametrize("wrap", [nn.parallel.DistributedDataParallel, sharded])
def test_distributed_training(device, wrap):
    def program():
        model = wrap(model_on(device))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(2):
            y, dx, *_ = step(model, images(device))
            optimizer.step()
        return y, dx

    with one_rank(device):
        check(device, program, 2 * BOTH_PASSES, 2e-3)


def test_data_parallel_replicas_use_their_own_weights_on_their_own_threads(device):
    def program():
        model, replicas = model_on(device), []
        for scale in (1, 2, 3):
            replica = model[5]._replicate_for_data_parallel()
            replica.weight, replica.bias = model[5].weight * scale, model[5].bias * scale
            replicas.append(replica)
        x = drawn(device, 8, 16).requires_grad_()
        with ThreadPoolExecutor(3) as threads:
            found = list(threads.map(lambda replica: [replica(x) for _ in range(20)][-1], replicas))
        return found, torch.autograd.grad(found, [x, model[5].weight], [each.detach() for each in found])

    check(device, program, 66)


def dual(model, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(model[0](forward_ad.make_dual(x, x.flip(0)))))


def under_a_dispatch_mode(model, x):
    class Negated(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), named=None):
            result = function(*arguments, **named or {})
            return -result if function is torch.ops.aten.convolution.default else result

    with Negated():
        return model(x)


def under_a_function_mode(model, x):
    class Negated(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), named=None):
            result = function(*arguments, **named or {})
            return -result if function is functional.linear else result

    with Negated():
        return model(x)


def with_a_patched_function(model, x):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(functional, "conv2d", lambda *given: -torch.conv2d(*given))
        return model[0](x)


def with_another_librarys_kernel(model, x):
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("convolution", lambda x, *_: x + 1, x.device.type.upper())
        return model[0](x)


def with_unusual_tensors(model, x):
    class Marked(torch.Tensor):
        pass

    layer, rows = model[5].requires_grad_(False), x.view(4, 8, 64)[..., :16].contiguous()
    nested = torch.nested.nested_tensor([rows[0], rows[1, :3]])
    marked = layer(rows.as_subclass(Marked))
    assert type(marked) is Marked
    found = marked.as_subclass(torch.Tensor), layer(torch._neg_view(rows)), layer(nested).unbind()
    layer.weight = nn.Parameter(layer.weight.to_sparse_csr(), requires_grad=False)
    try:
        return found, layer(rows)
    except (RuntimeError, NotImplementedError):
        return found


def with_other_layers(model):
    """Whose functions have no gate, in files that have some."""
    padded = nn.Conv1d(8, 8, 3, padding=1, padding_mode="reflect", device=model[0].weight.device)
    return model.extend([padded, nn.MaxPool1d(2), nn.AvgPool2d(2), nn.AdaptiveAvgPool1d(2)])


def graph_of(traced):
    return torch.tensor(list(str(traced.graph).encode()))


def exported(model, x):
    torch.backends.cudnn.conv.fp32_precision = "tf32"  # or else export refuses the switches
    try:
        return graph_of(torch.export.export(model, (x,)))
    finally:
        torch.backends.cudnn.conv.fp32_precision = "ieee"


TRANSFORMS = {
    "script": lambda model, x: torch.jit.script(with_other_layers(model))(x),
    "trace": lambda model, x: torch.jit.trace(model, x, check_trace=False)(x + 1),
    "fx": lambda model, x: graph_of(torch.fx.symbolic_trace(model[0])),
    "export": exported,
    "compile": lambda model, x: torch.compile(with_other_layers(model), backend="aot_eager", fullgraph=True)(x),
    "vmap": lambda model, x: torch.func.vmap(model)(torch.stack([x, x + 1])),
    "grad": lambda model, x: torch.func.grad(lambda x: model(x).sin().sum())(x),
    "dual": dual,
    "dispatch mode": under_a_dispatch_mode,
    "function mode": under_a_function_mode,
    "patched function": with_a_patched_function,
    "another library": with_another_librarys_kernel,
    "unusual tensors": with_unusual_tensors,
}


@pytest.mark.filterwarnings("ignore")  # PyTorch's own
@pytest.mark.parametrize("name", TRANSFORMS)
def test_the_gates_step_aside(device, name):
    """After the same layers were served on the same tensors."""

    def plainly():
        return model_on(device).eval()(images(device).detach())

    def transformed():
        torch.compiler.reset() if name == "compile" else None
        return TRANSFORMS[name](model_on(device).eval(), images(device).detach())

    with torch.no_grad():
        plan_for(device, plainly)
        theirs = transformed()
        enable(device)
        plainly()
        assert_same(transformed(), theirs, 2e-4)
    assert pretune.torch.stats()["served"] == FORWARD


def test_a_graph_of_the_programs_own_holds_served_layers(device):
    if device == "cpu":
        pytest.skip("the CPU has no graphs")

    def program():
        model, x, graph, side = model_on(device), images(device), torch.cuda.CUDAGraph(), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.autograd.grad(model(x).sin().sum(), [x, *model.parameters()])
        with torch.cuda.graph(graph, stream=side):
            y = model(x)
            found = y, torch.autograd.grad(y.sin().sum(), [x, *model.parameters()])
        x.data.mul_(2)
        graph.replay()
        return found

    check(device, program, 2 * BOTH_PASSES, 2e-3)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_pytorchs_layers_back(device):
    check(device, lambda: step(model_on(device), images(device)), BOTH_PASSES)
    if not (child := os.fork()):
        os._exit(int(nn.modules.conv.F is not functional or nn.MaxPool2d(1)(torch.ones(1, 1, 1)).item() != 1))
    assert os.waitpid(child, 0)[1] == 0


def test_disabling_restores_everything_and_a_backward_pass_outlasts_it(device):
    def program():
        model = model_on(device)
        return step(model, images(device), lambda x: (model(x), pretune.torch.disable())[0])

    before = [dict(vars(each)) for each in gates._MODULES], torch.clear_autocast_cache
    plan_for(device, lambda: step(model_on(device), images(device)))
    check(device, program, FORWARD)
    assert ([vars(each) for each in gates._MODULES], torch.clear_autocast_cache) == before


def test_a_switch_that_changes_the_problem_is_noticed(device):
    layer, x = nn.Linear(16, 16).to(device), drawn(device, 8, 16)
    with torch.no_grad():
        plan_for(device, lambda: layer(x))
        enable(device)
        for precision in ("ieee", "tf32", "ieee", "tf32"):
            torch.backends.cuda.matmul.fp32_precision = precision
            layer(x)
    assert pretune.torch.stats() == {"served": 2, "passed": 0, "missed": 2, "handed_back": []}


@pytest.mark.parametrize("trains", [False, True])
def test_each_call_of_an_untuned_layer_is_counted_once_before_and_after_handing_back(device, trains):
    layer, x = nn.Linear(16, 16).to(device), drawn(device, 8, 16).requires_grad_()
    pretune.torch.enable(device=device)
    with nullcontext() if trains else torch.no_grad():
        for _ in range(steps := 30 if trains else 300):
            y = layer(x)
            y.sum().backward() if trains else None
    stats = pretune.torch.stats()
    # But for the two gradients of the step in which the overrides leave.
    assert stats["missed"] == (3 * steps - 2 if trains else steps) and "addmm" in stats["handed_back"]


def test_a_weight_that_is_not_served_at_one_size_or_in_training_is_at_once_in_other_calls(device):
    layer, tuned, untuned = nn.Linear(16, 16).to(device), drawn(device, 4, 16), drawn(device, 8, 16)
    infer = torch.no_grad()(layer)
    keep(*winners(device, recorded(device, lambda: infer(tuned))[1], 10.0, 30.0))
    pretune.torch.enable(device=device)
    through_gates_alone()
    for _ in range(20):
        infer(untuned), infer(untuned), infer(tuned), layer(tuned), layer(tuned), infer(tuned)
    assert pretune.torch.stats()["served"] == 40


def test_a_gate_takes_its_tensors_by_keyword_as_pytorch_does(device):
    x, weight = drawn(device, 4, 16), drawn(device, 8, 16)
    enable(device)
    gate, theirs = nn.modules.linear.F.linear, functional.linear(x, weight)
    assert gate is not functional.linear
    assert torch.equal(gate(x, weight=weight), theirs) and torch.equal(gate(weight=weight, input=x), theirs)


def test_a_gate_with_nothing_to_serve_rests_and_looks_again(device, monkeypatch):
    monkeypatch.setattr(gates, "LOOKED_AT", 200)
    monkeypatch.setattr(gates, "_IDLE_CYCLE", 2000)
    layer, untuned, tuned = nn.Linear(16, 16).to(device), drawn(device, 8, 16), drawn(device, 4, 16)
    with torch.no_grad():
        theirs = layer(tuned)
        keep(*winners(device, recorded(device, lambda: layer(tuned))[1], pytorch_us=50.0))
        pretune.torch.enable(device=device)
        for _ in range(1900):
            layer(untuned)
        assert "addmm" in pretune.torch.stats()["handed_back"] and pretune.torch.stats()["missed"] == 200
        assert_same(torch.stack([layer(tuned) for _ in range(300)]), theirs.expand(300, 4, 16).contiguous(), 1e-4)
    assert pretune.torch.stats()["served"] == 200


@pytest.mark.parametrize(
    ("trains", "pytorch_us", "plan_us", "served"),
    [(False, 8, 6, 0), (False, 20, 10, 1), (False, 400, 360, 1), (True, 30, 10, 0), (True, 40, 10, 3)],
)
def test_a_layer_is_served_only_if_that_saves_more_than_it_costs_the_host(device, trains, pytorch_us, plan_us, served):
    layer, x = nn.Linear(16, 24, bias=False).to(device), drawn(device, 8, 16).requires_grad_()

    def program():
        return step(layer, x) if trains else torch.no_grad()(layer)(x)

    keep(*winners(device, recorded(device, program)[1], float(plan_us), float(pytorch_us)))
    pretune.torch.enable(device=device)
    through_gates_alone()
    program()
    assert pretune.torch.stats()["served"] == served


@pytest.mark.parametrize(("fused_us", "is_fused"), [(300.0, True), (391.0, False), (None, False)])
def test_a_bias_gradient_is_fused_where_that_saves_more_and_is_no_miss_without_a_plan(device, fused_us, is_fused):
    def program():
        torch.manual_seed(0)
        return step(nn.Linear(16, 24).to(device), drawn(device, 2, 4, 16).requires_grad_())

    theirs, problems = recorded(device, program)
    (fused,) = (problem for problem in problems if problem.epilogue == "bgrada")
    keep(*winners(device, problems.keys() - {fused}), *winners(device, [fused] * bool(fused_us), fused_us, 400.0))
    enable(device)
    assert_same(program(), theirs, 2e-4)
    assert pretune.torch.stats() == {"served": 3, "passed": 0, "missed": 0, "handed_back": []}
    assert any("bgrada" in line for line in control.current.counts.plans_used()) == is_fused


def test_a_fused_gradient_is_recorded_only_if_a_backward_pass_comes(device):
    layer = nn.Linear(16, 24).to(device)
    assert [problem.epilogue for problem in recorded(device, lambda: layer(drawn(device, 8, 16)))[1]] == ["bias"]


@pytest.mark.parametrize("view", [lambda dy: dy[:1].expand_as(dy), lambda dy: dy.mT.contiguous().mT, lambda dy: dy])
@pytest.mark.parametrize("shape", [(8, 16), (2, 4, 16)])
def test_a_linear_layer_takes_its_gradient_with_any_strides_and_then_with_others(device, shape, view):
    def program():
        torch.manual_seed(0)
        layer, x, dy = nn.Linear(16, 24).to(device), drawn(device, *shape), drawn(device, *shape[:-1], 24)
        inputs = x.requires_grad_(), *layer.parameters()
        return [torch.autograd.grad(layer(x), inputs, each) for each in (dy, view(dy), dy)]

    check(device, program, 9)


def test_the_overrides_do_not_stay_for_layers_whose_gates_have_declined(device):
    """A backward pass of 120 us, of which its plans save 10."""
    layer, x = nn.Conv2d(8, 8, 1, bias=False).to(device), images(device)
    keep(*winners(device, recorded(device, lambda: step(layer, x))[1], 55.0, 60.0))
    pretune.torch.enable(device=device)
    for _ in range(4):
        step(layer, x)
    assert pretune.torch.stats()["handed_back"] == ["convolution", "convolution_backward"]


def test_in_inference_the_overrides_leave_as_the_third_step_begins(device):
    model, x = nn.Sequential(*(nn.Linear(16, 16) for _ in range(40))).to(device), drawn(device, 8, 16)
    pretune.torch.enable(device=device)
    with torch.no_grad():
        model(model(x))
        assert pretune.torch.stats()["handed_back"] == []
        model[0](x)
    assert pretune.torch.stats()["handed_back"] == ["addmm"]


def test_a_layer_that_meets_a_new_size_has_the_operators_watched_again(device):
    layer, weight = nn.Linear(16, 16).to(device), drawn(device, 16, 16).requires_grad_()
    pretune.torch.enable(device=device)
    for rows in (8, 8, 8, 8, 4):
        was_handed_back = pretune.torch.stats()["handed_back"]
        (layer(drawn(device, rows, 16)) @ weight).sum().backward()
    assert was_handed_back == ["mm", "addmm"] and pretune.torch.stats()["handed_back"] == []


def test_a_new_size_of_a_range_is_built_once_for_all_layers_when_it_has_repaid_that(device):
    if device == "cuda":
        pytest.skip("the range is made up for the cpu target")
    layers, x = [nn.Linear(16, 24, bias=False) for _ in range(60)], drawn(device, 100, 16)
    with torch.no_grad():
        theirs, (problem,) = recorded(device, lambda: [layer(x) for layer in layers])
        keep(made_up((2, 999, "matmul"), problem=problem))  # which saves 10 us a call
        pretune.torch.enable(device=device)
        through_gates_alone()
        assert_same([layer(x) for layer in layers], theirs, 2e-4)
    assert pretune.torch.stats() == {"served": 11, "passed": 49, "missed": 0, "handed_back": []}


def test_without_waiting_a_layer_is_served_once_its_plans_have_come(device):
    def program():
        return step(model_on(device), images(device))

    def served_in_a_step():
        before = pretune.torch.stats()["served"]
        assert_same(program(), theirs, 2e-4)
        return pretune.torch.stats()["served"] - before

    theirs = plan_for(device, program)
    enable(device, wait=False)
    eventually(lambda: served_in_a_step() == BOTH_PASSES)
