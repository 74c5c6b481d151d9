import itertools
import random

import msgspec
import pytest

from pretune.schema.box import Box
from pretune.schema.errors import DamagedData, ProblemError
from pretune.schema.family import Span, families
from pretune.schema.problem import Problem, describe_problem, parse_problem, parse_problems, problem_fields, problem_key
from pretune.schema.wire import pack, unpack

LINEAR = {"op": "gemm", "dtype": "bf16", "m": 8, "n": 24, "k": 16, "trans_b": True}
WEIGHT_GRADIENT = {"op": "gemm", "dtype": "bf16", "m": 24, "n": 16, "k": 8, "trans_a": True}
CONV = {"op": "conv", "dtype": "f16", "input": [2, 3, 9, 9], "weight": [8, 3, 3, 3]}
POOL = {"op": "pool", "dtype": "f16", "mode": "max", "input": [2, 3, 9, 9], "window": 3, "stride": 2}
NORM = {"op": "norm", "dtype": "f16", "kind": "batch", "input": [2, 3, 9, 9]}
RESIZE = {"op": "resize", "dtype": "f16", "mode": "linear", "input": [2, 3, 9, 9]}
LOSS = {"op": "cross_entropy", "dtype": "f16", "rows": 2, "classes": 7}


def between(low, high):
    return {"between": [low, high]}


def members(entry):
    def choices(value):
        if isinstance(value, dict):
            return range(value["between"][0], value["between"][1] + 1)
        return map(list, itertools.product(*map(choices, value))) if isinstance(value, list) else [value]

    return (
        parse_problem(dict(zip(entry, each, strict=True))) for each in itertools.product(*map(choices, entry.values()))
    )


def holds(covering, problem):
    if not isinstance(covering, Span):
        return covering == problem
    sizes = covering.family in families(problem) and covering.family.sizes_of(problem)
    return bool(sizes) and covering.box.holds(sizes)


IMAGES = {"input": [between(1, 3), 3, between(3, 14), between(3, 14)]}
RANGED = [
    LINEAR | {"m": between(1, 40)},
    LINEAR | {"m": between(1, 12), "batch": between(1, 5), "epilogue": "bias"},
    LINEAR | {"m": between(1, 12), "batch": between(1, 5), "stride_b": 0},
    LINEAR | {"m": between(1, 12), "lda": 20},
    LINEAR | {"m": between(1, 12), "lda": 48},
    LINEAR | {"k": between(1, 30)},
    WEIGHT_GRADIENT | {"k": between(1, 40)},
    WEIGHT_GRADIENT | {"m": between(1, 40)},
    CONV | IMAGES,
    CONV | IMAGES | {"stride": 2, "padding": [[0, 1], [1, 2]], "direction": "backward_data"},
    CONV | {"input": [1, 3, between(1, 9), between(1, 9)], "weight": [8, 3, 1, 1]},
    CONV | {"input": [between(1, 9), 3, between(5, 30)], "weight": [8, 3, 3], "dilation": 2, "stride": 3},
    POOL | IMAGES,
    POOL | IMAGES | {"ceil": True, "padding": 1, "direction": "backward"},
    POOL | {"input": [2, 3, between(1, 9), between(2, 9)], "window": [1, 2], "stride": [1, 2]},
    POOL | {"input": [2, 3, 1, between(2, 9)], "window": [1, 2], "stride": [1, 2]},
    POOL | {"input": [between(1, 3), 3, between(1, 9), between(1, 9)], "window": None, "stride": None, "size": 1},
    POOL | IMAGES | {"window": None, "stride": None, "size": 6, "direction": "backward"},
    NORM | IMAGES,
    NORM | IMAGES | {"kind": "instance", "layout": "channels_last", "direction": "backward"},
    NORM | {"kind": "group", "groups": 2, "input": [between(1, 3), 4, between(1, 12)], "layout": "channels_last"},
    NORM | {"input": [1, between(1, 12), 4, 4], "running": False},
    NORM | {"kind": "layer", "input": [between(1, 4), between(1, 16), 32]},
    NORM | {"kind": "rms", "input": [3, between(2, 16), 32]},
    RESIZE | IMAGES | {"scale": 2},
    RESIZE | IMAGES | {"scale": 2, "align_corners": True},
    RESIZE | IMAGES | {"scale": 0.5},
    RESIZE | IMAGES | {"scale": 1.7, "mode": "nearest", "direction": "backward"},
    RESIZE | IMAGES | {"size": 12},
    LOSS | {"rows": between(1, 20)},
    LOSS | {"rows": between(1, 3), "positions": between(1, 20), "reduction": "none"},
]


