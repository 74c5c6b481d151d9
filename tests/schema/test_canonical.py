import hashlib
import itertools

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import asdict

from pretune.schema.conv import ACTIVATIONS, DIRECTIONS, Conv
from pretune.schema.gemm import EPILOGUES, Gemm
from pretune.schema.problem import Problem, moved_bytes, parse_problem, problem_fields, problem_key
from pretune.schema.tensor import LAYOUTS
from pretune.schema.wire import pack, unpack

CONV = {"op": "conv", "dtype": "f16", "input": [2, 8, 10, 12], "weight": [16, 8, 3, 3]}
GEMM = {"op": "gemm", "dtype": "bf16", "m": 6, "n": 10, "k": 14}
quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize(
    ("base", "one", "other"),
    [
        (CONV, {}, {"direction": "forward", "groups": 1, "layout": "channels_first", "alignment": 16}),
        (CONV, {}, {"bias": False, "activation": "identity", "residual": "none", "sm_count": "all"}),
        (CONV, {}, {"name": "a label", "count": 7}),
        (CONV, {"stride": 2}, {"stride": [2, 2]}),
        (CONV, {"stride": 2}, {"stride": [2.0]}),
        (CONV, {"padding": 1}, {"padding": [[1, 1], 1]}),
        (CONV, {"padding": 1, "stride": 2}, {"padding": [[1, 0], [1, 0]], "stride": 2}),
        (CONV | {"weight": [16, 8, 1, 1]}, {}, {"dilation": 3}),
        (CONV | {"input": [2, 8, 1, 1], "weight": [16, 8, 1, 1]}, {}, {"layout": "channels_last"}),
        (CONV | {"input": [2, 1, 9], "weight": [1, 1, 3]}, {}, {"layout": "channels_last"}),
        (CONV, {"residual": "before_activation"}, {"residual": "after_activation"}),
        (CONV | {"activation": "leaky_relu"}, {"negative_slope": 0}, {"negative_slope": -0.0}),
        (CONV, {"alignment": 1}, {"alignment": 2}),
        (GEMM, {}, {"lda": 14, "ldb": 10, "ldd": 10, "out_dtype": "bf16", "b_dtype": "bf16"}),
        (GEMM, {}, {"m": np.int64(6)}),
        (GEMM | {"trans_b": True}, {}, {"ldb": 14}),
        (GEMM, {}, {"stride_a": 999, "stride_b": 0}),
        (GEMM | {"batch": 3}, {}, {"stride_a": 84, "stride_b": 140, "stride_d": 60}),
        (GEMM | {"m": 1}, {}, {"trans_a": True}),
        (GEMM | {"m": 1}, {}, {"lda": 64, "ldd": 64}),
        (GEMM | {"dtype": "tf32"}, {}, {"out_dtype": "f32"}),
        (GEMM | {"dtype": "e4m3"}, {}, {"out_dtype": "bf16"}),
    ],
)
def test_equal_spellings_have_one_key(base, one, other):
    first, second = parse_problem(base | one), parse_problem(base | other)
    assert first == second
    assert hash(first) == hash(second)
    assert problem_key(first) == problem_key(second)
    assert pack(first) == pack(second)


def test_every_field_that_matters_changes_the_key():
    shared = [{}, {"dtype": "f32"}, {"dtype": "tf32"}, {"accumulate": True}, {"alignment": 8}, {"sm_count": 66}]
    convs = [{"direction": each} for each in DIRECTIONS[1:]] + [{"activation": each} for each in ACTIVATIONS[1:]]
    convs += [{"stride": 2}, {"stride": [1, 2]}, {"stride": [2, 1]}, {"dilation": 2}, {"padding": 1}, {"bias": True}]
    convs += [{"padding": [[0, 1], 0]}, {"padding": [[1, 0], 0]}, {"layout": "channels_last"}]
    convs += [{"groups": 2, "weight": [16, 4, 3, 3]}, {"activation": "leaky_relu", "negative_slope": 0.2}]
    convs += [{"activation": "relu", "residual": place} for place in ("before_activation", "after_activation")]
    gemms = [{"epilogue": each} for each in list(EPILOGUES)[1:]] + [{"m": 10, "n": 6}, {"out_dtype": "f32"}]
    gemms += [{"trans_a": True}, {"trans_b": True}, {"lda": 16}, {"ldb": 16}, {"ldd": 16}, {"batch": 2}]
    gemms += [{"batch": 2, name: 256} for name in ("stride_a", "stride_b", "stride_d")] + [{"batch": 2, "stride_b": 0}]
    gemms += [{"dtype": "e4m3"}, {"dtype": "e4m3", "b_dtype": "e5m2"}, {"dtype": "e5m2", "b_dtype": "e4m3"}]
    entries = [CONV | change for change in shared + convs] + [GEMM | change for change in shared + gemms]
    assert len({problem_key(parse_problem(entry)) for entry in entries}) == len(entries)


