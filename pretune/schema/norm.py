"""The normalization problem."""

from math import prod
from typing import Any, ClassVar

from msgspec.structs import force_setattr

from pretune.schema import fields
from pretune.schema.dtypes import COMMON_FLOATS
from pretune.schema.errors import ProblemError
from pretune.schema.operation import PASSES, Difficulty, Operation, StandIns, batch_and_space
from pretune.schema.tensor import LAYOUTS, Operand, Shape, by, layout_strides, packed_strides

KINDS = ("batch", "instance", "group", "layer", "rms")
MOST_GROUP_CHANNELS = 8192


class Norm(Operation, frozen=True, kw_only=True, tag="norm"):
    """y = (x - mean) * rstd * weight + bias, or its gradients, where rstd = 1 / sqrt(variance + eps).

    The statistics of [N, C, *spatial] are a channel's (batch), a sample's channel's (instance), or a sample's group of
    channels' (group). Layer and RMS norm take those of the last axis, and RMS norm has a mean of zero. In their
    canonical form the other axes are one.
    """

    op = "norm"
    plural = "norms"
    may_vary = frozenset(("input", axis) for axis in range(5))
    scalars: ClassVar[dict[str, float]] = {"eps": 1e-5, "momentum": 0.1}
    accumulate: ClassVar[bool] = False
    sm_count: ClassVar[None] = None

    dtype: str
    kind: str
    input: Shape
    direction: str = "forward"
    groups: int | None = None
    layout: str = "channels_first"
    weight: bool = True
    bias: bool = True
    weight_dtype: str | None = None  # "f32" on 16-bit data; that of the bias and running statistics too
    frozen: bool = False  # backward, the weight and bias get no gradients
    training: bool = True  # or else a batch norm takes its running statistics
    running: bool = True  # a batch norm's forward pass in training updates those
    alignment: int = 16

    def __post_init__(self) -> None:
        force_setattr(self, "dtype", fields.stored_dtype(self.dtype, COMMON_FLOATS))
        for name, allowed in (("kind", KINDS), ("direction", PASSES), ("layout", LAYOUTS)):
            force_setattr(self, name, fields.choice(name, getattr(self, name), allowed))
        for name in ("weight", "bias", "frozen", "training", "running"):
            fields.flag(name, getattr(self, name))
        force_setattr(self, "alignment", fields.alignment(self.alignment, self.dtype))
        self._settle_shape()
        is_batch, forward = self.kind == "batch", self.direction == "forward"
        if not (self.training or is_batch):
            raise ProblemError("training", "only a batch norm has running statistics to take")
        force_setattr(self, "running", self.running or not (is_batch and forward and self.training))
        force_setattr(self, "bias", self.bias or self.kind == "rms")
        force_setattr(self, "frozen", self.frozen and not forward and (self.weight or self.has_bias))
        if self.frozen:  # the bias has no part in x's gradient
            force_setattr(self, "bias", self.weight)
            force_setattr(self, "frozen", self.weight)
        wide = fields.wider_dtype("weight_dtype", self.weight_dtype, self.dtype)
        has_vectors = self.weight or self.has_bias or self.updates_running or not self.training or self.kind == "group"
        force_setattr(self, "weight_dtype", wide if has_vectors else None)
        if self.updates_running and prod(self.input) == self.input[1]:
            raise ProblemError("input", "a running variance needs more than one value to a channel")

    def _settle_shape(self) -> None:
        shape = fields.shape("input", self.input, least_axes=1 if self.by_rows else 2)
        if self.by_rows:
            shape = (fields.whole("input", prod(shape[:-1]), most=fields.MAX_ELEMENTS), shape[-1])
        force_setattr(self, "input", shape)
        if self.by_rows or shape[1] == 1 or prod(shape[2:]) == 1:  # both layouts are the same bytes
            force_setattr(self, "layout", LAYOUTS[0])
        if (self.groups is None) == (self.kind == "group"):
            raise ProblemError("groups", "a group norm needs it, and no other kind takes it")
        if self.groups is not None:
            force_setattr(self, "groups", fields.whole("groups", self.groups))
            if shape[1] % self.groups or shape[1] > self.groups * MOST_GROUP_CHANNELS:
                most = f"at most {MOST_GROUP_CHANNELS} channels"
                raise ProblemError("groups", f"{shape[1]} channels do not make {self.groups} equal groups of {most}")

    @property
    def by_rows(self) -> bool:
        return self.kind in ("layer", "rms")

    @property
    def has_bias(self) -> bool:
        return self.bias and self.kind != "rms"

    @property
    def updates_running(self) -> bool:
        return self.kind == "batch" and self.direction == "forward" and self.training and self.running

    @property
    def statistics(self) -> Shape:
        """The shape of the mean and of rstd."""
        batch, channels = self.input[:2]
        return (batch,) if self.by_rows else (channels,) if self.kind == "batch" else (batch, self.groups or channels)

    @property
    def flops(self) -> int:
        return prod(self.input) * (5 if self.direction == "forward" else 8)

    @property
    def difficulty(self) -> Difficulty:
        return Difficulty(traffic=1.5 if self.by_rows else 5, search=0.5)

    def stand_ins(self) -> StandIns:
        """PyTorch makes an instance norm a batch norm of one sample, whose channels then follow the batch."""
        _, channels, *space = self.input
        yield batch_and_space(len(self.input)), {"input": (2, channels, *[2] * len(space))}
        if self.kind == "batch" and self.input[0] == 1 and self.layout == LAYOUTS[0] and space:
            yield tuple(("input", axis) for axis in range(1, len(self.input))), {"input": (1, *[2] * (1 + len(space)))}

    def words(self, fields: dict[str, Any]) -> list[str]:
        kind = [fields.pop("kind"), fields.pop("direction", "forward"), by(fields.pop("input"))]
        negated = {
            "weight": "no weight",
            "bias": "no bias",
            "training": "evaluation",
            "running": "no running statistics",
        }
        return [
            *kind,
            fields.pop("layout", ""),
            *(word for name, word in negated.items() if not fields.pop(name, True)),
        ]

    def operands(self) -> tuple[Operand, ...]:
        """As PyTorch's, a group norm's statistics have the weight's type, and all others are f32."""
        vector_dtype, forward = self.weight_dtype or self.dtype, self.direction == "forward"
        x = Operand("x", self.dtype, self.input, layout_strides(self.input, self.layout))
        vector = Operand("", vector_dtype, self.input[1:2], (1,))
        saved = Operand("", vector_dtype if self.groups else "f32", self.statistics, packed_strides(self.statistics))

        def like(operand: Operand, names: str, role: Any = "in", *, only: object = True) -> list[Operand]:
            return [operand._replace(name=name, role=role) for name in names.split() if only]

        moments, running = "rstd" if self.kind == "rms" else "mean rstd", "running_mean running_var"
        if forward:
            return (
                x,
                *like(vector, "weight", only=self.weight),
                *like(vector, "bias", only=self.has_bias),
                *like(vector, running, only=not self.training),
                *like(x, "y", "out"),
                *like(saved, moments, "out"),
                *like(vector, running, "inout", only=self.updates_running),
            )
        return (
            *like(x, "dy x"),
            *like(vector, "weight", only=self.weight),
            *(like(saved, moments) if self.training else like(vector, running)),
            *like(x, "dx", "out"),
            *like(vector, "dweight", "out", only=self.weight and not self.frozen),
            *like(vector, "dbias", "out", only=self.has_bias and not self.frozen),
        )
