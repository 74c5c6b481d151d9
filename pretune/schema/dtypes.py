"""Element types by name."""

from typing import Any

import ml_dtypes
import numpy as np

FLOATS = ("f16", "bf16", "f32", "tf32", "f64")
FP8 = ("e4m3", "e5m2")

_NUMPY: dict[str, np.dtype[Any]] = {
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
    "e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "u8": np.dtype(np.uint8),
}
BY_NUMPY = {dtype: name for name, dtype in _NUMPY.items() if name != "u8"}


def storage(dtype: str) -> str:
    """What memory holds: tf32 is a permission to round, and its data is f32."""
    return "f32" if dtype == "tf32" else dtype


def numpy_dtype(dtype: str) -> np.dtype[Any]:
    return _NUMPY[storage(dtype)]


def itemsize(dtype: str) -> int:
    return numpy_dtype(dtype).itemsize
