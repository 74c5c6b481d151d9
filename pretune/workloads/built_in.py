"""Workloads by name. The models are the calls that PyTorch makes for torchvision's and Hugging Face's versions."""

from collections.abc import Callable
from typing import Any

from pretune.schema.attention import Attention
from pretune.schema.calls import conv_call
from pretune.schema.conv import Conv
from pretune.schema.dtypes import FLOATS
from pretune.schema.fields import choice
from pretune.schema.gemm import Gemm
from pretune.schema.pool import Pool
from pretune.workloads.linear_layers import Linear, add_passes, linear_problems
from pretune.workloads.model_families import identify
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
        window: dict[str, Any] = {"window": 3, "stride": 2, "padding": 1} | fields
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
    for ending, product in linear_problems(tally, Linear("fc", 2048, 1000, True), _dtype(tally, "gemm"), batch, batch):
        tally.add(product, f"fc{ending}")
    tally.divide_by_steps(1)


def bert_base(tally: Tally) -> None:
    sizes = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
    config = {"model_type": "bert", "vocab_size": 30522, **sizes}
    add_passes(tally, identify(config, tally).layers(), _dtype(tally, "gemm"), batch=32, length=128)
    _attention(tally, 12, 32, 128, heads=12, head_dim=64, dropout=0.1 if tally.option("training") else 0)


def llama_8b(tally: Tally) -> None:
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
    config = {"model_type": "llama", "vocab_size": 128256, "num_key_value_heads": 8, **sizes}
    config["max_position_embeddings"] = 131072
    add_passes(tally, identify(config, tally).layers(), _dtype(tally, "gemm"), batch=1, length=2048)
    causal = tally.option("seq_len") != 1  # transformers sees no need for it then
    _attention(tally, 32, 1, 2048, heads=32, kv_heads=8, head_dim=128, causal=causal, heads_first="kv")


def _attention(tally: Tally, layers: int, batch: int, length: int, **fields: Any) -> None:
    """As transformers calls it, on sequences that have no padding."""
    if tally.option("tokens") or tally.option("engine") == "vllm":
        tally.note("left out attention, which needs --batch and --seq-len in place of --tokens, and transformers")
        return
    fields |= {"batch": tally.option("batch", batch), "q_len": tally.option("seq_len", length)}
    problem = Attention(dtype=_dtype(tally, "gemm"), training=bool(tally.option("training")), **fields)
    tally.add(problem, "attention itself", layers, layers)


def _dtype(tally: Tally, op: str, default: str = "bf16") -> str:
    return tally.math_dtype(choice("dtype", tally.option("dtype", default), FLOATS), op)


BUILT_IN: dict[str, Callable[[Tally], None]] = {
    "demo": demo,
    "resnet50": resnet50,
    "bert-base": bert_base,
    "llama-8b": llama_8b,
}
