"""Run a large convolution a slab at a time, channels last, so that the copies which fast engines need stay small."""

from msgspec.structs import replace

from pretune.backends.staging import MOST_SCRATCH, VECTOR_BYTES, IndexMap, Nesting, Variants, by_name, staged
from pretune.backends.steps import Recipe, at, counters
from pretune.schema.conv import Conv
from pretune.schema.dtypes import itemsize

NESTING = Nesting(later=True)
MOST_PARTS = 16  # each has copy kernels of its own to compile


def is_valid(problem: Conv, axis: int, size: int) -> bool:
    """`size` counts strides along that spatial axis."""
    return 0 <= axis < len(problem.stride) and size * MOST_PARTS >= _strides_along(problem, axis)


def variants(problem: Conv) -> Variants:
    if problem.layout == "channels_first" and _bytes(problem) > MOST_SCRATCH:
        yield from _fewest_slabs(problem, 0)


def in_parts(problem: Conv, need: int) -> Variants:
    """Where not even one sample fits. A plan moves to a slab only if that has its layout."""
    if problem.layout == "channels_last" and need > problem.input[0] * MOST_SCRATCH:
        yield from _fewest_slabs(problem, need)


def recipe(problem: Conv, axis: int, size: int) -> Recipe:
    whole, sums_parts = _strides_along(problem, axis), problem.direction == "backward_filter"
    parts = [_part(problem, axis, start, min(size, whole - start)) for start in range(0, whole, size)]
    by_size = sorted((tensor for part in parts for tensor in part.scratch), key=lambda tensor: tensor.nbytes)
    return Recipe(
        tuple(step for part in parts for step in part.steps),
        tuple({tensor.name: tensor for tensor in by_size}.values()),
        full_precision=not sums_parts or itemsize(problem.dtype) > 2,  # each part's share is rounded before it is added
    )


def _fewest_slabs(problem: Conv, need: int) -> Variants:
    """Along the longest axis but the last, so that rows stay whole. Each has room for its share of `need` bytes."""
    axis = max(range(len(problem.stride) - 1), key=lambda axis: _strides_along(problem, axis), default=0)
    whole = _strides_along(problem, axis)
    for size in (-(-whole // parts) for parts in range(2, MOST_PARTS + 1)):
        if _bytes(_slab(problem, axis, size)) * (1 + need / _bytes(problem)) <= MOST_SCRATCH:
            yield {"axis": axis, "size": size}
            return


def _part(problem: Conv, axis: int, start: int, size: int) -> Recipe:
    step, before = problem.stride[axis], problem.padding[axis][0]
    inner = _slab(problem, axis, size)
    if problem.direction == "backward_filter" and start:
        inner = replace(inner, accumulate=True)
    if problem.direction == "backward_data":
        start += before // step
    shifts = {"x": start * step - before, "y": start - inner.padding[axis][0] // step}
    shifts["residual"] = shifts.get(problem.result.name, 0)
    outers, links = by_name(problem), {}
    for name, operand in by_name(inner).items():
        if name in shifts:
            place = counters(operand.shape)
            moved = [index + shifts[name] if each == 2 + axis else index for each, index in enumerate(place)]
            links[name] = IndexMap(operand.shape, at(outers[name], *moved), at(operand, *place))
    return staged(problem, inner, links)


def _slab(problem: Conv, axis: int, size: int) -> Conv:
    """It takes in the rows beside it that its windows reach. The copy supplies the problem's own padding."""
    step, reach = problem.stride[axis], problem.dilation[axis] * (problem.weight[2 + axis] - 1) + 1
    shape, padding = list(problem.input), list(problem.padding)
    if problem.direction == "backward_data":
        halo = (reach - 1) // step * step
        shape[2 + axis], padding[axis] = size * step, (halo, halo)
    else:
        shape[2 + axis], padding[axis] = (size - 1) * step + reach, (0, 0)
    return replace(problem, input=tuple(shape), padding=tuple(padding), layout="channels_last", alignment=VECTOR_BYTES)


def _strides_along(problem: Conv, axis: int) -> int:
    if problem.direction != "backward_data":
        return problem.output[2 + axis]
    return -(-(problem.input[2 + axis] + problem.padding[axis][0] % problem.stride[axis]) // problem.stride[axis])


def _bytes(problem: Conv) -> int:
    return sum(operand.nbytes for operand in problem.operands())
