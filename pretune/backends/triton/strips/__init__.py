"""Enlarging images and volumes, and shrinking them by adaptive averages, in strips of rows."""

from itertools import product
from math import ceil, floor, frexp, gcd, prod
from typing import Any, NamedTuple

from pretune.backends.kernels.library import OwnKernel
from pretune.backends.kernels.occupancy import HOPPER_SMS
from pretune.backends.program import ProgramSource
from pretune.backends.triton.planes import THREADS, WARPS, per_axis
from pretune.backends.triton.source import Constant, arguments_of, in_vectors, power_of_two, triton_kernel
from pretune.schema.pool import Pool
from pretune.schema.resize import Resize
from pretune.schema.tensor import MOST_IN_32_BITS, ceil_div, round_up

_MOST_IN_A_THREAD, _MOST_IN_LANES = 16, 2048  # elements of a window


class Config(NamedTuple):
    elements: int  # of a row, to each thread
    unroll: int  # rows that are loaded together
    programs_per_sm: int  # that the rows are split among
    lanes: int = 0  # threads share each window


class Axis(NamedTuple):
    """`kernel.py` says what is fine and what is coarse."""

    fine: int
    coarse: int
    step: float
    taps: int  # the most fine elements that are linked to one coarse element
    grain: int  # the first of those is at a multiple of this


def axes_of(problem: Resize | Pool) -> list[Axis]:
    sizes = list(zip(problem.input[2:], problem.output[2:], strict=True))
    if isinstance(problem, Pool):
        windows = zip(sizes, problem.taps, strict=True)
        return [Axis(old, new, 0.0, taps, 1 if old % new else taps) for (old, new), taps in windows]
    reach, found = _reach(problem), []
    for (old, new), step in zip(sizes, problem.steps, strict=True):
        if frexp(step)[0] == 0.5:
            found.append(Axis(new, old, step, ceil(reach / step), ceil(1 / step / reach)))
        else:  # rounding can bring another coordinate within reach
            found.append(Axis(new, old, step, floor(reach / step + new * 2.0**-21) + 1 if step else new, 1))
    return found


def taps_of(problem: Resize | Pool) -> list[int]:
    """For each axis, the most terms that an element of the result has."""
    return [_reach(problem) if _spreads(problem) else axis.taps for axis in axes_of(problem)]


def links_of(problem: Resize | Pool) -> dict[str, Any]:
    """The constants that say how elements are linked."""
    is_centred = isinstance(problem, Resize) and problem.mode != "nearest" and not problem.align_corners
    return {"MODE": problem.mode.removesuffix("_exact"), "HALF": 0.5 * is_centred, "SPREADS": _spreads(problem)}


def configs(problem: Resize | Pool) -> list[Config]:
    if not _is_covered(problem):
        return []
    together, window = in_vectors(problem, _inner(problem)).of, _window(problem)
    if _spreads(problem):
        likely = [(4, 4, 48), (8, 2, 128), (8, 2, 16), (4, 1, 48), (4, 2, 128), (4, 2, 16)]
        ordered = dict.fromkeys([likely[together > 1], *likely, *product((4, 8), (1, 2, 4), (16, 48, 128))])
        return [Config(*each) for each in ordered]
    # A range needs the same choices at all its sizes, so the window only orders them until it is too large.
    sizes = (together, together // 2) if together > 2 else (together, 2 * together)
    shapes = product((16, 48, 8), (4, 2) if prod(window) * together <= 8 else (2, 4), sizes)
    alone = [Config(elements, unroll, programs) for programs, unroll, elements in shapes]
    shared = [Config(elements, 4, programs, 1) for programs, elements in product((6, 12), (8, 16, 4))]
    alone *= prod(window) <= _MOST_IN_A_THREAD
    shared *= prod(map(power_of_two, window)) * together <= _MOST_IN_LANES
    return [*alone, *shared] if prod(window) < 8 else [*shared[:3], *alone, *shared[3:]]


def source(problem: Resize | Pool, config: Config) -> ProgramSource:
    axes, given, inner = axes_of(problem), arguments_of(problem) | links_of(problem), _inner(problem)
    height, width = axes[-2:]
    taps_d, taps_w = map(power_of_two, _window(problem)) if config.lanes else _window(problem)
    together = in_vectors(problem, inner, config.elements).of
    vector = (
        in_vectors(problem, width.fine, config.elements).of if inner == 1 and (config.lanes or _spreads(problem)) else 1
    )
    while config.lanes and vector > 1 and width.taps + vector - gcd(vector, width.grain) > taps_w:
        vector //= 2
    columns = max(1, THREADS * config.elements // together // (taps_d * taps_w if config.lanes else 1))
    tiles = ceil_div(problem.result.size // problem.result.shape[-2] // together, columns)
    strips = ceil_div(height.coarse, ceil_div(height.coarse * tiles, HOPPER_SMS * config.programs_per_sm))
    strip = round_up(ceil_div(height.coarse, strips), config.unroll if _spreads(problem) else 1)
    given |= per_axis("fine_d fine_h fine_w", [axis.fine for axis in axes])
    given |= per_axis("coarse_d coarse_h coarse_w", [axis.coarse for axis in axes])
    given |= per_axis("step_d step_h step_w", [axis.step for axis in axes], 1.0)
    given |= {
        "source": given[problem.sources[0].name],
        "result": given[problem.result.name],
        "outer": prod(problem.input[:2]) // inner,
        "inner": in_vectors(problem, inner) if inner > 1 else Constant(1),
        "fine_w": in_vectors(problem, width.fine, vector),
        "strip": strip,
        "TAPS_D": taps_d,
        "TAPS_W": taps_w,
        "LANES": bool(config.lanes),
        "VECTOR": vector if config.lanes else 1,
        "CHANNELS": together,
        "COLUMNS": columns,
        "UNROLL": config.unroll,
    }
    programs = tiles * ceil_div(height.coarse, strip)
    return ProgramSource((triton_kernel(__package__, "strips", programs, WARPS, given),))


def _is_covered(problem: Resize | Pool) -> bool:
    """From one fine row to the next, the coordinate must not pass over a coarse row, even by rounding."""
    if isinstance(problem, Pool) and (problem.mode == "max" or problem.dtype == "f64" or prod(problem.size) == 1):
        return False  # the last is a pooling with a window, or a global one
    axes = axes_of(problem)
    if len(axes) == 1 or any(axis.fine < axis.coarse for axis in axes):
        return False
    if isinstance(problem, Pool):
        return all((axis.fine + 1) * (axis.coarse + 1) <= MOST_IN_32_BITS for axis in axes)
    return axes[-2].step == 1 or axes[-2].step + axes[-2].coarse * 2.0**-22 < 1


def _spreads(problem: Resize | Pool) -> bool:
    return isinstance(problem, Resize) == (problem.direction == "forward")


def _reach(problem: Resize | Pool) -> int:
    """How many coarse elements a fine one may be linked to."""
    return 1 if problem.mode.startswith("nearest") else 2


def _inner(problem: Resize | Pool) -> int:
    return problem.input[1] if problem.layout == "channels_last" else 1


def _window(problem: Resize | Pool) -> tuple[int, int]:
    """The depth and the width of the source that a column reads."""
    *depth, _, width = map(min, taps_of(problem), problem.sources[0].shape[2:])
    return prod(depth), width


KERNEL = OwnKernel("strips", configs, source, is_default=True)
