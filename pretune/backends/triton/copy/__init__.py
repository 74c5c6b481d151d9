"""A copy step as one pass over memory: a gather with wide stores, or a transposition."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

from pretune.backends.kernels.source import widest
from pretune.backends.program import THREADS, Kernel, Pointer
from pretune.backends.steps import Copy, Index
from pretune.backends.triton.copy.loop_nest import Nest, Side
from pretune.backends.triton.source import Buffer, Constant, Multiple, divisor, is_wide, power_of_two, triton_kernel
from pretune.schema.tensor import ceil_div

_WORDS = {1: "u8", 2: "i16", 4: "i32", 8: "i64"}
_SECTOR_BYTES = 32
_SMALL_LOOP, _ENOUGH_LANES = 16, 1 << 19
_TILE_BYTES, _TILE_SIDE, _WARPS = 16384, 64, 8


def copy_kernel(copy: Copy) -> Kernel:
    nest = Nest.of(copy)
    *outer, last = (abs(step) for step in nest.source.offset.weights)
    nearest = min((loop for loop, step in enumerate(outer) if step), key=outer.__getitem__, default=None)
    # Gathering along the target would use a few bytes of each sector that it reads, unless the runs are short.
    if (
        nearest is not None
        and outer[nearest] < last
        and last * nest.element_bytes >= _SECTOR_BYTES
        and not nest.target.bounds
    ):
        long_runs = min(nest.extents[-1] * nest.element_bytes, 4 * nest.extents[nearest]) >= _SECTOR_BYTES
        if long_runs and nest.element_bytes in _WORDS:
            return _transposing(
                nest.reordered([*(loop for loop in range(len(outer)) if loop != nearest), nearest, len(outer)])
            )
    return _gathering(nest)


def _gathering(nest: Nest, *, varying: bool = False) -> Kernel:
    """For one problem its sizes are compiled in, since each element takes several divisions."""
    target, total, size = nest.target, prod(nest.extents), int if varying else Constant
    loops, run = len(nest.extents), 1  # the last loops write `run` elements in a row
    while loops and target.offset.weights[loops - 1] == run and not any(i.weights[loops - 1] for i, _ in target.bounds):
        loops -= 1
        run *= nest.extents[loops]
    steps = (target.offset.shift, *target.offset.weights[:loops], run if loops or target.bounds else 0)
    width = widest(target.alignment // nest.element_bytes, *steps)
    # Keep enough bytes in flight for each thread, unless that would leave too few threads to fill the GPU.
    chunks = min(8, 32 // (width * nest.element_bytes)) if total // width >= _ENOUGH_LANES else 1
    given, extents, unfilled = _buffers(nest), list[tuple[Any, ...]](), width
    for extent in nest.extents[:0:-1]:
        # A range keeps small inner loops until they fill a store, whose elements then share their other counters.
        is_kept = unfilled > 1 and extent <= _SMALL_LOOP
        unfilled = unfilled // min(unfilled, extent & -extent) if is_kept else 1
        extents.insert(0, divisor(extent, wide=given["WIDE"]) if varying and not is_kept else (Constant(extent),))
    given |= {
        "total": size(total),
        "extents": tuple(extents),
        "reads": _side(nest.source, lambda value, _: size(value)),
        "writes": _side(target, lambda value, _: size(value)),
        "LANES": THREADS * chunks,
        "WIDTH": width,
        "WORDS": max(1, nest.element_bytes // 8),
        "RAGGED": int(width > 1 and (varying or total % width > 0)),
    }
    kernel = triton_kernel(__package__, "gather", ceil_div(total, THREADS * chunks * width), THREADS // 32, given)
    return kernel if varying else kernel._replace(range_form=lambda _: _gathering(nest, varying=True))


def _transposing(nest: Nest) -> Kernel:
    *outer, q_extent, p_extent = nest.extents
    given, q, p, elements = _buffers(nest), len(outer), len(outer) + 1, _TILE_BYTES // max(2, nest.element_bytes)
    tile_p = min(power_of_two(p_extent), elements // min(power_of_two(q_extent), _TILE_SIDE))
    tile_q = min(power_of_two(q_extent), elements // tile_p)
    for name, side, loop, extent in (("reads", nest.source, q, "q_extent"), ("writes", nest.target, p, "p_extent")):
        run = side.run(loop, nest.extents[loop], nest.element_bytes)
        given[name] = _side(side, partial(_in_runs, loop, run), outer=bool(outer))
        given[extent] = Multiple(nest.extents[loop], run)
    given |= {"extents": tuple((extent,) for extent in outer[1:]), "TILE_Q": tile_q, "TILE_P": tile_p}
    programs = prod(outer) * ceil_div(q_extent, tile_q) * ceil_div(p_extent, tile_p)
    return triton_kernel(__package__, "transpose", programs, ceil_div(tile_q * tile_p * _WARPS, elements), given)


def _buffers(nest: Nest) -> dict[str, Any]:
    word = _WORDS[min(nest.element_bytes, 8)]
    source, target = (Buffer(Pointer(n), word, it.alignment) for n, it in enumerate((nest.source, nest.target)))
    return {"source": source, "target": target, "WIDE": is_wide(nest.largest * max(1, nest.element_bytes // 8))}


def _in_runs(loop: int, run: int, value: int, index: Index) -> Multiple:
    return Multiple(value, run if index.weights[loop] else 1)


def _side(side: Side, size: Callable[[int, Index], Any], *, outer: bool = True) -> tuple[Any, ...]:
    """As the kernels take it. Weights of 0 and 1 are compiled in, so that they see which elements are neighbours."""

    def spelled(index: Index) -> tuple[Any, ...]:
        weights = (Constant(it) if it in (0, 1) else size(it, index) for it in (0,) * (not outer) + index.weights)
        return size(index.shift, index), *weights

    return spelled(side.offset), *((spelled(index), size(limit, index)) for index, limit in side.bounds)
