"""Matrix products in NumPy."""

from collections.abc import Callable

from pretune.backends.interface import Libraries
from pretune.backends.numpy.backend import NumpyLibrary
from pretune.backends.numpy.steps import Array
from pretune.schema.gemm import Gemm
from pretune.schema.plan import NumpyPlan


def _split_k(problem: Gemm, a: Array, b: Array) -> Array:
    half = problem.k // 2
    result: Array = a[..., :half] @ b[:, :half] + a[..., half:] @ b[:, half:]
    return result


ALGORITHMS: dict[str, Callable[[Gemm, Array, Array], Array]] = {
    "matmul": lambda problem, a, b: a @ b,
    "transposed": lambda problem, a, b: (b.mT @ a.mT).mT,
    "split_k": _split_k,
}
LIBRARIES: Libraries = {NumpyPlan: lambda backend: NumpyLibrary(ALGORITHMS)}
