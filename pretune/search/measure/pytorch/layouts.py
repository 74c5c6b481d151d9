"""The strides that tell PyTorch a layout."""

from torch import Tensor

from pretune.schema.calls import with_axes
from pretune.schema.tensor import LAYOUTS, layout_strides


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
