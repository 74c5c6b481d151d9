"""What `pretune tune` of one problem costs as the home grows, on the cpu target.

    python -m benchmarks.home_scale [--records 100000]

The large home starts as a snapshot, as the first release left it, so the first command also migrates it.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.cache_scale import seconds
from pretune.cache.home import SNAPSHOT_NAME, open_home
from pretune.cache.reading import Stored
from pretune.cache.snapshot import Part, write_snapshot
from pretune.cache.stored import pack_record
from pretune.schema.problem import problem_key
from pretune.schema.target import CPU, TargetInfo
from tests.support.fleet import write_workload
from tests.support.records import gemm, tuned

ROUNDS = 5


def fill(home, count):
    records = (tuned(problem).record for problem in sorted(map(gemm, range(100, 100 + count)), key=problem_key))
    home.mkdir()
    with open_home(home) as nothing:
        part = Part(TargetInfo(CPU), (Stored(record, pack_record(record)) for record in records), {})
        write_snapshot(home / SNAPSHOT_NAME, [part], nothing)


def tune_s(home, m):
    workload = write_workload(home.parent / "workload.jsonl", [gemm(m)])
    command = [sys.executable, "-m", "pretune", "tune", workload, "--device", "cpu", "--effort", "quick"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("PRETUNE_")}
    env |= {"PRETUNE_HOME": str(home), "PRETUNE_BASELINE": "library"}
    return seconds(subprocess.run, command, env=env, check=True, capture_output=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--records", type=int, default=100_000)
    count = parser.parse_args().records
    with tempfile.TemporaryDirectory() as folder:
        fill(large := Path(folder, "large"), count)
        print(f"{count:,} records, with the migration: {tune_s(large, 99):.1f} s")
        # In turn, so that load hits all alike.
        rounds = [(tune_s(Path(folder, f"{m}"), m), tune_s(large, m), tune_s(large, m)) for m in range(1, ROUNDS + 1)]
    names = "an empty home", f"{count:,} records", f"{count:,} records, and nothing to do"
    for name, times in zip(names, zip(*rounds, strict=True), strict=True):
        print(f"{name}: median of {ROUNDS}, {statistics.median(times):.1f} s")


if __name__ == "__main__":
    main()
