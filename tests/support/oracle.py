"""Every problem's outputs in float64, from first principles. It shares no code with the product's own reference."""

import itertools

import numpy as np
from msgspec.structs import replace

from pretune.schema.dtypes import numpy_dtype

TOLERANCE = {"f16": 4e-3, "bf16": 3e-2, "f32": 5e-5, "tf32": 4e-3, "f64": 1e-11}


def random_inputs(problem, seed=0):
    """Dense NumPy arrays for the operands that are read."""
    rng, inputs = np.random.default_rng(seed), {}
    for operand in problem.operands():
        shape = tuple(extent if stride else 1 for extent, stride in zip(operand.shape, operand.strides, strict=True))
        if operand.role == "out":
            continue
        if operand.name == "indices":
            values = _pool(replace(problem, direction="forward"), {"x": rng.standard_normal(problem.input)})["indices"]
        elif operand.dtype == "u8":
            values = rng.integers(256, size=shape)
        elif operand.name.startswith("scale"):
            values = rng.uniform(0.2, 0.6, shape)
        else:
            values = rng.standard_normal(shape) * (0.25 if operand.name in ("w", "b") else 1)
        inputs[operand.name] = values.astype(numpy_dtype(operand.dtype))
    return inputs


def expected(problem, inputs):
    wide = {name: array if array.dtype.kind in "ui" else array.astype(np.float64) for name, array in inputs.items()}
    return {"conv": _conv, "gemm": _gemm, "pool": _pool}[problem.op](problem, wide)


def check(problem, inputs, outputs):
    """Assert that `outputs`, by name, are right to within the rounding of the problem's types."""
    wanted = expected(problem, inputs)
    assert outputs.keys() == wanted.keys()
    for operand in problem.operands():
        if operand.name not in wanted:
            continue
        found, right = outputs[operand.name], wanted[operand.name]
        if getattr(problem, "mode", "") == "max" and problem.direction == "forward":
            np.testing.assert_array_equal(found.astype(np.float64).reshape(right.shape), right)
            continue
        tolerance = max(TOLERANCE.get(problem.dtype, 4e-3), TOLERANCE.get(operand.dtype, 3e-2))
        if "gelu" in getattr(problem, "epilogue", "") and problem.dtype != "f64":
            tolerance = max(tolerance, 2e-3)  # the hardware's tanh
        scale = np.abs(right) + np.sqrt(np.mean(right**2)) + 0.5
        if operand.dtype == "u8":
            bits = np.unpackbits(found.reshape(operand.shape), -1, problem.n, bitorder="little")
            assert np.all((bits == (right > 0)) | (np.abs(right) < tolerance * scale)), "mask"
        else:
            error = np.abs(found.astype(np.float64).reshape(right.shape) - right) / scale
            assert np.all(error <= tolerance), (
                f"{operand.name} is off by {error.max():.3g} at {np.mean(~(error <= tolerance)):.1%}"
            )


