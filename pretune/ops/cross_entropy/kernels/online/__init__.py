"""Cross entropy that keeps a running maximum and sum, and so stores no log-probabilities."""

from typing import NamedTuple

from pretune.backends.kernels.library import OwnKernel
from pretune.backends.program import ProgramSource
from pretune.backends.triton.source import Multiple, arguments_of, in_vectors, power_of_two, scratch, triton_kernel
from pretune.schema.cross_entropy import CrossEntropy
from pretune.schema.tensor import ceil_div

_LONG_ROW = 256  # classes, from which a row's ragged ends are worth taking apart
_TILES_OF_A_PART = 4


class Config(NamedTuple):
    warps: int
    lanes: int  # elements of a tile to each thread


def configs(problem: CrossEntropy) -> list[Config]:
    if problem.classes < 4096 or problem.positions > 1:
        return [Config(*each) for each in ((4, 8), (4, 16), (8, 8), (2, 16), (2, 4))]
    found = [Config(*each) for each in ((16, 8), (8, 16), (4, 16), (4, 32), (16, 16), (32, 16))]
    return found[::-1] if problem.rows < 128 and problem.direction == "forward" else found


def source(problem: CrossEntropy, config: Config) -> ProgramSource:
    elements, indices, classes = 32 * config.warps * config.lanes, problem.rows * problem.positions, problem.classes
    is_spatial, vector = problem.positions > 1, in_vectors(problem, 0).of
    tile_c = min(power_of_two(classes), max(1, config.lanes // 4) if is_spatial else elements)
    programs, is_reduced = ceil_div(indices, elements // tile_c), problem.reduction != "none"
    part_size = tile_c * (classes if is_spatial else _TILES_OF_A_PART)
    given = arguments_of(problem) | {
        "indices": in_vectors(problem, indices, problem.positions),
        "classes": classes if is_spatial else in_vectors(problem, classes),
        "positions": in_vectors(problem, problem.positions) if is_spatial else None,
        "sums": scratch() if is_reduced else None,
        "programs": programs,
        "part_size": Multiple(part_size, tile_c),
        "REDUCED": is_reduced,
        "SMOOTHING": problem.smoothing,
        "RAGGED": vector if classes % vector and classes >= _LONG_ROW and not is_spatial else 0,
        "TILE_I": elements // tile_c,
        "TILE_C": tile_c,
        "TILE": 4096,
    }
    if problem.direction == "backward":
        programs *= ceil_div(classes, part_size)
        return ProgramSource((triton_kernel(__package__, "cross_entropy_gradient", programs, config.warps, given),))
    first = triton_kernel(__package__, "cross_entropy", programs, config.warps, given)
    if not is_reduced:
        return ProgramSource((first,))
    return ProgramSource((first, triton_kernel(__package__, "cross_entropy_sum", 1, 16, given)), 8 * programs)


KERNEL = OwnKernel("cross_entropy", configs, source, is_default=True)
