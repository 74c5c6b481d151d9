"""Our own attention kernels."""
