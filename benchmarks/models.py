"""Training steps of whole models: PyTorch's default, cudnn.benchmark and pretune, each in a fresh process.

    python -m benchmarks.models record resnet50 gpt2 > models.jsonl
    pretune tune models.jsonl
    python -m benchmarks.models train resnet50 gpt2
    python -m benchmarks.models serve
    python -m benchmarks.models whole mobilenet_v2 unet2d decoder convnext_t llama-small --tune standard:2m --top 15

`whole` records, tunes and times the steps of benchmarks/whole_steps.py: eager (`default`, `pretune`) and compiled
(`compile`, and `both` with pretune). All compile at the same time, so first steps are longer than they would be alone.

The processes stay alive and take turns, so their steady steps are interleaved. Each has its own compiler caches. The
first step is timed from just before pretune is imported, with PyTorch, the model and the CUDA context ready.
`issue_ms` is the host's time to issue one step: a case is GPU-bound where that is well below `step_ms`.
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, nullcontext
from operator import itemgetter
from pathlib import Path
from statistics import median, quantiles

from benchmarks.common import gpu_target, in_turn, parser_for, pretune_command, relative_error
from benchmarks.remote import Remote, wait_until_ready
from benchmarks.saving import save

ROUNDS, TURN_MS, REQUESTS_IN_A_TURN = 15, 160, 20
# In steps. pretune's include those in which operators are judged, and "again" is a second process with the default.
WARM_UP = {"default": 8, "benchmark": 8, "pretune": 64, "again": 64}
COMPILED_WARM_UP = {"compile": 8, "both": 24, "max-autotune": 8}


class Trainer:
    """Lives in a process of its own."""

    def __init__(self, case, mode, device="cuda"):
        import torch

        from benchmarks import architectures

        self.torch, self.architectures, self.case, self.mode = torch, architectures, case, mode
        self.device, self.synchronize = device, getattr(torch, device).synchronize
        architectures.build(case, "meta")  # the imports

    def load(self):
        self.torch.backends.cudnn.benchmark = self.mode == "benchmark"
        self.model, self.x = self.architectures.build(self.case, self.device)
        self.optimizer = self.torch.optim.SGD(self.model.parameters(), lr=1e-6)
        self.synchronize()
        self.outside_before = self.outside_bytes()

    def compile_s(self, records):
        """The first step's time. Its memory is given back, since the process then waits."""
        self.load()
        self.model.compile(mode="max-autotune-no-cudagraphs" if self.mode == "max-autotune" else None)
        with self.recording() if records else nullcontext():
            taken = self.first_step_s()
        if self.mode == "both" and not records:
            self.off_over_on(1)  # which may compile another graph
        self.optimizer.zero_grad()
        self.torch.cuda.empty_cache()
        return taken

    @contextmanager
    def recording(self):
        """In this process, since another would have to compile too."""
        from pretune.programs.recording import collect
        from pretune.torch import control
        from pretune.torch.measure.recording import Recorder

        with tempfile.TemporaryDirectory() as folder:
            control.recorder = Recorder(Path(folder)).counter
            yield
            control.current.close(quietly=True)
            control.recorder = None
            self.calls = collect(Path(folder)).calls

    def recorded(self):
        return self.calls

    def difference(self):
        """The relative difference that pretune makes to the compiled output and to all gradients."""
        found = []
        for on in (False, True):
            sys.modules["pretune.torch.control"].current.switch(on=on)
            found.append(self.results(self.model, self.x))
        return [round(relative_error(ours, theirs), 5) for theirs, ours in zip(*found, strict=True)]

    def results(self, model, x):
        model.zero_grad()
        output = self.architectures.forward_and_backward(model, x).detach().float()
        gradients = [each.grad.float().flatten() for each in model.parameters() if each.grad is not None]
        return (output, self.torch.cat(gradients)) if gradients else (output,)

    def outside_bytes(self):
        """GPU memory that is not this process's allocator's."""
        free, total = self.torch.cuda.mem_get_info() if self.device == "cuda" else (0, 0)
        return total - free - self.torch.cuda.memory_reserved()

    def outside_mib(self):
        """Code, handles and graphs, if no other process has run since `load`."""
        return self.outside_bytes() - self.outside_before >> 20

    def first_step_s(self):
        start = time.perf_counter()
        self.enable()
        self.step_ms(1)
        return time.perf_counter() - start

    def enable(self, **options):
        if self.mode in ("pretune", "both"):
            import pretune.torch

            pretune.torch.enable(device=self.device, **options)

    def step_ms(self, steps):
        if self.device == "cuda":
            self.torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        for _ in range(steps):
            self.step()
        self.synchronize()
        return (time.perf_counter() - start) * 1e3 / steps

    def off_over_on(self, steps):
        """pretune's speedup within this process. Two that wait for the host can differ by more than that."""
        taken = []
        for on in (False, True):
            sys.modules["pretune.torch.control"].current.switch(on=on)
            self.step_ms(1)
            taken.append(self.step_ms(steps))
        return taken[0] / taken[1]

    def issue_ms(self):
        start = time.perf_counter()
        self.step()
        issued = time.perf_counter()
        self.synchronize()
        return (issued - start) * 1e3

    def step(self):
        if getattr(self.model, "labels", True) is None:  # inference
            self.model.run(self.x)
            return
        self.optimizer.zero_grad()
        self.architectures.forward_and_backward(self.model, self.x)
        self.optimizer.step()

    def peak_mib(self):
        return self.torch.cuda.max_memory_allocated() >> 20

    def top_kernels(self, count):
        """Lines for those that take the most of one step. With no GPU they are for operators."""
        kind = self.device.upper()
        with self.torch.profiler.profile(activities=[getattr(self.torch.profiler.ProfilerActivity, kind)]) as profile:
            self.step_ms(1)
        own_us = "self_device_time_total" if self.device == "cuda" else "self_cpu_time_total"
        events = (each for each in profile.key_averages() if each.device_type.name == kind)
        found = sorted(((getattr(each, own_us) / 1e3, each.count, each.key) for each in events), reverse=True)
        total = (sum(each[0] for each in found), sum(each[1] for each in found), "all")
        names = ("void ", "at::native::", "(anonymous namespace)::")
        return [f"{ms:8.2f} ms {calls:5} {without(names, name):.130}" for ms, calls, name in [total, *found[:count]]]

    def stats(self):
        replayed, graphs = sys.modules["pretune.torch.control"].current.router.replay_counts()
        return sys.modules["pretune.torch"].stats() | {"launches_replayed": replayed, "graphs": graphs}

    def errors(self):
        """The relative error of the output and of all gradients, against f32, with pretune and without."""
        torch, found = self.torch, {}
        torch.backends.cudnn.conv.fp32_precision = torch.backends.cuda.matmul.fp32_precision = "ieee"
        for way in ("pretune", "default", "f32"):
            self.enable(hand_back=False) if way == "pretune" else sys.modules["pretune.torch"].disable()
            model = self.model.float() if way == "f32" else self.model
            model.autocast = way != "f32" and getattr(model, "autocast", False)
            x = self.x.float() if way == "f32" and self.x.is_floating_point() else self.x
            found[way] = self.results(model, x)
        return {
            way: [round(relative_error(ours, right), 5) for ours, right in zip(found[way], found["f32"], strict=True)]
            for way in ("pretune", "default")
        }

    def latencies_ms(self, batches):
        self.model.eval()
        times = []
        with self.torch.inference_mode():
            for batch in batches:
                start = time.perf_counter()
                self.model(self.x[:batch])
                self.torch.cuda.synchronize()
                times.append((time.perf_counter() - start) * 1e3)
        return times


