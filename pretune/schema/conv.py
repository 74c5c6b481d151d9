"""The convolution problem."""

from functools import lru_cache
from math import prod
from typing import Any

from msgspec.structs import force_setattr, replace

from pretune.schema import fields
from pretune.schema.dtypes import FLOATS, storage
from pretune.schema.errors import ProblemError
from pretune.schema.operation import Difficulty, Operation, StandIns, batch_and_space
from pretune.schema.tensor import LAYOUTS, Operand, Shape, by, layout_strides, window_words

DIRECTIONS = ("forward", "backward_data", "backward_filter")
ACTIVATIONS = ("identity", "relu", "leaky_relu", "sigmoid", "swish")
RESIDUALS = ("none", "before_activation", "after_activation")
DEFAULT_SLOPE = 0.01
_CHANNEL_TILE = 64  # a library's kernels do the arithmetic of at least this many channels
_UNFUSED = {"bias": False, "activation": "identity", "residual": None}
_READ_AND_WRITTEN = {"forward": "xwy", "backward_data": "ywx", "backward_filter": "xyw"}


class Conv(Operation, frozen=True, kw_only=True, tag="conv"):
    """A cross-correlation y = x * w, or one of its two gradients.

    `input` is x's shape and `weight` is w's, whatever the direction and layout.
    """

    op = "conv"
    plural = "convolutions"
    rate_unit = "TFLOP/s"
    may_vary = frozenset(batch_and_space(5))

    dtype: str
    input: Shape
    weight: Shape
    direction: str = "forward"
    stride: Shape = ()
    dilation: Shape = ()
    padding: tuple[tuple[int, int], ...] = ()
    groups: int = 1
    layout: str = "channels_first"
    accumulate: bool = False
    alignment: int = 16
    sm_count: int | None = None
    bias: bool = False
    activation: str = "identity"
    negative_slope: float = DEFAULT_SLOPE
    residual: str | None = None

    def __post_init__(self) -> None:
        force_setattr(self, "dtype", fields.choice("dtype", self.dtype, FLOATS))
        force_setattr(self, "direction", fields.choice("direction", self.direction, DIRECTIONS))
        force_setattr(self, "alignment", fields.alignment(self.alignment, self.dtype))
        force_setattr(self, "sm_count", fields.sm_count(self.sm_count))
        fields.flag("accumulate", self.accumulate)
        self._settle_shapes()
        self._settle_window()
        self._settle_fusion()
        layout = fields.choice("layout", self.layout, LAYOUTS)
        if all(shape[1] == 1 or prod(shape[2:]) == 1 for shape in (self.input, self.weight, self.output)):
            layout = "channels_last"  # both layouts are the same bytes
        force_setattr(self, "layout", layout)

    def _settle_shapes(self) -> None:
        force_setattr(self, "input", fields.shape("input", self.input))
        force_setattr(self, "weight", fields.shape("weight", self.weight))
        force_setattr(self, "groups", fields.whole("groups", self.groups))
        if len(self.weight) != len(self.input):
            raise ProblemError("weight", f"has {len(self.weight)} axes, but input has {len(self.input)}")
        if self.weight[0] % self.groups or self.input[1] % self.groups:
            channels = f"{self.input[1]} input and {self.weight[0]} output channels"
            raise ProblemError("groups", f"{self.groups} does not divide both {channels}")
        if self.weight[1] * self.groups != self.input[1]:
            wanted = f"{self.input[1]} input channels / {self.groups} groups = {self.input[1] // self.groups}"
            raise ProblemError("weight", f"its second axis is {self.weight[1]}, but must be {wanted}")

    def _settle_window(self) -> None:
        axes = len(self.input) - 2
        stride = tuple(fields.whole("stride", step) for step in fields.per_axis("stride", self.stride, axes, 1))
        dilation = [fields.whole("dilation", step) for step in fields.per_axis("dilation", self.dilation, axes, 1)]
        padding = [fields.padding(pad) for pad in fields.per_axis("padding", self.padding, axes, 0)]
        for axis, (size, taps) in enumerate(zip(self.input[2:], self.weight[2:], strict=True)):
            before, after = padding[axis]
            reach = dilation[axis] * (taps - 1) + 1
            if size + before + after < reach:
                padded = size + before + after
                raise ProblemError("weight", f"the filter spans {reach} on axis {axis + 2}, the padded input {padded}")
            if (size + before + after - reach) // stride[axis] == (size + 2 * before - reach) // stride[axis]:
                padding[axis] = (before, before)  # no window reaches the difference
            if taps == 1:
                dilation[axis] = 1
        force_setattr(self, "stride", stride)
        force_setattr(self, "dilation", tuple(dilation))
        force_setattr(self, "padding", tuple(padding))
        fields.bounded("padding", prod(self.output))

    def _settle_fusion(self) -> None:
        fields.flag("bias", self.bias)
        activation = fields.choice("activation", self.activation, ACTIVATIONS)
        residual = "none" if self.residual is None else fields.choice("residual", self.residual, RESIDUALS)
        if activation == "identity" and residual != "none":
            residual = "before_activation"
        slope = fields.real("negative_slope", self.negative_slope, -1e6, 1e6)
        if activation != "leaky_relu" and slope != DEFAULT_SLOPE:
            raise ProblemError("negative_slope", f"applies to leaky_relu only, and the activation is {activation}")
        force_setattr(self, "activation", activation)
        force_setattr(self, "residual", None if residual == "none" else residual)
        force_setattr(self, "negative_slope", DEFAULT_SLOPE if slope == DEFAULT_SLOPE else slope)
        for name, unfused in _UNFUSED.items():
            if getattr(self, name) != unfused and self.direction == "backward_filter":
                raise ProblemError(name, "cannot be fused with backward_filter")
        if self.fused and self.accumulate:
            raise ProblemError("accumulate", "cannot be combined with bias, activation or residual; use residual")

    @property
    def output(self) -> Shape:
        """The shape of y."""
        axes = zip(self.input[2:], self.weight[2:], self.stride, self.dilation, self.padding, strict=True)
        spatial = ((size + sum(pad) - gap * (taps - 1) - 1) // step + 1 for size, taps, step, gap, pad in axes)
        return (self.input[0], self.weight[0], *spatial)

    @property
    def fused(self) -> bool:
        return self.bias or self.activation != "identity" or self.residual is not None

    @property
    def flops(self) -> int:
        return 2 * prod(self.output) * prod(self.weight[1:])

    @property
    def difficulty(self) -> Difficulty:
        filters, channels = self.weight[:2]
        search = 1.0 if self.activation in ("identity", "relu") else 4.5  # cuDNN compiles every engine for the others
        passes = 1 + self.bias + (self.activation != "identity") + (self.residual is not None)  # when not fused
        if self.groups > 1:
            return Difficulty(2, (1.5 if self.layout == "channels_last" else 4) + passes, search)
        padded = prod(max(1, _CHANNEL_TILE / count) for count in (filters, channels))
        if filters % 8 or channels % 8:
            return Difficulty(max(padded, 2), 1 + passes, search)
        transposes = 0.0 if self.layout == "channels_last" else 0.5
        return Difficulty(1.05 * padded**0.25 + transposes / 5, 0.1 + passes + transposes, search)

    def stand_ins(self) -> StandIns:
        """At sizes where a window reaches the end of the padding, so that an uneven one stays."""
        axes = zip(self.weight[2:], self.stride, self.dilation, self.padding, strict=True)
        spatial = (gap * (taps - 1) + 1 + step + (step - 1) * (pads[0] + max(pads)) for taps, step, gap, pads in axes)
        yield batch_and_space(len(self.input)), {"input": (1, self.input[1], *spatial)}

    def plain(self) -> "Conv":
        """The same convolution with nothing after it."""
        return replace(self, accumulate=False, negative_slope=DEFAULT_SLOPE, **_UNFUSED)

    def words(self, fields: dict[str, Any]) -> list[str]:
        shapes = [fields.pop("direction", "forward"), by(fields.pop("input")), "*", by(fields.pop("weight"))]
        window = window_words(fields.pop("padding"), s=fields.pop("stride"), d=fields.pop("dilation"))
        return [*shapes, fields.pop("layout", ""), *window]

    @lru_cache(maxsize=64)  # noqa: B019  building a plan at a new size asks many times
    def operands(self) -> tuple[Operand, ...]:
        """The pointers in launch order: the two factors, the result, then bias and residual where present."""
        shapes = {"x": self.input, "w": self.weight, "y": self.output}
        dtype = storage(self.dtype)
        first, second, result = (
            Operand(name, dtype, shapes[name], layout_strides(shapes[name], self.layout))
            for name in _READ_AND_WRITTEN[self.direction]
        )
        operands = [first, second, result._replace(role="inout" if self.accumulate else "out")]
        if self.bias:
            operands.append(Operand("bias", dtype, (result.shape[1],), (1,)))
        if self.residual:
            operands.append(result._replace(name="residual"))
        return tuple(operands)
