"""Real `pretune` processes for the fleet's tests, and the switches of the faults that are planted in them."""

import http.client
import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pretune
from pretune.cache import keys, targets
from pretune.producer.submit import Order, submit
from pretune.schema.problem import problem_fields, problem_key
from pretune.schema.target import Target, TargetInfo
from tests.support.records import gemm
from tests.support.redis_server import eventually, free_port


def get(port, path):
    """The status and body of a page that a test's own process serves, or (None, "") if it does not yet."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()
    except ConnectionError:
        return None, ""
    finally:
        connection.close()


def write_workload(path, problems):
    path.write_text("".join(json.dumps(problem_fields(problem)) + "\n" for problem in problems))
    return str(path)


def _parent_if_running(pid):
    with suppress(OSError):
        state, parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
        return None if state == "Z" else int(parent)


def running(pid):
    return _parent_if_running(pid) is not None


def descendants(pid):
    """Children first, then their children."""
    children = [int(each) for each in os.listdir("/proc") if each.isdigit() and _parent_if_running(each) == pid]  # noqa: PTH208
    return children + [grandchild for child in children for grandchild in descendants(child)]


class Command(subprocess.Popen):
    log = None
    port = None

    @property
    def output(self):
        return self.log.read_text()

    def probe(self, path):
        return get(self.port, path)[0]


class Lab:
    """Starts commands whose device processes have the faults planted, and ends them with the test."""

    def __init__(self, folder):
        self.folder = folder
        self.commands = []

    def start(self, *arguments, **env):
        paths = [Path(__file__).with_name("faults"), Path(pretune.__file__).parents[1], *sys.path]
        env = {
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "FAULTS": str(self.folder),
        } | env
        log = self.folder / f"command-{len(self.commands)}.log"
        with log.open("w") as output:
            command = Command(
                [sys.executable, "-m", "pretune", *map(str, arguments)],
                env=os.environ | env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        command.log = log
        self.commands.append(command)
        return command

    def run(self, *arguments, **env):
        command = self.start(*arguments, **env)
        command.wait(180)
        return command

    def workers(self, count, *arguments, lease=4, **env):
        """Workers on PRETUNE_URL, once they are ready."""
        workers = []
        for port in [free_port() for _ in range(count)]:
            workers.append(
                self.start("worker", "--device", "cpu", "--lease", lease, "--listen", port, *arguments, **env)
            )
            workers[-1].port = port
        for worker in workers:
            eventually(lambda worker=worker: worker.poll() is not None or worker.probe("/ready") == 200, 120)
            assert worker.poll() is None, worker.output
        return workers

    def worker(self, *arguments, **options):
        return self.workers(1, *arguments, **options)[0]

    def switch(self, name, on=True):
        (self.folder / name).touch() if on else (self.folder / name).unlink()

    def searches(self, m=None, event="start"):
        """(m, the device process's id) for each search so far."""
        path = self.folder / "searches"
        rows = (line.split() for line in path.read_text().splitlines()) if path.exists() else ()
        return [(int(size), int(pid)) for what, size, pid in rows if what == event and m in (None, int(size))]

    def close(self):
        for command in self.commands:
            command.terminate()
        for command in self.commands:
            with suppress(subprocess.TimeoutExpired):
                command.wait(30)
            command.kill()
            command.wait()


def queue(fleet, *sizes, **order):
    """Submit small GEMMs with these values of m to the cpu target."""
    return submit(fleet, "cpu", map(gemm, sizes), Order(**{"effort": "quick"} | order))


def outcome(fleet, m):
    """The record or failure of that GEMM, once its job has ended."""
    key = problem_key(gemm(m))
    eventually(lambda: fleet.jobs("cpu").states([key]) not in (["queued"], ["running"]), 120)
    return fleet.jobs("cpu").states([key])[0] or fleet.plans.get_many("cpu", [gemm(m)])[0]


def register(fleet, target_id, days_ago=0):
    targets.register(fleet.cache, TargetInfo(Target.parse(target_id)))
    fleet.cache.zadd(keys.WORKERS_SEEN, {target_id: time.time() - days_ago * 86400})


def in_line(jobs):
    return [spec.problem.m for spec in jobs.specs(jobs.keys("queued")[::-1])]
