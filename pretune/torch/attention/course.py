"""How the calls of one signature are run: by PyTorch's choice, by a plan, or by a back end that builds nothing."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from pretune.backends.pytorch.calls import CALLS
from pretune.runtime.choice import Choice
from pretune.schema.plan import PyTorchPlan
from pretune.torch.attention.new_lengths import RUN, AttentionSize, NewLengths
from pretune.torch.attention.planned import PlannedAttention
from pretune.torch.operators.attention import pytorchs_choice
from pretune.torch.routes import Route

Way = Callable[..., tuple[Tensor | None, Any]]  # takes q, k, v, mask, dropout, causal and scale


class Course:
    def __init__(self, lengths: NewLengths, arguments: tuple[Any, ...], enable_gqa: bool, training: bool) -> None:
        """`arguments` are those of a way."""
        self.way: Way | None = None
        self.is_plan = False
        self.awaited = 0  # calls that checkpointing has yet to repeat, in the same way
        self.run: Hashable | None = None  # signatures that have the same one may share a course, which has no plan
        self._choice: Choice | None = None
        self._planned: Way | None = None
        self._stopgap, self._is_one_of_many, self._patience = _stopgap(enable_gqa, *arguments), False, 0
        q, k, _, mask, dropout, causal, scale = arguments
        if self._stopgap:
            size = AttentionSize(q.shape, k.shape, training, (q.dtype, q.device, mask is None, dropout, causal, scale))
            self._is_one_of_many, self._patience = lengths.is_one_of_many(size), size.patience
            if (run := lengths.run_of(size)) and self._is_one_of_many:
                self.run, self._patience = (run, self._stopgap), RUN * self._patience

    def spares_a_build(self, route: Route) -> bool:
        return bool(self._stopgap and (self._is_one_of_many or (route.bound and route.bound[0].in_range)))

    def decide(self, route: Route) -> None:
        choice = route.bound[0].choice if route.serving and not self.run else None
        if choice is not self._choice:
            self._choice, self._planned = choice, _way_of(route, choice) if choice else None
        self.way = self._planned
        if self._stopgap and ((route.bound and route.bound[0].in_range) or (self._is_one_of_many and not choice)):
            # cuDNN's plan for this very size is the faster. It pays once the size stays, as it does in a graph.
            stays = route.calls > self._patience or torch._C._cuda_isCurrentStreamCapturing()
            self.way = None if stays else self._planned or self._stopgap
        self.is_plan = self.way is not None and self.way is self._planned


def _way_of(route: Route, choice: Choice) -> Way:
    return CALLS[choice.plan.name] if isinstance(choice.plan, PyTorchPlan) else PlannedAttention(route.bound[0], choice)


def _stopgap(
    enable_gqa: bool, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, causal: bool, scale: Any
) -> Way | None:
    """What can take a call that PyTorch would give to cuDNN."""
    if not q.is_cuda or not q.numel() or q.dim() != 4 or k.shape[:3] != v.shape[:3] or not 0 <= dropout < 1:
        return None
    if pytorchs_choice(q, k, v, mask, dropout, causal, enable_gqa=enable_gqa) != SDPBackend.CUDNN_ATTENTION:
        return None
    if (scale is not None and scale <= 0) or any(step % 8 for each in (q, k, v) for step in each.stride()[:3]):
        return None
    if mask is not None and (causal or mask.dtype not in (torch.bool, q.dtype) or mask.shape[-1] != k.shape[2]):
        return None
    cuda = torch.backends.cuda
    if cuda.can_use_flash_attention(cuda.SDPAParams(q, k, v, mask, dropout, causal, enable_gqa)):
        return CALLS["flash"]
    alone = cuda.SDPAParams(k, k, v, None, dropout, False, False)  # its call repeats shared heads, and aligns a mask
    return CALLS["efficient"] if cuda.can_use_efficient_attention(alone) else None
