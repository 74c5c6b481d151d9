"""aten::cross_entropy_loss. It is a composite, so one call poses both passes."""

from collections.abc import Callable
from math import prod

from pretune.schema.aten.call import CallBinding, NotServed, TensorMeta, bind, float_dtype, packed, within_limits
from pretune.schema.cross_entropy import REDUCTIONS, CrossEntropy
from pretune.schema.tensor import Operand

NAME = "cross_entropy_loss"
ARGUMENTS = 6  # the backward pass takes dloss, stats and a mean's total after these


def cross_entropy(
    tf32: bool,
    logits: TensorMeta,
    target: TensorMeta,
    weight: TensorMeta | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    *,
    training: bool = False,
    autocast: bool = False,
) -> list[CallBinding]:
    dtype = float_dtype(False, logits)
    if len(logits.shape) < 2 or (target.shape, target.dtype) != ((logits.shape[0], *logits.shape[2:]), "i64"):
        raise NotServed("losses whose targets are not a batch of class indices")
    if reduction not in range(len(REDUCTIONS)) or not 0 <= label_smoothing <= 1 or abs(ignore_index) >= 1 << 31:
        raise NotServed("losses with unusual options")
    (rows, classes, *space), loss_dtype = logits.shape, "f32" if autocast else dtype
    if weight and (weight.shape, weight.dtype) != ((classes,), loss_dtype):
        raise NotServed("losses whose weights have another shape or type than usual")
    loss = () if reduction else target.shape
    shapes = {"logits": logits.shape, "dlogits": logits.shape, "target": target.shape, "loss": loss, "dloss": loss}

    def held(operand: Operand) -> TensorMeta:
        return packed(shapes.get(operand.name, operand.shape), operand.dtype)

    def posed(direction: str) -> list[CallBinding]:
        problem = within_limits(
            CrossEntropy, dtype=dtype, rows=rows, classes=classes, positions=prod(space), direction=direction,
            reduction=REDUCTIONS[reduction], weight=bool(weight), smoothing=label_smoothing > 0,
            loss_dtype=None if loss_dtype == dtype else loss_dtype,
        )  # fmt: skip
        given = {"logits": (0, logits), "target": (1, target), "weight": (2, weight)}
        later = enumerate((each for each in problem.sources if each.name not in given), ARGUMENTS)
        return bind(problem, given | {each.name: (place, held(each)) for place, each in later}, held)

    return posed("forward") + (posed("backward") if training else [])


OPERATORS: dict[str, Callable[..., list[CallBinding]]] = {NAME: cross_entropy}
