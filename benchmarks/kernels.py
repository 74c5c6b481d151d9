"""Kernel times of cached plans beside PyTorch's default, cudnn.benchmark, nvmath's autotuner and torch.compile.

    pretune tune benchmarks/suites/everyday.jsonl
    python -m benchmarks.kernels benchmarks/suites/everyday.jsonl [--compile]

Contenders share their tensors and run in turn, queued behind a blocking kernel, so host time is left out. PyTorch's
default runs twice: the two times' difference is the noise. `pretune` is the plan that a `Runtime` runs, and `enabled`
is PyTorch's own call with pretune enabled, which serves that plan only where it beats the baseline.

For the ops of benchmarks/memory_bound.py, `floor_us` is the time to move the bytes that the algorithm must, at the
bandwidth of a large copy. Their peers are torch.compile's default mode and, if they are installed, Liger and QuACK.

Each suite's figures are saved in kernels.json, or with --compile in kernels_compile.json (see benchmarks/saving.py).
"""

import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

import torch
from msgspec.structs import replace

import pretune
import pretune.torch
from benchmarks import memory_bound
from benchmarks.common import check_result, in_turn, parser_for
from benchmarks.saving import save
from pretune.ops.attention import baseline as attention
from pretune.ops.pool import baseline as pool
from pretune.schema.dtypes import numpy_dtype
from pretune.schema.plan import describe_plan
from pretune.schema.problem import describe_problem
from pretune.search.measure.devices import open_profiler
from pretune.torch import control
from pretune.torch.internals import TORCH_DTYPES
from pretune.workloads import read_workloads

ROUNDS = 11
FLOOR = 0.98
PAUSE_S = 0.005
PEERS = ("compile", "liger", "quack")


def allow_tf32(problem):
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = problem.dtype == "tf32"


def random_tensor(operand, scale=1):
    values = torch.randn(operand.span, device="cuda") * scale
    return values.to(TORCH_DTYPES[operand.dtype]).as_strided(operand.shape, operand.strides)


def random_tensors(problem):
    terms, tensors = max(1, problem.flops // 2 // problem.result.size), {}
    for operand in problem.operands():
        tensors[operand.name] = random_tensor(operand, terms**-0.25 if operand in problem.sources else 1)
    if "indices" in tensors:
        tensors["indices"].copy_(in_pytorch(replace(problem, direction="forward"))(tensors)[1])
    if isinstance(problem, pretune.Gemm) and problem.batch == 1:
        return {name: tensor.squeeze(0) for name, tensor in tensors.items()}
    return tensors


def in_pytorch(problem):
    """The problem as a PyTorch user writes it."""
    if isinstance(problem, pretune.Gemm):
        return lambda t: torch.addmm(t["bias"], t["a"], t["b"]) if "bias" in t else t["a"] @ t["b"]
    if isinstance(problem, pretune.Pool):
        return lambda t: pool.calls(problem, t)[0]()
    if isinstance(problem, pretune.Attention):
        return lambda t: attention.calls(problem, t)[0]()
    padding = [before for before, _ in problem.padding]
    window = (list(problem.stride), padding, list(problem.dilation), False, [0] * len(padding), problem.groups)
    if problem.direction != "forward":
        wanted = int(problem.direction == "backward_filter")
        mask = [wanted == 0, wanted == 1, False]
        return lambda t: torch.ops.aten.convolution_backward(t["y"], t["x"], t["w"], None, *window, mask)[wanted]
    activation = {
        "identity": lambda y: y,
        "relu": torch.relu,
        "leaky_relu": partial(torch.nn.functional.leaky_relu, negative_slope=problem.negative_slope),
        "sigmoid": torch.sigmoid,
        "swish": torch.nn.functional.silu,
    }[problem.activation]
    before, after = (problem.residual == where for where in ("before_activation", "after_activation"))

    def forward(t):
        y = torch.convolution(t["x"], t["w"], t.get("bias"), *window)
        y = activation(y + t["residual"] if before else y)
        return y + t["residual"] if after else y

    return forward


def in_pretune(runtime, problem, tensors):
    import cupy

    t = {}
    for operand in problem.operands():
        tensor = tensors[operand.name]
        memory = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(tensor.data_ptr(), operand.nbytes, tensor), 0)
        strides = [stride * tensor.itemsize for stride in tensor.stride()]
        t[operand.name] = cupy.ndarray(tuple(tensor.shape), numpy_dtype(operand.dtype), memory, strides)
    options = {"tf32": problem.dtype == "tf32"}
    if isinstance(problem, pretune.Gemm):
        return partial(
            runtime.matmul, t["a"], t["b"], out=t["d"], epilogue=problem.epilogue, bias=t.get("bias"), **options
        )
    if isinstance(problem, pretune.Pool):  # a maximum writes its indices, as PyTorch's does
        options = {
            name: getattr(problem, name) for name in ("mode", "window", "stride", "padding", "ceil", "count_padding")
        }
        if problem.direction == "backward":
            return partial(
                runtime.pool_backward, t["y"], problem.input, indices=t.get("indices"), out=t["x"], **options
            )
        return partial(runtime.pool, t["x"], out=t["y"], return_indices="indices" in t, **options)
    options |= {name: getattr(problem, name) for name in ("stride", "padding", "dilation", "groups")}
    if problem.direction == "backward_data":
        return partial(runtime.conv_backward_data, t["y"], t["w"], problem.input, out=t["x"], **options)
    if problem.direction == "backward_filter":
        return partial(runtime.conv_backward_filter, t["x"], t["y"], problem.weight, out=t["w"], **options)
    options |= {"activation": problem.activation, "negative_slope": problem.negative_slope}
    options |= {"bias": t.get("bias"), "residual": t.get("residual"), "residual_at": problem.residual}
    return partial(runtime.conv, t["x"], t["w"], out=t["y"], **options)