def without(parts, text):
    for part in parts:
        text = text.replace(part, "")
    return text


def train(cases, modes, turns=ROUNDS):
    gpu = gpu_target()
    with ExitStack() as stack:
        everyone = {
            # cudnn.benchmark changes nothing in a model with no convolution.
            case: {
                mode: Remote(stack, Trainer, case, mode)
                for mode in modes
                if mode != "benchmark" or not case.startswith(("gpt", "llama"))
            }
            for case in cases
        }
        wait_until_ready(everyone.values())
        for case, remotes in everyone.items():
            save("models", case, contest(remotes, turns), gpu)
            for remote in remotes.values():
                remote.end()


def whole(arguments):
    """Returns whether every case ran."""
    cases, device, failed = arguments.cases, arguments.device, []
    gpu = gpu_target() if device == "cuda" else None
    modes = ["default", "pretune", *["again"] * arguments.control] * arguments.eager
    modes += ["compile", "both", *["max-autotune"] * arguments.max_autotune] * arguments.compile
    compiled = [(case, mode) for case in cases for mode in modes if mode in COMPILED_WARM_UP]
    caches = {side: arguments.caches.joinpath(*side) for side in compiled if arguments.caches}
    compiled_before = {side for side, folder in caches.items() if folder.exists()}
    with ExitStack() as stack, ThreadPoolExecutor(4 * len(cases)) as pool:
        everyone = {
            case: {mode: Remote(stack, Trainer, case, mode, device, caches=caches.get((case, mode))) for mode in modes}
            for case in cases
        }
        recorder = "both" if arguments.tune else None
        compiles = {
            (case, mode): pool.submit(everyone[case][mode], "compile_s", mode == recorder) for case, mode in compiled
        }
        eager = cases * bool(arguments.tune and arguments.eager)
        steps = list(pool.map(recorded, eager, [device] * len(eager)))
        wait(compiles.values(), arguments.compile_limit)
        for (case, mode), future in compiles.items():
            if not future.done() or future.exception():
                print(f"{case} did not compile ({mode})", file=sys.stderr)
                everyone[case].pop(mode).kill()
                failed.append(case)
            elif mode == recorder:
                steps.append(everyone[case][mode]("recorded"))
        for way in arguments.tune:
            tune(steps, device, *way.split(":"))
        for case, remotes in filter(itemgetter(1), everyone.items()):
            try:
                row = contest(remotes, arguments.turns, arguments.top)
                for mode in COMPILED_WARM_UP.keys() & remotes:
                    name = "cached_first_step_s" if (case, mode) in compiled_before else "first_step_s"
                    row.setdefault(name, {})[mode] = round(compiles[case, mode].result(), 1)
                save("models", case if arguments.eager else f"{case}, compiled", row, gpu)
            except (EOFError, OSError):  # its process has printed the cause
                failed.append(case)
            for remote in remotes.values():
                remote.kill()
    return not failed


