"""The queue's figures, with default settings, on a Redis that this starts.

    python -m benchmarks.fleet_scale

It measures a submit of 100,000 problems, status behind it, how long a killed or stopped worker's job waits, and how
long a device idles between two jobs.
"""

import json
import os
import signal
import statistics
import tempfile
import time
from contextlib import closing, contextmanager
from datetime import datetime
from itertools import pairwise
from pathlib import Path

from benchmarks.saving import save
from pretune.jobs.fleet import Fleet
from pretune.schema.conv import Conv
from pretune.schema.gemm import Gemm
from tests.support.faults.sitecustomize import HELD
from tests.support.fleet import Lab, descendants, outcome, queue, write_workload
from tests.support.redis_server import RedisServer, eventually

PROBLEMS = 100_000
LEASE_S = 45


@contextmanager
def fresh():
    with (
        tempfile.TemporaryDirectory() as folder,
        RedisServer(Path(folder)) as server,
        Fleet(server.url) as fleet,
        closing(Lab(Path(folder))) as lab,
    ):
        os.environ["PRETUNE_URL"] = server.url
        yield fleet, lab


def timed(lab, *arguments):
    started = time.monotonic()
    command = lab.start(*arguments)
    _, status, usage = os.wait4(command.pid, 0)
    assert status == 0, command.output
    return {"s": round(time.monotonic() - started, 1), "mb": round(usage.ru_maxrss * 1024 / 1e6)}


def submitting(fleet, lab):
    problems = (
        Gemm(dtype="bf16", m=size, n=4096, k=4096, trans_b=True)
        if size % 2
        else Conv(dtype="bf16", input=(size, 64, 56, 56), weight=(64, 64, 3, 3), padding=1, layout="channels_last")
        for size in range(1, PROBLEMS + 1)
    )
    arguments = "submit", write_workload(lab.folder / "many.jsonl", problems), "--target", "cpu"
    before = fleet.queue.info()["used_memory"]
    figures = {"problems": PROBLEMS, "submit": timed(lab, *arguments)}
    assert fleet.jobs("cpu").counts().queued == PROBLEMS
    figures["job_bytes"] = round((fleet.queue.info()["used_memory"] - before) / PROBLEMS)
    return figures | {"submit_again": timed(lab, *arguments), "status": timed(lab, "status")}


def recovery(fleet, lab):
    workers, figures = lab.workers(3, lease=LEASE_S), {}
    lab.switch("hold")
    queue(fleet, HELD)
    for count, how in enumerate((signal.SIGTERM, signal.SIGKILL), 1):
        _, device = eventually(lambda: lab.searches(HELD))[-1]
        holder = next(worker for worker in workers if device in descendants(worker.pid))
        started = time.monotonic()
        for pid in [descendants(holder.pid)[0]] * (how == signal.SIGKILL) + [holder.pid]:
            os.kill(pid, how)
        eventually(lambda count=count: len(lab.searches(HELD)) > count, 300)
        figures[f"{how.name}_s"] = round(time.monotonic() - started, 2)
    return figures


def idling(fleet, lab):
    worker = lab.worker("--json", lease=LEASE_S)
    queue(fleet, *range(1, 101))
    outcome(fleet, 100)
    lines = (json.loads(line) for line in worker.output.splitlines())
    ends = [(datetime.fromisoformat(line["time"]).timestamp(), line["seconds"]) for line in lines if "seconds" in line]
    gaps = [end - seconds - previous for (previous, _), (end, seconds) in pairwise(ends)]
    return {"between_jobs_ms": round(statistics.median(gaps) * 1e3, 1)}


if __name__ == "__main__":
    for name in [name for name in os.environ if name.startswith("PRETUNE_")]:
        del os.environ[name]
    for part in (submitting, recovery, idling):
        with fresh() as (fleet, lab):
            save("fleet_scale", part.__name__, part(fleet, lab))
