"""Recognise the pointwise kernel that Inductor would generate after a convolution or a product.

Its body is read as a tree of tuples such as ("add", a, b), whose leaves are numbers and `Load`s.
"""

from functools import partial
from math import isfinite, pi, prod, sqrt
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from pretune.schema.aten.fused import Pointwise

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_OPERATIONS = {"load", "constant", "to_dtype", "add", "sub", "mul", "truediv", "neg", "reciprocal", "sqrt", "rsqrt"}
_OPERATIONS |= {"relu", "sigmoid", "exp", "tanh", "gt", "where"}
_VECTORS = ("bias", "mean", "variance", "gamma", "beta")


class Load(NamedTuple):
    kind: str  # "result" of the call, "residual", "vector" with a value for each channel, or "other"
    buffer: str


class Recognised(NamedTuple):
    pointwise: Pointwise
    buffers: list[str | None]  # the residual and then the vectors, with None for those that it does not read

    def described(self, graph: Any) -> Any:
        """All that a site may take to be the same at every call."""
        return self.pointwise, [each and graph.get_dtype(each) for each in self.buffers]


def recognised(call: Any, kernel: Any, graph: Any) -> Recognised | None:
    """`kernel` is the buffer that Inductor computes from the result of `call`."""
    if (tree := _tree_of(call, kernel, graph)) is None:
        return None
    tree, after = _without(tree, "add", "residual")
    tree, fields = _without_activation(tree)
    tree, before = (tree, None) if after else _without(tree, "add", "residual")
    normed, vectors = _without_norm(tree, fields)
    tree, vectors["bias"] = _without(normed, "add", "vector")
    if tree != Load("result", call.get_name()) or not (fields or after or before or vectors["bias"]):
        return None
    if "norm_eps" in fields and (own := call.inputs[2:]):  # on the CPU a convolution keeps its bias
        if vectors["bias"] or own[0].codegen_reference() != own[0].get_name() or own[0].get_stride()[0] != 1:
            return None
        vectors["bias"] = own[0].get_name()
    residual = "after_activation" if after else "before_activation" if before else None
    converts = vectors["bias"] is not None and graph.get_dtype(vectors["bias"]) != call.get_dtype()
    pointwise = Pointwise(normed != tree, residual=residual, folds=converts or "norm_eps" in fields, **fields)
    return Recognised(pointwise, [after or before, *map(vectors.get, _VECTORS)])


def _without(tree: Any, operation: str, kind: str) -> tuple[Any, str | None]:
    """The tree less a last operation with a load of that kind, and the load's buffer."""
    match tree:
        case (name, a, b) if name == operation:
            for rest, load in ((a, b), (b, a)):
                if isinstance(load, Load) and load.kind == kind:
                    return rest, load.buffer
    return tree, None


def _without_activation(tree: Any) -> tuple[Any, dict[str, Any]]:
    match tree:
        case ("relu" | "sigmoid" as activation, x):
            return x, {"activation": activation}
        case ("where", ("gt", x, 0), same, ("mul", again, float(slope))) if x == same == again:
            return x, {"activation": "leaky_relu", "negative_slope": slope}
        case ("truediv", x, ("add", ("exp", ("neg", same)), 1)) | ("mul", x, ("sigmoid", same)) if x == same:
            return x, {"activation": "swish"}
        case ("mul", ("mul", x, 0.5), ("add", ("tanh", argument), 1)):
            cubes = (("mul", ("mul", x, x), x), ("mul", x, ("mul", x, x)))
            if argument in [("mul", ("add", x, ("mul", cube, 0.044715)), sqrt(2 / pi)) for cube in cubes]:
                return x, {"activation": "gelu"}
    return tree, {}


def _without_norm(tree: Any, fields: dict[str, Any]) -> tuple[Any, dict[str, str | None]]:
    rest, beta = _without(tree, "add", "vector")
    rest, gamma = _without(rest, "mul", "vector")
    match rest:
        case ("mul", ("sub", x, Load("vector", mean)), ("rsqrt", ("add", Load("vector", variance), float(eps)))):
            fields["norm_eps"] = eps
            return x, {"mean": mean, "variance": variance, "gamma": gamma, "beta": beta}
    return tree, {}


def _tree_of(call: Any, kernel: Any, graph: Any) -> Any:
    """None unless the kernel's output could be the call's own: as large, and with each element where it was read."""
    from torch._inductor import ir
    from torch._inductor.virtualized import V

    ours, theirs, are_equal = kernel.layout, call.layout, graph.sizevars.statically_known_equals
    if not (isinstance(kernel.data, ir.Pointwise) and type(ours) is type(theirs) is ir.FixedLayout):
        return None
    if not _OPERATIONS.issuperset(kernel.data.inner_fn_opcount().used_ops):
        return None
    sizes = (prod(ours.size), prod(theirs.size), ours.storage_size(), theirs.storage_size())
    if ours.dtype != theirs.dtype or ours.dtype not in _DTYPES or not all(are_equal(n, sizes[0]) for n in sizes):
        return None
    (index,), ranges = ir.dependencies.index_vars_no_squeeze(ours.size, prefix="i")
    index = [each * int(size != 1) for each, size in zip(index, ours.size, strict=True)]
    axes = zip(index, ours.size, ours.stride, strict=True)
    channel = next((each for each, *axis in axes if axis == [theirs.size[1], theirs.stride[1]]), None)
    simplified = partial(graph.sizevars.simplify_with_ranges, var_ranges=ranges)
    position = simplified(ours.make_indexer()(index))

    class Reader:
        """It hands its trees over in a box, since Inductor would take a tuple for several values."""

        def __getattr__(self, operation: str) -> Any:
            def read(*operands: Any, **named: Any) -> SimpleNamespace:
                tree = (operation, *(getattr(each, "tree", each) for each in operands))
                return SimpleNamespace(tree=_simplest(tree, (ours.dtype, torch.float32)))

            return read

        def load(self, buffer: str, at: Any) -> SimpleNamespace:
            at, dtype, kind = simplified(at), graph.get_dtype(buffer), "other"
            if at == channel and dtype in _DTYPES and buffer != call.get_name():
                kind = "vector"
            elif at == position and dtype == ours.dtype:
                kind = "result" if buffer == call.get_name() else "residual"
            return SimpleNamespace(tree=Load(kind, buffer))

    with V.set_ops_handler(Reader()):
        return kernel.data.inner_fn(index).value.tree


def _simplest(tree: Any, roundings: tuple[torch.dtype, ...]) -> Any:
    match tree:
        case ("constant", value, dtype) if dtype in roundings and isfinite(value):
            return float(value)
        case ("to_dtype", x, dtype, *_) if dtype in roundings:
            return x
        case ("mul", x, 1):
            return x
        case ("reciprocal", ("sqrt", x)):
            return "rsqrt", x
    return tree
