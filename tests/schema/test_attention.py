"""Attention's fields, their canonical form, its families, and the problem of a call."""

import itertools
import random

import numpy as np
import pytest
from msgspec.structs import replace

from pretune.schema import wire
from pretune.schema.attention_call import attention_call
from pretune.schema.calls import Strided
from pretune.schema.errors import ProblemError
from pretune.schema.family import families
from pretune.schema.problem import Problem, describe_problem, parse_problem, problem_fields, problem_key
from tests.support.attention import KINDS, attention, random_attention


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"kv_heads": 3}, "'kv_heads': 3 does not divide heads, which is 4"),
        ({"kv_heads": 8}, "8 does not divide heads"),
        ({"q_len": 0}, "'q_len': must be from 1"),
        ({"head_dim": 2048}, "'head_dim': must be from 1 to 1024"),
        ({"q_len": 2**31 - 1, "batch": 2**20}, "the limit is 2"),
        ({"q_len": 2**21, "mask": "bool"}, "the limit is 2"),
        ({"dtype": "e4m3"}, "'dtype': expected one of"),
        ({"dropout": 1}, "'dropout': must be at least 0 and less than 1"),
        ({"scale": float("nan")}, "'scale': expected a number"),
        ({"scale": True}, "'scale': expected a number"),
        ({"causal": 1}, "'causal': expected true or false"),
        ({"causal": True, "mask": "bool"}, "'mask': cannot be given together with causal"),
        ({"mask_axes": "bk"}, "'mask_axes': needs a mask"),
        ({"mask": "bool", "mask_axes": "bq"}, "'mask_axes': expected one of"),
        ({"k_strides": (1, 2)}, "'k_strides': expected those of batch, heads and length"),
        ({"v_strides": (0, 0, -64)}, "'v_strides': must be from 0"),
    ],
)
def test_an_impossible_problem_names_its_fault(fields, message):
    with pytest.raises(ProblemError, match=message):
        attention(**fields)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"kv_heads": 4, "kv_len": 77, "value_dim": 64, "scale": 0.125, "dropout": 0}, {}),
        ({"q_strides": [77 * 256, 64, 256]}, {}),
        ({"dtype": "tf32"}, {"dtype": "f32"}),
        ({"dropout": 0.1}, {"dropout": 0.1, "training": True}),
        ({"q_len": 1, "kv_len": 9, "heads_first": "qk"}, {"q_len": 1, "kv_len": 9, "heads_first": "k"}),
        ({"kv_heads": 1, "heads_first": "kv"}, {"kv_heads": 1}),
        ({"batch": 1, "mask": "bool", "k_strides": (999, 0, 0)}, {"batch": 1, "mask": "bool", "mask_axes": "qk"}),
    ],
)
def test_spellings_of_one_problem_have_one_key(one, other):
    assert problem_key(attention(**one)) == problem_key(attention(**other))


def test_the_canonical_form_lasts_through_fields_bytes_and_families():
    for problem in (*KINDS.values(), *map(random_attention, range(200))):
        assert parse_problem(problem_fields(problem)) == problem == wire.unpack(wire.pack(problem), Problem, "problem")
        assert all(family.at(family.sizes_of(problem)) == problem for family in families(problem))


def test_a_calls_problem_has_the_calls_strides():
    rng = random.Random(0)
    for shape, order in itertools.product(itertools.product((1, 3), repeat=3), itertools.permutations(range(3))):
        room = [rng.choice((size, size + 2)) for size in (*shape, 8)]
        whole = np.empty([room[axis] for axis in (*order, 3)], "u1").transpose(*np.argsort(order), 3)
        tensor = Strided((*shape, 8), whole.strides)
        q, *_, y = attention_call(tensor, tensor, tensor, dtype="f16").operands()
        assert q.laid_out_as(tensor.strides) and y.span == y.size


@pytest.mark.parametrize("kind", ["fused qkv", "padded with dropout", "decoding", "prefill into a cache"])
def test_lengths_and_batches_share_a_family(kind):
    problem = KINDS[kind]
    other = replace(problem, batch=5, **{"kv_len" if problem.kv_len else "q_len": 201})
    assert next(families(other)) == next(families(problem))


def test_a_range_of_lengths_and_its_words():
    fields = {"op": "attention", "dtype": "bf16", "heads": 32, "kv_heads": 8, "head_dim": 128, "causal": True}
    span = parse_problem(fields | {"q_len": {"between": [16, 2048]}})
    assert describe_problem(span) == "attention bf16 batch=1 heads=32/8 length=16~2048 size=128 causal"
    assert parse_problem(problem_fields(span)) == span


def test_arithmetic_counts_the_visible_pairs_and_both_passes():
    assert attention(q_len=10).flops == 2 * 4 * 100 * 4 * 64
    assert attention(q_len=10, causal=True).flops / attention(q_len=10).flops == 0.55
    assert attention(q_len=10, kv_len=4, causal=True).flops / attention(q_len=10).flops == 0.34
    assert attention(training=True).flops / attention().flops == 3.5
