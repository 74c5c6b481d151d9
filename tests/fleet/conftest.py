import json
import signal
import sys
from typing import NamedTuple

import pytest

from pretune.cli.main import main
from pretune.jobs.fleet import Fleet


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
