"""The order of jobs, `--dry-run` and `--budget`. The test is in the worker's place unless it runs `tune`."""

import json
import time

import pytest
from msgspec.structs import replace

import pretune
from pretune.cache import misses
from pretune.cache.home import edit_home
from pretune.cli.options import parse_budget
from pretune.jobs.job import Failure, Spec
from pretune.schema.problem import problem_key, workload_line
from pretune.schema.wire import unpack
from tests.support.faults.sitecustomize import HELD
from tests.support.fleet import in_line, queue
from tests.support.ranges import span
from tests.support.records import gemm, tuned
from tests.support.redis_server import eventually

CALLS = {1: 5, 2: 500, 3: 1, 4: 50}  # by m


def took(m, seconds, **more):
    made = tuned(gemm(m), **more)
    return replace(made, record=replace(made.record, evidence=replace(made.record.evidence, seconds=seconds)))


def write(path, calls):
    path.write_bytes(b"".join(workload_line(gemm(m), count) for m, count in calls.items()))
    return path


def lines(text):
    return [json.loads(line) for line in text.splitlines() if line.startswith("{")]


@pytest.fixture
def workload(tmp_path):
    return write(tmp_path / "w.jsonl", CALLS)


@pytest.fixture
def producer(fleet):
    """On a target whose jobs have taken 10 s each."""
    fleet.plans.publish(took(9, 10))
    with pretune.Producer() as producer:
        yield producer


def test_a_budget_is_in_seconds_minutes_or_hours():
    assert list(map(parse_budget, ("90", "1.5s", "2m", "2 min", "0.5H", "0"))) == [90, 1.5, 120, 120, 1800, 0]


@pytest.mark.parametrize("command", ["tune", "submit"])
@pytest.mark.parametrize("text", ["soon", "-1s", "", "nan", "1e400", "5d", "9" * 400])
def test_a_bad_budget_is_refused(cli, command, text):
    ended = cli(command, "demo", "--budget", text)
    assert ended.status == 2 and "--budget: expected a time such as 90s" in ended.err


@pytest.mark.parametrize(
    "arguments",
    [
        "demo --dry-run --wait",
        "--misses --follow --budget 5",
        "--misses --dry-run --gpu-hours 1",
        "--retry-failed --dry-run",
    ],
)
def test_options_that_would_be_ignored_are_refused(fleet, cli, arguments):
    ended = cli("submit", "--target", "cpu", *arguments.split())
    assert ended.status == 2 and "--dry-run" in ended.err


@pytest.mark.parametrize("budget", [-1, float("nan"), "60s"])
def test_a_producers_budget_is_a_number_of_seconds(producer, budget):
    with pytest.raises(pretune.BadInput, match="budget"):
        producer.submit(gemm(), target="cpu", budget=budget)


def test_jobs_go_best_first_and_results_stay_in_the_order_given(producer, jobs, workload):
    counted = {gemm(m): calls for m, calls in CALLS.items()}
    for form in (workload, counted, [json.loads(line) for line in workload.read_text().splitlines()]):
        batch = producer.submit(form, target="cpu")
        assert in_line(jobs) == [each.problem.m for each in batch.estimates()] == [2, 4, 1, 3]
        assert [result.problem.m for result in batch.results()] == [1, 2, 3, 4]
        batch.cancel()


def test_a_dry_run_lists_the_jobs_and_writes_nothing(producer, fleet, jobs, cli, workload):
    fleet.plans.publish(took(3, 10))
    queue(fleet, 1)
    jobs.fail("worker", jobs.claim("worker", 60).key, Failure("untunable", "no"), 1)
    misses.note(fleet.cache, "cpu", {gemm(3): 1, gemm(7): 1})
    before = {key: fleet.cache.dump(key) for key in fleet.cache.keys()}  # noqa: SIM118 - not a dict

    arguments = "submit", workload, "--target", "cpu", "--dry-run"
    shown = cli(*arguments).out
    assert 0 < shown.index("m=2") < shown.index("m=4") and "m=3" not in shown
    assert shown.endswith(
        "cpu: 2 jobs, about 20 s of GPU time; 1 already tuned, 1 failed before (see --retry-failed)\n"
    )
    row = cli(*arguments, "--json", "--retry-failed", "--budget", "25s").targets["cpu"]
    assert [(job["problem"]["m"], job["state"]) for job in row["jobs"]] == [(2, "planned"), (4, "planned"), (1, "left")]
    assert (row["queued"], round(row["estimated_seconds"]), round(row["left_seconds"])) == (0, 20, 10)
    assert "1 job, about 10 s" in cli("submit", "--misses", "--target", "cpu", "--dry-run").out
    batch = producer.submit(workload, target="cpu", dry_run=True, budget=15).wait(0)
    assert ([each.left for each in batch.estimates()], batch.cancel()) == ([False, True], 0)
    assert {key: fleet.cache.dump(key) for key in fleet.cache.keys()} == before  # noqa: SIM118


def test_a_budget_queues_what_fits_says_what_is_left_and_is_not_spent_twice(producer, jobs, cli, workload):
    assert cli("submit", workload, "--target", "cpu", "--budget", "25s").out.splitlines() == [
        "cpu: 2 queued, 2 over the budget",
        "cpu: 2 jobs, about 20 s of GPU time",
        "cpu: the budget leaves 2 jobs, about 20 s of GPU time, with 1% of the likely saving",
    ]
    assert cli("submit", workload, "--target", "cpu", "--budget", "25s", "--json").targets["cpu"]["over_budget"] == 2
    assert in_line(jobs) == [2, 4]
    assert "the shortest takes about 10 s" in cli("submit", workload, "--target", "cpu", "--budget", "1s").out