def in_nvmath(problem, tensors, stack):
    import nvmath

    kinds = nvmath.linalg.advanced.MatmulComputeType
    compute = {"tf32": kinds.COMPUTE_32F_FAST_TF32, "f64": kinds.COMPUTE_64F}.get(problem.dtype, kinds.COMPUTE_32F)
    stream = torch.cuda.current_stream()
    options = {"compute_type": compute}
    matmul = stack.enter_context(
        nvmath.linalg.advanced.Matmul(tensors["a"], tensors["b"], options=options, stream=stream)
    )
    matmul.plan(stream=stream)
    matmul.autotune(stream=stream)
    return partial(matmul.execute, stream=stream)


def measure(profiler, runtime, problem, second_thread=None, with_tuners=False, with_compile=False):
    if memory_bound.covers(problem):
        return in_turns(profiler, memory_bound.contenders(profiler, runtime, problem, with_compile))
    allow_tf32(problem)
    tensors, function = random_tensors(problem), in_pytorch(problem)
    launches = {"default": partial(function, tensors)}
    if problem.op == "attention":  # a `Runtime` poses no call of five axes
        launches["pretune"] = memory_bound.launcher(profiler, problem, runtime.plan(problem)._executable, tensors)
    else:
        launches["pretune"] = in_pretune(runtime, problem, tensors)
    launches["enabled"] = launches["again"] = launches["default"]
    # PyTorch 2.11 misplaces a padded average's gradient if the channels are last.
    right = function({name: each.contiguous() for name, each in tensors.items()} if problem.op == "pool" else tensors)
    right = (right[0] if isinstance(right, tuple) else right).float()
    launches["pretune"]()
    check_result(tensors[problem.result.name], right.view(tensors[problem.result.name].shape))
    with ExitStack() as stack:
        if with_tuners and isinstance(problem, pretune.Gemm):
            launches["tuner"] = in_nvmath(problem, tensors, stack)
        elif with_tuners and problem.op != "attention":
            # PyTorch keeps its choices for each thread, so another thread can hold the benchmark's.
            torch.backends.cudnn.benchmark = True
            launches["tuner"] = lambda: second_thread.submit(function, tensors).result()
            launches["tuner"]()
            torch.backends.cudnn.benchmark = False
        if with_compile:
            torch.compiler.reset()  # CUDA graphs would add copies of the inputs, and save only host time
            launches["compile"] = partial(
                torch.compile(function, mode="max-autotune-no-cudagraphs", dynamic=False), tensors
            )
        return in_turns(profiler, launches)


