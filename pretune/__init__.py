"""Tune GPU operators once for a whole fleet.

Exports are lazy, so that a producer loads no CUDA library and a runtime no Celery.
"""

from importlib import import_module
from typing import Any

__version__ = "0.3.0"

_EXPORTS = {
    "Attention": "pretune.schema.attention",
    "BadInput": "pretune.schema.errors",
    "CacheWarning": "pretune.schema.errors",
    "Conv": "pretune.schema.conv",
    "CrossEntropy": "pretune.schema.cross_entropy",
    "Gemm": "pretune.schema.gemm",
    "Norm": "pretune.schema.norm",
    "Pool": "pretune.schema.pool",
    "PretuneError": "pretune.schema.errors",
    "Producer": "pretune.producer.api",
    "Resize": "pretune.schema.resize",
    "Runtime": "pretune.runtime.runtime",
    "Target": "pretune.schema.target",
    "WaitTimeout": "pretune.producer.batch",
    "can_fuse": "pretune.runtime.fusion",
    "parse_problem": "pretune.schema.problem",
    "problem_key": "pretune.schema.problem",
}
__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name == "torch":
        return import_module("pretune.torch")
    if name not in _EXPORTS:
        raise AttributeError(f"module 'pretune' has no attribute {name!r}")
    return getattr(import_module(_EXPORTS[name]), name)
