"""The cross-entropy problem."""

from typing import Any, ClassVar

from msgspec.structs import force_setattr

from pretune.schema import fields
from pretune.schema.dtypes import COMMON_FLOATS
from pretune.schema.operation import PASSES, Difficulty, Operation, StandIns
from pretune.schema.tensor import Operand, Shape, by, packed_strides

REDUCTIONS = ("none", "mean", "sum")  # as PyTorch numbers them


class CrossEntropy(Operation, frozen=True, kw_only=True, tag="cross_entropy"):
    """The loss of logits [rows, classes, positions] against class indices [rows, positions], or the logits' gradient.

    In place of log-probabilities, the forward pass leaves three `stats` for each index: its logits' maximum, the
    logarithm of the sum of their exponentials less that maximum, and the sum of the weights that its loss gives to the
    classes. For a mean it leaves the `total` that it divided by.
    """

    op = "cross_entropy"
    may_vary = frozenset({("rows", None), ("positions", None)})
    scalars: ClassVar[dict[str, float]] = {"ignore_index": -100, "label_smoothing": 0.125}
    accumulate: ClassVar[bool] = False
    sm_count: ClassVar[None] = None

    dtype: str
    rows: int
    classes: int
    positions: int = 1  # the pixels of a segmentation
    direction: str = "forward"
    reduction: str = "mean"
    weight: bool = False  # of each class
    smoothing: bool = False  # without it, label_smoothing counts as 0
    loss_dtype: str | None = None  # "f32" on 16-bit logits; that of the weights too
    alignment: int = 16

    def __post_init__(self) -> None:
        force_setattr(self, "dtype", fields.stored_dtype(self.dtype, COMMON_FLOATS))
        for name in ("rows", "classes", "positions"):
            force_setattr(self, name, fields.whole(name, getattr(self, name)))
        fields.bounded("rows", self.rows * self.classes * self.positions)
        force_setattr(self, "direction", fields.choice("direction", self.direction, PASSES))
        force_setattr(self, "reduction", fields.choice("reduction", self.reduction, REDUCTIONS))
        fields.flag("weight", self.weight)
        fields.flag("smoothing", self.smoothing)
        force_setattr(self, "loss_dtype", fields.wider_dtype("loss_dtype", self.loss_dtype, self.dtype))
        force_setattr(self, "alignment", fields.alignment(self.alignment, self.dtype))

    @property
    def flops(self) -> int:
        return 4 * self.rows * self.classes * self.positions

    @property
    def difficulty(self) -> Difficulty:
        return Difficulty(traffic=3, search=0.5)

    def stand_ins(self) -> StandIns:
        if self.positions == 1:
            yield (("rows", None),), {"rows": 1}
        yield (("rows", None), ("positions", None)), {"rows": 1, "positions": 2}

    def words(self, fields: dict[str, Any]) -> list[str]:
        shape = [fields.pop(name) for name in ("rows", "classes", "positions") if name in fields]
        return [fields.pop("direction", "forward"), by(shape), fields.pop("reduction", "mean")]

    def operands(self) -> tuple[Operand, ...]:
        def packed(name: str, dtype: str, shape: Shape) -> Operand:
            return Operand(name, dtype, shape, packed_strides(shape))

        indices, loss_dtype = (self.rows, self.positions), self.loss_dtype or self.dtype
        logits = packed("logits", self.dtype, (self.rows, self.classes, self.positions))
        given = [
            logits,
            packed("target", "i64", indices),
            *[packed("weight", loss_dtype, (self.classes,))] * self.weight,
        ]
        loss = packed("loss", loss_dtype, indices if self.reduction == "none" else (1, 1))
        saved = [packed("stats", "f32", (3, *indices)), *[packed("total", "f32", (1,))] * (self.reduction == "mean")]
        if self.direction == "forward":
            return (*given, *(each._replace(role="out") for each in (loss, *saved)))
        return (*given, loss._replace(name="dloss"), *saved, logits._replace(name="dlogits", role="out"))
