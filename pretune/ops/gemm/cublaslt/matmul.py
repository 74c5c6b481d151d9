"""A GEMM as cuBLASLt's descriptors, and the launch of one algorithm on them.

cuBLASLt is column-major, so it computes our D's transpose, B'A': its A is our B, and its B is our A.
"""

import ctypes
import os
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from nvmath.bindings import cublasLt as lt

from pretune.backends.interface import Executable, Traits
from pretune.schema.dtypes import FP8, itemsize
from pretune.schema.errors import PlanError
from pretune.schema.gemm import Gemm
from pretune.schema.plan import CublasLtPlan
from pretune.schema.tensor import Operand

Desc, Layout, Reduction = lt.MatmulDescAttribute, lt.MatrixLayoutAttribute, lt.ReductionScheme

_TYPES = {"f32": 0, "f64": 1, "f16": 2, "bf16": 14, "e4m3": 28, "e5m2": 29}  # cudaDataType_t
_COMPUTE_32F, _COMPUTE = 68, {"f64": 70, "tf32": 77}  # cublasComputeType_t
_EPILOGUES = {"none": "DEFAULT", "bgrada": "BGRADB", "bgradb": "BGRADA"}
_POINTERS = {
    "bias": Desc.BIAS_POINTER,
    "bias_grad": Desc.BIAS_POINTER,
    "aux": Desc.EPILOGUE_AUX_POINTER,
    "scale_a": Desc.B_SCALE_POINTER,
    "scale_b": Desc.A_SCALE_POINTER,
}


def put(setter: Any, descriptor: int, attribute: int, value: Any) -> None:
    setter(descriptor, attribute, ctypes.addressof(value), ctypes.sizeof(value))


class Matmul:
    """The descriptors of one problem. A launch writes pointers into them, so each executable has its own."""

    def __init__(self, problem: Gemm) -> None:
        a, b, d, *others = problem.operands()
        scale = "f64" if problem.dtype == "f64" else "f32"
        compute = _COMPUTE.get(problem.dtype, _COMPUTE_32F)
        self.problem = problem
        self.types = (compute, *(_TYPES[dtype] for dtype in (scale, b.dtype, a.dtype, d.dtype, d.dtype)))
        self.operation = lt.matmul_desc_create(compute, _TYPES[scale])
        layouts = [_layout(b, problem.trans_b), _layout(a, problem.trans_a), _layout(d, False)]
        self.descriptors = (self.operation, *layouts, layouts[2])
        weakref.finalize(self, _destroy, self.operation, layouts, os.getpid()).atexit = False
        self._scalars = np.array([1, problem.accumulate], np.float64 if scale == "f64" else np.float32)
        self.alpha, self.beta = self._scalars.ctypes.data, self._scalars[1:].ctypes.data
        self.pointer_attributes = [(place, int(_POINTERS[each.name])) for place, each in enumerate(others, 3)]
        self._set(Desc.TRANSA, ctypes.c_int32(problem.trans_b))
        self._set(Desc.TRANSB, ctypes.c_int32(problem.trans_a))
        self._set(
            Desc.EPILOGUE, ctypes.c_uint32(lt.Epilogue[_EPILOGUES.get(problem.epilogue, problem.epilogue.upper())])
        )
        if problem.sm_count:
            self._set(Desc.SM_COUNT_TARGET, ctypes.c_int32(problem.sm_count))
        if problem.fast_accum:
            self._set(Desc.FAST_ACCUM, ctypes.c_int8(1))
        for mode in (Desc.A_SCALE_MODE, Desc.B_SCALE_MODE) if problem.row_scales else ():
            self._set(mode, ctypes.c_int32(lt.MatmulMatrixScale.OUTER_VEC_32F))
        for operand in others:
            if operand.name == "aux":
                unit = 8 if operand.dtype == "u8" else 1  # a mask is measured in bits
                self._set(Desc.EPILOGUE_AUX_LD, ctypes.c_int64(operand.strides[1] * unit))
                self._set(Desc.EPILOGUE_AUX_BATCH_STRIDE, ctypes.c_int64(operand.strides[0] * unit))
            if operand.name == "bias" and problem.dtype in FP8:
                self._set(Desc.BIAS_DATA_TYPE, ctypes.c_int32(_TYPES[operand.dtype]))
            # Heuristics and checks read these pointers' alignment, so show them the least that is promised.
            self._set(_POINTERS[operand.name], ctypes.c_uint64(256 + max(problem.alignment, itemsize(operand.dtype))))

    def _set(self, attribute: int, value: Any) -> None:
        put(lt.matmul_desc_set_attribute, self.operation, attribute, value)


def _layout(matrix: Operand, transposed: bool) -> int:
    (batch, rows, columns), (step, down, across) = matrix.shape, matrix.strides
    stored = (rows, columns, across) if transposed else (columns, rows, down)
    layout: int = lt.matrix_layout_create(_TYPES[matrix.dtype], *stored)
    if batch > 1:
        put(lt.matrix_layout_set_attribute, layout, Layout.BATCH_COUNT, ctypes.c_int32(batch))
        put(lt.matrix_layout_set_attribute, layout, Layout.STRIDED_BATCH_OFFSET, ctypes.c_int64(step))
    return layout


def _destroy(operation: int, layouts: list[int], pid: int) -> None:
    if os.getpid() == pid:
        lt.matmul_desc_destroy(operation)
        for layout in layouts:
            lt.matrix_layout_destroy(layout)


class MatmulExecutable(Executable):
    def __init__(self, handle: int, matmul: Matmul, plan: CublasLtPlan, algorithm: Any, workspace_bytes: int) -> None:
        self._handle, self._matmul, self._plan = handle, matmul, plan
        self._algorithm, self._algorithm_address = algorithm, algorithm.ctypes.data
        self._pointer = ctypes.c_uint64()
        self._pointer_address = ctypes.addressof(self._pointer)
        self.workspace_bytes = workspace_bytes

    def launch(self, pointers: Sequence[int], workspace: int, stream: int) -> None:
        matmul, a, b, d = self._matmul, pointers[0], pointers[1], pointers[2]
        operation, b_layout, a_layout, d_layout, _ = matmul.descriptors
        try:
            for place, attribute in matmul.pointer_attributes:
                self._pointer.value = pointers[place]
                lt.matmul_desc_set_attribute(operation, attribute, self._pointer_address, 8)
            lt.matmul(
                self._handle, operation, matmul.alpha, b, b_layout, a, a_layout, matmul.beta, d, d_layout, d, d_layout,
                self._algorithm_address, workspace, self.workspace_bytes, stream,
            )  # fmt: skip
        except lt.cuBLASLtError as error:
            raise PlanError(f"cuBLASLt: {error}") from None

    def traits(self) -> Traits:
        reduction = self._plan.reduction
        wide_result = itemsize(self._matmul.problem.result_dtype) > 2
        return Traits(
            reduction != Reduction.INPLACE, wide_result or reduction in (Reduction.NONE, Reduction.COMPUTE_TYPE)
        )
