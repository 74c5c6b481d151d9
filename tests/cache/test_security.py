"""Passwords, TLS, Sentinel and the ACL roles, each on real servers and through every kind of client."""

import json
import re
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import redis

from pretune import settings
from pretune.cache import keys, misses
from pretune.cache.connection import connect
from pretune.cache.plans import PlanStore
from pretune.jobs.app import make_app, wake
from pretune.jobs.store import JobStore
from pretune.runtime.source import PlanSource
from pretune.schema.errors import CacheWarning
from pretune.schema.problem import problem_fields
from pretune.schema.record import Record
from pretune.schema.target import CPU
from tests.support.programs import need_program
from tests.support.records import gemm, tuned
from tests.support.redis_server import RedisServer, eventually
from tests.support.redis_tls import make_certificates

ROOT = Path(__file__).parents[2]
MARK = "hunter2"  # is part of every password, however that is encoded
PASSWORD = f"{MARK}@/;+%41#"


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setenv("PRETUNE_TIMEOUT_MS", "20000")


@pytest.fixture
def serve(tmp_path_factory):
    with ExitStack() as stack:
        yield lambda *config, **kind: stack.enter_context(RedisServer(tmp_path_factory.mktemp("r"), *config, **kind))


@pytest.fixture
def certificates(tmp_path):
    need_program("openssl")
    return make_certificates(tmp_path / "tls")


def fetch(problem, url=None):
    return PlanSource(settings.load(url), CPU).fetch([problem])[0]


def command_lines(pid):
    """Those of a process and all its descendants."""
    children = " ".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")).split()
    return [Path(f"/proc/{pid}/cmdline").read_text(), *(line for child in children for line in command_lines(child))]


@contextmanager
def worker(tmp_path):
    with (tmp_path / "worker.log").open("w+") as log:
        command = [sys.executable, "-m", "pretune", "worker", "--device", "cpu"]
        process = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log)
        try:
            yield
            lines = command_lines(process.pid)
            assert len(lines) > 1 and MARK not in " ".join(lines)
        finally:
            process.terminate()
            process.wait()
            log.seek(0)
            print(text := log.read())
    assert MARK not in text


def tune_through_the_fleet(pretune, problem):
    arguments = "submit", "-", "--wait", "--wait-for-target", 60, "--effort", "quick"
    done = pretune(*arguments, input=json.dumps(problem_fields(problem)))
    assert MARK not in done.stdout + done.stderr
    assert isinstance(eventually(lambda: fetch(problem)), Record)


def assert_celery_works():
    """Workers also wake themselves, so a tuned job alone does not show that Celery's own connections were made."""
    url = settings.load().url
    with make_app(url) as app, connect(url) as client:
        assert wake(app, "cpu")
        eventually(lambda: any(each["cmd"] == "brpop" for each in client.client_list()))


def test_a_password_from_a_file_on_a_unix_socket(serve, tmp_path, monkeypatch, pretune):
    (tmp_path / "password").write_text(PASSWORD + "\n")
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        serve(f'requirepass "{PASSWORD}"', f'unixsocket "{short}/a b.sock"')
        monkeypatch.setenv("PRETUNE_URL", f"unix://{short}/a b.sock?db=2")
        monkeypatch.setenv("PRETUNE_PASSWORD_FILE", str(tmp_path / "password"))
        with worker(tmp_path):
            tune_through_the_fleet(pretune, gemm())
            assert_celery_works()


def test_a_password_and_mutual_tls(serve, certificates, tmp_path, monkeypatch, pretune):
    server = serve(f'requirepass "{PASSWORD}"', *certificates.config(client_certificates=True), tls=True)
    monkeypatch.setenv("PRETUNE_URL", f"{server.url}/1?ssl_certfile={certificates.cert}&ssl_keyfile={certificates.key}")
    monkeypatch.setenv("PRETUNE_PASSWORD", PASSWORD)
    monkeypatch.setenv("PRETUNE_CA_FILE", str(certificates.ca))
    with worker(tmp_path):
        tune_through_the_fleet(pretune, gemm())
        assert_celery_works()


def assert_every_client_is_refused(url, words, pretune, caplog):
    with pytest.warns(CacheWarning, match=words) as caught:
        miss = fetch(gemm(), url)
    with make_app(settings.load(url).url) as app, caplog.at_level("DEBUG"):
        assert not wake(app, "cpu")
    said = [pretune(*command, PRETUNE_URL=url, status=1).stderr for command in (["status"], ["lookup", "demo"])]
    assert miss.reason == "unreachable" and all(re.search(words, text) for text in (*said, caplog.text))
    assert MARK not in f"{miss} {caught[0].message} {said} {caplog.text}"


