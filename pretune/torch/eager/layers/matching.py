"""Know a call that has come before, in less time than its signature takes."""

from collections.abc import Callable
from copy import deepcopy
from operator import itemgetter

from torch import Tensor

from pretune.torch.internals import C, tensor_guard
from pretune.torch.sites.site import Arguments

Matcher = Callable[[Arguments], bool]


def matcher(model: Arguments, varying: int | None = None) -> Matcher:
    """Tells calls with such arguments, under the same modes of the dispatcher. That at `varying` may differ."""
    places = [place for place, each in enumerate(model) if isinstance(each, Tensor)]
    others = [place for place in range(len(model)) if place not in (*places, varying)]
    tensors_of = itemgetter(*places) if len(places) > 1 else itemgetter(slice(1))
    options_of = itemgetter(*others) if others else len
    has_tensors, options = tensor_guard(*tensors_of(model)), deepcopy(options_of(model))
    is_grad_enabled, records = C.is_grad_enabled, C.is_grad_enabled()
    return lambda given: (
        has_tensors(*tensors_of(given)) and options_of(given) == options and is_grad_enabled() is records
    )
