"""The resizing problem."""

import reprlib
from math import floor, prod
from numbers import Real
from typing import Any, ClassVar

from msgspec.structs import force_setattr

from pretune.schema import fields
from pretune.schema.dtypes import COMMON_FLOATS
from pretune.schema.errors import ProblemError
from pretune.schema.operation import PASSES, Difficulty, Operation, StandIns, batch_and_space
from pretune.schema.tensor import LAYOUTS, Operand, Shape, by, layout_strides

MODES = ("nearest", "nearest_exact", "linear")
LONGEST_AXIS = 1 << 22  # coordinates are f32, as PyTorch's are


class Resize(Operation, frozen=True, kw_only=True, tag="resize"):
    """y = x interpolated to another size, as PyTorch defines it, or the gradient of x. `input` is x's shape either way.

    Either `size` gives y's spatial axes, or they are x's times `scale`, rounded down. In canonical form, a size that is
    a whole multiple of x's is a scale, and a scale that has no say in the coordinates is a size.
    """

    op = "resize"
    plural = "resizing"
    may_vary = frozenset(batch_and_space(5))
    accumulate: ClassVar[bool] = False
    sm_count: ClassVar[None] = None

    dtype: str
    mode: str
    input: Shape
    size: Shape = ()
    scale: tuple[float, ...] = ()
    direction: str = "forward"
    align_corners: bool = False
    layout: str = "channels_first"
    alignment: int = 16

    def __post_init__(self) -> None:
        force_setattr(self, "dtype", fields.stored_dtype(self.dtype, COMMON_FLOATS))
        for name, allowed in (("mode", MODES), ("direction", PASSES), ("layout", LAYOUTS)):
            force_setattr(self, name, fields.choice(name, getattr(self, name), allowed))
        force_setattr(self, "alignment", fields.alignment(self.alignment, self.dtype))
        force_setattr(self, "input", fields.shape("input", self.input))
        if fields.flag("align_corners", self.align_corners) and self.mode != "linear":
            raise ProblemError("align_corners", "is only for the linear mode")
        given = "scale" if self.size in fields.UNSET else "size"
        self._settle_size()
        fields.bounded(given, prod(self.output))
        for field, shape in (("input", self.input), (given, self.output)):
            for size in shape[2:]:
                fields.whole(field, size, most=LONGEST_AXIS)
        if self.input[1] == 1 or prod(self.input[2:]) == prod(self.output[2:]) == 1:
            force_setattr(self, "layout", LAYOUTS[0])  # both layouts are the same bytes

    def _settle_size(self) -> None:
        space, unset = self.input[2:], fields.UNSET
        if (self.size in unset) == (self.scale in unset):
            raise ProblemError("size", "give either it or scale")
        scale: tuple[float, ...] = ()
        if self.size in unset:
            scale = tuple(map(_scale, fields.per_axis("scale", self.scale, len(space), 1)))
            size = tuple(floor(extent * factor) for extent, factor in zip(space, scale, strict=True))
        else:
            size = tuple(fields.whole("size", each) for each in fields.per_axis("size", self.size, len(space), 1))
        if self.align_corners or not scale:
            whole = not any(new % old or not new for new, old in zip(size, space, strict=True))
            scale = tuple(new / old for new, old in zip(size, space, strict=True)) if whole else ()
        force_setattr(self, "size", () if scale else size)
        force_setattr(self, "scale", scale)

    @property
    def output(self) -> Shape:
        """The shape of y."""
        scaled = (floor(extent * factor) for extent, factor in zip(self.input[2:], self.scale, strict=False))
        return (*self.input[:2], *(self.size or scaled))

    @property
    def steps(self) -> tuple[float, ...]:
        """For each spatial axis, how far x's coordinate moves from one element of y to the next."""
        sizes = zip(self.input[2:], self.output[2:], strict=True)
        if self.align_corners:
            return tuple((old - 1) / (new - 1) if new > 1 else 0.0 for old, new in sizes)
        return tuple(1 / factor for factor in self.scale) or tuple(old / new for old, new in sizes)

    @property
    def flops(self) -> int:
        return prod(self.output) * (2 ** (len(self.input) - 1) if self.mode == "linear" else 1)

    @property
    def difficulty(self) -> Difficulty:
        return Difficulty(traffic=5, search=0.5)

    def stand_ins(self) -> StandIns:
        """Images of any size are scaled by one factor, or brought to one size."""
        places, channels, size = batch_and_space(len(self.input)), self.input[1], self.output[2:]
        if self.scale:
            yield places, {"input": (1, channels, *(floor(2 / factor) + 2 for factor in self.scale))}
        yield places, {"input": (1, channels, *(extent + 1 for extent in size)), "size": size, "scale": ()}

    def words(self, fields: dict[str, Any]) -> list[str]:
        kind = [fields.pop("mode"), fields.pop("direction", "forward"), by(fields.pop("input"))]
        scale = [f"{factor:g}" for factor in fields.pop("scale", ())]
        return [*kind, f"by {by(scale)}" if scale else f"to {by(fields.pop('size'))}", fields.pop("layout", "")]

    def operands(self) -> tuple[Operand, ...]:
        x, y = (
            Operand(name, self.dtype, shape, layout_strides(shape, self.layout))
            for name, shape in (("x", self.input), ("y", self.output))
        )
        return (x, y._replace(role="out")) if self.direction == "forward" else (y, x._replace(role="out"))


def _scale(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 1 / LONGEST_AXIS <= float(value) <= LONGEST_AXIS:
        raise ProblemError("scale", f"expected a number from 2^-22 to 2^22, got {reprlib.repr(value)}")
    return float(value)
