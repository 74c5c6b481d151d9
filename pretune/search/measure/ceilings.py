"""Measure a target's roofline."""

from contextlib import ExitStack
from statistics import median

from pretune.backends.profiler import Profiler
from pretune.ops import planner
from pretune.schema.dtypes import FLOATS, FP8
from pretune.schema.gemm import Gemm
from pretune.schema.record import Policy
from pretune.schema.target import CPU, Ceilings, TargetInfo
from pretune.search.measure.arena import Arena

_GPU_SIZES = {"f16": 4096, "bf16": 4096, "tf32": 4096, "e4m3": 4096, "f32": 3072, "f64": 2048}


def target_info(profiler: Profiler) -> TargetInfo:
    """Raises DeviceBusy rather than publish figures taken under contention."""
    on_cpu = profiler.backend.target == CPU
    profiler.require_quiet()
    sizes = dict.fromkeys(FLOATS, 256) if on_cpu else _GPU_SIZES
    tflops = {
        dtype: max(_tflops(profiler, problem) for problem in _large_gemms(dtype, n)) for dtype, n in sizes.items()
    }
    if "e4m3" in tflops:  # on a GPU with no FP8 this is the rate of the plan that stands in for it
        tflops["e5m2"] = tflops["e4m3"]
    ceilings = Ceilings(_bandwidth_gbs(profiler, (32 if on_cpu else 512) << 20), tflops)
    profiler.require_quiet()
    return TargetInfo(profiler.backend.target, ceilings, profiler.device_properties())


def _large_gemms(dtype: str, n: int) -> list[Gemm]:
    """Which layout is the faster depends on the type. FP8 kernels take only a transposed B."""
    layouts = (True,) if dtype in FP8 else (True, False)
    return [Gemm(dtype=dtype, m=n, n=n, k=2 * n, trans_b=flipped) for flipped in layouts]


def _bandwidth_gbs(profiler: Profiler, nbytes: int) -> float:
    with ExitStack() as stack:
        start = profiler.allocate(2 * nbytes)
        stack.callback(profiler.free, start)
        profiler.poison(start, 2 * nbytes)
        profiler.copy(start, start + nbytes, nbytes)
        return round(
            2 * nbytes / median(profiler.time_us(lambda: profiler.copy(start, start + nbytes, nbytes), 5)) / 1e3, 1
        )


def _tflops(profiler: Profiler, problem: Gemm) -> float:
    with Arena(profiler, problem) as arena:
        launch = arena.launcher(next(planner.defaults(profiler.backend, problem, Policy())).executable)
        launch()
        return round(problem.flops / median(profiler.time_us(launch, 5)) / 1e6, 4)
