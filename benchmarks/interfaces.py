"""One call of each op as users make it, host time included: through eager PyTorch, torch.compile and a `Runtime`.

    python -m benchmarks.interfaces

It records the calls, tunes them, and then times them in turns in this process. A small call waits for the host, and a
large one for the GPU. A compiled call is compared with itself while pretune is off, and a `Runtime`'s with PyTorch's
eager call. The sizes are in no suite. `--device cpu` tries the script on the small ones.
"""

import subprocess
import sys
import tempfile
from functools import partial
from importlib import import_module
from operator import truediv
from pathlib import Path
from statistics import median

import torch
from torch import nn
from torch.nn import functional

import pretune
import pretune.torch
from benchmarks.common import check_result, gpu_target, in_turn, parser_for, pretune_command
from benchmarks.ranges import written
from benchmarks.saving import save
from pretune.torch import control
from pretune.torch.measure.stopwatch import when_idle
from tests.support.pytorch import recorded

TURNS, TURN_S, WARM_UP = 15, 0.004, 5200  # the last in calls, within which an override is judged


def calls(runtime, array, device, *, large):
    """For each op: the module or function, its inputs, and the same call of a `Runtime`."""
    dtype = torch.float16 if device == "cuda" else torch.float32
    randn, n, tokens = partial(torch.randn, device=device, dtype=dtype), *((48, 6000) if large else (1, 24))
    maps, rows = randn(n, 80, *[72 if large else 18] * 2).to(memory_format=torch.channels_last), randn(tokens, 1280)
    conv = nn.Conv2d(80, 80, 3, padding=1, bias=False).to(device, dtype, memory_format=torch.channels_last)
    linear, norm = nn.Linear(1280, 3400).to(device, dtype), nn.LayerNorm(1280).to(device, dtype)
    logits, labels = randn(tokens, 32100), torch.randint(32100, (tokens,), device=device)
    heads = [randn(8 if large else 1, 10, 1500 if large else 24, 64) for _ in range(3)]
    x, a, w, b = map(array, (maps, rows, linear.weight, linear.bias))
    affine = {name: array(each) for name, each in norm.named_parameters()}
    yield "conv", conv, [maps], partial(runtime.conv, x, array(conv.weight), padding=1)
    yield "gemm", linear, [rows], partial(runtime.matmul, a, w.T, epilogue="bias", bias=b)
    yield "norm", norm, [rows], partial(runtime.norm, a, kind="layer", **affine)
    yield "pool", nn.MaxPool2d(3, 2, 1), [maps], partial(runtime.pool, x, mode="max", window=3, stride=2, padding=1)
    enlarge = nn.Upsample(scale_factor=2, mode="bilinear")
    yield "resize", enlarge, [maps], partial(runtime.resize, x, mode="linear", scale=2)
    loss = partial(runtime.cross_entropy, array(logits), array(labels))
    yield "cross_entropy", nn.CrossEntropyLoss(), [logits, labels], loss
    yield "attention", functional.scaled_dot_product_attention, heads, partial(runtime.attention, *map(array, heads))


def cases(runtime, device):
    arrays = import_module("cupy" if device == "cuda" else "numpy")
    for size in ("small", "large")[: 1 + (device == "cuda")]:
        made = calls(runtime, lambda tensor: arrays.from_dlpack(tensor.detach()), device, large=size == "large")
        for op, function, inputs, ours in made:
            compiled = torch.compile(lambda *given, f=function: f(*given), dynamic=False)
            yield f"{op}, {size}", partial(function, *inputs), partial(compiled, *inputs), ours


def measure(eager, compiled, ours, device):
    """Median microseconds of a call, and the ratios of the same turn's times."""
    right, taken = eager().float(), {}
    check_result(torch.from_dlpack(ours()), right)
    repeats = max(5, round(TURN_S / microseconds(eager, 5) * 1e6))
    for name, call in (("eager", eager), ("compiled", compiled)):
        pretune.torch.enable(device=device)
        check_result(call(), right)
        microseconds(call, WARM_UP if repeats > 40 else 70)
        ways = {f"{name}, pretune": call, name: call} | ({"runtime": ours, "again": eager} if name == "eager" else {})
        for way in (way for turn in range(TURNS) for way in in_turn(ways, turn)):
            control.current.switch(on=(is_on := way.endswith("pretune")))
            (control.current.gates.install if is_on or name == "compiled" else control.current.gates.remove)()
            ways[way]()
            taken.setdefault(way, []).append(microseconds(ways[way], repeats))
        pretune.torch.disable()

    def speedup(theirs, way):
        return round(median(map(truediv, taken[theirs], taken[way])), 3)

    speedups = {name: speedup(name, f"{name}, pretune") for name in ("eager", "compiled")}
    speedups |= {"runtime": speedup("eager", "runtime"), "control": speedup("eager", "again")}
    return {"us": {way: round(median(times), 1) for way, times in taken.items()}, "speedup": speedups}


def microseconds(call, repeats):
    began = when_idle()
    for _ in range(repeats):
        call()
    return (when_idle() - began) * 1e6 / repeats


@torch.no_grad()
def main(folder, device, effort):
    torch._dynamo.config.recompile_limit = 64
    runtime = pretune.Runtime(device=0 if device == "cuda" else device)
    found = list(cases(runtime, device))
    problems = recorded(device, lambda: [call() for _, *both, _ in found for call in both])[1]
    workload, where = written(folder / "calls.jsonl", problems), "0" if device == "cuda" else device
    subprocess.run(
        pretune_command("tune", workload, "--effort", effort, "--device", where), stdout=sys.stderr, check=True
    )
    gpu = gpu_target() if device == "cuda" else None
    for name, *ways in found:
        save("interfaces", name, measure(*ways, device), gpu)


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--effort", default="standard")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), arguments.device, arguments.effort)
