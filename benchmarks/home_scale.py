"""What `pretune tune` of one problem costs as the home grows, and what commands on 20,000 take, on the cpu target.

    python -m benchmarks.home_scale [--records 100000]

The large home starts as a snapshot, which the first command migrates.
"""

import statistics
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.common import default_environment, parser_for, pretune_output, seconds
from benchmarks.saving import save
from pretune.cache.home import SNAPSHOT_NAME, open_home
from pretune.cache.reading import Stored
from pretune.cache.snapshot import Part, write_snapshot
from pretune.cache.stored import pack_record
from pretune.schema.problem import problem_key
from pretune.schema.target import CPU, TargetInfo
from tests.support.fleet import write_workload
from tests.support.records import gemm, tuned

ROUNDS, MANY = 5, 20_000


def fill(home, count):
    records = (tuned(problem).record for problem in sorted(map(gemm, range(100, 100 + count)), key=problem_key))
    home.mkdir()
    with open_home(home) as nothing:
        part = Part(TargetInfo(CPU), (Stored(record, pack_record(record)) for record in records), {})
        write_snapshot(home / SNAPSHOT_NAME, [part], nothing)


def tune_s(home, m):
    workload = write_workload(home.parent / "workload.jsonl", [gemm(m)])
    env = default_environment(PRETUNE_HOME=str(home), PRETUNE_BASELINE="library")
    return seconds(pretune_output, "tune", workload, "--device", "cpu", "--effort", "quick", env=env)


def whole_workload(folder):
    """Each command's median seconds, start-up included."""
    fill(home := folder / "many", MANY)
    workload = write_workload(folder / "many.jsonl", map(gemm, range(100, 100 + MANY)))
    run = partial(seconds, pretune_output, env=default_environment(PRETUNE_HOME=str(home)))
    tune_s(home, 99)  # which migrates the home
    commands = {"lookup": (), "export": ("-o", folder / "many.snapshot"), "report": ("-o", folder / "many.html")}
    rounds = [[run(name, workload, "--target", "cpu", *rest) for name, rest in commands.items()] for _ in range(ROUNDS)]
    medians = (round(statistics.median(times), 1) for times in zip(*rounds, strict=True))
    return {"problems": MANY} | dict(zip(commands, medians, strict=True))


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--records", type=int, default=100_000)
    count = parser.parse_args().records
    with tempfile.TemporaryDirectory() as folder:
        save("home_scale", "whole workload", whole_workload(Path(folder)))
        fill(large := Path(folder, "large"), count)
        figures = {"records": count, "migration_s": round(tune_s(large, 99), 1)}
        # In turn, so that load hits all alike.
        rounds = [(tune_s(Path(folder, f"{m}"), m), tune_s(large, m), tune_s(large, m)) for m in range(1, ROUNDS + 1)]
    for name, times in zip(("empty_s", "full_s", "already_tuned_s"), zip(*rounds, strict=True), strict=True):
        figures[name] = round(statistics.median(times), 1)
    save("home_scale", "tune", figures)


if __name__ == "__main__":
    main()
