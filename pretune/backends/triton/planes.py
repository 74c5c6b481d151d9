"""The arguments of kernels that map planes to planes of another size, in the tiles of `tiles.py`."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import Any, NamedTuple

from pretune.backends.triton.source import Constant, in_vectors, power_of_two
from pretune.schema.problem import Problem
from pretune.schema.tensor import Shape, ceil_div

WARPS = 4
THREADS = 32 * WARPS
_TILE, _TILE_WIDTH = 2048, 256


class Planes(NamedTuple):
    """The source and the result as [outer, *their spatial axes, inner]."""

    outer: int
    source: Shape
    result: Shape
    inner: int

    @classmethod
    def of(cls, problem: Problem, layout: str) -> "Planes":
        (batch, channels, *source), result = problem.sources[0].shape, problem.result.shape[2:]
        outer, inner = (batch, channels) if layout == "channels_last" else (batch * channels, 1)
        return cls(outer, tuple(source), result, inner)

    def arguments(self, problem: Problem, elements: int, planes: int) -> dict[str, Any]:
        """For tiles of that many elements, in that many planes or, channels last, 16 times as many channels."""
        last, samples = self.inner > 1, self.outer if self.inner > 1 else 1
        channels, positions = self.inner if last else self.outer, samples * prod(self.result)
        tile_c = min(elements, power_of_two(channels), 16 * planes) if last else min(elements, planes)
        return {
            "channels": in_vectors(problem, channels) if last else channels,
            # Wider stores would give a thread more positions than it must have, and positions are what costs.
            "positions": positions if last else in_vectors(problem, positions, max(1, elements // tile_c // THREADS)),
            "source_positions": None if last else in_vectors(problem, prod(self.source)),
            **per_axis("depth height width", self.result),
            **per_axis("source_depth source_height source_width", self.source),
            "LAST": last,
            "TILE_C": tile_c,
            "TILE_P": elements // tile_c,
            "programs": ceil_div(channels, tile_c) * ceil_div(positions, elements // tile_c),
        }


def row_tiles(rows: int, columns: int) -> dict[str, Any]:
    """For a pass over a matrix whose rows are contiguous."""
    tile_c = _TILE if rows == 1 else min(_TILE_WIDTH, max(8, power_of_two(columns)))
    programs = ceil_div(columns, tile_c) * ceil_div(rows, _TILE // tile_c)
    return {"TILE_C": tile_c, "TILE_P": _TILE // tile_c, "programs": programs}


def per_axis(names: str, values: Sequence[Any], missing: Any = 1) -> dict[str, Any]:
    """For depth, height and width. The axes that a problem lacks are compiled away."""
    padded: Iterable[Any] = (*[Constant(missing)] * (3 - len(values)), *values)
    return dict(zip(names.split(), padded, strict=True))
