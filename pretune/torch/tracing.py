"""The problems that a model would pose on a GPU, found on tensors that have shapes and no data."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from pretune.schema.errors import BadInput
from pretune.schema.problem import Problem
from pretune.torch.internals import TORCH_DTYPES, overload
from pretune.torch.operators import ADAPTERS, AtenCall


def problems(
    model: torch.nn.Module, *inputs: Any, training: bool = False, autocast: torch.dtype | None = None, **named: Any
) -> dict[Problem, int]:
    """The problems of `model(*inputs, **named)`, each with its number of calls. `training` adds the backward pass.

    Nothing is computed, so no GPU is needed, the model may be on the meta device, and it is left as it was. A model
    whose control flow depends on its tensors' values cannot be traced: use `pretune run --record`.
    """
    from torch._subclasses.fake_tensor import FakeTensorMode  # slow to import

    def hollow(tensor: Tensor) -> Tensor:
        made = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
        return made.requires_grad_(tensor.requires_grad and training)

    modes, recorder = {module: module.training for module in model.modules()}, _Recorder()
    state = dict((*model.named_parameters(), *model.named_buffers()))
    try:
        model.train(training)
        with FakeTensorMode(allow_non_fake_inputs=True), torch.set_grad_enabled(training):
            state, inputs, named = pytree.tree_map_only(Tensor, hollow, (state, inputs, named))
            with recorder:
                with _FusedAttention(), torch.autocast("cpu", autocast, enabled=autocast is not None):
                    output = torch.func.functional_call(model, state, inputs, named)
                loss = getattr(output, "loss", None)
                roots = [
                    t
                    for t in pytree.tree_leaves(output if loss is None else loss)
                    if getattr(t, "requires_grad", False)
                ]
                torch.autograd.backward(roots, [torch.empty_like(root) for root in roots])
    finally:
        for module, mode in modes.items():
            module.training = mode
    return dict(recorder.counts)


class _Recorder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[Problem] = Counter()
        self._names = {overload(name): name for name in ADAPTERS}

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **(kwargs or {})), self._names.get(function)
        posed = []
        with suppress(BadInput, IndexError):
            posed = AtenCall(name, args, kwargs or {}).posed() if name else []
        self.counts.update(each.problem for each in posed)
        if not posed or function._schema.is_mutable:
            return result
        # The CPU's kernels choose other layouts than the GPU's, and the layers after them would follow.
        made = (
            torch.empty_strided(meta.shape, meta.strides, dtype=TORCH_DTYPES[meta.dtype])
            for each in posed
            for meta in each.returns.values()
        )
        if name == "convolution_backward":
            return (*(next(made) if wanted else None for wanted in args[-1][:2]), result[2])
        return tuple(made) if isinstance(result, tuple) else next(made)


class _FusedAttention(TorchFunctionMode):  # type: ignore[misc]
    """With dropout, the CPU would spell attention out in matrix products that a GPU never makes."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.nn.functional.scaled_dot_product_attention and len(args) > 4:
            args = (*args[:4], 0.0, *args[5:])
        elif function is torch.nn.functional.scaled_dot_product_attention:
            kwargs["dropout_p"] = 0.0
        elif function is torch.nn.functional.multi_head_attention_forward and not kwargs.get("need_weights", True):
            args = (*args[:10], 0.0, *args[11:])
        return function(*args, **kwargs)
