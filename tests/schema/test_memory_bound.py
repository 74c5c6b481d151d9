"""Norms, resizing, adaptive pooling and cross entropy: their canonical forms, and the errors of impossible ones."""

import msgspec
import pytest

from pretune import parse_problem, problem_key
from pretune.schema.errors import ProblemError
from pretune.schema.family import families
from pretune.schema.problem import Problem, describe_problem, problem_fields
from pretune.schema.wire import pack, unpack
from tests.support import memory_bound

NORM = {"op": "norm", "dtype": "bf16", "kind": "batch", "input": [8, 64, 14, 14]}
RESIZE = {"op": "resize", "dtype": "bf16", "mode": "linear", "input": [8, 64, 14, 14]}
POOL = {"op": "pool", "dtype": "bf16", "mode": "max", "input": [8, 64, 14, 14], "size": 3}
LOSS = {"op": "cross_entropy", "dtype": "bf16", "rows": 8, "classes": 1000}
BACKWARD = {"direction": "backward"}


@pytest.mark.parametrize(
    ("entry", "one", "other"),
    [
        (NORM, {"kind": "layer", "layout": "channels_last"}, {"kind": "layer", "input": [8 * 64 * 14, 14]}),
        (NORM, {"kind": "rms", "bias": False}, {"kind": "rms"}),
        (NORM, {"weight_dtype": "bf16"}, {}),
        (NORM, {"dtype": "tf32", "weight_dtype": "f32"}, {"dtype": "f32"}),
        (NORM, {"frozen": True}, {}),
        (NORM | BACKWARD, {"running": False}, {}),
        (NORM | BACKWARD, {"frozen": True, "bias": False}, {"frozen": True}),
        (NORM | BACKWARD, {"frozen": True, "weight": False}, {"weight": False, "bias": False}),
        (NORM | {"weight": False, "bias": False, "running": False}, {"weight_dtype": "f32"}, {}),
        (NORM | {"input": [8, 64, 1, 1]}, {"layout": "channels_last"}, {}),
        (RESIZE, {"size": [28, 42]}, {"scale": [2, 3]}),
        (RESIZE | {"align_corners": True}, {"scale": 1.5}, {"size": 21}),
        (POOL, {"input": [8, 64, 1, 14], "size": [1, 3]}, {"input": [8, 64, 14]}),
        (POOL, {"count_padding": True, "window": None}, {"size": [3, 3]}),
        (LOSS, {"loss_dtype": "bf16", "positions": 1}, {}),
    ],
)
def test_spellings_of_one_problem_share_a_key(entry, one, other):
    assert problem_key(parse_problem(entry | one)) == problem_key(parse_problem(entry | other))


def test_a_scale_that_moves_the_coordinates_is_not_its_size():
    scaled, sized = parse_problem(RESIZE | {"scale": 1.7}), parse_problem(RESIZE | {"size": 23})
    assert scaled.output == sized.output and scaled.steps != sized.steps and scaled != sized


@pytest.mark.parametrize("op", memory_bound.OPS)
def test_a_problem_reads_back_and_is_of_a_family(op):
    for problem in (memory_bound.random_problem(op, seed) for seed in range(300)):
        assert parse_problem(msgspec.json.decode(msgspec.json.encode(problem_fields(problem)))) == problem
        assert unpack(pack(problem), Problem, "problem") == problem
        assert any(family.sizes_of(problem) for family in families(problem)), problem


@pytest.mark.parametrize(
    ("entry", "field", "cause"),
    [
        (NORM | {"kind": "local"}, "kind", "batch, instance, group, layer, rms"),
        (NORM | {"dtype": "f64"}, "dtype", "f16"),
        (NORM | {"input": [8]}, "input", "2 to 5 sizes"),
        (NORM | {"input": [1, 64, 1]}, "input", "more than one value to a channel"),
        (NORM | {"groups": 4}, "groups", "no other kind"),
        (NORM | {"kind": "group"}, "groups", "needs it"),
        (NORM | {"kind": "group", "groups": 5}, "groups", "64 channels do not make 5"),
        (NORM | {"kind": "layer", "training": False}, "training", "only a batch norm"),
        (NORM | {"weight": [64]}, "weight", "true or false"),
        (NORM | {"weight_dtype": "f16"}, "weight_dtype", "f32, bf16"),
        (NORM | {"eps": 1e-5}, "eps", "unknown"),
        (RESIZE, "size", "either it or scale"),
        (RESIZE | {"size": 7, "scale": 2}, "size", "either it or scale"),
        (RESIZE | {"size": [7, 7, 7]}, "size", "one per spatial axis"),
        (RESIZE | {"scale": 0}, "scale", "number from"),
        (RESIZE | {"scale": float("nan")}, "scale", "number from"),
        (RESIZE | {"scale": 0.01}, "scale", "from 1"),
        (RESIZE | {"scale": 0.01, "align_corners": True}, "scale", "from 1"),
        (RESIZE | {"scale": 2**20}, "scale", "2"),
        (RESIZE | {"scale": 2, "mode": "cubic"}, "mode", "nearest, nearest_exact, linear"),
        (RESIZE | {"scale": 2, "mode": "nearest", "align_corners": True}, "align_corners", "linear"),
        (POOL | {"size": 0}, "size", "from 1"),
        (POOL | {"stride": 2}, "stride", "adaptive"),
        (POOL | {"ceil": True}, "ceil", "adaptive"),
        (LOSS | {"classes": 0}, "classes", "from 1"),
        (LOSS | {"rows": 2**30, "classes": 2**30}, "rows", "limit"),
        (LOSS | {"reduction": "batchmean"}, "reduction", "none, mean, sum"),
        (LOSS | {"smoothing": 0.1}, "smoothing", "true or false"),
        (LOSS | {"loss_dtype": "f16"}, "loss_dtype", "f32, bf16"),
    ],
)
def test_an_impossible_problem_names_its_field(entry, field, cause):
    with pytest.raises(ProblemError, match=cause) as raised:
        parse_problem(entry)
    assert raised.value.field == field


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        (NORM | {"training": False}, "norm bf16 batch forward 8x64x14x14 evaluation"),
        (RESIZE | {"size": 28}, "resize bf16 linear forward 8x64x14x14 by 2x2"),
        (POOL | BACKWARD, "pool bf16 max backward 8x64x14x14 to 3x3"),
        (LOSS | {"smoothing": True}, "cross_entropy bf16 forward 8x1000 mean smoothing"),
    ],
)
def test_descriptions(entry, words):
    assert describe_problem(parse_problem(entry)) == words
