// A few tokens times a weight matrix that goes from memory straight to registers. Any order of k will do if both factors
// have it, so each lane loads 16 bytes of a row and hands them to the tensor core as they come. A block's warps take
// turns along k, DEPTH loads of 64 bytes a row at a time.

typedef Pack<unsigned, 4> Words;

inline Words load_weights(const u8* pointer, bool is_there) {
    Words w = {};
    asm volatile("{ .reg .pred there; setp.ne.u32 there, %5, 0; @there ld.global.nc.L1::no_allocate" PREFETCH ".v4.u32 {%0, %1, %2, %3}, [%4]; }"
        : "+r"(w.at[0]), "+r"(w.at[1]), "+r"(w.at[2]), "+r"(w.at[3]) : "l"(pointer), "r"((unsigned)is_there));
    return w;
}

inline void multiply(float* sums, const unsigned* upper, const unsigned* lower, const unsigned* weights) {
    asm(MMA " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]), "r"(weights[0]), "r"(weights[1]));
}

extern "C" __global__ void CLUSTERED __launch_bounds__(THREADS, 1) pretune_decode_direct(const Shape shape, PARAMETERS) {
    extern __shared__ __align__(16) u8 memory[];
    constexpr int DOWN = (TOKENS + 15) / 16, ACROSS = COLUMNS / 8, TURN = 64 * DEPTH;
    Tile tile({OPERANDS}, shape, memory);
    const int warp = threadIdx.x / 32, row = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
    const u8 *weight_rows[ACROSS], *token_rows[TOKENS / 8];
#pragma unroll
    for (int j = 0; j < ACROSS; j++) weight_rows[j] = b + (long long)min(tile.first_column + 8 * j + row, shape.n - 1) * shape.b_pitch;
#pragma unroll
    for (int i = 0; i < TOKENS / 8; i++) token_rows[i] = a + (long long)(tile.first_token + 8 * i + row) * shape.a_pitch;

    Words weights[DEPTH][ACROSS], tokens[DEPTH][2 * DOWN];
    const auto load = [&](int at, int step) {
#pragma unroll
        for (int j = 0; j < ACROSS; j++) weights[step][j] = load_weights(weight_rows[j] + at + 64 * step, at + 64 * step < shape.k_bytes);
#pragma unroll
        for (int i = 0; i < 2 * DOWN; i++) {
            tokens[step][i] = {};
            if (i < TOKENS / 8 && tile.first_token + 8 * i + row < shape.m && at + 64 * step < shape.k_bytes)
                tokens[step][i] = *(const Words*)(token_rows[i % (TOKENS / 8)] + at + 64 * step);
        }
    };
    int start = (tile.rank * SHARES + warp) * TURN;
#pragma unroll
    for (int step = 0; step < DEPTH; step++) load(start + 16 * quarter, step);
    tile.begin();
#if AHEAD
    if (threadIdx.x < COLUMNS && tile.rank == 0 && tile.first_column + threadIdx.x < shape.n && SLOTS * TURN < shape.k_bytes)
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(b + (long long)(tile.first_column + threadIdx.x) * shape.b_pitch + SLOTS * TURN), "r"(shape.k_bytes - SLOTS * TURN));
#endif

    // The next turn's loads are issued in this one. Within one turn the compiler would put each off until it is needed.
    float sums[DOWN * ACROSS * 4] = {};
#pragma unroll 1
    while (start < shape.k_bytes) {
        start += SLOTS * TURN;
#pragma unroll
        for (int half = 0; half < 2 * DEPTH; half++)
#pragma unroll
            for (int i = 0; i < DOWN * ACROSS; i++) {
                const int step = half / 2, word = half % 2 * 2, upper = i / ACROSS * 2;
                multiply(sums + 4 * i, tokens[step][upper].at + word, tokens[step][upper + 1].at + word, weights[step][i % ACROSS].at + word);
            }
#pragma unroll
        for (int step = 0; step < DEPTH; step++) load(start + 16 * quarter, step);
    }
    tile.finish(sums, 0, warp, [=](unsigned fragment, int i) {
        return int2{int(fragment / ACROSS) * 16 + i / 2 * 8 + row, int(fragment % ACROSS) * 8 + 2 * quarter + i % 2};
    });
}
