"""lookup, export, import, ban and forget, on Redis and on PRETUNE_HOME."""

import json
import time

import pytest
from msgspec.msgpack import encode
from msgspec.structs import replace

from pretune import settings
from pretune.cache import keys, misses, targets
from pretune.cache.library import open_library, open_store
from pretune.cli.lookup import MOST_WRAPPED_ROWS
from pretune.jobs.job import DailyBudget, Failure
from pretune.jobs.pools import join_pool
from pretune.jobs.store import JobStore
from pretune.producer.inbox import take_in
from pretune.schema.plan import CublasLtPlan, CudnnPlan, NumpyPlan, plan_id
from pretune.schema.problem import problem_fields, problem_key
from pretune.schema.record import Tuned
from pretune.schema.target import CPU, TargetInfo
from tests.support.fleet import queue
from tests.support.records import H200, H200_UPGRADED, gemm, tuned

FAST, SLOW = (plan_id(NumpyPlan(name)) for name in ("fast", "slow"))


def lines(*sizes, **extra):
    return "".join(json.dumps(problem_fields(gemm(m)) | extra) + "\n" for m in sizes)


def publish(*results):
    with open_store(settings.load()) as store:
        store.publish_many(results, replace=True)


def stored(target="cpu"):
    with open_library(settings.load()) as library:
        return {record.problem.m: record.best.plan.algorithm for record in library.records(target)}


@pytest.fixture(params=["redis", "home"])
def filled(request, monkeypatch):
    if request.param == "redis":
        monkeypatch.setenv("PRETUNE_URL", request.getfixturevalue("redis_url"))
    publish(tuned(gemm(1), attachment=b"code"), tuned(gemm(2)))


def test_lookup(filled, pretune):
    hit, miss = map(json.loads, pretune("lookup", "-", "--json", input=lines(1, 3)).stdout.splitlines())
    assert hit["problem"] == problem_fields(gemm(1))
    assert (hit["hit"], hit["best_us"], hit["heuristic_us"], hit["plan_id"]) == (True, 10.0, 20.0, FAST)
    assert (miss["hit"], miss["best_us"], miss["heuristic_us"], miss["reason"]) == (False, None, None, "absent")
    table = pretune("lookup", "-", input=lines(1, 3, name="[/b]\x1b[2J")).stdout
    assert all(text in table for text in ("[/b]", "2.00x", FAST, "not tuned", "1 of 2 tuned for cpu"))
    assert "\x1b" not in table


def test_a_long_lookup_has_the_same_rows_as_a_short_one(filled, pretune):
    short, long = (
        pretune("lookup", "-", input=lines(*range(1, count + 1), name="{0} [/b]")).stdout.splitlines()
        for count in (3, MOST_WRAPPED_ROWS + 1)
    )
    assert len(long) == MOST_WRAPPED_ROWS + 3
    assert [row.split() for row in long[:4]] == [row.split() for row in short[:4]]


def test_lookup_in_an_empty_cache_misses(pretune):
    assert json.loads(pretune("lookup", "-", "--json", input=lines(1)).stdout)["hit"] is False


def test_lookup_says_how_a_known_target_differs(pretune):
    publish(tuned(gemm(1), H200))
    assert "cuDNN 9.19.0, not 9.20.0" in pretune("lookup", "-", "--target", H200_UPGRADED, input=lines(1)).stderr


def test_export_then_lookup_and_import(filled, pretune, tmp_path):
    file = tmp_path / "plans"
    written = json.loads(pretune("export", "-o", file, "-", "--json", input=lines(1, 3)).stdout)
    assert (written["records"], written["attachments"], written["left_out"]) == (1, 1, {"absent": 1})
    assert "1 of 2" in pretune("lookup", "-", input=lines(1, 2), PRETUNE_URL="", PRETUNE_SNAPSHOT=file).stdout
    publish(tuned(gemm(1), plans=["later"]))
    assert "Kept 1" in pretune("import", file).stdout
    assert stored()[1] == "later"
    imported = json.loads(pretune("import", file, "--replace", "--json").stdout)
    assert (imported["stored"], imported["digest"], stored()[1]) == (1, written["digest"], "fast")


