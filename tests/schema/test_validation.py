import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pretune.schema.conv import Conv
from pretune.schema.errors import ProblemError
from pretune.schema.gemm import Gemm
from pretune.schema.problem import Problem, describe_problem, parse_problem, problem_key
from pretune.schema.wire import pack, unpack

CONV = {"op": "conv", "dtype": "f16", "input": [2, 8, 10, 12], "weight": [16, 8, 3, 3]}
GEMM = {"op": "gemm", "dtype": "bf16", "m": 6, "n": 10, "k": 14}


@pytest.mark.parametrize(
    ("entry", "field", "words"),
    [
        ({"m": 1}, "op", "missing"),
        (GEMM | {"op": "softmax"}, "op", "conv, gemm, pool"),
        ({"op": "gemm", "m": 1, "n": 1, "k": 1}, "dtype", "missing"),
        (GEMM | {"epilog": "bias"}, "epilog", "did you mean 'epilogue'"),
        (GEMM | {"m": 0}, "m", "from 1 to"),
        (GEMM | {"m": 2**31}, "m", "from 1 to"),
        (GEMM | {"m": 1.5}, "m", "whole number"),
        (GEMM | {"m": True}, "m", "whole number"),
        (GEMM | {"m": 2**30, "k": 2**30}, "m", "limit is 2"),
        (GEMM | {"trans_a": 1}, "trans_a", "true or false"),
        (GEMM | {"lda": 13}, "lda", "less than"),
        (GEMM | {"batch": 2, "stride_d": 5}, "stride_d", "overlap"),
        (GEMM | {"out_dtype": "f16"}, "out_dtype", "bf16, f32"),
        (GEMM | {"b_dtype": "e4m3"}, "b_dtype", "bf16"),
        (GEMM | {"alignment": 3}, "alignment", "16, 8, 4, 2 or 1"),
        (GEMM | {"sm_count": 0}, "sm_count", "from 1 to"),
        (CONV | {"dtype": "e4m3"}, "dtype", "f16, bf16"),
        (CONV | {"input": [8, 10]}, "input", "3 to 5"),
        (CONV | {"weight": [16, 8, 3]}, "weight", "axes"),
        (CONV | {"weight": [16, 4, 3, 3]}, "weight", "must be 8"),
        (CONV | {"weight": [16, 8, 11, 3]}, "weight", "spans 11"),
        (CONV | {"groups": 3}, "groups", "does not divide"),
        (CONV | {"stride": [1, 1, 1]}, "stride", "one per spatial axis"),
        (CONV | {"stride": 0}, "stride", "from 1"),
        (CONV | {"padding": -1}, "padding", "from 0"),
        (CONV | {"padding": [[1, 2, 3], 1]}, "padding", "before, after"),
        (CONV | {"negative_slope": 0.2}, "negative_slope", "leaky_relu only"),
        (CONV | {"activation": "leaky_relu", "negative_slope": float("nan")}, "negative_slope", "a number"),
        (CONV | {"direction": "backward_filter", "bias": True}, "bias", "backward_filter"),
        (CONV | {"accumulate": True, "bias": True}, "accumulate", "use residual"),
    ],
)
def test_an_error_names_its_field_and_cause(entry, field, words):
    with pytest.raises(ProblemError, match=words) as caught:
        parse_problem(entry)
    assert caught.value.field == field


anything = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 20) | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=2), inner, max_size=1),
    max_leaves=5,
)
changed = st.one_of(
    st.builds(lambda name, value, base=base: base | {name: value}, st.sampled_from(kind.__struct_fields__), anything)
    for base, kind in ((CONV, Conv), (GEMM, Gemm))
)


@pytest.mark.slow
@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(changed)
def test_any_value_is_refused_clearly_or_gives_a_storable_problem(entry):
    try:
        problem = parse_problem(entry)
    except ProblemError as error:
        assert len(str(error)) < 400
    else:
        assert problem_key(unpack(pack(problem), Problem, "problem")) == problem_key(problem)
        assert describe_problem(problem).startswith(entry["op"])
