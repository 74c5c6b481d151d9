"""Have a plan gather the gradient of a linear resize, which Inductor would scatter with atomic adds.

Without a plan no call is as fast as Inductor's kernel, so the graph is changed only where a plan pays. A guard has
Dynamo compile it again if that changes, as when a plan arrives or pretune is switched off.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.nn.functional import interpolate

from pretune.torch.binding import OUT_OF_MEMORY
from pretune.torch.inductor import sites
from pretune.torch.internals import C
from pretune.torch.operators.resize import pytorchs_gradient
from pretune.torch.sites.routes import Route, repays
from pretune.torch.sites.site import Site

_HOST_US = 30.0  # that serving a call adds
_GUARDED = "is_gathered_"  # and a place in `_gradients`
_gradients: list["Gradient"] = []


class Gradient:
    """That of one resize in a graph."""

    def __init__(self, y: Tensor, options: tuple[Any, ...]) -> None:
        self._shape, self.options = y.shape, options
        self._kind = {"dtype": y.dtype, "device": y.device, "memory_format": suggest_memory_format(y)}
        self._site: Site | None = None
        self._route: Route | None = None

    def route(self) -> Route | None:
        """None while pretune is off."""
        site = sites.current and sites.current.gathering
        if not (site and site.operator.is_on):
            return None
        if site is not self._site:
            self._site, self._route = site, None
            with suppress(*OUT_OF_MEMORY), unset_fake_temporarily():
                self._route = site.route((torch.empty(self._shape, **self._kind), *self.options), {})
        return self._route

    @property
    def is_gathered(self) -> bool:
        route = self.route()
        return bool(route and not route.on_call and repays([route], _HOST_US))


def __getattr__(name: str) -> bool:
    """What the guards read."""
    if not name.startswith(_GUARDED):
        raise AttributeError(name)
    return _gradients[int(name.removeprefix(_GUARDED))].is_gathered


def gather(module: Any) -> list[Gradient]:
    """Change Dynamo's graph, and return the gradients that are left to Inductor."""
    left = []
    for node, x, gradient in list(_resizes(module.graph)):
        tracer = InstructionTranslator.current_tx()
        if tracer.output.package is not None:  # it is stored with its guards, for processes that may have no pretune
            break
        source = AttrSource(tracer.import_source(__name__), f"{_GUARDED}{len(_gradients)}")
        _gradients.append(gradient)
        install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))
        if not gradient.is_gathered:
            left.append(gradient)
            continue
        with module.graph.inserting_after(node):
            y = module.graph.call_function(torch.ops.pretune.with_gradient.default, (node, x, *gradient.options))
        node.replace_all_uses_with(y, lambda user, y=y: user is not y, propagate_meta=True)
        with module.graph.inserting_before(node):  # last, so that no failure leaves x without its gradient
            node.replace_input_with(x, module.graph.call_method("detach", (x,)))
        module.recompile()
    return left


def counting(compiled: Callable[..., Any], gradients: Sequence[Gradient]) -> Callable[..., Any]:
    """So that they are recorded, or missed. A backward pass is taken to follow each call."""

    @wraps(compiled)
    def count_and_call(*arguments: Any) -> Any:
        for gradient in gradients:
            if route := gradient.route():
                route.count()
        return compiled(*arguments)

    return count_and_call


def _resizes(graph: Any) -> Iterator[tuple[Any, Any, Gradient]]:
    """The linear ones that have a gradient and fixed sizes, each with its input's node."""
    for node in graph.find_nodes(op="call_function", target=interpolate):
        given = inspect.signature(interpolate).bind(*node.args, **node.kwargs).arguments
        x, y = given["input"].meta.get("example_value"), node.meta.get("example_value")
        if node.all_input_nodes != [given["input"]] or "linear" not in given.get("mode", "") or given.get("antialias"):
            continue
        if type(y) is not FakeTensor or not y.requires_grad or C._functorch.is_functorch_wrapped_tensor(y):
            continue
        scale = None if given.get("recompute_scale_factor") else given.get("scale_factor")
        scales = scale and [float(each) for each in (scale if isinstance(scale, Sequence) else [scale] * (y.dim() - 2))]
        if all(type(size) is int for size in (*x.shape, *y.shape)):
            yield node, given["input"], Gradient(y, ([*x.shape], bool(given.get("align_corners")), scales))


class _WithGradient(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, y: Tensor, x: Tensor, *options: Any) -> Tensor:
        context.options, context.layout = options, suggest_memory_format(y)
        return y.clone()  # which Inductor leaves out

    @staticmethod
    def backward(context: Any, grad: Tensor) -> Any:
        dx = torch.ops.pretune.resize_gradient(grad.contiguous(memory_format=context.layout), *context.options)
        return None, dx.contiguous(), *[None] * len(context.options)  # as the scattered gradient is


def _resize_gradient(grad: Tensor, *options: Any) -> Tensor:
    dx = sites.current.gathering.call(grad, *options) if sites.current else pytorchs_gradient(grad, *options)
    return dx.contiguous(memory_format=suggest_memory_format(grad))


def _empty_gradient(grad: Tensor, shape: Sequence[int], *_: Any) -> Tensor:
    return torch.empty(shape, dtype=grad.dtype, device=grad.device, memory_format=suggest_memory_format(grad))


_OPTIONS = "int[] shape, bool align_corners, float[]? scales"
_library = torch.library.Library("pretune", "FRAGMENT")
_library.define(f"with_gradient(Tensor y, Tensor x, {_OPTIONS}) -> Tensor")
_library.impl("with_gradient", _WithGradient.apply, "CompositeImplicitAutograd")
_library.define(f"resize_gradient(Tensor grad, {_OPTIONS}) -> Tensor", tags=torch.Tag.needs_exact_strides)
_library.impl("resize_gradient", _resize_gradient, "CompositeExplicitAutograd")
torch.library.register_fake("pretune::resize_gradient", _empty_gradient, lib=_library)
