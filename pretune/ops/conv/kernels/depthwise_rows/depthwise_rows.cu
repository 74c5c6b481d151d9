// A channels-first depthwise convolution or its data gradient, with the epilogue. Each thread keeps a tile of one
// plane in registers. Along an axis, output i takes tap t from input (i * STEP + t * DILATION - PAD) / DIVISOR where
// that is whole: a gradient divides by the stride and flips the filter. Taps are unrolled a block at a time.

// `top` and `left` are the input under the tile's first output and the block's first tap, but for the padding.
template <int ROWS, int COLUMNS>
inline void add_block(
    float (&sums)[TILE_H][TILE_W], const T* __restrict__ plane, const T* __restrict__ taps,
    offset_t top, offset_t left, offset_t height, offset_t width
) {
    constexpr int FIRST_H = -floor_div(PAD_H, DIVISOR_H), FIRST_W = -floor_div(PAD_W, DIVISOR_W);
    constexpr int LAST_H = floor_div((TILE_H - 1) * STEP_H + (ROWS - 1) * DILATION_H - PAD_H, DIVISOR_H);
    constexpr int LAST_W = floor_div((TILE_W - 1) * STEP_W + (COLUMNS - 1) * DILATION_W - PAD_W, DIVISOR_W);
    float filter[ROWS][COLUMNS];
#pragma unroll
    for (int i = 0; i < ROWS * COLUMNS; i++) filter[i / COLUMNS][i % COLUMNS] = widen(taps[(i / COLUMNS * TAPS_W + i % COLUMNS) * FLIP]);
#pragma unroll
    for (int down = FIRST_H; down <= LAST_H; down++) {
        float run[LAST_W - FIRST_W + 1];
        read_run<FIRST_W, SOURCE_ALIGNED>(run, plane + (top + down) * width, left, width, (position_t)(top + down) < height);
#pragma unroll
        for (int i = 0; i < TILE_H; i++) {
            const int reach = down * DIVISOR_H + PAD_H - i * STEP_H, r = reach / DILATION_H;
            if (reach < 0 || reach % DILATION_H || r >= ROWS) continue;
#pragma unroll
            for (int s = 0; s < COLUMNS; s++)
#pragma unroll
                for (int j = 0; j < TILE_W; j++) {
                    const int across = j * STEP_W + s * DILATION_W - PAD_W;
                    if (across % DIVISOR_W == 0) sums[i][j] += run[across / DIVISOR_W - FIRST_W] * filter[r][s];
                }
        }
    }
}

template <int ROWS>
inline void add_filter_rows(
    float (&sums)[TILE_H][TILE_W], const T* __restrict__ plane, const T* __restrict__ taps,
    offset_t top, offset_t left, offset_t height, offset_t width
) {
    constexpr int WHOLE = TAPS_W / BLOCK_W * BLOCK_W;
#pragma unroll 1
    for (int s = 0; s < WHOLE; s += BLOCK_W, left += BLOCK_W * DILATION_W / DIVISOR_W)
        add_block<ROWS, BLOCK_W>(sums, plane, taps + s * FLIP, top, left, height, width);
#if TAPS_W % BLOCK_W
    add_block<ROWS, TAPS_W - WHOLE>(sums, plane, taps + WHOLE * FLIP, top, left, height, width);
#endif
}

extern "C" __global__ void BOUNDED pretune_depthwise_rows(${const Sizes sizes, }
    const T* __restrict__ source, const T* __restrict__ w, T* __restrict__ target AND_EPILOGUE
) {
    const position_t thread = (position_t)blockIdx.x * 128 + threadIdx.x, strip = thread / TILES_ACROSS;
    if (thread >= THREADS) return;
    const offset_t plane = TILE_H == 1 && ONE_ROW ? strip : strip / TILES_DOWN, c = (position_t)plane % CHANNELS;
    const offset_t p = TILE_H == 1 && ONE_ROW ? 0 : strip % TILES_DOWN * TILE_H, start = (plane * TARGET_HEIGHT + p) * TARGET_WIDTH;
    // A tile of one row can begin wherever its stores are aligned, however the row lies.
    const offset_t q = (offset_t)(thread % TILES_ACROSS) * TILE_W - (REALIGNED ? (offset_t)((unsigned long long)(target + start) / sizeof(T) % STORED) : 0);

    float sums[TILE_H][TILE_W] = {};
    const T* const inputs = source + plane * SOURCE_HEIGHT * SOURCE_WIDTH;
    const T* const taps = w + c * (TAPS_H * TAPS_W) + (FLIP < 0 ? TAPS_H * TAPS_W - 1 : 0);
    constexpr int WHOLE = TAPS_H / BLOCK_H * BLOCK_H;
    const offset_t left = q / DIVISOR_W * STEP_W;
    offset_t top = p / DIVISOR_H * STEP_H;
#pragma unroll 1
    for (int r = 0; r < WHOLE; r += BLOCK_H, top += BLOCK_H * DILATION_H / DIVISOR_H)
        add_filter_rows<BLOCK_H>(sums, inputs, taps + r * TAPS_W * FLIP, top, left, SOURCE_HEIGHT, SOURCE_WIDTH);
#if TAPS_H % BLOCK_H
    add_filter_rows<TAPS_H - WHOLE>(sums, inputs, taps + WHOLE * TAPS_W * FLIP, top, left, SOURCE_HEIGHT, SOURCE_WIDTH);
#endif

#pragma unroll
    for (int i = 0; i < TILE_H; i++) {
        const bool is_there = TILE_H == 1 || p + i < TARGET_HEIGHT;
        float skipped[TILE_W] = {};
#if RESIDUAL
        read_run<0, REALIGNED ? 0 : STORED>(skipped, residual + start + i * TARGET_WIDTH, q, TARGET_WIDTH, is_there);
#endif
#pragma unroll
        for (int j = 0; j < TILE_W; j += STORED) {
            Pack<T, STORED> result;
#pragma unroll
            for (int lane = 0; lane < STORED; lane++) {
                float value = sums[i][j + lane];
#if BIAS
                value += widen(bias[c]);
#endif
                narrow(result.at[lane], finished(value, skipped[j + lane]));
            }
            T* const place = target + start + i * TARGET_WIDTH + q + j;
            if (is_there && (!REALIGNED || q + j >= 0) && q + j + STORED <= TARGET_WIDTH) write_run(place, result);
            else if (REALIGNED)
#pragma unroll
                for (int lane = 0; lane < STORED; lane++)
                    if ((position_t)(q + j + lane) < TARGET_WIDTH) place[lane] = result.at[lane];
        }
    }
}
