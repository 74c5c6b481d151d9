from collections import Counter

import pytest

from pretune.schema.conv import DIRECTIONS, Conv
from pretune.schema.errors import BadInput
from pretune.schema.gemm import Gemm
from pretune.workloads import ReadOptions, read_workloads


def items(name, **options):
    return read_workloads([name], ReadOptions(**options)).items


def test_demo_is_small_and_varied():
    problems = [item.problem for item in items("demo")]
    convs = [problem for problem in problems if isinstance(problem, Conv)]
    assert len(problems) == 8 and max(problem.flops for problem in problems) < 0.31e9
    assert {conv.direction for conv in convs} == set(DIRECTIONS)
    assert any(conv.fused for conv in convs)


def test_resnet50_has_its_layers_and_multiply_adds():
    kinds = Counter(
        f"{item.problem.op} {getattr(item.problem, 'direction', '')}" for item in items("resnet50", training=True)
    )
    convs = {"conv forward": 23, "conv backward_data": 22, "conv backward_filter": 23}
    assert kinds == convs | {"gemm ": 3, "pool forward": 1, "pool backward": 1}
    stem, pool, *forward = items("resnet50", batch=1)
    assert (pool.problem.input, pool.problem.output) == (stem.problem.output, forward[0].problem.input)
    forward.append(stem)
    assert sum(item.count for item in forward) == 53 + 1
    assert round(sum(item.count * item.problem.flops for item in forward) / 2e9, 2) == 4.09


@pytest.mark.parametrize(("name", "weights"), [("bert-base", 85_524_480), ("llama-8b", 7_504_658_432)])
def test_transformers_multiply_by_each_weight_once_and_thrice_in_training(name, weights):
    forward, training = (items(name, batch=2, seq_len=64, training=flag)[:-1] for flag in (False, True))  # no attention
    assert sum(item.count * item.problem.n * item.problem.k for item in forward) == weights
    assert sum(i.count * i.problem.flops for i in training) == 3 * sum(i.count * i.problem.flops for i in forward)


def test_options_reach_the_problems():
    assert items("llama-8b", batch=8, seq_len=1, dtype="f16")[0].problem == Gemm(
        dtype="f16", m=8, n=4096, k=4096, trans_b=True
    )
    stem, *_, head = (item.problem for item in items("resnet50", dtype="f32", layout="channels_first"))
    assert (stem.dtype, stem.layout, head.dtype) == ("tf32", "channels_first", "f32")
    assert items("resnet50", dtype="f32", tf32=False)[0].problem.dtype == "f32"


def test_sources_merge():
    assert [item.count for item in read_workloads(["demo", "demo"]).items] == [2] * 8


def test_a_misspelt_name_gets_a_hint():
    with pytest.raises(BadInput, match=r"no such file.*did you mean resnet50"):
        items("resnet-50")
