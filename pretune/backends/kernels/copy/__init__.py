"""A copy step as one pass over memory: a gather with wide stores, or a transposition."""

from functools import partial
from math import prod

from pretune.backends.kernels.copy.loop_nest import Nest
from pretune.backends.kernels.sizes import counting, inside, linear
from pretune.backends.kernels.source import SizedSource, blocks_for, widest
from pretune.backends.program import Kernel, pointers
from pretune.backends.steps import Copy
from pretune.schema.tensor import ceil_div

_WORDS = {1: "unsigned char", 2: "unsigned short", 4: "unsigned", 8: "unsigned long long"}
_SECTOR_BYTES = 32
_WIDEST_TILE = 8
_FLAT_SIZES = "TOTAL SOURCE TARGET READABLE WRITABLE COUNTERS"
_TILE_SIZES = "SOURCE TARGET READABLE OUTER P_EXTENT P_WARPS Q_EXTENT Q_WARPS P_FASTEST COUNTERS"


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
    return _flat(nest)


def _places(nest: Nest) -> dict[str, object]:
    return {
        "SOURCE": lambda sizes: f"(offset_t){linear(nest.source.offset, sizes)}",
        "TARGET": lambda sizes: f"(offset_t){linear(nest.target.offset, sizes)}",
        "READABLE": partial(inside, nest.source.bounds),
        "WORD": _WORDS[min(nest.element_bytes, 8)],
    }


def _flat(nest: Nest) -> Kernel:
    target, total = nest.target, prod(nest.extents)
    loops, run = len(nest.extents), 1  # the last loops write `run` elements in a row
    while loops and target.offset.weights[loops - 1] == run and not any(i.weights[loops - 1] for i, _ in target.bounds):
        loops -= 1
        run *= nest.extents[loops]
    steps = (target.offset.shift, *target.offset.weights[:loops], run if loops or target.bounds else 0)
    width = widest(target.alignment // nest.element_bytes, *steps)
    # Keep enough bytes in flight for each thread, unless that would leave too few threads to fill the GPU.
    chunks = max(1, min(8, 32 // (width * nest.element_bytes), total // width >> 18))
    definitions = _places(nest) | {
        "WORDS": max(1, nest.element_bytes // 8),
        "COUNTERS": partial(counting, nest.extents, "flat", width=width),
        "WRITABLE": partial(inside, target.bounds),
        "TOTAL": total,
        "WIDTH": width,
        "CHUNKS": chunks,
    }
    source = SizedSource(__package__, "copy_flat", definitions, _FLAT_SIZES, nest.largest)
    return source.kernel("pretune_copy", pointers(2), blocks_for(ceil_div(total, width * chunks)))


def _transposing(nest: Nest) -> Kernel:
    *outer, q_extent, p_extent = nest.extents
    q, p = len(outer), len(outer) + 1
    q_width = min(_WIDEST_TILE, nest.source.run(q, q_extent, nest.element_bytes))
    p_width = min(_WIDEST_TILE, nest.target.run(p, p_extent, nest.element_bytes))

    def merit(p_lanes: int) -> tuple[int, int]:
        p_span, q_span = min(p_extent, p_lanes * p_width), min(q_extent, 32 // p_lanes * q_width)
        return min(p_span, q_span), p_span * q_span

    p_lanes = max((8, 4, 16, 2), key=merit)
    p_warps, q_warps = ceil_div(p_extent, p_lanes * p_width), ceil_div(q_extent, 32 // p_lanes * q_width)
    definitions = _places(nest) | {
        "COUNTERS": partial(counting, outer, "flat"),
        "Q_COUNTER": f"i{q}",
        "P_COUNTER": f"i{p}",
        "OUTER": prod(outer),
        "P_FASTEST": p_extent <= q_extent,
    }
    for axis, values in (
        ("P", (p_extent, p_width, p_lanes, p_warps)),
        ("Q", (q_extent, q_width, 32 // p_lanes, q_warps)),
    ):
        definitions |= {
            f"{axis}_{name}": value for name, value in zip(("EXTENT", "WIDTH", "LANES", "WARPS"), values, strict=True)
        }
    threads = prod(outer) * p_warps * q_warps * 32
    source = SizedSource(__package__, "copy_tile", definitions, _TILE_SIZES, max(nest.largest, threads))
    return source.kernel("pretune_transpose", pointers(2), blocks_for(threads))
