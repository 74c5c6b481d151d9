"""The array functions, as a caller uses them."""

from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from msgspec.structs import replace

from pretune import BadInput, Gemm, Runtime
from tests.support import arrays, oracle
from tests.support.arrays import to_host
from tests.support.cases import DEPTHWISE, MATRICES, PLAIN, STEM, random_problem
from tests.support.tuning import keep, search


@pytest.fixture(params=arrays.DEVICES)
def device(request):
    return request.param


@pytest.fixture
def xp(device):
    return np if device == "cpu" else pytest.importorskip("cupy")


def normal(xp, *shape, seed=0):
    return xp.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32))


def close(found, right):
    np.testing.assert_allclose(to_host(found), right, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("first", range(3000, 3120, 20))
def test_random_problems(device, first):
    runtime = Runtime()
    for problem in map(random_problem, range(first, first + (20 if device == "cpu" else 10))):
        if isinstance(problem, Gemm) and problem.batch > 1 and problem.stride_a == problem.stride_b == 0:
            continue
        inputs = oracle.random_inputs(problem)
        oracle.check(problem, inputs, arrays.call(runtime, device, problem, inputs))


def test_matmul_takes_any_strides(xp):
    runtime, a, b = Runtime(), normal(xp, 24, 40), normal(xp, 40, 40, seed=1)
    for left, right in [(a, b), (a, b.T), (a[1:, 3:], b[3:, 1:]), (a[::2, ::2], b[::-2]), (a[:1], b[:, :1])]:
        close(runtime.matmul(left, right), to_host(left) @ to_host(right))


def test_a_matrix_is_shared_by_a_batch(xp):
    runtime, a, b = Runtime(), normal(xp, 3, 8, 16), normal(xp, 16, 24, seed=1)
    for right in (b, b[None], xp.broadcast_to(b, (3, 16, 24))):
        close(runtime.matmul(a, right), to_host(a) @ to_host(b))


def test_the_output_may_be_transposed_or_be_an_input(xp):
    runtime, a, b = Runtime(), normal(xp, 32, 32), normal(xp, 32, 32, seed=1)
    right, turned = to_host(a) @ to_host(b), xp.empty((32, 32), "f4").T
    assert runtime.matmul(a, b, out=turned) is turned
    close(turned, right)
    close(runtime.matmul(a, b, out=a), right)


def test_second_outputs_come_back_as_a_pair(xp):
    a, b, bias = normal(xp, 8, 16), normal(xp, 16, 24, seed=1), normal(xp, 24, seed=2)
    d, aux = Runtime().matmul(a, b, epilogue="gelu_aux_bias", bias=bias)
    assert d.shape == aux.shape == (8, 24)
    close(aux, to_host(a) @ to_host(b) + to_host(bias))
    close(Runtime().matmul(a, b, epilogue="bgrada")[1], to_host(a).sum(1))


def test_the_result_keeps_the_layout_of_the_input(xp):
    runtime, x, w = Runtime(), normal(xp, 2, 9, 9, 4).transpose(0, 3, 1, 2), normal(xp, 8, 4, 3, 3, seed=1)
    y = runtime.conv(x, w, stride=2, padding=1)
    assert y.transpose(0, 2, 3, 1).flags.c_contiguous
    plain = runtime.conv(xp.ascontiguousarray(x), w, stride=2, padding=1)
    assert plain.flags.c_contiguous
    close(y, to_host(plain))


def test_the_residual_may_be_the_output(xp):
    runtime, x, w, skip = (
        Runtime(),
        normal(xp, 2, 4, 6, 6),
        normal(xp, 4, 4, 3, 3, seed=1),
        normal(xp, 2, 4, 6, 6, seed=2),
    )
    right = to_host(runtime.conv(x, w, padding=1)) + to_host(skip)
    close(runtime.conv(x, w, padding=1, residual=skip, out=skip), right)


def test_nan_passes_through_an_epilogue(xp):
    x = xp.asarray(np.full((1, 8, 4, 4), np.nan, np.float32))
    assert np.isnan(to_host(Runtime().conv(x, normal(xp, 8, 8, 1, 1), activation="relu"))).all()


A, B, X, W = np.ones((4, 6), "f4"), np.ones((6, 8), "f4"), np.ones((1, 2, 5, 5), "f4"), np.ones((4, 2, 3, 3), "f4")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda rt: rt.matmul(A, A), r"cannot multiply \[4, 6\] by \[4, 6\]"),
        (lambda rt: rt.matmul(A[0], B), "cannot multiply"),
        (lambda rt: rt.matmul(A.tolist(), B), "a must be a CuPy or NumPy array"),
        (lambda rt: rt.matmul(A, None), "b must be a CuPy or NumPy array"),
        (lambda rt: rt.matmul(A.astype(int), B), "a has dtype int64"),
        (lambda rt: rt.matmul(A, B.astype("f2")), "b has dtype float16, and this call needs float32"),
        (lambda rt: rt.matmul(A, B, epilogue="bias"), "needs bias"),
        (lambda rt: rt.matmul(A, B, bias=B[0]), "bias was given, but"),
        (lambda rt: rt.matmul(A, B, epilogue="bias", bias=A[0]), r"bias has shape \[6\], and this call needs \[8\]"),
        (lambda rt: rt.matmul(A, B, accumulate=True), "needs out"),
        (lambda rt: rt.matmul(A, B, out=A), "out has shape"),
        (lambda rt: rt.matmul(A, B, out=np.broadcast_to(B[0], (4, 8))), "out is read-only"),
        (lambda rt: rt.matmul(*(m.astype(ml_dtypes.float8_e4m3fn) for m in (A, B))), "needs scale_a"),
        (lambda rt: rt.matmul(A[:0], B), "'m': must be from 1"),
        (lambda rt: rt.conv(X, W, strides=2), "did you mean 'stride'"),
        (lambda rt: rt.conv(X, W, groups=2), "'weight'"),
        (lambda rt: rt.conv(X, W, layout="channels_last"), "read from the arrays"),
        (lambda rt: rt.conv_backward_data(X, W, (1, 2, 5, 5)), r"dy has shape .* needs \[1, 4, 3, 3\]"),
        (lambda rt: rt.plan("gemm"), "a problem is"),
        (lambda rt: Runtime(workspace_limit="1GiB"), "whole number of bytes"),
    ],
)
def test_bad_calls_name_the_cause(call, message):
    with pytest.raises(BadInput, match=message):
        call(Runtime())


