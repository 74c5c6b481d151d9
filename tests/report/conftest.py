import pytest

from pretune.jobs.job import Failure, Spec
from pretune.jobs.store import JobStore
from tests.support.records import H200
from tests.support.reports import UNTUNED, fill_cache, write_entries


@pytest.fixture
def workload(tmp_path):
    return write_entries(tmp_path / "workload.jsonl")


@pytest.fixture
def home():
    fill_cache()


@pytest.fixture
def fleet(redis_url, redis_client, monkeypatch):
    """The same plans in Redis, where one job has also failed."""
    monkeypatch.setenv("PRETUNE_URL", redis_url)
    fill_cache()
    jobs = JobStore(redis_client, H200)
    jobs.enqueue([Spec(UNTUNED)], "standard", "normal")
    jobs.beat("worker", 60, ready=True)
    jobs.fail("worker", jobs.claim("worker", 60).key, Failure("untunable", "it needs <b>90</b> GiB\nand more"), 1.0)
