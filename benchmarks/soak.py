"""Push jobs through cpu workers while processes are killed and Redis restarts, then check every problem.

    python -m benchmarks.soak [--jobs 2000] [--workers 4] [--lease 45] [--seed 0]

Every tenth problem is a pooling. Nothing is submitted twice.
The exit status is 1 unless no job is lost, stuck, failed or wrong.
"""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np

from benchmarks.common import parser_for
from benchmarks.saving import save
from pretune import Gemm, Pool, Runtime
from pretune.jobs.fleet import Fleet
from pretune.jobs.job import Failure
from pretune.producer.submit import Order, submit
from pretune.schema.problem import problem_key
from tests.support.fleet import descendants
from tests.support.redis_server import RedisServer

FAULTS = ("kill machine", "kill worker", "kill device", "stop worker", "restart Redis", "kill Redis")
SUBMITS = 10  # the later ones arrive among the faults
STUCK_S = 180
ROOT = Path(__file__).parents[1]


class Soak:
    def __init__(self, server, log, options):
        self.server, self.log, self.lease = server, log, options.lease
        self.random = random.Random(options.seed)
        self.workers = [self.start_worker() for _ in range(options.workers)]
        self.faults = Counter()

    def start_worker(self):
        env = {name: value for name, value in os.environ.items() if not name.startswith("PRETUNE_")}
        env |= {"PRETUNE_URL": self.server.url, "PRETUNE_BASELINE": "library"}
        command = [sys.executable, "-m", "pretune", "worker", "--device", "cpu", "--lease", str(self.lease)]
        return subprocess.Popen(command, cwd=ROOT, env=env, stdout=self.log, stderr=self.log)

    def strike(self):
        fault, launcher = self.random.choice(FAULTS), self.random.choice(self.workers)
        family = descendants(launcher.pid)  # the worker, then its device process
        if fault.endswith("Redis"):
            self.server.kill() if fault == "kill Redis" else self.server.stop()
            time.sleep(self.random.uniform(0, 3))
            self.server.start()
        elif len(family) < 2:
            return
        elif fault == "stop worker":
            launcher.terminate()
            launcher.wait()
        else:
            victims = {"kill machine": [family[0], launcher.pid], "kill worker": family[:1], "kill device": family[1:2]}
            for pid in victims[fault]:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        self.faults[fault] += 1

    def replace_the_dead(self):
        self.workers = [worker if worker.poll() is None else self.start_worker() for worker in self.workers]

    def run(self, fleet, problems):
        """Returns when nothing is queued or running, or when nothing has changed for STUCK_S."""
        unsent = [problems[start::SUBMITS] for start in range(SUBMITS)]
        last, changed_at, strike_at = None, time.monotonic(), time.monotonic() + 5
        while time.monotonic() - changed_at < STUCK_S:
            counts = fleet.jobs("cpu").counts()
            if unsent and counts.queued < len(unsent[-1]):
                submit(fleet, "cpu", unsent.pop(), Order("quick"))
            elif not unsent and not counts.queued + counts.running:
                return
            if (left := (len(unsent), counts.queued + counts.running)) != last:
                last, changed_at = left, time.monotonic()
            if counts.queued and time.monotonic() > strike_at:
                self.strike()
                strike_at = time.monotonic() + self.random.uniform(1, 7)
            time.sleep(0.5)
            self.replace_the_dead()

    def close(self):
        for worker in self.workers:
            worker.terminate()
        for worker in self.workers:
            worker.wait()


def make_problem(index):
    rows, columns = 2 + index % 50, 2 + index // 50
    if index % 10 == 9:
        return Pool(dtype="f32", mode="max", input=(1, 2, 2 * rows, 2 * columns), window=2)
    return Gemm(dtype="f32", m=rows, n=columns, k=24)


def is_right(runtime, problem, generator):
    if isinstance(problem, Pool):
        x = generator.standard_normal(problem.input, np.float32)
        windows = x.reshape(*x.shape[:2], -1, 2, x.shape[3] // 2, 2)
        return np.array_equal(runtime.pool(x, mode="max", window=2), windows.max((3, 5)))
    a, b = (generator.standard_normal(s, np.float32) for s in ((problem.m, problem.k), (problem.k, problem.n)))
    return np.allclose(runtime.matmul(a, b), a.astype(float) @ b, atol=1e-4)


def judge(fleet, problems):
    """Each problem is run from the cache as a user would run it, and compared with NumPy in float64."""
    runtime, generator = Runtime(url=fleet.url), np.random.default_rng(0)
    verdicts = Counter(dict.fromkeys(("tuned", "lost", "stuck", "failed", "wrong"), 0))
    for problem, state in zip(problems, fleet.jobs("cpu").states([*map(problem_key, problems)]), strict=True):
        if state is not None:
            verdicts["failed" if isinstance(state, Failure) else "stuck"] += 1
        elif runtime.plan(problem, "cpu").source != "cache":
            verdicts["lost"] += 1
        else:
            verdicts["tuned" if is_right(runtime, problem, generator) else "wrong"] += 1
    return verdicts


def main():
    parser = parser_for(__doc__)
    for name, default in (("jobs", 2000), ("workers", 4), ("lease", 45), ("seed", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    problems = [make_problem(index) for index in range(options.jobs)]
    started = time.monotonic()
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.NamedTemporaryFile(prefix="pretune-soak-", suffix=".log", delete=False) as log,
        RedisServer(Path(folder)) as server,
        Fleet(server.url) as fleet,
    ):
        print(f"The workers' log is {log.name}", flush=True)
        soak = Soak(server, log, options)
        try:
            soak.run(fleet, problems)
        finally:
            soak.close()
        verdicts = judge(fleet, problems)
    figures = {"jobs": options.jobs, "s": round(time.monotonic() - started), "faults": soak.faults.total()}
    save("soak", "soak", figures | {"kinds": soak.faults, **verdicts})
    sys.exit(verdicts["tuned"] != options.jobs)


if __name__ == "__main__":
    main()
