"""How long `pretune try` takes on an empty cache, and its share of what a full tune of the same recording saves.

python -m benchmarks.first_try -- python examples/resnet50.py
"""

import json
import sys
import tempfile
import time

from benchmarks.common import default_environment, parser_for, pretune_output
from benchmarks.saving import save


def saving_us(rows):
    return sum((row["per_step"] or row["count"]) * (row["baseline_us"] - row["served_us"]) for row in rows)


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--budget", default="2m")
    parser.add_argument("--rest", default="5m", help="the most time for tuning what `try` left")
    parser.add_argument("command", nargs="+")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        env, started = default_environment(PRETUNE_HOME=home), time.monotonic()
        options = "--device", arguments.device, "--budget", arguments.budget, "--json"
        tried = json.loads(pretune_output("try", *options, "--", *arguments.command, env=env))
        row = {"wall_s": round(time.monotonic() - started, 1)}
        print(json.dumps(row | tried), file=sys.stderr, flush=True)
        options = "--device", "cpu" if arguments.device == "cpu" else 0, "--budget", arguments.rest, "--json"
        lines = pretune_output("tune", tried["workload"], *options, env=env, check=False).splitlines()
    rows = [json.loads(line) for line in lines]
    by_try, by_both = ([row for row in rows if row["state"] in states] for states in (["cached"], ["cached", "tuned"]))
    row |= {"problems": len(rows), "tuned_by_try": len(by_try), "tuned_in_all": len(by_both), "step": tried["step"]}
    row["share_of_saving"] = round(saving_us(by_try) / saving_us(by_both), 3) if saving_us(by_both) else None
    save("first_try", arguments.command[-1], row, rows[0]["target"])


if __name__ == "__main__":
    main()