@pytest.mark.parametrize("login", ["", f":wrong-{MARK}@"])
def test_a_missing_or_wrong_password(serve, pretune, caplog, login):
    url = serve(f'requirepass "{PASSWORD}"').url.replace("//", f"//{login}")
    assert_every_client_is_refused(url, "password|Authentication required", pretune, caplog)


@pytest.mark.parametrize("fault", ["unknown authority", "another host's name"])
def test_a_bad_certificate(serve, certificates, tmp_path, monkeypatch, pretune, caplog, fault):
    if fault == "another host's name":
        certificates = make_certificates(tmp_path / "other", "DNS:elsewhere.invalid")
        monkeypatch.setenv("PRETUNE_CA_FILE", str(certificates.ca))
    url = serve(*certificates.config(), tls=True).url
    assert_every_client_is_refused(url, "CERTIFICATE_VERIFY_FAILED", pretune, caplog)


def test_a_named_authority_replaces_the_systems(serve, certificates, tmp_path, monkeypatch):
    url = serve(*certificates.config(), tls=True).url
    monkeypatch.setenv("SSL_CERT_FILE", str(certificates.ca))
    monkeypatch.setenv("PRETUNE_CA_FILE", str(make_certificates(tmp_path / "other").ca))
    with pytest.warns(CacheWarning, match="CERTIFICATE_VERIFY_FAILED"):
        assert fetch(gemm(), url).reason == "unreachable"
    (tmp_path / "ca").write_bytes(make_certificates(tmp_path / "third").ca.read_bytes())
    with connect(f"{url}?ssl_ca_certs={tmp_path}/ca") as client:
        with pytest.raises(redis.ConnectionError, match="CERTIFICATE_VERIFY_FAILED"):
            client.ping()
        (tmp_path / "ca").write_bytes(certificates.ca.read_bytes())
        assert client.ping()  # a renewed file needs no restart


def test_tls_without_a_password_connects_every_time(serve, certificates):
    url = serve(*certificates.config(), tls=True).url
    for _ in range(40):
        with connect(f"{url}?ssl_ca_certs={certificates.ca}") as client:
            assert client.ping()


def test_a_silent_sentinel_delays_nobody(serve, monkeypatch):
    monkeypatch.setattr("pretune.cache.exchange.BACKGROUND_TIMEOUT_S", 600)
    master = serve()
    silent, other = (serve(f"sentinel monitor main 127.0.0.1 {master.port} 2", sentinel=True) for _ in range(2))
    with silent.paused():
        assert fetch(gemm(), f"sentinel://127.0.0.1:{silent.port},127.0.0.1:{other.port}/main").reason == "absent"


@pytest.mark.filterwarnings("ignore::pretune.CacheWarning")
@pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])
def test_sentinel_through_a_failover(serve, certificates, tmp_path, monkeypatch, pretune, tls):
    secure = certificates.config() if tls else ()
    common = *secure, f'requirepass "{PASSWORD}"', f'masterauth "{PASSWORD}"', "repl-diskless-sync-delay 0"
    master = serve(*common, tls=tls)
    replica = serve(*common, f"replicaof 127.0.0.1 {master.port}", tls=tls)
    monkeypatch.setenv("PRETUNE_PASSWORD", PASSWORD)
    monkeypatch.setenv("PRETUNE_SENTINEL_PASSWORD", f"{MARK}-sentinel")
    monkeypatch.setenv("PRETUNE_CA_FILE", str(certificates.ca))
    with connect(settings.load(replica.url).url) as client:
        eventually(lambda: client.info("replication")["master_link_status"] == "up")
    watching = f"sentinel monitor main 127.0.0.1 {master.port} 1", f'sentinel auth-pass main "{PASSWORD}"'
    timing = "sentinel down-after-milliseconds main 1500", "sentinel failover-timeout main 3000"
    sentinel = serve(*secure, f"requirepass {MARK}-sentinel", *watching, *timing, tls=tls, sentinel=True)
    gone = serve()
    gone.stop()
    monkeypatch.setenv("PRETUNE_URL", f"sentinel{'s' * tls}://127.0.0.1:{gone.port},127.0.0.1:{sentinel.port}/main/1")
    with worker(tmp_path):
        tune_through_the_fleet(pretune, gemm(8))
        assert_celery_works()
        eventually(lambda: isinstance(fetch(gemm(8), f"{replica.url}/1"), Record))
        master.kill()
        eventually(lambda: "+switch-master" in (sentinel.folder / "redis.log").read_text(), 60)
        eventually(lambda: isinstance(fetch(gemm(8)), Record))
        tune_through_the_fleet(pretune, gemm(9))
        assert_celery_works()


