"""PyTorch's own attention kernels, as plans."""