@pytest.mark.parametrize(
    ("entry", "key"),
    [
        (GEMM, "cfd3d57e43d64da9a9cc5c2f5e762ed7"),
        (
            GEMM | {"trans_b": True, "batch": 3, "stride_b": 0, "epilogue": "gelu_bias", "alignment": 4},
            "fa47905cc8ddd427ce718049af2b562b",
        ),
        (CONV, "8d190d6032ada5b4bf5ac874e6033c1d"),
        (
            CONV | {"padding": [[0, 1], 2], "activation": "leaky_relu", "negative_slope": 0.2, "sm_count": 66},
            "961f7e4bb0ba09d0d27d77290270d0f6",
        ),
    ],
)
def test_golden_keys(entry, key):
    problem = parse_problem(entry)
    assert problem_key(problem) == key
    by_another_library = msgpack.packb(dict(sorted(problem_fields(problem).items())))
    assert hashlib.sha256(by_another_library).hexdigest()[:32] == key


@st.composite
def convs(draw):
    axes, groups = draw(st.integers(1, 3)), draw(st.integers(1, 3))

    def several(count, least, most):
        return draw(st.lists(st.integers(least, most), min_size=count, max_size=count))

    (batch, channels, filters), taps, dilation = several(3, 1, 3), several(axes, 1, 3), several(axes, 1, 2)
    sizes = [gap * (tap - 1) + more for tap, gap, more in zip(taps, dilation, several(axes, 1, 4), strict=True)]
    return {
        "dtype": "f32",
        "input": [batch, groups * channels, *sizes],
        "weight": [groups * filters, channels, *taps],
        "groups": groups,
        "stride": several(axes, 1, 3),
        "dilation": dilation,
        "padding": [several(2, 0, 2) for _ in range(axes)],
        "layout": draw(st.sampled_from(LAYOUTS)),
        "direction": draw(st.sampled_from(DIRECTIONS)),
    }


@st.composite
def gemms(draw):
    m, n, k, batch = (draw(st.integers(1, 3)) for _ in range(4))
    fields = {"dtype": "f32", "m": m, "n": n, "k": k, "batch": batch}
    fields |= {"trans_a": draw(st.booleans()), "trans_b": draw(st.booleans())}
    for name, shape in (("a", (m, k)), ("b", (k, n)), ("d", (m, n))):
        lines, length = shape[::-1] if fields.get(f"trans_{name}") else shape
        fields[f"ld{name}"] = length + draw(st.integers(0, 2))
        fields[f"stride_{name}"] = lines * fields[f"ld{name}"] + draw(st.integers(0, 2))
    return fields


@quick
@given(convs().map(lambda fields: Conv(**fields)) | gemms().map(lambda fields: Gemm(**fields)))
def test_the_canonical_form_is_a_fixed_point(problem):
    assert type(problem)(**asdict(problem)) == problem
    assert parse_problem(problem_fields(problem)) == problem
    assert unpack(pack(problem), Problem, "problem") == problem


def addresses(operand):
    return np.tensordot(operand.strides, np.indices(operand.shape), 1)


@quick
@given(convs())
def test_conv_operands_lie_where_numpy_puts_them(fields):
    for operand in Conv(**fields).operands():
        batch, channels, *spatial = operand.shape
        memory = np.arange(operand.size)
        last = fields["layout"] == "channels_last"
        held = np.moveaxis(memory.reshape(batch, *spatial, channels), -1, 1) if last else memory.reshape(operand.shape)
        assert np.array_equal(addresses(operand), held)


@quick
@given(convs())
def test_the_canonical_window_reads_the_same_input_positions(fields):
    def positions(stride, dilation, padding, **_):
        axes = zip(fields["input"][2:], fields["weight"][2:], stride, dilation, padding, strict=True)
        for size, taps, step, gap, (before, after) in axes:
            starts = range(-before, size + after - gap * (taps - 1), step)
            yield [[start + gap * tap for tap in range(taps)] for start in starts]

    problem = Conv(**fields)
    assert list(positions(**asdict(problem))) == list(positions(**fields))
    assert problem.output[2:] == tuple(map(len, positions(**fields)))


@quick
@given(gemms())
def test_gemm_operands_lie_where_the_spelling_put_them(fields):
    for operand in Gemm(**fields).operands():
        ld, stride = fields[f"ld{operand.name}"], fields[f"stride_{operand.name}"]
        found = addresses(operand)
        for each, row, column in itertools.product(*map(range, operand.shape)):
            within = column * ld + row if fields.get(f"trans_{operand.name}") else row * ld + column
            assert found[each, row, column] == each * stride + within
        assert operand.span == found.max() + 1


@pytest.mark.parametrize(
    ("fields", "extra"),
    [
        ({"epilogue": "relu_aux_bias", "n": 129}, [("bias", (129,), "in"), ("aux", (1, 6, 32), "out")]),
        ({"epilogue": "dgelu_bgrad"}, [("aux", (1, 6, 10), "in"), ("bias_grad", (1, 10), "out")]),
        ({"epilogue": "bgrada"}, [("bias_grad", (1, 6), "out")]),
        ({"epilogue": "bgradb"}, [("bias_grad", (1, 10), "out")]),
        ({"dtype": "e4m3"}, [("scale_a", (1,), "in"), ("scale_b", (1,), "in")]),
    ],
)
def test_epilogue_operands(fields, extra):
    assert [(each.name, each.shape, each.role) for each in parse_problem(GEMM | fields).operands()[3:]] == extra


def test_traffic_counts_a_shared_operand_once_and_no_gaps():
    problem = parse_problem(GEMM | {"batch": 3, "stride_b": 0, "lda": 100, "accumulate": True})
    assert moved_bytes(problem) == 2 * (3 * 6 * 14 + 14 * 10 + 2 * 3 * 6 * 10)
