"""Write this folder's data with each release's own code, taken out of git's history.

    python -m tests.cache.released.make

Each release gets a folder with its `home`, an `exported` snapshot of that, and `redis.json`: every key of a Redis with
the same plans, and with misses, an inbox, and jobs that are queued, running and failed. The second release starts from
the first one's home, and forgets one of its records.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.redis_server import RedisServer

HERE = Path(__file__).parent
GEMM = {"op": "gemm", "dtype": "f32", "n": 16, "k": 32}
CONV = {"op": "conv", "dtype": "f32", "input": [1, 2, 8, 8], "weight": [2, 2, 3, 3]}
POOL = {"op": "pool", "dtype": "f32", "mode": "max", "input": [1, 2, 8, 8], "window": 2}
TUNED = {
    "6ba80fe": [GEMM | {"m": 7}, GEMM | {"m": 8}, CONV],
    "9c07b97": [GEMM | {"m": 9}, GEMM | {"m": {"between": [10, 12]}}, POOL],
}
WAITING = {  # the first fails, and the second is left running
    "6ba80fe": [GEMM | {"m": m} for m in (21, 22, 23, 24)],
    "9c07b97": [
        *(POOL | {"input": [1, 2, size, size]} for size in (4, 6)),
        GEMM | {"m": 23},
        GEMM | {"m": {"between": [12, 14]}},
        GEMM | {"m": 24},
    ],
}

# The cpu target compiles nothing, so the record with an attachment is made up.
PLANT = """
import json, sys
from pretune import settings
from pretune.cache.home import edit_home
from pretune.schema.problem import parse_problem, problem_key
from tests.support.records import tuned

with edit_home(settings.load().home) as plans:
    problem = parse_problem(json.loads(sys.argv[1]))
    plans.publish(tuned(problem, plans=["matmul"], attachment=sys.argv[1].encode()))
    plans.ban("cpu", problem_key(problem), ["0" * 12])
"""
QUEUE = """
import json, sys, msgspec
from pretune import settings
from pretune.cache import misses
from pretune.jobs.fleet import open_fleet
from pretune.jobs.job import Failure
from pretune.producer.submit import Order, submit
from pretune.schema.problem import parse_problem

fleet, listed = open_fleet(settings.load()), json.loads(sys.argv[1])
problems, jobs = list(map(parse_problem, listed)), fleet.jobs("cpu")
submit(fleet, "cpu", problems, Order("quick"))
jobs.fail("old", jobs.claim("old", 0).key, Failure("error", "a bug"), 0)
jobs.claim("old", 0)
misses.note(fleet.cache, "cpu", {problems[0]: 5, problems[-1]: 3}, {"hits": 2})
if hasattr(fleet, "inbox"):
    fleet.inbox.push([msgspec.msgpack.encode({"problem": listed[-1] | {"m": 25}, "effort": "quick"})])
"""


def dump(client):
    """Plain commands that make the keys again, since DUMP's bytes load only in a Redis at least as new."""
    readers = {
        b"string": lambda key: [b"SET", key, client.get(key)],
        b"list": lambda key: [b"RPUSH", key, *client.lrange(key, 0, -1)],
        b"set": lambda key: [b"SADD", key, *sorted(client.smembers(key))],
        b"hash": lambda key: [b"HSET", key, *(part for pair in sorted(client.hgetall(key).items()) for part in pair)],
        b"zset": lambda key: [
            b"ZADD",
            key,
            *(part for name, score in client.zrange(key, 0, -1, withscores=True) for part in (b"%d" % score, name)),
        ],
    }
    return [[part.decode("latin-1") for part in readers[client.type(key)](key)] for key in sorted(client.keys())]


def write(commit, earlier_home, code):
    out = HERE / commit
    shutil.rmtree(out, ignore_errors=True)
    shutil.copytree(earlier_home, out / "home") if earlier_home else out.mkdir()
    archive = subprocess.check_output(["git", "archive", commit, "pretune", "tests"], cwd=HERE.parents[2])
    subprocess.run(["tar", "-x", "-C", code], input=archive, check=True)
    env = {name: value for name, value in os.environ.items() if not name.startswith("PRETUNE_")}
    env |= {"PYTHONPATH": str(code), "PRETUNE_HOME": str(out / "home"), "PRETUNE_BASELINE": "library"}

    def run(*arguments, given=(), **more):
        lines = "".join(json.dumps(each) + "\n" for each in given).encode()
        subprocess.run([sys.executable, *map(str, arguments)], cwd=code, env=env | more, input=lines, check=True)

    run("-m", "pretune", "tune", "-", "--device", "cpu", "--effort", "quick", given=TUNED[commit])
    run("-c", PLANT, json.dumps(TUNED[commit][-1] | {"dtype": "f64"}))
    if earlier_home:
        run("-m", "pretune", "forget", "-", "--yes", given=[GEMM | {"m": 7}])
    run("-m", "pretune", "export", "-o", out / "exported")
    with RedisServer(code / "redis") as server, server.client() as client:
        run("-m", "pretune", "import", out / "exported", PRETUNE_URL=server.url)
        run("-c", QUEUE, json.dumps(WAITING[commit]), PRETUNE_URL=server.url)
        commands = [each for each in dump(client) if not each[1].startswith("pretune:celery:wake")]  # names a host
    (out / "redis.json").write_text("[\n" + ",\n".join(map(json.dumps, commands)) + "\n]\n")
    shutil.rmtree(out / "home/logs")
    (out / "home/plans.lock").unlink()
    return out / "home"


if __name__ == "__main__":
    home = None
    for name in TUNED:
        with tempfile.TemporaryDirectory() as folder:
            home = write(name, home, Path(folder))
