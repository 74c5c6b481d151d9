"""What the two kernels for a few tokens times a weight matrix share. All their sizes are arguments."""

import struct

from pretune.backends.kernels.source import assemble
from pretune.backends.program import Kernel, ProgramSource, Scalar, pointers
from pretune.schema.dtypes import FP8, itemsize
from pretune.schema.gemm import EPILOGUES, Gemm
from pretune.schema.tensor import ceil_div

FRAGMENT_BYTES = 32 * 4 * 4
_LONGEST = 1 << 22  # so that offsets within a tile fit 32 bits


def is_decode(problem: Gemm) -> bool:
    """Rows of tokens times a matrix of weights, each row of either a whole number of vectors."""
    epilogue = EPILOGUES[problem.epilogue]
    if problem.batch > 1 or problem.sm_count or epilogue.aux or epilogue.gradient_of or problem.alignment < 16:
        return False
    in_vectors = all(size % 16 == 0 and size < _LONGEST for size in _row_bytes(problem))
    return in_vectors and problem.sources[0].strides[2] == 1 and problem.result.strides[1] < _LONGEST


def program(
    problem: Gemm, templates: str, tile: dict[str, int], more: dict[str, object], staged_bytes: int
) -> ProgramSource:
    """`tile` has TOKENS, COLUMNS, FRAGMENTS, SPLIT, SHARES and THREADS. The last template has the kernel."""
    epilogue, operands = EPILOGUES[problem.epilogue], problem.operands()
    types = {"a": "const u8", "b": "const u8", "d": "RESULT", "bias": "const RESULT"}
    definitions = {**tile, **more} | {
        "PARAMETERS": ", ".join(
            f"{types.get(each.name, 'const float')}* __restrict__ {each.name}" for each in operands
        ),
        "OPERANDS": ", ".join(each.name for each in operands),
        "RESULT": problem.result.dtype,
        "BIAS": epilogue.bias,
        "ACTIVATION": epilogue.activation,
        "ACCUMULATE": problem.accumulate,
        "SCALED": problem.dtype in FP8,
        "ROW_SCALES": problem.row_scales,
    }
    shape = Scalar(struct.pack("6i", problem.m, problem.n, *_row_bytes(problem), problem.result.strides[1]))
    blocks = ceil_div(problem.m, tile["TOKENS"]) * ceil_div(problem.n, tile["COLUMNS"]) * tile["SPLIT"]
    shared_bytes = staged_bytes + inbox_bytes(tile["FRAGMENTS"], tile["SPLIT"], tile["SHARES"])
    text, name = assemble(__package__, f"decode_sum {templates}", definitions, largest=0), templates.split()[-1]
    kernel = Kernel(text, f"pretune_{name}", (shape, *pointers(len(operands))), blocks, tile["THREADS"], shared_bytes)
    return ProgramSource((kernel,))


def inbox_bytes(fragments: int, split: int, shares: int) -> int:
    return FRAGMENT_BYTES * ceil_div(fragments, split) * split * shares if split * shares > 1 else 0


def _row_bytes(problem: Gemm) -> tuple[int, int, int]:
    """The length of a row of either factor, and how far apart each factor's rows lie."""
    (a, b), size = problem.sources, itemsize(problem.dtype)
    return problem.k * size, a.strides[1] * size, max(b.strides[1:]) * size
