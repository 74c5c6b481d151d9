"""A small classifier on CuPy arrays, or on NumPy's where there is no GPU.

python examples/arrays.py              # runs at once, on the heuristic's plans
pretune tune examples/shapes.jsonl     # with no GPU, add --device cpu
python examples/arrays.py              # the same result, from the cache
"""

import numpy as np

import pretune

rt = pretune.Runtime()
if rt.target.id == "cpu":
    xp = np
else:
    import cupy as xp

random = np.random.default_rng(0)


def draw(*shape, scale=1.0):
    return xp.asarray(scale * random.standard_normal(shape), "f2")


# Shapes are always [N, C, H, W]. These views tell pretune that the data lies channels last.
images = draw(8, 64, 64, 3).transpose(0, 3, 1, 2)
filters = draw(32, 7, 7, 3, scale=0.1).transpose(0, 3, 1, 2)
weights = draw(1001, 32, scale=0.1)

features = rt.conv(images, filters, stride=2, padding=3, bias=draw(32), activation="relu")
pooled = xp.ascontiguousarray(features.mean(axis=(2, 3), dtype="f4"), "f2")
logits = rt.matmul(pooled, weights.T, epilogue="bias", bias=draw(1001))

stats = rt.stats()
print(f"largest logit {float(logits.max()):.3f}")
print(f"on {rt.target.id}: {stats['hits']} plans from the cache, {stats['misses']} from the heuristic")
