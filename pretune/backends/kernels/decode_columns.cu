// A few tokens times a weight matrix stored [k, n], without tensor cores. A lane has four columns, and a block's warps
// take turns along k, DEPTH rows at a time. A fragment is one token's sums.

typedef Pack<ELEMENT, 4> Four;

extern "C" __global__ void CLUSTERED __launch_bounds__(THREADS, 1) pretune_decode_columns(const Shape shape, PARAMETERS) {
    extern __shared__ __align__(16) u8 memory[];
    Tile tile({OPERANDS}, shape, memory);
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, k = shape.k_bytes / sizeof(ELEMENT);
    const u8* const columns = b + min(tile.first_column + 4 * lane, shape.n - 4) * sizeof(ELEMENT);

    Four weights[DEPTH], next[DEPTH];
    const auto load = [&](int start) {
#pragma unroll
        for (int row = 0; row < DEPTH; row++) {
            next[row] = {};
            if (start + row / 4 * 4 < k) next[row] = *(const Four*)(columns + (long long)(start + row) * shape.b_pitch);
        }
    };
    int start = (tile.rank * SHARES + warp) * DEPTH;
    load(start);
    tile.begin();

    float sums[TOKENS * 4] = {};
#pragma unroll 1
    for (; start < k; start += SLOTS * DEPTH) {
#pragma unroll
        for (int row = 0; row < DEPTH; row++) weights[row] = next[row];
        load(start + SLOTS * DEPTH);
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
    tile.finish(sums, 0, warp, [=](unsigned fragment, int i) { return int2{int(fragment), 4 * lane + i}; });
}
