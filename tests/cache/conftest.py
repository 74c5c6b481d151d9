import os
import subprocess
import sys
from pathlib import Path

import pytest

from pretune.cache.home import edit_home
from pretune.cache.plans import PlanStore

ROOT = Path(__file__).parents[2]


@pytest.fixture
def store(redis_client):
    return PlanStore(redis_client)


@pytest.fixture(params=["redis", "home"])
def any_store(request, pretune_home):
    if request.param == "redis":
        yield request.getfixturevalue("store")
    else:
        with edit_home(pretune_home) as plans:
            yield plans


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
