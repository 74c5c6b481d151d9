"""Run PyTorch's OpInfo samples of the served operators, forward and backward, with plans served."""

import random
import sys
from functools import partial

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
        results.append((y, torch.autograd.grad(first, leaves, torch.ones_like(first), allow_unused=True)))
    return results


def main(device, names, most):
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    for op in (op for op in op_db if op.name in names and op.variant_test_name in ("", "decomposed")):
        for dtype, tolerance in ((torch.float32, 1e-4), (torch.bfloat16, 3e-2))[: 2 if device == "cuda" else 1]:
            samples = list(op.sample_inputs(device, dtype, requires_grad=True))
            samples = random.Random(0).sample(samples, min(len(samples), most))
            print(op.name, op.variant_test_name, dtype, len(samples), "samples", end=" ", flush=True)
            check_served(device, partial(run, op, samples), tolerance, declined=None)
            print(pretune.torch.stats())


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2].split(","), int(sys.argv[3]))
