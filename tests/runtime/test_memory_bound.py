"""Norms, resizing, adaptive pooling and cross entropy on arrays."""

import numpy as np
import pytest

from pretune import BadInput, Norm, Runtime
from pretune.runtime.executor import Executor
from pretune.schema.errors import PlanError
from tests.support import arrays, memory_bound, records
from tests.support.arrays import to_host
from tests.support.programs import need_module
from tests.support.tuning import keep


@pytest.fixture(params=arrays.DEVICES)
def device(request):
    return request.param


@pytest.fixture
def xp(device):
    return np if device == "cpu" else pytest.importorskip("cupy")


def normal(xp, *shape):
    return xp.asarray(np.random.default_rng(len(shape)).standard_normal(shape, np.float32))


def close(found, right):
    np.testing.assert_allclose(to_host(found), right, rtol=1e-4, atol=1e-4)


def call(runtime, problem, given):
    """Returns the outputs that cannot be passed in."""
    forward, out = problem.direction == "forward", given[problem.result.name]

    def options(names):
        return {name: getattr(problem, name) for name in names.split()} | {"out": out}

    if problem.op == "resize":
        function, first = (runtime.resize, [given["x"]]) if forward else (runtime.resize_backward, [given["y"]])
        function(*first, *[problem.input] * (not forward), **options("mode size scale align_corners"))
        return {}
    if problem.op == "pool" and forward:
        results = runtime.pool(given["x"], return_indices="indices" in given, **options("mode size"))
        return {"indices": results[1]} if "indices" in given else {}
    if problem.op == "pool":
        runtime.pool_backward(given["y"], problem.input, indices=given.get("indices"), **options("mode size"))
        return {}
    if problem.op == "norm":
        named = {name: given.get(name) for name in ("weight", "running_mean", "running_var")}
        named |= {"bias": given.get("bias", given.get("dbias")), **options("kind groups training")}
        if forward:
            return dict(zip(("y", "mean", "rstd"), runtime.norm(given["x"], return_stats=True, **named), strict=True))
        results = runtime.norm_backward(*map(given.get, ("dy", "x", "mean", "rstd")), frozen=problem.frozen, **named)
        return dict(zip(("dx", "dweight", "dbias"), results, strict=True))
    named = options("reduction loss_dtype") | {"weight": given.get("weight")}
    named["label_smoothing"] = problem.scalars["label_smoothing"] * problem.smoothing
    loss = given["loss" if forward else "dloss"]
    loss = loss if problem.reduction == "none" else loss.reshape(())
    if forward:
        results = runtime.cross_entropy(given["logits"], given["target"], return_stats=True, **named | {"out": loss})
        return dict(zip(("loss", "stats", "total"), results, strict=True))
    runtime.cross_entropy_backward(loss, *map(given.get, ("logits", "target", "stats", "total")), **named)
    return {}


@pytest.mark.parametrize("op", memory_bound.OPS)
def test_random_problems(device, op):
    need_module("torch")
    runtime = Runtime()
    for seed in range(100, 160 if device == "cpu" else 110):
        print(problem := memory_bound.random_problem(op, seed))
        if op == "norm" and problem.kind == "group" and not (problem.weight or problem.bias):
            continue  # no array tells the type of its statistics
        inputs = memory_bound.random_inputs(problem)
        placed = arrays.place(device, problem, inputs)
        results = call(runtime, problem, {name: each.array for name, each in placed.items()})
        returned = {name: to_host(array) for name, array in results.items() if array is not None}
        slack = 8 if (op, problem.dtype) == ("resize", "f32") else 1  # its coordinates are f32 too
        memory_bound.check(problem, inputs, arrays.read_outputs(placed) | returned, slack)


def test_a_layer_norm_takes_any_axes_and_strides(xp):
    runtime, x = Runtime(), normal(xp, 2, 3, 8, 2, 2, 5).swapaxes(2, 5)
    y, mean, rstd = runtime.norm(x, kind="layer", eps=0.5, return_stats=True)
    values = np.array(x.tolist())
    close(y, (values - values.mean(-1, keepdims=True)) / np.sqrt(values.var(-1, keepdims=True) + 0.5))
    close(mean, values.mean(-1))
    dx, *others = runtime.norm_backward(xp.ones_like(y), x, mean, rstd, kind="layer", eps=0.5)
    close(dx, np.zeros(x.shape))
    assert others == [None, None]


def test_results_keep_the_layout_of_the_input(xp):
    runtime, x = Runtime(), normal(xp, 2, 9, 9, 4).transpose(0, 3, 1, 2)
    for y in (
        runtime.norm(x, kind="group", groups=2),
        runtime.resize(x, mode="linear", scale=2),
        runtime.pool(x, mode="average", size=3),
    ):
        assert y.transpose(0, 2, 3, 1).flags.c_contiguous


def test_running_statistics_may_be_strided(xp):
    x, both = normal(xp, 6, 4, 5), xp.zeros((4, 2), "f4")
    Runtime().norm(x, kind="batch", running_mean=both[:, 0], running_var=both[:, 1], momentum=0.25)
    close(both, np.stack([to_host(x).mean((0, 2)), to_host(x).var((0, 2), ddof=1)], 1) / 4)


