"""Host time of eager programs: of one layer, and of whole steps that wait for the host.

    python -m benchmarks.host_time layers
    python -m benchmarks.host_time record > small.jsonl
    pretune tune small.jsonl --effort quick
    python -m benchmarks.host_time models

PyTorch, pretune and PyTorch again take turns in this process, so `control` is the noise in `speedup`. Turns are short,
since a shared host's speed can halve within a second. A model's turns begin at its third step with pretune, unless it
is replayed. A served layer runs the libraries' first choice under a made-up time, since only its launch is measured.
`--device cpu` tries the script on tiny models.
"""

import os
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path
from statistics import median

import pytest
import torch
from torch import nn

import pretune.torch
from benchmarks.common import gpu_target, in_turn, parser_for
from benchmarks.saving import save
from pretune.schema.problem import workload_line
from pretune.torch import control
from pretune.torch.measure.stopwatch import when_idle
from tests.support.pytorch import recorded, winners
from tests.support.tuning import keep

DEPTH = 20  # layers in a step, few enough that the launch queue never fills
LAYERS = {
    "linear": (partial(nn.Linear, 256, 256), (4, 16, 256)),
    "conv": (partial(nn.Conv2d, 64, 64, 3, padding=1, bias=False), (2, 64, 8, 8)),
    "batch norm": (partial(nn.BatchNorm2d, 64), (2, 64, 8, 8)),
    "layer norm": (partial(nn.LayerNorm, 256), (4, 16, 256)),
}


def stepper(model, inputs, *, trains):
    """A function that takes a step on each input."""
    model.train(trains)
    gradients = [torch.ones_like(model(x)) for x in inputs] if trains else None

    def train():
        for x, gradient in zip(inputs, gradients, strict=True):
            model(x).backward(gradient)
            model.zero_grad()

    @torch.no_grad()
    def infer():
        for x in inputs:
            model(x)

    return train if trains else infer


def placed(it, device):
    """A module or a tensor, as a tuned program has it."""
    it = it.to(device, torch.bfloat16 if device == "cuda" else torch.float32)
    return it.to(memory_format=torch.channels_last) if isinstance(it, nn.Module) or it.dim() == 4 else it


def layer_steps(device):
    for name, (make, shape) in LAYERS.items():
        for trains in (False, True):
            model = placed(nn.Sequential(*(make() for _ in range(DEPTH))), device)
            x = placed(torch.randn(shape), device).requires_grad_(trains)
            yield f"{name}, {'training' if trains else 'inference'}", stepper(model, [x], trains=trains)


def normed(inputs, outputs, taps=1, stride=1):
    return nn.Conv2d(inputs, outputs, taps, stride, taps // 2, bias=False), nn.BatchNorm2d(outputs)


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        middle = nn.ReLU(True), *normed(width, width, 3, stride), nn.ReLU(True)
        self.branch = nn.Sequential(*normed(inputs, width), *middle, *normed(width, 4 * width))
        self.shortcut = nn.Sequential(*normed(inputs, 4 * width, 1, stride) if inputs != 4 * width else ())

    def forward(self, x):
        return self.branch(x).add_(self.shortcut(x)).relu_()


def resnet(depths):
    """ResNet-50 has the depths 3, 4, 6 and 3."""
    layers, inputs = [*normed(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], 64
    for stage, depth in enumerate(depths):
        for block in range(depth):
            layers.append(Bottleneck(inputs, 64 << stage, 2 if stage and not block else 1))
            inputs = 256 << stage
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))


