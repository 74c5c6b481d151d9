"""Around cuDNN's attention: its tables of lengths and offsets, the mask as an aligned bias, and padded statistics.

Sizes are as cuDNN has them: a sequence is one of `fold` parts of an example's heads.
"""

import triton
import triton.language as tl


@triton.jit
def attention_stage(
    mask: tl.tensor, stats: tl.tensor, tables: tl.tensor, bias: tl.tensor, padded: tl.tensor,
    batch: int, q_len: int, keys: int, fold: int, sequences: int, heads: int, q_capacity: int, table_pitch: int,
    bias_shape: tl.tuple, mask_strides: tl.tuple, tensors: tl.tuple, LANES: tl.constexpr, PACK: tl.constexpr,
) -> None:  # fmt: skip
    """`tensors` has the heads, batch stride and head stride of each one that has a table of offsets."""
    lane = (tl.program_id(0) * LANES + tl.arange(0, LANES)).to(tl.uint32)
    if tables is not None and tl.program_id(0) * LANES <= sequences:
        example, part = lane // fold.to(tl.uint32), lane % fold.to(tl.uint32)
        real, listed = example < batch, lane <= sequences
        tl.store(tables + lane, tl.where(real, q_len, 0), listed)
        tl.store(tables + table_pitch + lane, tl.where(real, keys, 0), listed)
        for at in tl.static_range(len(tensors)):
            within = example * tensors[at][1] + part * tensors[at][0] // fold * tensors[at][2]
            tl.store(tables + (2 + at) * table_pitch + lane, tl.where(real, within, batch * tensors[at][1]), listed)
    if stats is not None:
        row, token = lane // q_capacity.to(tl.uint32), lane % q_capacity.to(tl.uint32)
        known = (row < batch * fold * heads) & (token < q_len)
        tl.store(padded + lane, tl.load(stats + row * q_len + token, known, 0), row < sequences * heads)
    if mask is not None:
        packs, tokens, planes = bias_shape[3].to(tl.uint32), bias_shape[2].to(tl.uint32), bias_shape[1].to(tl.uint32)
        row, plane = lane[:, None] // packs % tokens, lane[:, None] // packs // tokens
        sequence, within = plane // planes, tl.arange(0, PACK)[None, :]
        example, head = sequence // fold.to(tl.uint32), sequence % fold.to(tl.uint32) * heads + plane % planes
        key = (lane[:, None] % packs).to(tl.int32) * PACK + within
        line = mask + example * mask_strides[0] + head * mask_strides[1] + row * mask_strides[2]
        is_boolean: tl.constexpr = mask.dtype.element_ty == tl.uint8
        values = tl.load(
            line + key, (sequence < bias_shape[0]) & (example < batch) & (row < q_len) & (key < keys), is_boolean
        )
        if is_boolean:
            values = tl.where(values != 0, 0, -float("inf"))
        tl.store(bias + lane[:, None].to(tl.int64) * PACK + within, values, sequence < bias_shape[0])


@triton.jit
def attention_unstage(
    stats: tl.tensor, padded: tl.tensor, batch: int, q_len: int, fold: int, heads: int, q_capacity: int,
    LANES: tl.constexpr,
) -> None:  # fmt: skip
    lane = (tl.program_id(0) * LANES + tl.arange(0, LANES)).to(tl.uint32)
    row, token = lane // q_len.to(tl.uint32), lane % q_len.to(tl.uint32)
    real = row < batch * fold * heads
    tl.store(stats + lane, tl.load(padded + row * q_capacity + token, real), real)