def test_a_job_too_long_for_the_budget_gives_way_to_shorter_ones(producer, jobs):
    producer.submit({pretune.Gemm(dtype="f32", m=8192, n=8192, k=8192): 10**6, gemm(1): 1}, target="cpu", budget=11)
    assert in_line(jobs) == [1]


def test_time_that_is_left_when_the_jobs_end_goes_to_the_next_best(producer, fleet, jobs, workload):
    worked = []

    def work():
        if queued := in_line(jobs):
            worked.append(queued[0])
            fleet.plans.publish(made := took(queued[0], 0.01))
            jobs.finish("worker", jobs.claim("worker", 60), made.record, 0.01)

    batch = producer.submit(workload, target="cpu", budget=15)
    assert in_line(jobs) == [2]
    assert all(result.record for result in batch.wait(60, work).results()) and worked == [2, 4, 1, 3]


def test_once_the_time_is_spent_its_waiting_jobs_are_taken_back_and_others_stay(fleet, jobs, workload):
    fleet.plans.publish(took(9, 0.01))
    queue(fleet, 3, priority="bulk")
    with pretune.Producer() as producer:
        batch = producer.submit(workload, target="cpu", budget=0.2)
        claim = jobs.claim("worker", 60)

        def finish_late():
            if batch.progresses[0].out_of_time and in_line(jobs) == [3]:
                fleet.plans.publish(made := took(2, 1))
                jobs.finish("worker", claim, made.record, 1)

        assert [result.problem.m for result in batch.wait(60, finish_late).results() if result.record] == [2]
        assert [each.problem.m for each in batch.estimates() if each.left] == [4, 1, 3]
        assert (batch.failures(), in_line(jobs)) == ([], [3])


def test_tune_stops_a_running_search_on_time_and_leaves_no_job(fleet, jobs, lab, tmp_path):
    lab.switch("hold")
    workload = write(tmp_path / "w", {1: 1, HELD: 100, 2: 10_000})
    command = lab.run("tune", workload, "--device", "cpu", "--effort", "quick", "--budget", "3s", "--json")
    assert command.returncode == 0 and [row["state"] for row in lines(command.output)] == ["left", "left", "tuned"]
    assert "cpu: 3 jobs, about " in command.output and "cpu: the budget leaves 2 jobs" in command.output
    assert [m for m, _ in lab.searches()] == [2, HELD]
    assert jobs.states([problem_key(gemm(m)) for m in (1, HELD)]) == [None, None]


def test_under_a_budget_ranges_go_last(producer, jobs):
    producer.submit({span(gemm(), 10, 20): 10**6, gemm(1): 1}, target="cpu", budget=1000)
    assert [spec.problem for spec in jobs.specs(jobs.keys("queued")[::-1])] == [gemm(1), span(gemm(), 10, 20)]


def test_a_first_search_may_outlast_the_budget_so_that_every_run_stores_something(fleet, jobs, lab, tmp_path):
    lab.switch("hold")
    workload = write(tmp_path / "w", {HELD: 100, 1: 1})
    command = lab.start("tune", workload, "--device", "cpu", "--effort", "quick", "--budget", "1s", "--json")
    eventually(lambda: lab.searches(HELD), 120)
    time.sleep(1.2)
    lab.switch("hold", on=False)
    assert command.wait(120) == 0 and [row["state"] for row in lines(command.output)] == ["tuned", "left"]


def test_a_slow_failure_does_not_use_up_a_run(fleet, jobs, workload):
    fleet.plans.publish(took(9, 0.01))

    def work():
        if (claim := jobs.claim("worker", 60)) and claim.key != problem_key(gemm(2)):
            fleet.plans.publish(made := took(unpack(claim.spec, Spec, "job").problem.m, 0.01))
            jobs.finish("worker", claim, made.record, 0.01)
        elif claim and not in_line(jobs):
            jobs.fail("worker", claim.key, Failure("untunable", "no"), 1)

    with pretune.Producer() as producer:
        results = producer.submit(workload, target="cpu", budget=0.2).wait(60, work).results()
    assert results[1].failure and results[3].record


def test_tune_estimates_from_the_homes_records_and_a_dry_run_leaves_it_alone(lab, cli, workload, pretune_home):
    with edit_home(pretune_home) as plans:
        plans.publish(took(3, 100))
    before = {path: path.read_bytes() for path in pretune_home.iterdir()}
    rows = lines(cli("tune", workload, "--device", "cpu", "--dry-run", "--json").out)
    assert [(row["problem"]["m"], round(row["estimated_seconds"])) for row in rows] == [(2, 100), (4, 100), (1, 100)]
    assert {path: path.read_bytes() for path in pretune_home.iterdir()} == before
    command = lab.run("tune", workload, "--device", "cpu", "--budget", "1m")
    assert command.returncode == 0 and "0 tuned, 1 already tuned, 0 failed, 3 left by the budget" in command.output


def test_the_benchmark_replays_a_snapshot_with_its_recorded_times(cli, python, tmp_path, pretune_home):
    with edit_home(pretune_home) as plans:
        for m in CALLS:
            plans.publish(took(m, 0.2))
    cli("export", "-o", snapshot := tmp_path / "full")
    command = "-m", "benchmarks.budget", "replay", snapshot, write(tmp_path / "w", CALLS), "--share", "0.3"
    [row] = lines(python(*command, BENCHMARK_RESULTS=tmp_path).stdout)
    assert row["share_of_saving"] == {"budget": 0.899, "as_listed": 0.009, "hindsight": 0.899}  # 500 and 5 of 556
