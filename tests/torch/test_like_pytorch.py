"""An overridden operator behaves as PyTorch's own does, in the corners too."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from msgspec.structs import replace

import pretune.torch
from pretune import CacheWarning, Gemm
from pretune.ops.gemm import cpu
from pretune.runtime.executor import Executor
from pretune.torch import binding, control
from pretune.torch.eager import override
from tests.support import records
from tests.support.pytorch import DEVICES, check_served, recorded, replaying_at_once, winners
from tests.support.redis_server import eventually
from tests.support.tuning import keep

SQUARE = Gemm(dtype="f32", m=16, n=16, k=16)
pytestmark = pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")


def served_on(device, **options):
    keep(*winners(device, [SQUARE]))
    pretune.torch.enable(device=device, **options)
    return torch.ones(16, 16, device=device)


def served():
    return pretune.torch.stats()["served"]


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_linear_algebra_turns_tf32_off(device):
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    a = torch.randn(64, 64, device=device, requires_grad=True)
    assert {each.dtype for each in recorded(device, lambda: a @ a)[1]} == {"tf32"}
    for function in (lambda: torch.linalg.matrix_power(a, 2), lambda: torch.linalg.svdvals(a).sum().backward()):
        assert {each.dtype for each in recorded(device, function)[1]} == {"f32"}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("theirs_first", [True, False])
def test_another_librarys_override_wins_in_either_order(device, theirs_first, capsys):
    key, library = device.upper(), torch.library.Library("aten", "IMPL")
    a = None if theirs_first else served_on(device)
    original = torch.library.get_kernel("aten::mm", key)
    library.impl("mm", lambda keys, a, b: -original.call_boxed(keys, a, b), key, with_keyset=True)
    try:
        a = served_on(device) if theirs_first else a
        for on in (True, False, True):
            control.current.switch(on=on)
            assert (a @ a)[0, 0] == -16
        torch.bmm(a[None], a[None])
        pretune.torch.disable()
        assert (a @ a)[0, 0] == -16 and "another library's override: mm" in capsys.readouterr().err
    finally:
        library._destroy()
    assert (a @ a)[0, 0] == 16
    assert (served_on(device) @ a)[0, 0] == 16 and served() == 1


def test_pytorchs_own_override_in_python_is_not_another_librarys():
    registry, calls = pytest.importorskip("torch._native.registry"), []
    a = torch.ones(3, 16, 16)
    keep(*winners("cpu", recorded("cpu", lambda: torch.bmm(a, a))[1]))

    def outer_product(left, right):
        calls.append(left.shape)
        return left * right

    registry.register_op_override("triton", "aten", "bmm", "CPU", lambda left, right: left.shape[2] == 1, outer_product)
    registry._register_all_overrides()
    try:
        pretune.torch.enable(device="cpu")
        assert torch.bmm(a, a).eq(16).all() and served() == 1
        assert torch.bmm(a[..., :1], a[:, :1]).eq(1).all() and len(calls) == 1
    finally:
        registry.deregister_op_overrides(disable_dispatch_keys="CPU")
    assert torch.bmm(a[..., :1], a[:, :1]).eq(1).all() and len(calls) == 1


@pytest.mark.parametrize("device", DEVICES)
def test_a_subclass_that_redefines_its_shape_is_left_to_pytorch(device):
    class Shapeless(torch.Tensor):
        shape = property(lambda self: pytest.fail("the shape was read"))

    a = served_on(device)
    assert torch.mm(a.as_subclass(Shapeless), a).sum().item() == 16**3
    torch.mm(a, a, out=torch.empty_like(a).as_subclass(Shapeless))
    assert served() == 0 and torch.mm(torch.nn.Parameter(a), a)[0, 0] == 16 and served() == 1


@pytest.mark.parametrize("device", DEVICES)
def test_a_copy_on_write_input_stays_shared_and_such_an_output_gets_its_own(device):
    a = served_on(device)
    wide = torch.arange(512.0, device=device)
    lazy, out = wide._lazy_clone()[256:].view(16, 16), a._lazy_clone()
    assert torch.equal(torch.mm(lazy, a, out=out)[:, 0], wide[256:].view(16, 16).sum(1))
    assert a.sum() == 256 and served() == 1
    assert torch._C._is_cow_tensor(lazy) or not hasattr(lazy, "const_data_ptr")  # which PyTorch 2.11 lacks


def test_a_fault_in_finding_a_plan_ends_neither_the_program_nor_the_fetching_thread(monkeypatch):
    fetch = Executor.fetch
    monkeypatch.setattr(
        Executor,
        "fetch",
        lambda self, problems, *rest: [1 / (each.m - 8) for each in problems] and fetch(self, problems, *rest),
    )
    for wait in (True, False):
        a = served_on("cpu", wait=wait, hand_back=False)
        with pytest.warns(CacheWarning, match="ZeroDivisionError"):
            assert (a[:8] @ a).sum() == 8 * 256
            eventually(lambda a=a: (a @ a)[0, 0] == 16 and served())


def test_a_short_shortage_of_memory_bars_no_plan(monkeypatch):
    a, working = served_on("cpu"), dict(cpu.ALGORITHMS)
    short = [MemoryError()]

    def matmul(*arguments):
        if short:
            raise short.pop()
        return working["matmul"](*arguments)

    monkeypatch.setitem(cpu.ALGORITHMS, "matmul", matmul)
    monkeypatch.setattr(binding, "SHORT_OF_MEMORY_S", 0.05)
    assert (a @ a)[0, 0] == 16 and served() == 0
    eventually(lambda: (a @ a)[0, 0] == 16 and served())


def test_a_plan_that_was_not_timed_against_pytorch_is_a_miss():
    x = torch.ones(1, 2, 16, 16)
    step = lambda: (x[0, 0] @ x[0, 0], torch.nn.functional.avg_pool2d(x, 2))  # noqa: E731
    for baseline in (None, replace(records.BASELINE, source="library")):
        keep(
            *(
                replace(each, record=replace(each.record, baseline=baseline))
                for each in winners("cpu", recorded("cpu", step)[1])
            )
        )
        pretune.torch.enable(device="cpu")
        step()
        assert pretune.torch.stats() == {"served": 0, "passed": 0, "missed": 2, "handed_back": []}


def test_a_server_with_nothing_tuned_is_handed_back_early_and_a_late_plan_takes_it_again(capsys):
    a = served_on("cpu", wait=False)
    with ThreadPoolExecutor(1) as ended:
        ended.submit(torch.mm, torch.ones(17, 16), a).result()
    for rows in range(17, 17 + override.MOST_SIGNATURES_AWAITED):
        torch.ones(rows, 16) @ a
    assert pretune.torch.stats()["handed_back"] == ["mm"]
    pretune.torch.disable()
    assert "65 missed; handed back to PyTorch: mm (not tuned)" in capsys.readouterr().err
    served_on("cpu", wait=False)
    for rows in range(15 + override.MOST_SIGNATURES_AWAITED, 15, -1):
        torch.ones(rows, 16) @ a
    eventually(lambda: (a @ a)[0, 0] == 16 and served())


@pytest.mark.gpu
def test_a_convolution_that_pytorch_runs_in_its_own_kernel_is_served():
    layer, x = (
        torch.nn.Conv2d(16, 16, 3, padding=1, groups=16).cuda(),
        torch.randn(2, 16, 12, 12, device="cuda", requires_grad=True),
    )
    assert (
        torch._C._select_conv_backend(x, layer.weight, layer.bias, [1, 1], [1, 1], [1, 1], False, [0, 0], 16).name
        == "CudaDepthwise2d"
    )
    assert (
        len(check_served("cuda", lambda: (y := layer(x), torch.autograd.grad(y, [x, *layer.parameters()], y.detach()))))
        == 3
    )


@pytest.mark.gpu
def test_a_capture_on_another_thread_survives_our_calls():
    a, graph, side = served_on("cuda", replay="always"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    out, doubled = torch.empty_like(a), torch.empty_like(a)

    def multiply(times):
        with torch.cuda.stream(side):
            torch.mm(a[:8], a, out=out[:8])
            for _ in range(times):
                torch.mm(a, a, out=out), torch.mm(a[:8], a, out=out[:8])

    with ThreadPoolExecutor(1) as thread:
        thread.submit(multiply, 0).result()  # PyTorch's own handle and workspace
        with torch.cuda.graph(graph):
            torch.add(a, a, out=doubled)
            thread.submit(multiply, 100).result(60)
    graph.replay()
    torch.cuda.synchronize()
    assert doubled.sum() == 512 and out.sum() == 16**3 and served() == 100


@pytest.mark.gpu
def test_a_green_context_is_left_alone_and_so_is_its_stream():
    from pretune.backends.cuda.driver import call, cu

    a, device = served_on("cuda"), call(cu.cuDeviceGet(0))
    everything = call(cu.cuDeviceGetDevResource(device, cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    groups, _, _ = call(cu.cuDevSmResourceSplitByCount(1, everything, 0, 16))
    description = call(cu.cuDevResourceGenerateDesc(groups[:1], 1))
    green = call(cu.cuGreenCtxCreate(description, device, cu.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM))
    context = call(cu.cuCtxFromGreenCtx(green))
    stream = call(cu.cuGreenCtxStreamCreate(green, cu.CUstream_flags.CU_STREAM_NON_BLOCKING, 0))
    torch.cuda.synchronize()
    with replaying_at_once() as counts:
        call(cu.cuCtxPushCurrent(context))
        try:
            assert (a @ a)[0, 0] == 16 and int(call(cu.cuCtxGetCurrent())) == int(context)
        finally:
            call(cu.cuCtxPopCurrent())
        with torch.cuda.stream(torch.cuda.ExternalStream(int(stream))):
            assert (a @ a)[0, 0] == 16
        assert (served(), counts()) == (0, (0, 0))
        assert (a @ a)[0, 0] == 16 and (served(), counts()) == (1, (1, 1))


@pytest.mark.gpu
def test_products_are_served_whatever_is_wrong_with_cudnn(monkeypatch):
    from pretune.backends.cuda import libraries

    layer, x = torch.nn.Conv2d(8, 8, 3).cuda(), torch.randn(2, 8, 9, 9, device="cuda")
    keep(*winners("cuda", recorded("cuda", lambda: layer(x))[1]))
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: pytest.fail("it can raise"), raising=False)
    monkeypatch.setattr(libraries, "frontend_version", lambda: "9.10.2")
    a = served_on("cuda")
    with pytest.warns(CacheWarning, match="its frontend loaded 9.10.2"):
        layer(x)
    assert (a @ a)[0, 0] == 16 and served() == 1
