"""Ranges as users write them, and as recordings show them."""

import json

import pytest
from msgspec.structs import replace

from pretune.schema.errors import BadInput
from pretune.schema.family import Span, families
from pretune.schema.norm import Norm
from pretune.schema.problem import describe_problem, problem_fields
from pretune.workloads import ReadOptions, read_workloads
from pretune.workloads.model_sizes import parse_sizes
from pretune.workloads.ranges import to_tune
from tests.support.cases import PLAIN
from tests.support.ranges import span
from tests.support.records import gemm
from tests.support.workloads import counts, read

ROW = "op,dtype,m,n,k\ngemm,f32,{},16,32\n"


@pytest.mark.parametrize(
    "text",
    [
        '{"op": "gemm", "dtype": "f32", "m": {"between": [1, 8192]}, "n": 16, "k": 32}',
        '{"op": "gemm", "dtype": "f32", "m": "1~8192", "n": 16, "k": 32}',
        ROW.format("1~8192"),
        ROW.format("1 ~ 8192"),
        ROW.format('"{""between"": [1, 8192]}"'),
        ROW.format('"[1~64, 4096~8192]"'),
    ],
)
def test_the_spellings_of_a_range(text):
    assert read(text).problems == [span(gemm(), 1, 8192)]


def test_a_shape_takes_ranges_and_what_is_printed_reads_back():
    workload = read("op,dtype,input,weight,count\nconv,f16,1~64x3x160~512x224,64x3x7x7,5\n")
    assert list(map(describe_problem, workload.problems)) == ["conv f16 forward 1~64x3x160~512x224 * 64x3x7x7"]
    assert counts(read(json.dumps(workload.items[0].line()))) == counts(workload)


def test_a_sweep_keeps_its_meaning_beside_a_range():
    assert (
        read(ROW.format("8..24:8")).problems
        == to_tune(read(ROW.format("8..24:8"))).problems
        == [gemm(8), gemm(16), gemm(24)]
    )
    both = read("op,dtype,m,n,k\ngemm,f32,2~99,16..32:16,32\n")
    assert both.problems == [span(replace(gemm(), n=n), 2, 99) for n in (16, 32)]


@pytest.mark.parametrize(
    ("cell", "words"), [("9~8", "is empty"), ("0~8", "from 1"), ("1~", "neither a number nor a range")]
)
def test_a_bad_range_names_its_line_and_field(cell, words):
    with pytest.raises(BadInput, match=f"line 2: field 'm': .*{words}"):
        read(ROW.format(cell))


def test_a_sweep_of_ranges_is_refused_before_it_is_expanded():
    with pytest.raises(BadInput, match="the limit is"):
        read("op,dtype,input,weight\nconv,f16,1~64x3x9~99x9~99,1..999x3x7x7\n")


def covers(workload, problem):
    def holds(each):
        sizes = isinstance(each, Span) and each.family in families(problem) and each.family.sizes_of(problem)
        return each == problem or (sizes and each.box.holds(sizes))

    return any(map(holds, workload.problems))


@pytest.mark.parametrize(
    ("model", "ranged", "sizes"),
    [
        ("llama-8b", {"tokens": "1~8192"}, [{"tokens": (tokens,)} for tokens in (1, 13, 8192)]),
        ("resnet50", {"batch": "1~64"}, [{"batch": batch} for batch in (1, 37, 64)]),
        (
            "bert-base",
            {"batch": "1~32", "seq_len": "8~512"},
            [{"batch": b, "seq_len": s} for b, s in ((1, 8), (7, 99), (32, 512))],
        ),
    ],
)
def test_a_models_range_covers_each_size_with_no_more_jobs_than_one_size(model, ranged, sizes):
    options = {name: parse_sizes(name, text) for name, text in ranged.items()}
    workload = read_workloads([model], ReadOptions(training=True, **options))
    assert ["left out attention" in note for note in workload.notes] == [True] * ("tokens" in ranged)
    for size in sizes:
        exact = read_workloads([model], ReadOptions(training=True, **size))
        assert [problem for problem in exact.problems if not covers(workload, problem)] == []
    assert len(workload.items) <= len(exact.items) + 1
    assert sum(workload.calls.values()) == pytest.approx(sum(exact.calls.values()))


def test_a_list_of_batches_and_a_repeated_option(cli):
    def printed(*options):
        ended = cli("problems", "llama-8b", "--seq-len", "1", "--json", *options)
        return {line.get("m") or line["batch"] for line in map(json.loads, ended.out.splitlines())}, ended.err

    assert printed("--batch", "2,8..16:8")[0] == {2, 8, 16}
    sizes, said = printed("--batch", "2", "--batch", "8")
    assert sizes == {8} and "only the last counts" in said
    refused = cli("problems", "resnet50", "--batch", "8~2")
    assert refused.status == 2 and "--batch" in refused.err and "empty" in refused.err


def recording(calls, **steps):
    lines = (problem_fields(problem) | {"count": count, "processes": 1} | steps for problem, count in calls.items())
    return to_tune(read("\n".join(map(json.dumps, lines))))


def test_a_family_that_was_recorded_at_several_sizes_is_tuned_as_a_range_with_room():
    varied, other = {gemm(m): 12 for m in (500, 611, 787, 1000)}, replace(gemm(), n=64)
    assert counts(recording(varied | {other: 3}, steps=4)) == {span(gemm(), 400, 1250): 48, other: 3}
    assert counts(recording(varied | {gemm(1): 900})) == {span(gemm(), 1, 1250): 48, gemm(1): 900}


def test_the_room_stops_where_a_filter_would_not_fit():
    images = {replace(PLAIN, input=(3, 16, size, 14), padding=0): 1 for size in (3, 8, 16)}
    assert [problem.box for problem in recording(images).problems] == [((3, 3, 14), (3, 20, 14))]


@pytest.mark.parametrize(
    "calls",
    [
        {gemm(8): 1, gemm(9): 1},
        {replace(gemm(), k=k): 1 for k in (32, 64, 96, 128)},
        {replace(PLAIN, input=(3, 16, size, size)): 20 for size in (8, 16, 32, 64)},
    ],
    ids=["two sizes", "other layers", "a pyramid in every step"],
)
def test_what_is_no_sign_of_other_sizes_stays_exact(calls):
    assert counts(recording(calls, steps=10)) == calls


def test_a_networks_levels_stay_exact_in_a_recording_of_one_step():
    calls = {Norm(dtype="bf16", kind="batch", input=(8, 96, side, side)): 2 for side in (112, 56, 14)}
    assert counts(recording(calls, steps=1)) == calls
