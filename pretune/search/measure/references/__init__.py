"""Each op's reference."""

from typing import Any

from pretune.search.measure.references.attention import AttentionReference
from pretune.search.measure.references.conv import ConvReference
from pretune.search.measure.references.gemm import GemmReference
from pretune.search.measure.references.pool import PoolReference
from pretune.search.measure.references.reference import Reference

REFERENCES: dict[str, type[Reference[Any]]] = {
    "conv": ConvReference,
    "gemm": GemmReference,
    "pool": PoolReference,
    "attention": AttentionReference,
}
