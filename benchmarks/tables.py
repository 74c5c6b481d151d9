"""Rewrite the tables and the chart of the README and the docs from benchmarks/results/.

    python -m benchmarks.tables

A page marks a table with the lines `<!-- table: NAME -->` and `<!-- end -->`. NAME is a function of this file.
"""

# ruff: noqa: RUF001

import re
from pathlib import Path
from statistics import geometric_mean

from benchmarks.cells import Case, Results, markdown, number
from benchmarks.chart import svg

ROOT = Path(__file__).parents[1]
MARKED = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
CHART = ROOT / "docs" / "speedups.svg"
TABLES = {}
_STEPS = {
    "mobilenet_v2": "MobileNetV2 training",
    "unet2d": "2-D U-Net training",
    "convnext_t": "ConvNeXt-T training",
    "resnet50-inference": "ResNet-50 inference",
    "decoder": "diffusion decoder",
    "wav2vec2": "wav2vec 2.0 inference",
    "llama-small": "small Llama training",
    "gpt2-4-layers": "small GPT-2 training",
}
_WAYS = {"pretune": "with pretune", "compile": "torch.compile", "both": "both"}
_SPEEDUPS = [f"speedup.{way}" for way in _WAYS]


def table(make_rows):
    TABLES[make_rows.__name__] = make_rows
    return make_rows


def _speedups(steps):
    yield "speedup over eager PyTorch", "its step, ms", *_WAYS.values()
    yield from ((label, *runs.cells("step_ms.default", *_SPEEDUPS)) for label, runs in steps.items())


@table
def headline(results):
    yield from _speedups(steps := {label: results("models", case) for case, label in _STEPS.items()})
    means = (geometric_mean(each for runs in steps.values() for each in runs.values(path)) for path in _SPEEDUPS)
    yield "geometric mean", "", *map(number, means)


@table
def slow_host(results):
    cases = "mobilenet_v2", "convnext_t", "resnet50-inference"
    return _speedups({_STEPS[case]: results("models", f"{case}, slow host") for case in cases})


@table
def step_costs(results):
    yield "without / with pretune", "first step, s", "issuing a step, ms", "peak memory, MiB", "compiling, s"
    for case, label in _STEPS.items():
        runs = results("models", case)
        eager = (runs.part(name).cell("default", "pretune") for name in ("first_step_s", "issue_ms", "peak_mib"))
        yield label, *eager, runs.part("first_step_s").cell("compile", "both")


@table
def interfaces(results):
    yield "speedup of a small / large call", "PyTorch's, µs", "eager", "compiled", "`Runtime`"
    for op in ("conv", "gemm", "norm", "pool", "resize", "cross_entropy", "attention"):
        paths = "us.eager", "speedup.eager", "speedup.compiled", "speedup.runtime"
        small, large = (results("interfaces", f"{op}, {size}").cells(*paths) for size in ("small", "large"))
        yield op, *map(" / ".join, zip(small, large, strict=True))


@table
def ports(results):
    yield "Triton's time over CUDA's", "shapes", "geometric mean", "least and most"
    for figures in results("experiments", "ports").figures:
        yield from ((name, *Case([each]).cells("shapes", "mean", "each")) for name, each in figures.items())


@table
def trial_ports(results):
    yield "a trial's time over CUDA's", "Triton, mean", "least and most", "Gluon, mean", "least and most"
    (figures,) = results("experiments", "trial-ports").figures
    for name, each in figures.items():
        yield f"`{name}`", *Case([each]).cells("triton.mean", "triton.each", "gluon.mean", "gluon.each")


@table
def max_autotune(results):
    yield "compiled step", "torch.compile, ms", "`max-autotune`'s speedup"
    for case in ("resnet50-inference", "unet2d"):
        yield _STEPS[case], *results("models", f"{case}, compiled").cells("step_ms.compile", "speedup.max-autotune")


