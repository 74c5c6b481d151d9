"""Small GEMMs, with the kernel that runs small convolutions."""

from pretune.backends.kernels.library import OwnKernel
from pretune.backends.triton.product import DTYPES, Config, Product
from pretune.schema.gemm import Gemm

_ACTIVATIONS = {
    "none": "identity",
    "bias": "identity",
    "relu": "relu",
    "relu_bias": "relu",
    "gelu": "gelu",
    "gelu_bias": "gelu",
}


def _product(problem: Gemm) -> Product:
    a, b, d = (each.strides[1:] for each in problem.operands()[:3])
    ending = {"ACTIVATION": _ACTIVATIONS[problem.epilogue]}
    return Product(problem, (1, 1, problem.m), problem.n, problem.k, (0, 0, *a), (0, *b), (0, *d), ending)


def configs(problem: Gemm) -> list[Config]:
    if problem.dtype not in DTYPES or problem.epilogue not in _ACTIVATIONS:
        return []
    return [] if problem.batch > 1 or problem.accumulate or problem.sm_count else _product(problem).configs()


KERNEL = OwnKernel("product", configs, lambda problem, config: _product(problem).source(config))