def check_contained(problem, inputs, run):
    """Assert that a NaN or infinity in a source of a convolution or product leaves finite all that the definition
    does. `run` takes inputs and gives outputs. Padding may count as zeros that are multiplied, so only x or A is tried
    at its far corner, where tiles hang over and windows stop short."""
    if problem.op not in ("conv", "gemm") or problem.dtype in ("e4m3", "e5m2"):
        return
    name, result = problem.sources[0].name, problem.result.name
    if problem.op == "conv" and problem.direction == "backward_filter":
        name = "x"
    for value in (np.nan, np.inf):
        poisoned = inputs[name].copy()
        poisoned[(-1,) * poisoned.ndim] = poisoned[(0, 0, *(size // 2 for size in poisoned.shape[2:]))] = value
        with np.errstate(all="ignore"):
            right = expected(problem, inputs | {name: poisoned})[result]
            found = run(inputs | {name: poisoned})[result].astype(np.float64).reshape(right.shape)
        stray = np.isfinite(right) & ~np.isfinite(found)
        assert not stray.any(), f"{value} in {name} reaches {stray.sum()} results that do not depend on it"


def _conv(problem, given):
    zeros = {"x": problem.input, "w": problem.weight, "y": problem.output}
    name = problem.result.name
    x, w, y = (np.zeros(zeros[each]) if each == name else given[each] for each in "xwy")
    groups, batch = problem.groups, problem.input[0]
    for tap in itertools.product(*map(range, problem.weight[2:])):
        outs, ins = [], []
        for axis, offset in enumerate(tap):
            positions = np.arange(problem.output[2 + axis])
            sources = positions * problem.stride[axis] + offset * problem.dilation[axis] - problem.padding[axis][0]
            real = (sources >= 0) & (sources < problem.input[2 + axis])
            outs.append(positions[real])
            ins.append(sources[real])
        at_y, at_x, at_w = (..., *np.ix_(*outs)), (..., *np.ix_(*ins)), (..., *tap)
        pixels = y[at_y][0, 0].size
        xs = x[at_x].reshape(batch, groups, problem.weight[1], pixels)
        ys = y[at_y].reshape(batch, groups, problem.weight[0] // groups, pixels)
        ws = w[at_w].reshape(groups, -1, problem.weight[1])
        if name == "y":
            y[at_y] += (ws @ xs).reshape(y[at_y].shape)
        elif name == "x":
            x[at_x] += (ws.mT @ ys).reshape(x[at_x].shape)
        else:
            w[at_w] = (ys @ xs.mT).sum(0).reshape(problem.weight[:2])
    value = {"x": x, "w": w, "y": y}[name] + given.get(name, 0)
    if problem.bias:
        value = value + given["bias"].reshape(-1, *[1] * len(problem.stride))
    if problem.residual == "before_activation":
        value = value + given["residual"]
    logistic = (1 + np.tanh(value / 2)) / 2
    value = {
        "identity": value,
        "relu": value.clip(0),
        "leaky_relu": value.clip(0) + problem.negative_slope * value.clip(None, 0),
        "sigmoid": logistic,
        "swish": value * logistic,
    }[problem.activation]
    return {name: value + (given["residual"] if problem.residual == "after_activation" else 0)}


def _pool(problem, given):
    x, y = given.get("x", np.zeros(problem.input)), given.get("y", np.zeros(problem.output))
    indices, pixels = given.get("indices", np.zeros(problem.output, int)), np.arange(x[0, 0].size).reshape(x.shape[2:])
    for output in np.ndindex(*problem.output[2:]):
        starts = [at * step - pads[0] for at, step, pads in zip(output, problem.stride, problem.padding, strict=True)]
        window = tuple(slice(max(start, 0), start + taps) for start, taps in zip(starts, problem.window, strict=True))
        axes = zip(starts, problem.window, problem.input[2:], problem.padding, strict=True)
        padded = np.prod([min(taps, size + pads[1] - start) for start, taps, size, pads in axes])
        count = padded if problem.count_padding else pixels[window].size
        here, under, widened = (..., *output), (..., *window), (..., *[None] * len(output))
        values = x[under].reshape(*x.shape[:2], -1)
        if problem.direction == "backward":
            x[under] += y[here][widened] * (
                pixels[window] == indices[here][widened] if "indices" in given else 1 / count
            )
        elif problem.mode == "average":
            y[here] = values.sum(-1) / count
        else:
            y[here] = values.max(-1)
            last_nan = values.shape[-1] - 1 - np.isnan(values[..., ::-1]).argmax(-1)
            indices[here] = pixels[window].ravel()[np.where(np.isnan(y[here]), last_nan, values.argmax(-1))]
    if problem.direction == "backward":
        return {"x": x}
    return {"y": y, "indices": indices} if problem.mode == "max" else {"y": y}


def _gelu(x):
    return x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2


def _gemm(problem, given):
    a, b = (np.broadcast_to(given[name], (problem.batch, *given[name].shape[1:])) for name in "ab")
    value = (
        a @ b * np.reshape(given.get("scale_a", 1), (-1, 1)) * given.get("scale_b", 1)
        + given.get("d", 0)
        + given.get("bias", 0)
    )
    words, outputs = problem.epilogue.split("_"), {}
    if "aux" in words:
        outputs["aux"] = value
    if "relu" in words:
        value = value.clip(0)
    if "gelu" in words:
        value = _gelu(value)
    if "drelu" in words:
        value = value * np.unpackbits(given["aux"], -1, problem.n, bitorder="little")
    if "dgelu" in words:
        value = value * _gelu(given["aux"] + 1e-30j).imag * 1e30  # the complex-step derivative
    for word, total in (("bgrad", value.sum(1)), ("bgrada", a.sum(2)), ("bgradb", b.sum(1))):
        if word in words:
            outputs["bias_grad"] = total
    return outputs | {"d": value}