def in_turns(profiler, launches):
    """Each contender's microseconds, with L2 warm and flushed."""
    for name, launch in launches.items():
        switch(name == "enabled")
        launch()
    switch(False)
    default_us = profiler.time_us(launches["default"], 2)[-1]
    repeats, times = max(1, min(12, round(500 / default_us))), {name: ([], []) for name in launches}
    for turn in range(ROUNDS if default_us < 1e5 else 1):
        names = list(launches)[turn % len(launches) :] + list(launches)[: turn % len(launches)]
        for name in in_turn(names, turn):
            switch(name == "enabled", PAUSE_S if repeats == 1 else 0.0)
            times[name][0].append(profiler.time_us(launches[name], 2, repeats)[-1])
            times[name][1].append(median(profiler.time_us(launches[name], min(3, repeats), flush=True)))
    switch(False)
    return {name: [round(median(taken), 2) for taken in pair] for name, pair in times.items()}


def summary(rows):
    """Each contender's speedup over PyTorch's default. `warm` and `flushed` are geometric means, by the state of L2."""
    figures = {"problems": len(rows)}
    for name in dict.fromkeys(name for row in rows for name in row["us"] if name != "default"):
        timed = [row for row in rows if name in row["us"]]
        warm, flushed = ([speedup(row, name, state) for row in timed] for state in (0, 1))
        found = {"warm": geometric_mean(warm), "flushed": geometric_mean(flushed), "median": median(warm)}
        if multiples := [row["times_floor"][name] for row in timed if "floor_us" in row]:
            found |= {"times_floor": geometric_mean(multiples), "most_times_floor": max(multiples)}
        if name in PEERS:  # on how many of those that it ran the plan is level with it or ahead
            level = sum(speedup(row) >= FLOOR * speedup(row, name) for row in timed)
            found |= {"problems": len(timed), "pretune_level": level}
        figures[name] = {key: round(value, 3) for key, value in (found | {"least": min(warm)}).items()}
    return figures


def suite_figures(rows):
    """A summary of all the rows and of each op's, and then each problem's own figures."""
    ops = {op: [row for row in rows if row["op"] == op] for op in dict.fromkeys(row["op"] for row in rows)}
    behind = {name: [row["problem"] for row in rows if is_behind(row, name)] for name in ("pretune", "enabled")}
    each = [row | {"speedup": {name: round(speedup(row, name), 3) for name in list(row["us"])[1:]}} for row in rows]
    return {name: summary(some) for name, some in ({"all": rows} | ops).items()} | {"behind": behind, "each": each}


def switch(on, pause_s=0.0):
    """It takes milliseconds. A long kernel runs otherwise after the GPU has rested, so all contenders rest as long."""
    until = time.perf_counter() + pause_s
    control.current.switch(on=on)
    while time.perf_counter() < until:
        pass


def speedup(row, name="pretune", state=0):
    return row["us"]["default"][state] / row["us"][name][state]


def is_behind(row, name):
    """Slower than PyTorch by more than FLOOR and the noise allow, and on the rerun too if there was one."""
    spread = abs(speedup(row, "again") - 1)
    return speedup(row, name) < min(FLOOR, 1 - spread) and ("rerun" not in row or is_behind(row["rerun"], name))


