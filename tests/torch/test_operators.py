"""Served operators give what PyTorch's give."""

import pytest
import torch
from msgspec.structs import replace
from torch import nn
from torch.nn import functional

import pretune.torch
from tests.support.pytorch import DEVICES, assert_same, check_served, recorded, winners
from tests.support.tuning import keep

pytestmark = pytest.mark.parametrize("device", DEVICES)


def normal(device, *shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


def with_gradients(layer, x):
    x = x.detach().requires_grad_()
    y = layer(x)
    return y, torch.autograd.grad(y, [x, *layer.parameters()], y.detach().sin())


@pytest.mark.parametrize("last", [False, True], ids=["first", "last"])
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv1d(8, 16, 5, 2, 2), (2, 8, 21)),
        (lambda: nn.Conv2d(8, 16, 3, padding=2, dilation=2, bias=False), (2, 8, 9, 10)),
        (lambda: nn.Conv2d(8, 16, (3, 2), groups=2), (2, 8, 9, 10)),
        (lambda: nn.Conv2d(8, 16, 1), (2, 8, 1, 1)),
        (lambda: nn.Conv2d(1, 16, 3, 2), (2, 1, 9, 10)),
        (lambda: nn.Conv3d(4, 8, 3, (1, 2, 2), 1), (2, 4, 5, 6, 7)),
        (lambda: nn.ConvTranspose1d(8, 4, 4, 2, 1), (2, 8, 9)),
        (lambda: nn.ConvTranspose2d(8, 16, 3, 2, 1, output_padding=1, groups=2), (2, 8, 5, 6)),
    ],
)
def test_convolutions_and_their_gradients(device, make, shape, last):
    layer, x = make().to(device), normal(device, *shape)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x
    _, problems = recorded(device, lambda: with_gradients(layer, x))
    if device == "cpu" and last and not problems:
        pytest.skip("the CPU's own kernels give another layout than cuDNN's here")
    assert {problem.direction for problem in problems} == {"forward", "backward_data", "backward_filter"}
    check_served(device, lambda: with_gradients(layer, x))


@pytest.mark.parametrize("last", [False, True], ids=["first", "last"])
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.MaxPool1d(3, 2, 1), (2, 8, 21)),
        (nn.MaxPool2d(3, 2, 1, ceil_mode=True), (2, 8, 12, 16)),
        (nn.MaxPool2d(2), (8, 9, 10)),
        (nn.MaxPool3d((2, 3, 3), 2, (0, 1, 1)), (2, 4, 5, 6, 7)),
        (nn.AvgPool1d(4, 3, 2, count_include_pad=False), (2, 8, 21)),
        (nn.AvgPool2d(3, 2, 1, ceil_mode=True), (2, 8, 12, 16)),
        (nn.AvgPool2d(5), (2, 8, 5, 5)),
        (nn.AvgPool2d(2), (2, 1, 6, 6)),
        (nn.AvgPool3d(3, 2, 1, ceil_mode=True, count_include_pad=False), (2, 4, 5, 6, 7)),
    ],
    ids=str,
)
def test_pooling_and_its_gradient_with_ties_and_nan(device, layer, shape, last):
    x = normal(device, *shape).round()
    x[x == 2] = torch.nan
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x

    def pooled(x=x):
        y = layer(leaf := x.detach().requires_grad_())
        return y, torch.autograd.grad(y, leaf, normal(device, *y.shape))

    if (device, last, type(layer)) == ("cpu", True, nn.AvgPool3d):
        pytest.skip("the CPU's 3-D average gives another layout than the GPU's")
    # On a GPU, PyTorch 2.11 misplaces a padded average's gradient if the channels are last.
    values = pooled(x.contiguous()) if hasattr(layer, "count_include_pad") else None
    assert [problem.direction for problem in check_served(device, pooled, values=values)] == ["forward", "backward"]


def test_a_maximums_indices_are_pytorchs(device):
    x = normal(device, 2, 8, 12, 16, dtype=torch.bfloat16).round()
    x[x == 2], x[x < 0] = torch.nan, -torch.inf
    check_served(device, lambda: functional.max_pool2d(x, 3, 2, 1, return_indices=True), tolerance=0)


def test_one_gradient_is_served_and_the_other_left_to_pytorch(device):
    layer, x = nn.Conv2d(8, 8, 3).to(device), normal(device, 2, 8, 9, 9)
    theirs, problems = recorded(device, lambda: with_gradients(layer, x))
    keep(*winners(device, [problem for problem in problems if problem.direction == "backward_data"]))
    pretune.torch.enable(device=device)
    assert_same(with_gradients(layer, x), theirs, 1e-4)
    assert pretune.torch.stats()["served"] == 1


def test_matrix_products(device):
    a, b, c, bias = (normal(device, *shape) for shape in ((24, 32), (32, 40), (24, 40), (40,)))
    wide, batch = normal(device, 48, 64), normal(device, 3, 24, 32)

    def products():
        return [
            a @ b,
            a.t().contiguous().t() @ b.t().contiguous().t(),
            wide[:24, :32] @ b,
            wide[::2, ::2] @ b,
            torch.mm(a, b, out=torch.zeros(24, 48, device=device)[:, :40]),
            torch.bmm(batch, b.expand(3, 32, 40)),
            torch.bmm(batch, batch.mT, out=torch.empty(3, 24, 24, device=device)),
            functional.linear(batch, b.t(), bias),
            torch.addmm(c, a, b),
            torch.addmm(c[:, :1], a, b),
            torch.addmm(bias, a, b, out=torch.empty_like(c)),
            torch.addmm(total := c.clone(), a, b, out=total),
            c.clone().addmm_(a, b),
            torch.baddbmm(c, batch, b.expand(3, 32, 40)),
            torch._addmm_activation(bias, a, b),
            torch._addmm_activation(c, a, b, out=torch.empty_like(c)),
        ]

    check_served(device, products)