@pytest.fixture
def roles(serve, tmp_path):
    """The URL of each shipped role, with its password added as docs/security.md says."""
    shipped = (ROOT / "deploy/redis/users.acl").read_text()
    (tmp_path / "users.acl").write_text(re.sub(r"(?m)^user (\w+) on .*", rf"\g<0> >{MARK}-\1", shipped))
    url = serve(f'aclfile "{tmp_path}/users.acl"').url
    return {role: url.replace("//", f"//{role}:{MARK}-{role}@") for role in ("admin", "fleet", "runtime", "default")}


def test_as_shipped_no_role_can_log_in(serve):
    url = serve(f'aclfile "{ROOT}/deploy/redis/users.acl"').url
    for login in ("", "admin:x@", "fleet:x@", "runtime:x@"):
        with connect(url.replace("//", f"//{login}")) as client, pytest.raises(redis.AuthenticationError):
            client.ping()


def test_the_roles_close_the_loop_from_a_miss_to_a_plan(roles, tmp_path, monkeypatch, pretune):
    plans = PlanSource(settings.load(roles["runtime"]), CPU)
    assert plans.fetch([gemm()])[0].reason == "absent"
    plans.note_miss(gemm(), 3)
    plans.count("fallbacks")
    plans.flush()
    monkeypatch.setenv("PRETUNE_URL", roles["fleet"])
    with worker(tmp_path), connect(roles["admin"]) as admin:
        assert misses.event_counts(admin, "cpu") == {"fallbacks": 1}
        pretune("submit", "--misses", "--wait", "--wait-for-target", 60, "--effort", "quick")
        assert isinstance(plans.fetch([gemm()])[0], Record)
        eventually(lambda: any(each["cmd"] == "brpop" for each in admin.client_list()))
        pretune("status")
        pretune("export", "-o", tmp_path / "plans", PRETUNE_URL=roles["runtime"])
        pretune("forget", "--target", "cpu", "--yes")
        pretune("import", tmp_path / "plans")
        assert admin.acl_log() == []


def test_a_runtime_can_write_no_plan_and_no_job(roles):
    with connect(roles["fleet"]) as fleet, connect(roles["runtime"]) as runtime:
        PlanStore(fleet).publish(result := tuned(gemm(), attachment=b"code"))
        before = {key: fleet.dump(key) for key in fleet.scan_iter()}
        assert fetch(gemm(), roles["runtime"]) == result.record
        assert PlanSource(settings.load(roles["runtime"]), CPU).attachment(result.record.best.attachment) == b"code"
        noted = keys.misses("cpu")
        refused = [("EVAL", "return 1", 0), ("FCALL", "any", 0), ("FLUSHALL",), ("PUBLISH", "pretune:any", "x")]
        refused += [("SET", noted, "another type"), ("RENAME", noted, keys.plans("cpu")), ("ACL", "LIST")]
        for key in (*before, keys.bans("cpu"), keys.WORKERS_SEEN, "pretune:jobs:cpu:queued", "pretune:celery:wake:cpu"):
            refused += [("SET", key, 1), ("HSET", key, 1, 1), ("LPUSH", key, 1), ("DEL", key), ("EXPIRE", key, 0)]
            refused += [("ZADD", key, 1, 1), ("ZINCRBY", key, 1, 1), ("ZREMRANGEBYRANK", key, 0, -1)]
        for command in refused:
            with pytest.raises(redis.exceptions.NoPermissionError):
                runtime.execute_command(*command)
        with pytest.raises(redis.exceptions.NoPermissionError):
            PlanStore(runtime).publish(tuned(gemm(9)))
        with pytest.raises(redis.exceptions.NoPermissionError):
            JobStore(runtime, "cpu").cancel(["any"])
        assert {key: fleet.dump(key) for key in fleet.scan_iter()} == before
