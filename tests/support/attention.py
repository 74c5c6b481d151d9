"""Attention problems of every kind, and what they should give, by PyTorch's autograd in float64."""

import random

import numpy as np

from pretune.schema.attention import HEADS_FIRST, MASK_AXES, Attention
from pretune.schema.dtypes import numpy_dtype

TOLERANCES = {"f16": 4e-3, "bf16": 3e-2, "f32": 2e-5, "f64": 1e-12}


def attention(**fields):
    return Attention(**{"dtype": "bf16", "batch": 2, "heads": 4, "q_len": 77, "head_dim": 64} | fields)


_FUSED = dict.fromkeys(("q_strides", "k_strides", "v_strides"), (0, 0, 3 * 4 * 64))
KINDS = {
    "plain": attention(),
    "fused qkv": attention(training=True, dtype="f16", q_len=197, **_FUSED),
    "grouped causal": attention(training=True, causal=True, kv_heads=2, q_len=300, head_dim=128),
    "padded with dropout": attention(mask="bool", dropout=0.1, q_len=150),
    "padded keys": attention(training=True, mask="bool", mask_axes="bk", batch=3),
    "windows": attention(mask="additive", mask_axes="hqk", q_len=49, head_dim=32, batch=8),
    "cross": attention(training=True, kv_len=200, scale=1.0, mask="additive", mask_axes="bhqk", heads_first="qkv"),
    "decoding": attention(q_len=1, kv_len=333, kv_heads=2, heads_first="kv", head_dim=128),
    "prefill into a cache": attention(
        causal=True, kv_heads=2, heads_first="kv", k_strides=(0, 256 * 64, 0), v_strides=(0, 256 * 64, 0)
    ),
    "tokens first": attention(training=True, batch=3, **dict.fromkeys(_FUSED, (4 * 64, 0, 3 * 4 * 64))),
    "single precision": attention(dtype="f32", dropout=0.25, causal=True, q_len=40, kv_len=70, value_dim=24),
    "odd heads": attention(dtype="f64", training=True, head_dim=5, kv_heads=1, mask="bool", q_len=9, scale=-0.5),
}


def random_attention(seed):
    rng = random.Random(seed)
    kv_heads, mask = rng.randint(1, 3), rng.choice(("none", "none", "bool", "additive"))
    return Attention(
        dtype=rng.choice(list(TOLERANCES)),
        batch=rng.randint(1, 3),
        heads=kv_heads * rng.choice((1, 1, 3)),
        kv_heads=kv_heads,
        q_len=rng.choice((1, rng.randint(2, 140))),
        kv_len=rng.choice((None, rng.randint(1, 140))),
        head_dim=rng.choice((3, 16, 40, 64)),
        value_dim=rng.choice((None, None, 32)),
        causal=mask == "none" and rng.random() < 0.5,
        training=rng.random() < 0.6,
        dropout=rng.choice((0, 0, 0, 0.3)),
        scale=rng.choice((None, 0.3)),
        mask=mask,
        mask_axes=MASK_AXES[0] if mask == "none" else rng.choice(MASK_AXES),
        heads_first=rng.choice(HEADS_FIRST),
        v_strides=rng.choice(((), (0, 0, 1024), (400_000, 0, 0))),
    )


def random_inputs(problem):
    rng, inputs = np.random.default_rng(0), {}
    for operand in problem.sources:
        values = rng.standard_normal(operand.shape)
        if operand.name == "mask":
            hidden = rng.random(operand.shape) < 0.3
            hidden[-1, -1, -1] = operand.size > operand.shape[3]
            values = ~hidden if problem.mask == "bool" else np.where(hidden, -np.inf, values)
        elif operand.name == "q":
            values /= abs(problem.factor) * problem.head_dim**0.5
        inputs[operand.name] = values.astype(numpy_dtype(operand.dtype))
    return inputs


def check(problem, inputs, outputs):
    """Without dropout."""
    import torch

    given = {name: torch.tensor(values.astype(np.float64)) for name, values in inputs.items()}
    leaves, mask = [given[name].requires_grad_() for name in "qkv"], given.get("mask")
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        y = torch.nn.functional.scaled_dot_product_attention(
            *leaves,
            mask.bool() if problem.mask == "bool" else mask,
            is_causal=problem.causal,
            scale=problem.scale,
            enable_gqa=True,
        )
    gradients = torch.autograd.grad(y, leaves, given["dy"]) if problem.training else ()
    for name, right in zip(("y", "dq", "dk", "dv"), (y.detach(), *gradients), strict=False):
        slack = TOLERANCES[problem.dtype] * max(1, float(right.abs().max()))
        np.testing.assert_allclose(outputs[name].astype(np.float64), right, rtol=0, atol=slack, err_msg=name)
