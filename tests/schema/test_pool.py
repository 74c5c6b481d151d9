"""Pooling problems: their canonical form, and the errors of impossible ones."""

import pytest

from pretune import Pool, parse_problem, problem_key
from pretune.schema.errors import ProblemError
from pretune.schema.problem import describe_problem, problem_fields

STEM = {
    "op": "pool",
    "dtype": "bf16",
    "mode": "max",
    "input": [8, 64, 112, 112],
    "window": 3,
    "stride": 2,
    "padding": 1,
}


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"stride": None}, {"stride": [3, 3]}),
        ({"window": [3], "padding": [[1, 1], 1]}, {}),
        ({"count_padding": True}, {}),
        ({"mode": "average", "count_padding": True, "padding": 0}, {"mode": "average", "padding": 0}),
        ({"ceil": True, "input": [8, 64, 111, 111]}, {"input": [8, 64, 111, 111]}),
        ({"dtype": "tf32"}, {"dtype": "f32"}),
        ({"input": [8, 64, 1, 99], "window": [1, 3], "padding": [0, 1]}, {"input": [8, 64, 99]}),
        ({"input": [8, 1, 9, 9]}, {"input": [8, 1, 9, 9], "layout": "channels_last"}),
    ],
)
def test_spellings_of_one_problem_share_a_key(one, other):
    first, second = parse_problem(STEM | one), parse_problem(STEM | other)
    assert problem_key(first) == problem_key(second)
    assert parse_problem(problem_fields(first)) == second


@pytest.mark.parametrize(
    ("size", "window", "stride", "padding", "floor", "ceil"),
    [(112, 3, 2, 1, 56, 57), (5, 2, 2, 1, 3, 3), (7, 3, 3, 0, 2, 3), (4, 1, 3, 0, 2, 2)],
)
def test_ceil_adds_no_window_that_starts_past_the_input(size, window, stride, padding, floor, ceil):
    fields = {
        "dtype": "f32",
        "mode": "max",
        "input": (1, 2, size),
        "window": window,
        "stride": stride,
        "padding": padding,
    }
    assert [Pool(**fields, ceil=each).output[2] for each in (False, True)] == [floor, ceil]


@pytest.mark.parametrize(
    ("change", "field", "cause"),
    [
        ({"window": 115}, "window", "spans 115 on axis 2, the padded input 114"),
        ({"window": 0}, "window", "from 1"),
        ({"window": []}, "window", "missing"),
        ({"window": [3, 3, 3]}, "window", "one per spatial axis"),
        ({"stride": [2, 0]}, "stride", "from 1"),
        ({"padding": 2}, "padding", "more than half the window"),
        ({"padding": -1}, "padding", "from 0"),
        ({"mode": "median"}, "mode", "max, average"),
        ({"direction": "backward_data"}, "direction", "forward, backward"),
        ({"dtype": "e4m3"}, "dtype", "f16"),
        ({"ceil": 1}, "ceil", "true or false"),
        ({"input": [8, 64]}, "input", "3 to 5 sizes"),
    ],
)
def test_an_impossible_problem_names_its_field(change, field, cause):
    with pytest.raises(ProblemError, match=cause) as raised:
        parse_problem(STEM | change)
    assert raised.value.field == field


def test_its_description():
    assert (
        describe_problem(parse_problem(STEM | {"ceil": True}))
        == "pool bf16 max forward 8x64x112x112 window 3x3 s2 p1 ceil"
    )
