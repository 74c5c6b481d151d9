"""How much of a workload's saving a share of its tuning time buys.

    for model in resnet50 convnext_tiny gpt2; do python -m benchmarks.models record $model > $model.jsonl; done
    pretune tune *.jsonl && pretune export -o full.snapshot
    python -m benchmarks.budget replay full.snapshot *.jsonl    # needs no GPU
    python -m benchmarks.budget tune full.snapshot *.jsonl

The snapshot's records give the full tuning time and the full saving: calls times the baseline's time less the served
plan's. `replay` follows the order that `--budget` would choose on a target with no records, charging each job its
recorded time; it does so for each workload, then for all together. Beside it stand the workload's own order, and one
that knows every record beforehand. `tune` runs the command on all together, with an empty home.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import parser_for, pretune_command
from benchmarks.saving import save
from pretune.cache.home import open_home
from pretune.cache.reading import ABSENT
from pretune.cache.snapshot import Snapshot
from pretune.cli.common import choose_target
from pretune.producer.budget import best_first, fitting
from pretune.producer.estimate import Estimate, Estimator
from pretune.schema.record import EFFORTS, Record
from pretune.schema.serving import serving
from pretune.workloads import read_workloads


def records_of(plans, target_id, calls):
    found = zip(calls, plans.get_many(target_id, calls), strict=True)
    return {problem: record for problem, record in found if isinstance(record, Record)}


def saving_us(records, calls):
    return sum(calls[record.problem] * serving(record).saved_us for record in records)


def tuning_s(records):
    return sum(record.evidence.seconds for record in records)


def replay(records, calls, budget_s, info):
    """The records that are finished in time. As in the command, a round that ends early is followed by another."""
    done, left = [], dict(records)
    while True:
        estimator = Estimator(info.target.id, info.ceilings, done)
        estimates = {
            problem: estimator.estimate(problem, calls[problem], record.evidence.effort, ABSENT)
            for problem, record in left.items()
        }
        chosen = fitting(best_first(estimates).items(), budget_s - tuning_s(done))
        for problem in chosen:
            if tuning_s([*done, left[problem]]) > budget_s:
                return done
            done.append(left.pop(problem))
        if not chosen:
            return done


def compare_orders(records, calls, budget_s, info):
    known = {p: Estimate(p, calls[p], r.evidence.seconds, saving_us([r], calls)) for p, r in records.items()}
    return {
        "budget": replay(records, calls, budget_s, info),
        "as_listed": [records[problem] for problem in fitting(known.items(), budget_s)],
        "hindsight": [records[problem] for problem in fitting(best_first(known).items(), budget_s)],
    }


def really_tune(sources, records, calls, budget_s, info, device):
    effort = max((record.evidence.effort for record in records.values()), key=EFFORTS.index)
    options = "--device", device, "--effort", effort, "--budget", f"{budget_s:.3f}s"
    env = {name: value for name, value in os.environ.items() if name not in ("PRETUNE_URL", "PRETUNE_SNAPSHOT")}
    with tempfile.TemporaryDirectory() as home:
        command = pretune_command("tune", *sources, *options)
        subprocess.run(command, env=env | {"PRETUNE_HOME": home}, stdout=sys.stderr, check=False)
        with open_home(Path(home)) as plans:
            return {"budget": list(records_of(plans, info.target.id, calls).values())}


def measure(arguments, plans, info, sources):
    calls = read_workloads(sources).calls
    records = records_of(plans, info.target.id, calls)
    full_s, full_us = tuning_s(records.values()), saving_us(records.values(), calls)
    estimator = Estimator(info.target.id, info.ceilings)
    estimated_s = sum(estimator.estimate(p, 1, r.evidence.effort, ABSENT).tuning_s for p, r in records.items())
    row = {"workload": " ".join(sources), "problems": len(records)}
    row |= {"no_record": len(calls) - len(records), "full_s": round(full_s, 1), "estimated_s": round(estimated_s, 1)}
    row |= {"full_saving_us": round(full_us, 1), "budget_s": round(budget_s := arguments.share * full_s, 1)}
    if arguments.action == "replay":
        ways = compare_orders(records, calls, budget_s, info)
    else:
        started = time.monotonic()
        ways = really_tune(sources, records, calls, budget_s, info, arguments.device)
        row["wall_s"] = round(time.monotonic() - started, 1)
    row |= {"tuned": len(ways["budget"]), "spent_s": round(tuning_s(ways["budget"]), 1)}
    shares = {way: round(saving_us(done, calls) / full_us, 3) if full_us else None for way, done in ways.items()}
    return row | {"share_of_saving": shares}


def main():
    parser = parser_for(__doc__)
    parser.add_argument("action", choices=["replay", "tune"])
    parser.add_argument("snapshot", type=Path, help="the workloads, fully tuned")
    parser.add_argument("workloads", nargs="+")
    parser.add_argument("--share", type=float, default=0.2, help="of the full tuning time")
    parser.add_argument("--target", help="if the snapshot has several")
    parser.add_argument("--device", default="0")
    arguments = parser.parse_args()
    with Snapshot(arguments.snapshot) as plans:
        infos = {known.id: known.info for known in plans.targets()}
        info = infos[choose_target(arguments.target, infos)]
        apart = arguments.action == "replay" and len(arguments.workloads) > 1
        for sources in [*([source] for source in arguments.workloads if apart), arguments.workloads]:
            case = f"{arguments.action} {Path(sources[0]).stem if len(sources) == 1 else 'all'}"
            save("budget", case, measure(arguments, plans, info, sources), info.target.id)


if __name__ == "__main__":
    main()
