"""Run a user's program under pretune, and read what its processes leave behind. Nothing here imports PyTorch."""