@table
def models(results):
    yield "training step, bf16", "PyTorch / pretune, ms", "speedup", "their first steps, s", "their peak memory, MiB"
    for label, case in (("GPT-2, 16 × 1,024 tokens", "gpt2-batch-16"), ("3-D U-Net, 2 × 128³, autocast", "unet3d")):
        runs = results("models", case)
        step, first, peak = (
            runs.part(name).cell("default", "pretune") for name in ("step_ms", "first_step_s", "peak_mib")
        )
        yield label, step, runs.cell("speedup.pretune"), first, peak


@table
def host_bound(results):
    yield "speedup / PyTorch against itself", "nothing tuned", "tuned"
    for case in (
        "ResNet-50 inference, batch 1",
        "ResNet-50 inference, batch 8",
        "small ViT training",
        "ViT-B/16 training",
    ):
        runs = (results("host_time", f"{case}, {plans}") for plans in ("empty cache", "tuned"))
        yield case, *(each.cell("speedup", "control") for each in runs)
    yield "a ResNet-50 server", results("host_time", "untuned server").cell("speedup", "control"), ""


@table
def host_layers(results):
    yield "a layer's speedup on the host, inference / training", "not served", "served", "replayed"
    for layer in ("linear", "conv", "batch norm", "layer norm"):
        cases = (
            [f"{layer}, {use}, {way}" for use in ("inference", "training")]
            for way in ("unserved", "served", "replayed")
        )
        yield layer, *(" / ".join(results("host_time", case).cell("speedup") for case in pair) for pair in cases)


@table
def first_try(results):
    yield "`try` on an empty cache", "to the verdict, s", "problems tuned / recorded", "share of a full tune's saving"
    runs = results("first_try", "examples/resnet50.py")
    yield "ResNet-50 training", *runs.cells("wall_s", "tuned_by_try / problems", "share_of_saving")


@table
def attention_lengths(results):
    yield "new / repeated lengths, ms", "PyTorch", "cuDNN's attention off", "pretune, untuned", "pretune"
    for label, case in (
        ("`generate`, 48 tokens of a 1.5B model", "generate"),
        ("32 causal calls in training, 1,024 to 2,048 tokens", "causal-training"),
    ):
        runs = results("attention", case)
        yield label, *(runs.part(side).cell("new_ms", "seen_ms") for side in ("default", "cudnn-off", "empty", "tuned"))


@table
def attention_fixed(results):
    yield "first step, s", "PyTorch", "PyTorch again", "pretune, untuned", "pretune"
    runs, sides = results("attention", "swin"), ("default", "again", "empty", "tuned")
    yield "32 calls of Swin-T's first stage", *(runs.part(side).cell("first_s") for side in sides)


@table
def suites(results):
    yield "suite", "problems", "PyTorch with pretune", "median", "least", "`Runtime`"
    for suite, op, label in (
        ("everyday", "all", "common models and DeepBench"),
        ("awkward", "all", "stems, patch embeddings, unaligned sizes"),
        ("pooling", "all", "maximum and average"),
        ("missed", "conv", "depthwise, channels first"),
        ("missed", "gemm", "384 vectors times one matrix"),
        ("reported", "all", "tiny products, 3-D filters, f32 attention"),
        ("large", "all", "3-D layers, a 30 × 30 filter"),
        ("fused", "all", "epilogues, which only a `Runtime` fuses"),
    ):
        paths = "enabled.warm / enabled.flushed", "enabled.median", "enabled.least", "pretune.warm / pretune.flushed"
        yield f"`{suite}`: {label}", *results("kernels", suite).part(op).cells("problems", *paths)


@table
def memory_bound(results):
    yield (
        "`memory_bound`",
        "PyTorch with pretune",
        "`Runtime`",
        "least",
        "times the floor",
        "torch.compile",
        "level with it or ahead / all",
    )
    paths = "enabled.warm", "pretune.warm", "pretune.least", "pretune.times_floor", "compile.warm"
    for op in ("norm", "cross_entropy", "resize", "pool", "all"):
        yield op, *results("kernels_compile", "memory_bound").part(op).cells(*paths, "compile.pretune_level / problems")


