"""The problems of a compiled model, from a real step."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from torch.utils import _pytree as pytree

from pretune.torch.internals import Switches, conv_switches, gemm_switches
from pretune.torch.trace.meta_trace import in_mode, roots_of
from pretune.torch.trace.model_problems import ModelProblems
from pretune.workloads import ReadOptions, torch_trace
from pretune.workloads.aten import OTHER_OPS
from pretune.workloads.source import open_source
from pretune.workloads.tally import Tally

_SWITCHES = {"conv": conv_switches, "gemm": gemm_switches}  # of the ops that may use TF32


def profiled(
    model: torch.nn.Module, inputs: Any, named: dict[str, Any], training: bool, autocast: torch.dtype | None
) -> ModelProblems:
    """Really run two steps, and read the second one's trace. A dispatch mode would make torch.compile stand aside."""
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    weights = [each for each in model.parameters() if each.requires_grad]
    device = next(model.parameters()).device

    def step() -> None:
        with torch.autocast(device.type, autocast, enabled=autocast is not None):
            output = model(*inputs, **named)
        given = [each for each in pytree.tree_leaves((inputs, named)) if getattr(each, "requires_grad", False)]
        if training and (roots := roots_of(output)):
            torch.autograd.grad(roots, weights + given, list(map(torch.ones_like, roots)), allow_unused=True)

    tally, found = Tally("the compiled model", ReadOptions(tf32=True)), ModelProblems()
    try:
        with in_mode(model, training), torch.random.fork_rng([device] * (device.type == "cuda")):
            step()
            with torch.profiler.profile(record_shapes=True, acc_events=True) as profile:
                step()
    finally:
        for buffer, before in buffers:
            buffer.copy_(before)
    with tempfile.TemporaryDirectory(prefix="pretune-") as folder:
        profile.export_chrome_trace(path := str(Path(folder, "trace.json")))
        with open_source(path, tally.label) as source:
            torch_trace.read(source, tally)
    for item in tally.items.values():
        without_tf32 = item.problem.dtype == "tf32" and not Switches(*_SWITCHES[item.problem.op](torch.float32)).tf32
        found.add(replace(item.problem, dtype="f32") if without_tf32 else item.problem, item.count)
    found.left_out.update({reason: kinds.total() for reason, kinds in tally.skipped.items() if reason != OTHER_OPS})
    if any("CUDA graphs" in note for note in tally.notes()):
        found.left_out["steps replayed by CUDA graphs (compile without them to see their calls)"] += 1
    return found
