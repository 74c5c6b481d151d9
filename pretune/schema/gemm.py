"""The matrix product problem, in row-major terms."""

from functools import lru_cache
from math import gcd, log2
from typing import Any, NamedTuple

from msgspec.structs import force_setattr

from pretune.schema import fields
from pretune.schema.dtypes import FLOATS, FP8, itemsize, storage
from pretune.schema.errors import ProblemError
from pretune.schema.operation import Difficulty, Operation, Place, StandIns
from pretune.schema.tensor import Operand, packed_strides, round_up


class Epilogue(NamedTuple):
    """What follows the product: add bias, keep `aux`, apply `activation`; or scale by the derivative at `aux`."""

    activation: str = "identity"  # relu, gelu, drelu or dgelu
    bias: bool = False
    aux: bool = False
    gradient_of: str | None = None  # the operand that bias_grad sums


EPILOGUES = {
    "none": Epilogue(),
    "bias": Epilogue(bias=True),
    "relu": Epilogue("relu"),
    "relu_bias": Epilogue("relu", bias=True),
    "relu_aux": Epilogue("relu", aux=True),
    "relu_aux_bias": Epilogue("relu", bias=True, aux=True),
    "gelu": Epilogue("gelu"),
    "gelu_bias": Epilogue("gelu", bias=True),
    "gelu_aux": Epilogue("gelu", aux=True),
    "gelu_aux_bias": Epilogue("gelu", bias=True, aux=True),
    "drelu": Epilogue("drelu", aux=True),
    "drelu_bgrad": Epilogue("drelu", aux=True, gradient_of="d"),
    "dgelu": Epilogue("dgelu", aux=True),
    "dgelu_bgrad": Epilogue("dgelu", aux=True, gradient_of="d"),
    "bgrada": Epilogue(gradient_of="a"),
    "bgradb": Epilogue(gradient_of="b"),
}
MASK_ROW_BITS = 128  # cuBLASLt pads each row of a ReLU mask to a multiple of this
DECODE_TOKENS = {"f16": 64, "bf16": 64, "e4m3": 256, "e5m2": 256}  # up to here, reading the weights takes the longest
_LEAST_STREAMED_BYTES = 1 << 20
_FLAGS = {"row_scales": FP8, "fast_accum": FP8, "bf16_products": ("f32",)}  # with their dtypes