def recorded(case, device):
    """The problems of one step, with their calls."""
    from pretune.workloads import read_workloads

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "step.jsonl")
        step = sys.executable, "-m", "benchmarks.models", "once", case, "--device", device
        subprocess.run(pretune_command("run", "--device", device, "--record", path, "--", *step), check=False)
        return read_workloads([str(path)]).calls if path.exists() else {}


def tune(steps, device, effort, budget=None):
    """A budget is spent as if all the steps took equally long. Jobs that fail are left to PyTorch."""
    from pretune.producer.estimate import Estimator
    from pretune.schema.problem import problem_fields

    shares, estimator = Counter(), Estimator("any GPU")
    for step in steps:
        step_us = sum(calls * estimator.likely_and_least_us(problem)[0] for problem, calls in step.items())
        shares.update({problem: calls * 1e4 / step_us for problem, calls in step.items()})
    lines = "\n".join(json.dumps(problem_fields(problem) | {"per_step": share}) for problem, share in shares.items())
    options = ["--effort", effort, "--device", "0" if device == "cuda" else "cpu", *["--budget", budget] * bool(budget)]
    command = pretune_command("tune", "-", *options)
    if subprocess.run(command, input=lines, text=True, stdout=sys.stderr, check=False).returncode == 2:
        sys.exit("the recorded problems were refused")


def contest(remotes, turns=ROUNDS, top=0):
    """Speedups are over the first of the contenders."""
    row, first = defaultdict(dict), next(iter(remotes))
    for mode, remote in remotes.items():
        if mode in COMPILED_WARM_UP:
            remote("enable")
            remote("step_ms", COMPILED_WARM_UP[mode])
            continue
        remote("load")
        row["first_step_s"][mode] = round(remote("first_step_s"), 2)
        remote("step_ms", WARM_UP[mode])
        row["outside_mib"][mode] = remote("outside_mib")
    steps = max(3, round(TURN_MS / remotes[first]("step_ms", 2)))
    issued, times, own_ratios = defaultdict(list), defaultdict(list), []
    for turn in range(turns):
        for mode in in_turn(remotes, turn):
            issued[mode].append(remotes[mode]("issue_ms"))
            times[mode].append(remotes[mode]("step_ms", steps))
            if mode == "both":
                own_ratios.append(remotes[mode]("off_over_on", steps))
    for mode, remote in remotes.items():
        ratios = [a / b for a, b in zip(times[first], times[mode], strict=True)]
        row["issue_ms"][mode], row["step_ms"][mode] = round(median(issued[mode]), 1), round(median(times[mode]), 2)
        row["speedup"][mode] = round(median(ratios), 3)
        row["speedup_quartiles"][mode] = [round(each, 3) for each in quantiles(ratios)[::2]]
        row["peak_mib"][mode] = remote("peak_mib")
    print(json.dumps({name: row[name] for name in ("step_ms", "peak_mib")}), file=sys.stderr)
    for mode in [mode for mode in ("pretune", "compile", "both") if top and mode in remotes]:
        print(f"{mode}:", *remotes[mode]("top_kernels", top), sep="\n", file=sys.stderr)
    if both := remotes.get("both"):
        row["speedup_over_itself_switched_off"] = round(median(own_ratios), 3)
        row |= {"compiled_calls": both("stats"), "compiled_difference": both("difference")}
    if eager := remotes.get("pretune"):
        row |= {"calls": eager("stats"), "errors": eager("errors")}
    return {"first_step_s": {}, **row}


