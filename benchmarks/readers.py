"""Time and peak memory of `pretune problems` on large files, which this script writes to a temporary folder.

python -m benchmarks.readers [--gigabytes 1]
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import parser_for, pretune_command
from benchmarks.saving import save


def problems():
    for index in range(100_000):
        if index % 2:
            problem = {"op": "gemm", "dtype": "bf16", "m": index, "n": 4096, "k": 4096, "trans_b": True}
        else:
            shapes = {"input": [index + 1, 64, 56, 56], "weight": [64, 64, 3, 3], "padding": 1}
            problem = {"op": "conv", "dtype": "bf16", "layout": "channels_last", **shapes}
        yield json.dumps(problem | {"name": f"layer {index}"}) + "\n"


def trace():
    """One event in four is a GEMM, several times the share in a model's trace."""
    yield '{"schemaVersion": 1, "traceEvents": [\n'
    templates = []
    for index in range(2000):
        m, name = index + 1, ("aten::mm", "aten::view", "aten::add_", "aten::empty")[index % 4]
        args = {"External id": index, "Concrete Inputs": ["", ""], "Input type": ["c10::BFloat16"] * 2}
        args |= {"Input Strides": [[768, 1], [1, 768]], "Input Dims": [[m, 768], [768, 3072]], "Ev Idx": index}
        event = {"ph": "X", "cat": "cpu_op", "name": name, "pid": 1, "tid": 1, "ts": "%d", "dur": 7.5, "args": args}
        templates.append(json.dumps(event).replace('"%d"', "%d") + ",\n")
    for index, template in enumerate(itertools.cycle(templates)):
        yield template % (10 * index)


def log():
    for index in itertools.count():
        m, at = index % 500 + 1, 0x7F0000000000 + 512 * index
        a, b, d = (f"[type=R_16BF rows={r} cols={c} ld={r}]" for r, c in ((768, 3072), (768, m), (3072, m)))
        yield (
            f"[2026-01-01 00:00:00][cublasLt][1][Trace][cublasLtMatmul] A={at:#X} Adesc={a} B={at:#X} Bdesc={b} "
            f"C={at:#X} Cdesc={d} D={at:#X} Ddesc={d} computeDesc=[computeType=COMPUTE_32F scaleType=R_32F "
            f"transa=OP_T] algo=[algoId=66] workSpace={at:#X} workSpaceSizeInBytes=0 beta=0 outOfPlace=0 stream=0X0\n"
        )


def measure(title, path, pieces, most_bytes, ending=""):
    with path.open("w") as file:
        written = 0
        for piece in pieces:
            written += file.write(piece)
            if written >= most_bytes:
                break
        file.write(ending)
    start = time.perf_counter()
    with subprocess.Popen(pretune_command("problems", path), stdout=subprocess.PIPE) as reader:
        distinct = sum(1 for _ in reader.stdout)
        _, status, usage = os.wait4(reader.pid, 0)
    if status:
        sys.exit(f"reading the {title} failed")
    figures = {"s": round(time.perf_counter() - start, 1), "cpu_s": round(usage.ru_utime + usage.ru_stime, 1)}
    figures |= {"file_mb": round(written / 1e6), "problems": distinct, "peak_mb": round(usage.ru_maxrss * 1024 / 1e6)}
    save("readers", title, figures)
    path.unlink()


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--gigabytes", type=float, default=1.0, help="size of the trace and of the log")
    size = parser.parse_args().gigabytes * 1e9
    with tempfile.TemporaryDirectory() as folder:
        measure("JSON Lines", Path(folder, "problems.jsonl"), problems(), float("inf"))
        measure("profiler trace", Path(folder, "trace.json"), trace(), size, "{}]}")
        measure("cuBLASLt log", Path(folder, "cublaslt.log"), log(), size)
