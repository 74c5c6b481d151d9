"""Attention in f32, for inference: in one launch, or for large heads in three, with the scores in the workspace."""

from typing import Any, NamedTuple

from pretune.backends.kernels.library import OwnKernel
from pretune.backends.program import Kernel, ProgramSource
from pretune.backends.triton.source import Multiple, arguments_of, in_vectors, power_of_two, scratch, triton_kernel
from pretune.schema.attention import Attention
from pretune.schema.tensor import ceil_div, round_up

_SMALL_HEAD, _MOST_KEYS, _MOST_SCORES = 128, 8192, 1 << 30
_SCORE_TILES = ((128, 128, 32), (128, 128, 64), (64, 128, 32), (128, 64, 32))  # rows, columns and terms
_VALUE_TILES = ((128, 128, 16), (64, 128, 16))
_SHORT_SUM = 256  # terms


class Config(NamedTuple):
    rows: int
    keys: int


class LargeConfig(NamedTuple):
    score_tile: int
    value_tile: int


def configs(problem: Attention) -> list[Config]:
    if not _takes(problem) or _largest_head(problem) > _SMALL_HEAD:
        return []
    return [Config(128, 64)] * (_largest_head(problem) <= 64) + [Config(128, 32), Config(64, 32)]


def large_configs(problem: Attention) -> list[LargeConfig]:
    if not _takes(problem) or _largest_head(problem) <= _SMALL_HEAD:
        return []
    if problem.keys > _MOST_KEYS or _scores(problem) > _MOST_SCORES:
        return []
    return [LargeConfig(scores, values) for values in range(len(_VALUE_TILES)) for scores in range(len(_SCORE_TILES))]


def _takes(problem: Attention) -> bool:
    return problem.dtype == "f32" and not problem.training and problem.mask != "additive"


def _largest_head(problem: Attention) -> int:
    return max(problem.head_dim, problem.value_dim or 0)


def _scores(problem: Attention) -> int:
    """With their rows padded."""
    return problem.batch * problem.heads * problem.q_len * round_up(problem.keys, 8)


def _arguments(problem: Attention) -> dict[str, Any]:
    given = arguments_of(problem) | {f"mask_{axis}": 0 for axis in ("batch", "head", "token")}
    for each in problem.operands():
        for axis, extent, stride in zip(("batch", "head", "token"), each.shape, each.strides, strict=False):
            step = stride * (extent > 1)
            given[f"{each.name}_{axis}"] = step if each.name == "mask" else in_vectors(problem, step)
    given |= {"factor": problem.factor, "batch": problem.batch, "q_len": problem.q_len, "keys": problem.keys}
    given |= {"HEADS": problem.heads, "GROUP": problem.heads // problem.key_heads, "CAUSAL": problem.causal}
    return given | {"SIZE": problem.head_dim, "VALUE_SIZE": problem.result.shape[3]}


def source(problem: Attention, config: Config) -> ProgramSource:
    given = _arguments(problem) | {"ROWS": config.rows, "KEYS": config.keys}
    given["TERMS"], given["COLUMNS"] = (max(16, power_of_two(given[name])) for name in ("SIZE", "VALUE_SIZE"))
    programs = problem.batch * problem.heads * ceil_div(problem.q_len, config.rows)
    return ProgramSource((triton_kernel(__package__, "attention", programs, config.rows // 16, given),))


def large_source(problem: Attention, config: LargeConfig) -> ProgramSource:
    heads, pitch, each_bytes = problem.batch * problem.heads, round_up(problem.keys, 8), 4 * _scores(problem)
    given = _arguments(problem) | {"weights": scratch(), "rests": scratch(each_bytes), "pitch": Multiple(pitch, 8)}
    given["AFRESH"] = problem.keys > _SHORT_SUM

    def multiplying(function: str, width: int, rows: int, columns: int, terms: int) -> Kernel:
        programs = heads * ceil_div(problem.q_len, rows) * ceil_div(width, columns)
        tile = {"ROWS": rows, "COLUMNS": columns, "TERMS": terms}
        return triton_kernel(__package__, function, programs, rows * columns // 2048, given | tile)

    columns = power_of_two(pitch)
    rows = max(1, 2048 // columns)
    whole_rows, programs = given | {"ROWS": rows, "COLUMNS": columns}, ceil_div(heads * problem.q_len, rows)
    kernels = (
        multiplying("attention_scores", problem.keys, *_SCORE_TILES[config.score_tile]),
        triton_kernel(__package__, "attention_softmax", programs, rows * columns // 512, whole_rows),
        multiplying("attention_values", problem.result.shape[3], *_VALUE_TILES[config.value_tile]),
    )
    return ProgramSource(kernels, 2 * each_bytes)


KERNEL = OwnKernel("attention_f32", configs, source)
LARGE_HEADS = OwnKernel("attention_large_heads", large_configs, large_source)
