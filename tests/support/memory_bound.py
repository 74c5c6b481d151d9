"""Norms, resizing, adaptive pooling and cross entropy of every kind, and what PyTorch makes of them in float64."""

import random
from contextlib import suppress

import numpy as np

from pretune import CrossEntropy, Norm, Pool, Resize
from pretune.schema.dtypes import numpy_dtype
from pretune.schema.errors import ProblemError
from pretune.schema.norm import KINDS
from pretune.schema.operation import PASSES
from pretune.schema.resize import MODES
from pretune.schema.tensor import LAYOUTS

OPS = ("norm", "resize", "pool", "cross_entropy")
TOLERANCE = {"f16": 2e-3, "bf16": 1.6e-2, "f32": 2e-5, "i64": 0}


def random_problem(op, seed, dtypes=("f16", "bf16", "f32")):
    rng = random.Random(f"{op} {seed}")
    while True:
        common = {"dtype": rng.choice(dtypes), "direction": PASSES[seed % 2], "alignment": rng.choice((16, 16, 16, 4))}
        with suppress(ProblemError):
            return {"norm": _norm, "resize": _resize, "pool": _pool, "cross_entropy": _loss}[op](rng, seed // 2, common)


def _image(rng, least_axes=1):
    axes = rng.randint(least_axes, 3)
    sizes = ((), (1, 7, 64, 100, 333), (1, 4, 7, 12, 16), (1, 3, 4, 6))[axes]
    shape = (rng.randint(1, 5), rng.choice((1, 3, 8, 12, 40)), *(rng.choice(sizes) for _ in range(axes)))
    return {"input": shape, "layout": rng.choice(LAYOUTS)}


def _flags(rng, names):
    return {name: rng.random() < 0.7 for name in names.split()}


def _norm(rng, turn, common):
    kind, fields = KINDS[turn % len(KINDS)], _flags(rng, "weight bias running")
    fields |= {"weight_dtype": rng.choice((None, "f32")), "frozen": rng.random() < 0.2}
    if kind in ("layer", "rms"):
        return Norm(kind=kind, input=(rng.choice((1, 5, 67)), rng.choice((1, 24, 96, 301, 1152))), **fields, **common)
    fields |= {"groups": rng.choice((1, 2, 4, 8))} if kind == "group" else {}
    return Norm(kind=kind, training=kind != "batch" or rng.random() < 0.7, **_image(rng, 0), **fields, **common)


def _resize(rng, turn, common):
    image, mode = _image(rng), MODES[turn % len(MODES)]
    wanted = rng.choice(({"scale": 2}, {"scale": rng.choice((0.5, 1.7, 3, 8))}, {}, {}))
    wanted = wanted or {"size": [rng.choice((1, 5, 8, 21)) for _ in image["input"][2:]]}
    return Resize(mode=mode, align_corners=mode == "linear" and rng.random() < 0.4, **wanted, **image, **common)


def _pool(rng, turn, common):
    image = _image(rng)
    size = [rng.choice((1, 1, 3, 6, 9)) for _ in image["input"][2:]]
    return Pool(mode=("max", "average")[turn % 2], size=size, **image, **common)


def _loss(rng, turn, common):
    sizes = {"rows": rng.choice((1, 6, 70)), "classes": rng.choice((1, 2, 10, 64, 1000, 2501))}
    sizes["positions"] = rng.choice((1, 1, 12, 49)) if sizes["classes"] < 100 else 1
    fields = {name: not value for name, value in _flags(rng, "weight smoothing").items()}
    reduction = ("mean", "sum", "none")[turn % 3]
    return CrossEntropy(reduction=reduction, loss_dtype=rng.choice((None, "f32")), **sizes, **fields, **common)


def random_inputs(problem, seed=0, **given):
    """With what a forward pass would have saved."""
    rng, inputs = np.random.default_rng(seed), {}
    for operand in problem.operands():
        values = rng.standard_normal(operand.shape) + 0.5
        if operand.name == "target":
            values = np.where(rng.random(operand.shape) < 0.2, -100, rng.integers(problem.classes, size=operand.shape))
            values[0, 0] = problem.classes - 1
        elif operand.name in ("weight", "running_var"):
            values = rng.uniform(0.5, 1.5, operand.shape)
        inputs[operand.name] = np.asarray(given.get(operand.name, values)).astype(numpy_dtype(operand.dtype))
    saved = _by_pytorch(problem, inputs)[1]
    return {
        each.name: saved.get(each.name, inputs[each.name]).reshape(each.shape).astype(numpy_dtype(each.dtype))
        for each in problem.operands()
        if each.role != "out"
    } | ({"x": inputs["x"]} if problem.op == "pool" else {})


def check(problem, inputs, outputs, slack=1):
    """Values that are not finite must be in the same places."""
    computed, saved = _by_pytorch(problem, inputs)
    for operand in (each for each in problem.operands() if each.role != "in"):
        right = saved.get(f"new {operand.name}", (saved | computed).get(operand.name)).reshape(operand.shape)
        found, finite = outputs[operand.name].astype(np.float64).reshape(operand.shape), np.isfinite(right)
        if operand.name != "stats":  # a maximum may pass a NaN over, since the sum has it
            assert np.array_equal(np.isfinite(found), finite), f"{operand.name} is finite in other places"
        tolerance = TOLERANCE[operand.dtype] * slack
        if problem.op == "norm" and problem.direction == "backward":  # it takes rounded statistics
            worst = max(TOLERANCE[each.dtype] for each in problem.operands() if each.name in ("rstd", operand.name))
            tolerance = 4 * worst * slack * max(1, float(np.nanmax(saved.get("rstd", 1))))
        scale = np.abs(right[finite]) + (np.abs(right[finite]).mean() if finite.any() else 0) + 0.05
        error = np.abs(found[finite] - right[finite]) / scale
        assert np.all(error <= tolerance), f"{operand.name} is off by {error.max():.3g}"


def _by_pytorch(problem, inputs):
    """The pass's own outputs, and what the forward pass saves."""
    import torch

    given = {name: torch.tensor(it if it.dtype.kind == "i" else it.astype(np.float64)) for name, it in inputs.items()}
    forward = {"norm": _normalized, "resize": _resized, "pool": _pooled, "cross_entropy": _cross_entropy}[problem.op]
    y, leaves, dy, saved = forward(torch, problem, given)
    computed = {problem.result.name: y}
    if problem.direction == "backward":
        computed = dict(
            zip(leaves, torch.autograd.grad(y, list(leaves.values()), given[dy].view(y.shape)), strict=True)
        )
    return [{name: it.detach().numpy() for name, it in each.items()} for each in (computed, saved)]


def _normalized(torch, problem, given):
    x, channels, (eps, momentum) = given["x"].requires_grad_(), problem.input[1], problem.scalars.values()
    weight = given.get("weight", torch.ones(channels, dtype=x.dtype)).requires_grad_()
    bias = given.get("bias", torch.zeros(channels, dtype=x.dtype)).requires_grad_()
    by_statistic = (x.transpose(0, 1) if problem.kind == "batch" else x).reshape(*problem.statistics, -1)
    mean = by_statistic.mean(-1, keepdim=True) * (problem.kind != "rms")
    variance, saved = (by_statistic - mean).square().mean(-1, keepdim=True), {}
    if not problem.training:
        mean, variance = given["running_mean"][:, None], given["running_var"][:, None]
    elif problem.updates_running:
        for name, new in (("running_mean", mean[:, 0]), ("running_var", by_statistic.var(-1))):
            saved[name] = given[name].lerp(new, momentum)
    normal = (by_statistic - mean) * (variance + eps).rsqrt()
    normal = (
        normal.reshape(x.transpose(0, 1).shape).transpose(0, 1) if problem.kind == "batch" else normal.view(x.shape)
    )
    y = (normal.movedim(1, -1) * weight + bias).movedim(-1, 1)
    saved = {"mean": mean, "rstd": (variance + eps).rsqrt()} | {f"new {name}": it for name, it in saved.items()}
    return y, {"dx": x, "dweight": weight, "dbias": bias}, "dy", saved


def _resized(torch, problem, given):
    """Which neighbour is nearest is decided in f32, by the rule for a GPU."""
    x = given.get("x", torch.zeros(problem.input, dtype=torch.float64)).requires_grad_()
    if problem.mode == "linear":
        mode, wanted = ("linear", "bilinear", "trilinear")[x.dim() - 3], problem.size or None
        y = torch.ops.aten.__getattr__(f"upsample_{mode}{x.dim() - 2}d").vec(
            x, wanted, problem.align_corners, problem.scale or None
        )
        return y, {"x": x}, "y", {}
    y = x
    for axis, step in enumerate(problem.steps, 2):
        places = (torch.arange(problem.output[axis]) + 0.5 * (problem.mode == "nearest_exact")) * step
        y = y.index_select(axis, places.long().clamp(max=problem.input[axis] - 1))
    return y, {"x": x}, "y", {}


def _pooled(torch, problem, given):
    x, functional = given["x"].requires_grad_(), torch.nn.functional
    if problem.mode == "average":
        return getattr(functional, f"adaptive_avg_pool{x.dim() - 2}d")(x, problem.size), {"x": x}, "y", {}
    y, indices = getattr(functional, f"adaptive_max_pool{x.dim() - 2}d")(x, problem.size, return_indices=True)
    return y, {"x": x}, "y", {"indices": indices}


def _cross_entropy(torch, problem, given):
    logits, target = given["logits"].requires_grad_(), given["target"]
    weight = given.get("weight", torch.ones(problem.classes, dtype=logits.dtype))
    smoothing = problem.scalars["label_smoothing"] * problem.smoothing
    loss = torch.nn.functional.cross_entropy(
        logits, target, weight, reduction=problem.reduction, label_smoothing=smoothing
    )
    highest, own = logits.amax(1), weight[target.clamp(min=0)]
    stats = [highest, (logits - highest[:, None]).logsumexp(1), (1 - smoothing) * own + smoothing * weight.mean()]
    return loss, {"dlogits": logits}, "dloss", {"stats": torch.stack(stats), "total": own[target >= 0].sum()}
