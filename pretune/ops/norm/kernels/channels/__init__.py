"""Batch, instance and group norm, in one to three launches."""

from itertools import product
from math import prod
from typing import Any, NamedTuple

from pretune.backends.kernels.library import OwnKernel
from pretune.backends.kernels.occupancy import HOPPER_SMS
from pretune.backends.program import Kernel, ProgramSource
from pretune.backends.triton.source import (
    Constant,
    Multiple,
    arguments_of,
    in_vectors,
    power_of_two,
    scratch,
    triton_kernel,
)
from pretune.ops.norm.kernels.rows import with_column_sums
from pretune.schema.dtypes import itemsize
from pretune.schema.norm import Norm
from pretune.schema.tensor import ceil_div, round_up

_LANES = 8  # elements of a tile to each thread
_MOST_HELD = 128  # channels of a group that one program streams
_FEW_PARTS = 32


class Config(NamedTuple):
    launches: int  # 1: a program has whole statistics. 2: each program merges the parts. 3: a launch of its own does
    tile_c: int
    warps: int
    warps_per_sm: int  # that the sums are split among
    unroll: int  # tiles that are loaded together


def configs(problem: Norm) -> list[Config]:
    if problem.by_rows:
        return []
    layout, widest = _Layout(problem), power_of_two(problem.input[1])
    tiles = sorted({min(widest, size) for size in (16, 32, 64, 128)}) if layout.is_last else [1, 8]
    unroll, deeper = 4 if itemsize(problem.dtype) == 2 and not layout.is_backward else 2, []
    if not layout.needs_sums:
        found = [Config(1, tile, 4, share, unroll) for tile, share in product(tiles, (128, 1024))]
    else:
        holds_groups, whole = (
            layout.group <= _MOST_HELD,
            tiles[:2] if layout.group == 1 else [power_of_two(layout.group)],
        )
        found = [Config(1, tile, warps, 0, unroll) for tile, warps in product(whole, (4, 8, 16)) if holds_groups]
        deeper = [config._replace(unroll=8) for config in found if config.warps > 4]
        launches = [2, 3] if holds_groups and not layout.is_last else [3]
        found += [Config(count, tile, 8, share, unroll) for count, tile, share in product(launches, tiles, (32, 64))]
    best, *others = sorted(found, key=layout.estimate_us)
    # With the channels last, merging in each program pays for a tensor that stays in L2, and only with few parts.
    merges = layout.is_last and layout.needs_sums and layout.group == 1
    return [best, *(Config(2, tile, 8, 16, unroll) for tile in tiles[:3][-2:] if merges), *others, *deeper]