def test_gelu_and_fp8(device):
    if device == "cpu":
        pytest.skip("the CPU's GELU is the erf form, and its FP8 product has other rules")
    a, b, bias = (normal(device, *shape, dtype=torch.bfloat16) for shape in ((32, 64), (48, 64), (48,)))
    scales = torch.tensor(0.5, device=device), torch.tensor([[0.25]], device=device)
    narrow, by_rows = b.to(torch.float8_e4m3fn).t(), functional.ScalingType.RowWise
    rows, columns = normal(device, 32, 1), normal(device, 1, 48)

    def products():
        return [
            torch._addmm_activation(bias, a, b.t(), use_gelu=True),
            torch._scaled_mm(a.to(torch.float8_e4m3fn), narrow, *scales, bias=bias, out_dtype=torch.bfloat16),
            torch._scaled_mm(a.to(torch.float8_e5m2), narrow, *scales, out_dtype=torch.float32),
            torch._scaled_mm(a.to(torch.float8_e4m3fn), narrow, rows, columns, out_dtype=a.dtype, use_fast_accum=True),
            functional.scaled_mm(a.to(torch.float8_e4m3fn), narrow, rows, by_rows, columns, by_rows, bias=bias),
        ]

    check_served(device, products, 1e-2)


def test_what_is_not_ours_passes_through_with_pytorchs_own_errors(device):
    a, b = normal(device, 24, 32), normal(device, 32, 40)
    keep(*winners(device, recorded(device, lambda: (a @ b, torch.addmm(b[0], a, b)))[1]))
    off_alignment = normal(device, 24 * 32 + 1)[1:].view(24, 32)

    def calls():
        return (
            torch.addmm(b[0], a, b, alpha=2),
            a[:0] @ b,
            a.cfloat() @ b.cfloat(),
            off_alignment @ b,
            torch.mm(a, b, out=torch.empty(0, device=device)),
        )

    theirs = calls()
    pretune.torch.enable(device=device)
    for ours, right in zip(calls(), theirs, strict=True):
        assert torch.equal(ours, right)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        torch.mm(a, a)
    with pytest.raises(RuntimeError, match="to have 3 channels"):
        functional.conv2d(normal(device, 1, 2, 5, 5), normal(device, 4, 3, 3, 3))
    assert pretune.torch.stats()["served"] == 0


def small_model(device):
    torch.manual_seed(0)
    layers = nn.Conv2d(8, 8, 3, padding=1), nn.Tanh(), nn.Flatten(), nn.Linear(8 * 36, 16)
    return nn.Sequential(*layers).to(device), normal(device, 8, 8, 6, 6)


def test_autocast(device):
    model, x = small_model(device)

    def step():
        with torch.autocast(device, torch.bfloat16):
            return with_gradients(model, x)

    assert {problem.dtype for problem in check_served(device, step, 2e-2)} == {"bf16"}


def test_double_backward(device):
    model, x = small_model(device)

    def penalty_gradients():
        leaf = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(model(leaf).square().sum(), leaf, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(model.parameters()))

    check_served(device, penalty_gradients, declined=None)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")  # torch.compile's own
def test_torch_compile_and_its_graph_breaks(device):
    model, x = small_model(device)

    @torch.compile(backend="inductor" if device == "cuda" else "aot_eager")
    def step():
        y = model(x)
        torch._dynamo.graph_break()
        return y @ y.t()

    check_served(device, step)


@pytest.mark.filterwarnings("ignore")  # torch.compile's own
def test_a_compilers_trials_are_not_recorded(device):
    x, padded = normal(device, 5, 5), normal(device, 8, 8)

    def backend(graph, _):
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            padded @ padded
        return graph

    assert [problem.m for problem in recorded(device, lambda: torch.compile(lambda: x @ x, backend=backend)())[1]] == [
        5
    ]


def test_the_switches_choose_the_problem(device):
    model, x = small_model(device)
    assert {problem.dtype for problem in recorded(device, lambda: model(x))[1]} == {"f32"}
    torch.backends.cudnn.conv.fp32_precision = "tf32"
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    assert {problem.dtype for problem in recorded(device, lambda: model(x))[1]} == {"tf32"}
    torch.backends.cudnn.enabled = False
    assert [type(problem) for problem in recorded(device, lambda: model(x))[1]] == [pretune.Gemm]


def test_deterministic_mode_rules_plans_out(device):
    a = normal(device, 32, 32, dtype=torch.bfloat16)
    (tuned,) = winners(device, recorded(device, lambda: a @ a)[1])
    keep(replace(tuned, record=replace(tuned.record, plans=(replace(tuned.record.best, deterministic=False),))))
    pretune.torch.enable(device=device)
    a @ a
    torch.use_deterministic_algorithms(True)
    a @ a
    assert pretune.torch.stats() == {"served": 1, "passed": 1, "missed": 0, "handed_back": []}


def test_graph_capture_and_side_streams(device):
    if device == "cpu":
        pytest.skip("the CPU has no streams")
    model, x = small_model(device)

    def replayed():
        static, graph, side = torch.zeros_like(x), torch.cuda.CUDAGraph(), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            with_gradients(model, static)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph, stream=side):
            results = with_gradients(model, static)
        static.copy_(x)
        graph.replay()
        torch.cuda.synchronize()
        return results[0].detach().clone(), [each.clone() for each in results[1]]

    check_served(device, replayed)