def test_importing_a_damaged_snapshot_changes_nothing(pretune, tmp_path, redis_url, redis_client):
    publish(*(tuned(gemm(m), attachment=b"code") for m in range(1, 300)))
    pretune("export", "-o", file := tmp_path / "plans")
    file.write_bytes(file.read_bytes().replace(b"code", b"coda"))
    assert "damaged" in pretune("import", file, "--url", redis_url, status=2).stderr
    assert "damaged" in pretune("import", file, PRETUNE_HOME=tmp_path / "new", status=2).stderr
    assert redis_client.dbsize() == 0 and not (tmp_path / "new").exists()


def test_an_export_that_fails_keeps_the_old_file(pretune, tmp_path, redis_server):
    (file := tmp_path / "plans").write_text("old")
    assert "no plans" in pretune("export", "-o", file, status=1).stderr
    redis_server.stop()
    assert "Connection refused" in pretune("export", "-o", file, "--url", redis_server.url, status=1).stderr
    assert file.read_text() == "old"


def test_a_tunableop_file_is_for_one_target(pretune, tmp_path):
    publish(*(tuned(gemm(), target, plans=[CublasLtPlan(66)]) for target in (H200, H200_UPGRADED)))
    export = "export", "-o", tmp_path / "plans.csv", "--format", "tunableop", "--target", H200
    assert "--target once" in pretune(*export, "--target", H200_UPGRADED, status=2).stderr
    pretune(*export)
    assert "Gemm_Cublaslt_id_66_" in (tmp_path / "plans.csv").read_text()


def test_a_ban_holds_through_an_import(filled, pretune, tmp_path):
    pretune("export", "-o", tmp_path / "plans")
    for _ in range(2):
        pretune("ban", "-", "--plan", FAST.upper(), input=lines(1))
    pretune("import", tmp_path / "plans", "--replace")
    assert stored() == {1: "slow", 2: "fast"}
    assert json.loads(pretune("ban", "--plan", SLOW, "--json").stdout)["without_plans"] == 1
    assert stored() == {2: "fast"}


def test_ban_refuses_to_guess(pretune):
    publish(tuned(gemm(1)))
    assert f"{FAST}  NumPy fast" in pretune("ban", "--key", problem_key(gemm(1)), status=2).stderr
    assert "no record" in pretune("ban", "--plan", "0" * 12, status=2).stderr
    assert "12 hex digits" in pretune("ban", "--plan", "fast", status=2).stderr
    assert stored() == {1: "fast"}


def test_forget_asks_first(filled, pretune):
    forget = "forget", "--key", problem_key(gemm(1))
    assert "--yes" in pretune(*forget, status=2).stderr
    assert "Remove 1 record(s) of cpu" in pretune(*forget, input="\n", status=1).stderr
    assert sorted(stored()) == [1, 2]
    pretune(*forget, input="Y\n")
    assert list(stored()) == [2]
    assert "say what to forget" in pretune("forget", "--yes", status=2).stderr
    assert json.loads(pretune("forget", "--target", "cpu", "--yes", "--json").stdout)["removed"] == 1
    with open_library(settings.load()) as library:
        assert library.targets() == []


def test_what_is_forgotten_can_be_submitted_again(pretune, redis_url, redis_client, monkeypatch):
    monkeypatch.setenv("PRETUNE_URL", redis_url)
    publish(tuned(gemm(1)))
    jobs, submit = JobStore(redis_client, "cpu"), ("submit", "-", "--target", "cpu")
    pretune(*submit, input=lines(1, 2))
    jobs.fail("worker", jobs.claim("worker", 60).key, Failure("error", "it broke"), 1.0)
    pretune("forget", "-", "--yes", input=lines(1, 2))
    pretune(*submit, input=lines(1, 2))
    assert (jobs.counts().queued, jobs.counts().failed) == (2, {})
    pretune("forget", "--target", "cpu", "--yes")
    assert jobs.counts().queued == 0


@pytest.fixture
def workload(tmp_path):
    """Nine in ten of its calls are of a problem that `filled` has."""
    (tmp_path / "work.jsonl").write_text(lines(1, count=9) + lines(3))
    return tmp_path / "work.jsonl"


