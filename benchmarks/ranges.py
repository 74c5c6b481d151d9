"""Ranges against PyTorch, and against tuning each size. Each action tunes into a home of its own.

    python -m benchmarks.ranges kernels linear    # Llama-8B's linear layers and GPT-2's head, for 1 to 8,192 tokens
    python -m benchmarks.ranges kernels convs     # ResNet's stem, a depthwise convolution and a 1-D one
    python -m benchmarks.ranges train             # GPT-2 on random lengths, after a recording of 10 steps
    python -m benchmarks.ranges serve             # ResNet-50 on random batch sizes

`kernels` draws sizes evenly from the ranges, and times them as benchmarks/kernels.py does: `enabled` is PyTorch's call
with pretune enabled, and `pretune` is a `Runtime`'s. A result that differs from PyTorch's ends it.
"""

import gc
import json
import os
import random
import sys
import tempfile
import time
from contextlib import ExitStack
from operator import sub, truediv
from pathlib import Path
from statistics import fmean, geometric_mean, median

from benchmarks import models
from benchmarks.common import gpu_target, in_turn, parser_for, pretune_output
from benchmarks.remote import Remote, wait_until_ready
from benchmarks.saving import save
from pretune.schema.problem import describe_problem, parse_problem, workload_line
from pretune.schema.record import EFFORTS
from pretune.workloads import ReadOptions, read_workloads

LENGTHS, RECORDED_STEPS, BATCH = (512, 1024), 10, 16
WARM_UP_STEPS, STEPS_IN_A_TURN = 3, 3
_CONV = {"op": "conv", "dtype": "bf16", "layout": "channels_last"}


def between(low, high):
    return {"between": [low, high]}


def spans_of(case):
    if case == "linear":
        head = {"op": "gemm", "dtype": "bf16", "m": between(1, 8192), "n": 50257, "k": 768, "trans_b": True}
        return [*read_workloads(["llama-8b"], ReadOptions(tokens=(range(1, 8193),))).problems, parse_problem(head)]
    images, maps = [between(160, 512)] * 2, [between(28, 112)] * 2
    entries = [
        _CONV | {"input": [between(1, 128), 3, *images], "weight": [64, 3, 7, 7], "stride": 2, "padding": 3},
        _CONV | {"input": [between(1, 128), 96, *maps], "weight": [96, 1, 7, 7], "groups": 96, "padding": 3},
        {"op": "conv", "dtype": "bf16", "input": [8, 1, between(16000, 480000)], "weight": [512, 1, 10], "stride": 5},
    ]
    return list(map(parse_problem, entries))


def tune(home, *workload):
    """Into that home, which this process and its children then read. Returns the seconds on the GPU."""
    os.environ["PRETUNE_HOME"] = str(home)
    lines = pretune_output("tune", "--json", *workload).splitlines()
    return round(sum(json.loads(line).get("seconds", 0) for line in lines), 1)


def written(path, problems):
    path.write_bytes(b"".join(workload_line(problem, 1) for problem in problems))
    return path


def timed(problems):
    """With the plans of PRETUNE_HOME: each problem's source, and its warm times."""
    import torch

    from benchmarks.kernels import measure, on_one_stream

    rows = []
    with on_one_stream() as (profiler, runtime):
        for problem in problems:
            us = {name: warm for name, (warm, _) in measure(profiler, runtime, problem).items()}
            rows.append(us | {"hit": runtime.plan(problem).source == "cache"})
            print(f"{us['default'] / us['enabled']:6.3f} {describe_problem(problem)}", file=sys.stderr)
    torch.cuda.empty_cache()
    return rows


def kernels(folder, case, sizes, exact):
    spans, rng = spans_of(case), random.Random(0)
    turns = (spans[turn % len(spans)] for turn in range(sizes))
    problems = [span.family.at(tuple(map(rng.randint, *span.box))) for span in turns]
    figures = {"tuning_s": tune(folder / "ranges", written(folder / "ranges.jsonl", spans))}
    rows = timed(problems)
    figures |= {"sizes": len(rows), "hit": sum(row["hit"] for row in rows)}
    for name in ("enabled", "pretune", "again"):
        speedups = [row["default"] / row[name] for row in rows]
        least, below = round(min(speedups), 3), sum(each < 0.97 for each in speedups)
        figures[name] = {"mean": round(geometric_mean(speedups), 3), "least": least, "below_0.97": below}
    if exact:
        exact_s = tune(folder / "exact", written(folder / "exact.jsonl", problems[:exact]))
        ranged, tuned = (
            sum(row["default"] - row["enabled"] for row in some) for some in (rows[:exact], timed(problems[:exact]))
        )
        saved = {"ranges_saved_us": round(ranged), "exact_saved_us": round(tuned), "kept": round(ranged / tuned, 3)}
        figures |= {"sample": exact, "exact_tuning_s": exact_s} | saved
    return figures


