"""The CUDA back end. Importing anything here loads CUDA libraries."""
