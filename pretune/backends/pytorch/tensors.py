"""Memory that is not PyTorch's, as its tensors."""

import torch
from torch import Tensor

from pretune.schema.dtypes import INTEGERS, LONG_NAMES
from pretune.schema.tensor import Operand


def tensor_at(pointer: int, operand: Operand, device: torch.device) -> Tensor:
    dtype = getattr(torch, (LONG_NAMES | INTEGERS)[operand.dtype])
    storage = torch._C._construct_storage_from_data_pointer(pointer, device, operand.nbytes)
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, operand.shape, operand.strides)
