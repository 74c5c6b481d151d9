"""The problems of a step on tensors that have shapes and no data."""

import copy
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import fake_tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from pretune.schema.aten import ATEN, CallBinding, NotServed
from pretune.torch.internals import TORCH_DTYPES, described
from pretune.torch.operators import AtenCall
from pretune.torch.trace.as_on_gpu import AsOnGpu
from pretune.torch.trace.known_values import KnownValues
from pretune.torch.trace.model_problems import ModelProblems
from pretune.workloads.aten import OTHER_OPS, why_left_out


def without_data(
    model: torch.nn.Module, inputs: Any, named: dict[str, Any], training: bool, autocast: torch.dtype | None
) -> tuple[ModelProblems, bool]:
    """The eager problems, and whether any is posed under torch.compile."""
    found, known = ModelProblems(), KnownValues()
    as_on_gpu = AsOnGpu(known, lambda reason: found.left_out.update([reason]), partial(_pose, found))
    recorder = _Recorder(found, as_on_gpu)
    state = dict((*model.named_parameters(), *model.named_buffers()))
    with (
        in_mode(model, training),
        torch.compiler.set_stance("force_eager"),
        fake_tensor.FakeTensorMode(allow_non_fake_inputs=True),
    ):
        state, inputs, named = pytree.tree_map_only(Tensor, as_on_gpu.to_meta, (state, inputs, named))
        with as_on_gpu:
            inputs, named = pytree.tree_map(_copied, (inputs, named))
        with known, recorder:
            with as_on_gpu, torch.autocast("cpu", autocast, enabled=autocast is not None):
                output = torch.func.functional_call(model, state, inputs, named)
            if training and (roots := roots_of(output)):
                torch.autograd.backward(roots, [torch.empty_like(root) for root in roots])
    if not training and autocast is None and torch.backends.mha.get_fastpath_enabled():
        layers = [
            each for each in model.modules() if isinstance(each, torch.nn.MultiheadAttention) and each.batch_first
        ]
        reason = (
            "the fast path of nn.MultiheadAttention, whose GEMMs differ (see torch.backends.mha.set_fastpath_enabled)"
        )
        found.left_out.update([reason] * len(layers))
    return found, recorder.compiled


def _pose(found: ModelProblems, name: str, *arguments: Any, **named: Any) -> list[CallBinding]:
    try:
        posed = AtenCall(name, arguments, named).posed()
    except NotServed as reason:
        found.left_out[f"{reason} (aten::{name})"] += 1
        return []
    for each in posed:
        found.add(each.problem)
    return posed


def _copied(given: Any) -> Any:
    """An input such as a KV cache, which the model would fill with tensors that have no data."""
    try:
        return given if isinstance(given, Tensor | torch.nn.Module) else copy.deepcopy(given)
    except TypeError:  # it holds a lock, a file or the like
        return given


class _Recorder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, found: ModelProblems, as_on_gpu: AsOnGpu) -> None:
        super().__init__()
        self._found, self._as_on_gpu, self.compiled = found, as_on_gpu, False

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **(kwargs or {})), function.name()
        if name in ("aten::view", "aten::_unsafe_view"):
            return _as_really_viewed(args[0], result)
        if name == "aten::_scaled_dot_product_flash_attention_for_cpu":  # inside nn.MultiheadAttention
            given: tuple[Any, ...] = (*args[:3], self._as_on_gpu.dropout, *args[4:])
            self._as_on_gpu.attend(*given, **kwargs or {})
        if self._as_on_gpu.in_one_kernel or name.startswith(("prim::", "profiler::")) or "_for_cpu" in name:
            return result
        if (operator := name.removeprefix("aten::")) in ATEN:
            return self._as_posed(_pose(self._found, operator, *args, **kwargs or {}), result)
        if operator.partition(".")[0] in ATEN:
            self._found.left_out[f"calls of an overload that the runtime does not serve ({name})"] += 1
        elif not name.startswith("aten::"):
            self._found.left_out[f"custom operators, with all inside them ({name})"] += 1
        elif (reason := why_left_out(name.partition(".")[0])) not in (None, OTHER_OPS):
            self._found.left_out[f"{reason} ({name})"] += 1
        return result

    def _as_posed(self, posed: list[CallBinding], result: Any) -> Any:
        self.compiled |= any(frame.f_code.co_name == "compile_wrapper" for frame, _ in traceback.walk_stack(None))
        # The CPU chooses other layouts and types than the GPU, and the calls after it would follow.
        returned = iter([meta for each in posed for meta in each.returns.values()])

        def relaid(tensor: Tensor) -> Tensor:
            meta = next(returned, None)
            if meta is None or meta.shape != tensor.shape or meta == described(tensor):
                return tensor
            return tensor.new_empty_strided(meta.shape, meta.strides, dtype=TORCH_DTYPES[meta.dtype])

        return pytree.tree_map_only(Tensor, relaid, result)


def _as_really_viewed(tensor: Tensor, view: Tensor) -> Tensor:
    """A fake view gives axes of size 1 other strides than a real one, and `matmul` then runs a batched product."""
    if 1 not in view.shape:
        return view
    shape, strides, wanted = tensor.shape, tensor.stride(), view.shape
    with _disable_current_modes():
        real = torch.empty_strided(shape, strides, device="meta").view(wanted).stride()
    return view if real == view.stride() else view.as_strided(wanted, real)


@contextmanager
def in_mode(model: torch.nn.Module, training: bool) -> Iterator[None]:
    """Afterwards each module has its attributes and buffers again, whatever it cached in them."""
    before = [(held, dict(held)) for module in model.modules() for held in (vars(module), module._buffers)]
    try:
        model.train(training)
        with torch.inference_mode(False), torch.set_grad_enabled(training):
            yield
    finally:
        for held, entries in before:
            held.clear()
            held.update(entries)


def roots_of(output: Any) -> list[Tensor]:
    loss = getattr(output, "loss", None)
    return [each for each in pytree.tree_leaves(output if loss is None else loss) if getattr(each, "requires_grad", 0)]