def source(problem: Norm, config: Config) -> ProgramSource:
    layout, (launches, tile_c, warps, warps_per_sm, unroll) = _Layout(problem), config
    given, grouped = layout.arguments(), layout.group > 1
    first = layout.launch(tile_c, warps, warps_per_sm, unroll, grouped=grouped and launches == 1)
    row_bytes = round_up(4 * layout.samples * problem.input[1], 16)
    workspace_bytes = 0 if launches == 1 else row_bytes * (4 + 2 * first["parts"])

    def kernels(given: dict[str, Any]) -> list[Kernel]:
        if launches == 1:
            return [_kernel(given | first | {"SUM": layout.needs_sums, "FINISH": True, "APPLY": True})]
        sums, factors = {"sums": scratch(4 * row_bytes)}, {"factors": scratch()}
        summing = _kernel(given | first | sums | {"SUM": True})
        merging = sums | {"summed_parts": first["parts"], "summed_size": first["part_size"], "FINISH": True}
        if launches == 2:
            last = layout.launch(
                power_of_two(layout.group) if grouped else tile_c, warps, warps_per_sm, unroll, grouped=grouped
            )
            return [summing, _kernel(given | last | merging | {"APPLY": True, "MERGED": _FEW_PARTS})]
        held = power_of_two(layout.group) if grouped else 8
        merged = max(1, min(8192 // held, _FEW_PARTS if first["parts"] <= 2 * _FEW_PARTS else 1024))
        middle = layout.launch(held, 8 if held * merged > 1024 else 2, 0, unroll, grouped=grouped) | {"MERGED": merged}
        last = layout.launch(tile_c, 4, 4 * warps_per_sm, unroll, grouped=False) | {"APPLY": True}
        return [summing, _kernel(given | middle | merging | factors), _kernel(given | last | factors)]

    if problem.kind == "batch":
        return ProgramSource(tuple(kernels(given)), workspace_bytes)
    return with_column_sums(problem, given, layout.samples, kernels, workspace_bytes)


def _kernel(given: dict[str, Any]) -> Kernel:
    return triton_kernel(__package__, "norm_channels", given["programs"], given["warps"], given)


class _Layout:
    def __init__(self, problem: Norm) -> None:
        self.problem, (batch, self.channels), self.plane = problem, problem.input[:2], prod(problem.input[2:])
        self.is_last = problem.layout == "channels_last" or len(problem.input) == 2
        self.samples = 1 if problem.kind == "batch" else batch
        self.positions, self.group = (
            batch * self.plane // self.samples,
            self.channels // (problem.groups or self.channels),
        )
        self.is_backward = problem.direction == "backward"
        self.needs_sums = problem.training or (
            self.is_backward and not problem.frozen and (problem.weight or problem.bias)
        )

    def arguments(self) -> dict[str, Any]:
        problem, given = self.problem, arguments_of(self.problem)
        plane = Multiple(self.plane, 1) if self.is_last else in_vectors(problem, self.plane)
        return given | {
            "result": given[problem.result.name],
            "channels": in_vectors(problem, self.channels) if self.is_last else self.channels,
            "group": Constant(self.group),
            "positions": plane._replace(value=self.positions),
            "plane": plane if problem.kind == "batch" and not self.is_last else None,
            "BACKWARD": self.is_backward,
            "TRAINING": problem.training,
            "LAST": self.is_last,
        }

    def launch(self, tile_c: int, warps: int, warps_per_sm: int, unroll: int, *, grouped: bool) -> dict[str, Any]:
        tile_p = max(1, 32 * warps * _LANES // tile_c)
        blocks = self.samples * ceil_div(self.channels, self.group if grouped else tile_c)
        parts = max(1, HOPPER_SMS * warps_per_sm // warps // blocks)
        part_size = round_up(ceil_div(self.positions, parts), tile_p * unroll)
        parts = ceil_div(self.positions, part_size)
        shape = {"GROUPED": grouped, "TILE_C": tile_c, "TILE_P": tile_p, "UNROLL": unroll, "warps": warps}
        return shape | {"programs": blocks * parts, "parts": parts, "part_size": Multiple(part_size, min(8, tile_p))}

    def estimate_us(self, config: Config) -> float:
        """Launches, and passes over the data at the share of the bandwidth that these warps and tiles can draw."""
        grouped, size = self.group > 1 and config.launches == 1, itemsize(self.problem.dtype)
        launch = self.launch(*config[1:], grouped=grouped)
        part, nbytes = launch["part_size"].value, prod(self.problem.input) * size
        filled = nbytes / (launch["programs"] * part * config.tile_c * size)
        draw = min(1, filled * min(launch["programs"] * config.warps / HOPPER_SMS, 48) / 28, launch["programs"] / 64)
        run_bytes = size * min(config.tile_c, self.group if grouped else self.channels) if self.is_last else 128
        stays_in_l2 = nbytes < 16 << 20 or (
            config.launches == 1 and part * config.tile_c * size / config.warps < 8 << 10
        )
        passes = (2.2 if stays_in_l2 else 3) * (1 + 2 / run_bytes)
        return float(2 * config.launches + passes * nbytes / 3e6 / draw + launch["programs"] / 200)


KERNEL = OwnKernel("norm_channels", configs, source, is_default=True)
