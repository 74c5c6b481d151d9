"""Memory that is not PyTorch's, as its tensors."""

import torch
from torch import Tensor

from pretune.schema.calls import with_axes
from pretune.schema.dtypes import INTEGERS, LONG_NAMES
from pretune.schema.tensor import LAYOUTS, Operand, layout_strides


def tensor_at(pointer: int, operand: Operand, device: torch.device) -> Tensor:
    dtype = getattr(torch, (LONG_NAMES | INTEGERS)[operand.dtype])
    storage = torch._C._construct_storage_from_data_pointer(pointer, device, operand.nbytes)
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, operand.shape, operand.strides)


def spellings(tensors: dict[str, Tensor], axes: int) -> list[dict[str, Tensor]]:
    """The tensors with that many axes, in each layout that they are in. Where both layouts are the same bytes,
    PyTorch still tells them apart by the strides of size-1 axes, and may run other kernels."""
    found = []
    for layout in LAYOUTS:
        views = {}
        for name, tensor in tensors.items():
            shape = with_axes(tensor.shape, axes)
            views[name] = tensor if tensor.dim() == 1 else tensor.as_strided(shape, layout_strides(shape, layout))
        if all(views[name].squeeze().stride() == tensor.squeeze().stride() for name, tensor in tensors.items()):
            found.append(views)
    return found
