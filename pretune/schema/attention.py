"""The attention problem."""

import reprlib
from functools import lru_cache
from math import isclose
from typing import Any, ClassVar

from msgspec.structs import force_setattr

from pretune.schema import fields
from pretune.schema.dtypes import FLOATS, storage
from pretune.schema.errors import ProblemError
from pretune.schema.operation import Operation, Places, StandIns
from pretune.schema.tensor import Operand, Shape, packed_strides

MASKS = ("none", "bool", "additive")
MASK_AXES = ("bqk", "bhqk", "bhk", "bk", "hqk", "hk", "qk", "k")  # batch, heads, queries, keys
HEADS_FIRST = ("none", "q", "k", "v", "qk", "qv", "kv", "qkv")
MAX_HEAD_DIM = 1024
FORWARD, BACKWARD = 0, 1  # among a training problem's passes
_VARYING = (("batch", None), ("q_len", None), ("kv_len", None))


class Attention(Operation, frozen=True, kw_only=True, tag="attention"):
    """y = dropout(softmax(scale q k^T + mask)) v for each head, and in training the gradients of q, k and v too.

    Tensors have the shape [batch, heads, length, size], and lie as [batch, length, heads, size] unless `heads_first`
    names them. `q_strides` and its like are those of the first three axes, with 0 for one that is packed. Outputs are
    packed, in the order of q or of the tensor whose gradient they are. A causal query i sees the keys up to i. A row in
    which every key is masked gives zeros. In canonical form a field that has its default's value is None.

    `extra_axes` says that PyTorch's call has several axes in place of the batch, which changes only the baseline.
    """

    op = "attention"
    rate_unit = "TFLOP/s"
    may_vary = frozenset(_VARYING)
    accumulate: ClassVar[bool] = False
    sm_count: ClassVar[None] = None

    dtype: str
    heads: int
    q_len: int
    head_dim: int
    batch: int = 1
    kv_heads: int | None = None
    kv_len: int | None = None
    value_dim: int | None = None
    causal: bool = False
    training: bool = False
    scale: float | None = None
    dropout: float | None = None
    mask: str = MASKS[0]
    mask_axes: str = MASK_AXES[0]
    heads_first: str = HEADS_FIRST[0]
    q_strides: Shape = ()
    k_strides: Shape = ()
    v_strides: Shape = ()
    alignment: int = 16
    extra_axes: bool = False

    def __post_init__(self) -> None:
        dtype = storage(fields.choice("dtype", self.dtype, FLOATS))
        force_setattr(self, "dtype", fields.choice("dtype", dtype, FLOATS))
        force_setattr(self, "alignment", fields.alignment(self.alignment, self.dtype))
        self._settle_sizes()
        self._settle_numbers()
        self._settle_mask()
        self._settle_layout()
        for operand in self.operands():
            fields.bounded("q_len", max(operand.size, operand.span))

    def _settle_sizes(self) -> None:
        force_setattr(self, "batch", fields.whole("batch", self.batch))
        for name, follower in (("heads", "kv_heads"), ("q_len", "kv_len"), ("head_dim", "value_dim")):
            most = MAX_HEAD_DIM if name == "head_dim" else fields.MAX_SIZE
            force_setattr(self, name, size := fields.whole(name, getattr(self, name), most=most))
            if (other := getattr(self, follower)) is not None:
                other = fields.whole(follower, other, most=most)
                force_setattr(self, follower, None if other == size else other)
        if self.heads % self.key_heads:
            raise ProblemError("kv_heads", f"{self.kv_heads} does not divide heads, which is {self.heads}")

    def _settle_numbers(self) -> None:
        fields.flag("causal", self.causal)
        fields.flag("extra_axes", self.extra_axes)
        if self.scale is not None:
            scale = fields.real("scale", self.scale, -1e30, 1e30)
            force_setattr(self, "scale", None if isclose(scale, self.head_dim**-0.5, rel_tol=1e-14) else scale)
        dropout = 0.0 if self.dropout is None else fields.real("dropout", self.dropout, -1e30, 1e30)
        if not 0 <= dropout < 1:
            raise ProblemError("dropout", f"must be at least 0 and less than 1, got {dropout}")
        force_setattr(self, "dropout", dropout or None)
        # A pass without gradients may be repeated with them, as checkpointing does, and must drop the same weights.
        force_setattr(self, "training", fields.flag("training", self.training) or dropout > 0)

    def _settle_mask(self) -> None:
        force_setattr(self, "mask", fields.choice("mask", self.mask, MASKS))
        axes = fields.choice("mask_axes", self.mask_axes, MASK_AXES)
        if self.mask == "none" and axes != MASK_AXES[0]:
            raise ProblemError("mask_axes", "needs a mask: bool or additive")
        if self.mask != "none":
            if self.causal:
                raise ProblemError("mask", "cannot be given together with causal; put the triangle into the mask")
            sizes = {"b": self.batch, "h": self.heads, "q": self.q_len, "k": 2}
            axes = "".join(axis for axis in axes if sizes[axis] > 1)
        force_setattr(self, "mask_axes", fields.choice("mask_axes", axes, MASK_AXES))

    def _settle_layout(self) -> None:
        named, first = fields.choice("heads_first", self.heads_first, HEADS_FIRST), ""
        for name in "qkv":
            field, shape = f"{name}_strides", self.shape_of(name)
            given = getattr(self, field)
            if not isinstance(given, list | tuple) or len(given) not in (0, 3):
                raise ProblemError(field, f"expected those of batch, heads and length, got {reprlib.repr(given)}")
            given = [fields.whole(field, step, 0, fields.MAX_ELEMENTS) for step in given or (0, 0, 0)]
            heads_first = name in named and min(shape[1:3]) > 1
            first += name * heads_first
            force_setattr(self, field, _gaps(shape, _strides(shape, name in named, given), heads_first))
        force_setattr(self, "heads_first", fields.choice("heads_first", first or "none", HEADS_FIRST))

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def keys(self) -> int:
        return self.kv_len or self.q_len

    @property
    def factor(self) -> float:
        """What the scores are multiplied by."""
        return self.head_dim**-0.5 if self.scale is None else self.scale

    def shape_of(self, name: str) -> Shape:
        """Of q, k, v or y."""
        heads, length = (self.heads, self.q_len) if name in "qy" else (self.key_heads, self.keys)
        return self.batch, heads, length, self.head_dim if name in "qk" else self.value_dim or self.head_dim

    @property
    def flops(self) -> int:
        seen = min(self.q_len, self.keys)
        pairs = self.q_len * self.keys if not self.causal else seen * (2 * self.q_len - seen + 1) // 2
        scores, values = self.head_dim, self.value_dim or self.head_dim
        return 2 * self.batch * self.heads * pairs * (4 * scores + 3 * values if self.training else scores + values)

    def stand_ins(self) -> StandIns:
        """Self-attention has one length, and is also among the sizes of the family that has two."""
        if self.kv_len is None:
            yield _VARYING[:2], {"batch": 2, "q_len": 2}
        yield _VARYING, {"batch": 2, "q_len": 2, "kv_len": 3}

    def sizes(self, places: Places) -> Shape:
        return (self.batch, self.q_len, self.keys)[: len(places)]

    def words(self, fields: dict[str, Any]) -> list[str]:
        def pair(name: str, follower: str, between: str) -> str:
            return between.join(str(fields.pop(each)) for each in (name, follower) if each in fields)

        sizes = [f"batch={fields.pop('batch', 1)}", f"heads={pair('heads', 'kv_heads', '/')}"]
        sizes += [f"length={pair('q_len', 'kv_len', 'x')}", f"size={pair('head_dim', 'value_dim', '/')}"]
        strided = [name for name in "qkv" if f"{name}_strides" in fields]
        return sizes + [f"{name}_strides={','.join(map(str, fields.pop(f'{name}_strides')))}" for name in strided]

    @lru_cache(maxsize=64)  # noqa: B019  building a plan at a new size asks many times
    def operands(self) -> tuple[Operand, ...]:
        """q, k, v, and mask, seed and dy where present; then y, and in training stats, dq, dk and dv.

        A bool mask is bytes, of which 0 hides a key. `stats` is the logarithm of each row's sum of exponentials, or
        anything in a row that is all masked. What a seed drops is up to the plan.
        """
        q, k, v = map(self._input, "qkv")
        sources, y = [q, k, v], _packed_like(q, "y", self.shape_of("y"))
        if self.mask != "none":
            sizes = zip("bhqk", (self.batch, self.heads, self.q_len, self.keys), strict=True)
            shape = tuple(size if axis in self.mask_axes else 1 for axis, size in sizes)
            sources.append(Operand("mask", "u8" if self.mask == "bool" else self.dtype, shape, packed_strides(shape)))
        if self.dropout:
            sources.append(Operand("seed", "i64", (1,), (1,)))
        outputs = [y]
        if self.training:
            sources.append(y._replace(name="dy"))
            rows = (self.batch, self.heads, self.q_len)
            outputs.append(Operand("stats", "f64" if self.dtype == "f64" else "f32", rows, packed_strides(rows)))
            outputs += [_packed_like(each, f"d{each.name}", each.shape) for each in (q, k, v)]
        return (*sources, *(operand._replace(role="out") for operand in outputs))

    def passes(self) -> tuple[tuple[Operand, ...], ...]:
        operands = self.operands()
        if not self.training:
            return (operands,)
        forward = tuple(each for each in operands if not each.name.startswith("d"))
        return forward, tuple(each._replace(role="in") if each.name in ("y", "stats") else each for each in operands)

    def _input(self, name: str) -> Operand:
        shape, given = self.shape_of(name), getattr(self, f"{name}_strides") or (0, 0, 0)
        return Operand(name, self.dtype, shape, _strides(shape, name in self.heads_first, given))


def _packed_like(source: Operand, name: str, shape: Shape) -> Operand:
    strides, packed = [0, 0, 0, 1], shape[3]
    for axis in sorted(range(3), key=lambda axis: (source.strides[axis], shape[axis] > 1, -axis)):
        strides[axis], packed = packed, packed * shape[axis]
    return Operand(name, source.dtype, shape, tuple(strides))


def _strides(shape: Shape, heads_first: bool, given: Any) -> Shape:
    """An axis that is packed, or has one element, starts where the axis inside it ends."""
    strides, packed = [0, 0, 0, 1], shape[3]
    for axis in (2, 1, 0) if heads_first else (1, 2, 0):
        strides[axis] = (shape[axis] > 1 and given[axis]) or packed
        packed = strides[axis] * shape[axis]
    return tuple(strides)


def _gaps(shape: Shape, strides: Shape, heads_first: bool) -> Shape:
    """The canonical form of those strides."""
    gaps, packed = [0, 0, 0], shape[3]
    for axis in (2, 1, 0) if heads_first else (1, 2, 0):
        if shape[axis] > 1:
            gaps[axis] = 0 if strides[axis] == packed else strides[axis]
            packed = strides[axis] * shape[axis]
    return tuple(gaps) if any(gaps) else ()
