"""ATen's nearest and linear interpolation, and its backward."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from pretune.schema.aten.call import CallBinding, Rival, TensorMeta
from pretune.schema.aten.resize import backward, operator_name
from pretune.schema.resize import MODES
from pretune.torch.internals import overload
from pretune.torch.operators.adapter import Adapter, plain_switches, scattering_switches, whole_signature

GATHERED = "gathered_resize_gradient"  # the call that compiled code makes in place of Inductor's kernels
_ADDS_PER_US, _BYTES_PER_US = 6e5, 4e6  # on an H200, Inductor's kernels reach 5.3e5


def _transposes_its_forward(
    centre: float, grad: Tensor, size: Sequence[int], shape: Sequence[int], *scales: float | None
) -> bool:
    """On a GPU, PyTorch's gradient of the nearest mode finds each element's readers by a formula of its own. Rounding,
    with or without a fused multiply-add, can make those other elements than the forward pass's, which ours takes."""
    for old, new, scale in zip(shape[2:], size, (*scales, None, None, None), strict=False):
        step, factor = np.float32(1 / scale if scale else old / new), np.float32(scale or new / old)
        sources = np.minimum(np.floor((np.arange(new, dtype=np.float32) + centre) * step), old - 1)
        first_readers, exact = np.searchsorted(sources, np.arange(old + 1)), np.arange(old + 1.0) * factor
        for theirs in (exact.astype(np.float32) - centre, (exact - centre).astype(np.float32)):
            if not np.array_equal(np.minimum(np.ceil(theirs), new), first_readers):
                return False
    return True


def _rounds_as_on_a_gpu(x: Tensor, size: Sequence[int], *scales: float | None) -> bool:
    """The CPU's exact nearest mode takes half an element off each coordinate, rounds, and adds it again."""
    for old, new, scale in zip(x.shape[2:], size, (*scales, None, None, None), strict=False) if x.is_cpu else ():
        exact = (np.arange(new) + 0.5) * np.float32(1 / scale if scale else old / new)
        if not np.array_equal(np.floor(exact.astype(np.float32)), np.floor((exact - 0.5).astype(np.float32) + 0.5)):
            return False
    return True


def pytorchs_gradient(grad: Tensor, shape: Sequence[int], align_corners: bool, scales: Sequence[float] | None) -> Any:
    """Of a linear resize of any number of axes."""
    name = f"{operator_name('linear', grad.dim() - 2)}_backward"
    return overload(name)(grad, grad.shape[2:], shape, align_corners, *scales or ())


def _against_inductor(
    tf32: bool, grad: TensorMeta, shape: Sequence[int], align_corners: bool, scales: Sequence[float] | None
) -> list[CallBinding]:
    """Inductor makes an atomic add for each neighbour. It computes `grad` on the way, which a plan needs stored."""
    axes = len(shape) - 2
    (posed,) = backward("linear", axes, tf32, grad, grad.shape[2:], shape, align_corners, *scales or ())
    read = posed.problem.sources[0]
    return [posed._replace(rival=Rival(read.size * 2**axes / _ADDS_PER_US - 2 * read.nbytes / _BYTES_PER_US))]


_PLAIN = Adapter(whole_signature, plain_switches)
_FORWARD = {"nearest": _PLAIN, "nearest_exact": _PLAIN._replace(matches_pytorch=_rounds_as_on_a_gpu), "linear": _PLAIN}
_BACKWARD = {
    "nearest": _PLAIN._replace(matches_pytorch=partial(_transposes_its_forward, 0.0)),
    "nearest_exact": _PLAIN._replace(matches_pytorch=partial(_transposes_its_forward, 0.5)),
    "linear": _PLAIN._replace(switches=scattering_switches),
}
ADAPTERS = {
    operator_name(mode, axes) + suffix: adapter
    for mode in MODES
    for axes in (1, 2, 3)
    for suffix, adapter in (("", _FORWARD[mode]), ("_backward", _BACKWARD[mode]))
}
ADAPTERS[GATHERED] = _BACKWARD["linear"]._replace(
    stands_for="upsample_bilinear2d_backward", pose=_against_inductor, pytorchs=pytorchs_gradient
)
