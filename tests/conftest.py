"""What every test gets: a scratch PRETUNE_HOME, no other pretune setting, and a real Redis on request."""

import json
import os
import signal
import subprocess
import sys
from typing import NamedTuple

import pytest

from pretune.cache.plans import PlanStore
from pretune.cli.main import main
from pretune.jobs.fleet import Fleet
from tests.support.fleet import Lab
from tests.support.manual import ROOT
from tests.support.quick import quick_subset
from tests.support.redis_server import RedisServer


@pytest.fixture(autouse=True)
def pretune_home(tmp_path_factory, monkeypatch):
    for name in [name for name in os.environ if name.startswith("PRETUNE_")]:
        monkeypatch.delenv(name)
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("PRETUNE_HOME", str(home))
    monkeypatch.setenv("PRETUNE_BASELINE", "library")  # or every device process would import PyTorch
    yield home
    # An outage is paid for, and warned of, once a process.
    if source := sys.modules.get("pretune.runtime.source"):
        source.reset()


@pytest.fixture
def redis_server(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
def redis_url(redis_server):
    return redis_server.url


@pytest.fixture
def redis_client(redis_server):
    with redis_server.client() as client:
        yield client


@pytest.fixture
def lab(tmp_path):
    lab = Lab(tmp_path)
    yield lab
    lab.close()
    for command in lab.commands:
        print(f"--- {' '.join(command.args[2:])}\n{command.output}")


def pytest_configure():
    """A shell starts background jobs with SIGINT ignored, and the commands that tests interrupt would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="a subset from every folder; see tests/support/quick.py")


def pytest_collection_modifyitems(config, items):
    """Skip the tests marked gpu, visibly, where there is none. A child looks, so that this process can still fork."""
    if config.getoption("quick"):
        chosen = quick_subset(items)
        config.hook.pytest_deselected(items=list(set(items).difference(chosen)))
        items[:] = chosen
    marked = [item for item in items if item.get_closest_marker("gpu")]
    if marked:
        probe = "from pretune.backends.devices import list_gpus; list_gpus()"
        looked = subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True, cwd=ROOT, check=False)
        for item in marked if looked.returncode else ():
            item.add_marker(pytest.mark.skip(f"needs a GPU: {looked.stderr.splitlines()[-1].partition(': ')[2]}"))


@pytest.fixture
def fleet(redis_url, monkeypatch):
    monkeypatch.setenv("PRETUNE_URL", redis_url)
    with Fleet(redis_url) as fleet:
        yield fleet


@pytest.fixture
def jobs(fleet):
    return fleet.jobs("cpu")


class Ended(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def targets(self):
        return {row["target"]: row for row in json.loads(self.out)["targets"]}


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs a command in this process."""

    def run(*arguments):
        handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
        monkeypatch.setattr(sys, "argv", ["pretune", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        for number, handler in handlers.items():
            signal.signal(number, handler)
        return Ended(ended.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def store(redis_client):
    return PlanStore(redis_client)


@pytest.fixture
def python():
    """Run a fresh interpreter. Keywords in capitals go to its environment."""

    def run(*arguments, status=0, input="", **variables):
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, cwd=ROOT, env=environment, input=input, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done

    return run


@pytest.fixture
def pretune(python):
    return lambda *arguments, **options: python("-m", "pretune", *arguments, **options)
