import json

import pytest

from pretune.schema.errors import BadInput
from pretune.schema.problem import parse_problem
from pretune.workloads import read_workloads
from tests.support.workloads import noted, read

GEMM = {"op": "gemm", "dtype": "f16", "m": 1, "n": 2, "k": 3}
LOG = "MIOpenDriver convfp16 -F 1\n" * 7


def lines(*calls):
    return "\n".join(json.dumps(GEMM | each) for each in calls)


@pytest.mark.parametrize(
    ("text", "options", "count", "per_step"),
    [
        (lines({"count": 40}), {}, 40, None),
        (lines({"count": 40}), {"steps": 5}, 40, 8),
        (lines({"count": 40, "processes": 2}), {}, 40, None),
        (lines({"count": 50, "steps": 20, "processes": 2}), {}, 50, 2.5),
        (lines({"count": 50, "steps": 20}, {"per_step": 0.25}), {}, 51, 2.75),
        (lines({"count": 50, "steps": 20}, {}, {"per_step": 1}), {}, 52, None),
        ("dtype;m;n;k;per step\nf16;1;2;3;0,5", {}, 1, 0.5),
        ("dtype;m;n;k;per step\nf16;1;2;3;2,5", {}, 3, 2.5),
        ("dtype,m,n,k,per_step\nf16,1,2,3,1.125", {}, 2, 1.125),
        (LOG, {}, 7, None),
        (LOG, {"steps": 2}, 4, 3.5),
    ],
)
def test_calls_per_step_are_known_only_with_the_steps_and_read_back(text, options, count, per_step):
    (item,) = read(text, **options).items
    assert (item.count, item.per_step) == (count, per_step)
    assert read(json.dumps(item.line())).items == [item]
    assert parse_problem(item.line()) == item.problem


@pytest.mark.parametrize("name", ["resnet50", "bert-base", "llama-8b"])
def test_a_model_is_one_step(name):
    assert all(item.per_step == item.count for item in read_workloads([name, name]).items)


@pytest.mark.parametrize(
    "calls", [{"steps": 0}, {"processes": "many"}, {"per_step": 0}, {"per_step": True}, {"per_step": 1, "steps": 2}]
)
def test_impossible_calls_name_their_field(calls):
    with pytest.raises(BadInput, match=f"field '{next(iter(calls))}'"):
        read(lines(calls))


def test_merged_counts_stop_at_the_limit(tmp_path):
    most = {"count": 10**12, "steps": 1}
    (path := tmp_path / "most").write_text(lines(most))
    for workload in (read(lines(most, most)), read_workloads([str(path)] * 2)):
        assert [(item.count, item.per_step) for item in workload.items] == [(10**12, 10**12)]
        assert "were cut to it" in noted(workload)
