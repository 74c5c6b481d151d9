"""ATen's interpolation. `rest` is align_corners, which only the linear mode has, and then a scale for each axis."""

from collections.abc import Callable, Sequence
from functools import partial
from math import floor
from typing import Any

from pretune.schema.aten.call import CallBinding, NotServed, TensorMeta, bind, float_dtype, within_limits
from pretune.schema.calls import looks_channels_last
from pretune.schema.errors import BadInput
from pretune.schema.resize import MODES, Resize
from pretune.schema.tensor import LAYOUTS, layout_strides


def operator_name(mode: str, axes: int) -> str:
    """Of the forward pass."""
    linear = ("linear", "bilinear", "trilinear")[axes - 1]
    names = {"nearest": "upsample_nearest", "nearest_exact": "_upsample_nearest_exact", "linear": f"upsample_{linear}"}
    return f"{names[mode]}{axes}d"


def forward(mode: str, axes: int, tf32: bool, x: TensorMeta, size: Sequence[int], *rest: Any) -> list[CallBinding]:
    return _posed("forward", mode, axes, x, x.shape, size, rest)


def backward(
    mode: str, axes: int, tf32: bool, grad: TensorMeta, size: Sequence[int], shape: Sequence[int], *rest: Any
) -> list[CallBinding]:
    return _posed("backward", mode, axes, grad, shape, size, rest)


def _posed(
    direction: str, mode: str, axes: int, read: TensorMeta, shape: Sequence[int], size: Sequence[int], rest: Any
) -> list[CallBinding]:
    dtype = float_dtype(False, read)
    if not len(read.shape) == len(shape) == len(size) + 2 == axes + 2:
        raise BadInput(f"cannot resize {list(shape)} to {list(size)} over {axes} axes")
    if tuple(shape[2:]) == tuple(size):
        raise NotServed("resizing calls that keep the size")
    align_corners, *scales = rest if mode == "linear" else (False, *rest)
    fields: dict[str, Any] = {"size": tuple(size)}
    if any(scales) and not align_corners:
        if len(scales) != axes or not all(map(_is_the_scale, scales, shape[2:], size)):
            raise NotServed("resizing calls whose scale does not decide their coordinates")
        fields = {"scale": tuple(scales)}
    keeps_layout = axes == 2 or (axes == 3 and (direction == "forward" or mode == "linear"))
    layout = LAYOUTS[keeps_layout and looks_channels_last(read.strided)]
    fields |= {"mode": mode, "direction": direction, "align_corners": align_corners, "layout": layout}
    problem = within_limits(Resize, dtype=dtype, input=tuple(shape), **fields)
    given = {problem.sources[0].name: (0, read)}
    return bind(problem, given, lambda it: TensorMeta(it.shape, layout_strides(it.shape, layout), dtype))


def _is_the_scale(scale: float | None, old: int, new: int) -> bool:
    """Some of PyTorch's kernels pass over the scale of an axis that keeps or doubles its size."""
    if not scale or not 0 < scale <= new + 1:
        return False
    return floor(old * scale) == new and (new not in (old, 2 * old) or scale == new / old)


OPERATORS: dict[str, Callable[..., list[CallBinding]]] = {
    operator_name(mode, axes) + suffix: partial(pose, mode, axes)
    for mode in MODES
    for axes in (1, 2, 3)
    for suffix, pose in (("", forward), ("_backward", backward))
}
