"""How the calls of one signature are run: by PyTorch's choice, by a plan, or by a kernel that builds nothing."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.attention import SDPBackend

from pretune.ops.attention.pytorch.calls import CALLS
from pretune.runtime.choice import Choice
from pretune.schema.plan import PyTorchPlan
from pretune.torch.binding import address_of
from pretune.torch.eager.attention.new_lengths import RUN, AttentionSize, NewLengths, Visits
from pretune.torch.eager.attention.planned import HOST_US, PlannedAttention
from pretune.torch.eager.attention.spelled_out import as_if_spelled_out
from pretune.torch.eager.attention.substitutes import substitute
from pretune.torch.internals import C
from pretune.torch.operators.attention import lacks_only_shape, pytorchs_choice
from pretune.torch.sites.routes import Route, repays

# It takes q, k, v, mask, dropout, causal and scale, and gives y, or None if PyTorch has to make the call.
Kernel = Callable[..., Tensor | None]


class AttentionDispatch:
    def __init__(self, lengths: NewLengths, arguments: tuple[Any, ...], enable_gqa: bool, training: bool) -> None:
        """`arguments` are those of a kernel."""
        self.kernel: Kernel | None = None
        self.training, self.is_plan = training, False
        self.awaited = 0  # calls that checkpointing has yet to repeat, with the same kernel
        self.run: Hashable | None = None  # signatures that have the same one may share a dispatch, which has no plan
        self.visits: Visits | None = None  # of its family, if PyTorch would give the call to cuDNN
        self._is_one_of_many = False
        self._choice: Choice | None = None
        self._planned: Kernel | None = None
        q, k, _, mask, dropout, causal, scale = arguments
        backend = pytorchs_choice(*arguments[:6], enable_gqa=enable_gqa)
        self.is_spelled_out = backend == SDPBackend.MATH and lacks_only_shape(*arguments)
        if backend != SDPBackend.CUDNN_ATTENTION:
            return
        size = AttentionSize(q.shape, k.shape, training, (q.dtype, q.device, mask is None, dropout, causal, scale))
        name = substitute(training, *arguments)
        self._substitute = _PYTORCH_KERNELS[name] if name else None
        self._is_one_of_many, self._break_even_calls = lengths.is_one_of_many(size), size.break_even_calls
        self.visits, self._is_slight = lengths.visits_of(size), size.is_slight
        if (run := lengths.run_of(size)) and name and self._is_one_of_many:
            self.run, self._break_even_calls = (run, name), RUN * self._break_even_calls

    def stop_awaiting(self, *_: Tensor) -> None:
        self.awaited = max(0, self.awaited - 1)

    def spares_a_build(self, route: Route) -> bool:
        if self.visits is None or self.visits.lengths_return:
            return False
        return bool((self._substitute and self._is_one_of_many) or (route.bound and route.bound[0].in_range))

    def decide(self, route: Route) -> None:
        bound = route.bound[0] if route.bound else None
        choice = bound.choice if bound and route.serving and not self.run and not bound.is_short_of_memory else None
        if not (repays([route], HOST_US[self.training]) or self._is_one_of_many or (bound and bound.in_range)):
            choice = None
        if choice is not self._choice:
            self._choice, self._planned = choice, self._kernel_of(route, choice) if choice else None
        self.kernel = self._planned
        if self.visits and ((bound and bound.in_range) or (self._is_one_of_many and not choice)):
            # cuDNN's plan for this very size is the fastest. Its build pays once the size stays, as it does in a graph.
            stays = route.calls > self._break_even_calls or C._cuda_isCurrentStreamCapturing()
            self.kernel = self._planned or self._substitute
            if stays or (self.kernel and not self._is_slight and self.visits.has_come_before(route.calls)):
                self.kernel = None
        self.is_plan = self.kernel is not None and self.kernel is self._planned

    def _kernel_of(self, route: Route, choice: Choice) -> Kernel:
        plan, bound = choice.plan, route.bound[0]
        kernel = _PYTORCH_KERNELS[plan.name] if isinstance(plan, PyTorchPlan) else PlannedAttention(bound, choice)
        return partial(as_if_spelled_out, kernel) if self.is_spelled_out else kernel


def _if_aligned(
    call: Callable[..., tuple[Tensor, Tensor]], q: Tensor, k: Tensor, v: Tensor, *rest: Any
) -> Tensor | None:
    return None if (address_of(q) | address_of(k) | address_of(v)) & 15 else call(q, k, v, *rest)[0]


_PYTORCH_KERNELS: dict[str, Kernel] = {name: partial(_if_aligned, call) for name, call in CALLS.items()}
