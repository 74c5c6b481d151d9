"""PyTorch's GEMMs with and without pretune, as decoding runs them: in a CUDA graph, each on weights that are not in L2.

    pretune tune benchmarks/suites/decode.jsonl
    python -m benchmarks.streamed benchmarks/suites/decode.jsonl [--compile]
    PRETUNE_BF16_PRODUCTS=1 python -m benchmarks.streamed benchmarks/suites/bf16_products.jsonl

`alone` is a call's time in a row of such calls. `spaced` has a small kernel before each call, as a model has, and
includes its time. `layers` is all the linear layers of a 1.5B model at batch 16, if the suite has them.
"""

import sys
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

import torch

import pretune
import pretune.torch
from benchmarks.common import check_result, in_turn, parser_for
from benchmarks.kernels import random_tensor
from benchmarks.saving import save
from pretune.ops.gemm.baseline import calls
from pretune.schema.plan import describe_plan
from pretune.schema.problem import describe_problem
from pretune.torch import control
from pretune.workloads import read_workloads

ROUNDS = 11
STREAMED_BYTES = 256 << 20
LAYERS, LAYER = 28, ((2048, 1536), (1536, 1536), (17920, 1536), (1536, 8960))


def on_copies(problem, copies):
    """The problem's tensors, once for each copy of its weights."""
    tensors = {operand.name: random_tensor(operand) for operand in problem.operands()}
    return [tensors | {"b": tensors["b"].clone()} for _ in range(copies)]


def streamed_copies(problem):
    """Enough of them that a call finds its weights gone from L2."""
    return on_copies(problem, max(2, min(64, STREAMED_BYTES // problem.sources[1].nbytes)))


def compiled(problem, copies):
    torch.compiler.reset()
    linear = torch.compile(torch.nn.functional.linear, mode="max-autotune-no-cudagraphs", dynamic=False)
    return [partial(linear, each["a"][0], each["b"][0].t(), each.get("bias")) for each in copies]


def graph_of(launches, between=None, *, enabled=False):
    graph = torch.cuda.CUDAGraph()
    control.current.switch(on=enabled)
    for launch in launches[: len(LAYER)]:
        launch()
    graph.capture_begin()
    for launch in launches:
        if between is not None:
            between.add_(1)
        launch()
    graph.capture_end()
    control.current.switch(on=False)
    return graph


def times_us(graphs):
    """Of each graph, in turn."""
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    times = {name: [] for name in graphs}
    for turn in range(ROUNDS):
        for name in in_turn(graphs, turn):
            graphs[name].replay()
            start.record()
            graphs[name].replay()
            stop.record()
            stop.synchronize()
            times[name].append(start.elapsed_time(stop) * 1e3)
    return {name: median(taken) for name, taken in times.items()}


def contest(launches, others=None):
    """Microseconds, by contender and by how the calls are spaced."""
    graphs, small = {}, torch.zeros(8192, device="cuda")
    for way, between in (("alone", None), ("spaced", small)):
        graphs["pytorch", way] = graph_of(launches, between)
        graphs["pretune", way] = graph_of(launches, between, enabled=True)
        graphs |= {("compile", way): graph_of(others, between)} if others else {}
    return times_us(graphs)


def measure(problem, with_compile):
    copies = streamed_copies(problem)
    launches = [calls(problem, tensors)[0] for tensors in copies]
    right = launches[0]().float().clone()
    times = contest(launches, compiled(problem, copies) if with_compile and problem.dtype == "bf16" else None)
    graph_of(launches[:1], enabled=True).replay()
    check_result(copies[0]["d"], right)
    return {name: us / len(copies) for name, us in times.items()}


def speedups(rows):
    """Each contender's geometric means over PyTorch, and its least and most for one problem alone."""
    figures = {}
    for who in (who for who, way in rows[0] if who != "pytorch" and way == "alone"):
        alone, spaced = ([row["pytorch", way] / row[who, way] for row in rows] for way in ("alone", "spaced"))
        found = {
            "alone": geometric_mean(alone),
            "spaced": geometric_mean(spaced),
            "least": min(alone),
            "most": max(alone),
        }
        figures[who] = {name: round(value, 3) for name, value in found.items()}
    return figures


def row_figures(row):
    return {"pytorch_us": round(row["pytorch", "alone"], 2)} | speedups([row])


def main():
    parser = parser_for(__doc__)
    parser.add_argument("suites", nargs="+")
    parser.add_argument("--compile", action="store_true", help="add torch.compile's max-autotune, which takes minutes")
    arguments, runtime = parser.parse_args(), pretune.Runtime()
    torch.cuda.set_stream(torch.cuda.Stream())
    pretune.torch.enable(hand_back=False)
    control.current.switch(on=False)
    print(f"{runtime.target.id}, PyTorch {torch.__version__}")
    for suite in arguments.suites:
        problems, rows, each = read_workloads([suite]).problems, [], []
        for problem in problems:
            rows.append(row := measure(problem, arguments.compile))
            choice = runtime.plan(problem)
            plan = f"{choice.source} {describe_plan(choice.plan)}"
            each.append({"problem": describe_problem(problem), "plan": plan} | row_figures(row))
            print(each[-1], file=sys.stderr)
        figures = {"problems": len(rows)} | speedups(rows)
        layer = [gemm for gemm in problems if gemm.m == 16 and (gemm.n, gemm.k) in LAYER]
        if len(layer) == len(LAYER):
            layers = zip(*([calls(gemm, t)[0] for t in on_copies(gemm, LAYERS)] for gemm in layer), strict=True)
            figures["layers"] = row_figures(contest([launch for launches in layers for launch in launches]))
        benchmark = "streamed_compile" if arguments.compile else "streamed"
        save(benchmark, Path(suite).stem, figures | {"each": each}, runtime.target.id)


if __name__ == "__main__":
    main()
