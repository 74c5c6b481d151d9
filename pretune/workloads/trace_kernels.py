"""What the GPU kernels of a profiler trace tell about the calls that launched them."""

import re
from array import array
from collections import defaultdict
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pretune.workloads.aten import Transposes

# What a kernel's name tells, as bits.
TF32, _TRANSPOSES_KNOWN, _TRANS_A, _TRANS_B, _PRODUCT = 1, 2, 4, 8, 16

_NVIDIA = re.compile(r"_([nt])([nt])[nt]?(?![a-z0-9])", re.IGNORECASE)
_TENSILE = re.compile(r"Cijk_A(ilk|lik)_B(ljk|jlk)")


class Kernels:
    """A kernel shares its `correlation` with a launch, which lies inside its op on the same thread."""

    def __init__(self) -> None:
        self._kernels = array("d")  # correlation, External id, traits, whether it has a graph id
        self._launches: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))  # by thread: time, correlation
        self._graph_launches = array("d")  # correlation

    def see_kernel(self, name: str, args: dict[str, Any]) -> None:
        self._kernels.extend(
            (_number(args.get("correlation")), external_id(args), _traits(name[:1000]), bool(args.get("graph id")))
        )

    def see_runtime_call(self, name: str, args: dict[str, Any], thread: str, time: Any) -> None:
        if "GraphLaunch" in name:
            self._graph_launches.append(_number(args.get("correlation")))
        elif "Launch" in name:
            self._launches[thread].extend((_number(time), _number(args.get("correlation"))))

    def graph_note(self) -> str | None:
        correlation, _, traits, in_graph = self._columns()
        replayed = traits[np.isin(correlation, self._graph_launches) | (in_graph > 0)].astype(int)
        if not len(replayed) and not self._graph_launches:
            return None
        sizes = f" ({len(replayed):,}, of which {np.count_nonzero(replayed & _PRODUCT):,} GEMMs or convolutions)"
        return (
            f"kernels replayed by CUDA graphs have no shapes and were left out{sizes if len(replayed) else ''}: "
            "record the step without graphs"
        )

    def traits(self, thread: str, starts: NDArray[Any], ends: NDArray[Any], ids: NDArray[Any]) -> NDArray[Any]:
        """For each of a thread's calls, which are in order and do not nest, the traits of its kernels."""
        correlation, external, traits, _ = self._columns()
        found = np.zeros(len(starts), int)
        times, launched = np.frombuffer(self._launches[thread]).reshape(-1, 2).T
        call = np.searchsorted(starts, times, side="right") - 1
        inside = (call >= 0) & (times <= ends[call])
        np.maximum.at(found, call[inside], _look_up(launched[inside], correlation, traits))
        # Where launches are missing or on a thread of their own. Some releases repeat the correlation as this id.
        own = external != correlation
        return np.where(found, found, _look_up(ids, external[own], traits[own]))

    def _columns(self) -> NDArray[Any]:
        return np.frombuffer(self._kernels).reshape(-1, 4).T


def transposes(traits: int) -> Transposes | None:
    return (bool(traits & _TRANS_A), bool(traits & _TRANS_B)) if traits & _TRANSPOSES_KNOWN else None


def external_id(args: dict[str, Any]) -> float:
    return _number(args.get("External id", args.get("external id")))


def _number(value: Any) -> float:
    """NaN, which matches nothing, for what is absent."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return float("nan")


def _look_up(wanted: NDArray[Any], keys: NDArray[Any], values: NDArray[Any]) -> NDArray[Any]:
    """The largest value of each wanted key, or 0."""
    if not len(keys):
        return np.zeros(len(wanted), int)
    order = np.lexsort((values, keys))
    place = order[np.searchsorted(keys[order], wanted, side="right") - 1]
    return np.where(keys[place] == wanted, values[place], 0).astype(int)


@lru_cache(maxsize=4096)
def _traits(name: str) -> int:
    """The letters in a name are column-major BLAS's, so the first is our B's."""
    if not re.search("gemm|nvjet|Cijk_|xmma|scudnn", name, re.IGNORECASE):
        return 0
    traits = _PRODUCT | (TF32 if re.search("tf32|s1688gemm", name) else 0)
    if letters := _TENSILE.search(name) or _NVIDIA.search(name):
        trans_b, trans_a = (each in ("t", "T", "lik", "jlk") for each in letters.groups())
        traits |= _TRANSPOSES_KNOWN | _TRANS_A * trans_a | _TRANS_B * trans_b
    return traits
