"""List and build cuBLASLt's algorithms."""

import ctypes
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import islice, product
from math import log2
from typing import Any

import numpy as np
from msgspec.structs import replace
from nvmath.bindings import cublasLt as lt

from pretune.backends.interface import Code, Executable, Library
from pretune.backends.knobs import in_turn, nearest_first
from pretune.ops.gemm.cublaslt.matmul import Matmul, MatmulExecutable, Reduction, put
from pretune.schema.dtypes import FP8, itemsize
from pretune.schema.errors import PlanError
from pretune.schema.gemm import EPILOGUES, Gemm
from pretune.schema.plan import CublasLtPlan, Plan
from pretune.schema.record import Policy
from pretune.schema.target import Target

Config, Cap, Preference = lt.MatmulAlgoConfigAttribute, lt.MatmulAlgoCapAttribute, lt.MatmulPreferenceAttribute

_ATTRIBUTES: dict[str, tuple[int, Any]] = {
    "algorithm": (Config.ID, ctypes.c_int32),
    "tile": (Config.TILE_ID, ctypes.c_uint32),
    "stages": (Config.STAGES_ID, ctypes.c_uint32),
    "split_k": (Config.SPLITK_NUM, ctypes.c_int32),
    "reduction": (Config.REDUCTION_SCHEME, ctypes.c_uint32),
    "swizzle": (Config.CTA_SWIZZLING, ctypes.c_uint32),
    "custom": (Config.CUSTOM_OPTION, ctypes.c_uint32),
    "inner_shape": (Config.INNER_SHAPE_ID, ctypes.c_uint16),
    "cluster_shape": (Config.CLUSTER_SHAPE_ID, ctypes.c_uint16),
}
_SPLITS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 32, 48, 64, 96, 128)
_HEURISTIC_WORKSPACE = 32 << 20  # what NVIDIA recommends, and PyTorch gives it
_MOST_LISTED = 64
_MOST_TILES = 96
_MOST_WAVES = 6


def _sizes(members: Any) -> dict[int, tuple[int, ...]]:
    """Tile and cluster shapes by their ids, read from names such as TILE_128x64."""
    return {int(member): tuple(map(int, re.findall(r"\d+", member.name))) for member in members}


_TILES = _sizes(lt.MatmulTile)
_CLUSTERS = [
    shape
    for shape, size in sorted(_sizes(lt.ClusterShape).items(), key=lambda item: np.prod(item[1]))
    if np.prod(size) <= 8
]


