"""Layer and RMS norm."""

from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

from pretune.backends.kernels.library import OwnKernel
from pretune.backends.kernels.occupancy import HOPPER_SMS
from pretune.backends.kernels.source import widest
from pretune.backends.program import Kernel, ProgramSource
from pretune.backends.triton.source import Multiple, arguments_of, in_vectors, power_of_two, scratch, triton_kernel
from pretune.schema.dtypes import itemsize
from pretune.schema.norm import Norm
from pretune.schema.tensor import ceil_div, round_up


class Config(NamedTuple):
    warps: int
    lanes: int  # elements of a tile to each thread
    warps_per_sm: int  # that stay, and take tile after tile. With 0, each tile has a program
    stages: int  # tiles that are loaded at once
    pieces: int = 1  # tiles that lie side by side, for rows that are far from a power of two


def configs(problem: Norm) -> list[Config]:
    """Where some tile holds a row whole, only those that do."""
    if not problem.by_rows:
        return []
    columns, sums_columns = (
        power_of_two(problem.input[1]),
        "dweight" in (names := arguments_of(problem)) or "dbias" in names,
    )
    shapes = [
        (warps, lanes) for warps, lanes in product((1, 2, 4, 8, 16), (8, 16, 32)) if not sums_columns or lanes < 32
    ]
    holding = [shape for shape in shapes if columns <= 32 * shape[0] * shape[1] <= max(4 * columns, 2048)]
    shapes = [shape for shape in holding if shape[0] * shape[1] >= 32] or [(8, 8), (8, 16), (16, 16)]
    shapes.sort(key=lambda shape: (abs(shape[0] * shape[1] - 64), abs(shape[1] - 16)))
    ways = ((16, 3), (32, 1), (16, 1), (32, 3)) if sums_columns else ((0, 1), (32, 3), (32, 1))
    found = [Config(*shape, *way) for shape, way in product(shapes[:4], ways)]
    first, *others = sorted(found, key=lambda config: ways.index(config[2:4]))
    in_pieces = [
        Config(warps, 8, warps_per_sm, 3, pieces)
        for warps_per_sm, warps in product((12, 8) if sums_columns else (32,), (8, 4, 2, 1))
        if (pieces := ceil_div(problem.input[1], 256 * warps)) in (3, 5, 7)
    ]
    return [first, *in_pieces * (itemsize(problem.dtype) == 2), *others]  # f32 waits for memory, not instructions


def source(problem: Norm, config: Config) -> ProgramSource:
    (rows, size), elements, given = problem.input, 32 * config.warps * config.lanes, arguments_of(problem)
    columns = min(power_of_two(ceil_div(size, config.pieces)), elements)
    blocks, parts = ceil_div(size, columns * config.pieces), ceil_div(rows, elements // columns)
    whole = blocks == 1
    if config.warps_per_sm:
        parts = max(1, min(parts, HOPPER_SMS * config.warps_per_sm // config.warps // blocks))
    has_sums = not whole and problem.direction == "backward"
    given |= {"result": given[problem.result.name], "sums": scratch() if has_sums else None, "parts": parts}
    given |= {"rows": rows, "size": in_vectors(problem, size), "WHOLE": whole, "STAGES": config.stages}

    def kernels(given: dict[str, Any]) -> list[Kernel]:
        shape = {"ROWS": elements // columns, "COLUMNS": columns, "PIECES": tuple(range(config.pieces))}
        first = [] if whole else [triton_kernel(__package__, "norm_row_sums", rows, config.warps, given | shape)]
        return [*first, triton_kernel(__package__, "norm_rows", parts * blocks, config.warps, given | shape)]

    return with_column_sums(problem, given, parts, kernels, round_up(8 * rows, 16) * has_sums)


def with_column_sums(
    problem: Norm, given: dict[str, Any], rows: int, kernels: Callable[[dict[str, Any]], list[Kernel]], taken_bytes: int
) -> ProgramSource:
    """The kernels, which leave that many rows of the weight's and bias's gradients in the workspace, and their sum."""
    size, names = problem.input[1], [name for name in ("dweight", "dbias") if name in given]
    each_bytes = round_up(4 * rows * size, 16)
    partial = {name: scratch(taken_bytes + place * each_bytes) for place, name in enumerate(names)}
    summing = given | {"dweights": partial.get("dweight"), "dbiases": partial.get("dbias"), "ROWS": 1024, "COLUMNS": 8}
    summing |= {"rows": rows, "size": Multiple(size, widest(4, size))}
    last = [triton_kernel(__package__, "norm_column_sums", ceil_div(size, 8), 8, summing)] if names else []
    return ProgramSource((*kernels(given | partial), *last), taken_bytes + len(names) * each_bytes)


KERNEL = OwnKernel("norm_rows", configs, source, is_default=True)