def serve(requests=600, largest=128):
    """ResNet-50 inference on random batch sizes, each new the first time it comes, with lookups that never wait."""
    with ExitStack() as stack:
        remotes = {mode: Remote(stack, Trainer, "resnet50", mode) for mode in ("default", "pretune", "again")}
        wait_until_ready([remotes])
        return serve_in_turn(remotes, requests, largest)


def serve_in_turn(remotes, requests, largest):
    rng = random.Random(0)
    batches, times = [rng.randint(1, largest) for _ in range(requests)], {mode: [] for mode in remotes}
    for remote in remotes.values():
        remote("load")
        remote("enable", wait=False)
        remote("latencies_ms", [largest] * 3)
    for start in range(0, requests, REQUESTS_IN_A_TURN):
        for mode, remote in remotes.items():
            times[mode] += remote("latencies_ms", batches[start : start + REQUESTS_IN_A_TURN])
    figures = {"calls": remotes["pretune"]("stats")}
    for mode, taken in times.items():
        again = [ms for place, ms in enumerate(taken) if batches.index(batches[place]) < place]
        figures[mode] = {
            name: {"p50_ms": round(median(some), 2), "p99_ms": round(quantiles(some, n=100)[98], 2)}
            for name, some in (("all", taken), ("sizes_seen_before", again))
        }
    return figures


def record(cases):
    import pretune.torch
    from benchmarks import architectures
    from pretune.schema.problem import workload_line

    counts = Counter()
    for case in cases:
        counts.update(pretune.torch.problems(*architectures.build(case, "meta"), training=True))
    sys.stdout.buffer.writelines(workload_line(*item) for item in counts.items())


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("action", choices=["record", "train", "serve", "whole", "once"])
    parser.add_argument("cases", nargs="*", help="names from benchmarks/architectures.py and whole_steps.py")
    parser.add_argument("--no-benchmark", action="store_true", help="leave cudnn.benchmark out")
    parser.add_argument("--control", action="store_true", help="run the default twice, to show the noise")
    parser.add_argument("--turns", type=int, default=ROUNDS, help="host-bound steps vary, and need more")
    group = parser.add_argument_group("options of `whole`")
    passes = "passes such as quick standard:2m; with none, the plans that are there are taken"
    group.add_argument("--tune", nargs="*", default=["standard"], metavar="EFFORT[:TIME]", help=passes)
    group.add_argument("--compile-limit", type=float, metavar="S", help="leave out whoever takes longer to compile")
    group.add_argument("--caches", type=Path, metavar="FOLDER", help="keep each side's compiler cache for later runs")
    group.add_argument("--no-compile", dest="compile", action="store_false", help="leave torch.compile out")
    group.add_argument("--no-eager", dest="eager", action="store_false", help="time only the compiled steps")
    group.add_argument("--max-autotune", action="store_true", help="add that mode, without its CUDA graphs")
    group.add_argument("--top", type=int, default=0, metavar="N", help="print the step's N longest kernels")
    group.add_argument("--device", default="cuda", choices=["cuda", "cpu"], help="cpu tries it out at tiny sizes")
    arguments = parser.parse_args()
    if arguments.action == "whole":
        sys.exit(not whole(arguments))
    elif arguments.action == "once":
        trainer = Trainer(*arguments.cases, "default", arguments.device)
        trainer.load()
        trainer.step_ms(1)
    elif arguments.action == "train":
        wanted = {"benchmark": not arguments.no_benchmark, "again": arguments.control}
        train(arguments.cases, [mode for mode in WARM_UP if wanted.get(mode, True)], arguments.turns)
    elif arguments.action == "serve":
        gpu = gpu_target()
        save("models", "serve", serve(), gpu)
    else:
        record(arguments.cases)