class Vit(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.patches, self.token = nn.Conv2d(3, width, 16, 16), nn.Parameter(torch.zeros(1, 1, width))
        blocks = (nn.TransformerEncoderLayer(width, width // 64, 4 * width, **options) for _ in range(depth))
        self.blocks, self.head = nn.Sequential(*blocks, nn.LayerNorm(width)), nn.Linear(width, 1000)

    def forward(self, x):
        tokens = torch.cat([self.token.expand(len(x), -1, -1), self.patches(x).flatten(2).mT], 1)
        return self.head(self.blocks(tokens)[:, 0])


def model_steps(device):
    def images(batch, size):
        return placed(torch.randn(batch, 3, size, size, device=device), device)

    on_gpu = device == "cuda"
    size = 224 if on_gpu else 32
    with torch.device(device):
        convnet = placed(resnet((3, 4, 6, 3) if on_gpu else (1,)), device)
        vits = {"small ViT": Vit(192, 12), "ViT-B/16": Vit(768, 12)} if on_gpu else {"small ViT": Vit(64, 1)}
    for batch in (1, 8):
        yield f"ResNet-50 inference, batch {batch}", stepper(convnet, [images(batch, size)], trains=False)
    for name, vit in vits.items():
        yield f"{name} training", stepper(placed(vit, device), [images(32, size)], trains=True)
    yield "server", stepper(convnet, [images(batch, size) for batch in (3, 1, 6, 2)], trains=False)


def measure(step, steps, turns, warmup=2, **options):
    """Median milliseconds of a step, and the ratios of the same turn's times."""
    step()
    pretune.torch.enable(**options)
    for _ in range(warmup):
        step()
    installation, taken, is_on = control.current, {"pytorch": [], "pretune": [], "control": []}, True
    for way in (way for turn in range(turns) for way in in_turn(taken, turn)):
        if is_on != (is_on := way == "pretune"):
            installation.switch(on=is_on)
            (installation.gates.install if is_on else installation.gates.remove)()
        step()
        began = when_idle()
        for _ in range(steps):
            step()
        taken[way].append((when_idle() - began) * 1e3 / steps)
    stats = pretune.torch.stats()
    pretune.torch.disable()

    def speedup(way):
        return round(median(theirs / it for theirs, it in zip(taken["pytorch"], taken[way], strict=True)), 3)

    times = {f"{way}_ms": round(median(taken[way]), 3) for way in ("pytorch", "pretune")}
    return {"speedup": speedup("pretune"), "control": speedup("control"), **times, **stats}


def report(case, home, step, *timing, device, **options):
    """With no `home`, the user's plans are taken."""
    with pytest.MonkeyPatch.context() as patch:
        if home:
            patch.setenv("PRETUNE_HOME", str(home))
            patch.delenv("PRETUNE_URL", raising=False)
        figures = measure(step, *timing, device=device, **options)
    save("host_time", case, figures, gpu_target() if device == "cuda" else None)


def layers(device, homes):
    os.environ["PRETUNE_HOME"] = str(homes / "made up")
    os.environ.pop("PRETUNE_URL", None)
    for name, step in layer_steps(device):
        report(f"{name}, unserved", homes / "empty", step, 10, 15, 6, device=device)
        keep(*winners(device, recorded(device, step)[1], pytorch_us=200.0))
        report(f"{name}, served", homes / "made up", step, 10, 9, 60, device=device)
        report(f"{name}, replayed", homes / "made up", step, 10, 9, 60, device=device, replay="always")


def models(device, homes):
    steps = dict(model_steps(device))
    report("untuned server", homes / "empty", steps.pop("server"), 1, 21, device=device, wait=False)
    for name, step in steps.items():
        report(f"{name}, empty cache", homes / "empty", step, 1, 21, device=device)
        report(f"{name}, tuned", None, step, 1, 21, device=device)
        if "inference" in name:
            report(f"{name}, replayed", None, step, 1, 21, 30, device=device, replay="always")


def record(device, homes):
    os.environ["PRETUNE_HOME"], counts = str(homes), Counter()
    for name, step in model_steps(device):
        counts.update({} if name == "server" else recorded(device, step)[1])
    sys.stdout.buffer.writelines(workload_line(*item) for item in counts.items())


if __name__ == "__main__":
    actions = {"layers": layers, "record": record, "models": models}
    parser = parser_for(__doc__)
    parser.add_argument("action", choices=actions)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        actions[arguments.action](arguments.device, Path(folder))