def test_the_loss_takes_its_scalars_at_each_call(xp):
    runtime, logits, target = Runtime(), xp.log(xp.asarray([[1, 3], [1, 1]], "f4")), xp.asarray([0, 1], "i8")
    close(runtime.cross_entropy(logits, target), np.log(8) / 2)
    close(runtime.cross_entropy(logits, target, ignore_index=1), np.log(4))
    for share in (0.5, 1):
        right = [np.log(4) - share / 2 * np.log(3), np.log(2)]
        close(runtime.cross_entropy(logits, target, label_smoothing=share, reduction="none"), right)


@pytest.fixture
def failing(monkeypatch):
    """The next launches do their work and then raise the errors in this list."""
    errors, launch = [], Executor.launch

    def launch_and_fail(*arguments, **options):
        launch(*arguments, **options)
        if errors:
            raise errors.pop()
        return True

    monkeypatch.setattr(Executor, "launch", launch_and_fail)
    return errors


def test_a_plan_that_fails_leaves_the_running_statistics_as_they_were(xp, failing, monkeypatch):
    runtime, x, mean, variance = Runtime(), normal(xp, 6, 4, 5), xp.zeros(4, "f4"), xp.ones(4, "f4")
    monkeypatch.setattr(Executor, "give_up", lambda *arguments: None)  # so the next plan is the same one
    failing.append(PlanError("its last kernel did not launch"))
    runtime.norm(x, kind="batch", running_mean=mean, running_var=variance, momentum=0.5)
    assert not failing
    close(mean, to_host(x).mean((0, 2)) / 2)
    close(variance, (1 + to_host(x).var((0, 2), ddof=1)) / 2)


def test_a_call_that_no_plan_finishes_leaves_them_too(failing):
    mean, variance = np.zeros(4, "f4"), np.ones(4, "f4")
    failing.extend([PlanError("it did not launch")] * 9)
    with pytest.raises(PlanError):
        Runtime().norm(normal(np, 6, 4), kind="batch", running_mean=mean, running_var=variance)
    assert (mean.tolist(), variance.tolist()) == ([0] * 4, [1] * 4)


def test_a_call_finds_the_record_of_its_problem():
    keep(records.tuned(Norm(dtype="f32", kind="rms", input=(6, 5)), plans=["definition"]))
    runtime = Runtime(device="cpu")
    for eps in (1e-6, 1e-5):
        runtime.norm(normal(np, 2, 3, 5), kind="rms", weight=np.ones(5, "f4"), eps=eps)
    assert [runtime.stats()[name] for name in ("hits", "misses", "plans")] == [1, 0, 1]


X, V, LOGITS, TARGET = np.ones((2, 4, 3), "f4"), np.ones(4, "f4"), np.ones((2, 4), "f4"), np.ones(2, "i8")
RUNNING = {"running_mean": V, "running_var": V}


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (lambda rt: rt.norm(X, kind="batchnorm"), "'kind': expected one of batch"),
        (lambda rt: rt.norm(X, kind="group"), "'groups'"),
        (lambda rt: rt.norm(X, kind="layer", weight=V), r"weight has shape \[4\], and this call needs \[3\]"),
        (lambda rt: rt.norm(X, kind="batch", weight=V.astype("f2")), "'weight_dtype'"),
        (lambda rt: rt.norm(X, kind="batch", weight=True), "weight must be a CuPy or NumPy array"),
        (lambda rt: rt.norm(X, kind="batch", running_mean=V), "needs running_var"),
        (lambda rt: rt.norm(X, kind="batch", training=False), "needs running_mean"),
        (lambda rt: rt.norm(X, kind="batch", momentum=None, **RUNNING), "'momentum': expected a number from 0 to 1"),
        (lambda rt: rt.norm(X, kind="batch", eps=-1), "'eps'"),
        (lambda rt: rt.norm(X, kind="batch", epsilon=1), "no option 'epsilon'"),
        (lambda rt: rt.norm(X[:1, :, :1], kind="batch", **RUNNING), "more than one value to a channel"),
        (lambda rt: rt.norm(X, kind="instance", **RUNNING), "only a batch norm has running statistics"),
        (lambda rt: rt.norm(LOGITS, kind="rms", bias=V), "bias was given, but"),
        (lambda rt: rt.norm(X.astype("f8"), kind="layer"), "'dtype'"),
        (lambda rt: rt.norm_backward(X, X, None, V, kind="batch"), "needs mean"),
        (lambda rt: rt.resize(X, mode="linear"), "give either it or scale"),
        (lambda rt: rt.resize_backward(X, X.shape, mode="linear", scale=2), r"dy has shape .* needs \[2, 4, 6\]"),
        (lambda rt: rt.pool(X, mode="max", size=2, window=2), "'window'"),
        (lambda rt: rt.cross_entropy(V, TARGET), r"needs \[rows, classes"),
        (lambda rt: rt.cross_entropy(LOGITS, TARGET.astype("i4")), "target has dtype int32"),
        (lambda rt: rt.cross_entropy(LOGITS, TARGET, label_smoothing=2), "'label_smoothing'"),
        (lambda rt: rt.cross_entropy(LOGITS, TARGET, ignore_index=0.5), "'ignore_index'"),
        (lambda rt: rt.cross_entropy(LOGITS, TARGET, smoothing=True), "no option 'smoothing'"),
    ],
)
def test_bad_calls_name_the_cause(bad, message):
    with pytest.raises(BadInput, match=message):
        bad(Runtime())