class Gpt2(models.Trainer):
    def __init__(self, mode):
        super().__init__(f"gpt2-batch-{BATCH}", mode)
        self.torch.backends.cuda.enable_cudnn_sdp(False)

    def load(self):
        super().load()
        self.tokens, self.collections = self.x, []
        gc.callbacks.append(lambda *_: self.collections.append(time.perf_counter()))

    def longest_collection_ms(self):
        return round(1e3 * max(map(sub, self.collections[1::2], self.collections[::2]), default=0), 1)

    def step_at(self, length):
        self.x = self.tokens[:, :length].contiguous()
        return self.step_ms(1)


def gpt2_steps(lengths):
    trainer = Gpt2("default")
    trainer.load()
    for length in lengths:
        trainer.step_at(length)


def train(folder, steps, budget):
    lengths = random.Random(0).sample(range(LENGTHS[0], LENGTHS[1] + 1), RECORDED_STEPS + WARM_UP_STEPS + steps)
    program = [sys.executable, "-m", "benchmarks.ranges", "steps", *lengths[:RECORDED_STEPS]]
    pretune_output("run", "--record", folder / "gpt2.jsonl", "--", *program)
    figures = {"tuning_s": tune(folder / "home", folder / "gpt2.jsonl", *["--budget", budget] * bool(budget))}
    with ExitStack() as stack:
        remotes = {mode: Remote(stack, Gpt2, mode) for mode in ("default", "pretune", "again")}
        wait_until_ready([remotes])
        return figures | steps_in_turn(remotes, lengths[RECORDED_STEPS:])


def steps_in_turn(remotes, lengths):
    """Each process makes a step at each length. `again` is a second one with PyTorch's default."""
    times = {mode: [] for mode in remotes}
    for remote in remotes.values():
        remote("load")
        remote("enable")
    for turn, start in enumerate(range(0, len(lengths), STEPS_IN_A_TURN)):
        for mode in in_turn(remotes, turn):
            times[mode] += [remotes[mode]("step_at", length) for length in lengths[start : start + STEPS_IN_A_TURN]]
    times = {mode: taken[WARM_UP_STEPS:] for mode, taken in times.items()}
    return {
        "steps": len(times["default"]),
        "step_ms": {mode: round(fmean(taken), 2) for mode, taken in times.items()},
        "worst_ms": {mode: round(max(taken), 1) for mode, taken in times.items()},
        "longest_collection_ms": {mode: remote("longest_collection_ms") for mode, remote in remotes.items()},
        "speedup": {mode: round(sum(times["default"]) / sum(taken), 3) for mode, taken in times.items()},
        "median_speedup": {
            mode: round(median(map(truediv, times["default"], taken)), 3) for mode, taken in times.items()
        },
        "calls": remotes["pretune"]("stats"),
        "hit": hit_share(remotes["pretune"], lengths),
    }


def hit_share(remote, lengths):
    """Untimed, with every call looked up."""
    remote("enable", hand_back=False)
    for length in lengths:
        remote("step_at", length)
    calls = remote("stats")
    return round(1 - calls["missed"] / (calls["served"] + calls["passed"] + calls["missed"]), 4)


def serve(folder, effort):
    return {"tuning_s": tune(folder, "resnet50", "--batch", "1~128", "--effort", effort)} | models.serve(largest=128)


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("action", choices=["kernels", "train", "serve", "steps"])
    parser.add_argument("cases", nargs="*", help="linear or convs; for `steps`, which `train` runs, the lengths")
    parser.add_argument("--sizes", type=int, default=200, help="random sizes to time")
    parser.add_argument("--exact", type=int, default=30, help="of them, those that are also tuned one by one")
    parser.add_argument("--steps", type=int, default=60, help="of `train`, each at a new length")
    parser.add_argument("--budget", help="the most time for the tuning of `train`, such as 1m")
    parser.add_argument("--effort", choices=EFFORTS, default="standard", help="of the tuning for `serve`")
    arguments = parser.parse_args()
    gpu = None if arguments.action == "steps" else gpu_target()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.action == "steps":
            gpt2_steps(map(int, arguments.cases))
        elif arguments.action == "kernels":
            for name in arguments.cases:
                folder = Path(tempfile.mkdtemp(dir=scratch))
                save("ranges", name, kernels(folder, name, arguments.sizes, arguments.exact), gpu)
        elif arguments.action == "train":
            save("ranges", "train", train(Path(scratch), arguments.steps, arguments.budget), gpu)
        else:
            save("ranges", "serve", serve(Path(scratch), arguments.effort), gpu)