class CublasLt(Library[Gemm]):
    def __init__(self, target: Target) -> None:
        self._target = target
        self._matmul = lru_cache(16)(Matmul)  # for questions, never for launches
        self._algorithm = lru_cache(256)(self._new_algorithm)  # the same for every size, and only read

    @cached_property
    def _handle(self) -> int:
        return int(lt.create())

    def heuristics(self, problem: Gemm, policy: Policy) -> Iterator[Plan]:
        if not _accepts(problem):
            return
        schemes = int(Reduction.MASK)
        if policy.deterministic:
            schemes &= ~Reduction.INPLACE
        if policy.full_precision and itemsize(problem.result_dtype) == 2:
            schemes &= Reduction.COMPUTE_TYPE
        for limit in dict.fromkeys((min(policy.most_bytes, _HEURISTIC_WORKSPACE), policy.most_bytes)):
            yield from self._ask(problem, limit, schemes)

    def listed(self, problem: Gemm, workspace_limit: int) -> Iterator[Plan]:
        """The list is short, and differs with the limits that it is asked under."""
        for policy in (Policy(workspace_limit), Policy(workspace_limit, True, True, True), Policy(0)):
            yield from self.heuristics(problem, policy)

    def neighbours(self, problem: Gemm, plan: CublasLtPlan) -> Iterable[Plan]:
        if not _accepts(problem) or problem.sm_count:  # an algorithm that was not proposed may not heed the SM count
            return ()
        algorithm = self._algorithm(self._matmul(problem).types, plan)
        customs = range(_capability(algorithm, Cap.CUSTOM_OPTION_MAX)[0] + 1)
        stages = _capability(algorithm, Cap.STAGES_IDS)
        clusters = _CLUSTERS if plan.cluster_shape else []
        schemes = (Reduction.COMPUTE_TYPE, Reduction.INPLACE, Reduction.OUTPUT_TYPE)
        tiles_of_output = problem.batch * problem.m * problem.n / (128 * 128)  # splitting k pays only to fill the GPU
        splits = [
            replace(plan, split_k=split, reduction=int(scheme) if split > 1 else 0)
            for split, scheme in product(nearest_first(_SPLITS, plan.split_k), schemes[:2])
            if split == 1
            or (problem.k >= 64 * split and split * tiles_of_output <= _MOST_WAVES * self._target.sm_count)
        ]
        knobs: list[Iterable[CublasLtPlan]] = [
            (replace(plan, cluster_shape=shape) for shape in clusters),
            (replace(plan, custom=custom) for custom in nearest_first(customs, plan.custom)),
            (replace(plan, stages=count) for count in nearest_first(stages, plan.stages)),
            splits,
            [replace(plan, reduction=int(scheme)) for scheme in schemes if plan.split_k > 1],
            [replace(plan, swizzle=1 - plan.swizzle)],
        ]
        tiles = sorted(_capability(algorithm, Cap.TILE_IDS), key=lambda tile: _distance(tile, plan.tile))
        retiled = (
            self._with_tile(problem, plan, tile, stages, clusters, customs) for tile in tiles if tile != plan.tile
        )
        found = islice(filter(None, retiled), _MOST_TILES)
        valid = [(other for other in moves if other != plan and self._is_valid(problem, other)) for moves in knobs]
        return in_turn([found, *valid, found])  # tiles gain the most, so they get two turns

    def everything(self, problem: Gemm) -> Iterator[Plan]:
        if _accepts(problem) and not problem.sm_count:
            identifiers = lt.matmul_algo_get_ids(self._handle, *self._matmul(problem).types, 256)
            yield from in_turn(self._tilings(problem, CublasLtPlan(int(identifier))) for identifier in identifiers)

    def build(self, problem: Gemm, plan: CublasLtPlan, code: Code) -> Executable:
        if not _accepts(problem):
            raise PlanError("cuBLASLt does not take this problem as it stands")
        try:
            algorithm = self._algorithm((matmul := Matmul(problem)).types, plan)
            return MatmulExecutable(self._handle, matmul, plan, algorithm, self._check(matmul, algorithm))
        except lt.cuBLASLtError as error:
            raise PlanError(f"cuBLASLt: {error}") from None

    def _ask(self, problem: Gemm, workspace_limit: int, schemes: int) -> list[CublasLtPlan]:
        results, count = np.zeros(_MOST_LISTED, lt.matmul_heuristic_result_dtype), ctypes.c_int()
        preference = lt.matmul_preference_create()
        wishes: dict[int, Any] = {
            Preference.MAX_WORKSPACE_BYTES: ctypes.c_uint64(workspace_limit),
            Preference.REDUCTION_SCHEME_MASK: ctypes.c_uint32(schemes),
        }
        for name, operand in zip("BACD", (*problem.sources, problem.result, problem.result), strict=True):
            least = max(problem.alignment, itemsize(operand.dtype))
            wishes[Preference[f"MIN_ALIGNMENT_{name}_BYTES"]] = ctypes.c_uint32(least)
        with suppress(lt.cuBLASLtError):
            for attribute, value in wishes.items():
                put(lt.matmul_preference_set_attribute, preference, attribute, value)
            found = (len(results), results.ctypes.data, ctypes.addressof(count))
            lt.matmul_algo_get_heuristic(self._handle, *self._matmul(problem).descriptors, preference, *found)
        lt.matmul_preference_destroy(preference)
        return [_plan_of(results[index:].ctypes.data) for index in range(count.value) if not results["state"][index]]

    def _new_algorithm(self, types: tuple[int, ...], plan: CublasLtPlan) -> Any:
        algorithm = np.zeros(8, np.uint64)
        address = algorithm.ctypes.data
        lt.matmul_algo_init(self._handle, *types, plan.algorithm, address)
        for name, (attribute, kind) in islice(_ATTRIBUTES.items(), 1, None):
            put(lt.matmul_algo_config_set_attribute, address, attribute, kind(getattr(plan, name)))
        return algorithm

    def _check(self, matmul: Matmul, algorithm: Any) -> int:
        """The workspace that it needs. Raises cuBLASLtError if it cannot run the problem."""
        result = np.zeros(1, lt.matmul_heuristic_result_dtype)
        lt.matmul_algo_check(self._handle, *matmul.descriptors, algorithm.ctypes.data, result.ctypes.data)
        return int(result["workspace_size"][0])

    def _is_valid(self, problem: Gemm, plan: CublasLtPlan) -> bool:
        try:
            self._check(matmul := self._matmul(problem), self._algorithm(matmul.types, plan))
        except lt.cuBLASLtError:
            return False
        return True

    def _with_tile(
        self, problem: Gemm, plan: CublasLtPlan, tile: int, stages: list[int], clusters: list[int], customs: range
    ) -> CublasLtPlan | None:
        """Kernels exist for few combinations, so another tile may need another value of a second knob."""
        plan = replace(plan, tile=tile)
        others = [
            plan,
            *(replace(plan, cluster_shape=shape) for shape in clusters[1:4]),
            *(replace(plan, custom=custom) for custom in customs[:4]),
            *(replace(plan, stages=count) for count in stages[:8]),
        ]
        return next((other for other in others if self._is_valid(problem, other)), None)

    def _tilings(self, problem: Gemm, plan: CublasLtPlan) -> Iterator[CublasLtPlan]:
        """One valid plan for each of an algorithm's tiles."""
        with suppress(lt.cuBLASLtError):
            algorithm = self._algorithm(self._matmul(problem).types, plan)
            # The check does not look at pointers, and a kernel that needs more alignment than they have would fault.
            needs = (_capability(algorithm, Cap[f"MIN_ALIGNMENT_{name}_BYTES"])[0] for name in "ABCD")
            if max(needs) > problem.alignment:
                return
            stages, customs = (
                _capability(algorithm, Cap.STAGES_IDS),
                range(_capability(algorithm, Cap.CUSTOM_OPTION_MAX)[0] + 1),
            )
            for tile in _capability(algorithm, Cap.TILE_IDS) or [0]:
                starts = (
                    replace(plan, stages=stages[0] if stages else 0, cluster_shape=shape) for shape in _CLUSTERS[:2]
                )
                found = (self._with_tile(problem, start, tile, stages, _CLUSTERS, customs) for start in starts)
                yield from islice(filter(None, found), 1)


