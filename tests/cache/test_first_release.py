"""The real first release on today's Redis, snapshots and homes. It must neither harm them nor be upset by them."""

import json

from pretune.cache import misses
from pretune.cache.home import SNAPSHOT_NAME, edit_home, open_home
from pretune.cache.plans import PlanStore
from pretune.cache.signing import Keyring
from pretune.cache.transfer import export_snapshot
from pretune.schema.plan import NumpyPlan, plan_id
from pretune.schema.problem import problem_key
from tests.support.fleet import write_workload
from tests.support.keys import make_keys
from tests.support.records import gemm, pool, tuned

FAST = plan_id(NumpyPlan("fast"))
POOLED = tuned(pool(), attachment=b"code")

COMMANDS = """
import json, sys
from pretune.cli.main import main

for arguments in json.loads(sys.argv[1]):
    sys.argv[1:] = arguments
    try:
        main()
    except SystemExit as end:
        assert not end.code, arguments
"""


def run(release, *commands, **env):
    return release.python("-c", COMMANDS, json.dumps([list(map(str, each)) for each in commands]), **env)


def test_later_ops_and_the_count_of_baselines_survive_it(release, redis_client, redis_url, tmp_path):
    store = PlanStore(redis_client, Keyring(make_keys(tmp_path, "key").private))
    store.publish_many([POOLED, *(tuned(gemm(m), attachment=b"code") for m in (1, 2, 3))])
    store.ban("cpu", problem_key(pool(4)), [FAST])
    misses.note(redis_client, "cpu", {pool(6): 5, gemm(6): 5})
    export_snapshot(store, snapshot := tmp_path / "plans")
    workload = write_workload(tmp_path / "work.jsonl", [gemm(m) for m in (1, 2, 3)])
    assert "3 of 3 tuned" in run(release, ["lookup", workload], PRETUNE_SNAPSHOT=str(snapshot))
    said = run(
        release,
        ["lookup", workload],
        ["export", "-o", tmp_path / "theirs", "--json"],
        ["submit", "--misses", "--target", "cpu"],
        ["ban", "--key", problem_key(gemm(1)), "--plan", FAST],
        ["forget", "--key", problem_key(gemm(2)), "--key", problem_key(pool()), "--yes"],
        PRETUNE_URL=redis_url,
    )
    assert "3 of 3 tuned" in said and '"left_out":{}' in said
    assert [(known.records, known.without_baseline) for known in store.targets()] == [(3, 1)]
    assert sum(record.baseline is None for record in store.records("cpu")) == 1
    run(release, ["import", snapshot, "--replace"], ["forget", "--target", "cpu", "--yes"], PRETUNE_URL=redis_url)
    assert [(known.id, known.records, known.without_baseline) for known in store.targets()] == [("cpu", 1, 0)]
    assert list(map(store.with_attachments, store.records("cpu"))) == [POOLED]
    assert store.barred("cpu", pool(4)) == {FAST: "banned"}
    assert misses.most_called(redis_client, "cpu") == [(pool(6), 5)]


def test_it_can_share_a_home(release, pretune_home, tmp_path):
    with edit_home(pretune_home) as plans:
        plans.publish_many([POOLED, tuned(gemm(1))])
        export_snapshot(plans, pretune_home / SNAPSHOT_NAME)
    workload = write_workload(tmp_path / "work.jsonl", [gemm(1), gemm(2)])
    said = release.pretune("tune", workload, "--device", "cpu", "--effort", "quick")
    assert "1 tuned, 1 already tuned" in said
    with edit_home(pretune_home):
        pass
    with open_home(pretune_home) as plans:
        pooled, ours, theirs = plans.get_many("cpu", [pool(), gemm(1), gemm(2)])
        assert (plans.with_attachments(pooled), ours, theirs.baseline) == (POOLED, tuned(gemm(1)).record, None)
