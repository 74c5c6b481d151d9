"""Run Triton kernels on the CPU, in Triton's interpreter. It is chosen as Triton is imported, so it gets a process."""

import multiprocessing
import os
import struct
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from importlib import import_module

import msgspec
import numpy as np

from pretune.backends.interface import Executable
from pretune.backends.program import Scalar
from pretune.backends.triton.source import TritonSource, nested
from tests.support import arrays

_FORMATS = {"i32": "i", "i64": "q", "fp32": "f", "fp64": "d"}


def interpreted(problem, source, inputs):
    """The outputs of a program, launched with the very bytes that a GPU would be given."""
    return interpreted_as(partial(Interpreted, source), problem, inputs)


def interpreted_as(build, problem, inputs):
    """The same for an executable that has `Interpreted` parts. It is built in the interpreter's process."""
    return _process().submit(_run, problem, build, inputs).result()


@cache
def _process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _choose_interpreter)


def _choose_interpreter():
    os.environ["TRITON_INTERPRET"] = "1"
    warnings.simplefilter("ignore")
    from triton.runtime import interpreter

    def patch_tensor(tensor, *rest, patch=interpreter._patch_lang_tensor):
        patch(tensor, *rest)
        tensor.__index__ = lambda self: self.handle.data.item()  # Triton 3.6 relies on what NumPy 2.4 refuses

    def patch_once(function, patch=interpreter._patch_lang, done=set()):  # noqa: B006
        if function.__module__ not in done:  # it would do so at every call, which is slow
            done.add(function.__module__)
            patch(function)

    def dot(builder, a, b, total, precision, *rest, exact=interpreter.InterpreterBuilder.create_dot):
        if precision.name == "TF32" and a.data.dtype == np.float32:  # the tensor cores ignore the last 13 bits
            a, b = (type(it)((it.data.view(np.int32) & -(1 << 13)).view(np.float32), it.dtype) for it in (a, b))
        return exact(builder, a, b, total, precision, *rest)

    interpreter.InterpreterBuilder.create_dot = dot
    interpreter._patch_lang_tensor, interpreter._patch_lang = patch_tensor, patch_once


def _run(problem, build, inputs):
    with np.errstate(all="ignore"):
        return arrays.launch("cpu", problem, build(), inputs)


class Interpreted(Executable):
    def __init__(self, source):
        self._kernels, self.workspace_bytes = source.kernels, source.workspace_bytes

    def launch(self, pointers, workspace, stream):
        for kernel in self._kernels:
            source = msgspec.json.decode(kernel.source, type=TritonSource)
            given = {name: tuple(it) if isinstance(it, list) else it for name, it in source.constants.items()}
            for (name, (kind, multiple)), argument in zip(source.parameters.items(), kernel.arguments, strict=False):
                if isinstance(argument, Scalar):
                    data = argument.data
                else:
                    word = (workspace if argument.operand is None else pointers[argument.operand]) + argument.offset
                    data = struct.pack("Q", word)
                (value,) = struct.unpack(_FORMATS.get(kind, "Q"), data)
                assert multiple == 1 or value % multiple == 0, f"{name} is no multiple of {multiple}"
                given[name] = _scalar(kind, value)
            _launch(getattr(import_module(f"{source.package}.kernel"), source.function), kernel.blocks, nested(given))


def _scalar(kind, value):
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    dtype = tl.str_to_ty(kind, None)
    return tl.tensor(TensorHandle(np.array([value], _FORMATS.get(kind, "Q")), dtype), dtype)


def _launch(function, programs, given):
    """As the interpreter's own launcher does, which takes only PyTorch's tensors and guesses the numbers' types."""
    from triton.runtime import interpreter

    interpreter._patch_lang(function.fn)
    interpreter.interpreter_builder.set_grid_dim(programs, 1, 1)
    for number in range(programs):
        interpreter.interpreter_builder.set_grid_idx(number, 0, 0)
        function.rewrite()(**given)
