"""Workloads by name. The models are the calls that PyTorch makes for torchvision's and Hugging Face's versions."""

from collections.abc import Callable
from typing import Any

from pretune.schema.calls import Strided, conv_call, gemm_call
from pretune.schema.conv import Conv
from pretune.schema.dtypes import FLOATS
from pretune.schema.fields import choice
from pretune.schema.gemm import Gemm
from pretune.schema.pool import Pool
from pretune.workloads.tally import Tally

_ENDINGS = {"forward": "", "backward_data": " dgrad", "backward_filter": " wgrad"}


def demo(tally: Tally) -> None:
    """Varied, and at most 0.3 GFLOP each, so that the NumPy target tunes them in seconds."""
    dtype = _dtype(tally, "conv", "f16")
    layout = tally.option("layout", "channels_last")

    def conv(name: str, input: tuple[int, ...], weight: tuple[int, ...], **fields: Any) -> None:
        tally.add(Conv(dtype=dtype, layout=layout, input=input, weight=weight, **fields), name)

    conv("strided stem", (1, 3, 224, 224), (64, 3, 7, 7), stride=2, padding=3)
    conv("patch embedding", (2, 3, 224, 224), (384, 3, 16, 16), stride=16)
    for direction, ending in _ENDINGS.items():
        conv(f"3x3{ending}", (4, 64, 28, 28), (64, 64, 3, 3), padding=1, direction=direction)
    conv("fused 3x3", (4, 32, 56, 56), (32, 32, 3, 3), padding=1, bias=True, activation="swish")
    dtype = _dtype(tally, "gemm", "f16")
    tally.add(Gemm(dtype=dtype, m=125, n=301, k=3999, trans_b=True), "unaligned")
    tally.add(Gemm(dtype=dtype, m=32, n=1024, k=4096, trans_b=True, epilogue="gelu_bias"), "linear + GELU")


def resnet50(tally: Tally) -> None:
    batch = tally.option("batch", 64)
    fields = {"dtype": _dtype(tally, "conv"), "layout": tally.option("layout", "channels_last")}

    def conv(name: str, channels: int, size: int, filters: int, taps: int, stride: int = 1) -> None:
        gradients = ["grad_weight"] if name == "conv1" else ["grad_input", "grad_weight"]  # images need no gradient
        shapes = (batch, channels, size, size), (filters, channels, taps, taps)
        for computes in ["output", *(gradients if tally.option("training") else [])]:
            problem = conv_call(computes, *shapes, stride=stride, padding=taps // 2, **fields)
            tally.add(problem, name + _ENDINGS[problem.direction])

    conv("conv1", 3, 224, 64, 7, 2)
    for direction in ("forward", "backward")[: 1 + tally.option("training")]:
        window = {"window": 3, "stride": 2, "padding": 1} | fields
        stem = Pool(mode="max", direction=direction, input=(batch, 64, 112, 112), **window)
        tally.add(stem, "maxpool" if direction == "forward" else "maxpool backward")
    channels, size = 64, 56
    for stage, (width, blocks) in enumerate(((64, 3), (128, 4), (256, 6), (512, 3)), 1):
        for block in range(blocks):
            name, stride = f"layer{stage}.{block}", 2 if stage > 1 and block == 0 else 1
            conv(f"{name}.conv1", channels, size, width, 1)
            conv(f"{name}.conv2", width, size, width, 3, stride)
            conv(f"{name}.conv3", width, size // stride, 4 * width, 1)
            if block == 0:
                conv(f"{name}.downsample", channels, size, 4 * width, 1, stride)
            channels, size = 4 * width, size // stride
    _linear(tally, "fc", batch, 2048, 1000, bias=True)
    tally.divide(1)


def bert_base(tally: Tally) -> None:
    batch, length = tally.option("batch", 32), tally.option("seq_len", 128)
    _linear(tally, "attention", batch * length, 768, 768, bias=True, count=4 * 12)
    _linear(tally, "intermediate", batch * length, 768, 3072, bias=True, count=12)
    _linear(tally, "output", batch * length, 3072, 768, bias=True, count=12)
    _linear(tally, "pooler", batch, 768, 768, bias=True, row_stride=length * 768)  # each sequence's first token
    tally.divide(1)


def llama_8b(tally: Tally) -> None:
    tokens = tally.option("batch", 1) * tally.option("seq_len", 2048)
    _linear(tally, "q_proj, o_proj", tokens, 4096, 4096, count=2 * 32)
    _linear(tally, "k_proj, v_proj", tokens, 4096, 1024, count=2 * 32)
    _linear(tally, "gate_proj, up_proj", tokens, 4096, 14336, count=2 * 32)
    _linear(tally, "down_proj", tokens, 14336, 4096, count=32)
    _linear(tally, "lm_head", tokens, 4096, 128256)
    tally.divide(1)


def _linear(
    tally: Tally, name: str, m: int, k: int, n: int, *, bias: bool = False, count: int = 1, row_stride: int = 0
) -> None:
    dtype = _dtype(tally, "gemm")
    x = Strided((m, k), (row_stride or k, 1))
    tally.add(gemm_call(x, Strided((k, n), (1, k)), dtype=dtype, epilogue="bias" if bias else "none"), name, count)
    if tally.option("training"):
        tally.add(gemm_call(Strided((m, n), (n, 1)), Strided((n, k), (k, 1)), dtype=dtype), f"{name} dgrad", count)
        tally.add(gemm_call(Strided((n, m), (1, n)), x, dtype=dtype), f"{name} wgrad", count)


def _dtype(tally: Tally, op: str, default: str = "bf16") -> str:
    return tally.math(choice("dtype", tally.option("dtype", default), FLOATS), op)


BUILT_IN: dict[str, Callable[[Tally], None]] = {
    "demo": demo,
    "resnet50": resnet50,
    "bert-base": bert_base,
    "llama-8b": llama_8b,
}
