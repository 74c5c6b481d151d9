"""The CUDA driver and compiler. Importing anything here loads CUDA libraries."""