@contextmanager
def on_one_stream(device="cuda"):
    """A profiler and a runtime that share a stream with PyTorch. pretune is enabled, and off until `switch`."""
    index = 0 if device == "cuda" else device
    profiler, runtime = open_profiler(index), pretune.Runtime(device=index)
    pretune.torch.enable(hand_back=False, device=device)
    switch(False)
    with ExitStack() as stack:
        if device == "cuda":
            import cupy

            profiler.stream = stack.enter_context(cupy.cuda.Stream(non_blocking=True)).ptr
            stack.enter_context(torch.cuda.stream(torch.cuda.ExternalStream(profiler.stream)))
        yield profiler, runtime
    pretune.torch.disable()


def row_of(item, runtime, measured, bandwidth_gbs):
    problem, choice = item.problem, runtime.plan(item.problem)
    assert choice.source == "cache", "it is not tuned: run `pretune tune` on the suite first"
    row = {"name": item.name, "op": problem.op, "direction": getattr(problem, "direction", "forward")}
    row |= {"problem": describe_problem(problem), "plan": describe_plan(choice.plan, brief=True)}
    misses, row["us"] = runtime.stats()["misses"], measured(problem)
    if is_behind(row, "pretune") or is_behind(row, "enabled"):
        row["rerun"] = {"us": measured(problem)}
    assert runtime.stats()["misses"] == misses, "a call was not served from the cache"
    words = [f"{speedup(row):6.3f} {speedup(row, 'enabled'):6.3f} {row['us']['pretune'][0]:9.1f} us"]
    if memory_bound.covers(problem):
        row["floor_us"] = floor_us = memory_bound.bytes_to_move(problem) / bandwidth_gbs / 1e3
        row["times_floor"] = {name: round(warm / floor_us, 2) for name, (warm, _) in row["us"].items()}
        words += [f"{row['times_floor']['pretune']:.2f}x floor"]
    words += [f"{name} {row['us'][name][0]:.1f} us" for name in PEERS if name in row["us"]]
    print(*words, row["problem"], sep="  ", file=sys.stderr)
    return row


def main():
    parser = parser_for(__doc__)
    parser.add_argument("suites", nargs="+")
    parser.add_argument("--compile", action="store_true", help="add torch.compile, which takes minutes")
    parser.add_argument("--no-tuners", dest="tuners", action="store_false", help="leave cudnn.benchmark and nvmath out")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"], help="cpu tries the memory-bound ops out")
    arguments, failed = parser.parse_args(), 0
    suites = {suite: read_workloads([suite]).items for suite in arguments.suites}
    with ExitStack() as stack:
        ahead = [item.problem for items in suites.values() for item in items if memory_bound.covers(item.problem)]
        if arguments.compile and ahead:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            memory_bound.compile_ahead(ahead, arguments.device, folder)
        profiler, runtime = stack.enter_context(on_one_stream(arguments.device))
        streams = getattr(torch, arguments.device)
        thread = stack.enter_context(ThreadPoolExecutor(1, "", torch.cuda.set_stream, [streams.current_stream()]))
        bandwidth_gbs = memory_bound.bandwidth_gbs(profiler)
        print(f"{runtime.target.id}, PyTorch {torch.__version__}, {bandwidth_gbs} GB/s")
        options = {"second_thread": thread, "with_tuners": arguments.tuners, "with_compile": arguments.compile}
        for suite, items in suites.items():
            rows, left_out = [], []
            for item in items:
                try:
                    rows.append(row_of(item, runtime, partial(measure, profiler, runtime, **options), bandwidth_gbs))
                except Exception:
                    switch(False)
                    left_out.append(describe_problem(item.problem))
                    print(f"{left_out[-1]} failed: {traceback.format_exc(-3)}", file=sys.stderr)
            failed += len(left_out)
            figures = suite_figures(rows) | ({"failed": left_out} if left_out else {})
            if rows:
                save(
                    "kernels_compile" if arguments.compile else "kernels", Path(suite).stem, figures, runtime.target.id
                )
    sys.exit(f"{failed} problems failed" if failed else 0)


if __name__ == "__main__":
    main()
