"""Run a problem on a device, with its operands laid out in memory exactly as it says."""

import numpy as np
import pytest

from pretune.schema.conv import Conv
from pretune.schema.dtypes import numpy_dtype
from pretune.schema.operation import scalar_words

DEVICES = ["cpu", pytest.param(0, marks=pytest.mark.gpu, id="gpu")]
_MARGIN = 256


class Placed:
    """One operand between poisoned margins, at exactly the given alignment."""

    def __init__(self, device, operand, alignment=16, values=None):
        self.device, self.operand, self.dtype = device, operand, numpy_dtype(operand.dtype)
        self.shape = tuple(
            extent if stride else 1 for extent, stride in zip(operand.shape, operand.strides, strict=True)
        )
        self.strides = [stride * self.dtype.itemsize for stride in operand.strides]
        self.start = _MARGIN + max(alignment, self.dtype.itemsize)
        size = operand.nbytes + 3 * _MARGIN
        raw = np.full(size + 256, 255, np.uint8)
        self.memory = raw[-raw.ctypes.data % 256 :][:size]
        self.array = self._view(self.memory)
        if values is not None:
            self.array[...] = values
        self.pointer = self.memory.ctypes.data + self.start
        if device != "cpu":
            import cupy

            self.memory = cupy.asarray(self.memory)
            self.array = cupy.ndarray(self.shape, self.dtype, self.memory.data + self.start, self.strides)
            self.pointer = self.array.data.ptr

    def _view(self, memory):
        return np.ndarray(self.shape, self.dtype, memory, self.start, self.strides)

    def read(self):
        """The values, after checking that nothing was written round or between them."""
        memory = self.memory.copy() if self.device == "cpu" else self.memory.get()
        values = self._view(memory).copy()
        self._view(memory).view(f"i{self.dtype.itemsize}")[...] = -1
        assert np.all(memory == 255), f"something was written outside {self.operand.name}"
        return values


def place(device, problem, inputs):
    return {
        each.name: Placed(device, each, problem.alignment, None if each.role == "out" else inputs.get(each.name))
        for each in problem.operands()
    }


def read_outputs(placed):
    return {name: tensor.read() for name, tensor in placed.items() if tensor.operand.role != "in"}


def launch(device, problem, executable, inputs):
    placed = place(device, problem, inputs)
    scratch = problem.operands()[0]._replace(
        name="workspace", dtype="u8", shape=(executable.workspace_bytes + 1,), strides=(1,)
    )
    workspace = Placed(device, scratch, 256)
    pointers = [*(tensor.pointer for tensor in placed.values()), *scalar_words(problem.scalars.values())]
    executable.launch(pointers, workspace.pointer, 0)
    workspace.read()
    return read_outputs(placed)


def to_host(array):
    return array if isinstance(array, np.ndarray) else array.view(f"u{array.itemsize}").get().view(array.dtype)


def call(runtime, device, problem, inputs):
    """Through the runtime's array functions."""
    placed = place(device, problem, inputs)
    given = {name: tensor.array for name, tensor in placed.items()}
    if problem.op == "pool":
        options = {
            name: getattr(problem, name) for name in ("mode", "window", "stride", "padding", "ceil", "count_padding")
        }
        if problem.direction == "backward":
            runtime.pool_backward(given["y"], problem.input, indices=given.get("indices"), out=given["x"], **options)
            return read_outputs(placed)
        results = runtime.pool(given["x"], out=given["y"], return_indices="indices" in given, **options)
        return read_outputs(placed) | ({"indices": to_host(results[1])} if "indices" in given else {})
    options = {"accumulate": problem.accumulate, "sm_count": problem.sm_count, "tf32": problem.dtype == "tf32"}
    if isinstance(problem, Conv):
        options |= {
            name: getattr(problem, name)
            for name in ("stride", "padding", "dilation", "groups", "activation", "negative_slope")
        }
        options |= {name: given[name] for name in ("bias", "residual") if name in given}
        options |= {"residual_at": problem.residual} if problem.residual else {}
        x, w, y = (given[name] for name in "xwy")
        if problem.direction == "forward":
            runtime.conv(x, w, out=y, **options)
        elif problem.direction == "backward_data":
            runtime.conv_backward_data(y, w, problem.input, out=x, **options)
        else:
            runtime.conv_backward_filter(x, y, problem.weight, out=w, **options)
        return read_outputs(placed)
    extras = {name: given[name] for name in ("bias", "aux", "scale_a", "scale_b") if name in given}
    options |= {"fast_accum": problem.fast_accum, "bf16_products": problem.bf16_products}
    results = runtime.matmul(given["a"], given["b"], epilogue=problem.epilogue, out=given["d"], **extras, **options)
    return read_outputs(placed) | ({"bias_grad": to_host(results[1])} if "bias_grad" in given else {})
