"""Have Inductor write `next(getattr(extern_kernels, "pretune__SITE", iter(())), KERNEL)` where it would write `KERNEL`.

Such code names no plan and runs without pretune too, so a cached graph stays right whatever happens to the plans.
Inductor's hooks for custom passes are left to the user: each holds one pass, and max-autotune chooses after them.
"""

import hashlib
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any

import torch

from pretune.schema.aten.fused import Pointwise
from pretune.torch.inductor import sites
from pretune.torch.inductor.attention import ATTENTION_OPERATORS
from pretune.torch.internals import overload
from pretune.torch.sites.router import warn

_OTHER_WRAPPERS = ("cpp_wrapper", "fx_wrapper")  # than Python's
_SITES = {kernel: name for name, kernel in sites.KERNELS.items()}


@cache
def watch_for_compiling() -> None:
    """For the life of the process. Inductor takes seconds to import, so it is hooked when it is first used."""
    with suppress(AttributeError):
        backend = torch._TorchCompileInductorWrapper
        compile_graph = backend.__call__

        @wraps(compile_graph)
        def hook_and_compile(compiler: Any, graph: Any, *arguments: Any, **named: Any) -> Any:
            _hook_once()
            return _with_gathering(compiler, graph)(compile_graph(compiler, graph, *arguments, **named))

        backend.__call__ = hook_and_compile
        return
    _step_aside("it has no back end by the usual name")


def _step_aside(reason: object) -> None:
    warn(f"this PyTorch's Inductor is not as expected ({reason})", "Only the overrides serve compiled code")


def _with_gathering(compiler: Any, graph: Any) -> Callable[[Any], Any]:
    """Change the graph, and return what wraps its compiled function."""
    try:
        from torch._inductor import config

        if sites.current and not any(compiler.config.get(name, getattr(config, name)) for name in _OTHER_WRAPPERS):
            from pretune.torch.inductor.gathering import counting, gather

            if left := gather(graph):
                return partial(counting, gradients=left)
    except Exception as error:  # the graph must still compile
        warn(f"this PyTorch's Dynamo is not as expected ({error})", "No plan runs a compiled resize's gradient")
    return lambda compiled: compiled


@cache
def _hook_once() -> None:
    try:
        from torch._inductor.codecache import FxGraphHashDetails
        from torch._inductor.ir import ExternKernel
        from torch._inductor.scheduler import Scheduler
        from torch._inductor.select_algorithm import KernelNamespace

        hashing, naming = _hashed_apart(FxGraphHashDetails.__init__), _through_sites(ExternKernel.get_kernel_name)
        writing = _with_skips(Scheduler._codegen)
    except (ImportError, AttributeError) as error:
        _step_aside(error)
    else:
        FxGraphHashDetails.__init__, ExternKernel.get_kernel_name, Scheduler._codegen = hashing, naming, writing
        KernelNamespace.__getattr__ = sites.find


def _hashed_apart(describe: Callable[..., None]) -> Callable[..., None]:
    """Graphs with sites have cache keys of their own, or a cached graph without them would be taken."""
    version = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))).hexdigest()

    @wraps(describe)
    def describe_with_sites(details: Any, *arguments: Any, **named: Any) -> None:
        describe(details, *arguments, **named)
        if sites.current:
            details.pretune = version, Pointwise._fields, sites.current.device

    return describe_with_sites


def _through_sites(kernel_of: Callable[[Any], str]) -> Callable[[Any], str]:
    from torch._inductor.virtualized import V

    differs = False

    @wraps(kernel_of)
    def kernel_or_site(call: Any) -> str:
        nonlocal differs
        kernel = kernel_of(call)
        if differs or not sites.current or kernel not in _SITES:
            return kernel
        try:
            if not _is_python(V.graph):
                return kernel
            site = _call_of(_site_name(_SITES[kernel], call, V.graph), kernel)
            if skip := getattr(call, "pretune_skip", None):
                name = f"{_site_name(_SITES[kernel], call, V.graph, skip.found.described(V.graph))}_{sites.FUSED}"
                return f"{_call_of(name, 'lambda plain, *_: plain')}({site}, {skip.arguments()})"
            return site
        except Exception as error:  # the graph must still compile
            differs = True
            _step_aside(error)
            return kernel

    return kernel_or_site


def _call_of(site: str, otherwise: str) -> str:
    return f"next(getattr(extern_kernels, {site!r}, iter(())), {otherwise})"


def _with_skips(write: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    from torch._inductor.virtualized import V

    from pretune.torch.inductor.skipping import fusable, skipping

    def is_wanted(call: Any) -> bool:
        is_fusable = getattr(call, "python_kernel_name", None) in sites.FUSABLE
        return bool(is_fusable and sites.current and call.get_device().type == sites.current.device)

    @wraps(write)
    def write_with_skips(scheduler: Any, nodes: Any) -> None:
        try:
            pairs = fusable(nodes, is_wanted) if sites.current and _is_python(V.graph) else []
        except Exception as error:  # the graph must still compile
            pairs = []
            warn(f"this PyTorch's Inductor is not as expected ({error})", "No plan is fused with a pointwise kernel")
        with skipping(scheduler.get_backend(pairs[0].call.get_device()), pairs) if pairs else nullcontext():
            write(scheduler, nodes)

    return write_with_skips


def _is_python(graph: Any) -> bool:
    return not (graph.aot_mode or any(getattr(graph, name) for name in _OTHER_WRAPPERS))


def _site_name(name: str, call: Any, graph: Any, *more: Any) -> str:
    """Lines that make the same call share a site, in any graph. Any that differ in an option must not."""
    if unknown := set(call.kwargs) - {each.name for each in overload(sites.operator_of(name))._schema.arguments}:
        raise TypeError(f"it gives {name} {', '.join(sorted(unknown))}")
    tensors = [(each.get_dtype(), each.get_device(), each.get_size(), each.get_stride()) for each in call.inputs]
    digest = hashlib.sha256(repr((tensors, call.layout, call.constant_args, call.kwargs, more)).encode()).hexdigest()
    sizes = "dynamic" if graph.sizevars.shape_env.var_to_range else sites.FIXED
    site = f"{sites.PREFIX}{name}__{sizes}_{digest[:16]}"
    return f"{site}_{sites.TRAINING}" if name in ATTENTION_OPERATORS and not _gives_only_y(call) else site


def _gives_only_y(attention: Any) -> bool:
    node = attention.fx_node
    return node.target is attention.op_overload and all(user.args == (node, 0) for user in node.users)
