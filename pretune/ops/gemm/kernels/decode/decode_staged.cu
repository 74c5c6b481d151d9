// Tokens times a weight matrix on Hopper's warpgroup instructions, with the operands swapped: weights fill the 64 rows
// that an instruction must have, and the tokens its columns, of which 8 will do. Both pass through STAGES stages of
// shared memory, each DEPTH panels of 128 bytes a row, swizzled as the tensor cores read them.

constexpr int PANEL = (COLUMNS + TOKENS) * 128, STAGE = DEPTH * PANEL;

// A thread's share of copying ROWS rows of a matrix into a stage. Rows past the matrix's end are left alone, since only
// sums that are dropped meet them. Bytes past the end of k become zeros.
template <int ROWS, bool STREAMED> struct Copier {
    static constexpr int PER_ROW = 8 * DEPTH, AT_ONCE = THREADS / PER_ROW, TURNS = (ROWS + AT_ONCE - 1) / AT_ONCE;
    const int row = threadIdx.x / PER_ROW, chunk = threadIdx.x % PER_ROW, pitch, count;
    const u8* const first;

    Copier(const u8* matrix, int pitch, int start, int rows)
        : pitch(pitch), count(min(ROWS, rows - start)), first(matrix + (long long)(start + row) * pitch) {}

    void operator()(unsigned stage, int start, int end) const {
        const int at = start + 16 * chunk, bytes = at < end ? 16 : 0;
        const u8* source = first + (bytes ? at : 0);
#pragma unroll
        for (int i = 0; i < TURNS; i++, source += AT_ONCE * pitch) {
            const unsigned target = stage + chunk / 8 * PANEL + row * 128 + (chunk ^ (row + i * AT_ONCE % 8)) % 8 * 16 + i * AT_ONCE * 128;
            const unsigned is_there = row + i * AT_ONCE < count;
            if (STREAMED) asm volatile("{ .reg .pred there; setp.ne.u32 there, %3, 0; @there cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2; }" :: "r"(target), "l"(source), "r"(bytes), "r"(is_there) : "memory");
            else asm volatile("{ .reg .pred there; setp.ne.u32 there, %3, 0; @there cp.async.cg.shared.global [%0], [%1], 16, %2; }" :: "r"(target), "l"(source), "r"(bytes), "r"(is_there) : "memory");
        }
    }
};

extern "C" __global__ void CLUSTERED __launch_bounds__(THREADS, 1) pretune_decode_staged(const Shape shape, PARAMETERS) {
    extern __shared__ __align__(1024) u8 memory[];
    const unsigned stages = shared_address(memory);
    Tile tile({OPERANDS}, shape, memory + STAGES * STAGE);
    const unsigned panels = (shape.k_bytes + 127) / 128;
    const int start = panels * tile.rank / SPLIT * 128, end = min((int)(panels * (tile.rank + 1) / SPLIT * 128), shape.k_bytes);
    const Copier<COLUMNS, true> copy_weights(b, shape.b_pitch, tile.first_column, shape.n);
    const Copier<TOKENS, false> copy_tokens(a, shape.a_pitch, tile.first_token, shape.m);
    const auto copy = [&](int stage, int at) {
        if (at < end) {
            copy_weights(stages + stage * STAGE, at, end);
            copy_tokens(stages + stage * STAGE + COLUMNS * 128, at, end);
        }
        commit_copies();
    };
#pragma unroll 1
    for (int stage = 0; stage < STAGES - 1; stage++) copy(stage, start + stage * DEPTH * 128);
    tile.begin();

    // FP8's tensor cores keep few bits of a sum, so with PROMOTED each stage's is added up outside them.
    const unsigned group = COLUMNS == 64 ? 0 : __shfl_sync(0xffffffff, threadIdx.x / 128, 0), described = address_of(memory);
    float sums[SUMS] = {}, latest[SUMS] = {};
    float (&running)[SUMS] = PROMOTED ? latest : sums;
#pragma unroll 1
    for (int at = start, stage = 0; at < end; at += DEPTH * 128, stage = stage == STAGES - 1 ? 0 : stage + 1) {
        await_copies<STAGES - 2>();
        __syncthreads();
        begin_products(running);
#pragma unroll
        for (int i = 0; i < 4 * DEPTH; i++) {
            const unsigned panel = described + stage * (STAGE / 16) + (i / 4 * PANEL + i % 4 * 32) / 16;
            multiply(running, descriptor(panel + group * (64 * 128 / 16)), descriptor(panel + COLUMNS * 128 / 16), i || !PROMOTED);
        }
        commit_products();
        copy(stage ? stage - 1 : STAGES - 1, at + (STAGES - 1) * DEPTH * 128);
        await_products(running);
        if (PROMOTED)
#pragma unroll
            for (int i = 0; i < SUMS; i++) sums[i] += latest[i];
    }
    const int row = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
    tile.finish(sums, threadIdx.x / 32 * (TOKENS / 8), 0, [=](unsigned fragment, int i) {
        return int2{int(fragment % (TOKENS / 8)) * 8 + 2 * quarter + i % 2, int(fragment / (TOKENS / 8)) * 16 + i / 2 * 8 + row};
    });
}
