"""Run PyTorch's OpInfo samples of the served operators, forward and backward, with plans served."""

import sys
from functools import cache, partial
from itertools import product

import torch
from torch.testing._internal.common_methods_invocations import op_db

import pretune.torch
from tests.support.pytorch import check_served


def run(op, samples):
    results = []
    for sample in samples:
        leaves = [each for each in (sample.input, *sample.args) if getattr(each, "requires_grad", False)]
        y = op(sample.input, *sample.args, **sample.kwargs)
        first = y[0] if isinstance(y, tuple) else y
        gradients = torch.autograd.grad(first, leaves, torch.ones_like(first), allow_unused=True)
        if "attention" in op.name:  # each of PyTorch's kernels lays them out in its own way
            gradients = [each.contiguous() for each in gradients]
        results.append((y, gradients))
    return results


def main(device, names, part, parts):
    """An operator with few samples falls whole to one part, so that each check has some to serve."""
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    if device == "cuda":  # each check would compile its kernels three times
        from pretune.backends.cuda import compiler

        compiler.compile_source = cache(compiler.compile_source)
    ops = [op for op in op_db if op.name in names and op.variant_test_name in ("", "decomposed")]
    assert {op.name for op in ops} == set(names)
    types = ((torch.float32, 1e-4), (torch.bfloat16, 3e-2))[: 2 if device == "cuda" else 1]
    for place, (op, (dtype, tolerance)) in enumerate(product(ops, types)):
        drawn = op.sample_inputs(device, dtype, requires_grad=True)
        samples = [each for each in drawn if not each.kwargs.get("dropout_p")]  # a plan drops other weights
        if len(samples) > 200:
            samples = samples[len(samples) * part // parts : len(samples) * (part + 1) // parts]
        elif place % parts != part:
            continue
        print(op.name, op.variant_test_name, dtype, len(samples), "samples", end=" ", flush=True)
        problems = check_served(device, partial(run, op, samples), tolerance, declined=None)
        if "attention" in op.name and (device, dtype) != ("cuda", torch.float32):
            assert any(problem.op == "attention" for problem in problems)
        print(pretune.torch.stats())


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2].split(","), *map(int, sys.argv[3:]))
