"""The rendered commands and probes, as local processes round a real Redis."""

import json
import os
import signal
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import quote, urlsplit

import pytest
from redis.exceptions import AuthenticationError, NoPermissionError

from pretune.cache import misses
from pretune.cache.connection import connect
from pretune.cache.plans import PlanStore
from pretune.schema.problem import problem_fields
from tests.support.containers import Pod, secret, secret_data, start, start_redis
from tests.support.fleet import descendants, get
from tests.support.kubernetes import CHART
from tests.support.programs import need_program
from tests.support.records import gemm
from tests.support.redis_server import RedisServer, eventually
from tests.support.redis_tls import make_certificates

HELD = 103  # the search of a GEMM with this m lasts while the switch `hold` is on


def job(*sizes, **more):
    lines = "".join(json.dumps(problem_fields(gemm(m))) + "\r\n" for m in sizes)
    return {"files": {"shapes.jsonl": "\ufeff" + lines}, "args": ["--effort", "quick"], **more}


def result_of(submit):
    """A Job's last line. Plain notes come before it if the Job starts before its worker, or waits long."""
    [target] = json.loads(submit.output.splitlines()[-1])["targets"]
    return target


def log_in(host, role, password):
    return connect(f"redis://{role}:{password}@127.0.0.1:{host.ports[6379]}")


def kill_redis(host, objects, process):
    """Once it has written its log: it holds the last second or two back while the disk is busy."""
    with log_in(host, "admin", secret_data(objects, "pretune-redis")["admin"].decode()) as admin:
        eventually(lambda: not admin.info("persistence")["aof_buffer_length"])
    process.kill()
    process.wait()


def test_an_installed_fleet_starts_from_nothing_and_outlives_an_upgrade(cluster, host):
    """The test takes KEDA's part: it reads the scaler's URL, and starts a worker when there is demand."""

    def deploy(image):
        pool = {"device": "cpu", "image": image, "autoscaling": {"enabled": True}}
        values = {"pools": {"small": pool}, "jobs": {"first": job(8, HELD)}, "follower": {"effort": "quick"}}
        cluster.helm.run("upgrade", "--install", "pretune", CHART, "--namespace=tuning", values=values)
        return cluster.objects("tuning")

    def scaler(key=None):
        trigger = objects.one("ScaledObject")["spec"]["triggers"][0]["metadata"]
        url = urlsplit(trigger["url"])
        assert url.hostname == objects.one("Service", "metrics")["metadata"]["name"] + ".tuning.svc"
        return json.loads(get(host.ports[url.port], url.path)[1])[key or trigger["valueLocation"]]

    cluster.restricted_namespace("tuning")
    objects = deploy("trainer:one")
    metrics, metrics_process = start(host, objects, "metrics", "startup")
    waiting = Pod(host, objects, "Job", "first", "initContainers").start()
    eventually(lambda: "cannot reach Redis" in waiting.output, 60)
    assert waiting.poll() is None and metrics.passes("liveness")
    redis = start_redis(host, objects)
    assert waiting.wait(60) == 0

    (host.faults / "hold").touch()
    submit = Pod(host, objects, "Job", "first").start()
    follower = Pod(host, objects, "Deployment", "follower").start()
    assert scaler() == 1
    worker, worker_process = start(host, objects, "worker", "readiness")
    assert worker.passes("startup") and worker.passes("liveness")
    eventually(lambda: f"start {HELD}" in "".join(each.read_text() for each in host.faults.glob("searches")), 120)
    assert (scaler("queued"), scaler("running"), scaler()) == (0, 1, 1)

    passwords = secret_data(objects, "pretune-redis")
    for process in (redis, submit, follower, metrics_process, worker_process):
        for pid in (process.pid, *descendants(process.pid)):
            shown = Path(f"/proc/{pid}/cmdline").read_bytes() + process.log.read_bytes()
            assert not any(password in shown for password in passwords.values())

    worker_process.terminate()
    grace_s = objects.pods()["pretune-worker-small"]["spec"]["terminationGracePeriodSeconds"]
    assert worker_process.wait(grace_s) == 0
    assert (scaler("queued"), scaler("running")) == (1, 0)
    (host.faults / "hold").unlink()
    worker, worker_process = start(host, objects, "worker", "readiness")
    assert submit.wait(120) == 0, submit.output
    assert scaler() == 0

    # After the upgrade a Redis that was killed has its plans and its passwords, and the new image has no target yet.
    kill_redis(host, objects, redis)
    eventually(lambda: not worker.passes("readiness") and "trying again" in follower.output, 60)
    assert worker.passes("liveness")
    objects = deploy("trainer:two")
    start_redis(host, objects)
    eventually(lambda: worker.passes("readiness"), 60)
    assert scaler() == 1

    given = {name: value.decode() for name, value in secret_data(objects, "pretune-runtime").items()}
    with connect(f"{metrics.localize(given['PRETUNE_URL'])}?password={given['PRETUNE_PASSWORD']}") as runtime:
        baselines = [record.baseline.source for record in PlanStore(runtime).records("cpu")]
        assert baselines == ["pytorch" if find_spec("torch") else "library"] * 2
        misses.note(runtime, "cpu", {gemm(9): 5})
        eventually(lambda: PlanStore(runtime).count("cpu") == 3, 120)
        with pytest.raises(NoPermissionError):
            runtime.hset("pretune:plans:cpu", "key", "plan")
    assert 'pretune_records{target="cpu"} 3.0\n' in get(host.ports[9464], "/metrics")[1]
    assert metrics.run("pretune", "status").returncode == 0
    assert result_of(submit)["tuned"] == 2
    for process in (follower, metrics_process, worker_process):
        assert [json.loads(line) for line in process.output.splitlines()]


