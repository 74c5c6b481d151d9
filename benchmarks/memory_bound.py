"""The contenders of benchmarks/kernels.py for norms, resizing, adaptive and global pooling, and cross entropy.

All but pretune's plan make the call as a training program does. A backward pass is autograd's, on what one forward
pass has saved.
"""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from importlib.util import find_spec
from math import prod
from pathlib import Path
from statistics import median

import torch
from msgspec.structs import replace
from torch.nn import functional

from benchmarks.common import check_result
from pretune.ops import planner
from pretune.schema.dtypes import itemsize
from pretune.schema.operation import scalar_words
from pretune.schema.record import Policy
from pretune.torch.internals import TORCH_DTYPES

ON_CHIP_BYTES = 228 << 10  # a Hopper multiprocessor's shared memory
SECTOR_BYTES = 32


def covers(problem):
    if problem.op == "pool":
        return bool(problem.size) or prod(problem.output[2:]) == 1
    return problem.op in ("norm", "resize", "cross_entropy")


def bytes_to_move(problem):
    """Each operand once, and a norm's inputs again if the values behind one statistic do not fit on the chip."""
    total = sum(operand.nbytes for operand in problem.operands())
    if problem.op != "norm" or not problem.training:
        return total
    read = sum(operand.nbytes for operand in problem.operands() if operand.name in ("x", "dy"))
    held = read / prod(problem.statistics)
    if problem.layout == "channels_last":  # neighbouring channels come from memory together
        channels = problem.input[1] // (problem.groups or problem.input[1])
        held *= max(1, SECTOR_BYTES / (channels * itemsize(problem.dtype)))
    return total + read * (held > ON_CHIP_BYTES)


def bandwidth_gbs(profiler):
    size = (32 if profiler.pytorch_device == "cpu" else 512) << 20
    source, target = torch.zeros(2, size, dtype=torch.uint8, device=profiler.pytorch_device)
    return round(2 * size / median(profiler.time_us(partial(target.copy_, source), 7)) / 1e3, 1)


def new_tensor(operand, device):
    flat = torch.empty(operand.span, dtype=TORCH_DTYPES[operand.dtype], device=device)
    return flat.as_strided(operand.shape, operand.strides)


def random_tensors(problem, device):
    """The operands of both passes."""
    operands = {each.name: each for each in (*replace(problem, direction="forward").operands(), *problem.operands())}
    tensors = {name: new_tensor(operand, device) for name, operand in operands.items()}
    for name, tensor in tensors.items():
        if not tensor.is_floating_point():
            tensor.random_(problem.classes if name == "target" else 1)
        elif name in ("weight", "running_var", "dloss"):
            tensor.uniform_(0.5, 1.5)
        else:
            tensor.normal_()
    return tensors


def as_written(problem):
    """The forward pass, as a function of tensors by their operands' names."""
    if problem.op == "resize":
        linear = ("linear", "bilinear", "trilinear")[len(problem.input) - 3]
        mode = linear if problem.mode == "linear" else problem.mode.replace("_", "-")
        options = problem.size or None, problem.scale or None, mode, problem.align_corners or None
        return lambda t: functional.interpolate(t["x"], *options)
    if problem.op == "pool":
        name = f"{'max' if problem.mode == 'max' else 'avg'}_pool{len(problem.input) - 2}d"
        pool = getattr(functional, f"adaptive_{name}" if problem.size else name)
        sizes = [problem.size] if problem.size else [problem.window, problem.stride, [p for p, _ in problem.padding]]
        return lambda t: pool(t["x"], *sizes)
    if problem.op == "cross_entropy":
        loss_type, reduction = TORCH_DTYPES[problem.loss_dtype or problem.dtype], problem.reduction
        smoothing = problem.scalars["label_smoothing"] * problem.smoothing
        return lambda t: functional.cross_entropy(
            t["logits"].to(loss_type), t["target"], t.get("weight"), reduction=reduction, label_smoothing=smoothing
        )
    row, training, groups, eps = problem.input[1:], problem.training, problem.groups, problem.scalars["eps"]
    wide = TORCH_DTYPES[problem.weight_dtype or problem.dtype]  # to which autocast would bring the data
    return {
        "batch": lambda t: functional.batch_norm(
            t["x"], t.get("running_mean"), t.get("running_var"), t.get("weight"), t.get("bias"), training
        ),
        "instance": lambda t: functional.instance_norm(t["x"], weight=t.get("weight"), bias=t.get("bias")),
        "group": lambda t: functional.group_norm(t["x"].to(wide), groups, t.get("weight"), t.get("bias")),
        "layer": lambda t: functional.layer_norm(t["x"].to(wide), row, t.get("weight"), t.get("bias")),
        "rms": lambda t: functional.rms_norm(t["x"].to(wide), row, t.get("weight"), eps),
    }[problem.kind]


