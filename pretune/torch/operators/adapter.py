"""How one ATen operator is served."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pretune.schema.aten import CallBinding
from pretune.torch.binding import BoundProblem
from pretune.torch.internals import C

PyTorchKernel = Callable[..., Any]  # takes the operator's arguments
_TENSORS = {Tensor, torch.nn.Parameter}


def serve_plainly(
    bound: list[BoundProblem], pytorchs: PyTorchKernel, arguments: Sequence[Any], named: dict[str, Any]
) -> Any:
    return bound[0].run(arguments, named.get("out"))


def facts(tensor: Tensor | None) -> Any:
    """A tensor's part of a signature."""
    return None if tensor is None else (tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device())


def whole_signature(*arguments: Any) -> Any:
    """Of an operator whose every argument counts."""
    parts = [
        (each.shape, each.stride(), each.dtype, each.get_device()) if type(each) in _TENSORS
        else tuple(each) if type(each) is list else each
        for each in arguments
    ]  # fmt: skip
    return *parts, C._get_deterministic_algorithms()


def plain_switches(dtype: torch.dtype) -> tuple[bool, ...]:
    return True, C._get_deterministic_algorithms()


def scattering_switches(dtype: torch.dtype) -> tuple[bool, ...]:
    """In deterministic mode PyTorch refuses a gradient that it scatters, or warns, and the program should hear so."""
    return not C._get_deterministic_algorithms(), False


class Adapter(NamedTuple):
    """`signature` and `matches_pytorch` take the operator's arguments. The last runs only once."""

    signature: Callable[..., Any]  # all that decides the problems; it runs at every call
    switches: Callable[[Any], tuple[bool, ...]]  # from the first argument's dtype, the fields of Switches
    serve: Callable[[list[BoundProblem], PyTorchKernel, Sequence[Any], dict[str, Any]], Any] = serve_plainly
    matches_pytorch: Callable[..., bool] = lambda *arguments, **named: True
    as_permitted: Callable[[Any], Any] = lambda problem: problem  # with what pretune's own settings allow
    plans_each_size: bool = False  # PyTorch does, which takes it as long as building a plan takes us
    gpu_only: bool = False  # PyTorch has no kernel of it for the CPU
    context: Callable[..., dict[str, Any]] = lambda *arguments: {}  # what else the ATen table is told of a call
    # For a call that only a gate makes, and that ATen's table therefore lacks:
    stands_for: str = ""  # the operator that PyTorch calls instead, whose override counts it
    replaces: str = ""  # the call that it does the work of, and more; it gives None where it has no plan
    pose: Callable[..., list[CallBinding]] | None = None
    pytorchs: PyTorchKernel | None = None
