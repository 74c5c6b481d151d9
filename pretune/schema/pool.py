"""The pooling problem."""

from math import gcd, prod
from typing import Any, ClassVar

from msgspec.structs import force_setattr

from pretune.schema import fields
from pretune.schema.dtypes import FLOATS
from pretune.schema.errors import ProblemError
from pretune.schema.operation import PASSES, Difficulty, Operation, StandIns, batch_and_space
from pretune.schema.tensor import LAYOUTS, Operand, Shape, by, ceil_div, layout_strides, window_words

MODES = ("max", "average")

Padding = tuple[tuple[int, int], ...]


class Pool(Operation, frozen=True, kw_only=True, tag="pool"):
    """y = the maximum or average of each window of x, or the gradient of x. `input` is x's shape either way.

    Adaptive pooling has y's spatial `size` in place of a window: its windows share x out as evenly as they can.
    A maximum comes with its index in x's spatial axes, row-major: the last NaN's, else the first of equal values.
    In canonical form, leading spatial axes of size 1 that no window moves along are gone.
    """

    op = "pool"
    plural = "pooling"
    may_vary = frozenset(batch_and_space(5))
    accumulate: ClassVar[bool] = False
    sm_count: ClassVar[None] = None

    dtype: str
    mode: str
    input: Shape
    window: Shape = ()
    direction: str = "forward"
    stride: Shape = ()
    padding: Padding = ()
    ceil: bool = False
    count_padding: bool = False
    layout: str = "channels_first"
    alignment: int = 16
    size: Shape = ()

    def __post_init__(self) -> None:
        force_setattr(self, "dtype", fields.stored_dtype(self.dtype, FLOATS))
        force_setattr(self, "mode", fields.choice("mode", self.mode, MODES))
        force_setattr(self, "direction", fields.choice("direction", self.direction, PASSES))
        force_setattr(self, "alignment", fields.alignment(self.alignment, self.dtype))
        force_setattr(self, "input", fields.shape("input", self.input))
        fields.flag("ceil", self.ceil)
        if self.size in fields.UNSET:
            self._settle_window()
        else:
            self._settle_size()
        padded = any(map(any, self.padding))
        force_setattr(self, "count_padding", fields.flag("count_padding", self.count_padding) and padded)
        force_setattr(self, "count_padding", self.count_padding and self.mode == "average")
        layout = fields.choice("layout", self.layout, LAYOUTS)
        if self.input[1] == 1 or prod(self.input[2:]) == prod(self.output[2:]) == 1:
            layout = "channels_last"  # both layouts are the same bytes
        force_setattr(self, "layout", layout)

    def _settle_size(self) -> None:
        for name in ("window", "stride", "padding", "ceil"):
            if getattr(self, name) not in (*fields.UNSET, False):
                raise ProblemError(name, "adaptive pooling, which has a size, takes none")
            force_setattr(self, name, False if name == "ceil" else ())
        size = [fields.whole("size", each) for each in fields.per_axis("size", self.size, len(self.input) - 2, 1)]
        still = 0
        while still < len(size) - 1 and self.input[2 + still] == size[still] == 1:
            still += 1
        force_setattr(self, "input", (*self.input[:2], *self.input[2 + still :]))
        force_setattr(self, "size", tuple(size[still:]))
        fields.bounded("size", self.flops)

    def _settle_window(self) -> None:
        if self.window in fields.UNSET:
            raise ProblemError("window", "missing; every pool needs it, or a size")
        force_setattr(self, "size", ())
        axes = len(self.input) - 2
        window = [fields.whole("window", size) for size in fields.per_axis("window", self.window, axes, 0)]
        steps = window if self.stride in fields.UNSET else fields.per_axis("stride", self.stride, axes, 1)
        stride = [fields.whole("stride", step) for step in steps]
        padding = [fields.padding(pad) for pad in fields.per_axis("padding", self.padding, axes, 0)]
        for axis, (size, taps, step, pads) in enumerate(zip(self.input[2:], window, stride, padding, strict=True), 2):
            if max(pads) > taps // 2:
                raise ProblemError("padding", f"{max(pads)} on axis {axis} is more than half the window, {taps}")
            if _windows(size, taps, step, pads, self.ceil) < 1:
                raise ProblemError("window", f"spans {taps} on axis {axis}, the padded input {size + sum(pads)}")
        still = 0
        while still < axes - 1 and self.input[2 + still] == window[still] == 1:
            still += 1
        force_setattr(self, "input", (*self.input[:2], *self.input[2 + still :]))
        for name, values in (("window", window), ("stride", stride), ("padding", padding)):
            force_setattr(self, name, tuple(values[still:]))
        force_setattr(self, "ceil", self.ceil and self._output(ceil=True) != self._output(ceil=False))
        fields.bounded("window", prod(self.output) * prod(self.window))

    @property
    def output(self) -> Shape:
        """The shape of y."""
        return (*self.input[:2], *self.size) if self.size else self._output(ceil=self.ceil)

    @property
    def taps(self) -> Shape:
        """The largest window."""
        sizes = zip(self.input[2:], self.size, strict=False)
        return self.window or tuple(ceil_div(old + new - gcd(old, new), new) for old, new in sizes)

    def _output(self, *, ceil: bool) -> Shape:
        axes = zip(self.input[2:], self.window, self.stride, self.padding, strict=True)
        return (*self.input[:2], *(_windows(*axis, ceil) for axis in axes))

    @property
    def flops(self) -> int:
        return prod(self.output) * prod(self.taps)

    @property
    def difficulty(self) -> Difficulty:
        return Difficulty(traffic=5)

    def stand_ins(self) -> StandIns:
        """At sizes where `ceil` adds a window. Where it adds none, the problem is of the family with `ceil` too."""
        if self.size:
            yield batch_and_space(len(self.input)), {"input": (1, self.input[1], *(new + 1 for new in self.size))}
            return
        axes = zip(self.window, self.stride, self.padding, strict=True)
        spatial = (taps + step + (step - 1) * sum(pads) + 1 for taps, step, pads in axes)
        places, changes = batch_and_space(len(self.input)), {"input": (1, self.input[1], *spatial)}
        yield places, changes
        if not self.ceil and max(self.stride) > 1 and self._output(ceil=True) == self.output:
            yield places, changes | {"ceil": True}

    def words(self, fields: dict[str, Any]) -> list[str]:
        kind = [fields.pop("mode"), fields.pop("direction", "forward")]
        if self.size:
            return [*kind, by(fields.pop("input")), "to", by(fields.pop("size")), fields.pop("layout", "")]
        shapes = [by(fields.pop("input")), "window", by(fields.pop("window")), fields.pop("layout", "")]
        return [*kind, *shapes, *window_words(fields.pop("padding"), s=fields.pop("stride"))]

    def operands(self) -> tuple[Operand, ...]:
        """Forward x, y and a maximum's indices, whose pointer may be null. Backward y, those indices and x."""
        x, y = (
            Operand(name, self.dtype, shape, layout_strides(shape, self.layout))
            for name, shape in (("x", self.input), ("y", self.output))
        )
        like_y = [y, y._replace(name="indices", dtype="i64")] if self.mode == "max" else [y]
        if self.direction == "forward":
            return (x, *(operand._replace(role="out") for operand in like_y))
        return (*like_y, x._replace(role="out"))


def _windows(size: int, taps: int, step: int, pads: tuple[int, int], ceil: bool) -> int:
    """With `ceil` the last window may overhang, but must not start in the padding after the input."""
    count = (size + sum(pads) - taps + (step - 1 if ceil else 0)) // step + 1
    return count - 1 if ceil and (count - 1) * step >= size + pads[0] else count