def test_threads_share_one_runtime(device):
    runtime = Runtime()

    def work(seed):
        problem = (replace(MATRICES, epilogue="bias"), replace(PLAIN, bias=True), STEM)[seed % 3]
        inputs = oracle.random_inputs(problem, seed)
        oracle.check(problem, inputs, arrays.call(runtime, device, problem, inputs))

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(work, range(36)))
    assert runtime.stats()["plans"] == 3


@pytest.mark.gpu
def test_threads_on_their_own_streams_and_devices():
    import cupy

    runtime = Runtime()

    def work(seed):
        with cupy.cuda.Device(seed % cupy.cuda.runtime.getDeviceCount()), cupy.cuda.Stream(non_blocking=True):
            x, w, bias = normal(cupy, 8, 16, 32, 32, seed=seed), normal(cupy, 16, 16, 3, 3), normal(cupy, 16)
            total = cupy.zeros_like(x)
            for _ in range(20):
                runtime.conv(x, w, padding=1, out=total, accumulate=True)
            once = runtime.conv(x, w, padding=1, bias=bias)
            np.testing.assert_allclose(total.get() / 20 + bias.get()[:, None, None], once.get(), atol=1e-3)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(8)))


@pytest.mark.gpu
@pytest.mark.parametrize("tuned", [False, True])
@pytest.mark.parametrize(
    "problem",
    [
        replace(STEM, dtype="f32"),
        replace(PLAIN, accumulate=True, alignment=2),
        replace(DEPTHWISE, direction="backward_filter"),
        replace(MATRICES, epilogue="bias"),
    ],
)
def test_a_first_call_inside_a_graph_capture(problem, tuned, monkeypatch):
    import cupy

    if tuned:
        keep(search(0, problem))
    inputs, runtime, stream = oracle.random_inputs(problem), Runtime(), cupy.cuda.Stream(non_blocking=True)
    placed = arrays.place(0, problem, inputs)
    monkeypatch.setattr(arrays, "place", lambda *arguments: placed)
    with monkeypatch.context() as patch, stream:
        patch.setattr(arrays, "read_outputs", dict)
        cupy.cuda.Device().synchronize()
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        arrays.call(runtime, 0, problem, inputs)
        graph = stream.end_capture()
        del runtime
        cupy.full(1 << 20, 7, "u1")  # would take the workspace's place, had the pool been given it back
        graph.launch()
        stream.synchronize()
    oracle.check(problem, inputs, arrays.read_outputs(placed))


def test_a_read_only_out_is_refused_after_its_shape_has_run():
    runtime, a, out = Runtime(device="cpu"), np.ones((4, 4), np.float32), np.zeros((4, 4), np.float32)
    runtime.matmul(a, a, out=out.copy())
    out.flags.writeable = False
    with pytest.raises(BadInput, match="out is read-only"):
        runtime.matmul(a, a, out=out)
    assert not out.any()


def test_a_call_that_is_short_of_memory_takes_a_leaner_plan_and_the_next_the_best(monkeypatch):
    from pretune.runtime.memory import HostMemory

    runtime, asked, workspace = Runtime(device="cpu"), [], HostMemory.workspace
    x, w, out = (
        np.ones((8, 4, 30, 30), np.float32),
        np.ones((4, 4, 1, 1), np.float32),
        np.zeros((8, 4, 30, 30), np.float32),
    )

    def short_at_first(self, nbytes):
        asked.append(nbytes)
        if len(asked) == 1:
            raise MemoryError
        return workspace(self, nbytes)

    monkeypatch.setattr(HostMemory, "workspace", short_at_first)
    for total in (4, 8):
        assert (runtime.conv(x, w, out=out, accumulate=True) == total).all()
    assert asked[0] == asked[2] >= out.nbytes > asked[1]
