"""First lookups: what checking signatures adds to them, and whether many threads get theirs beside a busy one.

python -m benchmarks.first_lookups
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.saving import save
from pretune import settings
from pretune.cache.home import edit_home
from pretune.cache.plans import PlanStore
from pretune.cache.signing import Keyring
from pretune.runtime.source import PlanSource, reset
from pretune.schema.record import Record
from pretune.schema.target import CPU
from tests.support.keys import make_keys
from tests.support.records import gemm, tuned
from tests.support.redis_server import RedisServer

PROBLEMS = [gemm(m) for m in range(1, 101)]
ROUNDS = 7

FRESH_PROCESS = """
import statistics, time
from pretune import settings
from pretune.runtime.source import PlanSource
from pretune.schema.target import CPU
from tests.support.records import gemm

problems, times = [gemm(m) for m in range(1, 101)], [time.perf_counter()]
source = PlanSource(settings.load(), CPU)
for problem in problems:
    assert source.fetch([problem])[0].problem == problem
    times.append(time.perf_counter())
spans = [later - earlier for earlier, later in zip(times, times[1:])]
print([spans[0], statistics.median(spans[1:])])
"""


def signatures(env, trusted):
    figures = {}
    for name, keys in (("no keys", {}), ("trusted keys", {"PRETUNE_TRUSTED_KEYS_FILE": str(trusted)})):
        command, environment = [sys.executable, "-c", FRESH_PROCESS], os.environ | env | keys
        rounds = [json.loads(subprocess.check_output(command, env=environment)) for _ in range(ROUNDS)]
        first, further = map(statistics.median, zip(*rounds, strict=True))
        figures[name] = {"first_ms": round(first * 1e3, 1), "further_us": round(further * 1e6)}
    return figures


def hits_beside_a_busy_thread(url):
    done = threading.Event()

    def spin():
        while not done.is_set():
            pass

    threading.Thread(target=spin).start()
    try:
        source = PlanSource(settings.load(url), CPU)
        with ThreadPoolExecutor(16) as pool, warnings.catch_warnings(action="ignore"):
            return sum(pool.map(lambda problem: isinstance(source.fetch([problem])[0], Record), PROBLEMS))
    finally:
        done.set()
        reset()


def main():
    with tempfile.TemporaryDirectory() as folder, RedisServer(Path(folder)) as server:
        private, public = make_keys(Path(folder), "key")
        with PlanStore(server.client(), Keyring(private)) as store, edit_home(Path(folder), store.keyring) as home:
            for plans in (store, home):
                plans.publish_many(map(tuned, PROBLEMS))
        save("first_lookups", "redis", signatures({"PRETUNE_URL": server.url, "PRETUNE_TIMEOUT_MS": "5000"}, public))
        save("first_lookups", "home", signatures({"PRETUNE_URL": "", "PRETUNE_HOME": folder}, public))
        hits = [hits_beside_a_busy_thread(server.url) for _ in range(20)]
        save("first_lookups", "threads", {"lookups": len(PROBLEMS), "least_hits": min(hits), "runs": len(hits)})


if __name__ == "__main__":
    main()
