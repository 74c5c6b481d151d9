// Write f32 values as bf16 pieces. A thread takes eight neighbours, and writes one vector to each of the target's blocks.

struct Shape { long long threads, vectors, padded_lines, lines, length, batch_step, line_step, target_batch_step, block_step, target_line_step; };

extern "C" __global__ void __launch_bounds__(256) pretune_pieces(const Shape shape, const float* __restrict__ source, bf16* __restrict__ target) {
    const position_t thread = (position_t)blockIdx.x * 256 + threadIdx.x, row = thread / (position_t)shape.vectors;
    if (thread >= shape.threads) return;
    const long long column = thread % (position_t)shape.vectors * 8, line = row % (position_t)shape.padded_lines, batch = row / (position_t)shape.padded_lines;
    Pack<float, WIDTH> values[8 / WIDTH] = {};
#pragma unroll
    for (int i = 0; i < 8; i += WIDTH)
        if (line < shape.lines && column + i < shape.length)
            values[i / WIDTH] = *(const Pack<float, WIDTH>*)(source + batch * shape.batch_step + line * shape.line_step + column + i);

    Pack<unsigned, 4> pieces[4] = {};  // in the order of PIECES
#pragma unroll
    for (int i = 0; i < 8; i++) {
        const float value = values[i / WIDTH].at[i % WIDTH];
        const bool is_finite = fabsf(value) <= 3.402823466e38f;
        bf16 each[4] = {{(unsigned short)(value != value ? 0x7fff : __float_as_uint(value) >> 16)}};  // rounding could overflow
        each[1].bits = is_finite ? each[0].bits : 0;
        const float rest = is_finite ? value - widen(each[0]) : 0;
        narrow(each[2], rest);
        narrow(each[3], rest - widen(each[2]));
#pragma unroll
        for (int piece = 0; piece < 4; piece++) pieces[piece].at[i / 2] |= (unsigned)each[piece].bits << i % 2 * 16;
    }
    constexpr int blocks[] = {BLOCKS};
#pragma unroll
    for (int i = 0; i < sizeof blocks / sizeof(int); i++)
        *(Pack<unsigned, 4>*)(target + batch * shape.target_batch_step + i * shape.block_step + line * shape.target_line_step + column) = pieces[blocks[i]];
}