def test_coverage_counts_calls_and_gates_an_export(filled, cli, workload, tmp_path):
    file = tmp_path / "plans"
    assert "covers 90% of the calls" in cli("lookup", workload, "--min-coverage", "0.9").out
    for command in (("lookup", workload, "--json"), ("export", workload, "-o", file)):
        ended = cli(*command, "--min-coverage", "90.1%")
        assert ended.status == 1 and "90% of the workload's calls" in ended.err and not file.exists()
        assert [cli(*command, "--min-coverage", bad).status for bad in ("95", "nan", "-1", "0,9")] == [2] * 4
    assert cli("export", workload, "-o", file, "--min-coverage", ".9").status == 0 and file.exists()
    assert "needs a workload" in cli("export", "-o", file, "--min-coverage", "1").err


def test_coverage_leaves_out_records_that_the_program_would_not_be_served_from(cli, tmp_path):
    good, library, unchecked = (tuned(gemm(m), plans=["matmul", CudnnPlan(1)]).record for m in (1, 2, 3))
    library = replace(library, baseline=replace(library.baseline, source="library"))
    unchecked = replace(unchecked, plans=tuple(replace(ranked, contained=None) for ranked in unchecked.plans))
    publish(*map(Tuned, (good, library, unchecked)))
    for more, share in (({}, "30%"), ({"processes": 1}, "10%")):  # a recording's lines say how many processes ran
        lines = (problem_fields(gemm(m)) | {"count": count} | more for m, count in ((1, 1), (2, 2), (3, 7)))
        (tmp_path / "w").write_text("\n".join(map(json.dumps, lines)))
        assert f"covers {share} of the calls" in cli("lookup", tmp_path / "w").out


def test_every_exported_target_must_be_covered(cli, workload, tmp_path):
    assert cli("lookup", workload, "--min-coverage", "0.1").status == 1
    publish(tuned(gemm(1)), tuned(gemm(3), H200))
    export = "export", workload, "-o", tmp_path / "plans", "--min-coverage", "0.5"
    assert f"10% of the workload's calls have a usable record for {H200}" in cli(*export).err
    assert cli(*export, "--target", "cpu").status == 0


def test_an_empty_export_warns(cli, workload, tmp_path):
    publish(tuned(gemm(2)))
    ended = cli("export", workload, "-o", tmp_path / "plans")
    assert ended.status == 0 and "holds no record" in ended.err
    assert "holds no record" not in cli("export", "-o", tmp_path / "plans").err


def test_a_pool_stands_for_its_target(cli, fleet, workload, tmp_path):
    publish(tuned(gemm(1)), tuned(gemm(2)), tuned(gemm(1), H200))
    join_pool(fleet.queue, "small", "cpu", replace=True)
    assert "tuned for cpu" in cli("lookup", workload, "--pool", "small").out
    assert json.loads(cli("export", "-o", tmp_path / "plans", "--pool", "small", "--json").out)["targets"] == ["cpu"]
    cli("ban", "--plan", FAST, "--pool", "small")
    cli("forget", workload, "--pool", "small", "--yes")
    assert (stored(), stored(H200)) == ({2: "slow"}, {1: "fast"})
    ended = cli("forget", "--pool", "large", "--yes")
    assert ended.status == 2 and "the pools that have one are: small" in ended.err


def test_lookup_shows_what_is_served_and_what_is_held_back(cli, tmp_path):
    record = tuned(gemm(1), plans=["greedy", "modest"]).record
    greedy, modest = record.plans
    held = replace(
        record, plans=(replace(greedy, time_us=5.0, workspace_bytes=300 << 20), replace(modest, time_us=16.0))
    )
    publish(Tuned(held), tuned(gemm(2), time_us=19.9), tuned(gemm(3), baseline=None))
    (path := tmp_path / "work.jsonl").write_text(lines(1, 2, 3))
    first, second, third = map(json.loads, cli("lookup", path, "--json").out.splitlines())
    assert (first["speedup"], first["served_plan_id"], first["best_us"]) == (1.25, plan_id(modest.plan), 5.0)
    assert (first["held_back"]["speedup"], first["held_back"]["option"]) == (4.0, "--workspace-limit 300MiB")
    assert (second["speedup"], second["served_plan_id"], third["baseline"]["source"]) == (1.0, None, "heuristic")
    table = cli("lookup", path).out
    assert all(
        text in table for text in ("1.25x", "the baseline", "4.00x with --workspace-limit 300MiB", "* 1 have no")
    )


