"""Attention in whole programs: PyTorch's default, PyTorch with cuDNN's attention off, and pretune with an empty cache
and with a tuned one. Each has a fresh process, and they take turns step by step. The side `again`, if asked for, is a
second process with PyTorch's default.

    python -m benchmarks.attention record bert generate causal causal-training > changing.jsonl
    python -m benchmarks.attention record swin vit_b_16 gpt2 llama-8b-2-layers > fixed.jsonl
    pretune tune fixed.jsonl && pretune tune changing.jsonl
    python -m benchmarks.attention time bert generate causal causal-training swin vit_b_16 gpt2 llama-8b-2-layers

A case is recorded at other lengths than it is timed at, and only its attention is kept. After `first_s`, its first
step, and two more, `new_ms` is the mean step at lengths that the process has not seen, `worst_ms` the slowest of
those, and `seen_ms` the mean when each comes again, in the next turn. At a fixed length they are the earlier and the
later steps. `errors` are those of one attention call's output and gradients against f32, relative to their norms.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import fmean

from benchmarks.common import gpu_target, in_turn, parser_for, pretune_command, relative_error
from benchmarks.remote import Remote, wait_until_ready
from benchmarks.saving import save

SIDES = ("default", "cudnn-off", "empty", "tuned")
RECORDED, WARM_UP, TIMED = 10, 3, 12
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
        return [round(relative_error(mine, it), 5) for mine, it in zip(ours, right, strict=True)]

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

    model, x = architectures.build(case, torch.empty(0).device)
    return lambda _: architectures.forward_and_backward(model, x), [0]


CASES = {
    "bert": bert,
    "generate": generate,
    "causal": causal,
    "causal-training": partial(causal, training=True),
    "swin": swin,
    **{case: partial(fixed, case=case) for case in ("vit_b_16", "gpt2", "llama-8b-2-layers")},
}


class Side:
    """Lives in a process of its own."""

    def __init__(self, case, side, scratch=None):
        import torch

        self.torch, self.case, self.side = torch, case, side
        if side == "empty":
            os.environ |= {"PRETUNE_HOME": scratch, "PRETUNE_URL": "", "PRETUNE_SNAPSHOT": ""}
        with torch.device("meta"):
            CASES[case](torch)  # the imports

    def load(self, count):
        """Returns the lengths of that many steps. The longest is first, so that later ones find their memory."""
        self.torch.manual_seed(0)
        self.torch.backends.cuda.enable_cudnn_sdp(self.side != "cudnn-off")
        with self.torch.device("cuda"):
            self.step, choices = CASES[self.case](self.torch)
        self.torch.cuda.synchronize()
        *shorter, longest = choices
        if not shorter:
            return [longest] * count
        return [longest, *random.Random(self.side == "recorded").sample(shorter, count - 1)]

    def first_s(self, length):
        began = time.perf_counter()
        if self.side in ("empty", "tuned"):
            import pretune.torch

            pretune.torch.enable()
        self.step_ms(length)
        return time.perf_counter() - began

    def step_ms(self, length):
        began = time.perf_counter()
        self.step(length)
        self.torch.cuda.synchronize()
        return (time.perf_counter() - began) * 1e3

    def errors(self, length):
        return {"errors": self.step.errors(length)} if hasattr(self.step, "errors") else {}


def contest(remotes, timed):
    lengths, *_ = [remote("load", WARM_UP + timed) for remote in remotes.values()]
    first_s = {side: remote("first_s", lengths[0]) for side, remote in remotes.items()}
    times = {side: [] for side in remotes}
    for turn, length in enumerate(lengths[1:WARM_UP] + [length for length in lengths[WARM_UP:] for _ in range(2)]):
        for side in in_turn(remotes, turn // 2):
            times[side].append(remotes[side]("step_ms", length))
    figures = {}
    for side, remote in remotes.items():
        taken = times[side][WARM_UP - 1 :]
        new, seen = (taken[::2], taken[1::2]) if len(set(lengths)) > 1 else (taken[:timed], taken[timed:])
        found = {"first_s": first_s[side], "new_ms": fmean(new), "worst_ms": max(new), "seen_ms": fmean(seen)}
        rounded = {name: round(value, 2) for name, value in found.items()}
        figures[side] = rounded | remote("errors", lengths[-1])
        remote.end()
    return figures


def time_cases(cases, sides, timed):
    gpu = gpu_target()
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="pretune-"))
        everyone = {case: {side: Remote(stack, Side, case, side, scratch) for side in sides} for case in cases}
        wait_until_ready(everyone.values())
        for case, remotes in everyone.items():
            save("attention", case, contest(remotes, timed), gpu)


def record(case):
    with tempfile.TemporaryDirectory(prefix="pretune-") as folder:
        recording, steps = (
            Path(folder, "recording.jsonl"),
            [sys.executable, "-m", "benchmarks.attention", "steps", case],
        )
        subprocess.run(pretune_command("run", "--record", recording, "--", *steps), check=True)
        print(*(line for line in recording.read_text().splitlines() if json.loads(line)["op"] == "attention"), sep="\n")


def steps(case):
    side = Side(case, "recorded")
    for length in side.load(RECORDED + 1)[1:]:
        side.step_ms(length)


def main():
    parser = parser_for(__doc__)
    parser.add_argument("action", choices=["record", "time", "steps"], help="`steps` is the program that is recorded")
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--sides", nargs="+", choices=(*SIDES, "again"), default=SIDES)
    parser.add_argument("--steps", type=int, default=TIMED, help="timed at new lengths, and again")
    options = parser.parse_args()
    if options.action == "time":
        time_cases(options.cases, options.sides, options.steps)
    else:
        for case in options.cases:
            record(case) if options.action == "record" else steps(case)


if __name__ == "__main__":
    main()