def _accepts(problem: Gemm) -> bool:
    epilogue = EPILOGUES[problem.epilogue]
    if problem.dtype == "f64" and epilogue.activation.endswith("gelu"):
        return False  # its GELU has f32 constants, and is off by 1e-9
    if problem.row_scales and (problem.batch > 1 or problem.alignment < 16):
        return False
    # cuBLASLt documents these outputs only for aligned operands of 16 bits or more, and gradients for one matrix.
    if epilogue.aux or epilogue.gradient_of:
        return problem.alignment == 16 and problem.dtype not in FP8 and not (epilogue.gradient_of and problem.batch > 1)
    return True


def _plan_of(algorithm: int) -> CublasLtPlan:
    values, written = {}, ctypes.c_size_t()
    for name, (attribute, kind) in _ATTRIBUTES.items():
        value = kind()
        buffer = (ctypes.addressof(value), ctypes.sizeof(value), ctypes.addressof(written))
        lt.matmul_algo_config_get_attribute(algorithm, attribute, *buffer)
        values[name] = value.value
    return CublasLtPlan(**values)


def _capability(algorithm: Any, attribute: int) -> list[int]:
    """A capability that is one 32-bit number or an array of them."""
    size, address = ctypes.c_size_t(), algorithm.ctypes.data
    lt.matmul_algo_cap_get_attribute(address, attribute, 0, 0, ctypes.addressof(size))
    values = np.zeros(size.value // 4, np.int32)
    if size.value:
        lt.matmul_algo_cap_get_attribute(address, attribute, values.ctypes.data, size.value, ctypes.addressof(size))
    return list(values.tolist())


def _distance(tile: int, other: int) -> float:
    ours, theirs = _TILES.get(tile), _TILES.get(other)
    if not ours or not theirs:
        return 100.0
    rows, columns = (log2(mine / their) for mine, their in zip(ours, theirs, strict=True))
    return abs(rows + columns) + abs(rows - columns) / 3  # the area matters more than the shape
