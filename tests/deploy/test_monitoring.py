"""The alert rules and the dashboard, against promtool and the metrics that the product really serves."""

import json
import re
import subprocess

import pytest
import yaml

from pretune.cache import misses
from pretune.cli.metrics import answer
from pretune.jobs.fleet import Fleet
from pretune.producer.submit import Order, submit
from tests.support.kubernetes import CHART, DEPLOY
from tests.support.programs import need_program
from tests.support.records import gemm, tuned

RULES = yaml.safe_load((CHART / "files/alerts.yaml").read_text())["groups"][0]["rules"]
PANELS = json.loads((CHART / "files/dashboard.json").read_text())["panels"]
SCRAPED = 'job="pretune",namespace="tuning",service="pretune-metrics"'

# A value a minute for four hours, in promtool's notation. This fleet is busy and well.
STEADY, RISING, ZERO = "1x240", "0+5x240", "0x240"
HITS, MISSES, TIMEOUTS, FALLBACKS, DAMAGED = (
    f'runtime_events_total,event="{event}"' for event in ("hits", "misses", "timeouts", "fallbacks", "damaged")
)
UNTUNABLE, LOST = (f'job_failures_total,reason="{reason}"' for reason in ("untunable", "lost"))
WELL = {"redis_up": STEADY, "redis_memory_ratio": "0.8x240", "jobs_queued": STEADY, "jobs_running": STEADY}
WELL |= {"workers": STEADY, "workers_unready": ZERO, "jobs_tuned_total": RISING, "version_mismatch": ZERO}
WELL |= {UNTUNABLE: ZERO, LOST: "3x240", HITS: "0+50x240", MISSES: RISING, TIMEOUTS: ZERO, FALLBACKS: ZERO}
IDLE = {"jobs_queued": ZERO, "jobs_running": ZERO, "workers": ZERO, "jobs_tuned_total": STEADY}

# What differs from that, and the one alert that fires at the end.
CASES = [
    ({}, None),
    (IDLE, None),
    (IDLE | {"jobs_queued": "0x225 9x15"}, None),  # a node is being started
    ({"redis_up": "1x237 0x3"}, None),
    ({"jobs_tuned_total": STEADY, UNTUNABLE: RISING}, None),
    ({HITS: ZERO, MISSES: "0+1x240"}, None),
    (dict.fromkeys(WELL, "1x100 stale"), "PretuneMetricsMissing"),
    ({"redis_up": "1x230 0x10"}, "PretuneRedisDown"),
    ({"redis_memory_ratio": "0.9x240"}, "PretuneRedisNearlyFull"),
    (IDLE | {"jobs_queued": STEADY}, "PretuneNoWorkers"),
    (IDLE | {"jobs_running": STEADY}, "PretuneNoWorkers"),
    ({"workers_unready": STEADY}, "PretuneWorkersUnready"),
    ({"jobs_tuned_total": "0+1x200 200x40"}, "PretuneQueueStalled"),
    ({LOST: "0x230 1x10"}, "PretuneJobsFailing"),
    ({"version_mismatch": STEADY}, "PretuneVersionMismatch"),
    ({HITS: "0+1x240"}, "PretuneLowHitRate"),
    ({FALLBACKS: "0x230 1x10"}, "PretunePlansUnusable"),
    ({DAMAGED: "0x230 1x10"}, "PretunePlansUnusable"),
    ({TIMEOUTS: RISING}, "PretuneRuntimeTimeouts"),
]


def promtool_test(folder, groups, tests):
    (folder / "rules.yaml").write_text(yaml.safe_dump({"groups": groups}))
    suite = {"rule_files": ["rules.yaml"], "evaluation_interval": "4m", "tests": tests}
    (folder / "tests.yaml").write_text(yaml.safe_dump(suite))
    for arguments in (("check", "rules", "rules.yaml"), ("test", "rules", "tests.yaml")):
        done = subprocess.run([need_program("promtool"), *arguments], cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


def series(name, values):
    metric, comma, labels = name.partition(",")
    return {"series": f'pretune_{metric}{{{SCRAPED},target="cpu"{comma}{labels}}}', "values": values}


@pytest.mark.slow
@pytest.mark.parametrize("source", ["file", "chart"])
def test_each_fault_fires_its_alert_and_no_other(source, helm, tmp_path):
    groups = [{"name": "pretune", "rules": RULES}]
    if source == "chart":
        values = {"metrics": {"serviceMonitor": {"enabled": True}, "alerts": {"enabled": True}}}
        groups = helm.render(values).one("PrometheusRule")["spec"]["groups"]
    firing = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "4h"}
    tests = [
        {
            "interval": "1m",
            "input_series": [series(*each) for each in (WELL | changes).items()],
            "promql_expr_test": [
                firing | {"exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else []}
            ],
        }
        for changes, alert in CASES
    ]
    promtool_test(tmp_path, groups, tests)


def test_each_alert_is_tried_and_has_its_row_in_the_runbook():
    rows = re.findall(r"^\| `(Pretune\w+)`", (DEPLOY.parent / "docs/runbook.md").read_text(), re.M)
    assert rows == [rule["alert"] for rule in RULES]
    assert {alert for _, alert in CASES if alert} == set(rows)


def test_every_query_finds_data_in_a_real_scrape(redis_url, redis_client, tmp_path):
    with Fleet(redis_url) as fleet:
        assert "\npretune_redis_memory_ratio" not in answer(fleet, "/metrics").body
        redis_client.config_set("maxmemory", "64mb")
        fleet.plans.publish(tuned(gemm(2)))
        submit(fleet, "cpu", [gemm(1)], Order())
        jobs = fleet.jobs("cpu")
        jobs.finish("worker", jobs.claim("worker", 60), tuned(gemm(1)).record, 1)
        misses.note(fleet.cache, "cpu", {}, {"hits": 3, "misses": 1})
        samples = dict(line.split() for line in answer(fleet, "/metrics").body.splitlines() if line[0] != "#")
    used = redis_client.info("memory")["used_memory"]
    assert float(samples["pretune_redis_memory_ratio"]) == pytest.approx(used / (64 << 20), rel=0.5)

    queries = [target["expr"] for panel in PANELS for target in panel["targets"]]
    queries = [query.replace("$target", ".*").replace("$__rate_interval", "5m") for query in queries]
    selectors = {found for rule in RULES for found in re.findall(r"pretune_\w+\{.*?\}", rule["expr"])}
    queries += [re.sub(r'job="pretune",?', "", selector) for selector in selectors]
    test = {
        "interval": "1m",
        "input_series": [{"series": name, "values": f"0+{value}x10"} for name, value in samples.items()],
        "promql_expr_test": [
            {"expr": f"count({query}) > bool 0", "eval_time": "10m", "exp_samples": [{"labels": "{}", "value": 1}]}
            for query in queries
        ],
    }
    promtool_test(tmp_path, [], [test])