def test_the_probes_notice_a_stuck_worker(helm, host):
    objects = helm.render({"worker": {"device": "cpu", "leaseSeconds": 4}})
    start_redis(host, objects)
    worker, process = start(host, objects, "worker", "readiness")
    child = descendants(process.pid)[0]
    os.kill(child, signal.SIGSTOP)
    eventually(lambda: not worker.passes("liveness"), 60)
    assert not worker.passes("readiness")
    os.kill(child, signal.SIGCONT)
    eventually(lambda: worker.passes("liveness") and worker.passes("readiness"), 120)


def test_redis_takes_given_passwords_and_settings(helm, host):
    objects = helm.render({"redis": {"passwordSecret": "mine", "maxmemory": "64mb", "config": ["hz 20"]}})
    assert not objects.all("Secret")
    objects.append(secret("mine", {"admin": 'a\'b "c" $d \\e&', "fleet": "typed\r\n", "runtime": "echoed\n"}))
    start_redis(host, objects)
    with log_in(host, "admin", quote('a\'b "c" $d \\e&')) as admin, log_in(host, "runtime", "echoed") as runtime:
        wanted = {"appendonly": "yes", "maxmemory-policy": "noeviction", "maxmemory": str(64 << 20), "hz": "20"}
        assert admin.config_get(*wanted) == wanted
        assert runtime.ping()
    assert Pod(host, objects, "Deployment", "metrics").run("pretune", "status").returncode == 0
    with log_in(host, "", "") as nobody, pytest.raises(AuthenticationError):
        nobody.ping()


def test_queued_jobs_outlive_a_killed_redis(helm, host):
    """Redis 7.0 replays a script's writes with the rights of the user `default`, even when that user is off."""
    objects = helm.render({})
    redis = start_redis(host, objects)
    pod = Pod(host, objects, "Deployment", "metrics")
    assert pod.run("pretune", "submit", "demo", "--target", "cpu").returncode == 0
    before = json.loads(pod.run("pretune", "status", "--json").output)["targets"][0]["queued"]
    kill_redis(host, objects, redis)
    start_redis(host, objects)
    assert json.loads(pod.run("pretune", "status", "--json").output)["targets"][0]["queued"] == before > 0


def test_the_producers_secret_lets_a_pod_push_a_message_and_write_no_plan(helm, host):
    objects = helm.render({})
    start_redis(host, objects)
    given = secret_data(objects, "pretune-producer")
    assert given["PRETUNE_URL"].startswith(b"redis://producer@pretune-redis.")
    with log_in(host, "producer", given["PRETUNE_PASSWORD"].decode()) as producer:
        assert producer.rpush("pretune:inbox", b"any") == 1
        with pytest.raises(NoPermissionError):
            producer.hset("pretune:plans:cpu", "key", "value")


def test_redis_does_not_start_without_a_password(helm, host):
    objects = helm.render({"redis": {"passwordSecret": "mine"}})
    objects.append(secret("mine", {"admin": "one", "fleet": "two"}))
    redis = Pod(host, objects, "StatefulSet", "redis").start()
    assert redis.wait(30) == 1 and "role runtime is missing" in redis.output


def test_a_cron_job_reaches_an_external_redis_over_tls(helm, host, tmp_path):
    need_program("openssl")
    certificates = make_certificates(tmp_path / "certificates")
    values = {
        "worker": {"device": "cpu"},
        "redis": {"external": {"secret": "mine", "tlsSecret": "authority"}},
        "jobs": {"nightly": job(8, schedule="@daily"), "wrong": {"args": ["$$(HOME) b.csv"]}},
    }
    objects = helm.render(values)
    assert not objects.all("StatefulSet") and not objects.all("Secret")
    with RedisServer(tmp_path / "external", *certificates.config(), "requirepass p%40ss", tls=True) as server:
        objects.append(secret("mine", {"url": server.url + "\n", "password": "p%40ss"}))
        objects.append(secret("authority", {"ca.crt": certificates.ca.read_text()}))
        _, worker = start(host, objects, "worker", "readiness")
        submit = Pod(host, objects, "CronJob", "nightly").start()
        assert submit.wait(120) == 0, submit.output
        assert result_of(submit)["tuned"] == 1
        worker.terminate()
        worker.wait(30)

    wrong = Pod(host, objects, "Job", "wrong").start()
    [final] = [rule for rule in objects.one("Job")["spec"]["podFailurePolicy"]["rules"] if rule["action"] == "FailJob"]
    assert wrong.wait(60) in final["onExitCodes"]["values"] and "$$(HOME) b.csv" in wrong.output


def test_a_job_with_its_own_gpu_tunes_with_no_worker_and_ends(helm, host):
    values = {"worker": {"replicas": 0}, "jobs": {"once": job(8, ownGpu=True)}}
    pod = helm.render(values).one("Job")["spec"]["template"]["spec"]
    [tuning], [waiting] = pod["containers"], pod["initContainers"]
    assert tuning["resources"]["limits"]["nvidia.com/gpu"] == 1 and "nvidia.com/gpu" not in str(waiting["resources"])
    objects = helm.render(values | {"worker": {"replicas": 0, "device": "cpu"}})
    start_redis(host, objects)
    once = Pod(host, objects, "Job", "once").start()
    assert once.wait(120) == 0, once.output
    status = Pod(host, objects, "Deployment", "metrics").run("pretune", "status", "--json")
    assert json.loads(status.output)["targets"][0]["tuned"] == 1
