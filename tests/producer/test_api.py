"""`pretune.Producer`, with the test in the worker's place unless it says otherwise."""

import subprocess
import sys

import pytest

import pretune
from pretune.jobs.job import Failure
from pretune.producer.api import SubmitOptions
from pretune.schema.problem import problem_fields, problem_key
from pretune.workloads import read_workloads
from tests.support.fleet import queue, write_workload
from tests.support.manual import blocks
from tests.support.records import gemm, tuned


@pytest.fixture
def producer(fleet):
    with pretune.Producer() as producer:
        yield producer


def test_problems_come_in_any_form(producer, jobs, tmp_path):
    write_workload(tmp_path / "a", [gemm(3)])
    read = read_workloads([write_workload(tmp_path / "b", [gemm(4)])])
    forms = [gemm(1), problem_fields(gemm(2)), tmp_path / "a", read, str(tmp_path / "a")]
    for form, m in zip(forms, (1, 2, 3, 4, 3), strict=True):
        assert [result.problem for result in producer.submit(form, target="cpu").results()] == [gemm(m)]
    assert [result.problem.m for result in producer.submit(iter(forms), target=["cpu"]).results()] == [1, 2, 3, 4]
    assert [result.problem.m for result in producer.submit({gemm(1): 5, gemm(2): 7}, target="cpu").results()] == [1, 2]
    assert jobs.counts().queued == 4


@pytest.mark.parametrize(
    ("problems", "options", "words"),
    [
        ([gemm(), {"op": "gemm"}], {}, "missing"),
        ([gemm(), 7], {}, "not int"),
        ("no-such-file", {}, "no-such-file"),
        (gemm(), {"effort": "hard"}, "exhaustive"),
        (gemm(), {"priority": 1}, "urgent"),
        (gemm(), {"workspace_limit": -1}, "workspace_limit"),
        (gemm(), {"pool": "a/b"}, "not a pool name"),
    ],
)
def test_bad_input_queues_nothing(producer, jobs, problems, options, words):
    with pytest.raises(pretune.BadInput, match=words):
        producer.submit(problems, target="cpu", **options)
    assert jobs.counts().queued == 0


ODD_VALUES = ["soon", -1, float("nan"), 10**400, [None], b"x", object(), 1j]


@pytest.mark.parametrize("option", [*SubmitOptions.__annotations__, "efort", "min_calls", "gpu_hours"])
def test_any_odd_value_of_any_option_is_bad_input(producer, jobs, option):
    for value in ODD_VALUES[option == "pool" :]:
        with pytest.raises(pretune.BadInput):
            producer.submit_misses(**{"target": "cpu", option: value})


def test_any_odd_argument_is_bad_input(producer):
    batch = producer.submit([], target="cpu")
    counted = (lambda n: producer.submit({gemm(): n}), lambda n: producer.submit(problem_fields(gemm()) | {"count": n}))
    for call in (pretune.Producer, producer.submit, producer.submit_from, batch.wait, *counted):
        for value in ODD_VALUES:
            with pytest.raises(pretune.BadInput):
                call(value)


def test_a_batch_times_out_gives_results_and_cancels_only_its_own(producer, fleet, jobs):
    queue(fleet, 4, priority="bulk")
    batch = producer.submit(map(gemm, (1, 2, 3, 4)), target="cpu")
    with pytest.raises(TimeoutError, match="4 jobs have not ended"):
        batch.wait(timeout=0.1)
    fleet.plans.publish(first := tuned(gemm(1)))
    jobs.finish("worker", jobs.claim("worker", 60), first.record, 1)
    jobs.fail("worker", jobs.claim("worker", 60).key, Failure("untunable", "no"), 1)
    endings = [(first.record, None), (None, Failure("untunable", "no")), (None, None), (None, None)]
    assert [(result.record, result.failure) for result in batch.results()] == endings
    assert (batch.cancel(), jobs.keys("queued")) == (2, [problem_key(gemm(4))])
    jobs.cancel(jobs.keys("queued"))
    assert [result.failure.reason for result in batch.wait(60).failures()] == ["untunable", "lost", "lost"]


def test_an_outage_is_a_pretune_error(producer, redis_server):
    batch = producer.submit(gemm(), target="cpu")
    redis_server.stop()
    for call in (lambda: producer.submit(gemm(), target="cpu"), lambda: batch.wait(0), batch.results, batch.cancel):
        with pytest.raises(pretune.PretuneError, match="cannot reach Redis"):
            call()


def test_the_manuals_example_runs_on_a_worker_and_loads_no_cuda(fleet, lab):
    lab.worker()
    [example] = blocks("docs/producers.md", "python")
    check = "import sys; assert not {'cuda', 'cudnn', 'cupy', 'nvmath', 'torch', 'pretune.backends'} & set(sys.modules)"
    done = subprocess.run([sys.executable, "-c", f"{example}\n{check}"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert [float(line.removeprefix("cpu ")) > 0 for line in done.stdout.splitlines()] == [True, True]
