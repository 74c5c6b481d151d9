"""Host time: finding a plan that is in memory, and a served PyTorch call beside PyTorch's own.

pretune tune benchmarks/suites/everyday.jsonl
python -m benchmarks.host_time benchmarks/suites/everyday.jsonl
"""

import sys
import time
import timeit
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import median

import torch

import pretune
import pretune.torch
from benchmarks.kernels import allow_tf32, in_pytorch, random_tensors
from benchmarks.saving import save
from pretune.schema.plan import Composite
from pretune.schema.problem import describe_problem, parse_problem, problem_fields
from pretune.torch import control
from pretune.workloads import read_workloads

FIGURES = ("ratio", "pytorch_us", "pretune_us")
ROUNDS = 21
CALLS = 20  # few enough that the launch queue never fills


def host_us(call):
    """The mean of a burst of calls.

    The wait for the GPU comes before the untimed call. The first call after a long wait is several times slower for
    either contender, and the one with the faster kernel would always inherit the other's longer backlog.
    """
    torch.cuda.synchronize()
    call()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) * 1e6 / CALLS


def main(suite):
    problems, runtime = [item.problem for item in read_workloads([suite]).items], pretune.Runtime()
    runtime.plan(problems[0])
    lookup = partial(runtime.plan, parse_problem(problem_fields(problems[0])))  # an equal problem, not the same object
    figures = {"plan_in_memory_us": round(min(timeit.repeat(lookup, number=100_000, repeat=5)) * 10, 2)}
    for replay in ("auto", "never"):
        pretune.torch.enable(hand_back=False, replay=replay)
        taken = defaultdict(list)
        for problem in (problem for problem in problems if problem.flops < 1e11):
            way, row = measure(problem, isinstance(runtime.plan(problem).plan, Composite))
            taken[f"{problem.op} {way}"].append(row | {"problem": describe_problem(problem)})
        figures[f"replay {replay}"] = {way: summary(rows) for way, rows in sorted(taken.items())}
    save("host_time", Path(suite).stem, figures, runtime.target.id)


def summary(rows):
    medians = {name: round(median(row[name] for row in rows), 2) for name in FIGURES}
    return {"problems": len(rows), **medians, "worst": sorted(rows, key=lambda row: -row["ratio"])[:3]}


def measure(problem, rewritten):
    """How the call is made, and its FIGURES: each is the median over the rounds."""
    allow_tf32(problem)
    call, times = partial(in_pytorch(problem), random_tensors(problem)), {True: [], False: []}
    before = pretune.torch.stats()["served"]
    for on in (True, False) * ROUNDS:
        control.current.switch(on=on)
        times[on].append(host_us(call))
    served = "served by a rewrite" if rewritten else "served"
    way = "passed through" if pretune.torch.stats()["served"] == before else served
    ratio = median(ours / theirs for theirs, ours in zip(times[False], times[True], strict=True))
    found = ratio, median(times[False]), median(times[True])
    return way, {name: round(value, 2) for name, value in zip(FIGURES, found, strict=True)}


if __name__ == "__main__":
    main(sys.argv[1])
