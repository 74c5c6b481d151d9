"""The GEMMs that PyTorch runs for a model's linear layers."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pretune.schema.calls import Strided, gemm_call
from pretune.schema.errors import BadInput
from pretune.schema.gemm import Gemm
from pretune.workloads.tally import Tally


class Linear(NamedTuple):
    name: str
    k: int
    n: int
    bias: bool = False
    calls: int = 1
    rows: str = "tokens"  # or one row a sequence: "sequences" if packed, "first tokens" if strided
    share: float = 1  # the fraction of the GPUs that run it
    quantized: bool = True  # whether quantization usually covers it
    dtype: str | None = None  # if not the model's
    out_dtype: str | None = None


def add_passes(tally: Tally, layers: Iterable[Linear], dtype: str, batch: int, length: int) -> None:
    """One pass for each of --tokens, or else one for --batch sequences of --seq-len, with these defaults."""
    alike: dict[Linear, list[Linear]] = {}
    for layer in layers:
        alike.setdefault(layer._replace(name="", calls=1), []).append(layer)
    if not (counts := tally.option("tokens")):
        batch = tally.option("batch", batch)
        counts = (batch * tally.option("seq_len", length),)
    elif any(layer.rows != "tokens" for layer in alike):
        batch = tally.option("batch", 1)
    if len(counts) > 1:
        shown = ", ".join(map(str, counts[:8])) + ", ..." * (len(counts) > 8)
        tally.note(f"a step is the mean of {len(counts):,} passes, over {shown} tokens")
    for tokens in counts:
        for layer, same in alike.items():
            name, calls = ", ".join(dict.fromkeys(each.name for each in same)), sum(each.calls for each in same)
            for ending, problem in linear_problems(tally, layer, dtype, tokens, batch):
                tally.add(problem, name + ending, calls, calls * layer.share / len(counts))


def linear_problems(tally: Tally, layer: Linear, dtype: str, tokens: int, batch: int) -> Iterator[tuple[str, Gemm]]:
    """The forward GEMM and, with --training, those of the gradients. Each comes with a suffix for its name."""
    if layer.rows != "tokens" and tokens % batch:
        raise BadInput(f"--batch {batch} does not divide --tokens {tokens}")
    m, n, k = tokens if layer.rows == "tokens" else batch, layer.n, layer.k
    x = Strided((m, k), (k * (tokens // batch if layer.rows == "first tokens" else 1), 1))
    dtype = tally.math_dtype(layer.dtype, Gemm.op) if layer.dtype else dtype
    epilogue = "bias" if layer.bias else "none"
    yield "", gemm_call(x, Strided((k, n), (1, k)), dtype=dtype, out_dtype=layer.out_dtype, epilogue=epilogue)
    if tally.option("training"):
        yield " dgrad", gemm_call(Strided((m, n), (n, 1)), Strided((n, k), (k, 1)), dtype=dtype)
        yield " wgrad", gemm_call(Strided((n, m), (1, n)), x, dtype=dtype)