@pytest.mark.parametrize("entry", RANGED, ids=str)
def test_a_range_covers_every_size_in_it_with_few_jobs(entry):
    found = parse_problems(entry)
    assert isinstance(found[0], Span) and len(found) <= 4
    assert [each for each in members(entry) if not any(holds(covering, each) for covering in found)] == []
    for each in found:
        assert unpack(pack(each), Problem, "problem") == each
        assert parse_problem(msgspec.json.decode(msgspec.json.encode(problem_fields(each)))) == each


def test_all_spans_of_a_family_have_one_key_that_no_member_has():
    short, long = (parse_problem(LINEAR | {"m": between(1, most)}) for most in (64, 8192))
    assert short != long and problem_key(short) == problem_key(long) != problem_key(short.of)
    assert problem_key(parse_problem(LINEAR | {"m": between(1, 64), "n": 32})) != problem_key(short)
    assert describe_problem(long) == "gemm bf16 m=1~8192 n=24 k=16 trans_b"


def test_the_stride_of_a_head_that_reads_the_last_token_belongs_to_the_family():
    heads = [parse_problem(LINEAR | {"m": batch, "lda": 16 * length}) for batch, length in ((4, 13), (7, 900), (1, 5))]
    assert len({next(families(head)) for head in heads}) == 1


def test_a_range_of_one_size_is_that_problem():
    assert parse_problems(LINEAR | {"m": between(8, 8)}) == [parse_problem(LINEAR)]


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        (LINEAR | {"n": between(1, 8)}, "'n': it cannot be a range"),
        (LINEAR | {"m": between(9, 8)}, "is empty"),
        (LINEAR | {"m": between(0, 8)}, "must be from 1"),
        (LINEAR | {"m": {"between": [1]}}, "a range is"),
        (LINEAR | {"m": between(1, 8) | {"step": 2}}, "a range is"),
        (LINEAR | {"m": between(1, 8), "k": between(1, 8)}, "no family"),
        (CONV | {"input": [2, between(3, 4), 9, 9]}, "axis 1 cannot be a range"),
        (CONV | {"input": [2, 3, between(1, 9), 9]}, "the filter spans 3"),
    ],
)
def test_a_bad_range_names_its_cause(entry, words):
    with pytest.raises(ProblemError, match=words):
        parse_problems(entry)


@pytest.mark.parametrize("change", [{"places": [["input", 4]] * 3}, {"low": [1, 1, 1]}, {"high": [1]}])
def test_a_stored_span_that_is_none_of_its_family_is_damaged(change):
    with pytest.raises(DamagedData):
        unpack(pack(msgspec.to_builtins(parse_problem(CONV | IMAGES)) | change), Problem, "problem")


def test_what_is_left_of_a_box_is_exactly_the_sizes_outside_the_others():
    rng = random.Random(0)

    def sizes(box):
        return list(itertools.product(*(range(low, high + 1) for low, high in zip(*box, strict=True))))

    for _ in range(100):
        box, *others = (Box.around([rng.choices(range(1, 7), k=3) for _ in "ab"]) for _ in range(4))
        outside = [each for each in sizes(box) if not any(other.holds(each) for other in others)]
        assert sorted(each for part in box.without(others) for each in sizes(part)) == outside
