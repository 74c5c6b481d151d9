"""Convolutions and GEMMs that are too small to fill the GPU with the libraries' tiles."""

from math import prod
from typing import Any, NamedTuple

from pretune.backends.kernels.occupancy import HOPPER_SMS
from pretune.backends.kernels.source import widest
from pretune.backends.program import Pointer, ProgramSource
from pretune.backends.steps import Sum
from pretune.backends.triton.source import Constant, Multiple, arguments_of, scratch, triton_kernel
from pretune.backends.triton.sum import sum_kernel
from pretune.schema.dtypes import itemsize
from pretune.schema.problem import Problem
from pretune.schema.tensor import Operand, Shape, ceil_div

DTYPES = ("f16", "bf16", "tf32")
_TILES = (
    (16, 32, 512),
    (16, 64, 256),
    (32, 16, 512),
    (32, 32, 256),
    (32, 32, 512),
    (32, 64, 256),
    (64, 16, 256),
    (64, 32, 256),
    (64, 64, 128),
    (64, 64, 256),
    (64, 128, 128),
    (128, 64, 128),
    (128, 128, 128),
)


class Config(NamedTuple):
    tile_m: int
    tile_n: int
    depth: int  # of a tile, in bytes
    parts: int  # into which the terms are split
    stages: int


class Product(NamedTuple):
    """Steps are in elements, and in the order of the kernel's."""

    problem: Problem
    places: Shape  # the result's samples, height and width
    columns: int
    terms: int  # of one tap
    a_steps: Shape
    b_steps: Shape
    steps: Shape
    ending: dict[str, Any]
    window: dict[str, Any] = {"TAPS": (1, 1), "STRIDE": (1, 1), "DILATION": (1, 1), "PAD": (0, 0)}  # noqa: RUF012
    b_start: int = 0

    def configs(self) -> list[Config]:
        found, rows, result = [], prod(self.places), self.problem.result
        may_split = (
            result.span == result.size
            and self.ending["ACTIVATION"] == "identity"
            and "residual" not in arguments_of(self.problem)
        )
        for m, n, depth in _TILES:
            tiles = ceil_div(rows, m) * ceil_div(self.columns, n)
            turns = ceil_div(self.terms * itemsize(self.problem.dtype), depth) * prod(self.window["TAPS"])
            for parts in (1, 2, 3, 4, 6, 8, 12, 16) if may_split else (1,):
                if parts == 1 or (parts <= turns and tiles * parts <= 3 * HOPPER_SMS):
                    found += [
                        Config(m, n, depth, parts, stages) for stages in (3, 5) if stages * (m + n) * depth <= 170 << 10
                    ]
        return found

    def source(self, config: Config) -> ProgramSource:
        problem, (samples, height, width) = self.problem, self.places
        given, size = arguments_of(problem), itemsize(problem.dtype)
        a, b, result = (given[each.name] for each in (*problem.sources, problem.result))

        def passed(value: int) -> Constant | Multiple:
            return Constant(value) if value in (0, 1) else Multiple(value, widest(16 // size, value))

        rows, split = samples * height * width, config.parts > 1
        by_rows = self.a_steps[2] == 1 or self.steps[1] == 1  # which are then loaded or stored together
        given |= self.window | self.ending
        given |= {
            "a": a,
            "b": b._replace(
                pointer=Pointer(b.pointer.operand, self.b_start * size),
                alignment=widest(b.alignment, self.b_start * size),
            ),
            "result": scratch() if split else result,
            "rows": Multiple(rows, widest(16 // size, rows) if by_rows else 1),
            "columns": passed(self.columns),
            "terms": passed(self.terms),
            "height": Constant(1) if height == 1 else height,
            "width": Multiple(width, widest(16 // size, width) if by_rows else 1),
            "a_steps": tuple(map(passed, self.a_steps)),
            "b_steps": tuple(map(passed, self.b_steps)),
            "steps": tuple(map(passed, (problem.result.size * split, *self.steps))),
            "parts": config.parts if split else Constant(1),
            "TILE_M": config.tile_m,
            "TILE_N": config.tile_n,
            "TILE_K": config.depth // size,
            "STAGES": config.stages,
        }
        programs = ceil_div(rows, config.tile_m) * ceil_div(self.columns, config.tile_n) * config.parts
        kernel = triton_kernel(
            __package__, "product", programs, 8 if config.tile_m * config.tile_n > 8192 else 4, given
        )
        if not split:
            return ProgramSource((kernel,))
        total = problem.result.size
        partial = Operand("partial", "f32", (1, config.parts, total), (0, total, 1))
        summing = sum_kernel(Sum(partial, problem.result), Pointer(None), result.pointer, 16, few_rows=True)
        return ProgramSource((kernel, summing), partial.nbytes)
