"""The kernel that writes f32 values as bf16 pieces. Its sizes are arguments."""

import struct

from pretune.backends.kernels.source import assemble, blocks_for, widest
from pretune.backends.program import Kernel, Pointer, Scalar
from pretune.backends.steps import PIECES, Split


def pieces_kernel(step: Split) -> Kernel:
    (batch, lines, length), (_, _, padded_lines, padded_length) = step.source.shape, step.target.shape
    threads = batch * padded_lines * padded_length // 8
    sizes = (
        threads,
        padded_length // 8,
        padded_lines,
        lines,
        length,
        *step.source.strides[:2],
        *step.target.strides[:3],
    )
    definitions = {
        "WIDTH": widest(step.alignment // 4, step.start, length, *step.source.strides[:2]),
        "BLOCKS": ", ".join(str(PIECES.index(piece)) for piece in step.blocks),
    }
    arguments = (Scalar(struct.pack("10q", *sizes)), Pointer(0, 4 * step.start), Pointer(1))
    return Kernel(
        assemble(__package__, "pieces", definitions, largest=8 * threads),
        "pretune_pieces",
        arguments,
        blocks_for(threads),
    )