class Gemm(Operation, frozen=True, kw_only=True, tag="gemm"):
    """D[m,n] = epilogue(A[m,k] B[k,n]), `batch` times over.

    In canonical form a packed leading dimension or batch stride and a default `b_dtype` or `out_dtype` are None.
    `operands()` gives them resolved.
    """

    op = "gemm"
    plural = "GEMMs"
    rate_unit = "TFLOP/s"
    may_vary = frozenset((name, None) for name in ("batch", "m", "k", "lda", "ldb", "stride_a"))

    dtype: str
    m: int
    n: int
    k: int
    trans_a: bool = False
    trans_b: bool = False
    batch: int = 1
    lda: int | None = None
    ldb: int | None = None
    ldd: int | None = None
    stride_a: int | None = None
    stride_b: int | None = None
    stride_d: int | None = None
    b_dtype: str | None = None
    out_dtype: str | None = None
    epilogue: str = "none"
    accumulate: bool = False
    alignment: int = 16
    sm_count: int | None = None
    row_scales: bool = False  # FP8: scale_a has a value for each row of A, and scale_b for each column of B
    fast_accum: bool = False  # FP8: the whole sum may stay in the tensor cores, which keep fewer bits
    bf16_products: bool = False  # f32: plans may add up products of bf16 pieces, which rounds differently

    def __post_init__(self) -> None:
        self._settle_dtypes()
        for name in ("m", "n", "k", "batch"):
            force_setattr(self, name, fields.whole(name, getattr(self, name)))
        force_setattr(self, "epilogue", fields.choice("epilogue", self.epilogue, tuple(EPILOGUES)))
        force_setattr(self, "alignment", fields.alignment(self.alignment, self.dtype))
        force_setattr(self, "sm_count", fields.sm_count(self.sm_count))
        fields.flag("accumulate", self.accumulate)
        force_setattr(self, "trans_a", self._settle_matrix("a", self.m, self.k, fields.flag("trans_a", self.trans_a)))
        force_setattr(self, "trans_b", self._settle_matrix("b", self.k, self.n, fields.flag("trans_b", self.trans_b)))
        self._settle_matrix("d", self.m, self.n, False)
        if self.stride_d is not None:
            ld = self.ldd or self.n
            stacked = self.stride_d >= (self.m - 1) * ld + self.n
            interleaved = self.stride_d >= self.n and ld >= (self.batch - 1) * self.stride_d + self.n
            if not (stacked or interleaved):
                raise ProblemError("stride_d", f"{self.stride_d} makes the outputs of a batch overlap")

    def _settle_dtypes(self) -> None:
        force_setattr(self, "dtype", fields.choice("dtype", self.dtype, FLOATS + FP8))
        fp8 = self.dtype in FP8
        for name, dtypes in _FLAGS.items():
            if fields.flag(name, getattr(self, name)) and self.dtype not in dtypes:
                raise ProblemError(name, f"applies to {' and '.join(dtypes)} only, and the dtype is {self.dtype}")
        if self.b_dtype is not None:
            b_dtype = fields.choice("b_dtype", self.b_dtype, FP8 if fp8 else (self.dtype,))
            force_setattr(self, "b_dtype", None if b_dtype == self.dtype else b_dtype)
        if self.out_dtype is not None:
            outs = ("bf16", "f16", "f32") if fp8 else ("f64",) if self.dtype == "f64" else (self.dtype, "f32")
            out = storage(fields.choice("out_dtype", self.out_dtype, tuple(dict.fromkeys(outs))))
            force_setattr(self, "out_dtype", None if out == storage(outs[0]) else out)

    def _settle_matrix(self, name: str, rows: int, columns: int, transposed: bool) -> bool:
        """Settle one operand's leading dimension and batch stride, and return whether it still counts as transposed."""
        lines, length = (columns, rows) if transposed else (rows, columns)
        ld, stride = getattr(self, f"ld{name}"), getattr(self, f"stride_{name}")
        ld = length if ld is None else fields.whole(f"ld{name}", ld, most=fields.MAX_ELEMENTS)
        if ld < length and lines > 1:
            raise ProblemError(f"ld{name}", f"{ld} is less than the stored row's length, {length}")
        stride = lines * ld if stride is None else fields.whole(f"stride_{name}", stride, 0, fields.MAX_ELEMENTS)
        if lines == 1:
            ld = length
        if transposed and (lines == 1 or ld == 1):  # a packed vector is its own transpose
            transposed, lines, length, ld = False, rows, columns, columns
        fields.bounded("m" if name != "b" else "n", (self.batch - 1) * stride + lines * ld)
        force_setattr(self, f"ld{name}", None if ld == length else ld)
        force_setattr(self, f"stride_{name}", None if self.batch == 1 or stride == lines * ld else stride)
        return transposed

    @property
    def streamed(self) -> str | None:
        is_decode = self.batch == 1 and self.m <= DECODE_TOKENS.get(self.dtype, 0)
        return "b" if is_decode and self.sources[1].nbytes >= _LEAST_STREAMED_BYTES else None

    @property
    def result_dtype(self) -> str:
        return self.out_dtype or ("bf16" if self.dtype in FP8 else storage(self.dtype))

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def difficulty(self) -> Difficulty:
        """Libraries are near the roofline, unless rows do not start on whole vectors or a batch shares a matrix."""
        matrices = self.operands()[:3]
        steps = (
            stride * itemsize(each.dtype)
            for each in matrices
            for stride, extent in zip(each.strides, each.shape, strict=True)
            if stride > 1 and extent > 1
        )
        narrow = 0 if self.dtype in ("f32", "f64") else 2 * log2(16 / gcd(self.alignment, *steps))
        reread = sum(each.size for each in matrices) / sum(min(each.size, each.span) for each in matrices)
        return Difficulty(1.02 + narrow, (1.04 + narrow) * reread)

    @property
    def fused(self) -> bool:
        return self.epilogue != "none"

    def stand_ins(self) -> StandIns:
        """Tokens run along m, or along k in a weight gradient. Rows of tokens may lie any number of rows apart, as the
        last token of each sequence does."""
        batch = ("batch", None)
        if self.m == 1 and self.stride_a and self.stride_a % self.k == 0:
            yield (batch, ("stride_a", None)), {"batch": 2, "stride_a": 2 * self.k}
        ways: list[tuple[str, str, bool, dict[str, Any]]] = [("m", "lda", self.trans_a, {})]
        ways.insert(0 if self.trans_a else 1, ("k", "ldb", self.trans_b, {}))
        if self.k == 1 and not self.trans_a and self.lda is None:  # one token is its own transpose
            ways.append(("k", "ldb", self.trans_b, {"trans_a": True}))
        for tokens, ld, transposed, more in ways:
            changes = {"batch": 2, tokens: 2} | more
            if transposed or (getattr(self, ld) or 0) % self.unit((ld, None)):
                yield (batch, (tokens, None)), changes
            else:
                yield (batch, (tokens, None), (ld, None)), changes | {ld: None}

    def unit(self, place: Place) -> int:
        return {"lda": self.k, "stride_a": self.k, "ldb": self.n}.get(place[0], 1)

    def words(self, fields: dict[str, Any]) -> list[str]:
        return [f"{name}={fields.pop(name)}" for name in "mnk"]

    @lru_cache(maxsize=64)  # noqa: B019  building a plan at a new size asks many times
    def operands(self) -> tuple[Operand, ...]:
        """The pointers in launch order: a, b, d, then bias, aux, bias_grad, scale_a and scale_b where present.

        Matrices have the shape [batch, rows, columns] however they are stored.
        """
        out, epilogue = self.result_dtype, EPILOGUES[self.epilogue]
        result = self._matrix("d", out, self.m, self.n, False)
        operands = [
            self._matrix("a", storage(self.dtype), self.m, self.k, self.trans_a),
            self._matrix("b", storage(self.b_dtype or self.dtype), self.k, self.n, self.trans_b),
            result._replace(role="inout" if self.accumulate else "out"),
        ]
        if epilogue.bias:
            operands.append(Operand("bias", out, (self.n,), (1,)))
        if epilogue.aux:
            mask = epilogue.activation.endswith("relu")
            shape = (self.batch, self.m, round_up(self.n, MASK_ROW_BITS) // 8 if mask else self.n)
            aux = Operand("aux", "u8" if mask else out, shape, packed_strides(shape))
            operands.append(aux if epilogue.activation.startswith("d") else aux._replace(role="out"))
        if epilogue.gradient_of:
            length = self.m if epilogue.gradient_of == "a" else self.n
            operands.append(Operand("bias_grad", out, (self.batch, length), (length, 1), "out"))
        if self.dtype in FP8:
            rows, columns = (self.m, self.n) if self.row_scales else (1, 1)
            operands += [Operand("scale_a", "f32", (rows,), (1,)), Operand("scale_b", "f32", (columns,), (1,))]
        return tuple(operands)

    def _matrix(self, name: str, dtype: str, rows: int, columns: int, transposed: bool) -> Operand:
        lines, length = (columns, rows) if transposed else (rows, columns)
        ld = getattr(self, f"ld{name}") or length
        stride = getattr(self, f"stride_{name}")
        strides = (lines * ld if stride is None else stride, *((1, ld) if transposed else (ld, 1)))
        return Operand(name, dtype, (self.batch, rows, columns), strides)
