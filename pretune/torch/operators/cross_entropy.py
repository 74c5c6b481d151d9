"""aten::cross_entropy_loss, with a backward pass of our own.

PyTorch saves the log-probabilities, so a program may overwrite its logits between the loss and the backward pass. We
save a copy of the logits for that reason, which takes the same memory. Copy-on-write would not do: it moves the logits
when they are written, away from whatever holds their address, such as a DLPack view or a CUDA graph.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pretune.schema.aten.cross_entropy import ARGUMENTS, NAME
from pretune.schema.operation import scalar_words
from pretune.torch.binding import OUT_OF_MEMORY, BoundProblem
from pretune.torch.internals import C, is_plain, is_transformed, is_under_hooks, overload
from pretune.torch.operators.adapter import Adapter, PyTorchKernel, plain_switches, whole_signature

_DEFAULTS = (None, None, None, 1, -100, 0.0)


def _with_defaults(arguments: Sequence[Any]) -> tuple[Any, ...]:
    return *arguments, *_DEFAULTS[len(arguments) :]


def _context(logits: Tensor, *_: Any) -> dict[str, Any]:
    """The CPU's autocast has made the logits f32 by now. A GPU's widens only the loss."""
    autocast = logits.is_cuda and torch.is_autocast_enabled("cuda")
    return {"training": logits.requires_grad and C.is_grad_enabled(), "autocast": autocast}


def _signature(*arguments: Any) -> Any:
    """Without the amount of smoothing, which may follow a schedule."""
    *given, smoothing = _with_defaults(arguments)
    learns_weight = given[2] is not None and given[2].requires_grad
    return whole_signature(*given, smoothing > 0, 0 <= smoothing <= 1, learns_weight, *_context(*given).values())


def _is_allowed(logits: Tensor, target: Tensor, weight: Tensor | None = None, *_: Any) -> bool:
    """PyTorch refuses a gradient for the weights, and in deterministic mode a sum over pixels."""
    is_refused = logits.dim() > 2 and C._get_deterministic_algorithms()
    return not (is_refused or (weight is not None and weight.requires_grad))


def _serve(bound: list[BoundProblem], pytorchs: PyTorchKernel, arguments: Sequence[Any], _: Any) -> Any:
    logits, *rest = _with_defaults(arguments)
    scalars, trains = scalar_words(rest[-2:]), len(bound) == 2
    if trains:
        # Checkpointing, which works by hooks, repeats the call and needs the same saved tensors, plan or no plan.
        if is_under_hooks() or not _pays_for_its_copy(*bound):
            return None
        try:
            logits = logits.clone(memory_format=torch.contiguous_format)
        except OUT_OF_MEMORY:
            return None
    results = bound[0].run((logits, *rest), None, scalars)
    if results is None:
        return None
    return _record(logits, (bound[1], scalars, rest, results)) if trains else results[0]


def _pays_for_its_copy(forward: BoundProblem, backward: BoundProblem) -> bool:
    """A copy of the logits moves the same bytes as the backward plan, and so takes no longer."""
    copy_us = backward.baseline_us - backward.saved_us
    return bool(forward.choice and backward.choice and forward.saved_us + backward.saved_us > copy_us)


class _Recorded(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, logits: Tensor, call: Any) -> Any:
        context.bound, context.scalars, (target, weight, *context.options), (loss, *statistics) = call
        context.save_for_backward(logits, target, weight, *statistics)
        return loss

    @staticmethod
    def backward(context: Any, dloss: Tensor) -> Any:
        logits, target, weight, *statistics = context.saved_tensors
        goes_on = C.is_grad_enabled()
        if not (goes_on or is_transformed()) and is_plain(dloss):
            if dloss.storage_offset() or not dloss.is_contiguous():
                dloss = dloss.clone(memory_format=torch.contiguous_format)
            arguments = (logits, target, weight, *_DEFAULTS[3:ARGUMENTS], dloss, *statistics)
            if (gradient := context.bound.run(arguments, None, context.scalars)) is not None:
                return gradient, None
        with torch.enable_grad():
            loss = overload(NAME).decompose(logits.to(dloss.dtype), target, weight, *context.options)
        return *torch.autograd.grad(loss, logits, dloss, create_graph=goes_on), None


_record = super(torch.autograd.Function, _Recorded).apply  # past the checks for transforms, under which no plan runs

ADAPTERS = {NAME: Adapter(_signature, plain_switches, _serve, _is_allowed, context=_context)}
