"""The kernel that writes f32 values as bf16 pieces."""

from typing import Any

from pretune.backends.kernels.source import widest
from pretune.backends.program import Kernel, Pointer
from pretune.backends.steps import PIECES, Split
from pretune.backends.triton.planes import WARPS, row_tiles
from pretune.backends.triton.source import Buffer, Multiple, is_wide, triton_kernel


def pieces_kernel(step: Split) -> Kernel:
    (batch, lines, length), (_, _, padded_lines, padded_length) = step.source.shape, step.target.shape
    width = widest(step.alignment // 4, step.start, length, *step.source.strides[:2])
    given: dict[str, Any] = row_tiles(batch * padded_lines, padded_length) | {
        "source": Buffer(Pointer(0, 4 * step.start), "f32", 4 * width),
        "target": Buffer(Pointer(1), "bf16"),
        "rows": batch * padded_lines,
        "padded_lines": padded_lines,
        "padded_length": Multiple(padded_length, 8),
        "lines": lines,
        "length": Multiple(length, width),
        "steps": tuple(Multiple(each, width) for each in step.source.strides[:2]),
        "target_steps": tuple(Multiple(each, 8) for each in step.target.strides[:3]),
        "BLOCKS": [PIECES.index(piece) for piece in step.blocks],
        "WIDE": is_wide(step.source.span, step.target.span),
    }
    return triton_kernel(__package__, "pieces", given["programs"], WARPS, given)