def test_forget_by_age(filled, cli):
    record = tuned(gemm(3)).record
    publish(Tuned(replace(record, evidence=replace(record.evidence, tuned_at=int(time.time()) - 86400))))
    publish(tuned(gemm(1), H200))
    dry = json.loads(cli("forget", "--older-than", "2d", "--dry-run", "--json").out)
    assert (dry["removed"], [each["records"] for each in dry["targets"]], len(stored())) == (0, [2, 1], 3)
    assert "nothing to forget" in cli("forget", "--older-than", "5000 weeks").out
    assert cli("forget", "--older-than", "2", "--yes").status == 2
    assert "Removed 2" in cli("forget", "--older-than", "25h", "--target", "cpu", "--yes").out
    assert (list(stored()), list(stored(H200))) == ([3], [1])


def test_forget_stale_targets_spares_those_in_use(cli, fleet, monkeypatch):
    publish(*(tuned(gemm(), target) for target in ("cpu", H200, H200_UPGRADED)))
    targets.register(fleet.cache, TargetInfo(CPU))
    fleet.cache.zadd(keys.WORKERS_SEEN, dict.fromkeys((H200, H200_UPGRADED), time.time() - 8 * 86400))
    misses.note(fleet.cache, H200_UPGRADED, {}, {"hits": 1})
    assert cli("forget", "--stale", "--dry-run").out.startswith(f"Would remove 1 record(s) of {H200}, and the target")
    assert len(fleet.plans.targets()) == 3
    assert f"{H200_UPGRADED} stays" in cli("forget", "--stale", "--yes").err
    assert [known.id for known in fleet.plans.targets()] == ["cpu", H200_UPGRADED]
    monkeypatch.delenv("PRETUNE_URL")
    assert cli("forget", "--stale", "--yes").status == 2


@pytest.mark.parametrize("use", ["submit", "submit what is tuned", "import", "lookup", "export", "inbox"])
def test_any_use_keeps_a_target_from_being_stale_for_7_days(cli, fleet, workload, tmp_path, use):
    publish(tuned(gemm(1), H200))
    cli("export", "-o", tmp_path / "backup")
    fleet.cache.zadd(keys.LAST_USED, {H200: time.time() - 8 * 86400})
    assert "Would remove" in cli("forget", "--stale", "--dry-run").out
    (tmp_path / "tuned").write_text(lines(1))
    commands = {
        "submit what is tuned": ("submit", tmp_path / "tuned", "--target", H200),
        "import": ("import", tmp_path / "backup"),
        "export": ("export", "-o", tmp_path / "plans", "--target", H200),
    }
    if use == "inbox":
        fleet.inbox.push([encode({"problem": json.loads(lines(3)), "target": H200})])
        take_in(fleet)
    else:
        assert cli(*commands.get(use, (use, workload, "--target", H200))).status == 0
    assert cli("forget", "--stale", "--yes").out == "There is nothing to forget\n"


def test_a_target_whose_use_was_never_noted_gets_7_days(cli, fleet):
    publish(tuned(gemm(1), H200))
    assert cli("forget", "--stale", "--yes").out == "There is nothing to forget\n"
    assert fleet.cache.zscore(keys.LAST_USED, H200)


def test_forgetting_a_target_counts_all_that_goes_names_live_workers_and_leaves_no_key(cli, fleet, jobs):
    publish(tuned(gemm(9), attachment=b"code"))
    queue(fleet, 1, 2, 3, 4, budget=DailyBudget(100, 1))
    join_pool(fleet.queue, "small", "cpu", replace=True)
    misses.note(fleet.cache, "cpu", {gemm(5): 1}, {"hits": 1})
    jobs.beat("busy", 60, ready=False, pytorch="2.11.0")
    jobs.fail("busy", jobs.claim("busy", 60).key, Failure("error", "a bug"), 1)
    jobs.claim("busy", 60)
    dry = cli("forget", "--target", "cpu", "--dry-run")
    assert dry.out == "Would remove 1 record(s), 3 job(s), 1 miss(es) of cpu, and the target itself\n"
    assert "live workers" in dry.err and "busy" in dry.err
    fleet.queue.zadd("pretune:jobs:cpu:workers", {"busy": 0})
    row = cli("forget", "--target", "cpu", "--yes", "--json").targets["cpu"]
    assert row == {"target": "cpu", "whole": True, "records": 1, "jobs": 4, "misses": 1, "workers": []}
    assert fleet.cache.keys() == []
