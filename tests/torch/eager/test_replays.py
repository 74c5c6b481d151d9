"""Launches replayed from CUDA graphs."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

import pretune.torch
from pretune.ops import rewrites
from pretune.schema.plan import Composite, Inner, options
from pretune.torch import control
from tests.support import records
from tests.support.pytorch import assert_same, recorded, replaying_at_once, winners
from tests.support.tuning import keep

pytestmark = pytest.mark.gpu


def block():
    torch.manual_seed(0)
    layers = nn.Conv2d(64, 64, 3, padding=1), nn.Tanh(), nn.Flatten(), nn.Linear(64 * 14 * 14, 64), nn.Tanh()
    return nn.Sequential(*layers).to("cuda", torch.bfloat16, memory_format=torch.channels_last)


def step(model, seed):
    torch.manual_seed(seed)
    x = torch.randn(8, 14, 14, 64, device="cuda", dtype=torch.bfloat16).movedim(-1, 1).requires_grad_()
    y = model(x)
    return [each.detach().cpu() for each in (y, *torch.autograd.grad(y, [x, *model.parameters()], y.detach()))]


@pytest.fixture
def model():
    model = block()
    keep(*winners("cuda", recorded("cuda", lambda: step(model, 0))[1]))
    return model


@pytest.mark.parametrize("between", [lambda: None, torch.cuda.empty_cache], ids=["kept", "freed"])
def test_a_replay_reads_the_data_that_is_there_now(model, between):
    theirs = [step(model, seed) for seed in range(8)]
    with replaying_at_once() as counts:
        for seed, right in enumerate(theirs):
            between()
            assert_same(step(model, seed), right, 2e-2)
        replayed, made = counts()
    assert replayed == 8 * 6 and made <= replayed / 2


@pytest.mark.filterwarnings("ignore")  # torch.compile's own
def test_torch_compiles_own_graphs_take_served_calls_with_their_scratch():
    a, b = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in ((64, 64), (64, 35)))
    problem = pretune.Gemm(dtype="bf16", m=64, n=35, k=64)
    chosen = options(row_bytes=128)
    [padded] = winners("cuda", rewrites.recipe("pad", chosen, problem).inner_problems)
    plan = Composite("pad", chosen, (Inner(padded.record.problem, padded.record.best.plan),))
    keep(records.tuned(problem, padded.record.target, [plan]))
    compiled = torch.compile(lambda x: (x @ b).relu(), mode="reduce-overhead")
    theirs = [((a * scale) @ b).relu() for scale in range(5)]
    with replaying_at_once(), torch._inductor.config.patch(shape_padding=False):
        assert_same([compiled(a * scale).clone() for scale in range(5)], theirs, 2e-2)
        assert pretune.torch.stats()["served"] == 2  # its warm-up and its capture


def test_a_replay_runs_on_the_current_stream():
    a, out, side = torch.ones(64, 64, device="cuda"), torch.empty(64, 64, device="cuda"), torch.cuda.Stream()
    keep(*winners("cuda", recorded("cuda", lambda: a @ a)[1]))
    with replaying_at_once() as counts:
        torch.mm(a, a, out=out)
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(50_000_000)
            torch.mm(a.fill_(2), a, out=out)
            assert (out == 256).all() and counts()[0] == 2


def test_a_thread_that_synchronizes_the_device_is_never_disturbed(model):
    done = threading.Event()

    def synchronize():
        while not done.is_set():
            torch.cuda.synchronize()

    thread = threading.Thread(target=synchronize)
    thread.start()
    pretune.torch.enable(hand_back=False)
    try:
        for seed in range(10):
            step(model, seed)
        assert thread.is_alive()
    finally:
        done.set()
        thread.join()
    assert control.current.router.replay_counts() == (0, 0) and pretune.torch.stats()["served"] == 50


def test_a_program_that_asks_for_it_replays_forward_and_backward(model):
    """In a process of its own, because the test runner may have threads."""
    code = """
import torch, pretune.torch
from tests.torch.eager.test_replays import block, control, step
model, batches = block(), iter(torch.utils.data.DataLoader(range(999), num_workers=1, pin_memory=True))
for replay, wanted in (("always", 6), ("auto", 0), ("never", 0)):
    pretune.torch.enable(hand_back=False, replay=replay)
    for _, seed in zip(range(300), batches):
        before = control.current.router.replay_counts()[0]
        step(model, int(seed))
        if control.current.router.replay_counts()[0] - before == 6:
            break
    assert control.current.router.replay_counts()[0] - before == wanted, control.current.router.replay_counts()
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_an_operator_with_only_equal_plans_is_handed_back():
    a = torch.ones(64, 64, device="cuda")
    keep(*winners("cuda", recorded("cuda", lambda: a @ a)[1], time_us=20.0))
    pretune.torch.enable(replay="always")
    assert all((a @ a)[0, 0] == 64 for _ in range(3000))
    assert (pretune.torch.stats()["served"], pretune.torch.stats()["handed_back"]) == (0, ["mm"])


def test_a_plans_workspace_spoils_no_capture_on_another_thread():
    a = torch.randn(2050, 2050, device="cuda")
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    theirs, (problem,) = recorded("cuda", lambda: a @ a)
    chosen = options(row_bytes=128)
    [padded] = winners("cuda", rewrites.recipe("pad", chosen, problem).inner_problems)
    plan = Composite("pad", chosen, (Inner(padded.record.problem, padded.record.best.plan),))
    keep(records.tuned(problem, padded.record.target, [plan]))
    pretune.torch.enable()
    out, counter, graph, side = (
        torch.empty_like(a),
        torch.zeros(1, device="cuda"),
        torch.cuda.CUDAGraph(),
        torch.cuda.Stream(),
    )

    def multiply():
        with torch.cuda.stream(side):
            torch.mm(a, a, out=out)

    with ThreadPoolExecutor(1) as other, torch.cuda.graph(graph):  # which empties the allocator's cache
        other.submit(multiply).result()
        counter += 1
    graph.replay()
    torch.cuda.synchronize()
    assert_same(out, theirs, 1e-2)
    assert counter.item() == 1 and pretune.torch.stats()["served"] == 1
