"""How one ATen operator is served."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from pretune.torch.binding import BoundProblem

PyTorchKernel = Callable[..., Any]  # takes the operator's arguments


def serve_plainly(
    bound: list[BoundProblem], pytorchs: PyTorchKernel, arguments: Sequence[Any], named: dict[str, Any]
) -> Any:
    return bound[0].run(arguments, named.get("out"))


def facts(tensor: Tensor | None) -> Any:
    """A tensor's part of a signature."""
    return None if tensor is None else (tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device())


def by_channels(x: Tensor, *_: Any, **named: Any) -> tuple[Hashable, int]:
    return x.shape[1:2], x.numel()


class Adapter(NamedTuple):
    """`signature`, `family` and `matches_pytorch` take the operator's arguments. The last runs only once."""

    signature: Callable[..., Any]  # all that decides the problems; it runs at every call
    switches: Callable[[Any], tuple[bool, ...]]  # from the first argument's dtype, the fields of Switches
    serve: Callable[[list[BoundProblem], PyTorchKernel, Sequence[Any], dict[str, Any]], Any] = serve_plainly
    matches_pytorch: Callable[..., bool] = lambda *arguments, **named: True
    as_permitted: Callable[[Any], Any] = lambda problem: problem  # with what pretune's own settings allow
    # A quick guess at what the calls of a family share, and the elements that grow with its size. It picks no plan.
    family: Callable[..., tuple[Hashable, int]] = by_channels