def pass_of(problem, function, tensors):
    """What to time. It gives the result, or a tuple that starts with it."""
    given = {name: tensor.detach() for name, tensor in tensors.items()}
    if problem.op == "cross_entropy":
        given |= {name: given[name].squeeze(-1) for name in ("logits", "target")}
    trained = ("x", "weight", "bias") if problem.op == "norm" and not problem.frozen else ("x", "logits")
    leaves = [given[name].requires_grad_() for name in trained if name in given]
    if problem.direction == "forward":
        return partial(function, given)

    @cache
    def output_and_gradient():
        output, gradient = function(given), next(given[name] for name in ("dy", "dloss", "y") if name in given)
        return output, gradient.view(output.shape).to(output.dtype)

    return lambda: torch.autograd.grad(output_and_gradient()[0], leaves, output_and_gradient()[1], retain_graph=True)


def compiled(problem):
    from torch._functorch import config as autograd_config
    from torch._inductor import config as inductor_config

    torch.compiler.reset()
    autograd_config.donated_buffer = False  # or a backward pass could run only once
    inductor_config.compile_threads = 1
    return torch.compile(as_written(problem), dynamic=False)


def compile_ahead(problems, device, folder):
    """Fill Inductor's cache from several processes. They share the GPU, so the block sizes that they chose go."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
    with ProcessPoolExecutor(min(len(problems), os.cpu_count(), 12), multiprocessing.get_context("spawn")) as pool:
        for future in [pool.submit(_run_compiled, problem, device) for problem in problems]:
            if error := future.exception():
                print(f"not compiled ahead: {error!r:.300}", file=sys.stderr)
    for path in Path(folder).rglob("*.best_config"):
        path.unlink()


def _run_compiled(problem, device):
    pass_of(problem, compiled(problem), random_tensors(problem, device))()
    torch.cuda.empty_cache()


def _liger(problem):
    from liger_kernel.ops.layer_norm import LigerLayerNormFunction
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    eps = problem.scalars["eps"]
    if problem.kind == "rms":  # the last argument keeps it from writing over dy
        return lambda t: LigerRMSNormFunction.apply(t["x"], t["weight"], eps, 0.0, "llama", False)
    return lambda t: LigerLayerNormFunction.apply(t["x"], t["weight"], t["bias"], eps)


def _quack(problem):
    import quack

    if problem.op == "norm":
        return lambda t: quack.rmsnorm(t["x"], t["weight"], eps=problem.scalars["eps"])
    return lambda t: quack.cross_entropy(t["logits"], t["target"], reduction=problem.reduction)


def peers(problem, with_compile):
    """Liger's cross entropy is left out: it makes the gradient in the forward pass, in place of the logits."""
    kind, found = getattr(problem, "kind", problem.op), {"compile": compiled} if with_compile else {}
    if kind in ("layer", "rms") and find_spec("liger_kernel"):
        found["liger"] = _liger
    if kind in ("rms", "cross_entropy") and find_spec("quack"):
        found["quack"] = _quack
    return found


def launcher(profiler, problem, executable, tensors):
    workspace = torch.empty(executable.workspace_bytes + 256, dtype=torch.uint8, device=profiler.pytorch_device)
    pointers = [
        *(tensors[each.name].data_ptr() for each in problem.operands()),
        *scalar_words(problem.scalars.values()),
    ]
    return lambda held=tensors: executable.launch(pointers, -(-workspace.data_ptr() // 256) * 256, profiler.stream)


def contenders(profiler, runtime, problem, with_compile):
    """Each one's launch. The plan's result, and each peer's, has been compared with PyTorch's in f32."""
    device, function = profiler.pytorch_device, as_written(problem)
    tensors = random_tensors(problem, device)
    if problem.direction == "backward":
        forward = replace(problem, direction="forward")
        launcher(profiler, forward, next(planner.defaults(profiler.backend, forward, Policy())).executable, tensors)()
    wide = {name: each.float() if each.is_floating_point() else each for name, each in tensors.items()}
    right = _result(pass_of(problem, as_written(replace(problem, dtype="f32")), wide)()).detach()
    ours = tensors | {each.name: new_tensor(each, device) for each in problem.operands() if each.role == "out"}
    launches = {"default": pass_of(problem, function, tensors)}
    launches["pretune"] = launcher(profiler, problem, runtime.plan(problem)._executable, ours)
    launches |= {"enabled": pass_of(problem, function, tensors), "again": launches["default"]}
    launches["pretune"]()
    check_result(ours[problem.result.name].view(right.shape), right)
    for name, make in peers(problem, with_compile).items():
        try:
            launch = pass_of(problem, make(problem), tensors)
            check_result(_result(launch()), right)
            launches[name] = launch
        except Exception as error:
            print(f"{name} is left out: {error!r:.300}", file=sys.stderr)
    return launches


def _result(returned):
    return returned[0] if isinstance(returned, tuple) else returned