@table
def problems(results):
    yield "problem, L2 warm", "speedup", "pretune, µs"
    for label, suite, pattern in (
        ("1.8 million 3 × 3 matrices times vectors", "reported", "rotations"),
        ("a 3-D depthwise filter, each direction", "reported", "depthwise.3d"),
        ("f32 attention with grouped heads", "reported", "grouped.f32"),
        ("f32 attention of five axes", "reported", "five.axes"),
        ("the 30 × 30 filter", "large", "large.filter"),
        ("ViT's patch embedding", "awkward", "vit.patch"),
        ("GPT-2's head", "awkward", "gpt2.head"),
        ("ResNet-50's stem", "everyday", "resnet50.stem"),
        ("ResNet-50's 3 × 3 of 64 channels", "everyday", "resnet50.3x3a"),
        ("ResNet-50's 1 × 1 of 1,024 channels", "everyday", "resnet50.1x1"),
        ("Llama-8B's linear layers, 2,048 tokens", "everyday", "llama8b.*.2048"),
    ):
        yield label, *results("kernels", suite).problems(pattern).cells("speedup.pretune", "us.pretune.0")


@table
def compiled_kernels(results):
    yield "speedup, L2 warm", "pretune", "torch.compile"
    for label, name in (
        ("384 vectors times one matrix", "shared.weight.bmm"),
        ("a causal depthwise filter", "causal.depthwise"),
        ("MobileNet's depthwise filter", "mobilenet.depthwise"),
    ):
        yield label, *results("kernels_compile", "missed").problems(name).cells("speedup.pretune", "speedup.compile")


@table
def decoding(results):
    yield "suite", "problems", "speedup", "least", "most"
    for label, benchmark, suite, who in (
        ("`decode`: 1.5B and 8B models at 1, 16 and 64 tokens", "streamed", "decode", "pretune"),
        ("the same with torch.compile instead (`--compile`)", "streamed_compile", "decode", "compile"),
        ("`fp8_rows`: the 8B model with row-wise scales", "streamed", "fp8_rows", "pretune"),
        ("`bf16_products`: large f32, with `PRETUNE_BF16_PRODUCTS=1`", "streamed", "bf16_products", "pretune"),
    ):
        runs = results(benchmark, suite)
        yield label, runs.cell("problems"), *runs.part(who).cells("alone / spaced", "least", "most")
    layers = results("streamed", "decode").part("layers.pretune")
    yield "all 28 layers of the 1.5B model at 16 tokens", "", layers.cell("alone", "spaced"), "", ""


@table
def ranges(results):
    yield "ranges", "speedup", "least", "share of exact tuning's saving", "tuning, s"
    for label, case in (
        ("Llama-8B's linear layers and GPT-2's head, 1 to 8,192 tokens", "linear"),
        ("a stem, a depthwise filter and a 1-D filter", "convs"),
    ):
        yield label, *results("ranges", case).cells("enabled.mean", "enabled.least", "kept", "tuning_s")


@table
def random_lengths(results):
    yield "GPT-2 at random lengths", "mean step, ms", "speedup", "at the median", "slowest step, ms"
    paths = "step_ms.default / step_ms.pretune", "speedup.pretune", "median_speedup.pretune"
    yield "PyTorch / pretune", *results("ranges", "train").cells(*paths, "worst_ms.default / worst_ms.pretune")


@table
def tuning(results):
    yield "standard effort", "problems", "GPU time, s", "median", "slowest"
    for label, case in (
        ("seven models' training steps", "models"),
        ("the `everyday` and `pooling` suites", "suites"),
        ("the norms of `memory_bound`, compiling included", "norms"),
        ("attention at a fixed length", "attention"),
        ("attention's ranges", "attention_ranges"),
    ):
        yield label, *results("tuning", case).cells("problems", "gpu_s", "median_s", "slowest_s")


@table
def budget(results):
    yield "with a fifth of the time", "`--budget`", "the workload's order", "hindsight"
    for label, case in (("share of the saving, tuned", "tune all"), ("replayed", "replay all")):
        yield label, *results("budget", case).part("share_of_saving").cells("budget", "as_listed", "hindsight")


