"""The Compose file as Compose itself reads it, and its services as local processes."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

from pretune.cache import misses
from pretune.cache.connection import connect
from pretune.cache.plans import PlanStore
from tests.support.containers import Container
from tests.support.fleet import get
from tests.support.kubernetes import DEPLOY
from tests.support.programs import need_program
from tests.support.records import gemm
from tests.support.redis_server import eventually


def container(host, config, name):
    service = config["services"][name]
    mounts = {path: {} for path in service["tmpfs"]}
    mounts |= {volume["target"]: {} for volume in service.get("volumes", ()) if volume["type"] == "volume"}
    files = {each["target"]: each["source"] for each in service.get("volumes", ()) if each["type"] == "bind"}
    files |= {each["target"]: config["secrets"][each["source"]]["file"] for each in service["secrets"]}
    for target, source in files.items():
        mounts.setdefault(str(Path(target).parent), {})[Path(target).name] = Path(source).read_text()
    entrypoint = json.loads(re.search(r"^ENTRYPOINT (.*)", (DEPLOY / "Dockerfile").read_text(), re.M)[1])
    command = (service.get("entrypoint") or entrypoint) + service["command"]
    return Container(host, name, command, service.get("environment", {}), mounts)


def test_the_services_tune_a_miss(host, tmp_path):
    need_program("redis-cli")
    copy = tmp_path / "checkout/deploy"
    shutil.copytree(DEPLOY, copy, ignore=shutil.ignore_patterns("secrets", ".env"))
    manual = (DEPLOY.parent / "docs/kubernetes.md").read_text()
    make_passwords = re.search(r"```sh\n(mkdir -m 700 deploy/secrets.*?)\ndocker ", manual, re.S)[1]
    subprocess.run(["sh", "-ec", make_passwords], cwd=copy.parent, check=True)
    command = [need_program("docker-compose"), "-f", copy / "compose.yaml", "--profile=cpu", "config", "--format=json"]
    env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "DOCKER_HOST": "unix://no-daemon"}
    config = json.loads(subprocess.run(command, env=env, check=True, capture_output=True).stdout)
    services = config["services"]
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {"127.0.0.1"}
    assert Path(services["worker"]["build"]["context"], services["worker"]["build"]["dockerfile"]).is_file()

    containers = {name: container(host, config, name) for name in services}

    def healthy(name):
        return containers[name].run(*services[name]["healthcheck"]["test"][1:]).returncode == 0

    for name in ("redis", "cpu-worker"):
        assert not healthy(name)
        containers[name].start()
        eventually(lambda name=name: healthy(name), 120)
    for name in ("follower", "metrics"):
        containers[name].start()
    with connect(f"redis://runtime@127.0.0.1:{host.ports[6379]}?password_file={copy}/secrets/runtime") as runtime:
        misses.note(runtime, "cpu", {gemm(8): 1})
        eventually(lambda: PlanStore(runtime).count("cpu") == 1, 120)
    eventually(lambda: 'pretune_records{target="cpu"} 1.0\n' in get(host.ports[9464], "/metrics")[1], 60)
