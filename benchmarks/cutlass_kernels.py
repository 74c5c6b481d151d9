"""CUTLASS's Hopper kernels beside the plans of tuned GEMMs and dense fused convolutions.

    python -m benchmarks.cutlass_kernels build CUTLASS_SOURCE kernels.so    # needs nvcc, and no GPU
    python -m benchmarks.cutlass_kernels time kernels.so benchmarks/suites/{decode,fp8_rows,fused}.jsonl

CUTLASS computes the bare product, with no bias, scales or activation, so its time is a lower bound. GEMMs are timed
as in benchmarks/streamed.py, and convolutions in a graph of 20 calls. It takes linear layers, and channels-last
convolutions of stride 1: any other problem fails the comparison with PyTorch's result.
"""

import ctypes
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

_TYPES = {"bf16": "bfloat16_t", "e4m3": "float_e4m3_t", "f16": "half_t"}
_WAYS = {
    "pingpong": ("KernelTmaWarpSpecializedPingpong", "PersistentScheduler"),
    "cooperative": ("KernelTmaWarpSpecializedCooperative", "PersistentScheduler"),
    "streamk": ("KernelTmaWarpSpecializedCooperative", "StreamKScheduler"),
}
KERNELS = [  # the type, the way, the tile and the cluster
    *(
        (dtype, way, rows, tokens, 128, 1)
        for dtype in ("bf16", "e4m3")
        for way, rows in (("pingpong", 64), ("streamk", 128))
        for tokens in (16, 64)
    ),
    ("bf16", "cooperative", 128, 64, 64, 2),
    ("e4m3", "pingpong", 64, 128, 128, 2),
    ("e4m3", "cooperative", 128, 128, 128, 2),
    ("e4m3", "cooperative", 128, 64, 128, 2),
    *(("f16", "conv", rows, 128, 64, cluster) for rows in (64, 128) for cluster in (1, 2)),
]


def name_of(kernel):
    return "_".join(map(str, kernel))


def build(source, library):
    def compiled(folder, kernel):
        dtype, way, *sizes = kernel
        named = {"NAME": name_of(kernel), "ELEMENT": _TYPES[dtype]}
        named |= zip(("TILE_M", "TILE_N", "TILE_K", "CLUSTER_M"), sizes, strict=True)
        named |= zip(("SCHEDULE", "SCHEDULER"), _WAYS.get(way, ()), strict=False)
        flags = "-c -O3 -DNDEBUG -w -std=c++17 --expt-relaxed-constexpr -gencode=arch=compute_90a,code=sm_90a"
        command = ["nvcc", *flags.split(), "-Xcompiler=-fPIC", f"-I{source}/include,{source}/tools/util/include"]
        command.append(Path(__file__).with_suffix(".cu"))
        path = Path(folder, f"{name_of(kernel)}.o")
        subprocess.run([*command, *(f"-D{name}={value}" for name, value in named.items()), "-o", path], check=True)
        return path

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as threads:
        subprocess.run(["nvcc", "-shared", *threads.map(partial(compiled, folder), KERNELS), "-o", library], check=True)


def time_suites(library, *suites):
    import cupy
    import torch

    import pretune.torch
    from benchmarks.kernels import in_pretune, random_tensors
    from benchmarks.streamed import graph_of, streamed_copies, times_us
    from pretune.schema.problem import describe_problem
    from pretune.search.measure.pytorch.gemm import calls
    from pretune.workloads import read_workloads

    def launch(kernel, sizes, *tensors):
        pointers = [*(each.data_ptr() for each in (*tensors, workspace)), stream.ptr]
        if getattr(kernels, name_of(kernel))((ctypes.c_int * len(sizes))(*sizes), *map(ctypes.c_void_p, pointers)):
            raise RuntimeError(f"{name_of(kernel)} did not launch")

    def gemm(problem):
        copies = streamed_copies(problem)
        ours = graph_of([calls(problem, each)[0] for each in copies], enabled=True)
        given = [((problem.m, problem.n, problem.k), *(each[name] for name in "abd")) for each in copies]
        return ours, given, copies[0]["a"].float() @ copies[0]["b"].float()

    def conv(problem):
        t, pad = random_tensors(problem), problem.padding[0][0]
        sizes = (*t["x"].permute(0, 2, 3, 1).shape, *t["w"].permute(0, 2, 3, 1).shape, pad)
        right = torch.nn.functional.conv2d(t["x"], t["w"], padding=pad).float()
        return graph_of([in_pretune(runtime, problem, t)] * 20), [(sizes, t["x"], t["w"], t["y"])] * 20, right

    kernels, runtime, stream = ctypes.CDLL(Path(library).resolve()), pretune.Runtime(), cupy.cuda.Stream()
    stream.use()
    torch.cuda.set_stream(torch.cuda.ExternalStream(stream.ptr))
    workspace = torch.zeros(256 << 20, dtype=torch.uint8, device="cuda")
    pretune.torch.enable(hand_back=False)
    for problem in read_workloads(suites).problems:
        if getattr(problem, "groups", 1) > 1 or runtime.plan(problem).source != "cache":
            continue
        ours, given, right = (gemm if problem.op == "gemm" else conv)(problem)
        graphs = {"pretune": ours}
        for kernel in (each for each in KERNELS if each[0] == problem.dtype):
            graphs[name_of(kernel)] = graph = graph_of([partial(launch, kernel, *each) for each in given])
            given[0][-1].zero_()
            graph.replay()
            assert (given[0][-1].float() - right).norm() < 2e-2 * right.norm(), f"{name_of(kernel)} is wrong"
        times = {name: us / len(given) for name, us in times_us(graphs).items()}
        ours_us, best = times.pop("pretune"), min(times, key=times.get)
        print(
            f"{times[best] / ours_us:5.2f} {describe_problem(problem)}: {ours_us:.1f} us; {best} {times[best]:.1f} us"
        )


if __name__ == "__main__":
    if len(sys.argv) < 4 or sys.argv[1] not in ("build", "time"):
        sys.exit(__doc__)
    (build if sys.argv[1] == "build" else time_suites)(*sys.argv[2:])