@table
def cache_growth(results):
    runs = results("cache_scale", "growth")
    yield "records", *runs.cells("few.records", "many.records")
    for label, name in (
        ("one lookup, decoded, µs", "lookup_us"),
        ("200 lookups, in one round trip after the login, ms", "lookups_200_ms"),
        ("`pretune status`, start-up included, s", "status_s"),
    ):
        yield label, *runs.cells(f"few.{name}", f"many.{name}")
    yield "writing a snapshot, s / opening it, ms", "", runs.cell("snapshot.write_s", "snapshot.open_ms")


@table
def whole_workload(results):
    runs = results("home_scale", "whole workload")
    yield "problems", "`lookup`, s", "`export`, s", "`report`, s"
    yield runs.cells("problems", "lookup", "export", "report")


@table
def cache_outages(results):
    yield "Redis is", "a process's first 100 lookups, noting misses, and its last flush (worst of 10), ms"
    for state in ("healthy", "dead", "silent", "trickling"):
        yield state, results("cache_scale", "outages").cell(f"{state}.worst_ms")


@table
def cache_sizing(results):
    runs = results("cache_scale", "sizing")
    record, attached, connection = (
        max(runs.values(f"bytes.{name}")) for name in ("in_redis", "attached", "connection")
    )
    start_us, counts_us = (max(runs.values(f"cpu_us.{name}")) for name in ("serve_200", "counts"))
    memory = "their memory, MB", "with attachments, MB", "connections, MB"
    yield "GPUs", "records", *memory, "Redis's time if all start at once, ms", "counts, % of one core"
    for gpus in (10, 100, 1000, 10_000):
        records, cores = 100 * gpus, gpus * counts_us / 10e6  # a process sends its counts every 10 s
        megabytes = (size / 1e6 for size in (records * record, records * (record + attached), gpus * connection))
        rough = (f"{float(f'{each:.2g}'):,g}" for each in (*megabytes, gpus * start_us / 1e3, 100 * cores))
        yield number(gpus), number(records), *rough


@table
def queue(results):
    submitting, recovery = results("fleet_scale", "submitting"), results("fleet_scale", "recovery")
    yield "`python -m benchmarks.fleet_scale`", ""
    yield f"submit {submitting.cell('problems')} problems, s / MB", submitting.cell("submit.s", "submit.mb")
    yield "Redis memory for a queued job, bytes", submitting.cell("job_bytes")
    yield "from SIGTERM until another worker runs the job, s", recovery.cell("SIGTERM_s")
    yield "from SIGKILL of a whole machine until another worker runs the job, s", recovery.cell("SIGKILL_s")
    yield "a device's median idle time between two jobs, ms", results("fleet_scale", "idling").cell("between_jobs_ms")


@table
def soak(results):
    yield (columns := ("jobs", "faults", "tuned", "lost", "stuck", "failed", "wrong"))
    yield results("soak", "soak").cells(*columns)


@table
def signatures(results):
    yield "", "opening and a first lookup, ms", "each further problem's first lookup, µs"
    for keys in ("no keys", "trusted keys"):
        yield keys, *results("first_lookups", "redis").part(keys).cells("first_ms", "further_us")


@table
def readers(results):
    yield "input", "CPU time, s", "peak memory, MB"
    for label, case in (
        ("100,000 distinct problems as JSON Lines", "JSON Lines"),
        ("a 1 GB trace", "profiler trace"),
        ("a 1 GB cuBLASLt log", "cuBLASLt log"),
    ):
        yield label, *results("readers", case).cells("cpu_s", "peak_mb")


def chart():
    results = Results()
    rows = {label: results("models", case).figures[-1]["speedup"] for case, label in _STEPS.items()}
    bars = {label: [speedups[way] for way in _WAYS] for label, speedups in rows.items()}
    return svg("Speedup over eager PyTorch (bars start at 1)", _WAYS.values(), bars)


def pages():
    return [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def with_fresh_tables(text):
    return MARKED.sub(lambda marked: marked[1] + markdown(TABLES[marked[2]]) + marked[3], text)


if __name__ == "__main__":
    CHART.write_text(chart())
    for page in pages():
        page.write_text(with_fresh_tables(page.read_text()))
