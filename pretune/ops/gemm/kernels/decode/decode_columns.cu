// A few tokens times a weight matrix stored [k, n], without tensor cores. A lane has four columns. Groups of LANES
// lanes, which span the block's columns, take turns along k, DEPTH rows at a time. A fragment is one token's sums.

typedef Pack<ELEMENT, 4> Four;
constexpr int LANES = COLUMNS / 4, TURN = SLOTS * (32 / LANES) * DEPTH;

extern "C" __global__ void CLUSTERED __launch_bounds__(THREADS, 1) pretune_decode_columns(const Shape shape, PARAMETERS) {
    extern __shared__ __align__(16) u8 memory[];
    Tile tile({OPERANDS}, shape, memory);
    const int lane = threadIdx.x % LANES, k = shape.k_bytes / sizeof(ELEMENT);
    const u8* const columns = b + min(tile.first_column + 4 * lane, shape.n - 4) * sizeof(ELEMENT);

    Four weights[DEPTH], next[DEPTH];
    const auto load = [&](int start) {
#pragma unroll
        for (int row = 0; row < DEPTH; row++) {
            next[row] = {};
            if (start + row / 4 * 4 < k) next[row] = *(const Four*)(columns + (long long)(start + row) * shape.b_pitch);
        }
    };
    int start = (tile.rank * THREADS + threadIdx.x) / LANES * DEPTH;
    load(start);
    tile.begin();

    float sums[TOKENS * 4] = {};
#pragma unroll 1
    for (; start < k; start += TURN) {
#pragma unroll
        for (int row = 0; row < DEPTH; row++) weights[row] = next[row];
        load(start + TURN);
#pragma unroll
        for (int first = 0; first < DEPTH; first += 4)
#pragma unroll
            for (int i = 0; i < TOKENS; i++) {
                const u8* const token = a + min(tile.first_token + i, shape.m - 1) * shape.a_pitch;
                Four values = {};
                if (!first || start + first < k) values = *(const Four*)(token + (start + first) * sizeof(ELEMENT));
#pragma unroll
                for (int j = 0; j < 16; j++) sums[4 * i + j % 4] += widen(values.at[j / 4]) * widen(weights[first + j / 4].at[j % 4]);
            }
    }
#pragma unroll
    for (int apart = LANES; apart < 32; apart *= 2)
#pragma unroll
        for (int i = 0; i < 4 * TOKENS; i++) sums[i] += __shfl_xor_sync(0xffffffff, sums[i], apart);
    const bool writes = threadIdx.x % 32 < LANES;  // a warp's other groups have the same sums
    tile.finish(sums, 0, threadIdx.x / 32, [=](unsigned fragment, int i) { return int2{writes ? int(fragment) : TOKENS, 4 * lane + i}; });
}
