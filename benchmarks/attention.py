"""Attention in whole programs: PyTorch's default, PyTorch with cuDNN's attention off, and pretune with an empty cache
and with a tuned one, each in a fresh process.

    python -m benchmarks.attention bert generate causal causal-training swin vit_b_16 gpt2 llama-8b-2-layers

A case is first recorded at other lengths than it is timed at, and only its attention is tuned. After `first_s`, its
first step, and two more, `new_ms` is the mean step at lengths that the process has not seen, `worst_ms` the slowest
of those, and `seen_ms` the mean when they come again. A fixed length is new only once. `errors` are those of one
attention call's output and gradients against f32, relative to their norms.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import fmean

SIDES = ("default", "cudnn-off", "empty", "tuned")
WARM_UP, TIMED = 3, 12
LAYERS = 32  # calls in a step of the cases that are attention alone


def bert(torch):
    import transformers

    model = transformers.BertForSequenceClassification(transformers.BertConfig()).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)

    def step(length):
        tokens = torch.randint(30000, (64, length), device="cuda")
        shown = torch.arange(length) < torch.linspace(length // 2, length, 64).round()[:, None]
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(tokens, shown.cuda(), labels=tokens[:, 0] % 2).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step, range(300, 461)


def generate(torch):
    """Qwen2.5-1.5B's sizes. Prompts lie 48 tokens apart, so no length is met twice."""
    import transformers

    sizes = {"hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12, "num_key_value_heads": 2}
    config = transformers.Qwen2Config(num_hidden_layers=28, tie_word_embeddings=True, **sizes)
    model = transformers.Qwen2ForCausalLM(config).bfloat16().eval()

    def step(length):
        tokens = torch.randint(30000, (1, length), device="cuda")
        model.generate(tokens, min_new_tokens=48, max_new_tokens=48, do_sample=False, pad_token_id=0)

    return step, range(20, 1500, 48)


def attention_alone(torch, shapes, training=False, bias=None, **options):
    def inputs(length):
        tensors = (torch.randn(shape, dtype=torch.bfloat16, device="cuda").transpose(1, 2) for shape in shapes(length))
        return [each.requires_grad_(training) for each in tensors]

    def call(*tensors):
        mask = None if bias is None else bias.to(tensors[0].dtype)
        y = torch.nn.functional.scaled_dot_product_attention(*tensors, mask, **options)
        return (y, *torch.autograd.grad(y, tensors, tensors[0].detach())) if training else (y,)

    def step(length):
        tensors = inputs(length)
        for _ in range(LAYERS):
            call(*tensors)

    def errors(length):
        tensors = inputs(length)
        ours = call(*tensors)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            right = call(*(each.detach().float().requires_grad_(training) for each in tensors))
        return [round(((mine - it).norm() / it.norm()).item(), 5) for mine, it in zip(ours, right, strict=True)]

    step.errors = errors
    return step


def causal(torch, training=False):
    """Llama-8B's heads."""

    def shapes(length):
        return [(4, length, heads, 128) for heads in (32, 8, 8)]

    return attention_alone(torch, shapes, training, is_causal=True, enable_gqa=True), range(1024, 2049)


def swin(torch):
    """The first stage of Swin-T at batch 64, with its bias for relative positions."""
    bias = torch.randn(1, 3, 49, 49, dtype=torch.bfloat16)
    return attention_alone(torch, lambda length: [(64 * 64, length, 3, 32)] * 3, bias=bias), [49]


def fixed(torch, case):
    from benchmarks import architectures

    model, x = architectures.build(case)
    return lambda _: architectures.forward_and_backward(model, x), [0]


CASES = {
    "bert": bert,
    "generate": generate,
    "causal": causal,
    "causal-training": partial(causal, training=True),
    "swin": swin,
    **{case: partial(fixed, case=case) for case in ("vit_b_16", "gpt2", "llama-8b-2-layers")},
}


def measure(case, side):
    import torch

    torch.manual_seed(0)
    with torch.device("cuda"):
        step, choices = CASES[case](torch)
    torch.backends.cuda.enable_cudnn_sdp(side != "cudnn-off")
    count, rng = WARM_UP + TIMED, random.Random(side == "recorded")
    lengths = rng.sample(choices, count) if len(choices) > 1 else [*choices] * count

    def seconds(length):
        torch.cuda.synchronize()
        began = time.perf_counter()
        step(length)
        torch.cuda.synchronize()
        return time.perf_counter() - began

    began = time.perf_counter()
    if side in ("empty", "tuned"):
        import pretune.torch

        pretune.torch.enable()
    first_s = time.perf_counter() - began + seconds(lengths[0])
    for length in lengths[1:WARM_UP]:
        seconds(length)
    new, seen = ([seconds(length) * 1e3 for length in lengths[WARM_UP:]] for _ in range(2))
    found = {"first_s": first_s, "new_ms": fmean(new), "worst_ms": max(new), "seen_ms": fmean(seen)}
    errors = {"errors": step.errors(lengths[-1])} if hasattr(step, "errors") else {}
    return {"case": case, "side": side} | {name: round(value, 2) for name, value in found.items()} | errors


def compare(case, sides, folder):
    def run(*command, home):
        subprocess.run(
            [sys.executable, "-m", *command], env=os.environ | {"PRETUNE_HOME": str(folder / home)}, check=True
        )

    child, recording = ("benchmarks.attention", case, "--measure"), folder / "recording.jsonl"
    if "tuned" in sides:
        run("pretune", "run", "--record", recording, "--", sys.executable, "-m", *child, "recorded", home="empty")
        lines = recording.read_text().splitlines()
        recording.write_text("\n".join(line for line in lines if json.loads(line)["op"] == "attention"))
        run("pretune", "tune", recording, home="tuned")
    for side in sides:
        run(*child, side, home=side)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--measure", help="measure this side in this process, with the cache that the settings name")
    options = parser.parse_args()
    for case in options.cases:
        if options.measure:
            print(json.dumps(measure(case, options.measure)), flush=True)
        else:
            with tempfile.TemporaryDirectory(prefix="pretune-") as folder:
                compare(case, options.sides, Path(folder))


if __name__ == "__main__":
    main()
