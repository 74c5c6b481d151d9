"""Element types by name."""

from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np

FLOATS = ("f16", "bf16", "f32", "tf32", "f64")
COMMON_FLOATS = ("f16", "bf16", "f32")
FP8 = ("e4m3", "e5m2")

_BYTES = {"f16": 2, "bf16": 2, "f32": 4, "tf32": 4, "f64": 8, "e4m3": 1, "e5m2": 1, "u8": 1, "i64": 8}

# As NumPy with ml_dtypes, and PyTorch, spell them.
LONG_NAMES = {
    "f16": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
    "f64": "float64",
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
}
INTEGERS = {"u8": "uint8", "i64": "int64"}  # masks and indices


def storage(dtype: str) -> str:
    """What memory holds: tf32 is a permission to round, and its data is f32."""
    return "f32" if dtype == "tf32" else dtype


def itemsize(dtype: str) -> int:
    return _BYTES[dtype]


@cache
def numpy_dtype(dtype: str) -> "np.dtype[Any]":
    """The imports are here because they take longer than most commands do."""
    import ml_dtypes  # noqa: F401 - teaches NumPy the names
    import numpy as np

    return np.dtype((LONG_NAMES | INTEGERS)[storage(dtype)])
