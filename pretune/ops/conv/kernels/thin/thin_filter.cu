// Partial sums of the filter gradient of few channels. A tile of dy is staged beside the input under it. The warps form
// SHARES teams, each with a share of the tile's pixels and a set of partial sums. A warp has all the block's filters,
// and EIGHTS times 8 of their elements.

constexpr int PIXELS = TILE_H * TILE_W, TEAM = THREADS / 32 / SHARES, STEPS = PIXELS / STEP / SHARES;
constexpr int EIGHTS = (ELEMENTS + 8 * TEAM - 1) / (8 * TEAM), SIXTEENS = FILTERS / 16;
constexpr int LINE = LAST ? FILTERS : PIXELS;  // of the staged dy

inline int slope_at(unsigned f, unsigned pixel) { return LAST ? pixel * LINE_PITCH + f : f * LINE_PITCH + pixel; }

// 16 filters by STEP pixels.
inline Rows rows_at(const T* corner, unsigned lane) {
    Rows rows;
    if (LAST && sizeof(T) == 4) {
#pragma unroll
        for (int i = 0; i < 4; i++) rows.at[i] = bits_at(corner + slope_at(lane / 4 + i % 2 * 8, lane % 4 + i / 2 * 4));
        return rows;
    }
    const T* const line = corner + (LAST ? slope_at(lane & 8, lane / 16 * 8 + lane % 8) : slope_at(lane % 16, lane / 16 * STEP / 2));
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" TRANSPOSED ".shared.b16 {%0, %1, %2, %3}, [%4];"
        : "=r"(rows.at[0]), "=r"(rows.at[1]), "=r"(rows.at[2]), "=r"(rows.at[3])
        : "r"((unsigned)__cvta_generic_to_shared(line)) : "memory");
    return rows;
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) pretune_thin_filter(
    const Shape shape, const T* __restrict__ x, const T* __restrict__ dy, float* __restrict__ partial
) {
    extern __shared__ __align__(16) u8 memory[];
    T* const slopes = (T*)memory;
    T* const staged = slopes + PIXELS * FILTERS / LINE * LINE_PITCH;
    const unsigned lane = threadIdx.x % 32, member = threadIdx.x / 32 % TEAM, share = threadIdx.x / 32 / TEAM;
    const Slice slice;

    // Calls `use` for each of the thread's vectors of dy.
    constexpr int VECTORS = PIXELS * FILTERS / VECTOR / THREADS, WORDS = (VECTOR + PER_WORD - 1) / PER_WORD;
    const auto for_each_vector = [](auto use) {
#pragma unroll
        for (int i = 0; i < VECTORS; i++) {
            const unsigned mine = threadIdx.x * VECTOR, before = i * THREADS * VECTOR;
            const unsigned line = mine / LINE + before / LINE, along = mine % LINE + before % LINE;
            use(i, LAST ? along : line, LAST ? line : along);
        }
    };
    typedef Pack<unsigned, WORDS> Words;
    Input input;
    Words held[VECTORS];
    const auto fetch = [&](const Tile& tile) {
        const T* const start = dy + tile.start(shape, slice);
        for_each_vector([&](int i, unsigned f, unsigned pixel) {
            const T* const at = start + Tile::offset(shape, f, pixel / TILE_W, pixel % TILE_W);
            held[i] = {};
            if (slice.has(f) && tile.has(shape, pixel / TILE_W, pixel % TILE_W)) held[i] = VECTOR == 1 ? Words{bits_at(at)} : *(const Words*)at;
        });
        input.fetch(x, shape, slice, tile);
    };
    const auto store = [&] {
        for_each_vector([&](int i, unsigned f, unsigned pixel) {
            if (VECTOR == 1) return put(slopes + slope_at(f, pixel), held[i].at[0]);
#pragma unroll
            for (int word = 0; word < WORDS; word++) held[i].at[word] = rounded(held[i].at[word]);
            *(Words*)(slopes + slope_at(f, pixel)) = held[i];
        });
        input.store(staged);
    };
    fetch(Tile(shape, blockIdx.x / SLICES));

    const unsigned first = share * STEPS * STEP;
    int elements[EIGHTS];
#pragma unroll
    for (int eight = 0; eight < EIGHTS; eight++)
        elements[eight] = element_at((member * EIGHTS + eight) * 8 + lane / 4) + pixel_at(first / TILE_W, first % TILE_W + lane % 4 * PER_WORD);
    float sums[SIXTEENS][EIGHTS][4] = {};
    for_each_tile(shape, fetch, store, [&](const Tile& tile) {
#pragma unroll
        for (int pixel = 0; pixel < STEPS * STEP; pixel += STEP) {
            const int down = first / TILE_W + pixel / TILE_W, across = first % TILE_W + pixel % TILE_W + lane % 4 * PER_WORD;
            const int left = tile.has(shape, down, 0) ? shape.out_width - tile.q - across : 0;  // pixels in y's row
            const unsigned of_low = taking(left > 0, left > 1), of_high = taking(left > STEP / 2, left > STEP / 2 + 1);
            Rows rows[SIXTEENS];
#pragma unroll
            for (int i = 0; i < SIXTEENS; i++) rows[i] = rows_at(slopes + slope_at(0, first) + slope_at(16 * i, pixel), lane);
#pragma unroll
            for (int eight = 0; eight < EIGHTS; eight++) {
                const T* const low = staged + elements[eight] + pixel_at(pixel / TILE_W, pixel % TILE_W);
                const T* const high = low + pixel_at(0, STEP / 2);
                const Columns columns = {{word_of(low, low + pixel_at(0, 1), of_low), word_of(high, high + pixel_at(0, 1), of_high)}};
#pragma unroll
                for (int i = 0; i < SIXTEENS; i++) mma(sums[i][eight], rows[i], columns);
            }
        }
    });

    partial += (long long)(blockIdx.x / SLICES * SHARES + share) * (ALL_FILTERS * GROUP_CHANNELS * TAPS);
#pragma unroll
    for (int i = 0; i < SIXTEENS * EIGHTS * 4; i++) {
        const int sixteen = i / 4 / EIGHTS, eight = i / 4 % EIGHTS;
        const unsigned f = 16 * sixteen + i / 2 % 2 * 8 + lane / 4, e = (member * EIGHTS + eight) * 8 + lane % 4 * 2 + i % 2;
        if (slice.has(f) && e < ELEMENTS) partial[slice.weight_at(f, e)] = sums[sixteen][eight][i % 4];
    }
}
